"""A segmentation to an FFN partition volume."""

from typing import TYPE_CHECKING, Any

from recordmill import transforms
from recordmill.engine.job import Job
from recordmill.engine.run import Run
from recordmill.engine.shuffle import Group
from recordmill.formats.boxes import Box
from recordmill.jobs.partitions import convert, demo, pictures, plan, segments
from recordmill.schemas.partitions import PartitionsConfig

if TYPE_CHECKING:
    from recordmill.transforms import Results, Tasks


def steps(pipeline: Any, run: Run) -> None:
    blocks: Tasks[Box] = pipeline | transforms.MakePlan(run)
    sizes_by_id: Tasks[Group] = blocks | "Measure" >> transforms.Regroup(
        run, segments.measure_block, "Measuring"
    )
    ids_by_block: Tasks[Group] = sizes_by_id | "Keep" >> transforms.Regroup(
        run, segments.keep_segments
    )
    results: Results = ids_by_block | "Partition" >> transforms.ForEachTask(
        run, convert.finish_block
    )
    results | transforms.Commit(run)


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
