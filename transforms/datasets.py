"""The end of a user's own pipeline: its elements become a version of a dataset."""

import os
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.transforms.combiners import ToList
from apache_beam.transforms.window import GlobalWindows

from recordmill import storage
from recordmill.dataset.staging import claimed
from recordmill.engine.course import with_history
from recordmill.engine.job import load_job
from recordmill.engine.progress import Events
from recordmill.engine.result import Result
from recordmill.engine.run import LISTED, SUMMARY, Run, forget_handoffs
from recordmill.engine.split_outputs import split_destination
from recordmill.errors import RecordmillError
from recordmill.formats.files import stat_input
from recordmill.inputs.input import Input
from recordmill.jobs.build.rows.finding import plan_of
from recordmill.jobs.build.rows.job import records_of_rows
from recordmill.jobs.build.rows.streams import RECORDS, RecordBatcher, Spool, stream_config
from recordmill.schemas.build import BuildConfig
from recordmill.schemas.config import PathLike
from recordmill.schemas.summary import Summary
from recordmill.transforms.base import Transform
from recordmill.transforms.rows import BuildFromRows


class _SpoolElements(beam.DoFn):
    """Yields the paths of each bundle's files. Those of a failed attempt are never yielded."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def start_bundle(self) -> None:
        self._batcher, self._spool = RecordBatcher(), Spool(self._folder, f"{uuid.uuid4().hex}-")

    def process(self, element: Any) -> None:
        self._spool.add(self._batcher.add(element))

    def finish_bundle(self) -> Iterator[Any]:
        self._spool.add(self._batcher.flush())
        self._spool.flush()
        yield from map(GlobalWindows.windowed_value, self._spool.paths)


def _begin(paths: list[str], config: BuildConfig, run: Run) -> str:
    """Does on a worker what the driver does for a job, before its pipeline."""
    if not paths:
        raise RecordmillError(
            "The pipeline gave no records. Nothing was written.", code="bad_input"
        )
    containers = [
        Input(f"{RECORDS}/{storage.split(path)[1]}", (stat_input(path),), place=path)
        for path in sorted(paths)
    ]
    found, job = plan_of(containers, "", config, Result()), load_job(config.job)
    found.job = job.variant(config) or job
    assert found.job.course
    with claimed(found.destination):
        found.job.course.complete_listing(found)
        storage.write_bytes(run.marker, b"")
        if not storage.is_url(run.scratch):
            os.makedirs(run.scratch, exist_ok=True)
        run.save_plan(LISTED, found)
    return run.id


def _summary(_: str, run: Run) -> tuple[int, Summary]:
    return 0, with_history(run.load(SUMMARY), run.listing)


def _clear(gathered: tuple[int, Iterable[Summary]], folder: str, run: Run) -> Summary:
    run.clear()
    storage.remove_tree(folder)
    forget_handoffs()
    return next(iter(gathered[1]))


class WriteDataset(Transform):
    """Dicts, or Beam's rows, in. Commits them as `recordmill.write` does, and yields the `Summary`.

    `flags` are those of `recordmill build`. Every worker must reach `output_dir`.
    """

    def __init__(self, output_dir: PathLike, **flags: Any) -> None:
        super().__init__()
        self._config = stream_config(output_dir, ".elements", flags)

    def expand(self, elements: Any) -> Any:
        config, run_id = self._config, uuid.uuid4().hex
        (folder,), destination = config.inputs, split_destination(config.output_dir, config, ())
        run = Run(
            id=run_id,
            key=os.urandom(32),
            destination=destination,
            handoffs=storage.join(destination.staging_root, run_id),
            staging=destination.work_folder,
            scratch=destination.work_folder,
            events=Events(),
            local_workers=0,
        )
        return (
            elements
            | beam.WindowInto(GlobalWindows())
            | "Spool" >> beam.ParDo(_SpoolElements(folder))
            | "Files" >> ToList()
            | "Begin" >> beam.Map(_begin, config, run)
            | BuildFromRows(run, records_of_rows(config), is_ordered=False)
            | "Summary" >> beam.Map(_summary, run)
            # So that a commit which is repeated still finds its files.
            | "Committed" >> beam.GroupByKey()
            | "Clear" >> beam.Map(_clear, folder, run)
        )
