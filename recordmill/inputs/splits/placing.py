"""Giving a split to each set of inputs that is bound to none."""

import functools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from recordmill.errors import UsageError
from recordmill.inputs.splits import assignment
from recordmill.inputs.splits.bonds import Bonds
from recordmill.inputs.splits.members import Members, Splits, class_counts
from recordmill.keys import Places, order_of
from recordmill.schemas.splits import SplitConfig

# Each takes some tens of microseconds. Any further ones are the smallest, and go in bulk.
_MOST_WEIGHED = 20_000


def _in_seeded_order(
    members: Members, leaders: Places, free: Places, config: SplitConfig
) -> Places:
    """Takes the free inputs, and returns the keys that lead their sets."""
    if members.groups:
        keys = np.flatnonzero(np.bincount(leaders[free], minlength=members.key_count))
        if not config.shuffle:
            return keys
        draw = functools.partial(assignment.draw, config.seed)
        return keys[np.argsort(list(map(draw, members.key_names(keys))), kind="stable")]
    keys = leaders[free[order_of(members.ranks()[free])]]
    if not len(members.twins[0]):
        return keys
    return keys[np.sort(np.unique(keys, return_index=True)[1])]


def _least_names(members: Members, bonds: Bonds, keys: Places) -> list[str]:
    """Returns that of each set which these keys lead."""
    names = dict(zip(keys.tolist(), members.key_names(keys), strict=True))
    followers = np.flatnonzero(bonds.leaders != np.arange(members.key_count))
    leaders = bonds.leaders[followers].tolist()
    for leader, name in zip(leaders, members.key_names(followers), strict=True):
        if leader in names:
            names[leader] = min(names[leader], name)
    return list(names.values())


def _fill_shortages(
    members: Members, bonds: Bonds, leaders: Places, keys: Places, shares: Sequence[float]
) -> None:
    sizes = np.bincount(leaders, minlength=members.key_count)[keys]
    classes, is_weighed = int(members.labels.max()) + 1, np.zeros(len(keys), bool)
    is_weighed[np.argsort(-sizes, kind="stable")[:_MOST_WEIGHED]] = True
    weighed, others = keys[is_weighed], keys[~is_weighed]
    groups = {key: Counter[int]() for key in weighed.tolist()}
    is_a_weighed_key = np.zeros(members.key_count, bool)
    is_a_weighed_key[weighed] = True
    inputs = np.flatnonzero(is_a_weighed_key[leaders])
    cells = leaders[inputs].astype(np.int64) << 32 | members.labels[inputs]
    for cell, count in np.transpose(np.unique(cells, return_counts=True)).tolist():
        groups[cell >> 32][cell & 0xFFFFFFFF] = count
    placed = class_counts(bonds.splits[leaders], members.labels, len(shares), classes)
    by_class = [Counter(dict(enumerate(row))) for row in placed.tolist()]
    bonds.splits[weighed] = assignment.by_shortage(list(groups.values()), by_class, shares)
    if len(others):
        labels = np.zeros(members.key_count, np.int32)
        labels[leaders] = members.labels
        placed = class_counts(bonds.splits[leaders], members.labels, len(shares), classes)
        bonds.splits[others] = assignment.in_bulk(
            sizes[~is_weighed], labels[others], placed, shares
        )


def place_the_rest(
    members: Members, bonds: Bonds, closed: Sequence[int], config: SplitConfig
) -> Splits:
    """Returns each input's split. The `closed` splits take no further input."""
    leaders = bonds.leaders[members.keys]
    free = np.flatnonzero(bonds.splits[leaders] < 0)
    if not len(free):
        return bonds.splits[leaders]
    shares = [0 if at in closed else share for at, share in enumerate(config.shares.values())]
    if not any(shares):
        raise UsageError("There are new inputs, but every split that has a share is frozen.")
    keys = _in_seeded_order(members, leaders, free, config)
    is_plain = len(free) == len(members) and not (closed or config.folds or members.labels.any())
    is_plain = is_plain and not config.stratify_column
    if config.split_mode == "stable" and not config.freeze:
        names = _least_names(members, bonds, keys)
        bonds.splits[keys] = assignment.by_hash(names, shares, config.seed)
    elif is_plain and not members.groups and len(keys) == len(members):
        bonds.splits[keys] = assignment.by_count(len(keys), shares)
    elif is_plain and not config.shuffle:
        bonds.splits[keys] = assignment.in_order(np.bincount(leaders)[keys], shares)
    elif is_plain and len(keys) <= _MOST_WEIGHED:
        bonds.splits[keys] = assignment.by_sizes(np.bincount(leaders)[keys].tolist(), shares)
    else:
        _fill_shortages(members, bonds, leaders, keys, shares)
    return bonds.splits[leaders]
