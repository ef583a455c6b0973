"""What all rows have in each column: its type, its nulls and its lengths."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from recordmill.errors import InputError
from recordmill.formats.columns.arrow import Items, Offsets, is_binary, is_list, plain
from recordmill.formats.columns.cells import CellCounts
from recordmill.formats.columns.rows import CELLS, Rows

UNKNOWN, STRUCT, LIST, VALUE = "null", "struct", "list", "value"
ITEMS = "items"
"""The name of a list's one part."""


@dataclass
class ColumnType:
    """Describes some slots: the rows of a column, or all items of its lists."""

    kind: str = UNKNOWN
    slots: int = 0
    has_nulls: bool = False
    seen_in: str = ""
    """A file in which it has this kind and type."""
    parts: dict[str, "ColumnType"] = field(default_factory=dict)
    type: Any = None
    """Of a value, in Arrow's terms."""
    meaning: str = ""
    cells: CellCounts | None = None
    class_names: list[str] = field(default_factory=list)
    length: int | None = None
    """Of all its lists, if they agree."""
    is_ragged: bool = False
    """Whether its lists differ in length within one row."""

    def __str__(self) -> str:
        if self.kind == LIST:
            return f"lists of {self.parts[ITEMS]}"
        if self.kind == VALUE:
            return str(self.type).replace("large_string", "text").replace("large_binary", "bytes")
        return self.kind

    def leaves(self, path: str = "") -> Iterator[tuple[str, "ColumnType"]]:
        """Yields the types of its values, with their paths."""
        if self.kind in (VALUE, UNKNOWN):
            yield path, self
        for name, part in self.parts.items():
            yield from part.leaves(self.path_of(name, path))

    def path_of(self, part: str, own_path: str) -> str:
        """A list's items have its own path."""
        if self.kind == LIST:
            return own_path
        return f"{own_path}/{part}" if own_path else part

    @property
    def holds_ragged_lists(self) -> bool:
        return self.is_ragged or any(part.holds_ragged_lists for part in self.parts.values())


def _is_a_value(kind: Any) -> bool:
    is_a_time = pa.types.is_temporal(kind) and not pa.types.is_interval(kind)
    is_a_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    return bool(is_a_number or is_a_time or pa.types.is_boolean(kind) or is_binary(kind))


def _type_of(path: str, array: Any, starts: Offsets, rows: Rows, file: str) -> ColumnType:
    found = ColumnType(UNKNOWN, len(array), bool(array.null_count), file)
    if pa.types.is_struct(array.type):
        found.kind = STRUCT
        for name, values in zip(array.type.names, array.flatten(), strict=True):
            found.parts[name] = _type_of(f"{path}/{name}", plain(values), starts, rows, file)
    elif is_list(array.type):
        items = Items.of(array)
        found.kind, found.is_ragged = LIST, bool(len(items.ragged_rows(starts)))
        found.length = items.lengths if isinstance(items.lengths, int) else None
        found.parts[ITEMS] = _type_of(path, items.values, items.starts_of(starts), rows, file)
    elif _is_a_value(array.type):
        found.kind, found.type = VALUE, array.type
        found.meaning = rows.meanings.get(path, "")
        found.class_names = rows.class_names.get(path, [])
        found.cells = CellCounts.of(array) if found.meaning == CELLS else None
    elif not pa.types.is_null(array.type):
        reason = f"its column '{path}' has the type {array.type}, which a record cannot hold."
        raise InputError(file, reason, "Leave it out with --columns, or save it as another type.")
    return found


def type_of(rows: Rows, file: str) -> ColumnType:
    """Returns a struct of the columns."""
    starts = np.arange(rows.count + 1)
    parts = {
        name: _type_of(name, array, starts, rows, file) for name, array in rows.columns.items()
    }
    return ColumnType(STRUCT, rows.count, seen_in=file, parts=parts)


def _common_type(one: Any, other: Any) -> Any:
    """Returns None if there is none. A value that it does not hold is found out later."""
    if one == other:
        return one
    if pa.uint64() in (one, other) and pa.types.is_integer(one) and pa.types.is_integer(other):
        return pa.uint64()
    if is_binary(one) or is_binary(other):
        return None
    try:
        schemas = [pa.schema([("", each)]) for each in (one, other)]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return None


def _disagreement(path: str, one: ColumnType, other: ColumnType) -> InputError:
    where = "its earlier rows have" if one.seen_in == other.seen_in else f"{one.seen_in} has"
    reason = f"its column '{path}' has {other}, where {where} {one}."
    if one.class_names != other.class_names:
        reason = f"its column '{path}' has other class names than {where} there."
    return InputError(other.seen_in, reason, "Save them alike, or leave it out with --columns.")


def merged(one: ColumnType, other: ColumnType, path: str = "") -> ColumnType:
    """Raises InputError if no one type describes both."""
    if not one.slots or not other.slots:
        return other if other.slots or one.kind == UNKNOWN else one
    slots, has_nulls = one.slots + other.slots, one.has_nulls or other.has_nulls
    if UNKNOWN in (one.kind, other.kind):
        known, absent = (other, one) if one.kind == UNKNOWN else (one, other)
        parts = known.parts
        if known.kind == STRUCT:
            parts = {name: merged(part, absent) for name, part in parts.items()}
        return replace(known, slots=slots, has_nulls=True, parts=parts, length=None)
    both = replace(one, slots=slots, has_nulls=has_nulls, meaning=one.meaning or other.meaning)
    if one.kind == other.kind == VALUE:
        both.type = _common_type(one.type, other.type)
        both.cells = one.cells + other.cells if one.cells and other.cells else None
    is_typed_alike = bool(one.cells) == bool(other.cells) and one.class_names == other.class_names
    if one.kind != other.kind or (one.kind == VALUE and both.type is None) or not is_typed_alike:
        raise _disagreement(path, one, other)
    both.length = one.length if one.length == other.length else None
    both.is_ragged = one.is_ragged or other.is_ragged
    both.parts = {}
    for name in one.parts | other.parts:
        sides = [
            each.parts.get(name) or ColumnType(UNKNOWN, each.slots, True) for each in (one, other)
        ]
        both.parts[name] = merged(sides[0], sides[1], one.path_of(name, path))
    return both
