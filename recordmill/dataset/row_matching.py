"""Which row of one version is which row of another."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.keys import NOWHERE, Keys, Places, pair_up

STANDS_OUT = np.uint64(1)
"""The bit of a row's `content` that says that no other row would equal it by chance."""


class RowKeys(NamedTuple):
    """Each is called when it is needed, since it may read a column."""

    ids: Callable[[], Keys]
    keys: Callable[[], Keys]
    contents: Callable[[], Keys]


class Match(NamedTuple):
    """Each column has a value for each of the present rows."""

    earlier: Places
    """Its place among the rows before."""
    has_same_key: NDArray[np.bool_]
    has_same_name: NDArray[np.bool_]

    @classmethod
    def none(cls, count: int) -> "Match":
        return cls(np.full(count, NOWHERE, np.int32), np.zeros(count, bool), np.zeros(count, bool))

    def at(self, places: Places | NDArray[np.bool_]) -> "Match":
        return Match(self.earlier[places], self.has_same_key[places], self.has_same_name[places])

    def look_up(self, values: NDArray[Any], otherwise: Any) -> NDArray[Any]:
        """From a column of the rows before, returns each present row's value."""
        if len(values) and values.min() == values.max():
            # As the status and the number of records mostly are. It saves reading at random.
            return np.where(self.earlier == NOWHERE, np.array(otherwise, values.dtype), values[0])
        return np.append(values, np.array(otherwise, values.dtype))[self.earlier]


def match_rows(now: RowKeys, before: RowKeys, are_named: bool) -> Match:
    """Pairs them one to one.

    A row that is only numbered may move within its file, so its values count before its name.
    They do for a named row too, unless they are so few that another row might take them.
    """
    earlier_rows = before.ids() ^ before.keys()
    earlier = pair_up(now.ids() ^ now.keys(), earlier_rows)
    match = Match(earlier, earlier != NOWHERE, earlier != NOWHERE)
    is_taken = np.zeros(len(earlier_rows) + 1, bool)
    is_taken[earlier] = True
    mine, theirs = np.flatnonzero(earlier == NOWHERE), np.flatnonzero(~is_taken[:-1])
    del earlier_rows
    if not len(mine) or not len(theirs):
        return match
    ids, earlier_ids = now.ids()[mine], before.ids()[theirs]
    keys, earlier_keys = now.keys()[mine], before.keys()[theirs]
    contents, earlier_contents = now.contents()[mine], before.contents()[theirs]
    telling = contents
    if are_named:
        # Inverted, common values pair with no row.
        telling = np.where(contents & STANDS_OUT, contents, ~contents)
    found = np.full(len(mine), NOWHERE, np.int32)
    for own, others in (
        (keys, earlier_keys),
        (ids ^ contents, earlier_ids ^ earlier_contents),
        (telling, earlier_contents),
        (ids, earlier_ids),
    ):
        left = np.flatnonzero(found == NOWHERE)
        free = np.delete(np.arange(len(theirs)), found[found != NOWHERE])
        pairs = pair_up(own[left], others[free])
        found[left[pairs != NOWHERE]] = free[pairs[pairs != NOWHERE]]
    paired = np.flatnonzero(found != NOWHERE)
    rows, found = mine[paired], found[paired]
    match.earlier[rows] = theirs[found]
    match.has_same_key[rows] = keys[paired] == earlier_keys[found]
    match.has_same_name[rows] = ids[paired] == earlier_ids[found]
    return match
