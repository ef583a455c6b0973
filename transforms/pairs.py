"""The steps of the pairs job."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import apache_beam as beam

from recordmill.datasets.ledger import Entry
from recordmill.datasets.run import Run
from recordmill.errors import Reject
from recordmill.pairs.convert import Findings
from recordmill.pairs.review import review
from recordmill.transforms.base import Collection, Transform
from recordmill.transforms.gather import Gather


@dataclass
class ReviewPairs(Transform):
    """Findings and rejects in; the entries for the commit out."""

    run: Run

    def expand(self, reports: Collection) -> Collection:
        splits = [series.stem for series in self.run.destination.series]

        def settle(gathered: Iterable[Findings | Reject]) -> Iterator[Entry]:
            everything = list(gathered)
            yield from (each for each in everything if isinstance(each, Reject))
            yield review((each for each in everything if isinstance(each, Findings)), splits)

        return reports | Gather() | "Review" >> beam.FlatMap(lambda gathered: settle(gathered))
