"""Cutting a slide in shares, and merging them into its file.

Each share is sorted by the tiles' place in the final order, so merging reads every part once, from
start to end, and the result does not depend on the number of shares.
"""

import hashlib
import heapq
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from recordmill.engine.books import StagedFile, Tally
from recordmill.engine.checksums import TRUSTED, Checksum
from recordmill.engine.run import Run
from recordmill.engine.units import Input
from recordmill.errors import Reject
from recordmill.formats import storage
from recordmill.formats.files import kept_open
from recordmill.formats.slide import Slide, open_slide
from recordmill.formats.tfrecord.framing import frame_records
from recordmill.formats.tfrecord.locations import tile_locations
from recordmill.formats.tfrecord.scan import Scanner
from recordmill.jobs.tiles.grid import Grid, scale_remark
from recordmill.schemas.tiles import Tile, TilesConfig

_DARK = 60


class Share(NamedTuple):
    """Every `of`-th block of a slide, so that all shares have about as much tissue."""

    number: int
    of: int


class Cut(NamedTuple):
    """What a share gave."""

    path: str = ""
    records: int = 0
    remark: str | None = None
    is_dark: bool = False


def _place(x: int, y: int, slide_path: str, config: TilesConfig) -> tuple[bytes, int, int]:
    name = f"{config.seed}:{x}:{y}:{storage.split(slide_path)[1]}".encode()
    return hashlib.blake2b(name, digest_size=8).digest() if config.shuffle else b"", y, x


def share_tiles(slide: Slide, share: Share, config: TilesConfig) -> Iterator[Tile]:
    grid = Grid.of(slide, config)
    for block in itertools.islice(grid.blocks(), share.number, None, share.of):
        yield from grid.tiles(block)


def cut_share(path: str, share: Share, run: Run) -> Cut:
    config, places = run.plan.config, []
    with tempfile.TemporaryFile() as spool, kept_open(open_slide, path, run.temp_folder) as slide:
        for tile in share_tiles(slide, share, config):
            place, offset = _place(tile.loc_x, tile.loc_y, path, config), spool.tell()
            places.append((place, offset, spool.write(frame_records([tile.encode()]).data)))
        if not places:
            corner = slide.read_level(0, 0, len(slide.downsamples) - 1, (16, 16)).convert("L")
            return Cut(is_dark=corner.resize((1, 1)).tobytes()[0] < _DARK)
        with storage.create(part_path := run.new_scratch_path()) as part:
            for _, offset, size in sorted(places):
                spool.seek(offset)
                part.write(spool.read(size))
        return Cut(part_path, len(places), scale_remark(slide, config))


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
    with storage.create(path := run.new_staging_path(), durable=True) as file:
        for _, frame in heapq.merge(*parts):
            file.write(frame)
            checksum.update(frame)
            records += 1
    staged = StagedFile.of(path, slide.name, "tfrecord", checksum, records)
    Tally(inputs=1, records=sum(cut.records for cut in cuts), files=[staged]).check(1)
    return staged


def no_tiles(path: str, is_dark: bool = False) -> Reject:
    if is_dark:
        reason = "the background filters drop every tile. It is dark, as a fluorescence slide is."
        return Reject(path, reason, "Pass --grayspace_fraction 1, since black counts as grey.")
    remedy = "If it has tissue, raise --grayspace_fraction or --whitespace_fraction; 1 is off."
    return Reject(path, "the background filters drop every tile.", remedy)
