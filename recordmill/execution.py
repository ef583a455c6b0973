"""The course that every job takes: list, stop if up to date, and only then import Beam and run."""

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence
from typing import Any

from recordmill.collector import rarely_collecting
from recordmill.dataset.staging import claimed
from recordmill.engine.course import DATASET_COURSE, is_up_to_date
from recordmill.engine.glance import Glance
from recordmill.engine.job import Course, load_job
from recordmill.engine.plan import Plan
from recordmill.engine.progress import ProgressCallback, timed
from recordmill.errors import explain
from recordmill.runners import running
from recordmill.schemas.config import JobConfig
from recordmill.schemas.summary import Summary


def plan(config: JobConfig) -> Summary:
    """Checks the inputs and returns what a run would write. Writes nothing.

    Raises `RecordmillError` where the run would.
    """
    started, notes = time.time(), list[str]()
    for first in load_job(config.job).first(config):
        ahead = plan(first)
        if first.job != config.job and not _is_current(first):
            note = f"The {config.job} job can be planned once this one has run."
            return _with_notes(ahead, [note])
        notes += _notes_of(ahead)
    with _explained():
        found = find(config)
        summary = _course_of(found).plan(found)
    return _timed(_with_notes(summary, notes), started)


def _is_current(config: JobConfig) -> bool:
    return is_up_to_date(find(config.model_copy(update={"force": False})))


def _notes_of(first: Summary) -> list[str]:
    records = f", with {first.records:,} records" if first.records else ""
    return [*first.details.notes, f"{first.output}: {first.job} {first.status}{records}."]


def _with_notes(summary: Summary, notes: Sequence[str]) -> Summary:
    joined = list(dict.fromkeys([*notes, *summary.details.notes]))
    details = summary.details.model_copy(update={"notes": joined})
    return summary.model_copy(update={"details": details}) if notes else summary


def _timed(summary: Summary, started: float) -> Summary:
    times = {"started": started, "ended": time.time()}
    stamps = {
        key: time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(at)) for key, at in times.items()
    }
    return summary.model_copy(update=stamps | {"seconds": times["ended"] - started})


def run(
    config: JobConfig,
    beam_args: Sequence[str] = (),
    *,
    progress: ProgressCallback | None = None,
    client: Any = None,
) -> Summary:
    """Runs a job to its end, unless its output is up to date.

    `beam_args` are Beam's flags, such as `["--runner=FlinkRunner"]`. With a Dask `client`, the job
    runs on its cluster. Locally and on Dask, `progress(stage, done, total, task)` is called, maybe
    from another thread. Raises `RecordmillError`, and then the previous dataset is as it was. A job
    that publishes file by file keeps its good files even so.
    """
    started, notes = time.time(), list[str]()
    for first in load_job(config.job).first(config):
        done = run(first, beam_args, progress=progress, client=client)
        if done.status == "dry run":
            return done
        notes += _notes_of(done)
    with _explained():
        choice = running.choose(beam_args, client)
        glance = Glance.take(load_job(config.job), config)
        summary = glance.summary_if_up_to_date() if glance else None
        if summary is None:
            with timed("Listing"):
                found = find(config)
            with claimed(found.destination) as temp_folder:
                execute = functools.partial(running.execute, found, choice, temp_folder, progress)
                summary = _course_of(found).run(found, execute)
                if glance and summary.status != "dry run":
                    glance.remember(found)
    return _timed(_with_notes(summary, notes), started)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        explained = explain(error)
        if explained is error:
            raise
        raise explained from error


def _course_of(found: Plan[Any]) -> Course:
    return found.job.course or DATASET_COURSE


@rarely_collecting()
def find(config: JobConfig) -> Plan[Any]:
    job = load_job(config.job)
    job = job.variant(config) or job
    found = job.find(config)
    found.job = job
    _course_of(found).complete_listing(found)
    return found
