"""What the plan leaves for the commit: the rows that the run touches, and counts of the rest."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.dataset.row_matching import Match
from recordmill.dataset.row_tables import StoredRows
from recordmill.engine.rows.counts import RowCounts
from recordmill.engine.rows.reuse import Lines
from recordmill.engine.run import Handoff
from recordmill.inputs.rows.listing import Listing
from recordmill.inputs.splits.members import Splits
from recordmill.keys import Keys, Places, scrambled


@dataclass
class Known:
    """What the parent version had. Its rows are counted among the touched ones."""

    stored: StoredRows
    rows: Places
    """Those that it had too. The next two have a value for each."""
    match: Match
    is_reused: NDArray[np.bool_]
    absent: Places
    """The places among the stored rows of those that are no present row."""
    inputs: int
    records: int
    copied: list[Lines] = field(default_factory=list)
    relisted: dict[int, Lines] = field(default_factory=dict)
    """By the number of a kept file, its records, if its table has to be written again."""
    kept: list[int] = field(default_factory=list)


@dataclass
class Touched:
    """All rows but those that stay in a kept shard, under the names that they had."""

    listing: Listing
    places: Places
    splits: Splits
    ranks: Places
    """Their order within their split."""
    groups: Places
    labels: Places
    counts: RowCounts
    rejected: Places
    """The places in the listing of those that were rejected before they got a split."""
    known: Known | None = None
    reused: int = 0
    task_keys: list[str] = field(default_factory=list)
    """Those of the tasks that convert, in the order of their rows."""

    def to_convert(self) -> Places:
        is_new = np.ones(len(self.places), bool)
        if self.known:
            is_new[self.known.rows[self.known.is_reused]] = False
        return np.flatnonzero(is_new).astype(np.int32)

    def __post_init__(self) -> None:
        totals = np.bincount(self.splits).tolist()
        self._steps = np.array([(2**64 - 1) // max(total, 1) for total in totals], np.uint64)

    def first_keys(self, rows: Places) -> Keys:
        """Returns keys that are spread evenly, so that each shard gets as many rows as the next."""
        return self.ranks[rows].astype(np.uint64) * self._steps[self.splits[rows]]


def shuffles_records(config: Any) -> bool:
    return config.shuffle == "records" and bool(config.convert)


def sort_keys(first_keys: Keys, numbers: Places, config: Any) -> Keys:
    """A row's records follow each other, unless they are to be shuffled singly."""
    if shuffles_records(config):
        return scrambled(scrambled(first_keys) + numbers.astype(np.uint64))
    return first_keys + numbers.astype(np.uint64)


TOUCHED = Handoff[Touched]("rows")
