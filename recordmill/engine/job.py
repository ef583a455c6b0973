"""What a job is, and loading one."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from recordmill import registry, storage
from recordmill.batches import runs_of
from recordmill.dataset.parent import Parent, SplitsInRecords
from recordmill.engine.plan import Estimate, Plan
from recordmill.engine.result import Result
from recordmill.engine.reuse import Earlier
from recordmill.engine.run import Run
from recordmill.engine.task import Task
from recordmill.errors import RecordmillError, UsageError, did_you_mean
from recordmill.formats.files import map_inputs
from recordmill.inputs.input import Input
from recordmill.registry import ENTRY_POINTS, job_names
from recordmill.schemas.config import JobConfig
from recordmill.schemas.description import Members
from recordmill.schemas.summary import Summary

_INPUTS_PER_INSPECTION = 256

Stats = dict[Any, Any]
Inspect = Callable[[Task, Plan[Any], Result], None]
Decoder = Callable[[bytes], Any]


class Survey(NamedTuple):
    """A look at every input's header, before any is inspected."""

    look: Inspect
    conclude: Callable[[Plan[Any], Stats], None]
    """Enters in the plan what the inspection must know of all inputs, and any rejects."""


class Course(NamedTuple):
    """What the driver does, from the listing on."""

    complete_listing: Callable[[Plan[Any]], None]
    plan: Callable[[Plan[Any]], Summary]
    run: Callable[[Plan[Any], Callable[[], Summary]], Summary]
    """Is given a function that runs the pipeline. The output is locked meanwhile."""


def _in_batches(plan: Plan[Any]) -> Iterator[Task[None]]:
    for some in runs_of(plan.inputs, lambda _: 1, _INPUTS_PER_INSPECTION):
        yield Task(some, size=len(some))


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that the engine, the reader, the report and the command know of a job."""

    config: type[JobConfig]
    revision: int = 1
    """Raised when the same inputs would give other records."""
    variant: Callable[[Any], "Job | None"] = lambda _: None
    """The job that takes its place for some configs, such as those whose inputs are rows."""
    first: Callable[[Any], Iterable[JobConfig]] = lambda _: ()
    """Other jobs to bring up to date before this one, such as those that make its inputs."""
    find: Callable[[Any], Plan[Any]]
    """Lists the inputs. It runs before Beam is imported, and must be cheap."""
    load_on_worker: Callable[[Plan[Any]], object] | None = None
    """Imports what the work needs, so that a worker that lacks it is found out at the start."""
    inspections: Callable[[Plan[Any]], Iterable[Task]] = _in_batches
    survey: Survey | None = None
    inspect: Inspect | None = None
    """Runs on workers, and finds what `arrange` must know of the inputs."""
    arrange: Callable[[Plan[Any], Stats], None] = lambda *_: None
    """Completes the plan with its tasks and its estimate."""
    estimate: Callable[[Plan[Any]], Estimate] | None = None
    """For an estimate that costs so much that only `--plan` makes it."""
    keep_files: Callable[[Plan[Any], Parent, Earlier], None] | None = None
    """Where each input has files of its own: enters in the plan those that need no writing."""
    prepare: Callable[[Plan[Any], Run], None] | None = None
    """Writes any scratch files that the tasks will need."""
    steps: Callable[[Any, Run], None]
    """Applies the job's transforms to a Beam pipeline."""
    review: Callable[[Plan[Any], Run, Result], None] | None = None
    """Completes the counts with what only the whole dataset shows, just before the commit."""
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
    derived_inputs: Callable[[str], Sequence[str]] = lambda _: ()
    """The names of any further inputs that it makes of one, and that are withdrawn with it."""
    is_stale: Callable[[Plan[Any], Any], bool] | None = None
    """From an entry's stats, whether something else that its records came from has changed."""
    is_unchanged: Callable[[Any, Parent], bool] | None = None
    """For a glance: whether all is as the last version had it, but for what its paths hold."""
    before_workers: Callable[[], object] | None = None
    """Called on a local run before its workers start, to get ready while Beam is imported."""
    copies_records: bool = True
    """False if an input's records depend on the other inputs."""
    tasks_place_records: bool = True
    """False if a finished task is of use whatever its records' splits and shards are."""
    reads_kept_shards: bool = False
    """Whether its review needs to see the shuffled records that an update does not write again."""
    course: Course | None = None
    """For a job whose output is no dataset with versions."""


def each_input(look: Callable[[Input, Any], Any]) -> Inspect:
    """Makes an inspection whose stats are `look(input, config)`, by the input's number."""

    def inspect(task: Task, plan: Plan[Any], result: Result) -> None:
        def look_at(each: Input) -> Result:
            seen = Result()
            with seen.attempt(each):
                found = look(each, plan.config)
            if not seen.rejects:
                seen.stats[each.number] = found
            return seen

        is_remote = storage.is_url(task.inputs[0].path)
        for seen in map_inputs(look_at, task.inputs, is_remote=is_remote):
            result.add(seen)

    return inspect


def load_job(name: str) -> Job:
    entry = registry.job_entry_points().get(name)
    if not entry:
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
