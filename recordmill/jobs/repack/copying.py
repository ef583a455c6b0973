"""The last pass: frames go, as they are, to their shards or to the shuffle."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from recordmill.dataset.mixes import record_keys
from recordmill.engine.chunks import Batch
from recordmill.engine.plan import Plan
from recordmill.engine.result import Result
from recordmill.engine.run import Handoff, Run
from recordmill.engine.sorted_chunks import KeyedFrames
from recordmill.engine.task import Task
from recordmill.formats.tfrecord.framing import Frames
from recordmill.jobs.repack.choosing import DROPPED, Choices, ChosenBlock
from recordmill.jobs.repack.counting import RecordRange
from recordmill.jobs.repack.plan import tasks_of
from recordmill.schemas.repack import RepackConfig


class ToCopy(NamedTuple):
    ranges: list[RecordRange]
    chosen: Handoff[dict[int, ChosenBlock]]

    def choices(self, run: Run) -> Choices:
        return Choices(run.load_once(self.chosen), run)


def _first_record(shard: int, shards: int, records: int) -> int:
    """The shards of a series differ by at most one record."""
    return (shard * records + shards - 1) // shards


def _task_for_each_shard(
    plan: Plan[RepackConfig], chosen: Handoff[dict[int, ChosenBlock]]
) -> Iterator[Task[ToCopy]]:
    """Where all records are kept in their order. A range that two shards share is read twice."""
    ranges: list[RecordRange] = plan.for_review
    firsts = [each.first for each in ranges]
    for series, (start, stop) in enumerate(itertools.pairwise(plan.context.kept_edges)):
        shards = plan.destination.series[series].file_count or 1
        edges = [start + _first_record(at, shards, stop - start) for at in range(shards + 1)]
        for shard, (first, last) in enumerate(itertools.pairwise(edges)):
            if first < last:
                own = ranges[bisect.bisect(firsts, first) - 1 : bisect.bisect_left(firsts, last)]
                part, key = ToCopy(own, chosen), f"{first} {last}"
                yield Task((), series, shard, part, key=key, fills_its_shard=True)


def tasks_to_copy(chosen: Iterable[Result], run: Run) -> Iterator[Task[ToCopy]]:
    plan, blocks = run.whole_plan(), Result.total(chosen).stats
    config, handoff = plan.config, run.hand_off(blocks)
    if not config.shuffle:
        for stage in ("Writing", "Joining"):
            run.events.expect(stage, sum(Choices(blocks, run).totals), "records")
    tasks, all_series = list(tasks_of(plan)), plan.destination.series
    are_large = len(tasks) > sum(series.file_count or 1 for series in all_series)
    is_plain_copy = not config.shuffle and not config.chooses
    if is_plain_copy and are_large and all(map(run.has_a_task_for_each_shard, all_series)):
        yield from _task_for_each_shard(plan, handoff)
    else:
        yield from (Task(part=ToCopy(task.part, handoff), size=task.size) for task in tasks)


def kept_records(task: Task[ToCopy], run: Run, _: Result) -> Iterator[tuple[int, KeyedFrames]]:
    """Yields a copy of the records of each series. Their keys are 0 unless they are shuffled."""
    config, choices = run.plan.config, task.part.choices(run)
    for record_range in task.part.ranges:
        for first, frames in record_range.read(config):
            count = len(frames.ends)
            all_series, keys = choices.of(first, count), np.zeros(count, np.uint64)
            if config.shuffle:
                keys = record_keys(config.seed, "", count, first)
            if (all_series == all_series[0]).all() and all_series[0] != DROPPED:
                yield int(all_series[0]), KeyedFrames(keys, Frames(bytes(frames.data), frames.ends))
                continue
            for series in np.unique(all_series[all_series != DROPPED]).tolist():
                yield series, KeyedFrames(keys, frames).picked(all_series == series)


def copy_in_order(task: Task[ToCopy], run: Run, result: Result) -> Iterator[Batch]:
    choices = task.part.choices(run)
    passed, totals = choices.kept_before(task.part.ranges[0].first), choices.totals
    for series, (_, frames) in kept_records(task, run, result):
        shards, start = run.plan.destination.series[series].file_count or 1, 0
        while start < len(frames.ends):
            shard = passed[series] * shards // totals[series]
            room = _first_record(shard + 1, shards, totals[series]) - passed[series]
            stop = min(start + room, len(frames.ends))
            if not task.fills_its_shard or shard == task.shard:
                yield Batch(series, shard, frames.between(start, stop))
            elif shard > task.shard:
                return
            passed[series] += stop - start
            start = stop
