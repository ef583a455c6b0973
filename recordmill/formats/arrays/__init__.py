"""The one array reader. A format is told by its content, and is read in boxes."""

import functools
import math
import os
from collections.abc import Sequence

from recordmill import storage
from recordmill.errors import InputError, UsageError
from recordmill.formats import images
from recordmill.formats.arrays import hdf5, itk_files, mrc, nifti, raw, stores
from recordmill.formats.arrays.alignment import orientation_of, turn_into
from recordmill.formats.arrays.array import Array
from recordmill.formats.arrays.axes import resolve_axes
from recordmill.formats.arrays.chunked import open_chunked
from recordmill.formats.arrays.dicom.series import has_dicom
from recordmill.formats.arrays.dicom.volumes import DicomVolume, open_dicom, regular
from recordmill.formats.arrays.masks import on_the_grid, open_dicom_masks
from recordmill.formats.arrays.pictures import WholePicture
from recordmill.formats.arrays.resampled import Resampled, resampled_array, resampling_of
from recordmill.formats.arrays.segments import Overlaps, Painting
from recordmill.formats.arrays.slices import Slices, slice_files
from recordmill.formats.arrays.stored import Limits, Stored, large_chunks, place_of
from recordmill.formats.arrays.tiffs import open_tiff
from recordmill.formats.files import blaming, is_folder, stat_input
from recordmill.formats.foreign import is_dicom, refuse_foreign, starts_as_dicom
from recordmill.formats.images.tiff import Tiff
from recordmill.schemas.description import NUMBERS
from recordmill.schemas.volumes import (
    AS_STORED,
    ListedVolume,
    Volume,
    axis_order,
    orientation_code,
    voxel_sizes,
)
from recordmill.storage import FileInfo
from recordmill.storage.base import is_hidden

__all__ = ["Array", "Limits", "Stored", "open_array", "open_stored", "resolve_axes"]

FOLDER_SUFFIXES = (".zarr", ".n5")
HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")
# These may keep values in other files.
LINKING_SUFFIXES = (
    *(*HDF5_SUFFIXES, ".ome.tif", ".ome.tiff"),
    *(*nifti.HEADER_SUFFIXES, *nifti.VALUES_SUFFIXES, *itk_files.HEADER_SUFFIXES),
)
_SLICE_SUFFIXES = (*images.SUFFIXES, ".npy", ".mrc", ".btf", ".tf8")
SUFFIXES = (
    *(*FOLDER_SUFFIXES, *HDF5_SUFFIXES, *mrc.SUFFIXES, *_SLICE_SUFFIXES),
    *(".nii", ".nii.gz", *nifti.HEADER_SUFFIXES, ".mrc.gz", ".map.gz"),
    *itk_files.SUFFIXES,
)
_READABLE = (
    "Readable are HDF5, .npy, Zarr, N5, precomputed, TIFF, NIfTI, MRC, DICOM, NRRD, MetaImage, "
    "ordinary images, and folders of slices."
)
_DEFAULT_LIMITS = Limits()
_OWN_SEGMENTS = Painting()


def _refuse_foreign_series(folder: str) -> None:
    """Names the format of a folder's first file."""
    for file in storage.list_files(folder):
        if not is_hidden(storage.split(file.path)[1]):
            refuse_foreign(file.path, raw.start_of(file.path)[0])
            return


def dicom_files(volume: Volume) -> list[FileInfo]:
    """Returns the files among which a series is sought, or none if the volume is no DICOM."""
    path = volume.path
    if isinstance(volume, ListedVolume):
        return list(map(stat_input, volume.files))
    if not is_folder(path):
        file = stat_input(path)
        return [file] if not path.lower().endswith(SUFFIXES) and has_dicom([file]) else []
    if stores.node_at(path):
        return []
    slices = slice_files(path, _SLICE_SUFFIXES).values()
    if slices:
        # A viewer may have left a preview among the DICOM files.
        others = sorted(set(storage.list_files(path)).difference(slices))
        return others if len(others) > len(slices) and has_dicom(others) else []
    if stores.arrays_below(path):
        return []
    files = [file for _, file in sorted(storage.walk(path).files.items())]
    return files if has_dicom(files) else []


def _open_folder(path: str, name: str, limits: Limits, as_labels: bool) -> Stored:
    if stores.node_at(path):
        return open_chunked(path, name)
    files = dicom_files(Volume(path=path))
    if files:
        return open_dicom(path, files, name)
    if not slice_files(path, _SLICE_SUFFIXES):
        if stores.arrays_below(path):
            return open_chunked(path, name)
        _refuse_foreign_series(path)
    open_slice = functools.partial(
        _open_file, name="", limits=limits, as_labels=as_labels, is_slice=True
    )
    return Slices.open(path, name, _SLICE_SUFFIXES, open_slice)


def _open_file(
    path: str,
    name: str,
    limits: Limits,
    as_labels: bool,
    is_slice: bool = False,
    painting: Painting = _OWN_SEGMENTS,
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
    elif starts_as_dicom(path, start) and not is_gzip and not lower.endswith(mrc.SUFFIXES):
        return open_dicom(path, [stat_input(path)], name)
    elif start.startswith(itk_files.NRRD) and not is_gzip:
        stored = itk_files.open_nrrd(path, painting if as_labels else None)
    elif itk_files.is_meta_image(start) and not is_gzip:
        stored = itk_files.open_meta_image(path)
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


def open_stored(
    volume: Volume,
    limits: Limits = _DEFAULT_LIMITS,
    *,
    as_labels: bool,
    may_resample: bool = False,
    painting: Painting = _OWN_SEGMENTS,
    image: Stored | None = None,
) -> Stored:
    """Reads the header alone. As labels, a palette image gives its indices and not its colours.

    With `may_resample`, irregular DICOM slices are put on a regular grid. A DICOM-SEG or RTSTRUCT
    needs the `image` that it was drawn on.
    """
    path, name = volume.path, volume.dataset
    with blaming(str(volume)):
        drawn = open_dicom_masks(dicom_files(volume), image, painting) if image else None
        if drawn:
            stored = drawn
        elif isinstance(volume, ListedVolume):
            stored = open_dicom(path, dicom_files(volume), "")
        elif is_folder(path):
            stored = _open_folder(path, name, limits, as_labels)
        else:
            stored = _open_file(stat_input(path).path, name, limits, as_labels, painting=painting)
        if isinstance(stored, DicomVolume):
            stored = regular(stored, stored.stack, as_labels=as_labels, may_resample=may_resample)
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
    if starts_as_dicom(path, start) or itk_files.is_meta_image(start):
        return True
    magic = raw.NPY, hdf5.SIGNATURE, itk_files.NRRD, *Tiff.starts
    if start.startswith(magic) or (mrc.is_mrc(start) and b"\0" in start):
        return True
    return nifti.is_header(path, start) or nifti.header_of(path) is not None


def open_array(
    path: str | os.PathLike[str],
    axes: str | None = None,
    *,
    is_mask: bool = False,
    like: Array | None = None,
    segments: Sequence[str] = (),
    overlaps: Overlaps | None = None,
    orientation: str | None = None,
    spacing: Sequence[float] | None = None,
) -> Array:
    """Opens PATH, or PATH:NAME in a file of several arrays. Reads only its header.

    `axes`, such as "zyx" or "cyx", are needed where the file does not name its own. With
    `is_mask`, a palette image gives its indices, and IMOD's bytes the ids that IMOD shows.
    `like` lays it on the grid of another array, as a DICOM-SEG or RTSTRUCT must be. The other
    keywords are as the flags of `patches`. With `spacing`, an image is read once, for its range.
    """
    try:
        volume, given = Volume.model_validate(os.fspath(path)), axes and axis_order(axes)
        orientation = orientation and orientation_code(orientation)
        spacing = spacing and voxel_sizes(spacing)
    except ValueError as error:
        raise UsageError(f"open_array({path!r}, {axes!r}): {error}") from error
    if like and isinstance(like.stored, Resampled):
        own = open_array(
            path,
            axes,
            is_mask=is_mask,
            like=like.stored.array,
            segments=segments,
            overlaps=overlaps,
        )
        is_labels = is_mask or bool(own.stored.segment_names)
        return resampled_array(own, like.stored.resampling, as_labels=is_labels).turned(*like.turn)
    stored = open_stored(
        volume,
        as_labels=is_mask,
        may_resample=bool(spacing),
        painting=Painting(segments, overlaps),
        image=like.stored if like else None,
    )
    stored.check()
    as_labels = is_mask or bool(stored.segment_names)
    array = Array(stored, resolve_axes(stored, given, "zyx" if like else "yx", "axes="))
    if like:
        return on_the_grid(array, like, as_labels=as_labels, may_resample=True)
    if orientation and orientation != AS_STORED:
        if not orientation_of(array):
            raise InputError(str(array), "its header gives no orientation.", "Leave that out.")
        array = array.turned(*turn_into(array, orientation))
    if spacing:
        return resampled_array(array, resampling_of(array, spacing), as_labels=as_labels)
    return array
