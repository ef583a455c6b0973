"""The one array reader. A format is told by its content, and is read in boxes."""

import functools
import math
import os

from recordmill import storage
from recordmill.errors import InputError, UsageError
from recordmill.formats import images
from recordmill.formats.arrays import hdf5, mrc, nifti, raw, stores
from recordmill.formats.arrays.array import Array
from recordmill.formats.arrays.axes import resolve_axes
from recordmill.formats.arrays.chunked import open_chunked
from recordmill.formats.arrays.pictures import WholePicture
from recordmill.formats.arrays.slices import Slices, slice_files
from recordmill.formats.arrays.stored import Limits, Stored, large_chunks, place_of
from recordmill.formats.arrays.tiffs import open_tiff
from recordmill.formats.files import blaming, is_folder, stat_input
from recordmill.formats.foreign import is_dicom, refuse_foreign
from recordmill.formats.images.tiff import Tiff
from recordmill.schemas.description import NUMBERS
from recordmill.schemas.volumes import Volume, axis_order
from recordmill.storage.base import is_hidden

__all__ = ["Array", "Limits", "Stored", "open_array", "open_stored", "resolve_axes"]

FOLDER_SUFFIXES = (".zarr", ".n5")
HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")
# These may keep values in other files.
LINKING_SUFFIXES = (
    *(*HDF5_SUFFIXES, ".ome.tif", ".ome.tiff"),
    *(*nifti.HEADER_SUFFIXES, *nifti.VALUES_SUFFIXES),
)
_SLICE_SUFFIXES = (*images.SUFFIXES, ".npy", ".mrc", ".btf", ".tf8")
SUFFIXES = (
    *(*FOLDER_SUFFIXES, *HDF5_SUFFIXES, *mrc.SUFFIXES, *_SLICE_SUFFIXES),
    *(".nii", ".nii.gz", *nifti.HEADER_SUFFIXES, ".mrc.gz", ".map.gz"),
)
_READABLE = (
    "Readable are HDF5, .npy, Zarr, N5, precomputed, TIFF, NIfTI, MRC, ordinary images, and "
    "folders of slices."
)
_DEFAULT_LIMITS = Limits()


def _refuse_foreign_series(folder: str) -> None:
    """Names the format of a folder's first file, since a DICOM series may have any names."""
    for file in storage.list_files(folder):
        if not is_hidden(storage.split(file.path)[1]):
            refuse_foreign(file.path, raw.start_of(file.path)[0])
            return


def _open_folder(path: str, name: str, limits: Limits, as_labels: bool) -> Stored:
    if stores.node_at(path):
        return open_chunked(path, name)
    if not slice_files(path, _SLICE_SUFFIXES):
        if stores.arrays_below(path):
            return open_chunked(path, name)
        _refuse_foreign_series(path)
    open_slice = functools.partial(
        _open_file, name="", limits=limits, as_labels=as_labels, is_slice=True
    )
    return Slices.open(path, name, _SLICE_SUFFIXES, open_slice)


def _open_file(
    path: str, name: str, limits: Limits, as_labels: bool, is_slice: bool = False
) -> Stored:
    (start, is_gzip), lower = raw.start_of(path), path.lower().removesuffix(".gz")
    stored: Stored
    # First, since values without a header may begin with any bytes.
    header = nifti.header_of(path)
    if header:
        stored = nifti.open_nifti(header)
    elif start.startswith(Tiff.starts) and not is_gzip and not is_dicom(path, start):
        return open_tiff(path, name, limits, as_labels, is_slice)
    elif start.startswith(hdf5.SIGNATURE) or lower.endswith(HDF5_SUFFIXES):
        return hdf5.Hdf5.open(path, name, limits)
    elif start.startswith(raw.NPY) or lower.endswith(".npy"):
        stored = raw.open_npy(path, is_gzip)
    elif nifti.is_header(path, start):
        stored = nifti.open_nifti(path)
    elif mrc.is_mrc(start) or lower.endswith(mrc.SUFFIXES):
        return mrc.open_mrc(path, name, start, is_gzip, as_labels)
    elif hdf5.has_signature(path):
        return hdf5.Hdf5.open(path, name, limits)
    elif is_gzip:
        refuse_foreign(path, start)
        reason = "it is compressed with gzip, which is read only around NIfTI, MRC and .npy."
        raise InputError(path, reason, "Unpack it first.")
    else:
        try:
            stored = WholePicture.open(path, limits.max_pixels, as_labels)
        except InputError as error:
            if lower.endswith(images.SUFFIXES) or "known format" not in error.reject.reason:
                raise
            reason = f"it is not an array of a known format. {_READABLE}"
            raise InputError(path, reason, "Save it as one of those.") from error
    if name:
        raise InputError(place_of(path, name), "it holds one array.", f"Leave out ':{name}'.")
    return stored


def open_stored(volume: Volume, limits: Limits = _DEFAULT_LIMITS, *, as_labels: bool) -> Stored:
    """Reads the header alone. As labels, a palette image gives its indices and not its colours."""
    path, name = volume.path, volume.dataset
    with blaming(str(volume)):
        if is_folder(path):
            stored = _open_folder(path, name, limits, as_labels)
        else:
            stored = _open_file(stat_input(path).path, name, limits, as_labels)
    if stored.dtype.name not in NUMBERS or not all(stored.shape):
        reason = f"it holds {stored.dtype} of shape {stored.shape}, not rows of numbers."
        raise InputError(str(stored), reason, "Save it as one numeric array.")
    chunk_mb = math.prod(stored.chunks) * stored.dtype.itemsize / 1e6
    if chunk_mb > limits.max_block_mb and not isinstance(stored, WholePicture):
        raise large_chunks(str(stored), chunk_mb, limits.max_block_mb)
    return stored


def holds_an_array(path: str) -> bool:
    """Tells a file of one of the formats from text, without the extra that may read it."""
    if is_folder(path) or path.lower().endswith((".npy", *HDF5_SUFFIXES, *images.SUFFIXES)):
        return True
    with blaming(stat_input(path).path):
        start, _ = raw.start_of(path)
    magic = raw.NPY, hdf5.SIGNATURE, *Tiff.starts
    if start.startswith(magic) or (mrc.is_mrc(start) and b"\0" in start):
        return True
    return nifti.is_header(path, start) or nifti.header_of(path) is not None


def open_array(
    path: str | os.PathLike[str], axes: str | None = None, *, is_mask: bool = False
) -> Array:
    """Opens PATH, or PATH:NAME in a file of several arrays. Reads only its header.

    `axes`, such as "zyx" or "cyx", are needed where the file does not name its own. With
    `is_mask`, a palette image gives its indices, and IMOD's bytes the ids that IMOD shows.
    """
    try:
        volume, given = Volume.model_validate(os.fspath(path)), axes and axis_order(axes)
    except ValueError as error:
        raise UsageError(f"open_array({path!r}, {axes!r}): {error}") from error
    stored = open_stored(volume, as_labels=is_mask)
    stored.check()
    return Array(stored, resolve_axes(stored, given, "yx", "axes="))
