"""What must share a split: a group, however it is spelt, and inputs with identical content.

A key stands for what is placed as a whole. It is a group, or without groups an input's name.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from recordmill.errors import RecordmillError, some_of
from recordmill.formats.class_names import plain_spelling
from recordmill.formats.marks import is_literal
from recordmill.inputs.input import Input
from recordmill.schemas.splits import SplitConfig

# The split of what is given as train or val, where folds take the place of those.
ANY_FOLD = "the folds"
_MOST_NAMED = 10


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


def agreed_split(one: str, other: str) -> str | None:
    """Returns the split that meets both demands, of which either may be empty."""
    for first, second in (one, other), (other, one):
        if first in ("", second) or (first == ANY_FOLD and second.startswith("fold")):
            return second
    return None


class Bonds:
    """Sets of keys, each with the split that it is bound to, if any."""

    def __init__(self, splits: Mapping[str, str]) -> None:
        self._leaders: dict[str, str] = {}
        self.splits = dict(splits)
        """By the key that leads a set."""

    def leader(self, key: str) -> str:
        """Returns the least key of the set, whatever the order in which it was joined."""
        leader = key
        while leader in self._leaders:
            leader = self._leaders[leader]
        while key != leader:
            following = self._leaders[key]
            self._leaders[key] = leader
            key = following
        return leader

    def split_of(self, key: str) -> str:
        return self.splits.get(self.leader(key), "")

    def join(self, one: str, other: str) -> bool:
        """Returns False, and leaves them apart, if they are bound to different splits."""
        split = agreed_split(self.split_of(one), self.split_of(other))
        if split is None:
            return False
        first, second = sorted([self.leader(one), self.leader(other)])
        if first != second:
            self._leaders[second] = first
            self.splits.pop(second, None)
            if split:
                self.splits[first] = split
        return True


def join_spellings(bonds: Bonds, groups: Iterable[str], config: SplitConfig) -> list[str]:
    """P1 and p01 may be two patients, but keeping those together does no harm. Returns notes."""
    first_spelt: dict[str, str] = {}
    joined, parted = [], []
    for group in sorted(set(groups)):
        first = first_spelt.setdefault(plain_group(group, config), group)
        if first == group:
            continue
        one, other = f"'{spelt_out(first)}'", f"'{spelt_out(group)}'"
        if bonds.join(first, group):
            joined.append(f"{one} and {other}")
        else:
            parted.append(f"{one} in {bonds.split_of(first)}, {other} in {bonds.split_of(group)}")
    if parted:
        raise RecordmillError(
            f"A group is in two splits, under spellings that look alike: {some_of(parted)}. Those "
            "splits are given, or kept from the last run. Mend them, or if these are different "
            "groups, name them in --literal_cells.",
            code="split_conflict",
        )
    if not joined:
        return []
    return [f"Groups that look alike share a split: {some_of(joined, _MOST_NAMED)}."]


def join_twins(
    bonds: Bonds,
    twins: Sequence[Sequence[int]],
    inputs: Sequence[Input],
    keys: Sequence[str],
    config: SplitConfig,
) -> list[str]:
    """`twins` are sets of places in `inputs` and `keys`. Returns notes."""
    if config.duplicates == "drop" and config.is_grouped:
        # One blank image in every group would make one group of them all.
        return []
    joined, parted = [], []
    for numbers in twins:
        first, *others = sorted(numbers, key=lambda number: inputs[number].name)
        for other in others:
            one_name, other_name = inputs[first].name, inputs[other].name
            if not bonds.join(keys[first], keys[other]):
                one_split, other_split = bonds.split_of(keys[first]), bonds.split_of(keys[other])
                parted.append(f"{one_name} in {one_split} and {other_name} in {other_split}")
            elif keys[first] != keys[other]:
                joined.append(f"{one_name} and {other_name}")
    if parted and config.duplicates != "drop":
        raise RecordmillError(
            "Inputs in different splits have identical content, which would leak: "
            f"{some_of(sorted(parted), _MOST_NAMED)}. Their splits, or those of their groups, are "
            "given or kept from the last run. Remove the copies, or pass --duplicates drop to "
            "leave out those in val and test.",
            code="split_conflict",
        )
    if not joined:
        return []
    who = "Inputs with identical content" + (", and their groups," if config.is_grouped else "")
    return [f"{who} share a split: {some_of(sorted(joined), _MOST_NAMED)}."]


def copies_to_drop(
    twins: Sequence[Sequence[int]],
    splits: Sequence[str],
    frozen: Collection[int],
    config: SplitConfig,
) -> dict[int, int]:
    """Returns the place of each copy outside the first split that has one, with its twin's there.

    What a frozen split holds, at the places `frozen`, comes first, since that must not change.
    """
    order = list(config.shares)
    copies = {}
    for numbers in twins:
        kept = min(numbers, key=lambda at: (at not in frozen, order.index(splits[at])))
        copies.update({number: kept for number in numbers if splits[number] != splits[kept]})
    return copies
