"""A first look at all inputs' headers, for a job whose inspection depends on what they share."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from recordmill.engine.books import Tally
from recordmill.engine.plan import Plan
from recordmill.engine.units import Unit
from recordmill.formats.files import OpenFiles


def concluded(found: Plan[Any], surveyed: Iterable[Tally]) -> Plan[Any]:
    """Returns the plan with the survey's rejects and conclusions, and leaves `found` as it is."""
    assert found.job.survey
    seen = Tally.total(surveyed)
    rejects = Tally(rejects=seen.rejects, rejected=seen.rejected)
    plan = found.copy(tally=Tally.total([found.tally, rejects]))
    plan.check_rejects()
    found.job.survey.conclude(plan, seen.findings)
    plan.check_rejects()
    return plan


def remaining_inspections(plan: Plan[Any]) -> Iterator[Unit]:
    """Yields the job's inspections, without the inputs that the survey rejected."""
    if plan.job.survey:
        rejected = set(plan.tally.rejected)
        plan = plan.copy(inputs=[each for each in plan.inputs if each.name not in rejected])
    yield from plan.job.inspections(plan)


def arranged_here(found: Plan[Any]) -> Plan[Any]:
    """Surveys and inspects in this process, since no pipeline is to run."""
    job, inspected = found.job, Tally()
    with contextlib.closing(OpenFiles()) as files, files.in_use():
        if job.survey:
            surveyed = Tally()
            for unit in job.inspections(found):
                job.survey.look(unit, found, surveyed)
            found = concluded(found, [surveyed])
        if job.inspect:
            for unit in remaining_inspections(found):
                job.inspect(unit, found, inspected)
    return found.arranged([inspected])
