"""Any TFRecord files to others: resharded, merged, compressed, shuffled, thinned or split."""

from typing import Any

from recordmill import transforms
from recordmill.engine import mixing
from recordmill.engine.job import Job
from recordmill.engine.resume import resumable
from recordmill.engine.run import Run
from recordmill.jobs.repack import census, choosing, copying, demo, plan
from recordmill.report.plain import plain_sections
from recordmill.schemas.repack import RepackConfig


def steps(pipeline: Any, run: Run) -> None:
    config = run.get("found.brief").config
    units = pipeline | transforms.PlanUnits(run, "Checking", "bytes")
    if config.chooses:
        units = (
            units
            | "By digest" >> transforms.Regroup(run, choosing.scatter_digests, "Comparing")
            | "By place" >> transforms.Regroup(run, choosing.scatter_kept)
            | "Fates" >> transforms.ForEachUnit(run, choosing.note_fates)
            | "Chosen" >> transforms.Deal(run, copying.units_after_choosing)
        )
    if config.shuffle:
        units = (
            units
            | "Spill" >> transforms.ForEachUnit(run, resumable(copying.spill_shuffled), "Shuffling")
            | "Buckets" >> transforms.Deal(run, mixing.buckets)
        )
    batches = mixing.mix if config.shuffle else copying.copy_in_order
    units | transforms.WriteRecords(run, batches) | transforms.Commit(run)


JOB = Job(
    config=RepackConfig,
    revision=2,
    find=plan.find_files,
    inspections=census.list_ranges,
    inspect=census.count_ranges,
    arrange=plan.arrange_stretches,
    steps=steps,
    review=plan.review_repack,
    pictures=plain_sections,
    demo=demo.repack_commands,
)
