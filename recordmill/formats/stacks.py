"""Arrays in .npy and HDF5 files, read a few rows at a time."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError
from recordmill.formats import storage
from recordmill.formats.files import NPY_ERRORS, kept_open, stat_input
from recordmill.formats.hdf5 import check_storage, open_dataset
from recordmill.formats.storage import FileInfo
from recordmill.schemas.config import BlockLimit
from recordmill.schemas.volumes import Volume

_SLAB_BYTES = 128 << 20
_DEFAULT_BLOCK_MB = BlockLimit().max_block_mb
ReadRows = Callable[[int, int], NDArray[Any]]


@dataclass(frozen=True)
class Stack:
    file: FileInfo
    shape: tuple[int, ...]
    dtype: str
    volume: Volume | None = None
    offset: int = 0
    is_row_by_row: bool = True
    """False if reading one row means reading many, as with HDF5 chunks or Fortran's order."""
    values: NDArray[Any] | None = None
    """For a text file, which can only be read whole."""
    linked: tuple[FileInfo, ...] = ()
    """Other files in which an HDF5 dataset keeps its values."""

    @classmethod
    def open(cls, source: str | Volume, max_block_mb: int = _DEFAULT_BLOCK_MB) -> "Stack":
        """Reads the header alone. Nothing is ever unpickled."""
        if isinstance(source, Volume):
            with open_dataset(source) as dataset:
                linked = check_storage(source, dataset, max_block_mb)
                by_row = not dataset.chunks or dataset.chunks[0] == 1
                stack = cls(
                    stat_input(source.path),
                    dataset.shape or (),
                    dataset.dtype.str,
                    source,
                    0,
                    by_row,
                    linked=tuple(linked),
                )
        else:
            stack = cls._open_npy(stat_input(source))
        if np.dtype(stack.dtype).kind not in "biuf" or not stack.shape or not stack.shape[0]:
            reason = (
                f"it holds {np.dtype(stack.dtype)} of shape {stack.shape}, not rows of numbers."
            )
            raise InputError(str(source), reason, "Save it as one numeric array.")
        if (row_mb := stack.bytes / len(stack) / 1e6) > max_block_mb:
            reason = f"each of its rows takes {row_mb:,.0f} MB; the limit is {max_block_mb:,}."
            raise InputError(
                str(source), reason, "Cut it into smaller ones, or raise --max_block_mb."
            )
        return stack

    @classmethod
    def _open_npy(cls, file: FileInfo) -> "Stack":
        with storage.open_file(file.path) as opened:
            try:
                is_first_version = np.lib.format.read_magic(opened) == (1, 0)
                read = (
                    np.lib.format.read_array_header_1_0
                    if is_first_version
                    else np.lib.format.read_array_header_2_0
                )
                shape, is_fortran, dtype = read(opened)
            except NPY_ERRORS as error:
                remedy = "Save it with numpy.save, or give HDF5 as FILE.h5:DATASET."
                raise InputError(file.path, "it is not a .npy file.", remedy) from error
            stack = cls(file, shape, dtype.str, None, opened.tell(), not is_fortran)
        if not dtype.hasobject and (
            min(shape, default=0) < 0 or stack.offset + stack.bytes > file.size
        ):
            raise InputError(file.path, f"it is cut off, for its shape {shape}.", "Copy it again.")
        return stack

    def __len__(self) -> int:
        return self.shape[0]

    def __str__(self) -> str:
        return str(self.volume or self.file.path)

    @property
    def files(self) -> tuple[FileInfo, ...]:
        return self.file, *self.linked

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @contextlib.contextmanager
    def reading(self) -> Iterator[ReadRows]:
        """Yields a function from a start and a stop to those rows."""
        if (values := self.values) is not None:
            yield lambda start, stop: values[start:stop]
        elif self.volume:
            with kept_open(open_dataset, self.volume) as dataset:
                yield lambda start, stop: dataset[start:stop]
        elif self.is_row_by_row:
            read_at, size = storage.open_at_random(self.file.path), self.bytes // len(self)
            yield lambda start, stop: np.frombuffer(
                read_at((stop - start) * size, self.offset + start * size), self.dtype
            ).reshape(stop - start, *self.shape[1:])
        elif storage.is_url(self.file.path):
            remedy = "Save numpy.ascontiguousarray of it, or copy it to a local disk."
            raise InputError(self.file.path, "it is in Fortran's order.", remedy)
        else:
            yield lambda start, stop: np.array(np.load(self.file.path, "r")[start:stop], order="C")

    def rows(self, numbers: Sequence[int]) -> list[NDArray[Any]]:
        with self.reading() as read:
            found = {number: read(number, number + 1)[0] for number in sorted(set(numbers))}
        return [found[number] for number in numbers]

    def slabs(self) -> Iterator[NDArray[Any]]:
        step = max(_SLAB_BYTES * len(self) // max(self.bytes, 1), 1)
        for start in range(0, len(self), step):
            with self.reading() as read:
                slab = read(start, min(start + step, len(self)))
            yield slab

    @property
    def scratch_bytes(self) -> int:
        return 0 if self.is_row_by_row else self.bytes

    def for_any_order(self, path: str) -> "Stack":
        """Returns a stack whose rows can be read singly, which may be a copy at `path`."""
        if self.is_row_by_row:
            return self
        with storage.create(path) as file:
            for slab in self.slabs():
                file.write(np.ascontiguousarray(slab).tobytes())
        return Stack(self.file._replace(path=path), self.shape, self.dtype)


def in_memory(file: FileInfo, values: NDArray[Any]) -> Stack:
    return Stack(file, values.shape, values.dtype.str, is_row_by_row=False, values=values)
