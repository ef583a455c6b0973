"""How many rows, groups and classes each split has."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from recordmill.engine.plan import Plan
from recordmill.engine.split_outputs import counted_details
from recordmill.formats.columns.arrow import Coded
from recordmill.inputs.splits.members import Splits, class_counts
from recordmill.keys import Places
from recordmill.schemas.manifest import Details


@dataclass
class RowCounts:
    labels: list[str]
    by_class: Places
    """A row for each split, and a column for each of the labels."""
    group_sizes: Places
    group_splits: Splits

    @classmethod
    def of(cls, splits: Splits, groups: Coded, labels: Coded, split_count: int) -> "RowCounts":
        group_splits = np.zeros(len(groups.names), np.int8)
        group_splits[groups.numbers] = splits
        group_sizes = np.bincount(groups.numbers, minlength=len(groups.names))
        by_class = class_counts(splits, labels.numbers, split_count, len(labels.names))
        return cls(labels.names, by_class, group_sizes, group_splits)

    def leave_out(self, splits: Splits, groups: Places, labels: Places) -> None:
        np.subtract.at(self.by_class, (splits, labels), 1)
        np.subtract.at(self.group_sizes, groups, 1)

    def by_split(self, plan: Plan[Any]) -> dict[str, int]:
        """Leaves out those that have no row."""
        totals = zip(plan.config.shares, self.by_class.sum(axis=1).tolist(), strict=True)
        return {split: count for split, count in totals if count}

    def details(self, plan: Plan[Any]) -> Details:
        counts, groups = Counter[tuple[str, str]](), {}
        for series in plan.destination.series:
            number = list(plan.config.shares).index(series.split)
            for label, count in zip(self.labels, self.by_class[number].tolist(), strict=True):
                counts[series.split, label] = count
            groups[series.split] = int(
                np.count_nonzero(self.group_sizes[self.group_splits == number])
            )
        return counted_details(plan, counts, groups, "inputs")
