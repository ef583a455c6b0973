"""What the splitting knows of the inputs, as columns, so that ten million take seconds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from recordmill.keys import Keys, Places

Splits = NDArray[np.int8]
"""Places in the config's `shares`, or one of these two."""

FREE = -1
UNDIVIDED = -2
"""Given as training data, which the folds or the ratios divide further."""

Namer = Callable[[Places], list[str]]


@dataclass(kw_only=True)
class Members:
    """Each column has a value for each input.

    A key stands for what is placed as a whole. It is the number of an input's group, or without
    groups the input's own place.
    """

    names_at: Namer
    keys: Places
    groups: Sequence[str]
    """In their sorted order. Empty without groups."""
    labels: Places
    """The numbers of their classes, in the order of the classes' names."""
    ranks: Callable[[], Keys]
    """Returns keys whose order is the seeded one."""
    given: Splits
    """By the table or the path."""
    kept: Splits
    """From the last version."""
    kept_groups: Callable[[], Mapping[str, str]]
    """Returns the last version's split for the plain spelling of each group."""
    is_frozen: NDArray[np.bool_]
    """Whether it is in a frozen split already."""
    twins: tuple[Places, Places]
    """Each input that has the content of another, and the one that stands for that content."""

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def key_count(self) -> int:
        return len(self.groups) or len(self)

    def key_names(self, keys: Places) -> list[str]:
        return [self.groups[key] for key in keys.tolist()] if self.groups else self.names_at(keys)


def numbered(texts: Sequence[str]) -> tuple[list[str], Places]:
    """Returns the distinct texts in their sorted order, and each text's place among them."""
    distinct = sorted(set(texts))
    numbers = {text: number for number, text in enumerate(distinct)}
    return distinct, np.fromiter(map(numbers.__getitem__, texts), np.int32, len(texts))


def class_counts(splits: Splits, labels: Places, split_count: int, classes: int) -> Places:
    """Returns a row for each split, with its number of inputs in each class."""
    if classes == 1:
        return np.array([[np.count_nonzero(splits == split)] for split in range(split_count)])
    cells = (splits.astype(np.int64) * classes + labels)[splits >= 0]
    return np.bincount(cells, minlength=split_count * classes).reshape(split_count, classes)
