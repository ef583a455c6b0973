"""From groups, given splits, the last version and the ratios to each input's split."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.dataset.parent import Parent
from recordmill.errors import RecordmillError, Reject
from recordmill.inputs.log import InputLog
from recordmill.inputs.splits import assignment
from recordmill.inputs.splits.bonds import (
    Bonds,
    agreed_splits,
    copies_to_drop,
    examples,
    join_spellings,
    join_twins,
    plain_group,
    spelt_out,
    split_name,
)
from recordmill.inputs.splits.filled import lacks_splits, require_splits
from recordmill.inputs.splits.kept import how_to_split_anew, keeps_splits
from recordmill.inputs.splits.members import FREE, UNDIVIDED, Members, Splits
from recordmill.inputs.splits.placing import place_the_rest
from recordmill.keys import Places
from recordmill.schemas.splits import SPLIT_FILES, SPLIT_FOLDERS, SplitConfig


class Decision(NamedTuple):
    splits: Splits
    is_dropped: NDArray[np.bool_]
    """The copies that `--duplicates drop` leaves out. They are no longer inputs, nor rejects."""
    is_refused: NDArray[np.bool_]
    """New inputs that belong in a frozen split."""


def frozen_out(place: str, split: str) -> Reject:
    reason = f"it is new, and belongs in {split}, which is frozen."
    return Reject(place, reason, "Move it away, or run once without --freeze.")


def _held_out(members: Members, config: SplitConfig) -> list[int]:
    """Returns the splits that are given apart from training data which is still to be divided."""
    if not (members.given == UNDIVIDED).any():
        return []
    names = list(config.shares)
    if config.folds:
        return [names.index("test")]
    return [split for split in range(len(names)) if (members.given == split).any()]


def _one_each(
    members: Members, claims: Splits, held_out: Sequence[int], why: str, config: SplitConfig
) -> Splits:
    """From each input's claim, returns each key's split."""
    if not members.groups:
        return claims.copy()
    splits, differs = agreed_splits(members.keys, claims, members.key_count, held_out)
    if not differs.any():
        return splits

    def one_of_each_key(is_wanted: NDArray[np.bool_], keys: Places) -> list[str]:
        inputs, chosen = np.flatnonzero(is_wanted)[::-1], np.zeros(members.key_count, np.int64)
        chosen[members.keys[inputs]] = inputs
        pairs = zip(members.names_at(chosen[keys]), claims[chosen[keys]].tolist(), strict=True)
        return [f"{name} in {split_name(split, config)}" for name, split in pairs]

    def describe(keys: Places) -> list[str]:
        agreeing = one_of_each_key(claims == splits[members.keys], keys)
        cases = zip(members.key_names(keys), agreeing, one_of_each_key(differs, keys), strict=True)
        return [f"'{spelt_out(group)}' has {one} and {other}" for group, one, other in cases]

    torn = examples(np.unique(members.keys[differs]), describe)
    raise RecordmillError(f"A group is in two splits: {torn}. {why}", code="split_conflict")


def _placed_by_their_hash(members: Members, config: SplitConfig) -> Splits:
    """Returns the kept splits that a hash would give too.

    A set of keys is placed by the hash of the least, so a new copy could else move an old input.
    """
    if not members.groups and not len(members.twins[0]):
        return np.full(len(members), FREE, np.int8)
    names = members.key_names(np.arange(members.key_count))
    hashed = np.array(assignment.by_hash(names, list(config.shares.values()), config.seed))
    return np.where(members.kept == hashed[members.keys], members.kept, np.int8(FREE))


def _bonds(members: Members, config: SplitConfig) -> Bonds:
    """Binds each key that has a split from the table, the path or the last run."""
    held_out, why = _held_out(members, config), "Mend its split, or group by something else."
    given = _one_each(members, members.given, held_out, why, config)
    is_open = given < 0
    claims = members.kept if keeps_splits(config) else _placed_by_their_hash(members, config)
    claims = np.where(is_open[members.keys], claims, np.int8(FREE))
    why = f"The last run had them so. For new splits, {how_to_split_anew(config)}."
    kept = _one_each(members, claims, (), why, config)
    unplaced = np.flatnonzero(is_open & (kept < 0)).tolist() if members.groups else []
    earlier = members.kept_groups() if unplaced and keeps_splits(config) else {}
    for key in unplaced if earlier else ():
        split = earlier.get(plain_group(members.groups[key], config))
        if split:
            kept[key] = list(config.shares).index(split)
    return Bonds(np.where(kept >= 0, kept, given), held_out)


def _why_one_split(
    members: Members, bonds: Bonds, was_bound: bool, config: SplitConfig
) -> tuple[str, str]:
    """Returns the cause and the remedy."""
    count = len(members)
    if count == 1:
        return f"{members.names_at(np.arange(1))[0]} is the only input", config.remedy_for_one_input
    if (members.given >= 0).all():
        flag = "--split_by" if config.split_by else "--split_column"
        return f"{flag} puts no input elsewhere", f"Check the inputs and {flag}, or leave it out"
    if members.key_count == 1:
        why = f"all {count:,} inputs are in the group '{spelt_out(members.groups[0])}'"
        return why, "Group them more finely, add groups"
    if not bonds.leaders.any():
        if not config.is_grouped:
            why = f"all {count:,} inputs have identical content"
            return why, "Add others, pass --duplicates ignore if their records differ"
        why = "identical inputs or lookalike spellings join all groups into one"
        return why, "Pass --duplicates drop or --literal_cells to keep the groups apart"
    if was_bound and keeps_splits(config):
        return "the last run put no input elsewhere", how_to_split_anew(config).capitalize()
    if config.split_mode == "stable":
        return "the hash puts no input elsewhere", "Use --split_mode keep or another --seed"
    return "there are too few inputs or groups that differ", "Add some"


def _drop_copies(
    members: Members, splits: Splits, config: SplitConfig, log: InputLog
) -> NDArray[np.bool_]:
    copies, twins = copies_to_drop(members, splits)

    def describe(cases: Places) -> list[str]:
        own, kept = copies[cases], twins[cases]
        names = zip(members.names_at(own), members.names_at(kept), strict=True)
        return [
            f"{name} in {split_name(splits[copy], config)} "
            f"(as {other} in {split_name(splits[twin], config)})"
            for (name, other), copy, twin in zip(names, own, kept, strict=True)
        ]

    if len(copies):
        dropped = examples(np.arange(len(copies)), describe)
        log.notes.append(f"Copies left out, {len(copies):,} in all: {dropped}.")
    is_dropped = np.zeros(len(members), bool)
    is_dropped[copies] = True
    return is_dropped


def _filled(splits: Splits, config: SplitConfig) -> list[str]:
    return [name for number, name in enumerate(config.shares) if (splits == number).any()]


def assign_splits(
    members: Members, config: SplitConfig, parent: Parent, log: InputLog, noun: str
) -> Decision:
    """There must be at least one member."""
    if config.split_by in (SPLIT_FOLDERS, SPLIT_FILES):
        log.notes.append("The inputs' paths give the splits. --no-split_folders ignores them.")
    bonds = _bonds(members, config)
    was_bound = bool((bonds.splits != FREE).any())
    if config.is_split and config.is_grouped:
        log.notes += join_spellings(bonds, members.groups, config)
    log.notes += join_twins(bonds, members, config)
    frozen = [list(config.shares).index(split) for split in config.freeze if parent.had_splits]
    splits = place_the_rest(members, bonds, [*frozen, *bonds.held_out], config)
    is_dropped = _drop_copies(members, splits, config, log)
    filled = _filled(splits[~is_dropped], config)
    # Rejects may be the cause, and the plan tells of those first.
    if config.is_split and lacks_splits(filled) and not log.rejects:
        if is_dropped.any():
            require_splits(filled, "the other inputs are copies, and were dropped", "Add inputs")
        require_splits(filled, *_why_one_split(members, bonds, was_bound, config))
    is_refused = np.zeros(len(members), bool)
    if frozen:
        is_refused = np.isin(splits, frozen) & ~members.is_frozen & ~is_dropped
        filled = _filled(splits[~is_dropped & ~is_refused], config)
    for split, share in config.shares.items():
        if share and filled and split not in filled:
            what = "groups" if config.is_grouped else noun
            log.notes.append(f"There are too few {what} for a {split} split, so it has no file.")
    return Decision(splits, is_dropped, is_refused)
