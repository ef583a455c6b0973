"""Writing series whose files are cut in different ways."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import apache_beam as beam

from recordmill.dataset.layout import Series
from recordmill.engine.parts import MakeBatches
from recordmill.engine.run import Run
from recordmill.engine.units import Unit
from recordmill.transforms.base import Tallies, Transform, Units
from recordmill.transforms.write import WriteRecords


def _number(unit: Unit, _count: int, series_of: Callable[[Unit], int]) -> int:
    return series_of(unit)


@dataclass
class WriteEachSeries(Transform):
    """As `WriteRecords`, where one series has a number of shards and another has a size.

    A unit's records must all be of one series. Only the first may be left to Beam's sink.
    """

    run: Run
    batches: MakeBatches
    series: Sequence[Series]
    series_of: Callable[[Unit], int]

    def expand(self, units: Units) -> Tallies:
        number_of: Any = _number
        by_series = units | beam.Partition(number_of, len(self.series), self.series_of)
        written = []
        for number, series in enumerate(self.series):
            # The writer picks its way of writing by the series that its run has.
            run = replace(self.run, destination=replace(self.run.destination, series=(series,)))
            written.append(
                by_series[number] | f"Series {number}" >> WriteRecords(run, self.batches)
            )
        tallies: Tallies = written | beam.Flatten()
        return tallies
