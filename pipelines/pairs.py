"""Images and their masks to train, val and test shards."""

from typing import Any

from recordmill import transforms
from recordmill.engine.converting import one_by_one
from recordmill.engine.job import Job
from recordmill.engine.run import Run
from recordmill.jobs.pairs import channels, convert, demo, pictures, plan, review
from recordmill.schemas.pairs import PairsConfig, mask_value_names, pair_members


def steps(pipeline: Any, run: Run) -> None:
    units = pipeline | transforms.PlanUnits(run)
    units | transforms.WriteRecords(run, one_by_one(convert.convert_pair)) | transforms.Commit(run)


JOB = Job(
    config=PairsConfig,
    revision=3,
    find=plan.find_pairs,
    inspect=channels.inspect_pairs,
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
