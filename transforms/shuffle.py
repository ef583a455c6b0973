"""The external sort, as steps. Only references to chunks cross the runner's own shuffle."""

import functools
from dataclasses import dataclass

from recordmill.engine.convert import MakeBatches
from recordmill.engine.result import input_counts
from recordmill.engine.run import Run
from recordmill.engine.shuffle import (
    Bucket,
    Group,
    KeysOf,
    MakeKeyed,
    Scatter,
    plan_buckets,
    plan_groups,
    read_bucket,
    sort_records,
    with_group_keys,
    with_random_keys,
)
from recordmill.transforms.base import Results, Tasks, Transform
from recordmill.transforms.tasks import Distribute, ForEachTask
from recordmill.transforms.write import Convert


@dataclass
class SortRecords(Transform):
    """Tasks in. Out, their results, each with its records in sorted chunks."""

    run: Run
    make_keyed: MakeKeyed
    stage: str = ""
    step: str = "sort"
    """Tells a job's sorts apart, if it has several."""

    def expand(self, tasks: Tasks) -> Results:
        sort = functools.partial(sort_records, self.make_keyed, self.step)
        results: Results = tasks | ForEachTask(self.run, sort, self.stage, input_counts)
        return results


@dataclass
class ShuffleRecords(Transform):
    """The results of `SortRecords` in. Out, a task for each bucket; see `read_bucket`."""

    run: Run
    keys_of: KeysOf | None = None

    def expand(self, results: Results) -> Tasks[Bucket]:
        buckets: Tasks[Bucket] = results | Distribute(
            self.run, functools.partial(plan_buckets, self.keys_of)
        )
        return buckets


@dataclass
class ConvertAndShuffle(Transform):
    """As `Convert`, and with `--shuffle records` it mixes the records across their inputs."""

    run: Run
    convert: MakeBatches

    def expand(self, tasks: Tasks) -> tuple[Results, Results]:
        run = self.run
        results: Results
        if getattr(run.listing.config, "shuffle", None) == "records":
            results = tasks | SortRecords(run, with_random_keys(self.convert), "Converting")
            buckets: Tasks[Bucket] = results | ShuffleRecords(run)
            _, chunks = buckets | Convert(run, read_bucket)
        else:
            results, chunks = tasks | Convert(run, self.convert, "Converting")
        return results, chunks


@dataclass
class Regroup(Transform):
    """Tasks in. Out, a task for each key that `scatter` yields data for."""

    run: Run
    scatter: Scatter
    stage: str = ""

    def expand(self, tasks: Tasks) -> Tasks[Group]:
        keyed, step = with_group_keys(self.scatter), self.scatter.__name__
        groups: Tasks[Group] = (
            tasks
            | SortRecords(self.run, keyed, self.stage, step)
            | Distribute(self.run, plan_groups)
        )
        return groups
