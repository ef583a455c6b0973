"""Images and their masks to train, val and test shards."""

from typing import Any

from recordmill import transforms
from recordmill.engine.converting import one_by_one
from recordmill.engine.job import Job
from recordmill.engine.run import Run
from recordmill.jobs.pairs.convert import convert_pair, decode_pair
from recordmill.jobs.pairs.demo import pair_commands
from recordmill.jobs.pairs.pictures import pair_sections
from recordmill.jobs.pairs.plan import arrange_pairs, find_pairs, is_unaffected, splits_in_records
from recordmill.jobs.pairs.review import review_pairs
from recordmill.schemas.pairs import PairsConfig


def steps(pipeline: Any, run: Run) -> None:
    units = pipeline | transforms.PlanUnits(run)
    units | transforms.WriteRecords(run, one_by_one(convert_pair)) | transforms.Commit(run)


JOB = Job(
    config=PairsConfig,
    revision=2,
    find=find_pairs,
    arrange=arrange_pairs,
    steps=steps,
    review=review_pairs,
    decode=decode_pair,
    pictures=pair_sections,
    demo=pair_commands,
    is_unaffected=is_unaffected,
    splits_in_records=splits_in_records,
)
