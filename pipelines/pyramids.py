"""Images to the multi-resolution files that ProGAN and StyleGAN train on."""

from typing import TYPE_CHECKING, Any

from recordmill import transforms
from recordmill.engine.job import Job, each_input
from recordmill.engine.run import Run
from recordmill.jobs.pyramids import convert, demo, pictures, plan
from recordmill.schemas.pyramids import PyramidsConfig, decode_level, largest_levels, level_members

if TYPE_CHECKING:
    from recordmill.transforms import Results, Tasks


def steps(pipeline: Any, run: Run) -> None:
    headers: Results = pipeline | transforms.Inspect(run)
    tasks: Tasks[None] = headers | transforms.MakePlan(run)
    results, chunks = tasks | transforms.Convert(run, convert.convert_images)
    shards: Results = chunks | transforms.WriteShards(run)
    (results, shards) | transforms.Commit(run)


JOB = Job(
    config=PyramidsConfig,
    revision=3,
    find=plan.find_images,
    inspect=each_input(plan.peek),
    arrange=plan.arrange_images,
    prepare=plan.copy_stack,
    steps=steps,
    review=convert.review_images,
    decode=decode_level,
    members=level_members,
    main_files=largest_levels,
    pictures=pictures.pyramid_sections,
    demo=demo.pyramid_commands,
)
