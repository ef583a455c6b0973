"""The course that every job takes, from its config to its summary."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import apache_beam as beam

from recordmill import storage
from recordmill.datasets import each_alone, published, summaries, workspace
from recordmill.datasets.changes import change_notes
from recordmill.datasets.documents import read_manifest, read_rejects
from recordmill.datasets.events import ProgressCallback, following
from recordmill.datasets.inputs import may_have_passed
from recordmill.datasets.plan import FileByFile, Forecast, Plan
from recordmill.datasets.published import Place
from recordmill.datasets.run import Run, check_rejects, require_space
from recordmill.errors import RecordmillError, explain
from recordmill.jobs import job_module
from recordmill.reading.index_files import stale_index_notes
from recordmill.runners import cluster
from recordmill.runners import options as beam_options
from recordmill.runners.local import run_locally
from recordmill.schemas.config import JobConfig
from recordmill.schemas.manifest import Manifest, Origin
from recordmill.schemas.summary import Summary


def plan(config: JobConfig) -> Summary:
    """Checks the inputs and returns what a run would write. Writes nothing.

    Raises `RecordmillError` where the run would.
    """
    started = time.monotonic()
    with _explained():
        job_plan = _checked_plan(config)
        place = Place.of(job_plan.destination)
        place.names_to_replace(config.job, overwrite=config.overwrite)
        forecast = job_module(config).forecast(config, job_plan)
        summary = summaries.of_forecast(config.job, job_plan, forecast, "planned")
        if _current_manifest(config, job_plan, place):
            rejects = {*summary.rejects, *read_rejects(job_plan.destination)}
            summary = summary.model_copy(update={"rejects": sorted(rejects)})
        else:
            summary = _with_notes(summary, change_notes(job_plan, place.manifest) + place.notes())
        check_rejects(summary.rejects, job_plan.inputs, config.max_rejects)
        if config.check_disk:
            require_space([(job_plan.destination.folder, forecast.bytes + forecast.scratch_bytes)])
    return summary.model_copy(update={"seconds": time.monotonic() - started})


def run(
    config: JobConfig,
    beam_args: Sequence[str] = (),
    *,
    progress: ProgressCallback | None = None,
) -> Summary:
    """Runs a job to its end, unless its output is up to date.

    `beam_args` are Beam's flags, such as `["--runner=FlinkRunner"]`. In a local run,
    `progress(stage, done, total, unit)` is called from another thread. Raises `RecordmillError`,
    and then the previous dataset is as it was. The index job publishes its good files even so.
    """
    started = time.monotonic()
    beam_args = beam_options.check_beam_args(beam_args, ())
    with _explained():
        job = _Job(config, beam_args, progress)
        with workspace.claimed(job.plan.destination) as temp_folder:
            if standing := job.plan.file_by_file:
                summary = job.run_file_by_file(standing, temp_folder)
            else:
                summary = job.run_as_a_whole(temp_folder)
    return summary.model_copy(update={"seconds": time.monotonic() - started})


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (explained := explain(error)) is error:
            raise
        raise explained from error


def _checked_plan(config: JobConfig) -> Plan[Any]:
    job_plan = job_module(config).plan(config)
    if not job_plan.file_by_file:
        check_rejects(job_plan.rejects, job_plan.inputs, config.max_rejects)
        published.protect_inputs(job_plan.destination, job_plan.files)
    return job_plan


def _current_manifest(config: JobConfig, plan: Plan[Any], place: Place) -> Manifest | None:
    """Returns the last run's manifest if another run would give the same dataset."""
    last = place.manifest
    if config.force or not last or not config.agrees_with(last.config):
        return None
    origin = config.job, plan.inputs, published.fingerprint(plan.files)
    if (last.job, last.inputs, last.fingerprint) != origin or not place.is_whole():
        return None
    rejects = set(read_rejects(plan.destination))
    if any(map(may_have_passed, rejects.difference(plan.rejects))):
        return None
    if last.revision != plan.revision:
        # An earlier revision may have rejected what this one converts.
        return (
            last
            if not rejects.symmetric_difference(plan.rejects) and plan.is_unaffected(last)
            else None
        )
    return last


def _with_notes(summary: Summary, notes: list[str]) -> Summary:
    details = summary.details.model_copy(update={"notes": summary.details.notes + notes})
    return summary.model_copy(update={"details": details})


class _Job:
    def __init__(
        self, config: JobConfig, beam_args: Sequence[str], progress: ProgressCallback | None
    ) -> None:
        self.config, self.beam_args, self.progress = config, beam_args, progress
        self.options = beam_options.pipeline_options(beam_args)
        self.runner = beam_options.runner(self.options)
        self.plan = _checked_plan(config)
        self.origin = Origin(
            job=config.job,
            revision=self.plan.revision,
            config=config.settings(),
            inputs=self.plan.inputs,
            fingerprint=published.fingerprint(self.plan.files),
        )

    def run_as_a_whole(self, temp_folder: str) -> Summary:
        config, destination = self.config, self.plan.destination
        place = Place.of(destination)
        if manifest := _current_manifest(config, self.plan, place):
            summary = summaries.of_manifest(manifest, destination, "up to date")
            check_rejects(summary.rejects, summary.inputs, config.max_rejects)
            return summary
        place.names_to_replace(config.job, overwrite=config.overwrite)
        notes = change_notes(self.plan, place.manifest) + place.notes()
        with self._pipeline_run(temp_folder) as finished:
            if cluster.is_dry_run(self.options):
                return self._dry_run_summary()
            manifest = read_manifest(destination)
        if manifest is None or manifest.run_id != finished.id:
            raise RecordmillError(
                f"The pipeline ended, but {destination.manifest_path} is not this run's. "
                "Check that the workers and this machine see the same output folder."
            )
        notes += stale_index_notes(place.last.files, manifest, destination)
        return _with_notes(summaries.of_manifest(manifest, destination, "done"), notes)

    def run_file_by_file(self, standing: FileByFile, temp_folder: str) -> Summary:
        outcome = each_alone.Outcome.of(())
        if standing.needs_a_run:
            try:
                with self._pipeline_run(temp_folder) as finished:
                    if cluster.is_dry_run(self.options):
                        return self._dry_run_summary()
                    outcome = each_alone.read_outcome(finished, standing.to_do)
            finally:
                for own in standing.own_folders:
                    if not storage.is_url(own):
                        storage.remove_tree(each_alone.staging_folder(own, self.config.job))
        summary = summaries.of_outcome(self.config.job, self.plan, standing, outcome)
        allowed, rejects = self.config.max_rejects, summary.rejects
        rejects_file = each_alone.store_rejects(self.plan.destination, rejects)
        if not summary.files or (allowed != "all" and len(rejects) > allowed):
            others = f" The other {summary.files:,} are done." if summary.files else ""
            message = f"{len(rejects):,} of {summary.inputs:,} inputs rejected.{others}"
            message += "".join(f"\nNote: {note}" for note in summary.details.notes)
            raise RecordmillError(message, rejects)
        return summary.model_copy(update={"rejects_file": rejects_file})

    @contextlib.contextmanager
    def _pipeline_run(self, temp_folder: str) -> Iterator[Run]:
        """Runs the pipeline, and yields while its staging folder still exists."""
        config, destination = self.config, self.plan.destination
        is_local = beam_options.is_local(self.options)
        if not is_local:
            paths = [destination.folder, *(file.path for file in self.plan.files)]
            cluster.prepare(self.options, paths, temp_folder)
        with workspace.new_run(config, self.plan, self.origin, temp_folder, is_local) as run:
            pipeline = beam.Pipeline(self.runner, self.options)
            job_module(config).build(pipeline, config, self.plan, run)
            if is_local:
                workers = beam_options.local_workers(
                    self.beam_args, self.plan.useful_workers, self.plan.workers
                )
                with following(run.events, self.progress):
                    run_locally(pipeline, config.job, workers, run.events, self.beam_args)
            else:
                cluster.run_on_cluster(pipeline)
            yield run

    def _dry_run_summary(self) -> Summary:
        nothing = Forecast(records=0, bytes=0, scratch_bytes=0, files=0)
        return summaries.of_forecast(self.config.job, self.plan, nothing, "dry run")
