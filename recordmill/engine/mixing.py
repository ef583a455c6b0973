"""Shuffling records across inputs, in flat memory.

Each record gets a random key, and the output is in the order of the keys. Workers spill sorted
stretches of records; then each bucket, a range of keys, reads its part of every spill.
"""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.batches import runs_of
from recordmill.cores import usable_cores
from recordmill.dataset.checksums import TRUSTED
from recordmill.dataset.layout import Series
from recordmill.engine.books import Tally, check_rejects
from recordmill.engine.converting import copy_or_convert
from recordmill.engine.mixes import KEY_BYTES, Window, record_keys
from recordmill.engine.parts import Batch, MakeBatches
from recordmill.engine.run import Run
from recordmill.engine.spills import (
    CELLS,
    KeyedFrames,
    Sorted,
    read_cells,
    spill_weight,
    write_spill,
)
from recordmill.engine.units import Input, Unit
from recordmill.formats import storage
from recordmill.formats.tfrecord.framing import OVERHEAD, Bytes, frame_records
from recordmill.formats.tfrecord.scan import Scanner

HELD_BYTES = 32 << 20
# Every bucket reads from every spill, so a large dataset needs large ones.
_MOST_HELD_BYTES = 80 << 20
_FEWEST_LARGE_BUCKETS = 64
_MOST_SHARDS_PER_BUCKET = 32
_BATCH_BYTES = 1 << 20

Keyed = Iterable[tuple[int, Bytes]]


def held_bytes(total: int) -> int:
    """Returns how much a worker sorts at once, of a dataset of this size."""
    return max(HELD_BYTES, min(total // _FEWEST_LARGE_BUCKETS, _MOST_HELD_BYTES))


def framed(keyed: Keyed) -> Iterator[KeyedFrames]:
    for some in runs_of(keyed, lambda each: len(each[1]) + OVERHEAD, _BATCH_BYTES):
        keys, payloads = zip(*some, strict=True)
        yield KeyedFrames(np.array(keys, np.uint64), frame_records(payloads))


def unframed(batches: Iterable[KeyedFrames]) -> Keyed:
    for keys, frames in batches:
        yield from zip(keys.tolist(), frames.payloads(), strict=True)


def _least_key(shard: int, shards: int) -> int:
    """Each shard is a range of keys."""
    return -(-(shard << 8 * KEY_BYTES) // shards)


def _keyed(batches: MakeBatches, unit: Unit, run: Run, tally: Tally) -> Iterator[KeyedFrames]:
    converted = copy_or_convert(batches, unit, run, tally)
    for (name,), own in itertools.groupby(converted, lambda batch: batch.names):
        first = 0
        for batch in own:
            keys = record_keys(run.plan.config.seed, name, len(batch.frames.ends), first)
            first += len(keys)
            yield KeyedFrames(keys, batch.frames)


class Carried(NamedTuple):
    """A unit's part: a file of the parent version, whose records are shuffled."""

    path: str
    window: Window
    table: str
    """The name under which the run has its mix's inputs, each with its count and its series."""
    is_kept: bool
    """If so, its records are not written again. A job's statistics may still need them."""


def carried(unit: Unit, run: Run) -> Iterator[KeyedFrames]:
    """Yields those records of a file of the last run that go into the unit's series."""
    part: Carried = unit.part
    inputs, first = run.get(part.table, keep=True), 0
    keys, owners = part.window.owners((each[:2] for each in inputs), run.plan.config.seed)
    is_wanted = np.array([each[2] == unit.series for each in inputs])[owners]
    with storage.open_file(part.path) as file:
        for _, frames in Scanner(part.path, file, TRUSTED):
            some = slice(first, first + len(frames.ends))
            first = some.stop
            yield KeyedFrames(keys[some][is_wanted[some]], frames.picked(is_wanted[some]))


def is_of_a_kept_shard(unit: Unit) -> bool:
    return isinstance(unit.part, Carried) and unit.part.is_kept


def spill(batches: MakeBatches, unit: Unit, run: Run, tally: Tally) -> None:
    if is_of_a_kept_shard(unit):
        return
    keyed = carried(unit, run) if unit.part else _keyed(batches, unit, run, tally)
    spill_records(((unit.series, each) for each in keyed), unit, run, tally)


def spill_records(
    keyed: Iterable[tuple[int, KeyedFrames]], unit: Unit, run: Run, tally: Tally, held: int = 0
) -> None:
    """Each batch comes with its series."""
    for some in runs_of(keyed, lambda each: each[1].weight, held or HELD_BYTES):
        by_series = defaultdict(list)
        for series, batch in some:
            by_series[series].append(batch)
        some.clear()
        while by_series:
            series = min(by_series)
            tally.parts.append(write_spill(by_series.pop(series), unit.order, series, run))


class Bucket(NamedTuple):
    spills: str
    """The name under which the run has their list."""
    edges: Sequence[int]
    """Of the cells that are sorted at once."""
    shard: int | None = None
    """The only one to write, if a cell at either end has records of another too."""


def _edges(first: int, last: int, count: int) -> list[int]:
    return sorted({first + (last - first) * at // count for at in range(count + 1)})


def _buckets(name: str, weight: int, series: Series, may_be_long: bool) -> Iterator[Bucket]:
    shards, count = series.file_count or 1, weight // held_bytes(weight) + 1
    # A plain shard that one worker writes needs no joining, which saves a third of the writing.
    if may_be_long and series.file_count and not series.gzip and usable_cores() <= shards < count:
        for shard in range(shards):
            first, last = CELLS * shard // shards, -(-CELLS * (shard + 1) // shards)
            yield Bucket(name, _edges(first, last, -(-count // shards)), shard)
        return
    edges = _edges(0, CELLS, max(count, shards // _MOST_SHARDS_PER_BUCKET + 1))
    yield from (Bucket(name, each) for each in itertools.pairwise(edges))


def buckets(
    tallies: Iterable[Tally],
    run: Run,
    dropped: Sequence[NDArray[np.uint64]] = (),
    *,
    is_watched: bool = False,
) -> Iterator[Unit]:
    """`dropped` are the keys of spilled records to leave out."""
    left_out = np.sort(np.concatenate([np.zeros(0, np.uint64), *dropped]))
    books, plan = Tally.total(tallies), run.get("plan")
    check_rejects(plan.tally.rejects + books.rejects, plan.count, plan.config.max_rejects)
    kept_records = sum(staged.file.records for _, staged in plan.kept_files)
    for stage in ("Writing", "Joining"):
        run.events.expect(stage, books.records + plan.tally.records - kept_records, "records")
    for number, series in enumerate(plan.destination.series):
        own = [part for part in books.parts if part.series == number]
        spills, weight = [(part.path, part.records) for part in own], sum(map(spill_weight, own))
        # Named for the spills, so that a bucket of any others is not taken for finished.
        name = hashlib.sha256(repr(spills).encode() + left_out.tobytes()).hexdigest()
        run.put(name, (spills, left_out))
        for bucket in _buckets(name, weight, series, run.is_local and not is_watched):
            yield Unit([Input(repr(bucket))], number, part=bucket)


def _by_shard(records: Sorted, unit: Unit, shards: int) -> Iterator[Batch]:
    start = 0
    while start < len(records.keys):
        shard = int(records.keys[start]) * shards >> 8 * KEY_BYTES
        stop = int(records.keys.searchsorted(np.uint64(_least_key(shard + 1, shards) - 1), "right"))
        if unit.part.shard in (None, shard):
            yield from (Batch(unit.series, shard, e.frames) for e in records.batches(start, stop))
        start = stop


def mix(
    unit: Unit, run: Run, tally: Tally, watched: Callable[[Keyed], Keyed] | None = None
) -> Iterator[Batch]:
    spills, left_out = run.get(unit.part.spills, keep=True)
    for first, last in itertools.pairwise(unit.part.edges):
        records = Sorted([read_cells(path, count, first, last) for path, count in spills], left_out)
        for _ in watched(unframed(records.batches())) if watched else ():
            pass
        yield from _by_shard(
            records, unit, run.plan.destination.series[unit.series].file_count or 1
        )
        del records
