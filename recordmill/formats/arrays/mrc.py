"""MRC2014, with what IMOD adds to it."""

import math
import struct
import warnings
from typing import Any

import numpy as np

from recordmill.errors import InputError, import_extra
from recordmill.formats.arrays.raw import Raw, opened
from recordmill.formats.arrays.spacing import Spacing
from recordmill.formats.arrays.stored import chosen
from recordmill.formats.foreign import refuse_foreign
from recordmill.formats.images.picture import decoding

SUFFIXES = (".mrc", ".mrcs", ".rec", ".map", ".st", ".ali")
_STAMP_AT = 208
_IMOD_STAMP_AT, _IMOD_STAMP = 152, 1146047817
_IMOD_SIGNED_BYTES, _IMOD_PACKED_BYTES = 1, 16
_MODE_AT = 12
_MODES = (0, 1, 2, 3, 4, 6, 12, 16, 101)
_RGB_MODE = 16
_UNREAD_MODES = {3: "complex numbers of 16 bits", 101: "values of 4 bits"}
_STACK_OF_IMAGES = 0
_STACKS_OF_VOLUMES = range(401, 631)


def is_mrc(start: bytes) -> bool:
    return start.startswith(b"MAP", _STAMP_AT)


def _refuse_other_format(path: str, start: bytes) -> None:
    """Philips's scans end in .rec too, and many other files in .map."""
    mode = start[_MODE_AT : _MODE_AT + 4]
    has_mode = any(int.from_bytes(mode, order) in _MODES for order in ("little", "big"))
    if not is_mrc(start) and not has_mode:
        refuse_foreign(path, start)
        remedy = "If it has another format, convert it to NIfTI, TIFF or MRC."
        raise InputError(path, "it has no MRC header, in spite of its name.", remedy)


def _imod_flags(header: Any, start: bytes) -> int | None:
    byte_order = header.mode.dtype.str[0]
    stamp, flags = struct.unpack_from(f"{byte_order}ii", start, _IMOD_STAMP_AT)
    return int(flags) if stamp == _IMOD_STAMP else None


def _value_type(path: str, header: Any, imod_flags: int | None) -> np.dtype[Any]:
    mode = int(header.mode)
    if mode == 0 and imod_flags is not None and imod_flags & _IMOD_PACKED_BYTES:
        mode = 101
    if mode in _UNREAD_MODES:
        reason = f"it holds {_UNREAD_MODES[mode]} (MRC mode {mode}), which cannot be read yet."
        raise InputError(path, reason, "Convert it to another mode, as with IMOD's newstack.")
    if mode == _RGB_MODE:
        return np.dtype(np.uint8)
    dtype = import_extra("mrcfile.utils", "arrays", "Reading MRC").data_dtype_from_header(header)
    # The standard has signed bytes, but older programs wrote unsigned ones.
    if imod_flags is None:
        is_unsigned = header.dmin >= 0 and header.dmax > 127
    else:
        is_unsigned = not imod_flags & _IMOD_SIGNED_BYTES
    return np.dtype(np.uint8 if dtype == np.int8 and is_unsigned else dtype)


def _spacing(header: Any, axes: str) -> Spacing:
    """The origin is in angstroms. Where that is 0, the numbers of the first voxel say it."""
    sizes = {
        axis: header.cella[axis] / np.float32(header[f"m{axis}"])
        for axis in "zyx"
        if header[f"m{axis}"]
    }
    origin = {axis: header.origin[axis] for axis in "zyx"}
    if not any(origin.values()):
        starts = zip(axes, (header.nzstart, header.nystart, header.nxstart), strict=True)
        origin = {axis: int(start) * float(sizes.get(axis) or 1) for axis, start in starts}
    is_placed = any(sizes.values()) or any(origin.values())
    stated = ((axis, size, "angstrom") for axis, size in sizes.items())
    return Spacing.of(stated, origin if is_placed else None)


def open_mrc(path: str, name: str, start: bytes, is_gzip: bool, as_labels: bool) -> Raw:
    """In a stack of volumes, `name` is the number of one."""
    _refuse_other_format(path, start)
    interpreter = import_extra("mrcfile.mrcinterpreter", "arrays", "Reading MRC")
    with opened(path, is_gzip) as file, decoding(path), warnings.catch_warnings(action="ignore"):
        # Permissive, since microscopes' software often leaves the stamps out.
        header = interpreter.MrcInterpreter(file, permissive=True, header_only=True).header
        imod_flags = _imod_flags(header, start)
        on_disk = _value_type(path, header, imod_flags)
        order = int(header.maps), int(header.mapr), int(header.mapc)
        axes = "".join("xyz"[at - 1] for at in order) if sorted(order) == [1, 2, 3] else "zyx"
        more: dict[str, Any] = {"spacing": _spacing(header, axes), "is_read_whole": is_gzip}

    sections, depth = int(header.nz), int(header.mz)
    if int(header.ispg) not in _STACKS_OF_VOLUMES or not 0 < depth < sections:
        depth = sections
    if depth > 0 and sections % depth:
        reason = f"its {sections:,} sections make no whole number of volumes of {depth:,}."
        raise InputError(path, reason, "Correct mz or the space group in its header.")
    shape = [depth, int(header.ny), int(header.nx)]
    if int(header.mode) == _RGB_MODE:
        shape.append(3)
        axes += "c"
    offset = header.nbytes + int(header.nsymbt)
    if name or depth < sections:
        # The whole file first, so that a wild header is refused before its volumes are listed.
        Raw.of(path, [sections, *shape[1:]], on_disk, offset=offset, **more)
        volumes = [str(number) for number in range(sections // max(depth, 1))]
        more["name"] = chosen(path, name, volumes, "volume")
        offset += int(more["name"]) * math.prod(shape) * on_disk.itemsize

    # IMOD gives its volumes the space group of images too, but then mz counts their sections.
    has_images = int(header.ispg) == _STACK_OF_IMAGES and int(header.mz) == 1
    more["has_separate_images"] = has_images or path.lower().endswith((".mrcs", ".mrcs.gz"))
    if as_labels and on_disk == np.int8 and imod_flags is not None:
        more |= {"dtype": np.dtype(np.uint8), "is_stored_less_128": True}
    return Raw.of(path, shape, on_disk, offset=offset, axes=axes, **more)
