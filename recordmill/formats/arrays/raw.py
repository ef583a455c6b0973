"""Values that lie in a row after a header: .npy, NIfTI and MRC, plain or gzip."""

import contextlib
import functools
import math
import os
import struct
import tempfile
import warnings
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from isal import igzip, isal_zlib
from numpy.typing import NDArray

from recordmill.errors import InputError, import_extra
from recordmill.formats import storage
from recordmill.formats.arrays.stored import COPY_AGAIN, Region, Spacing, Stored, region_shape
from recordmill.formats.files import NPY_ERRORS, stat_input
from recordmill.formats.images.picture import decoding
from recordmill.formats.storage import ReadAt

GZIP = b"\x1f\x8b"
GZIP_ERRORS: Any = EOFError, igzip.BadGzipFile, isal_zlib.error
NPY = b"\x93NUMPY"
# By the header's size, with which it begins.
_NIFTI = {
    size.to_bytes(4, order): name
    for size, name in ((348, "Nifti1Header"), (540, "Nifti2Header"))
    for order in ("little", "big")
}
_MRC_STAMP_AT = 208
_IMOD_STAMP_AT, _IMOD_STAMP, _IMOD_SIGNED = 152, 1146047817, 1
_SPAN_BYTES = 4 << 20
# Skipping fewer bytes than this saves less than another read costs.
_GAP_BYTES, _REMOTE_GAP_BYTES = 8 << 10, 512 << 10
_PAGE_VALUES = 4096
_MOST_EXPANSION = 1100
_SCALED = "The header's slope and intercept were applied, as in every NIfTI reader."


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
    if into.ndim > 1 and (not is_dense or inner > _SPAN_BYTES):
        for at, row in enumerate(into):
            read_strided(read_at, path, offset + at * strides[0], strides[1:], row)
        return
    count = max(_SPAN_BYTES // strides[0], 1)
    for first in range(0, len(into), count):
        rows = into[first : first + count]
        wanted = (len(rows) - 1) * strides[0] + inner
        if len(data := read_at(wanted, offset + first * strides[0])) < wanted:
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

    @functools.cached_property
    def _inflated(self) -> ReadAt:
        """From a file without a name, so that no kill leaves it behind."""
        with tempfile.TemporaryFile() as copy, _inflating(self.path) as file:
            # Past the values' end, since the stream's checksum follows them.
            while copy.tell() <= self._end + _SPAN_BYTES and (piece := file.read(_SPAN_BYTES)):
                copy.write(piece)
            read_at = functools.partial(os.pread, descriptor := os.dup(copy.fileno()))
        weakref.finalize(read_at, os.close, descriptor)
        return read_at

    def read(self, region: Region) -> NDArray[Any]:
        read_at = self._inflated if self.is_read_whole else storage.open_at_random(self.path)
        way = -1 if self.is_fortran else 1
        values = read_region(
            read_at, self.path, self.offset, self.shape[::way], self.on_disk, region[::way]
        )
        values = values.T if self.is_fortran else values
        if self.scaling:
            return np.asarray(values.astype(self.dtype) * self.scaling[0] + self.scaling[1])
        return values


@contextlib.contextmanager
def _inflating(path: str) -> Iterator[IO[bytes]]:
    try:
        with storage.open_file(path) as file, igzip.open(file) as inflated:
            yield inflated
    except GZIP_ERRORS as error:
        raise InputError(path, f"it is cut off or damaged ({error}).", COPY_AGAIN) from error


def inflated_start(path: str, size: int) -> bytes:
    with _inflating(path) as file:
        return file.read(size)


def _opened(path: str, is_gzip: bool) -> contextlib.AbstractContextManager[IO[bytes]]:
    return _inflating(path) if is_gzip else storage.open_file(path)


def is_nifti(start: bytes) -> bool:
    return start[:4] in _NIFTI and b"n+" in (start[4:6], start[344:346])


def is_mrc(start: bytes) -> bool:
    return start.startswith(b"MAP", _MRC_STAMP_AT)


def open_npy(path: str, is_gzip: bool = False) -> Raw:
    """Nothing is ever unpickled."""
    with _opened(path, is_gzip) as file:
        try:
            is_first_version = np.lib.format.read_magic(file) == (1, 0)
            read = (
                np.lib.format.read_array_header_1_0
                if is_first_version
                else np.lib.format.read_array_header_2_0
            )
            shape, is_fortran, dtype = read(file)
        except NPY_ERRORS as error:
            raise InputError(path, "it is not a .npy file.", "Save it with numpy.save.") from error
        offset = file.tell()
    return Raw.of(path, shape, dtype, offset=offset, is_fortran=is_fortran, is_read_whole=is_gzip)


def open_nifti(path: str, start: bytes, is_gzip: bool) -> Raw:
    nibabel = import_extra("nibabel", "arrays", "Reading NIfTI")
    with decoding(path), warnings.catch_warnings(action="ignore"):
        kind = getattr(nibabel, _NIFTI[start[:4]])
        header = kind(start[: kind.sizeof_hdr])
        shape, dtype, more = header.get_data_shape(), header.get_data_dtype(), dict[str, Any]()
        # The standard has time in fourth place, but a few modalities are as often there.
        axes = "xyz?c??"[: len(shape)]
        unit = header.get_xyzt_units()[0]
        spacing = Spacing.of(
            (axis, size, unit) for axis, size in zip(axes, header.get_zooms(), strict=True)
        )
        if dtype.names:
            shape, axes, dtype = (len(dtype.names), *shape), f"c{axes}", np.dtype(np.uint8)
        elif (scaling := header.get_slope_inter()) not in ((None, None), (1, 0)):
            more = {"scaling": scaling, "dtype": np.result_type(dtype, "f8"), "remarks": [_SCALED]}
        if header["sform_code"] or header["qform_code"]:
            more["affine"] = header.get_best_affine()
            more["orientation"] = "".join(map(str, nibabel.aff2axcodes(more["affine"])))
        # Some writers leave 0 where the values follow the header at once.
        offset = header.get_data_offset() or kind.single_vox_offset
    more |= {"axes": axes, "spacing": spacing, "is_x_first": True, "is_fortran": True}
    return Raw.of(path, shape, dtype, offset=offset, is_read_whole=is_gzip, **more)


def open_mrc(path: str, start: bytes, is_gzip: bool) -> Raw:
    interpreter = import_extra("mrcfile.mrcinterpreter", "arrays", "Reading MRC")
    utils = import_extra("mrcfile.utils", "arrays", "Reading MRC")
    with _opened(path, is_gzip) as file, decoding(path), warnings.catch_warnings(action="ignore"):
        # Permissive, since microscopes' software often leaves the stamps out.
        header = interpreter.MrcInterpreter(file, permissive=True, header_only=True).header
        dtype = utils.data_dtype_from_header(header)
        stamp, flags = struct.unpack_from(f"{header.mode.dtype.str[0]}ii", start, _IMOD_STAMP_AT)
        # The standard has signed bytes, but older programs and IMOD write unsigned ones.
        is_unsigned = (
            not flags & _IMOD_SIGNED
            if stamp == _IMOD_STAMP
            else header.dmin >= 0 and header.dmax > 127
        )
        if dtype == np.int8 and is_unsigned:
            dtype = np.dtype(np.uint8)
        order = int(header.maps), int(header.mapr), int(header.mapc)
        axes = "".join("xyz"[at - 1] for at in order) if sorted(order) == [1, 2, 3] else "zyx"
        spacing = Spacing.of(
            (axis, header.cella[axis] / np.float32(header[f"m{axis}"]), "angstrom")
            for axis in "zyx"
            if header[f"m{axis}"]
        )
        shape, offset = (header.nz, header.ny, header.nx), header.nbytes + int(header.nsymbt)
    return Raw.of(
        path, shape, dtype, offset=offset, axes=axes, spacing=spacing, is_read_whole=is_gzip
    )
