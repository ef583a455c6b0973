"""DICOM-SEG and RTSTRUCT, laid on the slices of the series that they were drawn on."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill import storage
from recordmill.errors import InputError
from recordmill.formats.arrays.dicom.headers import TO_RAS, Frame, Header, numbers, parsing
from recordmill.formats.arrays.dicom.pixels import read_frame, require_codec
from recordmill.formats.arrays.dicom.stacks import Stack
from recordmill.formats.arrays.dicom.volumes import DicomVolume
from recordmill.formats.arrays.segments import Segmentation
from recordmill.formats.arrays.stored import COPY_AGAIN

_OFF_THE_SLICES = "Export the series whole, or give the series that the mask was drawn on."
# In pixels.
_GRID_TOLERANCE = 0.1


def _read_whole(path: str, pydicom: Any) -> Any:
    with storage.open_file(path) as file:
        return pydicom.dcmread(file, stop_before_pixels=True, force=True)


@dataclass(eq=False)
class Seg(Segmentation):
    """Its frames may be in any order, flipped or cropped, and the empty ones may be left out."""

    stack: Stack
    labels: dict[int, str]
    kind: str
    full_value: int
    frames: dict[int, list[tuple[Frame, NDArray[np.int64]]]]
    """By slice, each with the 2 x 3 matrix from its row, column and 1 to those of the slice."""

    def _marked(self, frame: Frame) -> Iterator[tuple[int, NDArray[np.bool_]]]:
        values = read_frame(frame.pixels, frame.number)[..., 0]
        if self.kind == "LABELMAP":
            yield from ((int(each), values == each) for each in np.unique(values) if each)
            return
        if self.kind == "FRACTIONAL" and ((values != 0) & (values != self.full_value)).any():
            remedy = "Threshold it, and save it as a binary segmentation."
            raise InputError(self.path, "it holds probabilities, which are no classes.", remedy)
        yield frame.segment, values != 0

    def planes(self, z: int) -> Iterator[tuple[str, NDArray[np.bool_]]]:
        shape = self.stack.frames[z].pixels.shape[:2]
        for frame, matrix in self.frames.get(z, ()):
            is_in_place = frame.pixels.shape[:2] == shape and (matrix == np.eye(2, 3)).all()
            for number, marked in self._marked(frame):
                if is_in_place:
                    yield self.labels[number], marked
                    continue
                places = np.argwhere(marked) @ matrix[:, :2].T + matrix[:, 2]
                if (places < 0).any() or (places >= shape).any():
                    reason = f"it marks pixels outside of {self.stack.title}."
                    raise InputError(self.path, reason, _OFF_THE_SLICES)
                placed = np.zeros(shape, bool)
                placed[tuple(places.T)] = True
                yield self.labels[number], placed


def _place_frame(frame: Frame, stack: Stack) -> tuple[int, NDArray[np.int64]]:
    path, (rows, columns, _) = frame.pixels.path, frame.pixels.shape
    if frame.steps is None:
        raise InputError(path, "its frames have no positions.", "Export it again.")
    pixels = np.array([[0, 0], [rows, 0], [0, columns]])
    corners = stack.locate(pixels @ np.reshape(frame.steps, (2, 3)) + np.array(frame.position))
    z = stack.slice_at(corners[:, 0])
    if z is None:
        reason = f"its frame {frame.number + 1} lies on no slice of {stack.title}."
        raise InputError(path, reason, _OFF_THE_SLICES)
    start, down, along = corners[:, 1:] - stack.shifts[z]
    matrix = np.rint(np.column_stack([(down - start) / rows, (along - start) / columns, start]))
    distance = np.abs(pixels @ matrix[:, :2].T + matrix[:, 2] - [start, down, along]).max()
    if distance > _GRID_TOLERANCE or np.abs(matrix[:, :2]).sum() != 2:
        reason = f"its pixels have another size or place than those of {stack.title}."
        raise InputError(path, reason, "Export it again with that series as its reference.")
    return z, matrix.astype(np.int64)


def _open_seg(header: Header, stack: Stack) -> Seg:
    path = header.file.path
    require_codec(header.frames[0].pixels)
    with parsing(path) as pydicom:
        dataset = _read_whole(path, pydicom)
        labels = {
            int(each.SegmentNumber): str(
                each.get("SegmentLabel") or f"segment {each.SegmentNumber}"
            )
            for each in dataset.SegmentSequence
            if each.SegmentNumber
        }
        kind, full_value = dataset.SegmentationType, dataset.get("MaximumFractionalValue", 1)
    frames = defaultdict(list)
    for frame in header.frames:
        z, matrix = _place_frame(frame, stack)
        frames[z].append((frame, matrix))
    return Seg(path, list(labels.values()), stack, labels, str(kind), full_value, dict(frames))


def fill(outlines: list[NDArray[np.float64]], shape: tuple[int, int]) -> NDArray[np.bool_]:
    """Marks the pixels whose centres lie within an odd number of these closed outlines."""
    crossings = np.zeros((shape[0], shape[1] + 1), np.uint8)
    starts = np.concatenate(outlines)
    ends = np.concatenate([np.roll(each, -1, axis=0) for each in outlines])
    first, stop = np.ceil(np.sort([starts[:, 0], ends[:, 0]], axis=0)).clip(0, shape[0]).astype(int)
    edges = np.repeat(np.arange(len(starts)), stop - first)
    rows = first[edges] + np.arange(len(edges)) - np.searchsorted(edges, edges)
    (y0, x0), (y1, x1) = starts[edges].T, ends[edges].T
    columns = np.ceil(x0 + (rows - y0) * (x1 - x0) / (y1 - y0)).clip(0, shape[1]).astype(int)
    np.bitwise_xor.at(crossings, (rows, columns), 1)
    return np.bitwise_xor.accumulate(crossings, axis=1)[:, :-1].astype(bool)


def _closed_outlines(path: str) -> Iterator[tuple[str, list[NDArray[np.float64]]]]:
    """Yields each region's name and its outlines in RAS. Points and lines enclose nothing."""
    with parsing(path) as pydicom:
        dataset = _read_whole(path, pydicom)
        stated = dataset.get_item("ROIContourSequence")
        if stated is None or (stated.is_raw and len(stated.value or b"") < stated.length):
            raise InputError(path, "it is cut off before the end of its contours.", COPY_AGAIN)
        names = {each.ROINumber: str(each.ROIName) for each in dataset.StructureSetROISequence}
        regions = []
        for region in dataset.ROIContourSequence:
            contours = region.get("ContourSequence") or ()
            closed = (each for each in contours if each.ContourGeometricType.startswith("CLOSED"))
            # An outline that is stated twice would be its own hole.
            distinct = dict.fromkeys(tuple(numbers(each, "ContourData")) for each in closed)
            outlines = [np.reshape(each, (-1, 3)) * TO_RAS for each in distinct if each]
            number = region.ReferencedROINumber
            regions.append((names[number] or f"region {number}", outlines))
    return (each for each in regions if each[1])


@dataclass(eq=False)
class Contours(Segmentation):
    stack: Stack

    @functools.cached_property
    def _outlines(self) -> dict[int, list[tuple[str, list[NDArray[np.float64]]]]]:
        """By slice, each region's name and its outlines in rows and columns."""
        by_slice = defaultdict(list)
        for name, outlines in _closed_outlines(self.path):
            own = defaultdict(list)
            for points in map(self.stack.locate, outlines):
                z = self.stack.slice_at(points[:, 0])
                if z is None:
                    reason = f"an outline of '{name}' lies on no slice of {self.stack.title}."
                    raise InputError(self.path, reason, _OFF_THE_SLICES)
                own[z].append((points[:, 1:] - self.stack.shifts[z]).round(6))
            for z, in_slice in own.items():
                by_slice[z].append((name, in_slice))
        return by_slice

    def planes(self, z: int) -> Iterator[tuple[str, NDArray[np.bool_]]]:
        rows, columns, _ = self.stack.frames[z].pixels.shape
        for name, outlines in self._outlines.get(z, ()):
            yield name, fill(outlines, (rows, columns))


def open_segmentation(header: Header, image: DicomVolume) -> Segmentation:
    path = header.file.path
    if not image.stack or not image.series.has_mask(header):
        is_of_the_study = header.study_uid == image.series.first.study_uid
        other = "another series" if is_of_the_study else "a series of another study"
        reason = f"it was drawn on {other}, and not on {image.series.title} in {image.path}."
        raise InputError(path, reason, "Give the series that it refers to.")
    if header.modality == "SEG":
        return _open_seg(header, image.stack)
    return Contours(path, [name for name, _ in _closed_outlines(path)], image.stack)
