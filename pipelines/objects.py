"""Images and their annotations to records for detection."""

from typing import TYPE_CHECKING, Any

from recordmill import transforms
from recordmill.engine.convert import one_by_one
from recordmill.engine.job import Job
from recordmill.engine.run import Run
from recordmill.jobs.objects import convert, demo, pictures, plan, review
from recordmill.schemas.objects import ObjectsConfig

if TYPE_CHECKING:
    from recordmill.transforms import Results, Tasks


def steps(pipeline: Any, run: Run) -> None:
    headers: Results = pipeline | transforms.Inspect(run)
    tasks: Tasks[None] = headers | transforms.MakePlan(run)
    results, chunks = tasks | transforms.ConvertAndShuffle(run, one_by_one(convert.convert_image))
    shards: Results = chunks | transforms.WriteShards(run)
    (results, shards) | transforms.Commit(run)


JOB = Job(
    config=ObjectsConfig,
    find=plan.find_objects,
    inspect=plan.inspect_images,
    arrange=plan.arrange_images,
    steps=steps,
    review=review.review_objects,
    pictures=pictures.object_sections,
    demo=demo.object_commands,
)
