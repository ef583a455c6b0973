"""The steps with which every dataset's pipeline begins and ends."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from apache_beam.pvalue import PBegin

from recordmill.engine.commit import commit
from recordmill.engine.planning import conclude_survey, plan_run, remaining_inspections
from recordmill.engine.result import Result, input_counts
from recordmill.engine.run import LISTED, PLANNED, SURVEYED, PlanHandoff, Run
from recordmill.engine.task import Task
from recordmill.errors import Reject
from recordmill.transforms.base import Results, Tasks, Transform, count
from recordmill.transforms.tasks import Distribute, Finish, ForEachTask

_SURVEYING = "Opening"


def _announced(tasks: Iterable[Task], stage: str, measure: str, run: Run) -> Iterator[Task]:
    total = 0
    for task in tasks:
        total += task.size
        yield task
    run.events.expect(stage, total, measure)


def _surveys(measure: str, _: Iterable[Result], run: Run) -> Iterator[Task]:
    found = run.load(LISTED.whole)
    return _announced(found.job.inspections(found), _SURVEYING, measure, run)


def _survey(task: Task, run: Run, result: Result) -> None:
    assert run.listing.job.survey
    run.listing.job.survey.look(task, run.listing, result)


def _plan_to_inspect(run: Run) -> PlanHandoff:
    return SURVEYED if run.listing.job.survey else LISTED


def _inspections(stage: str, measure: str, surveyed: Iterable[Result], run: Run) -> Iterator[Task]:
    found = run.load(LISTED.whole)
    if found.job.survey:
        found = conclude_survey(found, surveyed)
        run.save_plan(SURVEYED, found)
    return _announced(remaining_inspections(found), stage, measure, run)


def _inspect(task: Task, run: Run, result: Result) -> None:
    found = run.load_once(_plan_to_inspect(run).brief)
    assert found.job.inspect
    if len(task.inputs) == 1:
        run.events.working_on(task.inputs[0].path)
    found.job.inspect(task, found, result)


@dataclass
class Inspect(Transform):
    """Starts a pipeline. Out come the results of the job's `inspect`, after any survey."""

    run: Run
    stage: str = "Checking"
    """The progress bar, and what it counts."""
    measure: str = "inputs"

    def expand(self, start: Any) -> Results:
        run = self.run
        if run.listing.job.survey:
            surveys = functools.partial(_surveys, self.measure)
            start = (
                start
                | "List headers" >> Distribute(run, surveys)
                | "Survey" >> ForEachTask(run, _survey, _SURVEYING)
            )
        inspections = functools.partial(_inspections, self.stage, self.measure)
        inspected: Results = (
            start
            | "List" >> Distribute(run, inspections)
            | "Look" >> ForEachTask(run, _inspect, self.stage)
        )
        return inspected


def _planned_tasks(inspected: Iterable[Result], run: Run) -> Iterable[Task]:
    plan = plan_run(run.load(_plan_to_inspect(run).whole), inspected, run)
    run.save_plan(PLANNED, plan)
    count(**input_counts(plan.result))
    return plan.tasks


@dataclass
class MakePlan(Transform):
    """The inspection's results in, if the job has one. Out, the tasks that are left to do."""

    run: Run

    def expand(self, inspected: Results | PBegin) -> Tasks:
        tasks: Tasks = inspected | Distribute(self.run, _planned_tasks)
        return tasks


def _count_and_commit(results: Iterable[Result], run: Run) -> None:
    results = list(results)
    # No one task could count an input that was converted in parts.
    parts = [part for result in results for part in result.parts]
    failed = {name for name, part in parts if isinstance(part, Reject)}
    in_parts = {name for name, _ in parts}
    failed |= in_parts.intersection(name for result in results for name in result.rejected)
    count(inputs=len(in_parts - failed), rejects=len(failed))
    commit(results, run)


@dataclass
class Commit(Transform):
    """The results of one step or several in. Checks their counts, and commits a version."""

    run: Run

    def expand(self, results: Results | Sequence[Results]) -> Any:
        return results | Finish(self.run, _count_and_commit)
