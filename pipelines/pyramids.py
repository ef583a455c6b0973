"""Images to the multi-resolution files that ProGAN and StyleGAN train on."""

from typing import Any

from recordmill import transforms
from recordmill.engine.job import Job, each_input
from recordmill.engine.run import Run
from recordmill.jobs.pyramids import convert, demo, pictures, plan
from recordmill.schemas.pyramids import PyramidsConfig, decode_level, largest_levels, level_members


def steps(pipeline: Any, run: Run) -> None:
    units = pipeline | transforms.PlanUnits(run, prepare=plan.copy_stack)
    units | transforms.WriteRecords(run, convert.convert_images) | transforms.Commit(run)


JOB = Job(
    config=PyramidsConfig,
    revision=3,
    find=plan.find_images,
    inspect=each_input(plan.peek),
    arrange=plan.arrange_images,
    steps=steps,
    review=convert.review_images,
    decode=decode_level,
    members=level_members,
    main_files=largest_levels,
    pictures=pictures.pyramid_sections,
    demo=demo.pyramid_commands,
)
