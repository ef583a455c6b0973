"""The last pass: frames go, as they are, to their shards or to the shuffle."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from recordmill.dataset.mixes import record_keys
from recordmill.engine.chunks import Batch
from recordmill.engine.result import Result
from recordmill.engine.run import Handoff, Run
from recordmill.engine.sorted_chunks import KeyedFrames
from recordmill.engine.task import Task
from recordmill.formats.tfrecord.framing import Frames
from recordmill.jobs.repack.choosing import DROPPED, Choices, ChosenBlock
from recordmill.jobs.repack.counting import RecordRange
from recordmill.jobs.repack.plan import tasks_of


class ToCopy(NamedTuple):
    ranges: list[RecordRange]
    chosen: Handoff[dict[int, ChosenBlock]]

    def choices(self, run: Run) -> Choices:
        return Choices(run.load_once(self.chosen), run)


def tasks_to_copy(chosen: Iterable[Result], run: Run) -> Iterator[Task[ToCopy]]:
    blocks = Result.total(chosen).stats
    if not run.plan.config.shuffle:
        for stage in ("Writing", "Joining"):
            run.events.expect(stage, sum(Choices(blocks, run).totals), "records")
    handoff = run.hand_off(blocks)
    for task in tasks_of(run.whole_plan()):
        yield Task(part=ToCopy(task.part, handoff), size=task.size)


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
    """The shards of a series differ by at most one record."""
    choices = task.part.choices(run)
    written, totals = choices.kept_before(task.part.ranges[0].first), choices.totals
    for series, (_, frames) in kept_records(task, run, result):
        shards, start = run.plan.destination.series[series].file_count or 1, 0
        while start < len(frames.ends):
            shard = written[series] * shards // totals[series]
            next_shards_first = ((shard + 1) * totals[series] + shards - 1) // shards
            stop = min(start + next_shards_first - written[series], len(frames.ends))
            yield Batch(series, shard, frames.between(start, stop))
            written[series] += stop - start
            start = stop
