"""Ways to divide groups among splits.

All chance comes from a hash of the seed and a name, so no library's version can change a split.
"""

import bisect
import hashlib
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from recordmill.inputs.splits.members import Splits
from recordmill.keys import Places

# Up to here every assignment is tried: 3^12 is half a million.
_MOST_GROUPS_FOR_SEARCH = 12
# Enough that many rare classes do not all go to the largest split.
_WEIGHT_OF_SIZE = 0.25
_PASSES = 3


def draw(seed: int, name: str) -> float:
    digest = hashlib.blake2b(f"{seed}:{name}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def _with_a_second_split(splits: Splits, shares: Sequence[float]) -> Splits:
    """Where rounding puts a row of groups into one split, gives another the group at its end."""
    others = [at for at, share in enumerate(shares) if share and at not in splits[:1]]
    if len(splits) < 2 or splits[0] != splits[-1] or not others:
        return splits
    second = 0 if 0 in others else max(others, key=lambda at: round(shares[at], 6))
    splits[0 if second < splits[0] else -1] = second
    return splits


def by_count(count: int, shares: Sequence[float]) -> Splits:
    train = round(count * shares[0])
    val = min(round(count * shares[1]), count - train) if shares[2] else count - train
    splits = np.arange(3, dtype=np.int8).repeat([train, val, count - train - val])
    return _with_a_second_split(splits, shares)


def _in_order(sizes: Sequence[int] | Places, targets: Sequence[float]) -> Splits:
    """Cuts a row of groups where each one's middle falls."""
    middles = np.cumsum(sizes) - np.divide(sizes, 2)
    return np.asarray(np.cumsum(targets)[:-1].searchsorted(middles), np.int8)


def _miss(totals: np.ndarray, targets: Sequence[float]) -> np.ndarray:
    """How far totals are from their targets. An empty split is worse than any other miss."""
    wanted = np.array(targets)
    wrong = ((totals == 0) != (wanted == 0)) * np.where(wanted == 0, 3, [2, 1.5, 1])
    return np.asarray(np.square(totals - wanted).sum(-1) + wrong.sum(-1) * 9 * wanted.sum() ** 2)


def _searched(sizes: Sequence[int], targets: Sequence[float]) -> list[int]:
    totals = np.zeros((1, 3))
    for size in sizes:
        totals = (totals[:, None] + size * np.eye(3)).reshape(-1, 3)
    best = np.argmin(_miss(totals, targets).round(6))
    return [int(split) for split in np.unravel_index(best, (3,) * len(sizes))]


def _improved(splits: list[int], sizes: Sequence[int], targets: Sequence[float]) -> list[int]:
    """Moves one group, or swaps two, for as long as that comes nearer to the targets."""
    while True:
        totals = np.bincount(splits, sizes, 3)
        # A group of each size in each split. Swapping with size 0 is a move.
        members: list[dict[int, int | None]] = [{0: None} for _ in range(3)]
        for group, (split, size) in enumerate(zip(splits, sizes, strict=True)):
            members[split][size] = group
        best, least = None, float(_miss(totals, targets)) - 1e-6
        for a, b in itertools.combinations(range(3), 2):
            from_a, from_b = list(members[a]), list(members[b])
            shifts = np.subtract.outer(from_a, from_b)[..., None] * (np.eye(3)[b] - np.eye(3)[a])
            misses = _miss(totals + shifts, targets)
            row, column = np.unravel_index(np.argmin(misses), misses.shape)
            if misses[row, column] < least:
                least = misses[row, column]
                best = (members[a][from_a[row]], b), (members[b][from_b[column]], a)
        if best is None:
            return splits
        for moved, split in best:
            if moved is not None:
                splits[moved] = split


def by_hash(keys: Sequence[str], shares: Sequence[float], seed: int) -> list[int]:
    last = max(at for at, share in enumerate(shares) if share)
    edges = list(itertools.accumulate(shares))[:last]
    return [bisect.bisect(edges, draw(seed, key)) for key in keys]


def in_order(sizes: Places, shares: Sequence[float]) -> Splits:
    """For groups whose order is to be kept, as in time."""
    total = int(sizes.sum())
    return _with_a_second_split(_in_order(sizes, [share * total for share in shares]), shares)


def by_sizes(sizes: Sequence[int], shares: Sequence[float]) -> list[int]:
    """For groups in their seeded order, among train, val and test, when none is placed yet."""
    total = sum(sizes)
    targets = [share * total for share in shares]
    if len(sizes) <= _MOST_GROUPS_FOR_SEARCH:
        return _searched(sizes, targets)
    return _improved(_in_order(sizes, targets).tolist(), sizes, targets)


def by_shortage(
    groups: Sequence[Mapping[Any, int]], placed: Sequence[Counter[Any]], shares: Sequence[float]
) -> list[int]:
    """Puts each group, a count by class, where its classes are most short of their shares.

    `placed` counts what each split has already. A split without a share gets nothing.
    """
    open_splits = [at for at, share in enumerate(shares) if share]
    have, sizes = [Counter(each) for each in placed], [each.total() for each in placed]
    chosen, totals = [0] * len(groups), [sum(group.values()) for group in groups]

    def crowding(at: int, number: int) -> float:
        """By how much the sum of squares of all misses grows, each relative to its share."""
        classes = sum(
            count * (have[at][name] + count / 2) for name, count in groups[number].items()
        )
        size = totals[number] * (sizes[at] + totals[number] / 2)
        return (classes + _WEIGHT_OF_SIZE * size) / shares[at]

    def move(number: int, sign: int) -> None:
        sizes[chosen[number]] += sign * totals[number]
        for name, count in groups[number].items():
            have[chosen[number]][name] += sign * count

    # Large groups first, since small ones can even out what they leave; then class by class.
    order = sorted(range(len(groups)), key=lambda at: (-totals[at], min(groups[at])))
    for left, number in zip(range(len(order), 0, -1), order, strict=True):
        empty = [at for at in open_splits if not sizes[at]]
        choices = empty if len(empty) >= left else open_splits
        chosen[number] = min(choices, key=lambda at: crowding(at, number))
        move(number, 1)
    for _ in range(_PASSES if max(totals, default=1) > 1 else 0):
        for number in order:
            if sizes[chosen[number]] > totals[number]:
                move(number, -1)
                chosen[number] = min(
                    [chosen[number], *open_splits], key=lambda at: crowding(at, number)
                )
                move(number, 1)
    return chosen


def in_bulk(sizes: Places, labels: Places, placed: Places, shares: Sequence[float]) -> Splits:
    """For groups that are too many to weigh one by one, and each count for one class.

    `placed` has a row for each split, with its count of each class. A class's groups are cut, in
    their seeded order, into what each split lacks of it.
    """
    splits, by_label = np.zeros(len(sizes), np.int8), labels.argsort(kind="stable")
    open_splits = np.flatnonzero(shares)
    open_shares = np.take(shares, open_splits) / sum(shares)
    for own in np.split(by_label, np.flatnonzero(np.diff(labels[by_label])) + 1):
        have, coming = placed[open_splits, labels[own[0]]], sizes[own].sum()
        lacking = np.maximum(open_shares * (have.sum() + coming) - have, 0)
        targets = lacking * coming / lacking.sum()
        splits[own] = open_splits[_in_order(sizes[own], targets.tolist())]
    return splits
