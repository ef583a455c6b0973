"""Facies models to GANSim's training and test sets."""

from typing import Any

from recordmill import transforms
from recordmill.engine.job import Job
from recordmill.engine.run import Run
from recordmill.jobs.facies.convert import convert_models, write_labels
from recordmill.jobs.facies.demo import facies_commands
from recordmill.jobs.facies.plan import arrange_models, copy_stacks, find_models
from recordmill.jobs.pyramids.pictures import pyramid_sections
from recordmill.schemas.facies import FaciesConfig
from recordmill.schemas.pyramids import decode_level


def steps(pipeline: Any, run: Run) -> None:
    units = pipeline | transforms.PlanUnits(run, prepare=copy_stacks)
    units | transforms.WriteRecords(run, convert_models) | transforms.Commit(run)


JOB = Job(
    config=FaciesConfig,
    find=find_models,
    arrange=arrange_models,
    steps=steps,
    review=write_labels,
    decode=decode_level,
    pictures=pyramid_sections,
    demo=facies_commands,
)
