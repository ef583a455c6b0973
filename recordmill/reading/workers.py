"""How workers share an epoch, so that all of them take the same number of steps.

Workers that exchange gradients wait for each other at each step, so one that has a step more than
the others waits for ever.
"""

from typing import NamedTuple


class Epoch(NamedTuple):
    """One worker's epoch. The workers' shares differ by at most one record."""

    records: int
    """In this worker's share."""
    steps: int
    """The steps of every worker: those that the largest share needs."""
    batch_size: int

    @classmethod
    def of(cls, records: int, total: int, workers: int, batch_size: int) -> "Epoch":
        largest_share = -(-total // workers)
        return cls(records, -(-largest_share // batch_size), batch_size)

    @property
    def _lacks_one(self) -> bool:
        return self.records <= (self.steps - 1) * self.batch_size

    @property
    def holds_one_back(self) -> bool:
        """Whether its last record is kept for a batch of its own, which makes up the steps."""
        return self._lacks_one and self.batch_size > 1

    @property
    def repeats_one(self) -> bool:
        """Whether it must serve a record twice, since a step of one record cannot be divided."""
        return self._lacks_one and self.batch_size == 1
