"""Images to the multi-resolution files that ProGAN and StyleGAN train on."""

import apache_beam as beam

from recordmill.datasets.inputs import Input
from recordmill.datasets.plan import Plan
from recordmill.datasets.run import Run
from recordmill.pyramids.convert import Converter
from recordmill.pyramids.plan import Work, forecast_pyramids, plan_pyramids
from recordmill.schemas.pyramids import PyramidsConfig
from recordmill.transforms.commit import Commit
from recordmill.transforms.pyramids import WriteLabels
from recordmill.transforms.spread import Spread
from recordmill.transforms.write import WriteRecords

plan = plan_pyramids
forecast = forecast_pyramids


def build(pipeline: beam.Pipeline, config: PyramidsConfig, plan: Plan[Work], run: Run) -> None:
    work = plan.work
    forecast(config, plan).prepare(run)
    units = run.hand_off(work.units, list[list[Input]])
    convert = Converter(
        config, work.form, work.stack and work.stack.for_workers(run), work.labels_name
    )
    files, reports = pipeline | Spread(units) | WriteRecords(run, convert)
    books = reports | WriteLabels(
        {work.labels_name: work.labels.values} if work.labels else {}, run
    )
    (files, books) | Commit(run, plan.rejects, work.details)
