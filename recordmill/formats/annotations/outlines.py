"""An object's pixels: from polygons, run lengths or a bitmap, drawn into any window.

Coordinates count pixels' edges, so the first pixel's centre is at (0.5, 0.5).
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Size = tuple[int, int]
"""Width and height."""
Corners = tuple[float, float, float, float]
"""Left, top, right and bottom."""

# Within a larger image, a polygon is traced in a frame of its own. pycocotools counts in 32 bits.
_MOST_FRAME_PIXELS = 1 << 31
_COUNTED_PIXELS = 1 << 24
_ELLIPSE_CORNERS = 128
_MOST_CHARACTERS_PER_RUN = 7


class Window(NamedTuple):
    """Whole pixels. Those at `right` and `bottom` are outside."""

    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def around(cls, corners: Sequence[float]) -> "Window":
        left, top, right, bottom = corners
        return cls(math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom))

    @property
    def shape(self) -> tuple[int, int]:
        return max(self.bottom - self.top, 0), max(self.right - self.left, 0)

    def shared_with(self, other: "Window") -> "Window":
        left, top = max(self.left, other.left), max(self.top, other.top)
        right, bottom = min(self.right, other.right), min(self.bottom, other.bottom)
        return Window(left, top, max(right, left), max(bottom, top))

    def within(self, outer: "Window") -> tuple[slice, slice]:
        """Returns its rows and columns in an array of the outer one."""
        rows = slice(self.top - outer.top, self.bottom - outer.top)
        return rows, slice(self.left - outer.left, self.right - outer.left)

    def strips(self, most_pixels: int) -> Iterator["Window"]:
        rows = max(most_pixels // max(self.shape[1], 1), 1)
        for top in range(self.top, self.bottom, rows):
            yield self._replace(top=top, bottom=min(top + rows, self.bottom))


def enclosing(boxes: Sequence[Sequence[float]]) -> Corners:
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def run_lengths(text: bytes) -> NDArray[np.int64]:
    """Reads COCO's compressed counts, which pycocotools can only turn into a whole mask.

    A character holds five bits, the lowest first, and a sixth that says that more follow. From the
    fourth on, a number is the difference from the last but one.
    """
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - ord("0")
    ends = np.flatnonzero(codes < 32)
    if not len(ends) or ends[-1] != len(codes) - 1 or (codes >> 6).any():
        raise ValueError("its run lengths are cut off or garbled")
    starts = np.concatenate([[0], ends[:-1] + 1])
    digits = ends + 1 - starts
    if digits.max() > _MOST_CHARACTERS_PER_RUN:
        raise ValueError("its run lengths are garbled")
    places = np.arange(len(codes)) - np.repeat(starts, digits)
    counts: NDArray[np.int64] = np.add.reduceat((codes & 31) << 5 * places, starts)
    is_negative = codes[ends] >> 4
    counts -= is_negative << 5 * digits
    counts[1::2] = counts[1::2].cumsum()
    counts[2::2] = counts[2::2].cumsum()
    return counts


@dataclass(frozen=True)
class Runs:
    """Background and object in turns, column by column through a frame."""

    frame: Window
    ends: NDArray[np.int64]

    @classmethod
    def of(cls, frame: Window, counts: Any) -> "Runs":
        counts = np.asarray(counts, np.int64)
        pixels = math.prod(frame.shape)
        if counts.min(initial=0) < 0 or counts.sum(dtype=float) != pixels:
            raise ValueError(f"its run lengths do not add up to its {pixels:,} pixels")
        return cls(frame, counts.cumsum())

    @functools.cached_property
    def corners(self) -> Window:
        starts, stops = self.ends[:-1:2], self.ends[1::2]
        is_filled = stops > starts
        if not is_filled.any():
            return Window(0, 0, 0, 0)
        height, (x, y, *_) = self.frame.shape[0], self.frame
        first_columns, tops = np.divmod(starts[is_filled], height)
        last_columns, bottoms = np.divmod(stops[is_filled] - 1, height)
        top, bottom = int(tops.min()), int(bottoms.max()) + 1
        if (first_columns != last_columns).any():
            top, bottom = 0, height
        return Window(x + int(first_columns[0]), y + top, x + int(last_columns[-1]) + 1, y + bottom)

    def draw(self, window: Window) -> NDArray[np.bool_]:
        """The window must lie within the frame. It costs its own pixels, and not the frame's."""
        height, width = window.shape
        columns, rows = np.divmod(self.ends, self.frame.shape[0])
        rows = np.minimum(np.maximum(rows + (self.frame.top - window.top), 0), height)
        places = (columns + (self.frame.left - window.left)) * height + rows
        places = np.minimum(np.maximum(places, 0), height * width)
        is_object = (np.arange(len(places)) & 1).astype(bool)
        lengths = places - np.concatenate([[0], places[:-1]])
        return np.repeat(is_object, lengths).reshape(width, height).T


class Bitmap(NamedTuple):
    corners: Window
    pixels: NDArray[np.bool_]

    @classmethod
    def at(cls, left: int, top: int, pixels: NDArray[np.bool_]) -> "Bitmap":
        return cls(Window(left, top, left + pixels.shape[1], top + pixels.shape[0]), pixels)

    def draw(self, window: Window) -> NDArray[np.bool_]:
        return self.pixels[window.within(self.corners)]


class Polygon(NamedTuple):
    points: NDArray[np.float64]
    """A row of x and y for each corner."""
    holes: Sequence["Polygon"] = ()

    @classmethod
    def of(cls, numbers: Any) -> "Polygon":
        points = np.asarray(numbers, np.float64)
        if not points.size or points.size % 2:
            raise ValueError(f"its polygon has {points.size} numbers, and not pairs of x and y")
        if not np.isfinite(points).all():
            raise ValueError("its polygon has a coordinate that is not a number")
        return cls(points.reshape(-1, 2))

    @classmethod
    def rectangle(cls, corners: Corners) -> "Polygon":
        left, top, right, bottom = corners
        return cls.of([left, top, right, top, right, bottom, left, bottom])

    @classmethod
    def ellipse(cls, centre: Sequence[float], radii: Sequence[float]) -> "Polygon":
        angles = np.linspace(0, 2 * math.pi, _ELLIPSE_CORNERS, endpoint=False)
        return cls.of(np.c_[np.cos(angles), np.sin(angles)] * radii + centre)

    @property
    def corners(self) -> Corners:
        (left, top), (right, bottom) = self.points.min(0).tolist(), self.points.max(0).tolist()
        return left, top, right, bottom

    def rotated(self, degrees: float) -> "Polygon":
        """Turns it clockwise on the screen, about its middle."""
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        middle = self.points.mean(axis=0)
        return Polygon.of((self.points - middle) @ np.array([[cos, sin], [-sin, cos]]) + middle)

    def moved(self, scale: Sequence[float], shift: Sequence[float]) -> "Polygon":
        holes = [each.moved(scale, shift) for each in self.holes]
        return Polygon(self.points * scale + shift, holes)

    def traced(self, image: Window) -> Runs:
        """Takes the pixels that pycocotools takes."""
        from pycocotools import mask

        frame = image
        if math.prod(image.shape) > _MOST_FRAME_PIXELS:
            frame = Window.around(self.corners).shared_with(image)
        if math.prod(frame.shape) > _MOST_FRAME_PIXELS:
            raise ValueError(f"its outline spans over {_MOST_FRAME_PIXELS:,} pixels")
        if len(self.points) < 3 or not all(frame.shape):
            return Runs.of(image, [math.prod(image.shape)])
        (encoded,) = mask.frPyObjects([(self.points - frame[:2]).ravel().tolist()], *frame.shape)
        return Runs(frame, run_lengths(encoded["counts"]).cumsum())


Part = Polygon | Runs | Bitmap


class Mask:
    """The parts of one object, on its image."""

    def __init__(self, parts: Sequence[Part], image: Window) -> None:
        self._parts: list[tuple[Runs | Bitmap, list[Runs]]] = [
            (part.traced(image), [hole.traced(image) for hole in part.holes])
            if isinstance(part, Polygon)
            else (part, [])
            for part in parts
        ]
        filled = [part.corners for part, _ in self._parts if all(part.corners.shape)]
        self.corners = Window.around(enclosing(filled or [(0, 0, 0, 0)])).shared_with(image)

    def draw(self, window: Window) -> NDArray[np.bool_]:
        pixels = np.zeros(window.shape, bool)
        for part, holes in self._parts:
            shared = window.shared_with(part.corners)
            if not all(shared.shape):
                continue
            own = part.draw(shared)
            for hole in holes:
                cut = shared.shared_with(hole.corners)
                if all(cut.shape):
                    own[cut.within(shared)] &= ~hole.draw(cut)
            pixels[shared.within(window)] |= own
        return pixels

    @functools.cached_property
    def area(self) -> int:
        strips = self.corners.strips(_COUNTED_PIXELS)
        return sum(int(np.count_nonzero(self.draw(strip))) for strip in strips)
