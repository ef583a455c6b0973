"""Any TFRecord files to others: resharded, merged, compressed, shuffled, thinned or split."""

from typing import TYPE_CHECKING, Any

from recordmill import transforms
from recordmill.engine.job import Job
from recordmill.engine.run import Run
from recordmill.engine.shuffle import Bucket, read_bucket
from recordmill.jobs.repack import choosing, copying, counting, demo, plan
from recordmill.report.plain import plain_sections
from recordmill.schemas.repack import RepackConfig

if TYPE_CHECKING:
    from recordmill.transforms import Results, Tasks


def steps(pipeline: Any, run: Run) -> None:
    config = run.listing.config
    counts: Results = pipeline | transforms.Inspect(run, "Checking", "bytes")
    tasks: Tasks[Any] = counts | transforms.MakePlan(run)
    if config.chooses:
        tasks |= "By digest" >> transforms.Regroup(run, choosing.scatter_digests, "Comparing")
        tasks |= "By place" >> transforms.Regroup(run, choosing.scatter_kept)
    chosen: Results = tasks | "Choose" >> transforms.ForEachTask(run, choosing.note_choices)
    to_copy: Tasks[copying.ToCopy] = chosen | transforms.Distribute(run, copying.tasks_to_copy)
    if config.shuffle:
        in_order: Results = to_copy | transforms.SortRecords(run, copying.kept_records, "Shuffling")
        buckets: Tasks[Bucket] = in_order | transforms.ShuffleRecords(run)
        _, chunks = buckets | transforms.Convert(run, read_bucket)
    else:
        _, chunks = to_copy | transforms.Convert(run, copying.copy_in_order)
    shards: Results = chunks | transforms.WriteShards(run)
    (chosen, shards) | transforms.Commit(run)


JOB = Job(
    config=RepackConfig,
    revision=2,
    find=plan.find_files,
    inspections=counting.list_ranges,
    inspect=counting.count_ranges,
    arrange=plan.arrange_ranges,
    steps=steps,
    review=plan.review_repack,
    pictures=plain_sections,
    demo=demo.repack_commands,
)
