"""Images and volumes to shuffled patches."""

from typing import Any

from recordmill import transforms
from recordmill.engine.job import Job, Survey, each_input
from recordmill.engine.run import Run
from recordmill.engine.shares import prepare_shares
from recordmill.jobs.patches import cutting, demo, pictures, plan, statistics
from recordmill.schemas.pairs import mask_value_names
from recordmill.schemas.patches import PatchesConfig


def steps(pipeline: Any, run: Run) -> None:
    (
        pipeline
        | transforms.PlanUnits(run, measure="sources", prepare=prepare_shares)
        | transforms.MixShares(run, cutting.cut_share, statistics.Watcher, "Cutting")
        | transforms.Commit(run)
    )


JOB = Job(
    config=PatchesConfig,
    revision=2,
    find=plan.find_patches,
    inspections=plan.inspections,
    survey=Survey(each_input(plan.survey_source), plan.agree_on_conventions),
    inspect=plan.inspect_sources,
    arrange=plan.arrange_patches,
    steps=steps,
    review=plan.review_patches,
    value_names=mask_value_names,
    pictures=pictures.patch_sections,
    demo=demo.patch_commands,
)
