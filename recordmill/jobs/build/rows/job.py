"""What `build` is with --rows, but for its steps."""

from dataclasses import replace

from recordmill.engine.job import Job
from recordmill.engine.rows.course import ROWS_COURSE
from recordmill.engine.rows.records import keyed_rows
from recordmill.engine.shuffle import MakeKeyed
from recordmill.jobs.build.rows.converting import arrange_by_trials, convert_rows, review_converted
from recordmill.jobs.build.rows.finding import find_containers
from recordmill.jobs.build.rows.storing import arrange_columns, encode_rows, review_columns
from recordmill.schemas.build import BuildConfig


def for_rows(job: Job, config: BuildConfig) -> Job:
    job = replace(job, find=find_containers, course=ROWS_COURSE, inspect=None)
    if config.convert:
        return replace(job, arrange=arrange_by_trials, review=review_converted)
    return replace(
        job,
        arrange=arrange_columns,
        review=review_columns,
        before_workers=None,
        load_on_worker=None,
        is_stale=None,
    )


def records_of_rows(config: BuildConfig) -> MakeKeyed:
    return keyed_rows(convert_rows if config.convert else encode_rows)
