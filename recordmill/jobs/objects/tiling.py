"""Tiles that cover an image, and what each shows of an object."""

import math
from typing import NamedTuple

import numpy as np

from recordmill.formats import images, slide
from recordmill.formats.annotations.outlines import Corners, Size, Window
from recordmill.formats.files import opened_input
from recordmill.jobs.annotated.placing import Placed
from recordmill.schemas.objects import ObjectsConfig

# A larger TIFF is read as a slide if it is tiled, and so is never held whole.
_LEAST_SLIDE_PIXELS = 1 << 26


class VisibleObject(NamedTuple):
    """An object in one record."""

    placed: Placed
    box: Corners
    area: float


def is_a_slide(path: str) -> bool:
    name = path.lower()
    if not name.endswith(images.SUFFIXES):
        return True
    if not name.endswith(slide.SUFFIXES):
        return False
    import tifffile

    with opened_input(path) as file, tifffile.TiffFile(file) as tiff:
        first = tiff.pages.first
        is_large = first.imagewidth * first.imagelength >= _LEAST_SLIDE_PIXELS
        return first.is_tiled and (is_large or tiff.series[0].is_pyramidal)


def _spans(length: int, side: int, step: int) -> list[tuple[int, int]]:
    """The last tile ends at the edge. An image that is smaller than a tile is its own."""
    last = max(length - side, 0)
    return [(start, min(start + side, length)) for start in [*range(0, last, step), last]]


def _grid(size: Size, config: ObjectsConfig) -> list[list[tuple[int, int]]]:
    assert config.tile_size
    return list(map(_spans, size[::-1], config.tile_size, config.stride or config.tile_size))


def count_tiles(size: Size, config: ObjectsConfig) -> tuple[int, int]:
    """Returns their number, and their pixels in all."""
    grid = _grid(size, config)
    return math.prod(map(len, grid)), math.prod(len(spans) * spans[0][1] for spans in grid)


def tiles_of(size: Size, config: ObjectsConfig) -> list[Window]:
    rows, columns = _grid(size, config)
    return [Window(left, top, right, bottom) for top, bottom in rows for left, right in columns]


def shown_in(tile: Window, placed: Placed, min_visible: float) -> VisibleObject | None:
    """An outline that is cut gets the box and the area of its pixels in the tile."""
    left, top, right, bottom = placed.box
    box = max(left, tile.left), max(top, tile.top), min(right, tile.right), min(bottom, tile.bottom)
    if box == placed.box:
        return VisibleObject(placed, box, placed.area)
    share = (box[2] - box[0]) * (box[3] - box[1]) / ((right - left) * (bottom - top))
    if placed.drawn.outline and placed.mask.area:
        window = tile.shared_with(placed.mask.corners)
        pixels = placed.mask.draw(window)
        rows, columns = (np.flatnonzero(pixels.any(axis)).tolist() for axis in (1, 0))
        if not rows:
            return None
        x, y = window[:2]
        box = x + columns[0], y + rows[0], x + columns[-1] + 1, y + rows[-1] + 1
        share = int(np.count_nonzero(pixels)) / placed.mask.area
    return VisibleObject(placed, box, share * placed.area) if share >= min_visible else None
