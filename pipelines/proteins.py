"""Protein contact maps and structures to detection records."""

import functools

import apache_beam as beam

from recordmill.datasets.plan import Plan
from recordmill.datasets.run import Run
from recordmill.datasets.units import Unit
from recordmill.proteins.convert import convert_unit
from recordmill.proteins.plan import Work, forecast_proteins, plan_proteins
from recordmill.schemas.proteins import ProteinsConfig
from recordmill.transforms.commit import Commit
from recordmill.transforms.spread import Spread
from recordmill.transforms.write import WriteRecords

plan = plan_proteins
forecast = forecast_proteins


def build(pipeline: beam.Pipeline, config: ProteinsConfig, plan: Plan[Work], run: Run) -> None:
    forecast(config, plan).prepare(run)
    units = run.hand_off(plan.work.units, list[Unit])
    convert = functools.partial(convert_unit, config=config)
    files, books = pipeline | Spread(units) | WriteRecords(run, convert)
    (files, books) | Commit(run, plan.rejects, plan.work.details)
