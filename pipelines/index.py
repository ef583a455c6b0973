"""TFRecord files to their indexes."""

from typing import Any

from recordmill import transforms
from recordmill.engine.job import Job
from recordmill.engine.run import Run
from recordmill.jobs.index.convert import index_files
from recordmill.jobs.index.demo import index_commands
from recordmill.jobs.index.plan import arrange_files, find_files, forecast_indexes
from recordmill.schemas.reading import IndexConfig


def steps(pipeline: Any, run: Run) -> None:
    units = pipeline | transforms.PlanUnits(run)
    units | "Index" >> transforms.ForEachUnit(run, index_files) | transforms.Commit(run)


JOB = Job(
    config=IndexConfig,
    find=find_files,
    arrange=arrange_files,
    forecast=forecast_indexes,
    steps=steps,
    demo=index_commands,
)
