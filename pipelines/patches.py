"""Images and volumes to shuffled patches."""

from typing import TYPE_CHECKING, Any

from recordmill import transforms
from recordmill.engine.job import Job, Survey, each_input
from recordmill.engine.run import Run
from recordmill.engine.shuffle import Bucket
from recordmill.jobs.patches import (
    cutting,
    demo,
    inspecting,
    keyed,
    listing,
    pictures,
    plan,
    review,
    statistics,
)
from recordmill.schemas.pairs import mask_value_names
from recordmill.schemas.patches import PatchesConfig

if TYPE_CHECKING:
    from recordmill.transforms import Results, Tasks


def steps(pipeline: Any, run: Run) -> None:
    origins: Results = pipeline | transforms.Inspect(run, measure="sources")
    tasks: Tasks[dict[str, cutting.Patches]] = origins | transforms.MakePlan(run)
    cut: Results = tasks | transforms.SortRecords(run, keyed.cut_patches, "Cutting")
    buckets: Tasks[Bucket] = cut | transforms.ShuffleRecords(run, plan.keys_of_inputs)
    watched, chunks = buckets | transforms.Convert(run, statistics.read_and_watch)
    shards: Results = chunks | transforms.WriteShards(run)
    (cut, watched, shards) | transforms.Commit(run)


JOB = Job(
    config=PatchesConfig,
    revision=3,
    find=listing.find_patches,
    inspections=inspecting.inspections,
    survey=Survey(each_input(inspecting.survey_source), inspecting.agree_on_conventions),
    inspect=inspecting.inspect_sources,
    arrange=plan.arrange_patches,
    reads_kept_shards=True,
    prepare=keyed.prepare_places,
    steps=steps,
    review=review.review_patches,
    derived_inputs=listing.region_names,
    value_names=mask_value_names,
    pictures=pictures.patch_sections,
    demo=demo.patch_commands,
)
