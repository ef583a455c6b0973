"""Choosing a Beam runner, and running a job on it. Beam is imported only when it is needed."""

import contextlib
import gc
import os
import re
import shutil
from collections.abc import Sequence
from typing import Any, NamedTuple

from recordmill.collector import lasting_imports
from recordmill.cores import usable_cores
from recordmill.engine import summaries
from recordmill.engine.plan import Plan
from recordmill.engine.progress import ProgressCallback, following, timed
from recordmill.engine.run import FAILURE, SUMMARY, Run, forget_handoffs, new_run
from recordmill.errors import RecordmillError, import_extra
from recordmill.runners import quick_beam
from recordmill.runners.dask.settings import DaskSettings
from recordmill.runners.launcher import drop_launcher, take_launcher
from recordmill.schemas.summary import Summary

PLAIN_FLAGS = ("runner", "direct_num_workers")
_RUNNER = r"--runner[= ]DirectRunner "
_WORKERS = r"--direct[_-]num[_-]workers[= ](\d+) "


def are_plain(words: Sequence[str]) -> bool:
    """Tells whether these flags of Beam's, which ask for a local run, can be read without it."""
    text = "".join(f"{word} " for word in words)
    is_local = re.fullmatch(f"({_RUNNER}|{_WORKERS})*", text)
    return bool(is_local) and len(set(re.findall(_WORKERS, text))) < 2


class Choice(NamedTuple):
    """Where a job is to run."""

    beam_args: list[str]
    """As Beam spells them."""
    is_local: bool
    dask: DaskSettings | None = None
    client: Any = None


def choose(beam_args: Sequence[str], client: Any = None) -> Choice:
    if client is not None:
        beam_args = ["--runner=DaskRunner", *beam_args]
    if are_plain(beam_args):
        return Choice([word.replace("-num-", "_num_") for word in beam_args], True)
    from recordmill.runners import options

    words = options.check_beam_args(beam_args, ())
    parsed = options.pipeline_options(words)
    options.runner(parsed)
    dask = options.dask_settings(words, has_client=client is not None)
    if dask:
        import_extra("distributed", "dask", "DaskRunner")
    return Choice(words, options.is_local(parsed), dask, client)


def local_workers(beam_args: Sequence[str], useful: int, wanted: int | None = None) -> int:
    """Returns --direct_num_workers, else `wanted`, else one per core that there is work for."""
    *_, asked = 0, *map(int, re.findall(_WORKERS, " ".join([*beam_args, ""])))
    if not hasattr(os, "fork"):
        return 1
    return asked or wanted or max(1, min(usable_cores(), useful))


def _run_on_dask(
    pipeline: Any,
    found: Plan[Any],
    run: Run,
    settings: DaskSettings,
    client: Any,
    progress: ProgressCallback | None,
) -> None:
    from recordmill.runners.dask import checks, clients, driver

    with clients.connected(settings, client, run) as cluster:
        driver.run_on_dask(pipeline, cluster, checks.Terms.of(found, run), progress)


def _paths_for_workers(found: Plan[Any]) -> list[str]:
    """Leaves out the files that only the driver reads, such as a samples table."""
    own_files = (file for each in found.inputs for file in each.files)
    return [found.destination.folder, *(file.path for file in (*own_files, *found.shared_files))]


def execute(
    found: Plan[Any], choice: Choice, temp_folder: str, progress: ProgressCallback | None
) -> Summary:
    beam_args, is_local, dask, client = choice
    workers = local_workers(beam_args, found.workers, getattr(found.config, "threads", None))
    with contextlib.ExitStack() as stack:
        # First, so that it imports Beam while this process does.
        launcher = take_launcher(found.config.job) if is_local and workers > 1 else None
        if launcher:
            stack.callback(launcher.stop)
        elif not is_local:
            drop_launcher(found.config.job)
        elif found.job.before_workers:
            found.job.before_workers()
        with lasting_imports():
            if is_local:
                quick_beam.import_beam()
            import apache_beam as beam

            from recordmill.runners import cluster, local, options, same_code
        stack.callback(gc.unfreeze)
        # A plan that stayed in the cache would keep a converter's process alive.
        stack.callback(forget_handoffs)
        parsed, is_ours = options.pipeline_options(beam_args), is_local or bool(dask)
        if not is_ours:
            cluster.prepare(parsed, _paths_for_workers(found), temp_folder)
        # Submitting a pipeline resets its runner.
        is_dry_run = cluster.is_dry_run(parsed)
        run = stack.enter_context(new_run(found, temp_folder, workers if is_local else 0))
        if not is_ours:
            run = same_code.for_the_same_code(run)
        pipeline = beam.Pipeline(options.runner(parsed), parsed)
        # Beam removes it only in `Pipeline.run`, which our own runners do not call.
        stack.callback(shutil.rmtree, pipeline.local_tempdir, ignore_errors=True)
        found.job.steps(pipeline, run)
        if is_local:
            with following(run.events, progress):
                local.run_locally(pipeline, launcher, workers, run.events, beam_args, temp_folder)
        elif dask:
            _run_on_dask(pipeline, found, run, dask, client, progress)
        else:
            try:
                cluster.run_on_cluster(pipeline)
            except Exception as error:
                if run.has(FAILURE):
                    raise RecordmillError(*run.load(FAILURE)) from error
                raise
            if is_dry_run:
                return summaries.of_estimate(found, "dry run")
        if not run.has(SUMMARY):
            raise RecordmillError(
                f"The pipeline ended, but left no result in {run.handoffs}. Check that the workers "
                "and this machine see the same output folder."
            )
        summary = run.load(SUMMARY)
        with timed("Clearing up"):
            run.clear()
        return summary
