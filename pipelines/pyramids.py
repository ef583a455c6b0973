"""Images to the multi-resolution files that ProGAN and StyleGAN train on."""

from typing import Any

from recordmill import transforms
from recordmill.engine.job import Job, each_input
from recordmill.engine.run import Run
from recordmill.jobs.pyramids.convert import convert_images, review_images
from recordmill.jobs.pyramids.demo import pyramid_commands
from recordmill.jobs.pyramids.pictures import pyramid_sections
from recordmill.jobs.pyramids.plan import (
    arrange_images,
    copy_stack,
    find_images,
    is_unaffected,
    peek,
)
from recordmill.schemas.pyramids import PyramidsConfig, decode_level


def steps(pipeline: Any, run: Run) -> None:
    units = pipeline | transforms.PlanUnits(run, prepare=copy_stack)
    units | transforms.WriteRecords(run, convert_images) | transforms.Commit(run)


JOB = Job(
    config=PyramidsConfig,
    revision=2,
    find=find_images,
    inspect=each_input(peek),
    arrange=arrange_images,
    steps=steps,
    review=review_images,
    decode=decode_level,
    pictures=pyramid_sections,
    demo=pyramid_commands,
    is_unaffected=is_unaffected,
)
