"""Partition volumes to balanced, shuffled FFN training coordinates."""

from typing import Any

from recordmill import transforms
from recordmill.engine.job import Job
from recordmill.engine.run import Run
from recordmill.jobs.coordinates import census, demo, earlier_jobs, pictures, plan, shuffle
from recordmill.schemas.coordinates import CoordinatesConfig, coordinate_members, decode_coordinate


def steps(pipeline: Any, run: Run) -> None:
    (
        pipeline
        | transforms.PlanUnits(run, "Counting", "voxels")
        | "Shuffle" >> transforms.Regroup(run, shuffle.deal_selection, "Shuffling")
        | transforms.WriteRecords(run, shuffle.frame_bucket)
        | transforms.Commit(run)
    )


JOB = Job(
    config=CoordinatesConfig,
    revision=2,
    first=earlier_jobs.earlier_configs,
    find=plan.find_volumes,
    inspections=census.list_blocks,
    inspect=census.count_block,
    arrange=plan.arrange_selections,
    steps=steps,
    decode=decode_coordinate,
    members=coordinate_members,
    pictures=pictures.coordinate_sections,
    demo=demo.coordinate_commands,
)
