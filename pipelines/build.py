"""Anyone's files to train, val and test shards, by a function of their own."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from recordmill import transforms
from recordmill.engine.job import Job
from recordmill.engine.run import Run
from recordmill.jobs.build.convert import convert_samples, load_converter, prepare_processes
from recordmill.jobs.build.demo import build_commands
from recordmill.jobs.build.pictures import sections_with
from recordmill.jobs.build.plan import (
    REVISION,
    arrange_inputs,
    find_inputs,
    find_with_code,
    has_the_same_converter,
    review_records,
    trials,
    try_converter,
)
from recordmill.jobs.build.samples import Sample
from recordmill.jobs.build.staleness import is_stale
from recordmill.report.described import described_sections
from recordmill.schemas.build import BuildConfig, DatasetConfig

if TYPE_CHECKING:
    from recordmill.transforms import Results, Tasks


def steps(pipeline: Any, run: Run) -> None:
    tried: Results = pipeline | transforms.Inspect(run, "Trying the converter")
    tasks: Tasks[None] = tried | transforms.MakePlan(run)
    results, chunks = tasks | transforms.ConvertAndShuffle(run, convert_samples)
    shards: Results = chunks | transforms.WriteShards(run)
    (results, shards) | transforms.Commit(run)


def row_steps(pipeline: Any, run: Run) -> None:
    from recordmill.jobs.build.rows.job import records_of_rows

    pipeline | transforms.BuildFromRows(run, records_of_rows(run.listing.config))


def _with_rows(config: Any) -> Job | None:
    """Imports Arrow only for a run that needs it."""
    if not (isinstance(config, BuildConfig) and config.rows):
        return None
    from recordmill.jobs.build.rows.job import for_rows

    return for_rows(replace(JOB, steps=row_steps), config)


JOB = Job(
    variant=_with_rows,
    config=BuildConfig,
    revision=REVISION,
    find=find_with_code,
    before_workers=prepare_processes,
    load_on_worker=load_converter,
    is_stale=is_stale,
    is_unchanged=has_the_same_converter,
    inspections=trials,
    inspect=try_converter,
    arrange=arrange_inputs,
    steps=steps,
    review=review_records,
    pictures=described_sections,
    demo=build_commands,
)


def make_job(
    config: type[DatasetConfig],
    convert: Callable[[Sample, Any], Any],
    *,
    revision: int = 1,
    picture: Callable[[dict[str, Any]], Any] | None = None,
) -> Job:
    """Returns a job for the `recordmill.jobs` entry points, with all that `build` offers.

    `convert(sample, config)` yields an input's records. Raise `revision` whenever the same inputs
    would give other records. `picture(record)` returns an array or a Pillow image for the report.
    """
    return replace(
        JOB,
        config=config,
        revision=revision,
        find=functools.partial(find_inputs, convert=convert),
        pictures=functools.partial(sections_with, picture),
        is_unchanged=None,
        demo=None,
    )
