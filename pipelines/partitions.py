"""A segmentation to an FFN partition volume."""

from typing import Any

from recordmill import transforms
from recordmill.engine.job import Job
from recordmill.engine.run import Run
from recordmill.jobs.partitions.convert import assemble, finish_block
from recordmill.jobs.partitions.demo import partition_commands
from recordmill.jobs.partitions.pictures import partition_sections
from recordmill.jobs.partitions.plan import arrange_blocks, find_volume
from recordmill.jobs.partitions.segments import keep_segments, measure_block
from recordmill.schemas.partitions import PartitionsConfig


def steps(pipeline: Any, run: Run) -> None:
    (
        pipeline
        | transforms.PlanUnits(run)
        | "Sizes by id" >> transforms.Regroup(run, measure_block, "Measuring")
        | "Ids by block" >> transforms.Regroup(run, keep_segments)
        | "Partition" >> transforms.ForEachUnit(run, finish_block)
        | transforms.Commit(run)
    )


JOB = Job(
    config=PartitionsConfig,
    find=find_volume,
    arrange=arrange_blocks,
    steps=steps,
    review=assemble,
    pictures=partition_sections,
    demo=partition_commands,
)
