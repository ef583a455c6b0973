"""Each record's fate: its series, or being dropped. Only digests and numbers are regrouped."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.batches import runs_of
from recordmill.engine.books import Tally
from recordmill.engine.pieces import pieces_by_key, read_pieces
from recordmill.engine.run import Run
from recordmill.engine.units import Unit
from recordmill.jobs.repack.groups import Division, digests, group_numbers
from recordmill.schemas.reading import NamesAKey

DROPPED = 255
BLOCK_RECORDS = 1 << 19
_ROW = np.dtype([("high", "<u8"), ("low", "<u8"), ("number", "<i8"), ("series", "u1")])
_KEPT = np.dtype([("place", "<u4"), ("series", "u1")])
_BEFORE = "kept before"


class Totals(NamedTuple):
    """What every worker knows."""

    records: int
    bytes: int
    kept_edges: list[int]
    """The number of the first record of each split that is kept, and then `records`."""
    division: Division | None
    """For new splits."""
    naming: NamesAKey

    def kept_series(self, numbers: NDArray[np.int64]) -> NDArray[np.uint8]:
        return np.searchsorted(self.kept_edges[1:], numbers, "right").astype(np.uint8)


def _rows(unit: Unit, run: Run) -> Iterator[NDArray[Any]]:
    config, totals = run.plan.config, run.plan.context
    division, naming = totals.division, totals.naming
    for stretch in unit.part:
        for first, frames in stretch.read(config):
            rows = np.zeros(len(frames.ends), _ROW)
            rows["number"] = np.arange(first, first + len(rows))
            if config.drop_duplicates or not naming.key:
                rows["high"], rows["low"] = digests(frames.payloads(), config.seed).T
            if not division:
                rows["series"] = totals.kept_series(rows["number"])
            elif naming.key:
                numbers = group_numbers(frames, naming, config.seed, stretch.path, 0)
                rows["series"] = division.series_of(numbers)
            else:
                rows["series"] = division.series_of(rows["high"])
            yield rows


def _firsts(rows: NDArray[Any]) -> NDArray[Any]:
    """Of copies in several splits the last one's stays, so that a test set loses no record."""
    rows = rows[np.lexsort((rows["number"], ~rows["series"], rows["low"], rows["high"]))]
    differs = (rows["high"][1:] != rows["high"][:-1]) | (rows["low"][1:] != rows["low"][:-1])
    return np.asarray(rows[np.append(True, differs)])


def scatter_digests(unit: Unit, run: Run) -> Iterator[tuple[int, bytes]]:
    """Copies meet in one bucket. Each worker drops its own first, so that none can swell it."""
    buckets = np.uint64(run.plan.context.records // BLOCK_RECORDS + 1)
    for rows in map(np.concatenate, runs_of(_rows(unit, run), len, BLOCK_RECORDS)):
        if run.plan.config.drop_duplicates:
            rows = _firsts(rows)
            yield from pieces_by_key(rows["low"] % buckets, rows)
        else:
            yield from pieces_by_key(rows["number"] // BLOCK_RECORDS, rows)


def scatter_kept(unit: Unit, run: Run) -> Iterator[tuple[int, bytes]]:
    """From a bucket of digests, yields by block the records to keep."""
    rows = np.frombuffer(read_pieces(unit), _ROW)
    kept = np.empty(len(rows := _firsts(rows) if run.plan.config.drop_duplicates else rows), _KEPT)
    blocks, kept["place"] = np.divmod(rows["number"], BLOCK_RECORDS)
    kept["series"] = rows["series"]
    return pieces_by_key(blocks, kept)


def _counted(fates: NDArray[np.uint8], run: Run) -> NDArray[np.int64]:
    return np.bincount(fates, minlength=DROPPED)[: len(run.destination.series)]


def note_fates(unit: Unit, run: Run, tally: Tally) -> None:
    kept, fates = np.frombuffer(read_pieces(unit), _KEPT), np.full(BLOCK_RECORDS, DROPPED, np.uint8)
    fates[kept["place"]] = kept["series"]
    run.put(f"fates {unit.order}", fates[: kept["place"].max() + 1])
    tally.findings[unit.order] = _counted(fates, run)


def total_fates(tallies: Iterable[Tally], run: Run) -> None:
    blocks = run.plan.context.records // BLOCK_RECORDS + 1
    counts = np.zeros((blocks + 1, len(run.destination.series)), np.int64)
    for block, own in Tally.total(tallies).findings.items():
        counts[block + 1] = own
    run.put(_BEFORE, counts.cumsum(axis=0))


class Fates:
    """By a record's number."""

    def __init__(self, run: Run) -> None:
        self._run, self._block = run, functools.lru_cache(maxsize=1)(self._read)
        self._before = run.get(_BEFORE) if run.plan.config.chooses else None

    @property
    def totals(self) -> list[int]:
        """The records of each series."""
        if self._before is None:
            return self.kept_before(self._run.plan.context.records)
        return list(self._before[-1].tolist())

    def _read(self, block: int) -> NDArray[np.uint8]:
        fates = np.full(BLOCK_RECORDS, DROPPED, np.uint8)
        if self._before is not None and (self._before[block] != self._before[block + 1]).any():
            noted = self._run.get(f"fates {block}")
            fates[: len(noted)] = noted
        return fates

    def of(self, first: int, count: int) -> NDArray[np.uint8]:
        if self._before is None:
            totals: Totals = self._run.plan.context
            return totals.kept_series(np.arange(first, first + count))
        block, place = divmod(first, BLOCK_RECORDS)
        fates = self._block(block)[place : place + count]
        rest = count - len(fates)
        return np.append(fates, self.of(first + len(fates), rest)) if rest else fates

    def kept_before(self, number: int) -> list[int]:
        """For each series."""
        if self._before is None:
            return list(np.diff(np.minimum(self._run.plan.context.kept_edges, number)).tolist())
        block, place = divmod(number, BLOCK_RECORDS)
        return list(
            (self._before[block] + _counted(self._block(block)[:place], self._run)).tolist()
        )
