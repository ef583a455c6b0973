"""Cutting a slide in parts.

Each tile's key is its place in the final order, so the file does not depend on the number of parts.
"""

import base64
import contextlib
import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from recordmill import storage
from recordmill.engine.chunks import read_chunk, write_chunk
from recordmill.engine.result import Chunk, Entry, Result
from recordmill.engine.run import Run
from recordmill.engine.sorted_chunks import KeyedFrames, framed
from recordmill.engine.task import Task
from recordmill.errors import InputError, Reject
from recordmill.formats.files import blaming, kept_open
from recordmill.formats.slide import open_slide
from recordmill.inputs.input import Input
from recordmill.jobs.tiles.grid import Grid, Status
from recordmill.jobs.tiles.surveys import Overview, overview_of
from recordmill.schemas.tiles import Tile, TilesConfig


class SlidePart(NamedTuple):
    """Every `of`-th block of a slide, so that all parts have about as much tissue."""

    number: int
    of: int


class Observed(NamedTuple):
    """What a part saw, beside its tiles. It waits in a chunk, as compressed JSON."""

    statuses: str
    """Of the whole grid, deflated and in base 64. Other parts' positions are 0."""
    shape: Sequence[int]
    overview: Overview | None
    """The first part's."""
    is_dark: bool

    def encode(self) -> bytes:
        return isal_zlib.compress(json.dumps(self).encode())

    @classmethod
    def read(cls, chunk: Chunk) -> "Observed":
        text = isal_zlib.decompress(b"".join(read_chunk(chunk)))
        statuses, shape, overview, is_dark = json.loads(text)
        return cls(statuses, shape, Overview(*overview) if overview else None, is_dark)

    def status_grid(self) -> NDArray[np.uint8]:
        data = isal_zlib.decompress(base64.b64decode(self.statuses))
        return np.frombuffer(data, np.uint8).reshape(self.shape)


def _draw(x: int, y: int, slide_path: str, seed: int) -> bytes:
    name = f"{seed}:{x}:{y}:{storage.split(slide_path)[1]}".encode()
    return hashlib.blake2b(name, digest_size=8).digest()


def _capped_tiles(grid: Grid, most: int, statuses: NDArray[np.uint8]) -> Iterator[Tile]:
    """Takes the first in a seeded order that pass, and reads no others."""
    corners = [each for block in grid.blocks() for each in grid.candidates(block, statuses)]
    order = sorted(
        range(len(corners)), key=lambda at: _draw(*corners[at], grid.slide.path, grid.config.seed)
    )
    waiting = iter(order)
    # A batch is read block by block, so that neighbours share their decoded source tiles.
    while batch := sorted(itertools.islice(waiting, most)):
        for tile in filter(None, (grid.tile(*corners[at], statuses) for at in batch)):
            most -= 1
            yield tile
    for at in waiting:
        statuses[grid.cell(*corners[at])] = Status.SPARE


def tiles_of_part(grid: Grid, part: SlidePart, statuses: NDArray[np.uint8]) -> Iterator[Tile]:
    """Enters the status of each position that it drops. A slide with a cap is one part."""
    most = grid.config.tiles_per_slide
    if most:
        yield from _capped_tiles(grid, most, statuses)
        return
    for block in itertools.islice(grid.blocks(), part.number, None, part.of):
        yield from filter(
            None, (grid.tile(*at, statuses) for at in grid.candidates(block, statuses))
        )


@contextlib.contextmanager
def open_grid(source: Input, config: TilesConfig) -> Iterator[Grid]:
    with open_slide(source.path, value_range=config.value_range) as slide:
        yield Grid.of(source, slide, config)


def _key(tile: Tile, slide_path: str, config: TilesConfig) -> int:
    if config.shuffle:
        return int.from_bytes(_draw(tile.loc_x, tile.loc_y, slide_path, config.seed))
    return tile.loc_y << 32 | tile.loc_x


def _keyed_tiles(
    task: Task[SlidePart], run: Run, observed: list[Observed]
) -> Iterator[tuple[int, bytes]]:
    (source,), config, is_first = task.inputs, run.plan.config, task.part.number == 0
    with kept_open(open_slide, source.path, run.temp_folder, config.value_range) as slide:
        grid = Grid.of(source, slide, config)
        statuses, has_tiles = grid.new_statuses(), False
        for tile in tiles_of_part(grid, task.part, statuses):
            has_tiles = True
            yield _key(tile, source.path, config), grid.payload(tile)
        deflated = base64.b64encode(isal_zlib.compress(statuses.tobytes())).decode()
        overview = overview_of(grid) if is_first else None
        is_dark = is_first and not has_tiles and slide.is_dark
        observed.append(Observed(deflated, statuses.shape, overview, is_dark))


def cut_part(task: Task[SlidePart], run: Run, result: Result) -> Iterator[tuple[int, KeyedFrames]]:
    """The result's first chunk is what it `Observed`."""
    (slide,), entry, observed = task.inputs, Entry(), list[Observed]()
    try:
        with blaming(slide.path, slide.files):
            for batch in framed(_keyed_tiles(task, run, observed)):
                entry.records += len(batch.keys)
                yield 0, batch
    except InputError as error:
        result.parts.append((slide.name, slide.reject_for(error)))
        return
    result.parts.append((slide.name, entry))
    result.chunks.insert(0, write_chunk(task.order, [observed[0].encode()], run))
    if task.part.number == 0:
        result.read_digests(slide)


def no_tiles(path: str, counts: Mapping[str, int], is_dark: bool = False) -> Reject:
    """`counts` are of the positions, by their status."""
    if counts.keys() == {Status.OUTSIDE.meaning}:
        remedy = "Check the regions' scale, or use smaller tiles or a low --roi_filter_method."
        return Reject(path, "its regions leave no tile.", remedy)
    if counts.keys() - {Status.GREY.meaning, Status.WHITE.meaning}:
        listed = ", ".join(f"{count:,} {meaning}" for meaning, count in counts.items())
        return Reject(path, f"no tile is left: {listed}.", "Check the slide, or loosen a filter.")
    if is_dark:
        reason = "the background filters drop every tile. It is dark, as a fluorescence slide is."
        return Reject(path, reason, "Pass --grayspace_fraction 1, since black counts as grey.")
    remedy = "If it has tissue, raise --grayspace_fraction or --whitespace_fraction; 1 is off."
    return Reject(path, "the background filters drop every tile.", remedy)
