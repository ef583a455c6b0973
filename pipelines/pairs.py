"""Images and their masks to train, val and test shards."""

import functools

import apache_beam as beam

from recordmill.datasets.plan import Plan
from recordmill.datasets.run import Run
from recordmill.datasets.units import Unit
from recordmill.pairs.convert import convert_unit
from recordmill.pairs.plan import Work, forecast_pairs, plan_pairs
from recordmill.schemas.pairs import PairsConfig
from recordmill.transforms.commit import Commit
from recordmill.transforms.pairs import ReviewPairs
from recordmill.transforms.spread import Spread
from recordmill.transforms.write import WriteRecords

plan = plan_pairs
forecast = forecast_pairs


def build(pipeline: beam.Pipeline, config: PairsConfig, plan: Plan[Work], run: Run) -> None:
    forecast(config, plan).prepare(run)
    units = run.hand_off(plan.work.units, list[Unit])
    convert = functools.partial(convert_unit, config=config)
    files, reports = pipeline | Spread(units) | WriteRecords(run, convert)
    books = reports | ReviewPairs(run)
    (files, books) | Commit(run, plan.rejects, plan.work.details)
