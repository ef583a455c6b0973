"""The listing of all rows. Workers each write a table for some ranges, and the plan reads those."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from recordmill import storage
from recordmill.dataset.row_tables import Tables, names_in, with_columns, write_table
from recordmill.formats.columns.arrow import Coded, as_arrow, offsets_of, repeated, rows_of
from recordmill.formats.columns.digests import salt
from recordmill.formats.columns.rows import CELLS
from recordmill.formats.columns.types import ColumnType, merged, type_of
from recordmill.inputs.input import Input
from recordmill.inputs.rows.facts import JoinedRows, picked
from recordmill.inputs.rows.reading import name_of_rows, place_of_row, read_rows, reading_of
from recordmill.inputs.rows.samples import RowSamples
from recordmill.inputs.splits.members import numbered
from recordmill.keys import Keys, Places, order_of, scrambled
from recordmill.schemas.rows import RowsConfig

_CATEGORIES = ("group", "label", "cells", "given", "fault")


class RowRange(NamedTuple):
    container: Input
    part: Any
    """As the container gave it."""


@dataclass
class Listed:
    """What a worker has found in some ranges."""

    path: str
    counts: list[int] = field(default_factory=list)
    """Each range's rows."""
    types: ColumnType = field(default_factory=ColumnType)
    size: int = 0
    """The bytes of the values."""
    seen: set[str] = field(default_factory=set)
    """Those of the columns that the flags name which some batch has."""


def _types_of(batch: JoinedRows, is_for_a_function: bool) -> ColumnType:
    rows = picked(batch.rows, batch.config)
    rows = rows.taken(rows.sound_places()) if rows.faults else rows
    types = type_of(rows, batch.container.path)
    if is_for_a_function:
        types.parts = {name: own for name, own in types.parts.items() if own.meaning == CELLS}
    return types


def _table_of(facts: Sequence[dict[str, Any]]) -> Any:
    counts, columns = [len(each["key"]) for each in facts], {}
    for name in facts[0]:
        if name in _CATEGORIES and all(each[name] is None for each in facts):
            columns[name] = Coded.constant("", sum(counts)).to_arrow()
        elif name in _CATEGORIES:
            pieces = [each[name] or repeated("", len(each["key"])) for each in facts]
            coded = pa.concat_arrays(pieces).dictionary_encode()
            columns[name] = coded.cast(pa.dictionary(pa.int32(), pa.string()))
        elif facts[0][name] is not None:
            columns[name] = pa.concat_arrays([each[name] for each in facts])
    return pa.table(columns)


def list_ranges(
    ranges: Iterable[RowRange], config: RowsConfig, samples: RowSamples | None, path: str
) -> Listed:
    """Writes the table to `path`, unless there is no row."""
    listed, facts, reading = Listed(path), [], reading_of(config)
    for container, part in ranges:
        listed.counts.append(0)
        for rows in read_rows(container, part, reading):
            batch = JoinedRows(container, rows, config, samples)
            listed.types = merged(listed.types, _types_of(batch, reading.is_for_a_function))
            facts.append(batch.facts())
            listed.counts[-1] += rows.count
            listed.size += sum(values.nbytes for values in picked(rows, config).columns.values())
            for name in {*config.named_columns, *config.columns} - listed.seen:
                if batch.has(name):
                    listed.seen.add(name)
    if facts:
        with storage.create(path) as file:
            write_table(_table_of(facts), file)
    return listed


class Listing:
    """All rows, in the order of their containers. A row's place is its index here."""

    def __init__(
        self, ranges: Sequence[RowRange], listed: Sequence[Listed], config: RowsConfig
    ) -> None:
        self.ranges, self.are_named = ranges, bool(config.name_column)
        counts = [count for each in listed for count in each.counts]
        self.starts = offsets_of(np.array(counts, np.int64))
        """Each range's first place."""
        filled = [each for each in listed if sum(each.counts)]
        self.tables = Tables([each.path for each in filled], [sum(each.counts) for each in filled])
        files = [name_of_rows(each.container) for each in ranges]
        names, numbers = numbered(files)
        self._files = Coded(numbers, names)
        rows_before, firsts = Counter[str](), []
        for file, count in zip(files, counts, strict=True):
            firsts.append(rows_before[file])
            rows_before[file] += count
        self._shifts = (np.array(firsts) - self.starts[:-1]).astype(np.int32)
        self._numbers: Places | None = None

    def __len__(self) -> int:
        return len(self.tables)

    def number_by_content(self) -> None:
        """For rows that come in no order of their own, so that every run numbers them alike."""
        self._numbers = np.empty(len(self), np.int32)
        self._numbers[order_of(self.tables.numbers("key"))] = np.arange(len(self), dtype=np.int32)

    def _per_range(self, values: Any, places: Places) -> Any:
        """Returns each place's value, from one for each range."""
        if (places[1:] >= places[:-1]).all():
            return values.repeat(np.diff(places.searchsorted(self.starts.astype(places.dtype))))
        return values[rows_of(places, self.starts)]

    def numbers_at(self, places: Places) -> Places:
        """Returns each one's number within its file."""
        if self._numbers is not None:
            return self._numbers[places]
        return np.asarray(places + self._per_range(self._shifts, places), np.int32)

    def in_their_own_order(self, places: Places) -> Places:
        return places if self._numbers is None else self._numbers[places]

    def ids_at(self, places: Places) -> Keys:
        if self.are_named:
            return self.tables.numbers("id")[places]
        ids = self._per_range(self._files.mapped(salt, np.uint64), places)
        ids += self.numbers_at(places).view(np.uint32)
        return scrambled(ids)

    @property
    def stored_columns(self) -> list[str]:
        """Those of the listing that a version's tables have too."""
        return ["key", "content", "group", "label", *(["name", "id"] if self.are_named else [])]

    def with_names(self, table: Any, places: Places) -> Any:
        """Completes some of the `stored_columns` with those that say which rows these are."""
        if self.are_named:
            return with_columns(table, file="", row=-1)
        table = table.append_column("name", repeated("", len(places)))
        files = Coded(self._per_range(self._files.numbers, places), self._files.names)
        return with_columns(table, file=files, row=self.numbers_at(places), id=self.ids_at(places))

    def lines_at(self, places: Places) -> Any:
        return self.with_names(self.tables.take(places, self.stored_columns), places)

    def names_at(self, places: Places) -> list[str]:
        table = (
            self.tables.take(places, ["name"])
            if self.are_named
            else pa.table({"": as_arrow(places)})
        )
        return names_in(self.with_names(table, places))

    def describe(self, places: Places) -> list[str]:
        """Returns the file and the row of each, for its reject."""
        ranges, numbers = rows_of(places, self.starts).tolist(), self.numbers_at(places).tolist()
        pairs = zip(ranges, numbers, strict=True)
        return [place_of_row(self.ranges[at].container, number) for at, number in pairs]
