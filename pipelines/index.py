"""TFRecord files to their indexes."""

from typing import Any

from recordmill import transforms
from recordmill.engine.job import Job
from recordmill.engine.run import Run
from recordmill.jobs.index import convert, demo, plan
from recordmill.schemas.reading import IndexConfig


def steps(pipeline: Any, run: Run) -> None:
    units = pipeline | transforms.PlanUnits(run)
    units | "Index" >> transforms.ForEachUnit(run, convert.index_files) | transforms.Commit(run)


JOB = Job(
    config=IndexConfig,
    find=plan.find_files,
    arrange=plan.arrange_files,
    forecast=plan.forecast_indexes,
    steps=steps,
    review=convert.prune_indexes,
    demo=demo.index_commands,
)
