"""TFRecord files to their indexes."""

from typing import TYPE_CHECKING, Any

from recordmill import transforms
from recordmill.engine.job import Job
from recordmill.engine.run import Run
from recordmill.jobs.index import convert, course, demo, plan
from recordmill.schemas.reading import IndexConfig

if TYPE_CHECKING:
    from recordmill.transforms import Results, Tasks


def steps(pipeline: Any, run: Run) -> None:
    tasks: Tasks[None] = pipeline | transforms.Distribute(run, plan.index_tasks)
    indexed: Results = tasks | "Index" >> transforms.ForEachTask(
        run, convert.index_files, count_metrics=convert.index_counts
    )
    indexed | transforms.Finish(run, course.summarize)


JOB = Job(
    config=IndexConfig,
    find=plan.find_files,
    course=course.INDEX_COURSE,
    steps=steps,
    demo=demo.index_commands,
)
