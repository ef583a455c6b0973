"""Following rows from one version to another, for `diff`, `checkout` and `prune --input`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from recordmill.dataset.catalogue import CONVERTED, GONE, CatalogueRow
from recordmill.dataset.difference import Difference
from recordmill.dataset.outputs import Output
from recordmill.dataset.row_matching import Match, match_rows
from recordmill.dataset.row_tables import (
    NAME_COLUMNS,
    StoredRows,
    column,
    joined,
    names_in,
    numbers_in,
    read_table,
    taken,
    with_columns,
)
from recordmill.errors import RecordmillError
from recordmill.formats.columns.arrow import Coded, as_numpy
from recordmill.keys import NOWHERE, Places


def _match(now: StoredRows, before: StoredRows) -> Match:
    return match_rows(now.row_keys(), before.row_keys(), now.are_named)


def compare_row_tables(old: Output, new: Output) -> Difference:
    """A row that has only moved within its file is the same row."""
    before, now = StoredRows(old), StoredRows(new)
    match, was_there, is_there = _match(now, before), before.are_converted(), now.are_converted()
    stays = is_there & match.look_up(was_there, False)
    was_there[match.earlier[stays]] = False
    is_renamed = stays & ~match.has_same_name & now.are_named
    old_splits, splits = before.coded("split"), now.coded("split")
    numbers = {split: number for number, split in enumerate(splits.names)}
    was_in = match.look_up(old_splits.mapped(lambda split: numbers.get(split, -1), np.int32), -1)
    renamed, moved = np.flatnonzero(is_renamed), np.flatnonzero(stays & (was_in != splits.numbers))
    moves = zip(
        old_splits.numbers[match.earlier[moved]].tolist(),
        splits.numbers[moved].tolist(),
        strict=True,
    )
    difference = Difference(
        added=sorted(now.names_at(np.flatnonzero(is_there & ~stays))),
        removed=sorted(before.names_at(np.flatnonzero(was_there))),
        changed=sorted(now.names_at(np.flatnonzero(stays & ~match.has_same_key & ~is_renamed))),
        earlier_names=dict(
            zip(now.names_at(renamed), before.names_at(match.earlier[renamed]), strict=True)
        ),
    )
    for name, (one, other) in zip(now.names_at(moved), moves, strict=True):
        difference.splits[name] = old_splits.names[one], splits.names[other]
    difference.renamed, difference.moved = (
        sorted(difference.earlier_names),
        sorted(difference.splits),
    )
    return difference


def as_gone(stored: StoredRows, places: Places) -> Any:
    """Returns lines that keep these rows' splits, for when they come back."""
    lines = stored.take(places)
    has_a_split = Coded.of(column(lines, "split")).mapped(bool, bool)
    lines = taken(lines, np.flatnonzero(has_a_split))
    return with_columns(lines, status=GONE, records=0, entry="")


def with_later_rows(wanted: Output, current: Output) -> Any:
    """Returns a table of other rows in which later ones keep their splits, for the next run."""
    before, now = StoredRows(wanted), StoredRows(current)
    later = np.flatnonzero(_match(now, before).earlier == NOWHERE)
    return joined([read_table(before.paths[-1]), as_gone(now, later)])


def _place_of(name: str, stored: StoredRows) -> int:
    file, _, row = name.rpartition("#")
    is_converted = stored.are_converted()
    for number in range(len(stored.paths)):
        lines = stored.read(number, NAME_COLUMNS)
        is_it = as_numpy(pc.equal(column(lines, "name"), name)) & bool(name)
        if row.isdecimal() and len(row) < 10:
            is_of_the_file = Coded.of(column(lines, "file")).mapped(file.__eq__, bool)
            is_it |= is_of_the_file & (numbers_in(lines, "row") == int(row))
        for place in (np.flatnonzero(is_it) + stored.starts[number]).tolist():
            if is_converted[place]:
                return int(place)
    return NOWHERE


class HeldRow(NamedTuple):
    """A row in one version, and what that version is without it."""

    row: CatalogueRow
    dropped: dict[str, Places]
    """By shard, the numbers of its records."""
    tables: dict[str, Any]
    """By their documented paths, those that change."""


def _held(stored: StoredRows, place: int) -> HeldRow | None:
    line = stored.take(np.array([place]))
    facts = {name: line[name][0].as_py() for name in ("id", "split", "status", "records")}
    if facts["status"] != CONVERTED:
        return None
    row = CatalogueRow(names_in(line)[0], facts["split"], records=facts["records"])
    held, others = HeldRow(row, {}, {}), read_table(stored.paths[-1])
    for number, file in enumerate(stored.files):
        is_own = numbers_in(read_table(stored.paths[number], ["id"]), "id") == facts["id"]
        if is_own.any():
            held.dropped[file.name] = np.flatnonzero(is_own)
            table = taken(read_table(stored.paths[number]), np.flatnonzero(~is_own))
            held.tables[stored.named_paths[number]] = table
    own = place - int(stored.starts[-2])
    others = taken(others, np.flatnonzero(np.arange(others.num_rows) != own))
    gone = with_columns(as_gone(stored, np.array([place])), key=0, content=0, label="")
    held.tables[stored.named_paths[-1]] = joined([others, gone])
    return held


def _follow(name: str, place: int, known: StoredRows, other: StoredRows) -> int:
    """Returns where a row is in another version. A wrong guess would erase someone else's."""
    found = int(_match(known, other).earlier[place])
    if found == NOWHERE or known.are_named or not other.are_converted()[found]:
        return found
    if known.numbers("content")[place] != other.numbers("content")[found]:
        raise RecordmillError(
            f"{name} has other values in another version, and only its number says that it is the "
            "same row. Nothing was changed. Remove the row, run the job again, and then prune with "
            "--keep 1. With --name_column, rows are known through any change."
        )
    return found


def held_rows(name: str, versions: Sequence[Output]) -> list[HeldRow | None]:
    """`name` is the row's in the newest version that has such a one. In others it may differ."""
    tables = list(map(StoredRows, versions))
    places = [NOWHERE] * len(tables)
    for newest in reversed(range(len(tables))):
        places[newest] = _place_of(name, tables[newest])
        if places[newest] != NOWHERE:
            break
    else:
        return [None] * len(tables)
    for others in range(newest - 1, -1, -1), range(newest + 1, len(tables)):
        known = newest
        for at in others:
            places[at] = _follow(name, places[known], tables[known], tables[at])
            known = known if places[at] == NOWHERE else at
    return [
        None if place == NOWHERE else _held(own, place)
        for own, place in zip(tables, places, strict=True)
    ]
