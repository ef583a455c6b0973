"""Pictures of where a slide's tiles lie, and of some of them."""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw

from recordmill.batches import spaced
from recordmill.dataset.outputs import read_output
from recordmill.formats.images import decode_pixels
from recordmill.formats.tfrecord.index_files import existing_indexes, matching_index
from recordmill.jobs.tiles.outliers import slides_section
from recordmill.report.datasets import Dataset
from recordmill.report.figures import COLOURS, Figure, Section, figure, photo, scaled_to
from recordmill.schemas.tiles import Tile, TilesConfig
from recordmill.storage import FileInfo

_SLIDES = 4
_SHOWN = 12
_MAP_SIDE = 340
_TILE_SIDE = 112
_PAINTED_BYTES = 24 << 20
_MOST_PAINTED = 1500


def _slide_map(dataset: Dataset, file: FileInfo, tiles: list[Tile]) -> Figure:
    """Paints the sampled tiles in their places, over any others that an index knows of."""
    found = matching_index(existing_indexes(file.path), file)
    sampled = np.array([(tile.loc_x, tile.loc_y) for tile in tiles])
    known = found[1].locations if found and found[1].locations is not None else sampled
    gaps = np.concatenate([np.diff(np.unique(axis)) for axis in known.T])
    step = float(gaps.min() if len(gaps) else 2 * known.min())
    extent = known.max(axis=0) + step / 2
    scale = _MAP_SIDE / extent.max()
    side = max(int(np.ceil(step * scale)), 1)
    picture = Image.new("RGB", (int(extent[0] * scale) + 1, int(extent[1] * scale) + 1), "white")
    for x, y in np.unique(((known - step / 2) * scale).astype(int), axis=0).tolist():
        ImageDraw.Draw(picture).rectangle([x, y, x + side - 1, y + side - 1], COLOURS[5])
    for tile, (x, y) in zip(
        tiles[:_MOST_PAINTED], ((sampled - step / 2) * scale).astype(int).tolist(), strict=False
    ):
        picture.paste(scaled_to(photo(decode_pixels(tile.image_raw)), side), (x, y))
    total = dataset.records.get(file.path, len(known))
    return figure(
        f"{len(known):,} of {total:,} locations; x to {extent[0]:,.0f} across, y to "
        f"{extent[1]:,.0f} down",
        picture,
    )


def tile_sections(dataset: Dataset) -> Iterator[Section]:
    yield from _sample_sections(dataset)
    files = read_output(dataset.folder, TilesConfig.job).files.values()
    yield slides_section(dataset, {file.name: file.split for file in files if file.split})


def _sample_sections(dataset: Dataset) -> Iterator[Section]:
    for file in spaced(dataset.files, _SLIDES):
        tiles = list(map(Tile.decode, dataset.payloads(file, _PAINTED_BYTES)))
        if tiles:
            samples = [
                [
                    figure(
                        f"{tile.loc_x}, {tile.loc_y}",
                        scaled_to(photo(decode_pixels(tile.image_raw)), _TILE_SIDE),
                        is_photo=True,
                    )
                ]
                for tile in tiles[:_SHOWN]
            ]
            note = (
                f"The file's first {min(len(tiles), _MOST_PAINTED):,} tiles in their places, "
                "and the first "
                f"{len(samples)} enlarged. Any other known locations are blue; an index gives "
                "them all."
            )
            yield Section(dataset.name(file), note, [[_slide_map(dataset, file, tiles)], *samples])
