"""Files of arrays. Those of one length are columns, and their first axis is the rows."""

import contextlib
import math
import posixpath
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import h5py
import numpy as np
from numpy.typing import NDArray

from recordmill import storage
from recordmill.errors import InputError, did_you_mean, some_of
from recordmill.formats.arrays import hdf5
from recordmill.formats.arrays.raw import npy_header
from recordmill.formats.columns.rows import Rows
from recordmill.formats.columns.values import Unstorable, column_of_array
from recordmill.formats.containers.base import BATCH_BYTES, BATCH_ROWS, Container, range_bytes
from recordmill.formats.files import kept_open, stat_input
from recordmill.formats.tfrecord.scan import check_expansion
from recordmill.schemas.volumes import Volume
from recordmill.storage import FileInfo

Arrays = Mapping[str, Any]
"""By their paths in the file. Each has a shape and a dtype, and gives its rows by a slice."""

# A guess, for text and lists of any length.
_BYTES_PER_OBJECT = 1000
_MOST_CHUNK_MB = 2000


def _row_bytes(array: Any) -> int:
    is_of_any_length = array.dtype.kind in "OT"
    item_bytes = _BYTES_PER_OBJECT if is_of_any_length else array.dtype.itemsize
    return int(math.prod(array.shape[1:]) * item_bytes)


class ArrayContainer(Container):
    has_parts = True

    @staticmethod
    def open_arrays(path: str) -> contextlib.AbstractContextManager[Arrays]:
        raise NotImplementedError

    def _columns(self, arrays: Arrays) -> dict[str, str]:
        """Returns the path of each column's array."""
        part = self.part.strip("/")
        if part in arrays:
            return {posixpath.basename(part) or "array": part}
        start = posixpath.join(part, "")
        inside = {path.removeprefix(start): path for path in arrays if path.startswith(start)}
        if not inside:
            reason = (
                f"it has no array or group '{part}'. It has {some_of(list(arrays), 10) or 'none'}."
            )
            raise InputError(self.path, reason, did_you_mean(part, arrays).strip() or "Name one.")
        return {name: path for name, path in inside.items() if self.wants(name)} or inside

    def ranges(self) -> Iterator[tuple[dict[str, str], range]]:
        with kept_open(self.open_arrays, self.path) as arrays:
            columns = self._columns(arrays)
            single = [name for name, path in columns.items() if not arrays[path].shape]
            columns = {name: path for name, path in columns.items() if name not in single}
            own = [arrays[path] for path in columns.values()]
            lengths = {array.shape[0]: name for name, array in zip(columns, own, strict=True)}
            row_bytes = sum(map(_row_bytes, own)) or 1
            largest = max(own, key=_row_bytes, default=None)
            chunk_rows = (getattr(largest, "chunks", None) or [1])[0]
        if single:
            self.notes.append(f"Single values are no columns: {some_of(single)} in {self.path}.")
        if len(lengths) != 1:
            found = some_of([f"{name} has {length:,}" for length, name in lengths.items()], 6)
            reason = f"its arrays differ in length: {found}." if lengths else "it has no rows."
            remedy = "Pick those of one length with --columns, or give FILE:GROUP or FILE:ARRAY."
            raise InputError(self.path, reason, remedy)
        (count,) = lengths
        self.check_row_count(count)
        self.check_row_bytes(row_bytes, "a row")
        step = range_bytes(count * row_bytes) // row_bytes + 1
        step = -(-step // chunk_rows) * chunk_rows
        for start in range(0, count, step):
            yield columns, range(start, min(start + step, count))

    def read(self, row_range: tuple[dict[str, str], range]) -> Iterator[Rows]:
        columns, places = row_range
        with kept_open(self.open_arrays, self.path) as arrays:
            own = {name: arrays[path] for name, path in columns.items()}
            step = min(BATCH_BYTES // (sum(map(_row_bytes, own.values())) or 1) + 1, BATCH_ROWS)
            # A chunk is inflated whole, however little of it is asked for.
            chunk_rows = (getattr(max(own.values(), key=_row_bytes), "chunks", None) or [1])[0]
            step = max(step, chunk_rows)
            for start in places[::step]:
                some = slice(start, min(start + step, places.stop))
                yield _rows_of({name: array[some] for name, array in own.items()})


def _rows_of(arrays: Mapping[str, NDArray[Any]]) -> Rows:
    first = next(iter(arrays.values()))
    if len(arrays) == 1 and first.dtype.names:
        arrays = {name: first[name] for name in first.dtype.names}
    rows = Rows({}, len(first))
    for name, array in arrays.items():
        rows.columns[name], faults = column_of_array(array, name, rows.meanings)
        rows.faults |= faults
    return rows


class _Hdf5Text:
    def __init__(self, dataset: Any) -> None:
        self.shape, self.dtype = dataset.shape, dataset.dtype
        self._text = dataset.asstr("utf-8", "surrogateescape")

    def __getitem__(self, rows: slice) -> Any:
        return self._text[rows]


def _datasets(group: Any, path: str, way: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Follows links too, which h5py's own visit does not."""
    for name in group:
        item = group.get(name)
        if item is None:
            reason = f"its link {posixpath.join(path, name)} leads nowhere."
            raise InputError(group.file.filename, reason, "Put the file that it names beside it.")
        if isinstance(item, h5py.Dataset):
            yield posixpath.join(path, name), item
        elif isinstance(item, h5py.Group) and item not in (*way, group):
            yield from _datasets(item, posixpath.join(path, name), (*way, group))


class Hdf5(ArrayContainer):
    @staticmethod
    @contextlib.contextmanager
    def open_arrays(path: str) -> Iterator[Arrays]:
        with hdf5.open_hdf5(path) as file:
            arrays = dict(_datasets(file, ""))
            for name, dataset in arrays.items():
                hdf5.require_filters(dataset, f"{path}:{name}")
                if h5py.check_string_dtype(dataset.dtype):
                    arrays[name] = _Hdf5Text(dataset)
            yield arrays

    def linked_files(self) -> list[FileInfo]:
        files = []
        with hdf5.open_hdf5(self.path) as file:
            arrays = dict(_datasets(file, ""))
            for name in self._columns(arrays).values():
                volume = Volume(path=self.path, dataset=name)
                with hdf5.open_dataset(volume) as dataset:
                    files += hdf5.check_storage(volume, dataset, _MOST_CHUNK_MB)
        return files


class _NpyRows:
    """Reads rows of a .npy file, which may lie in a zip file."""

    def __init__(self, name: str, file: IO[bytes], size: int) -> None:
        self._name, self._file = name, file
        self.shape, self._is_by_column, self.dtype = npy_header(file)
        self._start = file.tell()
        self._whole: NDArray[Any] | None = None
        if (
            not self.dtype.hasobject
            and size < self._start + math.prod(self.shape) * self.dtype.itemsize
        ):
            raise EOFError(f"{name} ends early")

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        if self.dtype.hasobject:
            raise Unstorable(f"'{self._name}' is pickled, and unpickling could run any code")
        if self._is_by_column and len(self.shape) > 1:
            # No row lies in one piece.
            if self._whole is None:
                self._file.seek(self._start)
                self._whole = np.ndarray(self.shape, self.dtype, self._file.read(), order="F")
            return self._whole[rows]
        size, shape = _row_bytes(self), (rows.stop - rows.start, *self.shape[1:])
        self._file.seek(self._start + rows.start * size)
        return np.ndarray(shape, self.dtype, self._file.read(shape[0] * size))


class Npy(ArrayContainer):
    @staticmethod
    @contextlib.contextmanager
    def open_arrays(path: str) -> Iterator[Arrays]:
        with storage.open_file(path) as file:
            yield {"": _NpyRows("array", file, stat_input(path).size)}


class Npz(ArrayContainer):
    @staticmethod
    @contextlib.contextmanager
    def open_arrays(path: str) -> Iterator[Arrays]:
        with storage.open_file(path) as file, zipfile.ZipFile(file) as archive:
            members = {each.filename.removesuffix(".npy"): each for each in archive.infolist()}
            yield {
                name: _NpyRows(name, archive.open(member), member.file_size)
                for name, member in members.items()
                if member.filename.endswith(".npy")
            }

    def ranges(self) -> Iterator[tuple[dict[str, str], range]]:
        with storage.open_file(self.path) as file, zipfile.ZipFile(file) as archive:
            size = sum(member.file_size for member in archive.infolist())
        check_expansion(self.path, size, self.size, self.reading.max_expansion)
        return super().ranges()
