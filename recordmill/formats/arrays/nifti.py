"""NIfTI 1 and 2, in one file or as a header beside its values, and Analyze 7.5."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from isal import igzip
from numpy.typing import NDArray

from recordmill import storage
from recordmill.errors import InputError, UsageError, import_extra
from recordmill.formats.arrays.raw import Raw, start_of
from recordmill.formats.arrays.spacing import Spacing
from recordmill.formats.images.picture import decoding
from recordmill.schemas.config import absolute_path

HEADER_SUFFIXES = (".hdr", ".hdr.gz")
VALUES_SUFFIXES = (".img", ".img.gz")
# A header begins with its own size, in either byte order.
_VERSIONS = {
    size.to_bytes(4, order): version
    for size, version in ((348, 1), (540, 2))
    for order in ("little", "big")
}
_MAGIC_AT = {1: 344, 2: 4}
_ONE_FILE, _TWO_FILES = b"n+", b"ni"
# The other bits of xyzt_units concern time, and writers put all sorts of things there.
_SPACE_BITS = 0b111
_UNITS = {1: "m", 2: "mm", 3: "um"}
_GEOMETRY = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "pixdim", "xyzt_units", "dim_info"),
)
_SCALED = "The header's slope and intercept were applied, as in every NIfTI reader."


def _magic(start: bytes) -> bytes:
    at = _MAGIC_AT[_VERSIONS[start[:4]]]
    return start[at : at + 2]


def is_header(path: str, start: bytes) -> bool:
    """Analyze has no magic bytes, so its name counts too."""
    if start[:4] not in _VERSIONS:
        return False
    return _magic(start) in (_ONE_FILE, _TWO_FILES) or path.lower().endswith(HEADER_SUFFIXES)


def _beside(path: str, suffixes: tuple[str, ...]) -> str | None:
    """Returns the other file of a pair, whether or not both are compressed."""
    uncompressed = path[: -len(".gz")] if path.lower().endswith(".gz") else path
    stem = os.path.splitext(uncompressed)[0]
    for suffix in suffixes:
        for spelling in suffix, suffix.upper():
            if storage.stat(stem + spelling):
                return stem + spelling
    return None


def header_of(path: str) -> str | None:
    """Returns the header that describes a .img file, if there is one."""
    header = _beside(path, HEADER_SUFFIXES) if path.lower().endswith(VALUES_SUFFIXES) else None
    return header if header and is_header(header, start_of(header)[0]) else None


def _parsed_header(start: bytes) -> Any:
    nibabel = import_extra("nibabel", "arrays", "Reading NIfTI")
    module = nibabel.nifti1 if _VERSIONS[start[:4]] == 1 else nibabel.nifti2
    name = f"Nifti{_VERSIONS[start[:4]]}"
    if _magic(start) == _ONE_FILE:
        kind = getattr(module, f"{name}Header")
    elif _magic(start) == _TWO_FILES:
        kind = getattr(module, f"{name}PairHeader")
    else:
        # SPM keeps a slope and an intercept in fields that Analyze leaves unused.
        kind = nibabel.Spm2AnalyzeHeader
    return kind(start[: kind.sizeof_hdr])


def _affine(header: Any) -> Any:
    """Returns None where the header does not say how the volume lies in the body."""
    if not header["sform_code"] and not header["qform_code"]:
        return None
    affine = header.get_best_affine()
    # Some writers leave the third column of a single slice empty.
    if not affine[:3, 2].any():
        affine[:3, 2] = np.cross(affine[:3, 0], affine[:3, 1])
    if not np.isfinite(affine).all() or not np.linalg.det(affine[:3, :3]):
        return None
    return affine


def open_nifti(path: str) -> Raw:
    """`path` is that of the header."""
    start, is_gzip = start_of(path)
    with decoding(path), warnings.catch_warnings(action="ignore"):
        header = _parsed_header(start)
        shape, dtype = header.get_data_shape(), header.get_data_dtype()
        # The standard has time in fourth place, but a few modalities are as often there.
        axes = "xyz?c??"[: len(shape)]
        more: dict[str, Any] = {}
        unit = ""
        if _magic(start) in (_ONE_FILE, _TWO_FILES):
            unit = _UNITS.get(int(header["xyzt_units"]) & _SPACE_BITS, "")
            more["affine"] = _affine(header)
            more["nifti_geometry"] = {name: header[name].tolist() for name in _GEOMETRY}
        sizes = zip(axes, header.get_zooms(), strict=True)
        more["spacing"] = Spacing.of((axis, size, unit) for axis, size in sizes)
        if dtype.names:
            shape, axes, dtype = (len(dtype.names), *shape), f"c{axes}", np.dtype(np.uint8)
        else:
            slope, intercept = header.get_slope_inter()
            if slope is not None and (slope, intercept or 0) != (1, 0):
                more["scaling"] = slope, intercept or 0
                more["dtype"] = np.result_type(dtype, "f8")
                more["warnings"] = [_SCALED]
        offset = header.get_data_offset()

    values: str | None = path
    if _magic(start) == _ONE_FILE:
        # Some writers leave 0 where the values follow the header at once.
        offset = offset or header.single_vox_offset
    else:
        values = _beside(path, VALUES_SUFFIXES)
        more["header_path"] = path
        is_gzip = values is not None and values.lower().endswith(".gz")
    if values is None:
        reason = "it is a header, and the .img file with its values is missing."
        raise InputError(path, reason, "Put that beside it, under the same name.")
    more |= {"axes": axes, "usual_unit": "mm", "is_x_first": True, "is_fortran": True}
    return Raw.of(values, shape, dtype, offset=offset, is_read_whole=is_gzip, **more)


def write_nifti(
    path: str, values: NDArray[Any], affine: NDArray[np.float64], geometry: Mapping[str, Any]
) -> None:
    """Takes z, y, x and any channels. A `Stored.nifti_geometry` takes the place of the affine."""
    nibabel = import_extra("nibabel", "medical", "Writing NIfTI")
    if not path.lower().endswith((".nii", ".nii.gz")):
        raise UsageError(f"{path}: the name of a NIfTI file ends in .nii or .nii.gz.")
    values = values[..., 0] if values.shape[3:] == (1,) else values
    # Many viewers read none of these types.
    if values.dtype.kind == "b" or (values.dtype.kind in "iu" and values.itemsize == 8):
        ends = values.min(), values.max()
        values = values.astype(np.result_type(*(np.min_scalar_type(int(end)) for end in ends)))
    elif values.dtype == np.float16:
        values = values.astype(np.float32)
    image = nibabel.Nifti1Image(values.swapaxes(0, 2), None, dtype=values.dtype)
    image.header.set_sform(affine, "scanner")
    image.header.set_qform(affine, "scanner")
    image.header.set_xyzt_units("mm")
    for name, value in geometry.items():
        image.header[name] = value
    data = image.to_bytes()
    is_gzip = path.lower().endswith(".gz")
    storage.write_bytes(
        str(absolute_path(path)), igzip.compress(data, mtime=0) if is_gzip else data
    )
