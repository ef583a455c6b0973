"""Cutting a slide in shares, and merging them into its file.

Each share is sorted by the tiles' place in the final order, so merging reads every part once, from
start to end, and the result does not depend on the number of shares.
"""

import contextlib
import hashlib
import heapq
import itertools
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.dataset.checksums import TRUSTED, Checksum
from recordmill.engine.books import StagedFile, Tally
from recordmill.engine.run import Run
from recordmill.engine.units import Input
from recordmill.errors import Reject
from recordmill.formats import storage
from recordmill.formats.files import kept_open
from recordmill.formats.slide import open_slide
from recordmill.formats.tfrecord.framing import frame_records
from recordmill.formats.tfrecord.locations import tile_locations
from recordmill.formats.tfrecord.scan import Scanner
from recordmill.jobs.tiles.finding import output_name
from recordmill.jobs.tiles.grid import Fate, Grid
from recordmill.jobs.tiles.surveys import Overview, overview_of
from recordmill.schemas.tiles import Tile, TilesConfig


class Share(NamedTuple):
    """Every `of`-th block of a slide, so that all shares have about as much tissue."""

    number: int
    of: int


class Cut(NamedTuple):
    """What a share gave."""

    path: str
    records: int
    fates: bytes
    """Of the whole grid, deflated. Other shares' positions are 0."""
    shape: tuple[int, int]
    overview: Overview | None
    """The first share's."""
    is_dark: bool = False


def _draw(x: int, y: int, slide_path: str, seed: int) -> bytes:
    name = f"{seed}:{x}:{y}:{storage.split(slide_path)[1]}".encode()
    return hashlib.blake2b(name, digest_size=8).digest()


def _place(x: int, y: int, slide_path: str, config: TilesConfig) -> tuple[bytes, int, int]:
    return _draw(x, y, slide_path, config.seed) if config.shuffle else b"", y, x


def _capped_tiles(grid: Grid, most: int, fates: NDArray[np.uint8]) -> Iterator[Tile]:
    """Takes the first in a seeded order that pass, and reads no others."""
    corners = [each for block in grid.blocks() for each in grid.candidates(block, fates)]
    order = sorted(
        range(len(corners)), key=lambda at: _draw(*corners[at], grid.slide.path, grid.config.seed)
    )
    waiting = iter(order)
    # A batch is read block by block, so that neighbours share their decoded source tiles.
    while batch := sorted(itertools.islice(waiting, most)):
        for tile in filter(None, (grid.tile(*corners[at], fates) for at in batch)):
            most -= 1
            yield tile
    for at in waiting:
        fates[grid.cell(*corners[at])] = Fate.SPARE


def share_tiles(grid: Grid, share: Share, fates: NDArray[np.uint8]) -> Iterator[Tile]:
    """Enters the fate of each position that it drops. A slide with a cap is one share."""
    if most := grid.config.tiles_per_slide:
        yield from _capped_tiles(grid, most, fates)
        return
    for block in itertools.islice(grid.blocks(), share.number, None, share.of):
        yield from filter(None, (grid.tile(*at, fates) for at in grid.candidates(block, fates)))


@contextlib.contextmanager
def open_grid(source: Input, config: TilesConfig) -> Iterator[Grid]:
    with open_slide(source.path, value_range=config.value_range) as slide:
        yield Grid.of(source, slide, config)


def cut_share(source: Input, share: Share, run: Run) -> Cut:
    config, places = run.plan.config, []
    with (
        tempfile.TemporaryFile() as spool,
        kept_open(open_slide, source.path, run.temp_folder, config.value_range) as slide,
    ):
        grid = Grid.of(source, slide, config)
        for tile in share_tiles(grid, share, fates := grid.new_fates()):
            place, offset = _place(tile.loc_x, tile.loc_y, source.path, config), spool.tell()
            places.append((place, offset, spool.write(frame_records([grid.payload(tile)]).data)))
        overview = None if share.number else overview_of(grid)
        cut = Cut("", len(places), zlib.compress(fates.tobytes(), 1), fates.shape, overview)
        if not places:
            return cut._replace(is_dark=not share.number and slide.is_dark)
        with storage.create(part_path := run.new_scratch_path()) as part:
            for _, offset, size in sorted(places):
                spool.seek(offset)
                part.write(spool.read(size))
        return cut._replace(path=part_path)


def merged_fates(cuts: Sequence[Cut]) -> NDArray[np.uint8]:
    fates = np.zeros(cuts[0].shape, np.uint8)
    for cut in cuts:
        fates |= np.frombuffer(zlib.decompress(cut.fates), np.uint8).reshape(cut.shape)
    return fates


def _placed_frames(path: str, slide_path: str, config: TilesConfig) -> Iterator[tuple[Any, bytes]]:
    with storage.open_file(path) as file:
        for _, frames in Scanner(path, file, TRUSTED):
            found = tile_locations(frames) or []
            edges = itertools.pairwise([0, *frames.ends.tolist()])
            for x, y, (start, end) in zip(found[::2], found[1::2], edges, strict=True):
                yield _place(x, y, slide_path, config), bytes(frames.data[start:end])


def merge_cuts(slide: Input, cuts: Sequence[Cut], run: Run) -> StagedFile:
    records, checksum = 0, Checksum()
    parts = (_placed_frames(cut.path, slide.path, run.plan.config) for cut in cuts if cut.path)
    path = run.new_scratch_path()
    with storage.create(path, durable=True) as file:
        for _, frame in heapq.merge(*parts):
            file.write(frame)
            checksum.update(frame)
            records += 1
    staged = StagedFile.of(path, output_name(slide.name), "tfrecord", checksum, records)
    Tally(inputs=1, records=sum(cut.records for cut in cuts), files=[staged]).check(1)
    return staged


def no_tiles(path: str, counts: Mapping[str, int], is_dark: bool = False) -> Reject:
    """`counts` are of the positions, by their fate."""
    if counts.keys() == {Fate.OUTSIDE.meaning}:
        remedy = "Check the regions' scale, or use smaller tiles or a low --roi_filter_method."
        return Reject(path, "its regions leave no tile.", remedy)
    if counts.keys() - {Fate.GREY.meaning, Fate.WHITE.meaning}:
        listed = ", ".join(f"{count:,} {meaning}" for meaning, count in counts.items())
        return Reject(path, f"no tile is left: {listed}.", "Check the slide, or loosen a filter.")
    if is_dark:
        reason = "the background filters drop every tile. It is dark, as a fluorescence slide is."
        return Reject(path, reason, "Pass --grayspace_fraction 1, since black counts as grey.")
    remedy = "If it has tissue, raise --grayspace_fraction or --whitespace_fraction; 1 is off."
    return Reject(path, "the background filters drop every tile.", remedy)
