"""Images and volumes to shuffled patches."""

from typing import TYPE_CHECKING, Any

from recordmill import transforms
from recordmill.engine.job import Job, Survey, each_input
from recordmill.engine.run import Run
from recordmill.engine.shuffle import Bucket
from recordmill.jobs.patches import cutting, demo, keyed, pictures, plan, statistics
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
    revision=2,
    find=plan.find_patches,
    inspections=plan.inspections,
    survey=Survey(each_input(plan.survey_source), plan.agree_on_conventions),
    inspect=plan.inspect_sources,
    arrange=plan.arrange_patches,
    reads_kept_shards=True,
    prepare=keyed.prepare_places,
    steps=steps,
    review=plan.review_patches,
    derived_inputs=plan.region_names,
    value_names=mask_value_names,
    pictures=pictures.patch_sections,
    demo=demo.patch_commands,
)
