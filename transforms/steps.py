"""The steps with which every pipeline begins and ends."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import PCollection

from recordmill.engine.books import Tally
from recordmill.engine.changes import compare
from recordmill.engine.collector import rarely_collecting
from recordmill.engine.commit import commit
from recordmill.engine.history import History
from recordmill.engine.plan import Plan
from recordmill.engine.published import Place
from recordmill.engine.run import Run, require_space
from recordmill.engine.survey import concluded, remaining_inspections
from recordmill.engine.taking_up import take_up
from recordmill.engine.units import Unit
from recordmill.transforms.base import RunFn, Tallies, Transform, Units, count
from recordmill.transforms.spreading import spread

_SURVEYING = "Opening"


def _gathered(tallies: Tallies) -> Any:
    """Returns one element that has them all."""
    return tallies | "One key" >> beam.WithKeys(0) | "Gather" >> beam.GroupByKey()


class _MakeUnits(RunFn):
    def process(self, group: tuple[int, Iterable[Tally]]) -> Iterator[tuple[int, Unit]]:
        order = -1
        with self.working(), rarely_collecting():
            for order, unit in enumerate(self.work(group[1], self.run)):
                yield order, replace(unit, order=order)
        # Beam does not gather nothing, so the steps that follow need an element.
        if order < 0:
            yield 0, Unit()


@dataclass
class Deal(Transform):
    """Tallies in, or nothing at a pipeline's start. One worker makes units, and all get some."""

    run: Run
    make_units: Callable[[Iterable[Tally], Run], Iterable[Unit]]

    def expand(self, tallies: Tallies | beam.pvalue.PBegin) -> Units:
        if isinstance(tallies, PCollection):
            group = _gathered(tallies)
        else:
            group = tallies | beam.Impulse() | "Start" >> beam.Map(lambda _: (0, []))
        return spread(
            group | "Make units" >> beam.ParDo(_MakeUnits(self.run, self.make_units)), self.run
        )


class _Work(RunFn):
    def process(self, unit: Unit) -> Iterator[Tally]:
        with self.tallying(unit) as tally:
            if unit.inputs or unit.part is not None:
                self.work(unit, self.run, tally)
        yield tally


@dataclass
class ForEachUnit(Transform):
    """Units in, and a tally for each out, which `work` has filled."""

    run: Run
    work: Callable[[Unit, Run, Tally], None]
    stage: str = ""
    """The progress bar that each unit advances by its size."""

    def expand(self, units: Units) -> Tallies:
        tallies: Tallies = units | "Work" >> beam.ParDo(_Work(self.run, self.work, self.stage))
        return tallies


def _announced(units: Iterable[Unit], stage: str, measure: str, run: Run) -> Iterator[Unit]:
    total = 0
    for unit in units:
        total += unit.size
        yield unit
    run.events.expect(stage, total, measure)


def _surveys(measure: str, _: Iterable[Tally], run: Run) -> Iterator[Unit]:
    found = run.get("found")
    return _announced(found.job.inspections(found), _SURVEYING, measure, run)


def _survey(unit: Unit, run: Run, tally: Tally) -> None:
    found = run.get("found.brief", keep=True)
    found.job.survey.look(unit, found, tally)


def _name_of_the_plan(run: Run) -> str:
    """Returns that of the plan which the inspection and the arranging start from."""
    return "surveyed" if run.surveys else "found"


def _inspections(stage: str, measure: str, surveyed: Iterable[Tally], run: Run) -> Iterator[Unit]:
    found = run.get("found")
    if run.surveys:
        surveyed = list(surveyed)
        found = concluded(found, surveyed)
        run.put_plan("surveyed", found)
        run.put("surveyed.rejects", sum(len(each.rejects) for each in surveyed))
    return _announced(remaining_inspections(found), stage, measure, run)


def _inspect(unit: Unit, run: Run, tally: Tally) -> None:
    found = run.get(f"{_name_of_the_plan(run)}.brief", keep=True)
    if len(unit.inputs) == 1:
        run.events.working_on(unit.inputs[0].path)
    found.job.inspect(unit, found, tally)


def _arrange(
    prepare: Callable[[Plan[Any], Run], None] | None, inspected: Iterable[Tally], run: Run
) -> Iterable[Unit]:
    found, inspected = run.get(_name_of_the_plan(run)), list(inspected)
    plan: Plan[Any] = found.arranged(inspected)
    forecast, config = plan.forecast, plan.config
    if plan.destination != found.destination:
        Place.of(plan.destination).names_to_replace(config.job, overwrite=config.overwrite)
    history = History(plan.destination, plan.job.splits_in_records)
    if history.exists and not plan.file_by_file:
        compare(plan, history, is_early=True)
    units, kept_bytes = take_up(plan, history, run)
    if config.check_disk:
        kept_bytes += sum(staged.file.bytes for _, staged in plan.kept_files)
        # Where a join may be repeated, its parts stay to the end.
        parts = 0 if run.is_local or run.uses_the_sink or plan.file_by_file else forecast.bytes
        scratch = forecast.scratch_bytes + parts - kept_bytes
        require_space([(run.scratch, scratch), (run.staging, forecast.bytes)])
    if prepare:
        prepare(plan, run)
    run.put_plan("plan", plan)
    stages = dict.fromkeys(
        ["Writing", "Joining"], (forecast.records - plan.tally.records, "records")
    )
    for stage, (total, measure) in (plan.stages or stages).items():
        run.events.expect(stage, total, measure)
    inspected_rejects = sum(len(each.rejects) for each in inspected)
    if run.surveys:
        inspected_rejects += run.get("surveyed.rejects")
    count(inputs=plan.tally.inputs, rejects=len(plan.tally.rejects) - inspected_rejects)
    return units


@dataclass
class PlanUnits(Transform):
    """Starts a pipeline. Workers inspect the inputs, one arranges the plan, and all get units."""

    run: Run
    stage: str = "Checking"
    """The inspection's progress bar."""
    measure: str = "inputs"
    prepare: Callable[[Plan[Any], Run], None] | None = None
    """Writes any scratch files that the units will need."""

    def expand(self, start: Any) -> Units:
        if self.run.surveys:
            start = (
                start
                | "List headers" >> Deal(self.run, functools.partial(_surveys, self.measure))
                | "Survey" >> ForEachUnit(self.run, _survey, _SURVEYING)
            )
        if self.run.inspects:
            start = (
                start
                | "List"
                >> Deal(self.run, functools.partial(_inspections, self.stage, self.measure))
                | "Inspect" >> ForEachUnit(self.run, _inspect, self.stage)
            )
        units: Units = start | "Arrange" >> Deal(
            self.run, functools.partial(_arrange, self.prepare)
        )
        return units


class _Commit(RunFn):
    def process(self, group: tuple[int, Iterable[Tally]]) -> None:
        with self.working(), rarely_collecting():
            self.work(group[1], self.run)


@dataclass
class Commit(Transform):
    """Tallies in. Checks the books, and publishes what is not yet published."""

    run: Run

    def expand(self, tallies: Tallies) -> Any:
        return _gathered(tallies) | "Publish" >> beam.ParDo(_Commit(self.run, commit))
