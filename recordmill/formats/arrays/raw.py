"""Values that lie in a row after a header, plain or gzip, as in .npy, NIfTI and MRC."""

import contextlib
import functools
import math
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from isal import igzip, isal_zlib
from numpy.typing import NDArray

from recordmill import storage
from recordmill.errors import InputError
from recordmill.formats.arrays.stored import COPY_AGAIN, Region, Stored, region_shape
from recordmill.formats.files import NPY_ERRORS, stat_input
from recordmill.storage import FileInfo, ReadAt

GZIP = b"\x1f\x8b"
GZIP_ERRORS: Any = EOFError, igzip.BadGzipFile, isal_zlib.error
NPY = b"\x93NUMPY"
_START_BYTES = 1024
SPAN_BYTES = 4 << 20
# Skipping fewer bytes than this saves less than another read costs.
_GAP_BYTES, _REMOTE_GAP_BYTES = 8 << 10, 512 << 10
_PAGE_VALUES = 4096
_MOST_EXPANSION = 1100
_MOST_EXACT_IN_A_FLOAT = 2**53


def read_strided(
    read_at: ReadAt, path: str, offset: int, strides: Sequence[int], into: NDArray[Any]
) -> None:
    """Fills `into` from values at `offset` whose strides fall from the first axis to the last."""
    size, gap = into.itemsize, _REMOTE_GAP_BYTES if storage.is_url(path) else _GAP_BYTES
    inner = size + sum((n - 1) * step for n, step in zip(into.shape[1:], strides[1:], strict=True))
    is_dense = all(
        n == 1 or step - below * below_step <= gap
        for n, step, below, below_step in zip(
            into.shape, strides, into.shape[1:], strides[1:], strict=False
        )
    )
    if into.ndim > 1 and (not is_dense or inner > SPAN_BYTES):
        for at, row in enumerate(into):
            read_strided(read_at, path, offset + at * strides[0], strides[1:], row)
        return
    count = max(SPAN_BYTES // strides[0], 1)
    for first in range(0, len(into), count):
        rows = into[first : first + count]
        wanted = (len(rows) - 1) * strides[0] + inner
        data = read_at(wanted, offset + first * strides[0])
        if len(data) < wanted:
            raise InputError(path, "it is cut off.", COPY_AGAIN)
        rows[...] = np.ndarray(rows.shape, into.dtype, data, strides=strides)


def read_region(
    read_at: ReadAt, path: str, offset: int, shape: Sequence[int], dtype: Any, region: Region
) -> NDArray[Any]:
    """Reads from an array in C order."""
    values = np.empty(region_shape(region), dtype)
    strides = [values.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    offset += sum(each.start * step for each, step in zip(region, strides, strict=True))
    if values.size:
        read_strided(read_at, path, offset, strides, values)
    return values.astype(values.dtype.newbyteorder("="), copy=False)


@dataclass(kw_only=True, eq=False)
class Raw(Stored):
    offset: int
    on_disk: np.dtype[Any]
    is_fortran: bool = False
    scaling: tuple[float, float] | None = None
    """A slope and an intercept."""
    is_stored_less_128: bool = False
    """IMOD keeps 0 to 255 in signed bytes so."""
    header_path: str = ""
    """Where the header is, if it is a file of its own."""

    @classmethod
    def of(cls, path: str, shape: Sequence[int], on_disk: np.dtype[Any], **more: Any) -> "Raw":
        shape, chunks = tuple(map(int, shape)), [1] * len(shape)
        if shape:
            row = 0 if more.get("is_fortran") else -1
            chunks[row] = min(max(shape[row], 1), _PAGE_VALUES)
        more.setdefault("dtype", on_disk.newbyteorder("="))
        raw = cls(path=path, shape=shape, chunks=tuple(chunks), on_disk=on_disk, **more)
        room = stat_input(path).size * (_MOST_EXPANSION if raw.is_read_whole else 1)
        if not on_disk.hasobject and (min(shape, default=0) < 0 or raw._end > room):
            raise InputError(path, f"it is cut off, for its shape {shape}.", COPY_AGAIN)
        return raw

    @property
    def _end(self) -> int:
        return self.offset + math.prod(self.shape) * self.on_disk.itemsize

    def inflate(self) -> Iterator[bytes]:
        with _inflating(self.path) as file:
            while piece := file.read(SPAN_BYTES):
                yield piece

    @functools.cached_property
    def _inflated(self) -> ReadAt:
        """From a file without a name, so that no kill leaves it behind."""
        with tempfile.TemporaryFile() as copy:
            for piece in self.inflate():
                copy.write(piece)
                # Past the values' end, since the stream's checksum follows them.
                if copy.tell() > self._end + SPAN_BYTES:
                    break
            descriptor = os.dup(copy.fileno())
            read_at = functools.partial(os.pread, descriptor)
        weakref.finalize(read_at, os.close, descriptor)
        return read_at

    def read(self, region: Region) -> NDArray[Any]:
        read_at = self._inflated if self.is_read_whole else storage.open_at_random(self.path)
        way = -1 if self.is_fortran else 1
        values = read_region(
            read_at, self.path, self.offset, self.shape[::way], self.on_disk, region[::way]
        )
        values = values.T if self.is_fortran else values
        if self.is_stored_less_128:
            return values.view(np.uint8) + np.uint8(128)
        if self.scaling:
            return self._scaled(values, *self.scaling)
        return values

    def _scaled(self, values: NDArray[Any], slope: float, intercept: float) -> NDArray[Any]:
        if values.dtype.kind in "iu" and values.itemsize == 8:
            largest = max(-int(values.min()), int(values.max()))
            if largest > _MOST_EXACT_IN_A_FLOAT:
                reason = f"its slope and intercept would round whole numbers as large as {largest}."
                raise InputError(str(self), reason, "Save it without a slope and an intercept.")
        return np.asarray(values.astype(self.dtype) * slope + intercept)

    def files(self) -> list[FileInfo]:
        return [stat_input(path) for path in (self.path, self.header_path) if path]


@contextlib.contextmanager
def _inflating(path: str) -> Iterator[IO[bytes]]:
    try:
        with storage.open_file(path) as file, igzip.open(file) as inflated:
            yield inflated
    except GZIP_ERRORS as error:
        raise InputError(path, f"it is cut off or damaged ({error}).", COPY_AGAIN) from error


def start_of(path: str) -> tuple[bytes, bool]:
    """Returns a file's first bytes, inflated if it is gzip, and whether it is."""
    start = storage.read_bytes(path, 0, _START_BYTES)
    if not start.startswith(GZIP):
        return start, False
    with _inflating(path) as file:
        return file.read(_START_BYTES), True


def opened(path: str, is_gzip: bool) -> contextlib.AbstractContextManager[IO[bytes]]:
    return _inflating(path) if is_gzip else storage.open_file(path)


def npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Returns the shape, whether the values are in Fortran's order, and their type."""
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def open_npy(path: str, is_gzip: bool = False) -> Raw:
    """Nothing is ever unpickled."""
    with opened(path, is_gzip) as file:
        try:
            shape, is_fortran, dtype = npy_header(file)
        except NPY_ERRORS as error:
            raise InputError(path, "it is not a .npy file.", "Save it with numpy.save.") from error
        offset = file.tell()
    return Raw.of(path, shape, dtype, offset=offset, is_fortran=is_fortran, is_read_whole=is_gzip)
