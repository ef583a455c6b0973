"""Images and their masks to train, val and test shards."""

from typing import TYPE_CHECKING, Any

from recordmill import transforms
from recordmill.engine.convert import one_by_one
from recordmill.engine.job import Job
from recordmill.engine.run import Run
from recordmill.jobs.pairs import channels, convert, demo, pictures, plan, review
from recordmill.schemas.pairs import PairsConfig, mask_value_names, pair_members

if TYPE_CHECKING:
    from recordmill.transforms import Results, Tasks


def steps(pipeline: Any, run: Run) -> None:
    headers: Results = pipeline | transforms.Inspect(run)
    tasks: Tasks[None] = headers | transforms.MakePlan(run)
    results, chunks = tasks | transforms.Convert(run, one_by_one(convert.convert_pair))
    shards: Results = chunks | transforms.WriteShards(run)
    (results, shards) | transforms.Commit(run)


JOB = Job(
    config=PairsConfig,
    revision=3,
    find=plan.find_pairs,
    inspect=channels.inspect_pairs,
    # Either flag may lead to files outside the folders.
    is_unchanged=lambda config, _: not (config.annotations or config.mask_pattern),
    arrange=plan.arrange_pairs,
    steps=steps,
    review=review.review_pairs,
    decode=convert.decode_pair,
    value_names=mask_value_names,
    members=pair_members,
    pictures=pictures.pair_sections,
    demo=demo.pair_commands,
    splits_in_records=plan.splits_in_records,
)
