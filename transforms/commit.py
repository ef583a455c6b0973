"""The last step of every pipeline."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import apache_beam as beam

from recordmill.datasets.commit import commit
from recordmill.datasets.each_alone import report
from recordmill.datasets.ledger import Entry, Tally
from recordmill.datasets.run import Run
from recordmill.errors import Reject
from recordmill.schemas.manifest import Details
from recordmill.transforms.base import Collection, Transform
from recordmill.transforms.gather import Gather


@dataclass
class Commit(Transform):
    """Collections of staged files, tallies and rejects in; checks the books and publishes.

    `rejects` and `details` are those found while planning.
    """

    run: Run
    rejects: Sequence[Reject] = ()
    details: Details = field(default_factory=Details)

    def expand(self, collections: Sequence[Collection]) -> Collection:
        run = self.run
        planned = run.hand_off(
            (Tally(details=self.details), list(self.rejects)), tuple[Tally, list[Reject]]
        )

        def publish(entries: Iterable[Entry]) -> None:
            tally, rejects = planned.load()
            commit(itertools.chain([tally], rejects, entries), run)

        return collections | beam.Flatten() | Gather() | "Publish" >> beam.Map(publish)


@dataclass
class Report(Transform):
    """Receipts and rejects in. Ends a job whose workers have published file by file."""

    run: Run
    finish: Callable[[Run], None] | None = None
    """Called when all are published."""

    def expand(self, entries: Collection) -> Collection:
        run, finish = self.run, self.finish

        def end(gathered: Iterable[Any]) -> None:
            if finish:
                finish(run)
            report(filter(None, gathered), run)

        # So that the last step runs even if no input needed work.
        nothing = entries.pipeline | beam.Impulse() | "Nothing" >> beam.Map(lambda _: None)
        return (entries, nothing) | beam.Flatten() | Gather() | "Report" >> beam.Map(end)
