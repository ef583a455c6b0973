"""Partition volumes to balanced, shuffled FFN training coordinates."""

from typing import Any

from recordmill import transforms
from recordmill.engine.job import Job
from recordmill.engine.run import Run
from recordmill.jobs.coordinates.census import count_block, list_blocks
from recordmill.jobs.coordinates.demo import coordinate_commands
from recordmill.jobs.coordinates.pictures import coordinate_sections
from recordmill.jobs.coordinates.plan import arrange_selections, find_volumes
from recordmill.jobs.coordinates.shuffle import deal_selection, frame_bucket
from recordmill.schemas.coordinates import CoordinatesConfig, decode_coordinate


def steps(pipeline: Any, run: Run) -> None:
    (
        pipeline
        | transforms.PlanUnits(run, "Counting", "voxels")
        | "Shuffle" >> transforms.Regroup(run, deal_selection, "Shuffling")
        | transforms.WriteRecords(run, frame_bucket)
        | transforms.Commit(run)
    )


JOB = Job(
    config=CoordinatesConfig,
    find=find_volumes,
    inspections=list_blocks,
    inspect=count_block,
    arrange=arrange_selections,
    steps=steps,
    decode=decode_coordinate,
    pictures=coordinate_sections,
    demo=coordinate_commands,
)
