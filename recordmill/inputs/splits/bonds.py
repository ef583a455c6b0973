"""What must share a split: a group, however it is spelt, and inputs with identical content."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import RecordmillError, some_of
from recordmill.formats.class_names import plain_spelling
from recordmill.formats.marks import is_literal
from recordmill.inputs.splits.members import FREE, UNDIVIDED, Members, Splits
from recordmill.keys import Places
from recordmill.schemas.splits import SplitConfig

_MOST_NAMED = 10
# Of more cases than this, a message picks its examples from the first.
_MOST_SORTED = 10_000


def spelt_out(key: str) -> str:
    return key.replace("\0", ", ")


def plain_group(group: str, config: SplitConfig) -> str:
    """Returns what a group has in common with its other spellings."""
    parts = group.split("\0")
    headings = config.group_column if len(config.group_column) == len(parts) else [""] * len(parts)
    plain = [
        f"\1{part}" if is_literal(part, heading, config.literal_cells) else plain_spelling(part)
        for part, heading in zip(parts, headings, strict=True)
        # Of an expression's alternatives, those that did not match find nothing.
        if part
    ]
    return "\0".join(plain)


def split_name(split: int, config: SplitConfig) -> str:
    if split == UNDIVIDED:
        return "the folds" if config.folds else "train"
    return list(config.shares)[split]


def examples(
    cases: Places, describe: Callable[[Places], list[str]], most: int = _MOST_NAMED
) -> str:
    """Returns the first few in words, and the number of the others."""
    return some_of(sorted(describe(cases[:_MOST_SORTED])), most, len(cases))


def agreed_splits(
    keys: Places, claims: Splits, count: int, held_out: Sequence[int]
) -> tuple[Splits, NDArray[np.bool_]]:
    """Returns the split of each of `count` keys by its first claim, and which claims differ.

    A claim for undivided training data is met by any split that is not `held_out`.
    """
    splits = np.full(count, FREE, np.int8)
    is_undivided, is_definite = claims == UNDIVIDED, claims >= 0
    splits[keys[is_undivided]] = UNDIVIDED
    splits[keys[is_definite][::-1]] = claims[is_definite][::-1]
    agreed = splits[keys]
    differs = is_definite & (agreed != claims)
    if is_undivided.any():
        differs |= is_undivided & np.isin(agreed, held_out)
    return splits, differs


class Bonds:
    """Sets of keys, each with the split that it is bound to, if any."""

    def __init__(self, splits: Splits, held_out: Sequence[int]) -> None:
        self.leaders: Places = np.arange(len(splits), dtype=np.int32)
        """For each key, the least of its set."""
        self.splits = splits
        """By the key that leads a set."""
        self.held_out = held_out

    def splits_of(self, keys: Places) -> Splits:
        return self.splits[self.leaders[keys]]

    def join(self, ones: Places, others: Places) -> NDArray[np.bool_]:
        """Joins the sets of each pair of keys. Returns which pairs different splits keep apart."""
        if (self.leaders[ones] == self.leaders[others]).all():
            return np.zeros(len(ones), bool)
        from scipy.sparse import coo_array, csgraph

        ends = self.leaders[np.concatenate([ones, others])]
        leaders, nodes = np.unique(ends, return_inverse=True)
        edges = np.ones(len(ones), bool), tuple(nodes.reshape(2, -1))
        count, sets = csgraph.connected_components(coo_array(edges, (len(leaders),) * 2), False)
        splits, differs = agreed_splits(sets, self.splits[leaders], count, self.held_out)
        leaders, sets = leaders[~differs], sets[~differs]
        least = np.zeros(count, np.int32)
        least[sets[::-1]] = leaders[::-1]
        self.splits[least] = splits
        self.leaders[leaders] = least[sets]
        self.leaders = self.leaders[self.leaders]
        return np.asarray(self.splits_of(ones) != self.splits_of(others))


def join_spellings(bonds: Bonds, groups: Sequence[str], config: SplitConfig) -> list[str]:
    """P1 and p01 may be two patients, but keeping those together does no harm. Returns notes."""
    first_spelt: dict[str, int] = {}
    spellings = enumerate(plain_group(group, config) for group in groups)
    firsts = np.array([first_spelt.setdefault(plain, key) for key, plain in spellings])
    others = np.flatnonzero(firsts != np.arange(len(groups)))
    if not len(others):
        return []
    parted = others[bonds.join(firsts[others], others)]

    def quoted(key: int) -> str:
        return f"'{spelt_out(groups[key])}'"

    def placed(key: int) -> str:
        return f"{quoted(key)} in {split_name(bonds.splits[bonds.leaders[key]], config)}"

    if len(parted):
        cases = [f"{placed(firsts[key])}, {placed(key)}" for key in parted]
        raise RecordmillError(
            f"A group is in two splits, under spellings that look alike: {some_of(cases)}. Those "
            "splits are given, or kept from the last run. Mend them, or if these are different "
            "groups, name them in --literal_cells.",
            code="split_conflict",
        )
    joined = [f"{quoted(firsts[key])} and {quoted(key)}" for key in others.tolist()]
    return [f"Groups that look alike share a split: {some_of(joined, _MOST_NAMED)}."]


def join_twins(bonds: Bonds, members: Members, config: SplitConfig) -> list[str]:
    """Returns notes."""
    if config.duplicates == "drop" and config.is_grouped:
        # One blank image in every group would make one group of them all.
        return []
    copies, originals = members.twins
    in_two_keys = members.keys[copies] != members.keys[originals]
    copies, originals = copies[in_two_keys], originals[in_two_keys]
    is_parted = bonds.join(members.keys[originals], members.keys[copies])

    def placed(inputs: Places) -> list[str]:
        splits = bonds.splits_of(members.keys[inputs]).tolist()
        pairs = zip(members.names_at(inputs), splits, strict=True)
        return [f"{name} in {split_name(split, config)}" for name, split in pairs]

    def in_words(which: NDArray[np.bool_], describe: Callable[[Places], list[str]]) -> str:
        def pairs(cases: Places) -> list[str]:
            sides = zip(describe(originals[cases]), describe(copies[cases]), strict=True)
            return [f"{one} and {other}" for one, other in sides]

        return examples(np.flatnonzero(which), pairs)

    if is_parted.any() and config.duplicates != "drop":
        raise RecordmillError(
            "Inputs in different splits have identical content, which would leak: "
            f"{in_words(is_parted, placed)}. Their splits, or those of their groups, are "
            "given or kept from the last run. Remove the copies, or pass --duplicates drop to "
            "leave out those in val and test.",
            code="split_conflict",
        )
    if is_parted.all():
        return []
    who = "Inputs with identical content" + (", and their groups," if config.is_grouped else "")
    return [f"{who} share a split: {in_words(~is_parted, members.names_at)}."]


def copies_to_drop(members: Members, splits: Splits) -> tuple[Places, Places]:
    """Returns each copy outside the first split that has one, and its twin there.

    What a frozen split holds comes first, since that must not change.
    """
    copies, originals = members.twins
    if (splits[copies] == splits[originals]).all():
        return copies[:0], originals[:0]
    distinct = np.unique(originals)
    inputs, sets = np.concatenate([distinct, copies]), np.concatenate([distinct, originals])
    order = np.lexsort((inputs, splits[inputs], ~members.is_frozen[inputs], sets))
    inputs, sets = inputs[order], sets[order]
    kept = inputs[sets.searchsorted(sets)]
    is_dropped = splits[inputs] != splits[kept]
    return inputs[is_dropped], kept[is_dropped]
