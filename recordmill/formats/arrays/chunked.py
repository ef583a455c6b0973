"""Zarr 2 and 3, N5 and Neuroglancer precomputed, read by TensorStore."""

import contextlib
import functools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from isal import igzip
from numpy.typing import NDArray

from recordmill import storage
from recordmill.errors import TRY_AGAIN, InputError, RecordmillError, import_extra
from recordmill.formats.arrays import attributes
from recordmill.formats.arrays.raw import GZIP_ERRORS
from recordmill.formats.arrays.stored import COPY_AGAIN, Region, Stored, chosen, chunks_in, place_of
from recordmill.formats.arrays.stores import Node, find_array, image_of, node_at, store_files
from recordmill.storage import FileInfo

_PRECOMPUTED = "neuroglancer_precomputed"
_OF_THE_CONTENT = ("DATA_LOSS", "FAILED_PRECONDITION", "INVALID_ARGUMENT", "OUT_OF_RANGE")
# There is a worker for each core already.
_CONTEXT = {"data_copy_concurrency": {"limit": 1}, "file_io_concurrency": {"limit": 2}}
_CHUNK_NAME = re.compile(r"(?:-?\d+--?\d+_?){3}(\..+)?")
_ZARR_CHUNK_NAME = re.compile(r"\d+([./])\d+(?:\1\d+)*")


def import_tensorstore() -> Any:
    return import_extra("tensorstore", "arrays", "Zarr, N5 or precomputed")


@contextlib.contextmanager
def _explained(place: str, fault: str, remedy: str = COPY_AGAIN) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        status, _, cause = str(error).partition(" [")[0].partition(": ")
        if status in _OF_THE_CONTENT:
            raise InputError(place, f"{fault}: {cause[:500]}.", remedy) from error
        if storage.is_url(place):
            message = f"{place}: {cause[:500]}. Check the credentials, permissions and network."
            raise RecordmillError(message, code="storage") from error
        raise InputError(place, f"{cause[:500]}.", TRY_AGAIN) from error


@dataclass(kw_only=True, eq=False)
class Chunked(Stored):
    folder: str
    """The array's own, at or below `path`."""
    spec: Mapping[str, Any]
    chunk_files: int | None = None
    """How many a precomputed volume has, unless it is sharded."""
    gzip_folder: str = ""
    """Where its chunks are, if they are files ending in .gz, as CloudVolume leaves them on a disk.

    TensorStore would not find those, and would read zeros.
    """

    @functools.cached_property
    def _store(self) -> Any:
        return _open(self.spec, storage.key_value_spec(self.folder), str(self))

    def _with_inflated_chunks(self, region: Region) -> Any:
        memory = import_tensorstore().KvStore.open("memory://").result()
        memory["info"] = storage.read_bytes(storage.join(self.folder, "info"))
        origin, most = self._store.domain.origin, 64 * math.prod(self.chunks) + (1 << 20)
        for corner, _, _ in chunks_in(region, self.chunks):
            edges = zip(origin[:3], corner, self.chunks, self.shape, strict=False)
            name = "_".join(
                f"{at + low}-{at + min(low + side, end)}" for at, low, side, end in edges
            )
            key = f"{self.gzip_folder}/{name}"
            try:
                path = storage.join(self.folder, key)
                if storage.stat(path):
                    memory[key] = storage.read_bytes(path)
                elif storage.stat(f"{path}.gz"):
                    with storage.open_file(f"{path}.gz") as file, igzip.open(file) as inflated:
                        memory[key] = inflated.read(most)
            except GZIP_ERRORS as error:
                reason = f"its chunk {key}.gz is damaged ({error})."
                raise InputError(str(self), reason, COPY_AGAIN) from error
        return _open(self.spec, memory, str(self))

    def read(self, region: Region) -> NDArray[Any]:
        store = self._with_inflated_chunks(region) if self.gzip_folder else self._store
        with _explained(str(self), "a chunk is damaged"):
            # In the order of the chunks, which is the quickest.
            order = "F" if self.is_x_first else "C"
            return np.asarray(store.translate_to[0][region].read(order=order).result())

    def files(self) -> list[FileInfo]:
        return store_files(self.folder)

    def attributes(self, prefix: str) -> Mapping[str, Any]:
        stated = node.attributes if (node := node_at(self.folder)) else {}
        return {name: value for name, value in stated.items() if name.startswith(prefix)}

    def lacks_chunks(self) -> bool:
        if self.spec["driver"] == _PRECOMPUTED:
            grid = (-(-size // side) for size, side in zip(self.shape, self.chunks, strict=True))
            return self.chunk_files is not None and self.chunk_files < math.prod(grid)
        with contextlib.suppress(ValueError, NotImplementedError):
            return not self._store.storage_statistics(query_fully_stored=True).result().fully_stored
        return False


def _open(spec: Mapping[str, Any], kvstore: Any, place: str) -> Any:
    tensorstore = import_tensorstore()
    remedy = "If it is sound, save it without filters, and with Blosc, gzip or plain Zstandard."
    with _explained(place, "its description cannot be used", remedy):
        context = tensorstore.Context(_CONTEXT)
        kvstore = tensorstore.KvStore.Spec(kvstore) if isinstance(kvstore, dict) else kvstore
        return tensorstore.open(dict(spec), kvstore=kvstore, read=True, context=context).result()


def _chunk_separator(node: Node) -> str:
    """Returns what stands between the numbers in the names of a Zarr 2 array's chunks.

    Writers nested them before .zarray could say so, as OME-Zarr does from version 0.2 on. Under
    the other separator no chunk would be found, and the whole array would read as its fill value.
    """
    stated = node.metadata.get("dimension_separator")
    inside = storage.join(node.path, "")
    for file in storage.list_files(node.path, recursive=True):
        found = _ZARR_CHUNK_NAME.fullmatch(file.path.removeprefix(inside))
        if not found:
            continue
        if stated and stated != found[1]:
            reason = f"its .zarray has the separator '{stated}', but a chunk is named {found[0]}."
            remedy = f"Set dimension_separator in .zarray to '{found[1]}'."
            raise InputError(node.path, reason, remedy)
        return found[1]
    return str(stated or ".")


def _scale(node: Node, name: str) -> tuple[int, dict[str, Any]]:
    """Returns the number of a precomputed volume's level, and what its files show."""
    keys = [str(each["key"]) for each in node.metadata["scales"]]
    if name not in keys and name.isdecimal() and int(name) < len(keys):
        name = keys[int(name)]
    key, endings = chosen(node.path, name or keys[0], keys, "level"), Counter[str]()
    for file in storage.list_files(storage.join(node.path, key)):
        found = _CHUNK_NAME.fullmatch(storage.split(file.path)[1])
        if found:
            endings[found[1] or ""] += 1
    others = endings.keys() - {"", ".gz"}
    if others:
        reason = f"its chunks are files ending in {min(others)}, which cannot be read."
        raise InputError(node.path, reason, "Save it with gzip, or without compression.")
    is_sharded = node.metadata["scales"][keys.index(key)].get("sharding")
    return keys.index(key), {
        "gzip_folder": key if ".gz" in endings else "",
        "chunk_files": None if is_sharded else endings.total(),
    }


def open_chunked(path: str, name: str) -> Chunked:
    root, more = node_at(path), dict[str, Any]()
    if root and root.driver == _PRECOMPUTED and root.is_array:
        node, (level, more) = root, _scale(root, name)
        spec = {"driver": node.driver, "scale_index": level}
    else:
        node = find_array(path, name)
        if node.driver == _PRECOMPUTED:
            return open_chunked(node.path, "")
        spec = {"driver": node.driver}
        if node.driver == "zarr":
            spec["key_encoding"] = _chunk_separator(node)
    store = _open(spec, storage.key_value_spec(node.path), place_of(path, name))
    is_x_first, image = node.driver in ("n5", _PRECOMPUTED), image_of(node)
    if node.driver == _PRECOMPUTED:
        more |= attributes.from_precomputed(store)
    elif image and not is_x_first:
        more |= attributes.from_ome(*image, store.ndim)
    else:
        more |= attributes.from_attributes(node, store, is_x_first)
    if any(store.domain.origin):
        more["warnings"] = [
            "Positions count from the volume's own corner, without its voxel_offset."
        ]
    array = Chunked(
        path=path,
        name=name,
        shape=tuple(store.shape),
        dtype=store.dtype.numpy_dtype,
        chunks=tuple(store.chunk_layout.read_chunk.shape or ()),
        is_x_first=is_x_first,
        folder=node.path,
        spec=spec,
        **more,
    )
    array._store = store
    return array
