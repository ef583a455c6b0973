"""A DICOM series as an array."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.cores import usable_cores
from recordmill.errors import InputError
from recordmill.formats.arrays.dicom.headers import Frame, Header
from recordmill.formats.arrays.dicom.pixels import read_frame, require_codec
from recordmill.formats.arrays.dicom.series import (
    Series,
    only_series,
    read_headers,
    sort_into_series,
)
from recordmill.formats.arrays.dicom.stacks import Stack
from recordmill.formats.arrays.planes import Planes, body_fields, plane_fields
from recordmill.formats.arrays.spacing import Spacing
from recordmill.formats.arrays.stored import Region, region_shape
from recordmill.storage import FileInfo

_WHOLE_TYPES = tuple(map(np.dtype, ("u1", "i1", "u2", "i2", "i4", "u4")))
_LEAST_PLANES_FOR_THREADS = 32
_INVERTED = "Viewers show these with the lowest value white. The values are stored as they are."


def _exact_dtype(frames: Sequence[Frame]) -> np.dtype[Any]:
    """Returns the smallest that holds whatever the slopes and intercepts could give."""
    ends = []
    for frame in frames:
        if frame.pixels.is_float and (frame.slope, frame.intercept) == (1, 0):
            return np.result_type(*{each.pixels.dtype for each in frames})
        if frame.pixels.is_float or frame.slope % 1 or frame.intercept % 1:
            return np.dtype(np.float64)
        ends += [end * frame.slope + frame.intercept for end in frame.pixels.value_range]
    for dtype in _WHOLE_TYPES:
        if np.iinfo(dtype).min <= min(ends) and max(ends) <= np.iinfo(dtype).max:
            return dtype
    return np.dtype(np.int64)


@dataclass(kw_only=True, eq=False)
class DicomVolume(Planes):
    frames: Sequence[Frame]
    stack: Stack | None
    """None for a picture without a position."""
    series: Series
    """With only its first header."""
    own_files: Sequence[FileInfo]

    def plane(self, z: int) -> NDArray[Any]:
        frame = self.frames[z]
        values = read_frame(frame.pixels, frame.number).astype(self.dtype)
        # Whole numbers may wrap around on the way, and still end right.
        if frame.slope != 1:
            values *= self._in_own_type(frame.slope)
        if frame.intercept:
            values += self._in_own_type(frame.intercept)
        return values

    def read(self, region: Region) -> NDArray[Any]:
        """The codecs let other threads run."""
        planes = range(region[0].start, region[0].stop)
        if len(planes) < _LEAST_PLANES_FOR_THREADS:
            return super().read(region)
        values = np.empty(region_shape(region), self.dtype)

        def fill(z: int) -> None:
            values[z - planes.start] = self.plane(z)[region[1:]]

        with ThreadPoolExecutor(usable_cores()) as pool:
            list(pool.map(fill, planes))
        return values

    def _in_own_type(self, number: float) -> NDArray[Any]:
        return np.array(number if self.dtype.kind == "f" else int(number)).astype(self.dtype)

    def files(self) -> list[FileInfo]:
        return list(self.own_files)


def _refuse_lookup_tables(header: Header) -> None:
    pixels = header.frames[0].pixels
    if header.has_lookup_table or pixels.photometric == "PALETTE COLOR":
        remedy = "Export it with its values applied, as with pydicom's apply_modality_lut."
        raise pixels.fault("has its values in a lookup table, which is not read", remedy)


def volume_of(series: Series) -> DicomVolume:
    """Its affine is wrong if the stack has an irregularity: see `regular`."""
    frames: Sequence[Frame] = series.first.frames
    for header in series.headers:
        _refuse_lookup_tables(header)
        require_codec(header.frames[0].pixels)
    if frames[0].position is None:
        sizes = zip("yx", frames[0].pixel_size or (), strict=False)
        stack = None
        geometry: dict[str, Any] = {
            "spacing": Spacing.of((axis, size, "mm") for axis, size in sizes)
        }
    else:
        stack = Stack.of(series)
        frames, geometry = stack.frames, body_fields(stack.affine(stack.step))
    is_inverted = frames[0].pixels.photometric == "MONOCHROME1"
    return DicomVolume(
        path=series.place,
        dtype=_exact_dtype(frames),
        frames=frames,
        stack=stack,
        series=Series(series.headers[:1], series.left_out_as),
        own_files=series.files,
        warnings=[_INVERTED] if is_inverted else (),
        **plane_fields((len(frames), *frames[0].pixels.shape)),
        **geometry,
    )


def open_dicom(place: str, files: Sequence[FileInfo], choice: str) -> DicomVolume:
    """Opens the one series among the files, or the one that `choice` names."""
    headers, faults = read_headers(files)
    if faults:
        raise faults[0]
    found, masks = sort_into_series(headers)
    if masks and not found:
        reason = f"it is a DICOM {masks[0].modality}, a mask that lies on the slices of a series."
        remedy = "Give it as that series' mask: to 'patches', or to open_array with like=."
        raise InputError(place, reason, remedy)
    how = f"after a colon, as in {place}:CT"
    return volume_of(only_series(place, found, [choice] if choice else [], how))


@dataclass(kw_only=True, eq=False)
class Straightened(Planes):
    """Irregular slices on a regular grid: images linearly, and masks by the nearest pixel."""

    slices: Planes
    heights: NDArray[np.float64]
    """Of the slices."""
    wanted_heights: NDArray[np.float64]
    shifts: NDArray[np.float64]
    """Where each slice's first pixel lies in the grid."""
    as_labels: bool

    @functools.cached_property
    def _recent(self) -> dict[int, NDArray[Any]]:
        return {}

    def _shifted(self, z: int) -> NDArray[Any]:
        from scipy import ndimage

        if z not in self._recent:
            values = self.slices.plane(z).astype(self.dtype)
            for far in [each for each in self._recent if abs(each - z) > 1]:
                del self._recent[far]
            self._recent[z] = ndimage.affine_transform(
                values,
                np.eye(3),
                offset=(*-self.shifts[z], 0),
                output_shape=self.shape[1:],
                order=0 if self.as_labels else 1,
                mode="grid-constant",
                # What the scanner did not see counts as its darkest value, such as air.
                cval=0 if self.as_labels else values.min(),
            )
        return self._recent[z]

    def plane(self, z: int) -> NDArray[Any]:
        place = np.interp(self.wanted_heights[z], self.heights, np.arange(len(self.heights)))
        below, share = divmod(round(float(place), 3), 1)
        if self.as_labels or not share:
            return self._shifted(round(below + share))
        lower, upper = self._shifted(int(below)), self._shifted(int(below) + 1)
        return np.asarray(lower * (1 - share) + upper * share)

    def files(self) -> list[FileInfo]:
        return self.slices.files()

    def check(self) -> None:
        self.slices.check()


def regular(slices: Planes, stack: Stack | None, *, as_labels: bool, may_resample: bool) -> Planes:
    """Returns a series, or a mask on its slices, on a grid that its affine is true to."""
    if not stack or not stack.irregularity:
        return slices
    if not may_resample:
        reason = f"{stack.title} has {stack.irregularity}, so its slices make no regular grid."
        remedy = (
            "Restore any missing slice, or have 'patches' put the slices where they belong, with "
            "--spacing."
        )
        raise InputError(stack.place, reason, remedy)
    heights, shifts = stack.even_heights(), stack.shifts.round(2)
    corner = np.floor(shifts.min(axis=0))
    rows, columns = np.ceil(shifts.max(axis=0) - corner).astype(int) + slices.shape[1:3]
    return Straightened(
        path=slices.path,
        dtype=slices.dtype if as_labels else np.dtype(np.float32),
        slices=slices,
        heights=stack.heights,
        wanted_heights=heights,
        shifts=shifts - corner,
        as_labels=as_labels,
        segment_names=slices.segment_names,
        warnings=[
            *slices.warnings,
            "Series whose tilted, uneven or missing slices were resampled.",
        ],
        **plane_fields((len(heights), int(rows), int(columns), slices.shape[3])),
        **body_fields(stack.affine(heights[1], corner.tolist())),
    )
