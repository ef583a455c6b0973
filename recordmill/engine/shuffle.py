"""The one shuffle: an external sort by a 64-bit key, in flat memory.

Tasks write sorted chunks. Then each bucket, a range of keys, reads its part of every chunk. With
random keys that shuffles records, and with chosen ones it brings a group's data together.
"""

import hashlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill import storage
from recordmill.batches import runs_of
from recordmill.dataset.checksums import TRUSTED
from recordmill.dataset.layout import Series
from recordmill.dataset.mixes import Window, record_keys
from recordmill.engine.chunks import Batch
from recordmill.engine.convert import MakeBatches, copy_or_convert
from recordmill.engine.placing import Places
from recordmill.engine.plan import Plan
from recordmill.engine.result import Chunk, Result
from recordmill.engine.resume import resume, save_result
from recordmill.engine.run import Handoff, Run
from recordmill.engine.sorted_chunks import (
    LAST_KEY,
    KeyedFrames,
    Sorted,
    SortedChunk,
    framed,
    least_key,
    read_keys,
    read_sorted,
    shard_of,
    weight_of,
    write_sorted,
)
from recordmill.engine.task import Task
from recordmill.errors import Reject
from recordmill.formats.files import map_inputs
from recordmill.formats.tfrecord.framing import Frames
from recordmill.formats.tfrecord.scan import Scanner
from recordmill.inputs.log import check_rejects

HELD_BYTES = 32 << 20
# Every bucket reads from every chunk, so a large dataset needs large ones.
_MOST_HELD_BYTES = 80 << 20
_FEWEST_LARGE_BUCKETS = 64
_MOST_SHARDS_PER_BUCKET = 32
_KEY_COUNT = LAST_KEY + 1

MakeKeyed = Callable[[Task, Run, Result], Iterable[tuple[int, KeyedFrames]]]
"""Yields a task's records with their keys, each batch with its series."""
Scatter = Callable[[Task, Run], Iterable[tuple[int, bytes]]]
"""Yields a task's data, each piece with the key of its group."""
KeysOf = Callable[[Plan[Any], Collection[str]], NDArray[np.uint64]]
"""Returns the keys of the records of these inputs."""


def held_bytes(total: int) -> int:
    """Returns how much a worker sorts at once, of a dataset of this size."""
    return max(HELD_BYTES, min(total // _FEWEST_LARGE_BUCKETS, _MOST_HELD_BYTES))


class MixedShard(NamedTuple):
    """A task's part: a file of the parent version, whose records are shuffled already."""

    path: str
    window: Window
    inputs: Handoff[list[tuple[str, int, int | None]]]
    """Those of its mix, each with its number of records, and its new series if it is reused."""
    is_kept: bool
    """If so, its records are not written again, and the job only wants to see them."""


def reused_records(task: Task[MixedShard], run: Run) -> Iterator[KeyedFrames]:
    """Yields those that go into the task's series, with the keys that they were shuffled by."""
    shard, inputs = task.part, run.load_once(task.part.inputs)
    counts = ((name, records) for name, records, _ in inputs)
    keys, owners = shard.window.owners(counts, run.plan.config.seed)
    is_wanted = np.array([series == task.series for _, _, series in inputs])[owners]
    first = 0
    with storage.open_file(shard.path) as file:
        for _, frames in Scanner(shard.path, file, TRUSTED):
            some = slice(first, first + len(frames.ends))
            first = some.stop
            yield KeyedFrames(keys[some], frames).picked(is_wanted[some])


def with_random_keys(convert: MakeBatches) -> MakeKeyed:
    """A record's key depends on the seed, its input's name and its number there."""

    def keyed(task: Task, run: Run, result: Result) -> Iterator[tuple[int, KeyedFrames]]:
        batches = copy_or_convert(convert, task, run, result)
        for (name,), own in itertools.groupby(batches, lambda batch: batch.names):
            first = 0
            for batch in own:
                keys = record_keys(run.plan.config.seed, name, len(batch.frames.ends), first)
                first += len(keys)
                yield batch.series, KeyedFrames(keys, batch.frames)

    return keyed


def with_group_keys(scatter: Scatter) -> MakeKeyed:
    def keyed(task: Task, run: Run, _: Result) -> Iterator[tuple[int, KeyedFrames]]:
        return ((task.series, batch) for batch in framed(scatter(task, run)))

    return keyed


def _keyed_records(
    make_keyed: MakeKeyed, task: Task, run: Run, result: Result
) -> Iterable[tuple[int, KeyedFrames]]:
    if isinstance(task.part, MixedShard) and not task.part.is_kept:
        return ((task.series, batch) for batch in reused_records(task, run))
    return make_keyed(task, run, result)


def _place_records(
    make_keyed: MakeKeyed, places: Places, task: Task, run: Run, result: Result
) -> None:
    step, saved = f"place {places.digest}", Result()
    if resume(step, task, run, saved) and places.still_hold(task, saved):
        result.add(saved)
        return
    places.write((batch for _, batch in make_keyed(task, run, result)), task, result)
    save_result(step, task, run, result)


def sort_records(make_keyed: MakeKeyed, step: str, task: Task, run: Run, result: Result) -> None:
    """Fills the result with the task's sorted chunks. `step` tells a job's sorts apart."""
    if run.plan.places:
        _place_records(make_keyed, run.load_once(run.plan.places), task, run, result)
        return
    if resume(step, task, run, result):
        return
    keyed = _keyed_records(make_keyed, task, run, result)
    most_bytes = held_bytes(run.plan.estimate.scratch_bytes)
    for held in runs_of(keyed, lambda each: each[1].weight, most_bytes):
        by_series = defaultdict(list)
        for series, batch in held:
            by_series[series].append(batch)
        held.clear()
        for series in sorted(by_series):
            chunk = write_sorted(by_series.pop(series), task.order, series, run)
            if chunk.records:
                result.chunks.append(chunk)
    save_result(step, task, run, result)


def _read_between(chunks: Sequence[SortedChunk], first: int, last: int) -> list[KeyedFrames]:
    is_remote = any(storage.is_url(chunk.path) for chunk in chunks[:1])
    return map_inputs(lambda chunk: read_sorted(chunk, first, last), chunks, is_remote=is_remote)


class Bucket(NamedTuple):
    """A task's part: some ranges of keys, from each of the edges up to the next."""

    chunks: Handoff[tuple[list[SortedChunk], NDArray[np.uint64]]]
    """With the keys of any records to leave out."""
    edges: Sequence[int]


def _even_edges(first: int, stop: int, count: int) -> list[int]:
    return [first + (stop - first) * at // count for at in range(count + 1)]


def _buckets(weight: int, series: Series, run: Run) -> Iterator[tuple[Sequence[int], bool]]:
    """Yields each one's edges, and whether it is a whole shard."""
    shards, count = series.file_count or 1, weight // held_bytes(weight) + 1
    if shards < count and run.has_a_task_for_each_shard(series):
        for shard in range(shards):
            first, stop = least_key(shard, shards), least_key(shard + 1, shards)
            yield _even_edges(first, stop, math.ceil(count / shards)), True
    else:
        count = max(count, shards // _MOST_SHARDS_PER_BUCKET + 1)
        for edges in itertools.pairwise(_even_edges(0, _KEY_COUNT, count)):
            yield edges, False


def plan_buckets(
    keys_of: KeysOf | None, results: Iterable[Result], run: Run
) -> Iterator[Task[Bucket] | Task[Chunk]]:
    """`keys_of` is needed if an input can fail after some of its parts were sorted."""
    total, plan = Result.total(results), run.whole_plan()
    whole_inputs = total.whole_inputs().items()
    failed = {name: each for name, each in whole_inputs if isinstance(each, Reject)}
    rejects = [*plan.result.rejects, *total.rejects, *failed.values()]
    check_rejects(rejects, plan.count, plan.config.max_rejects)
    if plan.places:
        for chunk in run.load(plan.places).chunks(total):
            yield Task(series=chunk.series, part=chunk)
        return
    left_out = np.sort(keys_of(plan, failed)) if keys_of and failed else np.zeros(0, np.uint64)
    for stage in ("Writing", "Joining"):
        run.events.expect(stage, sum(chunk.records for chunk in total.chunks), "records")

    for number, series in enumerate(plan.destination.series):
        own = [chunk for chunk in total.chunks if chunk.series == number]
        chunks = list(map(SortedChunk.of, own))
        handoff = run.hand_off((chunks, left_out))
        # So that a stopped run's bucket of any other chunks is not taken for this one.
        known_by = repr((chunks, plan.estimate.records)).encode() + left_out.tobytes()
        digest = hashlib.sha256(known_by).hexdigest()
        for edges, is_a_shard in _buckets(sum(map(weight_of, own)), series, run):
            bucket, key = Bucket(handoff, edges), f"{digest} {edges}"
            yield Task(series=number, part=bucket, key=key, fills_its_shard=is_a_shard)


def keyed_batches(task: Task[Bucket], run: Run) -> Iterator[tuple[int, KeyedFrames]]:
    """Yields a bucket's records in the order of their keys, each batch with its shard."""
    chunks, left_out = run.load_once(task.part.chunks)
    shards = run.plan.destination.series[task.series].file_count or 1
    for first_key, stop_key in itertools.pairwise(task.part.edges):
        records = Sorted(_read_between(chunks, first_key, stop_key - 1), left_out)
        start = 0
        while start < len(records.keys):
            shard = shard_of(int(records.keys[start]), shards)
            last_key = np.uint64(least_key(shard + 1, shards) - 1)
            stop = int(records.keys.searchsorted(last_key, "right"))
            yield from ((shard, batch) for batch in records.batches(start, stop))
            start = stop
        # Or two ranges would be held at once.
        del records


def read_bucket(task: Task[Bucket], run: Run, _: Result) -> Iterator[Batch]:
    for shard, batch in keyed_batches(task, run):
        yield Batch(task.series, shard, batch.frames)


def read_in_order(chunks: Sequence[Chunk]) -> Iterator[Frames]:
    """For one worker to merge a few chunks, whose keys need not be spread evenly."""
    sorted_chunks = list(map(SortedChunk.of, chunks))
    keys = np.sort(np.concatenate([read_keys(chunk) for chunk in sorted_chunks]))
    ranges = sum(map(weight_of, chunks)) // HELD_BYTES + 1
    firsts = keys[:: math.ceil(len(keys) / ranges)].tolist()
    for first, stop in itertools.pairwise([*firsts, _KEY_COUNT]):
        if first < stop:
            for batch in Sorted(_read_between(sorted_chunks, first, stop - 1)).batches():
                yield batch.frames


class Group(NamedTuple):
    """A task's part: all data that was sorted under one key."""

    chunks: Handoff[list[SortedChunk]]
    key: int

    def read(self, run: Run) -> bytearray:
        """Returns its pieces end to end, in the order of the tasks that gave them."""
        data, chunks = bytearray(), run.load_once(self.chunks)
        for some in runs_of(chunks, lambda _: 1, 4 * storage.PARALLEL_REQUESTS):
            for batch in _read_between(some, self.key, self.key):
                for payload in batch.frames.payloads():
                    data += payload
        return data


def _distinct_keys(chunks: Sequence[SortedChunk], is_remote: bool) -> list[int]:
    keys: set[int] = set()
    for some in runs_of(chunks, lambda _: 1, storage.PARALLEL_REQUESTS):
        for own in map_inputs(read_keys, some, is_remote=is_remote):
            keys.update(own.tolist())
    return sorted(keys)


def plan_groups(results: Iterable[Result], run: Run) -> Iterator[Task[Group]]:
    """Each series has groups of its own."""
    by_series = defaultdict(list)
    for chunk in Result.total(results).chunks:
        by_series[chunk.series].append(SortedChunk.of(chunk))
    for series, chunks in sorted(by_series.items()):
        handoff = run.hand_off(chunks)
        for key in _distinct_keys(chunks, storage.is_url(run.scratch)):
            yield Task(series=series, part=Group(handoff, key))


def rows_by_key(keys: NDArray[Any], rows: NDArray[Any]) -> Iterator[tuple[int, bytes]]:
    """Yields each key with its rows, in their order, as a `Scatter` does."""
    order = keys.argsort(kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    for key, own in zip(distinct.tolist(), np.split(rows[order], starts[1:]), strict=False):
        yield key, own.tobytes()
