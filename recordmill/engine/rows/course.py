"""What the driver does for a dataset of rows. Only `--plan` differs from that for files."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from recordmill.engine import summaries
from recordmill.engine.course import DATASET_COURSE, plan_dataset
from recordmill.engine.guards import Comparison
from recordmill.engine.plan import Plan
from recordmill.engine.progress import Events
from recordmill.engine.result import Result
from recordmill.engine.rows.finding import container_tasks, find_ranges, list_rows, listing_tasks
from recordmill.engine.rows.planning import arrange_rows
from recordmill.engine.run import LISTED, Run, forget_handoffs
from recordmill.engine.task import Task
from recordmill.formats.files import OpenFiles
from recordmill.schemas.summary import Summary


def _done_here(
    tasks: Iterable[Task], work: Callable[[Task, Run, Result], None], run: Run
) -> list[Result]:
    results = []
    for order, task in enumerate(tasks):
        results.append(Result(order))
        work(replace(task, order=order), run, results[-1])
    return results


def _foresee(found: Plan[Any], is_current: bool) -> tuple[Summary, Comparison]:
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(OpenFiles()) as files,
        files.in_use(),
    ):
        run = Run("plan", os.urandom(32), found.destination, folder, folder, folder, Events(), 1)
        run.save_plan(LISTED, found)
        opened = _done_here(container_tasks((), run), find_ranges, run)
        listed = _done_here(listing_tasks(opened, run), list_rows, run)
        plan, touched, comparison, *_ = arrange_rows(listed, run)
    forget_handoffs()
    # They are those of the last run's rows.
    plan.result.warnings.clear()
    details = touched.counts.details(plan)
    summary = summaries.of_estimate(plan, "planned", details.notes)
    splits = {split: {"inputs": count} for split, count in touched.counts.by_split(plan).items()}
    details = summary.details.model_copy(update={"tables": summary.details.tables | details.tables})
    return summary.model_copy(update={"splits": splits, "details": details}), comparison


ROWS_COURSE = DATASET_COURSE._replace(plan=functools.partial(plan_dataset, foresee=_foresee))
