"""What became of each place on a slide. It is kept with each version, for the report."""

import base64
import contextlib
import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from recordmill import storage
from recordmill.dataset.layout import SURVEY_SUFFIX, own_folder
from recordmill.errors import InputError
from recordmill.formats.regions import import_shapely
from recordmill.jobs.tiles.grid import Grid, Status
from recordmill.report.figures import COLOURS, GREY, rgb
from recordmill.schemas.manifest import FORMAT_VERSION, Stored

STATUS_COLOURS = {
    Status.KEPT: COLOURS[2],
    Status.GREY: GREY,
    Status.WHITE: COLOURS[6],
    Status.GLASS: COLOURS[5],
    Status.BLURRED: COLOURS[3],
    Status.SPARE: COLOURS[1],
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
    """Of the grid's positions, by their status."""
    warnings: list[str]
    picture: str
    """A JPEG, in base 64."""
    size: tuple[int, int]


class Overview(NamedTuple):
    """What only a worker with the open slide can tell. JSON can hold it."""

    thumbnail: str
    """Its RGB pixels, in base 64."""
    rows: list[int]
    """The grid's row for each of the thumbnail's, or -1."""
    columns: list[int]
    outlines: Sequence[tuple[str, list[float]]]
    warnings: Sequence[tuple[str, str]]
    classes: Sequence[str]


def survey_path(output_path: str) -> str:
    return storage.join(own_folder(output_path), storage.split(output_path)[1] + SURVEY_SUFFIX)


def _cells(corners: range, span: int, length: int, pixels: int) -> list[int]:
    places = (np.arange(pixels) + 0.5) * length / pixels
    nearest = np.round((places - span / 2) / corners.step).clip(0, len(corners) - 1)
    cells = np.where(places < corners[-1] + span, nearest, -1)
    return [int(cell) for cell in cells]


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
    return Overview(
        thumbnail=base64.b64encode(thumbnail.convert("RGB").tobytes()).decode(),
        rows=_cells(grid.ys, grid.span, slide.height, size[1]),
        columns=_cells(grid.xs, grid.span, slide.width, size[0]),
        outlines=outlines,
        warnings=grid.warnings(),
        classes=list(area.classes) if area else [],
    )


def count_statuses(statuses: NDArray[np.uint8]) -> dict[str, int]:
    counts = np.bincount(statuses.ravel(), minlength=len(Status))
    return {status.meaning: int(counts[status]) for status in Status if counts[status]}


def make_survey(overview: Overview, statuses: NDArray[np.uint8], crc32: int) -> Survey:
    shape = len(overview.rows), len(overview.columns), 3
    pixels = np.frombuffer(base64.b64decode(overview.thumbnail), np.uint8).reshape(shape).copy()
    shown = np.pad(statuses, (0, 1), constant_values=Status.OUTSIDE)[
        np.ix_(overview.rows, overview.columns)
    ]
    for status, colour in STATUS_COLOURS.items():
        pixels[shown == status] = (1 - _TINT) * pixels[shown == status] + _TINT * rgb(colour)
    picture, buffer = Image.fromarray(pixels), io.BytesIO()
    pen = ImageDraw.Draw(picture)
    for colour, points in overview.outlines:
        pen.line(points, colour)
    picture.save(buffer, "JPEG", quality=80)
    return Survey(
        crc32=crc32,
        counts=count_statuses(statuses),
        warnings=[f"{text} ({names})" if names else text for text, names in overview.warnings],
        picture=base64.b64encode(buffer.getvalue()).decode(),
        size=picture.size,
    )
