"""A segmentation to an FFN partition volume."""

from typing import Any

from recordmill import transforms
from recordmill.engine.job import Job
from recordmill.engine.run import Run
from recordmill.jobs.partitions import convert, demo, pictures, plan, segments
from recordmill.schemas.partitions import PartitionsConfig


def steps(pipeline: Any, run: Run) -> None:
    (
        pipeline
        | transforms.PlanUnits(run)
        | "Sizes by id" >> transforms.Regroup(run, segments.measure_block, "Measuring")
        | "Ids by block" >> transforms.Regroup(run, segments.keep_segments)
        | "Partition" >> transforms.ForEachUnit(run, convert.finish_block)
        | transforms.Commit(run)
    )


JOB = Job(
    config=PartitionsConfig,
    revision=2,
    find=plan.find_volume,
    arrange=plan.arrange_blocks,
    steps=steps,
    review=convert.assemble,
    pictures=pictures.partition_sections,
    demo=demo.partition_commands,
)
