"""What became of each place on a slide. It is kept with each version, for the report."""

import base64
import contextlib
import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from recordmill.dataset.layout import SURVEY_SUFFIX, own_folder
from recordmill.errors import InputError
from recordmill.formats import storage
from recordmill.formats.regions import import_shapely
from recordmill.jobs.tiles.grid import Fate, Grid
from recordmill.report.figures import COLOURS, GREY, rgb
from recordmill.schemas.manifest import FORMAT_VERSION, Stored

FATE_COLOURS = {
    Fate.KEPT: COLOURS[2],
    Fate.GREY: GREY,
    Fate.WHITE: COLOURS[6],
    Fate.GLASS: COLOURS[5],
    Fate.BLURRED: COLOURS[3],
    Fate.SPARE: COLOURS[1],
}
REGION_COLOUR, ARTIFACT_COLOUR = "#102a8c", "#c62828"
_SIDE = 200
_TINT = 0.45
# Without a small level, a thumbnail would mean reading the whole slide.
_MOST_THUMBNAIL_PIXELS = 1 << 24


class Survey(Stored):
    format_version: int = FORMAT_VERSION
    crc32: int
    """Of the file of tiles that it describes."""
    counts: dict[str, int]
    """Of the grid's positions, by their fate."""
    remarks: list[str]
    picture: str
    """A JPEG, in base 64."""
    size: tuple[int, int]


class Overview(NamedTuple):
    """What only a worker with the open slide can tell."""

    thumbnail: Image.Image
    cells: tuple[NDArray[np.intp], NDArray[np.intp]]
    """The grid's row for each of its rows, and the column for each column, or -1."""
    outlines: Sequence[tuple[str, list[float]]]
    remarks: Sequence[tuple[str, str]]
    classes: Sequence[str]


def survey_path(output_path: str) -> str:
    return storage.join(own_folder(output_path), storage.split(output_path)[1] + SURVEY_SUFFIX)


def _cells(corners: range, span: int, length: int, pixels: int) -> NDArray[np.intp]:
    places = (np.arange(pixels) + 0.5) * length / pixels
    nearest = np.round((places - span / 2) / corners.step).clip(0, len(corners) - 1)
    return np.where(places < corners[-1] + span, nearest, -1).astype(np.intp)


def overview_of(grid: Grid) -> Overview:
    slide, area = grid.slide, grid.area
    scale = max(slide.width, slide.height) / _SIDE
    size = max(round(slide.width / scale), 1), max(round(slide.height / scale), 1)
    thumbnail = Image.new("RGB", size, "white")
    if slide.width * slide.height / slide.downsamples[-1] ** 2 <= _MOST_THUMBNAIL_PIXELS:
        # Damage where no tile lies is no reason to reject the slide.
        with contextlib.suppress(InputError):
            thumbnail = slide.thumbnail(_SIDE).resize(size)
    outlines = []
    drawn = ((REGION_COLOUR, area.counted), (ARTIFACT_COLOUR, area.artifacts)) if area else ()
    for colour, regions in drawn:
        shapely = import_shapely()
        shapes = shapely.simplify([each.shape for each in regions], scale / 2)
        for ring in shapely.get_rings(shapely.get_parts(shapes)):
            outlines.append((colour, (shapely.get_coordinates(ring) / scale).ravel().tolist()))
    cells = (
        _cells(grid.ys, grid.span, slide.height, size[1]),
        _cells(grid.xs, grid.span, slide.width, size[0]),
    )
    return Overview(thumbnail, cells, outlines, grid.remarks(), area.classes if area else ())


def count_fates(fates: NDArray[np.uint8]) -> dict[str, int]:
    counts = np.bincount(fates.ravel(), minlength=len(Fate))
    return {fate.meaning: int(counts[fate]) for fate in Fate if counts[fate]}


def make_survey(overview: Overview, fates: NDArray[np.uint8], crc32: int) -> Survey:
    pixels = np.array(overview.thumbnail)
    shown = np.pad(fates, (0, 1), constant_values=Fate.OUTSIDE)[np.ix_(*overview.cells)]
    for fate, colour in FATE_COLOURS.items():
        pixels[shown == fate] = (1 - _TINT) * pixels[shown == fate] + _TINT * rgb(colour)
    pen = ImageDraw.Draw(picture := Image.fromarray(pixels))
    for colour, points in overview.outlines:
        pen.line(points, colour)
    picture.save(buffer := io.BytesIO(), "JPEG", quality=80)
    return Survey(
        crc32=crc32,
        counts=count_fates(fates),
        remarks=[text + f" ({names})" * bool(names) for text, names in overview.remarks],
        picture=base64.b64encode(buffer.getvalue()).decode(),
        size=picture.size,
    )
