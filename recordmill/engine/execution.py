"""The course that every job takes: list, stop if up to date, and only then import Beam and run."""

import contextlib
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

from recordmill.dataset.damage import is_marked_as_damaged
from recordmill.dataset.documents import encode_rejects, read_manifest, read_rejects
from recordmill.dataset.history import delete_old_versions
from recordmill.dataset.versions import history_bytes
from recordmill.engine import runners, summaries, workspace
from recordmill.engine.books import check_rejects
from recordmill.engine.changes import Comparison, compare, compare_files
from recordmill.engine.collector import rarely_collecting
from recordmill.engine.events import ProgressCallback, timed
from recordmill.engine.history import History
from recordmill.engine.identity import digest_of_files, digest_of_names, identify
from recordmill.engine.inputs import may_have_passed
from recordmill.engine.job import load_job
from recordmill.engine.kept_shards import destination_for_update
from recordmill.engine.known_digests import save_entries
from recordmill.engine.plan import Plan
from recordmill.engine.published import Place, protect_inputs
from recordmill.engine.reuse import Reusable
from recordmill.engine.run import require_space
from recordmill.engine.survey import arranged_here
from recordmill.errors import RecordmillError, Reject, explain
from recordmill.formats import storage
from recordmill.schemas.config import JobConfig
from recordmill.schemas.manifest import Manifest
from recordmill.schemas.summary import Changes, Summary

_LONG_RUN_BYTES = 10**9
_LONG_RUN_INPUTS = 10_000
_QUICKLY_READ_BYTES = 64 << 20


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
    return _timed(_with_notes(_plan(config), notes), started)


def _is_current(config: JobConfig) -> bool:
    found = find(config.model_copy(update={"force": False}))
    return bool(_current_manifest(found, Place.of(found.destination)))


def _notes_of(first: Summary) -> list[str]:
    records = f", with {first.records:,} records" * bool(first.records)
    return [*first.details.notes, f"{first.output}: {first.job} {first.status}{records}."]


def _with_notes(summary: Summary, notes: Sequence[str]) -> Summary:
    joined = list(dict.fromkeys([*notes, *summary.details.notes]))
    details = summary.details.model_copy(update={"notes": joined})
    return summary.model_copy(update={"details": details}) if notes else summary


def _plan(config: JobConfig) -> Summary:
    with _explained():
        found = find(config)
        place = Place.of(found.destination)
        last = None if found.file_by_file else _current_manifest(found, place)
        if not last:
            found.destination = destination_for_update(found)
        arranged = arranged_here(found)
        if found.job.forecast:
            arranged.forecast = found.job.forecast(arranged)
        _check_place(arranged)
        rejects, notes = list[Reject](), list[str]()
        if found.file_by_file:
            changes = compare_files(found)
        elif last:
            changes, rejects = (
                Changes(reused=last.inputs - last.rejects),
                read_rejects(found.destination),
            )
        else:
            changes, notes = _changes_ahead(arranged)
        summary = summaries.of_forecast(arranged, "planned", notes + place.notes())
        rejects = sorted([*summary.rejects, *set(rejects).difference(summary.rejects)])
        check_rejects(rejects, summary.inputs, config.max_rejects)
        if config.check_disk:
            require_space(
                [(found.destination.folder, summary.bytes + (summary.scratch_bytes or 0))]
            )
    return summary.model_copy(update={"rejects": rejects, "changes": changes})


def _changes_ahead(plan: Plan[Any]) -> Comparison:
    history = History(plan.destination, plan.job.splits_in_records)
    reused = Reusable(plan, history, workspace.local_scratch(plan.destination)).count()
    comparison = compare(plan, history, reused, is_early=True)
    is_long = plan.forecast.bytes > _LONG_RUN_BYTES or plan.count > _LONG_RUN_INPUTS
    if is_long and any(series.shards == "auto" for series in plan.destination.series):
        comparison.notes.append(
            "If this run is killed, its work is lost, since Beam's sink picks the files. With a "
            "number for --shards, it would go on from where it stopped."
        )
    return comparison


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
    runs on its cluster. Locally and on Dask, `progress(stage, done, total, unit)` is called, maybe
    from another thread. Raises `RecordmillError`, and then the previous dataset is as it was. A job
    that publishes file by file keeps its good files even so.
    """
    started, notes = time.time(), list[str]()
    for first in load_job(config.job).first(config):
        if (done := run(first, beam_args, progress=progress, client=client)).status == "dry run":
            return done
        notes += _notes_of(done)
    with _explained():
        choice = runners.choose(beam_args, client)
        with timed("Listing"):
            found = find(config)
        with workspace.claimed(found.destination) as temp_folder:
            changes = compare_files(found) if found.file_by_file else None
            if summary := _if_up_to_date(found):
                workspace.clear(found.destination)
            else:
                _check_place(found)
                found.destination = destination_for_update(found)
                summary = runners.execute(found, choice, temp_folder, progress)
            if changes and summary.status != "dry run":
                summary = summary.model_copy(update={"changes": changes})
                _settle_rejects(summary, found)
            if summary.dataset_version:
                summary = _with_history(summary, found)
    return _timed(_with_notes(summary, notes), started)


def _with_history(summary: Summary, found: Plan[Any]) -> Summary:
    """Deletes the versions that `--keep_versions` does not keep, and says what the others hold."""
    destination, current = found.destination, read_manifest(found.destination)
    if found.config.keep_versions:
        delete_old_versions(destination, found.config.keep_versions)
    held = history_bytes(destination, current) if current else 0
    return summary.model_copy(update={"history_bytes": held})


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (explained := explain(error)) is error:
            raise
        raise explained from error


@rarely_collecting()
def find(config: JobConfig) -> Plan[Any]:
    job = load_job(config.job)
    found = job.find(config)
    found.job = job
    found.destination = found.destination.sized(getattr(config, "shard_size", None))
    found.check_rejects()
    if not found.file_by_file:
        local_rejects = (each for each in found.tally.rejects if os.path.isfile(each.path))
        rejected = filter(None, (storage.stat(each.path) for each in local_rejects))
        protect_inputs(found.destination, itertools.chain(found.files, rejected))
        _identify(found)
        if is_marked_as_damaged(found.destination):
            found.config = found.config.model_copy(update={"force": True})
    return found


def _identify(found: Plan[Any]) -> None:
    """Enters what is known of the inputs' content, and reads what tells a change from a copy."""
    history, digests = History(found.destination), found.known_digests()
    found.inputs = inputs = list(found.inputs)
    is_local = not any(storage.is_url(file.path) for file in found.shared_files)
    is_small = sum(file.size for file in found.shared_files) <= _QUICKLY_READ_BYTES
    if history.exists or (is_local and is_small):
        digests.read(found.shared_files)
    identify(inputs, history, digests)
    found.shared_digest = digest_of_files(found.shared_files, found.config, digests)
    found.names_digest = digest_of_names(inputs)


def _check_place(plan: Plan[Any]) -> None:
    Place.of(plan.destination).names_to_replace(plan.config.job, overwrite=plan.config.overwrite)


def _current_manifest(
    found: Plan[Any], place: Place, *, saves_digests: bool = False
) -> Manifest | None:
    """Returns the last run's manifest if another run would give the same dataset."""
    last, config = place.manifest, found.config
    if config.force or found.is_outdated or getattr(config, "compact", False):
        return None
    if not last or not config.agrees_with(last.config):
        return None
    origin = config.job, found.job.revision, found.code, found.count or last.inputs
    if (last.job, last.revision, last.code, last.inputs) != origin or not place.is_whole():
        return None
    rejects = set(read_rejects(found.destination))
    if any(map(may_have_passed, rejects.difference(found.tally.rejects))):
        return None
    fingerprint, entries = found.read_fingerprint(found.known_digests())
    if fingerprint != last.fingerprint:
        return None
    if saves_digests and found.tally.digests:
        # Files were copied or touched, and the next run need not read them again.
        save_entries(found.destination, entries)
    return last


def _if_up_to_date(found: Plan[Any]) -> Summary | None:
    if found.file_by_file:
        has_work = found.inputs or found.file_by_file.is_unfinished
        return None if has_work else summaries.of_receipts(found, "up to date")
    manifest = _current_manifest(found, Place.of(found.destination), saves_digests=True)
    if not manifest:
        return None
    rejects = read_rejects(found.destination)
    check_rejects(rejects, manifest.inputs, found.config.max_rejects)
    return summaries.of_manifest(found, manifest, rejects, "up to date")


def _settle_rejects(summary: Summary, found: Plan[Any]) -> None:
    """For a job that has published its good files already."""
    allowed, rejects = found.config.max_rejects, summary.rejects
    if rejects:
        storage.write_bytes(found.destination.rejects_path, encode_rejects(rejects))
    else:
        storage.remove(found.destination.rejects_path)
    if not summary.files or (allowed != "all" and len(rejects) > allowed):
        others = f" The other {summary.files:,} are done." if summary.files else ""
        message = f"{len(rejects):,} of {summary.inputs:,} inputs rejected.{others}"
        message += "".join(f"\nNote: {note}" for note in summary.details.notes)
        raise RecordmillError(message, rejects)
