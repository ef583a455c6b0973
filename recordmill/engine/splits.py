"""Dividing names into train, val and test.

All chance comes from a hash of the seed and a name, so no library's version can change a split.
"""

import bisect
import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from recordmill.engine.books import Tally
from recordmill.engine.layout import Destination, Series
from recordmill.engine.plan import Plan
from recordmill.engine.units import Input, Unit, series_units
from recordmill.errors import Reject
from recordmill.schemas.splits import RATIO_TOLERANCE, SPLITS, SplitConfig

# Up to here every assignment is tried: 3^12 is half a million.
_MOST_GROUPS_FOR_SEARCH = 12
# What opening an input's files costs, in bytes that could be converted meanwhile.
_BYTES_PER_INPUT = 50_000
# Large, since a shard that is one unit needs no joining.
_BYTES_PER_UNIT = 128 << 20
_LEAST_UNITS = 32


def _draw(seed: int, name: str) -> float:
    digest = hashlib.blake2b(f"{seed}:{name}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def ratios(config: SplitConfig) -> tuple[float, float, float]:
    train, val = config.train_size, config.validation_size
    if train + val < 1 - RATIO_TOLERANCE:
        return train, val, 1 - train - val
    return (train, 1 - train, 0) if val else (1, 0, 0)


def group_of(name: str, pattern: str) -> str | None:
    """Returns what the pattern's parentheses find in a path, or all that it finds without any."""
    found = re.search(pattern, name)
    return found and ("\0".join(found.groups("")) if found.groups() else found[0])


def _by_count(count: int, shares: Sequence[float]) -> list[int]:
    train = round(count * shares[0])
    val = min(round(count * shares[1]), count - train) if shares[2] else count - train
    return [0] * train + [1] * val + [2] * (count - train - val)


def _in_order(sizes: Sequence[int], targets: Sequence[float]) -> list[int]:
    """Cuts a row of groups where each one's middle falls."""
    edges = list(itertools.accumulate(targets))[:2]
    ends = itertools.accumulate(sizes)
    return [
        bisect.bisect_left(edges, end - size / 2) for end, size in zip(ends, sizes, strict=True)
    ]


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
        members: list[dict[int, int | None]] = [{0: None} for _ in SPLITS]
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


def _assign(keys: Sequence[str], sizes: Sequence[int], config: SplitConfig) -> list[int]:
    shares = ratios(config)
    if config.split_mode == "stable":
        edges = [shares[0], shares[0] + shares[1] if shares[2] else 1]
        return [bisect.bisect(edges, _draw(config.seed, key)) for key in keys]
    if not config.group_by:
        return _by_count(len(keys), shares)
    targets = [share * sum(sizes) for share in shares]
    if not config.shuffle:
        return _in_order(sizes, targets)
    if len(keys) <= _MOST_GROUPS_FOR_SEARCH:
        return _searched(sizes, targets)
    return _improved(_in_order(sizes, targets), sizes, targets)


def split_names(names: Sequence[str], config: SplitConfig) -> list[list[str]]:
    """Returns each split's names in the order in which they are written."""

    def ordered(keys: Sequence[str]) -> list[str]:
        return sorted(keys, key=(lambda key: _draw(config.seed, key)) if config.shuffle else None)

    names = ordered(names)
    if config.group_by:
        groups = [group_of(name, config.group_by) or "" for name in names]
        sizes = Counter(groups)
        keys = ordered(list(sizes))
        assigned = dict(zip(keys, _assign(keys, [sizes[key] for key in keys], config), strict=True))
        numbers = [assigned[group] for group in groups]
    else:
        numbers = _assign(names, (), config)
    splits: list[list[str]] = [[] for _ in SPLITS]
    for name, number in zip(names, numbers, strict=True):
        splits[number].append(name)
    return splits


def split_inputs(
    inputs: Iterable[Input], config: SplitConfig, tally: Tally, noun: str
) -> list[Input]:
    """Returns them with their splits, in the order in which they are written."""
    usable = {}
    for each in inputs:
        if config.group_by and group_of(each.name, config.group_by) is None:
            reason = f"--group_by finds nothing in '{each.name}'."
            tally.rejects.append(Reject(each.path, reason, "Widen the expression, or rename it."))
        else:
            usable[each.name] = each
    divided = []
    splits = split_names(list(usable), config) if usable else []
    for split, names, share in zip(SPLITS, splits, ratios(config), strict=False):
        divided += [usable[name]._replace(split=split) for name in names]
        if share and not names:
            what = "groups" if config.group_by else noun
            tally.notes.append(f"There are too few {what} for a {split} split, so it has no file.")
    return divided


def split_destination(folder: str, name: str, series: Sequence[Series]) -> Destination:
    globs = tuple(f"{split}-*" for split in SPLITS)
    return Destination(
        folder, name, tuple(series), globs, ", ".join(f"{each.stem}-*" for each in series)
    )


def input_cost(each: Input) -> int:
    return each.size + _BYTES_PER_INPUT


def split_units(plan: Plan[Any]) -> Iterator[Unit]:
    budget = min(_BYTES_PER_UNIT, sum(map(input_cost, plan.inputs)) / _LEAST_UNITS)
    for number, series in enumerate(plan.destination.series):
        members = [each for each in plan.inputs if each.split == series.stem]
        yield from series_units(number, members, series.file_count or 1, input_cost, budget)
