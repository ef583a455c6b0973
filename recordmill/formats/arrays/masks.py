"""Opening a mask for its image, and laying it on the image's grid."""

from collections.abc import Sequence

from recordmill.errors import InputError
from recordmill.formats.arrays.alignment import aligned
from recordmill.formats.arrays.array import Array
from recordmill.formats.arrays.dicom.masks import open_segmentation
from recordmill.formats.arrays.dicom.series import has_dicom, read_headers
from recordmill.formats.arrays.dicom.volumes import DicomVolume, Straightened, regular
from recordmill.formats.arrays.regridded import regridded
from recordmill.formats.arrays.segments import Painting, segment_mask
from recordmill.formats.arrays.stored import Stored
from recordmill.storage import FileInfo


def open_dicom_masks(files: Sequence[FileInfo], image: Stored, painting: Painting) -> Stored | None:
    """Returns None unless the files are DICOM-SEG or RTSTRUCT, with no images among them."""
    if not has_dicom(files):
        return None
    headers, faults = read_headers(files)
    if faults:
        raise faults[0]
    if not headers or not all(each.is_mask for each in headers):
        return None
    series = image.slices if isinstance(image, Straightened) else image
    if not isinstance(series, DicomVolume):
        reason = f"it is a mask for a DICOM series, and {image} is none."
        raise InputError(files[0].path, reason, "Give the series that it was drawn on.")
    own = [each for each in headers if series.series.has_mask(each)] or headers
    segmentations = [open_segmentation(each, series) for each in own]
    mask = segment_mask(segmentations, series.shape[:3], series, painting)
    return regular(mask, series.stack, as_labels=True, may_resample=True)


def on_the_grid(other: Array, image: Array, *, as_labels: bool, may_resample: bool) -> Array:
    """Returns a mask or a further channel with the image's voxels, by both headers."""
    try:
        return aligned(other, image)
    except InputError:
        moved = regridded(other, image, as_labels=as_labels, may_resample=may_resample)
        if not moved:
            raise
        return moved
