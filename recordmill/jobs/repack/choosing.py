"""Choosing each record's series, or that it is dropped. Only digests and numbers are regrouped."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.batches import runs_of
from recordmill.engine.result import Result
from recordmill.engine.run import Handoff, Run
from recordmill.engine.shuffle import Group, rows_by_key
from recordmill.engine.task import Task
from recordmill.jobs.repack.counting import RecordRange
from recordmill.jobs.repack.groups import Division, digests, group_numbers
from recordmill.schemas.reading import NamesAKey

DROPPED = 255
BLOCK_RECORDS = 1 << 19
_ROW = np.dtype([("high", "<u8"), ("low", "<u8"), ("number", "<i8"), ("series", "u1")])
_KEPT = np.dtype([("place", "<u4"), ("series", "u1")])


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


def _rows(task: Task[list[RecordRange]], run: Run) -> Iterator[NDArray[Any]]:
    config, totals = run.plan.config, run.plan.context
    division, naming = totals.division, totals.naming
    for record_range in task.part:
        for first, frames in record_range.read(config):
            rows = np.zeros(len(frames.ends), _ROW)
            rows["number"] = np.arange(first, first + len(rows))
            if config.drop_duplicates or not naming.key:
                rows["high"], rows["low"] = digests(frames.payloads(), config.seed).T
            if not division:
                rows["series"] = totals.kept_series(rows["number"])
            elif naming.key:
                numbers = group_numbers(frames, naming, config.seed, record_range.path, 0)
                rows["series"] = division.series_of(numbers)
            else:
                rows["series"] = division.series_of(rows["high"])
            yield rows


def _firsts(rows: NDArray[Any]) -> NDArray[Any]:
    """Of copies in several splits the last one's stays, so that a test set loses no record."""
    rows = rows[np.lexsort((rows["number"], ~rows["series"], rows["low"], rows["high"]))]
    differs = (rows["high"][1:] != rows["high"][:-1]) | (rows["low"][1:] != rows["low"][:-1])
    return np.asarray(rows[np.append(True, differs)])


def scatter_digests(task: Task[list[RecordRange]], run: Run) -> Iterator[tuple[int, bytes]]:
    """Copies meet in one bucket. Each worker drops its own first, so that none can swell it."""
    buckets = np.uint64(run.plan.context.records // BLOCK_RECORDS + 1)
    for rows in map(np.concatenate, runs_of(_rows(task, run), len, BLOCK_RECORDS)):
        if run.plan.config.drop_duplicates:
            rows = _firsts(rows)
            yield from rows_by_key(rows["low"] % buckets, rows)
        else:
            yield from rows_by_key(rows["number"] // BLOCK_RECORDS, rows)


def scatter_kept(task: Task[Group], run: Run) -> Iterator[tuple[int, bytes]]:
    """From a bucket of digests, yields by block the records to keep."""
    rows = np.frombuffer(task.part.read(run), _ROW)
    if run.plan.config.drop_duplicates:
        rows = _firsts(rows)
    kept = np.empty(len(rows), _KEPT)
    blocks, kept["place"] = np.divmod(rows["number"], BLOCK_RECORDS)
    kept["series"] = rows["series"]
    return rows_by_key(blocks, kept)


class ChosenBlock(NamedTuple):
    series: Handoff[NDArray[np.uint8]]
    """Of each of its records, up to the last that is kept."""
    counts: NDArray[np.int64]
    """Of the records of each series."""


def _counted(series: NDArray[np.uint8], run: Run) -> NDArray[np.int64]:
    return np.bincount(series, minlength=DROPPED)[: len(run.destination.series)]


def note_choices(task: Task[Group], run: Run, result: Result) -> None:
    """Its stats are a `ChosenBlock`, by the block's number."""
    kept = np.frombuffer(task.part.read(run), _KEPT)
    series = np.full(int(kept["place"].max()) + 1, DROPPED, np.uint8)
    series[kept["place"]] = kept["series"]
    result.stats[task.part.key] = ChosenBlock(run.hand_off(series), _counted(series, run))


class Choices:
    """Each record's series, by its number."""

    def __init__(self, blocks: Mapping[int, ChosenBlock], run: Run) -> None:
        """Without any `blocks`, each record keeps its split."""
        self._blocks, self._run = blocks, run
        self._totals: Totals = run.plan.context
        self._series_in = functools.lru_cache(maxsize=1)(self._read)

    @property
    def totals(self) -> list[int]:
        """The records of each series."""
        return self.kept_before(self._totals.records)

    def _read(self, block: int) -> NDArray[np.uint8]:
        series = np.full(BLOCK_RECORDS, DROPPED, np.uint8)
        if block in self._blocks:
            noted = self._run.load(self._blocks[block].series)
            series[: len(noted)] = noted
        return series

    def of(self, first: int, count: int) -> NDArray[np.uint8]:
        if not self._blocks:
            return self._totals.kept_series(np.arange(first, first + count))
        block, place = divmod(first, BLOCK_RECORDS)
        series = self._series_in(block)[place : place + count]
        rest = count - len(series)
        return np.append(series, self.of(first + len(series), rest)) if rest else series

    def kept_before(self, number: int) -> list[int]:
        """For each series."""
        if not self._blocks:
            return list(np.diff(np.minimum(self._totals.kept_edges, number)).tolist())
        block, place = divmod(number, BLOCK_RECORDS)
        counts = _counted(self._series_in(block)[:place], self._run)
        for earlier, chosen in self._blocks.items():
            if earlier < block:
                counts += chosen.counts
        return list(counts.tolist())
