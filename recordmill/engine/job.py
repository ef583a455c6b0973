"""What a job is, and the registry of jobs: the `recordmill.jobs` entry points."""

import functools
import importlib.metadata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from recordmill.engine.books import Tally
from recordmill.engine.history import SplitsInRecords
from recordmill.engine.plan import Forecast, Plan
from recordmill.engine.run import Run
from recordmill.engine.units import Input, Unit, series_units
from recordmill.errors import RecordmillError, UsageError, did_you_mean
from recordmill.formats import storage
from recordmill.formats.files import map_inputs
from recordmill.schemas.config import JobConfig
from recordmill.schemas.description import Members

ENTRY_POINTS = "recordmill.jobs"
_INPUTS_PER_INSPECTION = 256

Findings = dict[Any, Any]
Inspect = Callable[[Unit, Plan[Any], Tally], None]
Decoder = Callable[[bytes], Any]


class Survey(NamedTuple):
    """A look at every input's header, before any is inspected."""

    look: Inspect
    conclude: Callable[[Plan[Any], Findings], None]
    """Enters in the plan what the inspection must know of all inputs, and any rejects."""


def _in_batches(plan: Plan[Any]) -> Iterator[Unit]:
    return series_units(0, plan.inputs, 1, lambda _: 1, _INPUTS_PER_INSPECTION)


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that the engine, the reader, the report and the command know of a job."""

    config: type[JobConfig]
    revision: int = 1
    """Raised when the same inputs would give other records."""
    first: Callable[[Any], Iterable[JobConfig]] = lambda _: ()
    """Other jobs to bring up to date before this one, such as those that make its inputs."""
    find: Callable[[Any], Plan[Any]]
    """Lists the inputs. It runs before Beam is imported, and must be cheap."""
    load_on_worker: Callable[[Plan[Any]], object] | None = None
    """Imports what the work needs, so that a worker that lacks it is found out at the start."""
    inspections: Callable[[Plan[Any]], Iterable[Unit]] = _in_batches
    survey: Survey | None = None
    inspect: Inspect | None = None
    """Runs on workers, and finds what `arrange` must know of the inputs."""
    arrange: Callable[[Plan[Any], Findings], None]
    """Completes the plan with its units and its forecast."""
    forecast: Callable[[Plan[Any]], Forecast] | None = None
    """For a forecast that costs so much that only `--plan` makes it."""
    steps: Callable[[Any, Run], None]
    """Applies the job's transforms to a Beam pipeline."""
    review: Callable[[Plan[Any], Run, Tally], None] | None = None
    """Completes the books with what only the whole dataset shows, just before the commit."""
    decode: Decoder | None = None
    """A record as arrays, unless the manifest describes its features."""
    members: Callable[[bytes], Members] | None = None
    """From one record, where each of the values of `decode` is stored."""
    main_files: Callable[[Sequence[str]], Iterable[str]] | None = None
    """Picks one stream of like records, if its files hold several."""
    value_names: Callable[[Mapping[str, Any]], dict[str, list[str]]] = lambda _: {}
    """From its stored settings, what the values of some features stand for, from 0."""
    pictures: Callable[[Any], Iterable[Any]] | None = None
    """The report's sections for a dataset. None for a job whose output is no dataset."""
    demo: Callable[[str], Iterable[list[str]]] | None = None
    """Writes inputs into a folder, and yields commands that each end in their output."""
    splits_in_records: SplitsInRecords | None = None
    """Finds the splits of a dataset that has no readable catalogue."""
    split_names: Mapping[str, str] = field(default_factory=dict)
    """What the starts of its files' names stand for, if they are not the splits' own names."""
    is_stale: Callable[[Plan[Any], Any], bool] | None = None
    """From an entry's facts, whether something else that its records came from has changed."""
    before_workers: Callable[[], object] | None = None
    """Called on a local run before its workers start, to get ready while Beam is imported."""
    copies_records: bool = True
    """False if an input's records depend on the other inputs."""


def each_input(look: Callable[[Input, Any], Any]) -> Inspect:
    """Makes an inspection whose findings are `look(input, config)`, by the input's number."""

    def inspect(unit: Unit, plan: Plan[Any], tally: Tally) -> None:
        def one(each: Input) -> Tally:
            with (seen := Tally()).attempt(each) as own:
                own.findings[each.number] = look(each, plan.config)
            return seen

        for seen in map_inputs(one, unit.inputs, is_remote=storage.is_url(unit.inputs[0].path)):
            tally.add(seen)

    return inspect


@functools.cache
def _entry_points() -> dict[str, importlib.metadata.EntryPoint]:
    """Another package cannot take the name of one of ours."""
    found = importlib.metadata.entry_points(group=ENTRY_POINTS)
    ordered = sorted(found, key=lambda each: (each.name, each.module.startswith("recordmill.")))
    if not ordered:
        raise RecordmillError("No job is registered. Install recordmill again, with pip.")
    return {each.name: each for each in ordered}


def job_names() -> list[str]:
    return list(_entry_points())


def load_job(name: str) -> Job:
    if not (entry := _entry_points().get(name)):
        hint = did_you_mean(name, job_names()) or f" The jobs are {', '.join(job_names())}."
        raise UsageError(f"There is no job '{name}' in the {ENTRY_POINTS} entry points.{hint}")
    try:
        job = entry.load()
        if not isinstance(job, Job) or getattr(job.config, "job", None) != name:
            raise TypeError(f"it is not a job whose config has job = '{name}'")
    except Exception as error:
        raise RecordmillError(
            f"The job '{name}' cannot be loaded from {entry.value}: {error}. Mend or uninstall "
            "its package."
        ) from error
    return job
