"""Zarr, through its own library, which unlike TensorStore reads text and records too."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from recordmill import storage
from recordmill.errors import InputError, import_extra
from recordmill.formats.arrays import stores
from recordmill.formats.containers.array_files import ArrayContainer, Arrays

_METADATA = (".zarray", "zarr.json")
_PICKLE = re.compile(r"(numcodecs\.)?pickle", re.IGNORECASE)


def _names_a_pickle(value: Any) -> bool:
    if isinstance(value, dict):
        own = (each for key, each in value.items() if key != "attributes")
        return any(map(_names_a_pickle, own))
    if isinstance(value, list):
        return any(map(_names_a_pickle, value))
    return isinstance(value, str) and bool(_PICKLE.fullmatch(value))


def _offset_and_size(request: Any, path: str) -> tuple[int, int]:
    """Zarr asks for a range, for a file's end, or for all from an offset."""
    if hasattr(request, "start"):
        return request.start, request.end - request.start
    if hasattr(request, "suffix"):
        file = storage.stat(path)
        return max(file.size - request.suffix, 0) if file else 0, -1
    return getattr(request, "offset", 0), -1


def _store(folder: str) -> Any:
    """Returns one that reads through our own clients, so that it has their credentials."""
    zarr = import_extra("zarr", "arrays", "Zarr")

    class Store(zarr.storage.MemoryStore):  # type: ignore[misc,name-defined]
        async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
            path = storage.join(folder, key)
            try:
                data = storage.read_bytes(path, *_offset_and_size(byte_range, path))
            except (FileNotFoundError, NotADirectoryError):
                return None
            if key.endswith(_METADATA) and _names_a_pickle(json.loads(data)):
                reason = f"its array {key} is pickled, and unpickling could run any code."
                raise InputError(folder, reason, "Save it as numbers or text.")
            return prototype.buffer.from_bytes(data)

    return Store(read_only=True)


class _Arrays(Mapping[str, Any]):
    """Opens an array when it is asked for, since one that is not wanted may be unreadable."""

    def __init__(self, folder: str) -> None:
        paths = (file.path for file in storage.list_files(folder, recursive=True))
        places = sorted({storage.split(path)[0] for path in paths if path.endswith(_METADATA)})
        arrays = (node.path for node in map(stores.node_at, places) if node and node.is_array)
        self._names = [path.removeprefix(folder).strip("/") for path in arrays]
        self._store = _store(folder)

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return import_extra("zarr", "arrays", "Zarr").open_array(self._store, path=name, mode="r")

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Zarr(ArrayContainer):
    @staticmethod
    @contextlib.contextmanager
    def open_arrays(path: str) -> Iterator[Arrays]:
        yield _Arrays(path)
