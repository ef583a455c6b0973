"""The steps with which a pipeline begins and ends whose inputs are the rows of containers."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from recordmill.engine.rows.commit import commit_rows
from recordmill.engine.rows.finding import (
    LISTING,
    OPENING,
    container_tasks,
    find_ranges,
    list_rows,
    listing_tasks,
)
from recordmill.engine.rows.planning import CONVERTING, plan_rows
from recordmill.engine.run import Run
from recordmill.engine.shuffle import Bucket, MakeKeyed, read_bucket
from recordmill.transforms.base import Results, Tasks, Transform
from recordmill.transforms.shuffle import ShuffleRecords, SortRecords
from recordmill.transforms.tasks import Distribute, Finish, ForEachTask
from recordmill.transforms.write import Convert, WriteShards


@dataclass
class ListRows(Transform):
    """Starts a pipeline. Out come references to tables, with a line for each row."""

    run: Run

    def expand(self, start: Any) -> Results:
        run = self.run
        listed: Results = (
            start
            | "Containers" >> Distribute(run, container_tasks)
            | "Find ranges" >> ForEachTask(run, find_ranges, OPENING)
            | "Ranges" >> Distribute(run, listing_tasks)
            | "List" >> ForEachTask(run, list_rows, LISTING)
        )
        return listed


@dataclass
class PlanRows(Transform):
    """The listing in. Out, tasks for the rows that are new or changed, and for records to copy."""

    run: Run
    is_ordered: bool = True
    """False if the containers' order is the runner's choice."""

    def expand(self, listed: Results) -> Tasks:
        tasks: Tasks = listed | Distribute(self.run, functools.partial(plan_rows, self.is_ordered))
        return tasks


@dataclass
class CommitRows(Transform):
    """As `Commit`. It also writes the table of each new shard's rows."""

    run: Run

    def expand(self, results: Sequence[Results]) -> Any:
        return results | Finish(self.run, commit_rows)


@dataclass
class BuildFromRows(Transform):
    """All steps from the containers to the version. All rows pass through the sort."""

    run: Run
    make_records: MakeKeyed
    is_ordered: bool = True

    def expand(self, start: Any) -> Any:
        run = self.run
        listed: Results = start | ListRows(run)
        tasks: Tasks = listed | PlanRows(run, self.is_ordered)
        results: Results = tasks | SortRecords(run, self.make_records, CONVERTING)
        buckets: Tasks[Bucket] = results | ShuffleRecords(run)
        _, chunks = buckets | Convert(run, read_bucket)
        shards: Results = chunks | WriteShards(run)
        return (results, shards) | CommitRows(run)
