"""The partition volume as Zarr 3. A block is one shard, which its worker writes as a file."""

import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.engine.books import StagedFile
from recordmill.engine.entries import Part
from recordmill.engine.parts import read_part, stage_file
from recordmill.engine.run import Run
from recordmill.formats.arrays.chunked import import_tensorstore
from recordmill.formats.boxes import Box
from recordmill.jobs.partitions.plan import OUTPUT_CHUNK, Task
from recordmill.schemas.partitions import IGNORE

_METADATA = "zarr.json"


def _in_memory(task: Task, attributes: Mapping[str, Any]) -> Any:
    inner = [{"name": "bytes"}, {"name": "gzip", "configuration": {"level": 3}}]
    sharding = {"chunk_shape": [OUTPUT_CHUNK] * 3, "codecs": inner}
    metadata = {
        "shape": task.segmentation.shape,
        "data_type": "uint8",
        "fill_value": IGNORE,
        "dimension_names": list("zyx"),
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": task.block_shape}},
        # So that all files lie in one folder.
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        "attributes": attributes,
    }
    spec = {"driver": "zarr3", "kvstore": "memory://", "metadata": metadata}
    return import_tensorstore().open(spec, create=True).result()


def _key(task: Task, box: Box) -> str:
    return "c.{}.{}.{}".format(*np.floor_divide(box.start, task.block_shape))


def encode_shard(task: Task, box: Box, partitions: NDArray[np.uint8]) -> bytes:
    """Returns nothing for a block in which all is ignored, since that needs no file."""
    array = _in_memory(task, {})
    array[box.slices()] = partitions
    return bytes(array.kvstore.read(_key(task, box)).result().value)


def stage_shard(part: Part, task: Task, run: Run) -> StagedFile:
    name = f"{run.destination.name}/{_key(task, task.block(part.order))}"
    return stage_file(name, "zarr", io.BytesIO(b"".join(read_part(part))), run)


def stage_metadata(task: Task, attributes: Mapping[str, NDArray[Any]], run: Run) -> StagedFile:
    array = _in_memory(task, {name: value.tolist() for name, value in attributes.items()})
    text = json.dumps(json.loads(array.kvstore[_METADATA]), indent=1)
    return stage_file(f"{run.destination.name}/{_METADATA}", "json", io.BytesIO(text.encode()), run)
