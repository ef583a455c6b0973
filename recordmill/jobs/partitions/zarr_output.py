"""The partition volume as Zarr 3. A block is one shard, which its worker writes as a file."""

import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.dataset.staging import StagedFile
from recordmill.engine.chunks import read_chunk
from recordmill.engine.result import Chunk
from recordmill.engine.run import Run
from recordmill.engine.shards import stage_file
from recordmill.formats.arrays.chunked import import_tensorstore
from recordmill.formats.boxes import Box
from recordmill.jobs.partitions.plan import OUTPUT_CHUNK, Partitioning
from recordmill.schemas.partitions import IGNORE

_METADATA = "zarr.json"


def _in_memory(partitioning: Partitioning, attributes: Mapping[str, Any]) -> Any:
    inner = [{"name": "bytes"}, {"name": "gzip", "configuration": {"level": 3}}]
    sharding = {"chunk_shape": [OUTPUT_CHUNK] * 3, "codecs": inner}
    metadata = {
        "shape": partitioning.segmentation.shape,
        "data_type": "uint8",
        "fill_value": IGNORE,
        "dimension_names": list("zyx"),
        "chunk_grid": {
            "name": "regular",
            "configuration": {"chunk_shape": partitioning.block_shape},
        },
        # So that all files lie in one folder.
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        "attributes": attributes,
    }
    spec = {"driver": "zarr3", "kvstore": "memory://", "metadata": metadata}
    return import_tensorstore().open(spec, create=True).result()


def _key(partitioning: Partitioning, box: Box) -> str:
    return "c.{}.{}.{}".format(*np.floor_divide(box.start, partitioning.block_shape))


def encode_shard(partitioning: Partitioning, box: Box, partitions: NDArray[np.uint8]) -> bytes:
    """Returns nothing for a block in which all is ignored, since that needs no file."""
    array = _in_memory(partitioning, {})
    array[box.slices()] = partitions
    return bytes(array.kvstore.read(_key(partitioning, box)).result().value)


def stage_shard(chunk: Chunk, partitioning: Partitioning, run: Run) -> StagedFile:
    name = f"{run.destination.name}/{_key(partitioning, partitioning.block(chunk.order))}"
    return stage_file(name, "zarr", io.BytesIO(b"".join(read_chunk(chunk))), run)


def stage_metadata(
    partitioning: Partitioning, attributes: Mapping[str, NDArray[Any]], run: Run
) -> StagedFile:
    array = _in_memory(partitioning, {name: value.tolist() for name, value in attributes.items()})
    text = json.dumps(json.loads(array.kvstore[_METADATA]), indent=1)
    return stage_file(f"{run.destination.name}/{_METADATA}", "json", io.BytesIO(text.encode()), run)
