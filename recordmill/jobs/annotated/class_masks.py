"""An image's outlines as one mask of classes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError
from recordmill.formats.annotations.outlines import Size, Window
from recordmill.formats.arrays.stored import Region, Stored
from recordmill.jobs.annotated.placing import BoxIndex, ImageAnnotation, Placed, place

# Larger masks are decoded as chunks of this side would be.
_CHUNK_SIDE = 512


def mask_dtype(class_names: Any) -> np.dtype[Any]:
    return np.min_scalar_type(max(map(int, class_names)))


def _overlap(objects: Sequence[Placed], later: Placed, pixel: Window, name: str) -> InputError:
    other = next(e for e in objects if e.number != later.number and e.mask.draw(pixel).any())
    reason = (
        f"in {name}, {other.drawn.name} ('{other.class_name}') and {later.drawn.name} "
        f"('{later.class_name}') overlap, as at x {pixel.left}, y {pixel.top}."
    )
    return InputError(later.path, reason, "Say which gets the pixel: --on_top last, or smallest.")


def draw_classes(
    objects: Sequence[Placed], window: Window, dtype: Any, on_top: str | None, name: str
) -> NDArray[Any]:
    if on_top == "smallest":
        objects = sorted(objects, key=lambda each: -each.mask.area)
    classes = np.zeros(window.shape, dtype)
    for each in objects:
        shared = window.shared_with(each.mask.corners)
        below, is_own = classes[shared.within(window)], each.mask.draw(shared)
        is_taken = is_own & (below != 0) & (below != each.number)
        if not on_top and is_taken.any():
            y, x = (np.argwhere(is_taken)[0] + (shared.top, shared.left)).tolist()
            raise _overlap(objects, each, Window(x, y, x + 1, y + 1), name)
        below[is_own] = each.number
    return classes


@dataclass(kw_only=True, eq=False)
class DrawnMask(Stored):
    """Each read draws its own region, so the whole mask is never held."""

    labelled: ImageAnnotation
    image_name: str
    on_top: str | None

    @classmethod
    def of(cls, labelled: ImageAnnotation, name: str, size: Size, config: Any) -> "DrawnMask":
        return cls(
            path=labelled.reference.path or name,
            shape=size[::-1],
            dtype=mask_dtype(config.class_names),
            chunks=tuple(min(side, _CHUNK_SIDE) for side in size[::-1]),
            axes="yx",
            labelled=labelled,
            image_name=name,
            on_top=config.on_top,
        )

    @functools.cached_property
    def _index(self) -> BoxIndex:
        height, width = self.shape
        annotation = self.labelled.reference.load()
        objects, warnings = place(annotation, self.labelled, self.image_name, (width, height))
        self.warnings = sorted({text for text, _ in warnings})
        return BoxIndex(objects, [each.mask.corners for each in objects])

    def check(self) -> None:
        for strip in Window(0, 0, *self.shape[::-1]).strips(_CHUNK_SIDE**2 * 64):
            if len({each.number for each in self._index.within(strip)}) > 1 and not self.on_top:
                self.read((slice(strip.top, strip.bottom), slice(strip.left, strip.right)))

    def read(self, region: Region) -> NDArray[Any]:
        rows, columns = region
        window = Window(columns.start, rows.start, columns.stop, rows.stop)
        objects = self._index.within(window)
        return draw_classes(objects, window, self.dtype, self.on_top, self.image_name)
