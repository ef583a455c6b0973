"""Giving their splits to inputs that are rows."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.dataset.parent import Parent
from recordmill.dataset.row_matching import Match, RowKeys, match_rows
from recordmill.dataset.row_tables import StoredRows
from recordmill.errors import InputError
from recordmill.formats.columns.digests import salt
from recordmill.inputs.log import InputLog
from recordmill.inputs.rows.listing import Listing
from recordmill.inputs.rows.usable import Usable
from recordmill.inputs.splits.bonds import plain_group
from recordmill.inputs.splits.deciding import Decision, assign_splits
from recordmill.inputs.splits.kept import (
    heeds_last_splits,
    refuse_other_splits,
    refuse_unknown_split,
    require_last_splits,
)
from recordmill.inputs.splits.members import FREE, Members, Splits
from recordmill.keys import NOWHERE, Keys, Places, repeats_in, scrambled
from recordmill.schemas.rows import RowsConfig


class Before(NamedTuple):
    """The parent version's rows, and which of them each usable row is."""

    stored: StoredRows
    splits: Splits
    """Of the stored rows. `FREE` for a split that this run does not have."""
    match: Match


def _split_numbers(stored: StoredRows, parent: Parent, config: RowsConfig) -> Splits:
    numbers, splits = {split: at for at, split in enumerate(config.shares)}, stored.coded("split")
    for split in splits.names:
        if split and split not in numbers and heeds_last_splits(parent, config):
            refuse_unknown_split(split, config)
    return splits.mapped(lambda split: numbers.get(split, FREE), np.int8)


def rows_before(listing: Listing, usable: Usable, parent: Parent, log: InputLog) -> Before | None:
    """Returns None if the parent version has no rows, or they cannot be read."""
    config, places = usable.config, usable.places
    refuse_other_splits(parent, config)
    if not parent.manifest or not parent.manifest.is_of_rows:
        if parent.fault and parent.had_splits:
            require_last_splits(parent.fault, config)
        return None
    own = places if len(places) < len(listing) else slice(None)
    now = RowKeys(
        lambda: listing.ids_at(places),
        lambda: listing.tables.numbers("key")[own],
        lambda: listing.tables.numbers("content")[own],
    )
    try:
        stored = StoredRows(parent.output)
        match = match_rows(now, stored.row_keys(), listing.are_named)
        return Before(stored, _split_numbers(stored, parent, config), match)
    except InputError as error:
        fault = f"{error.reject.path}: {error.reject.reason}"
        if parent.had_splits:
            require_last_splits(fault, config)
        log.notes.append(f"{fault} So no record of the last run is reused.")
        return None


def seeded_order(listing: Listing, places: Places, config: RowsConfig) -> Keys:
    """Returns keys whose order is that in which these rows are split and written."""
    if config.shuffle:
        return scrambled(listing.ids_at(places) ^ salt(f"seed {config.seed}"))
    return listing.in_their_own_order(places).astype(np.uint64) << np.uint64(32)


def _kept_groups(before: Before | None, config: RowsConfig) -> Mapping[str, str]:
    if before is None:
        return {}
    groups, names = before.stored.coded("group"), list(config.shares)
    splits, has_a_split = np.full(len(groups.names), FREE, np.int8), before.splits != FREE
    splits[groups.numbers[has_a_split][::-1]] = before.splits[has_a_split][::-1]
    pairs = zip(groups.names, splits.tolist(), strict=True)
    return {plain_group(group, config): names[at] for group, at in pairs if group and at != FREE}


def _is_of_another_group(usable: Usable, before: Before) -> NDArray[np.bool_]:
    """Other values under the same number may be another patient's, and then go with that one."""
    is_changed = ~before.match.has_same_key & (before.match.earlier != NOWHERE)
    if is_changed.any():
        numbers = {group: at for at, group in enumerate(usable.groups.names)}
        earlier = before.stored.coded("group").mapped(lambda e: numbers.get(e, NOWHERE), np.int32)
        is_changed &= before.match.look_up(earlier, NOWHERE) != usable.groups.numbers
    return np.asarray(is_changed)


def split_rows(
    listing: Listing, usable: Usable, before: Before | None, parent: Parent, log: InputLog
) -> Decision:
    config, places = usable.config, usable.places
    kept, is_frozen = np.full(len(places), FREE, np.int8), np.zeros(len(places), bool)
    if not heeds_last_splits(parent, config):
        before = None
    if before:
        kept = before.match.look_up(before.splits, FREE)
    if before and config.is_grouped and not listing.are_named:
        kept[_is_of_another_group(usable, before)] = FREE
    if before and config.freeze:
        frozen = [list(config.shares).index(split) for split in config.freeze]
        was_converted = before.match.look_up(before.stored.are_converted(), False)
        is_frozen = np.isin(kept, frozen) & was_converted
    twins = places[:0], places[:0]
    if config.is_split and config.duplicates != "ignore":
        contents = listing.tables.numbers("content")
        twins = repeats_in(contents[places] if len(places) < len(contents) else contents)
        del contents
    members = Members(
        names_at=lambda some: listing.names_at(places[some]),
        keys=usable.groups.numbers if config.is_grouped else np.arange(len(places), dtype=np.int32),
        groups=usable.groups.names if config.is_grouped else [],
        labels=usable.labels.numbers,
        ranks=functools.partial(seeded_order, listing, places, config),
        given=usable.given,
        kept=kept,
        kept_groups=functools.partial(_kept_groups, before, config),
        is_frozen=is_frozen,
        twins=twins,
    )
    return assign_splits(members, config, parent, log, "rows")
