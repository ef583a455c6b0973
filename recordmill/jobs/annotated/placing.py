"""Laying an annotation on its image, with the checks that every job makes."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError
from recordmill.formats.annotations.objects import MEND, Annotation, Object, Reference, reading
from recordmill.formats.annotations.outlines import (
    Corners,
    Mask,
    Polygon,
    Runs,
    Size,
    Window,
    enclosing,
)
from recordmill.formats.images.orientation import UPRIGHT, Oriented
from recordmill.inputs.input import Input

NO_AREA = "Objects of no area, such as stray clicks, points and lines, were left out."
CLIPPED = "Objects that reach a little over the image's edge were clipped."
# How far over the edge is a little: this share of the image's side, or at least these pixels.
_OVERHANG, _OVERHANG_PIXELS = 0.05, 2
# YOLO's six digits put a box at the edge this far over it.
_ROUNDING = 1e-5


@dataclass(frozen=True)
class ImageAnnotation:
    """What an input's row holds."""

    KEY: ClassVar[str] = "annotation"
    reference: Reference
    classes: Mapping[str, tuple[int, str]]
    """By label, the number and the name. The number is 0 for a class that is dropped."""
    is_upright: bool | None

    @classmethod
    def of(cls, each: Input) -> "ImageAnnotation":
        row: Any = each.row
        labelled: ImageAnnotation = row[cls.KEY]
        return labelled


@dataclass
class Placed:
    """An object in the pixels of its image."""

    drawn: Object
    number: int
    class_name: str
    box: Corners
    image: Window
    path: str

    @functools.cached_property
    def mask(self) -> Mask:
        if not self.drawn.outline:
            reason = f"{self.drawn.name} is a box without an outline, so it has no mask."
            raise InputError(self.path, reason, "Outline it, or ask for boxes alone.")
        with reading(self.path, self.drawn.name):
            return Mask(self.drawn.outline, self.image)

    @property
    def area(self) -> float:
        if self.drawn.area:
            return self.drawn.area
        left, top, right, bottom = self.box
        return self.mask.area if self.drawn.outline else (right - left) * (bottom - top)


class Scene(NamedTuple):
    objects: list[Placed]
    warnings: list[tuple[str, str]]
    """Each with the name of its object."""


def turn_of(
    image: Oriented, annotation: Annotation, labelled: ImageAnnotation, apply_exif: bool | None
) -> int:
    """Returns the EXIF orientation by which to turn the image, so that the annotation fits."""
    is_upright = apply_exif
    if is_upright is None and annotation.size and image.size != image.upright_size:
        is_upright = annotation.size == image.upright_size
    if is_upright is None:
        is_upright = labelled.is_upright
    if is_upright is None and image.orientation != UPRIGHT and annotation.objects:
        reason = (
            f"its EXIF orientation is {image.orientation}, where 1 is upright, and its annotation "
            "fits it both turned and as stored."
        )
        remedy = (
            "Pass --apply_exif if it was labelled as viewers show it, or --no-apply_exif if on the "
            "pixels as they are stored."
        )
        raise InputError(image.path, reason, remedy)
    return image.orientation if is_upright else UPRIGHT


def _in_pixels(drawn: Object, scale: Sequence[float], shift: Sequence[float]) -> Object:
    box = drawn.box and tuple((np.reshape(drawn.box, (2, 2)) * scale + shift).ravel().tolist())
    keypoints = np.reshape(drawn.keypoints, (-1, 3)) * (*scale, 1) + (*shift, 0)
    outline = [e.moved(scale, shift) if isinstance(e, Polygon) else e for e in drawn.outline]
    return drawn._replace(box=box, outline=outline, keypoints=keypoints.ravel().tolist())


def _is_far_outside(box: Sequence[float], size: Size, overhang: float) -> bool:
    across, down = (max(overhang * side, _OVERHANG_PIXELS) for side in size)
    left, top, right, bottom = box
    # Written so that NaN is outside.
    return not (
        -across <= left and -down <= top and right <= size[0] + across and bottom <= size[1] + down
    )


def _checked_box(drawn: Object, size: Size) -> Corners | None:
    """Returns its box, still unclipped. Raises ValueError with what is wrong."""
    for part in drawn.outline:
        if isinstance(part, Runs) and part.frame[2:] != size:
            raise ValueError("has a mask of {}x{}".format(*part.frame[2:]))
    parts = [each.corners for each in drawn.outline]
    box = drawn.box or (enclosing(parts) if parts else None)
    if not box:
        return None
    left, top, right, bottom = box
    spelt = f"from x {left:g}, y {top:g} to x {right:g}, y {bottom:g}"
    if right < left or bottom < top:
        raise ValueError(f"has swapped corners, {spelt}")
    if _is_far_outside(box, size, 1 if drawn.may_overhang else _OVERHANG):
        raise ValueError(f"reaches far outside, {spelt}")
    if any(_is_far_outside(each, size, 1) for each in parts):
        raise ValueError("has an outline that reaches far outside")
    if len(drawn.keypoints) % 3 or not all(map(math.isfinite, drawn.keypoints)):
        raise ValueError("has keypoints that are not threes of x, y and visibility")
    return box


def place(
    annotation: Annotation,
    labelled: ImageAnnotation,
    name: str,
    size: Size,
    origin: Sequence[int] = (0, 0),
) -> Scene:
    """`size` is that of the image as it is turned, and `origin` the corner of a slide's scan."""
    path, (width, height) = labelled.reference.path, size
    if annotation.size not in (None, size):
        reason = "it says that {} is {}x{}, but that is {}x{}.".format(
            name, *annotation.size or (), *size
        )
        raise InputError(
            path, reason, "Give the images that were labelled, and not resized copies."
        )
    scale = size if annotation.is_relative else (1, 1)
    shift = origin if annotation.starts_at_the_scan else (0, 0)
    scene, image = Scene([], []), Window(0, 0, width, height)
    for drawn in annotation.objects:
        number, class_name = labelled.classes[drawn.label]
        if not number:
            continue
        if annotation.is_relative or any(shift):
            drawn = _in_pixels(drawn, scale, shift)
        try:
            box = _checked_box(drawn, size) or (0, 0, 0, 0)
        except ValueError as error:
            reason = f"in {name} of {width}x{height}, {drawn.name} ('{drawn.label}') {error}."
            raise InputError(path, reason, MEND) from None
        clipped = max(box[0], 0), max(box[1], 0), min(box[2], width), min(box[3], height)
        if clipped[2] <= clipped[0] or clipped[3] <= clipped[1]:
            scene.warnings.append((NO_AREA, f"{name} ({drawn.name})"))
            continue
        if math.dist(box, clipped) > _ROUNDING * max(size) and not drawn.may_overhang:
            scene.warnings.append((CLIPPED, f"{name} ({drawn.name})"))
        scene.objects.append(Placed(drawn, number, class_name, clipped, image, path))
    return scene


class BoxIndex:
    """Finds the objects that reach into a window, among the million that a slide may have."""

    def __init__(self, objects: Sequence[Placed], boxes: Sequence[Sequence[float]]) -> None:
        self._objects = objects
        self._sides: NDArray[np.float64] = np.array(boxes, np.float64).reshape(-1, 4).T.copy()

    def within(self, window: Window) -> list[Placed]:
        left, top, right, bottom = self._sides
        is_across = (left < window.right) & (right > window.left)
        is_inside = is_across & (top < window.bottom) & (bottom > window.top)
        return [self._objects[at] for at in np.flatnonzero(is_inside).tolist()]
