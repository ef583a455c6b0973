"""Partition volumes to balanced, shuffled FFN training coordinates."""

from typing import TYPE_CHECKING, Any

from recordmill import transforms
from recordmill.engine.job import Job
from recordmill.engine.run import Run
from recordmill.engine.shuffle import Group
from recordmill.jobs.coordinates import (
    counting,
    demo,
    earlier_jobs,
    outputs,
    pictures,
    plan,
    shuffle,
)
from recordmill.jobs.coordinates.balance import Selection
from recordmill.schemas.coordinates import CoordinatesConfig, coordinate_members, decode_coordinate

if TYPE_CHECKING:
    from recordmill.transforms import Results, Tasks


def steps(pipeline: Any, run: Run) -> None:
    counts: Results = pipeline | transforms.Inspect(run, "Counting", "voxels")
    selections: Tasks[Selection] = counts | "Balance" >> transforms.MakePlan(run)
    buckets: Tasks[Group] = selections | "Shuffle" >> transforms.Regroup(
        run, shuffle.distribute_selection, "Shuffling"
    )
    results, chunks = buckets | transforms.Convert(run, shuffle.frame_bucket)
    shards: Results = chunks | transforms.WriteShards(run)
    (results, shards) | transforms.Commit(run)


JOB = Job(
    config=CoordinatesConfig,
    revision=3,
    first=earlier_jobs.earlier_configs,
    find=plan.find_volumes,
    inspections=counting.list_blocks,
    inspect=counting.count_block,
    arrange=plan.arrange_selections,
    steps=steps,
    review=outputs.prepare_commit,
    decode=decode_coordinate,
    members=coordinate_members,
    pictures=pictures.coordinate_sections,
    demo=demo.coordinate_commands,
)
