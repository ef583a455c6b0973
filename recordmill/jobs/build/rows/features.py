"""From columns to features. A struct gives one for each field, and nulls give one of their own."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recordmill.errors import UsageError, did_you_mean
from recordmill.formats.columns.arrow import (
    Items,
    Offsets,
    Pieces,
    as_numpy,
    dtype_of,
    is_binary,
    nulls_of,
    plain,
    rows_of,
)
from recordmill.formats.columns.rows import COMPLEX, IMAGE, MASK, Rows
from recordmill.formats.columns.types import ITEMS, LIST, STRUCT, UNKNOWN, ColumnType
from recordmill.formats.tfrecord.by_column import Values
from recordmill.schemas.description import STRINGS, Feature

NULL_SUFFIX = "/is_null"
_LENGTH_SUFFIX = "/length"


class Stored(NamedTuple):
    """One feature of a batch."""

    name: str
    values: Values
    leaf: ColumnType | None = None
    """The type of the column's values, unless the feature only tells of nulls or lengths."""
    is_null: NDArray[np.bool_] | None = None


class _Slots(NamedTuple):
    """Where in each row some values lie."""

    starts: Offsets
    lengths: tuple[int | None, ...] = ()
    """Of the lists around them, where all rows agree."""
    sizes: tuple[NDArray[np.int64], ...] = ()
    """The same in each row."""
    is_flat: bool = False
    """Whether those lists are ragged, so that the values are stored along one axis."""

    def holding(self, dtype: str, items: NDArray[Any] | Pieces, unit: str = "") -> Values:
        is_flat = self.is_flat and len(self.lengths) > 1
        feature = Feature.of(dtype, (None,) if is_flat else self.lengths)
        shapes = np.stack(self.sizes, axis=1) if feature.has_shape_key else None
        return Values(feature.model_copy(update={"unit": unit}), items, self.starts, shapes)

    def within(self, lists: ColumnType, items: Items) -> "_Slots":
        sizes = np.full(len(self.starts) - 1, lists.length or 0)
        has_a_list = np.diff(self.starts) > 0
        is_constant = isinstance(items.lengths, int)
        sizes[has_a_list] = (
            items.lengths if is_constant else np.take(items.lengths, self.starts[:-1][has_a_list])
        )
        is_flat = self.is_flat or lists.holds_ragged_lists
        return _Slots(
            items.starts_of(self.starts),
            (*self.lengths, lists.length),
            (*self.sizes, sizes),
            is_flat,
        )


def feature_name(path: str, leaf: ColumnType) -> str:
    """Hugging Face keeps an image as a struct of its bytes and its file's name."""
    return path.removesuffix("/bytes") if leaf.meaning in (IMAGE, MASK) else path


def _own_dtype(leaf: ColumnType) -> str:
    if leaf.meaning in COMPLEX:
        return leaf.meaning
    if leaf.kind == UNKNOWN or pa.types.is_large_string(leaf.type):
        return "text"
    if is_binary(leaf.type):
        return IMAGE if leaf.meaning in (IMAGE, MASK) else "bytes"
    return dtype_of(leaf.type).name


def _exactly(numbers: NDArray[Any], dtype: str) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Also returns which numbers the type does not hold."""
    with np.errstate(all="ignore"):
        cast = numbers.astype(dtype)
        is_altered = (cast.astype(numbers.dtype) != numbers) | ((cast < 0) != (numbers < 0))
    if cast.dtype.kind == "f" and numbers.dtype.kind in "iu":
        # The greatest whole numbers round up to a float that some processors cast back to them.
        is_altered |= cast >= float(np.iinfo(numbers.dtype).max + 1)
    return cast, is_altered & ~(np.isnan(numbers) & np.isnan(cast))


@dataclass
class Layout:
    """How a dataset's columns are stored."""

    types: ColumnType
    declared: Mapping[str, Feature] = field(default_factory=dict)

    def features_of(self, rows: Rows) -> Iterator[Stored]:
        """Adds a fault for each row that has a value which its feature does not hold."""
        slots = _Slots(np.arange(rows.count + 1))
        for name, column in self.types.parts.items():
            yield from self._stored(name, name, column, rows.columns.get(name), slots, rows.faults)

    def _stored(
        self,
        path: str,
        level: str,
        column: ColumnType,
        array: Any,
        slots: _Slots,
        faults: dict[int, str],
    ) -> Iterator[Stored]:
        """`level` is as the path, with a part for each list. `array` is None if all are null."""
        count = int(slots.starts[-1])
        if array is not None and (pa.types.is_null(array.type) or not count):
            array = None
        is_null = np.ones(count, bool) if array is None else nulls_of(array)
        is_an_image = column.kind == STRUCT and column.parts.get("bytes", column).meaning in (
            IMAGE,
            MASK,
        )
        if column.has_nulls and not is_an_image:
            yield Stored(feature_name(level, column) + NULL_SUFFIX, slots.holding("bool", is_null))
        if column.kind == STRUCT:
            fields = (
                {}
                if array is None
                else dict(zip(array.type.names, map(plain, array.flatten()), strict=True))
            )
            for name, part in column.parts.items():
                yield from self._stored(
                    f"{path}/{name}", f"{level}/{name}", part, fields.get(name), slots, faults
                )
        elif column.kind == LIST:
            items = Items(None, 0) if array is None else Items.of(array)
            if slots.is_flat:
                lengths = np.broadcast_to(items.lengths, count).astype(np.int64)
                yield Stored(level + _LENGTH_SUFFIX, slots.holding("int64", lengths))
            inner = slots.within(column, items)
            yield from self._stored(
                path, f"{level}/{ITEMS}", column.parts[ITEMS], items.values, inner, faults
            )
        else:
            name = feature_name(path, column)
            yield Stored(
                name, self._values(name, column, array, is_null, slots, faults), column, is_null
            )

    def _values(
        self,
        name: str,
        leaf: ColumnType,
        array: Any,
        is_null: NDArray[np.bool_],
        slots: _Slots,
        faults: dict[int, str],
    ) -> Values:
        dtype = self.declared[name].dtype if name in self.declared else _own_dtype(leaf)
        if dtype in STRINGS and array is None:
            return slots.holding(
                dtype, Pieces(np.zeros(0, np.uint8), np.zeros(len(is_null) + 1, np.int64))
            )
        if dtype in STRINGS:
            return slots.holding(dtype, Pieces.of(_as_strings(name, array, dtype, slots, faults)))
        is_a_time = leaf.type is not None and pa.types.is_temporal(leaf.type)
        if array is None:
            numbers = np.zeros(len(is_null), dtype)
        elif leaf.meaning in COMPLEX:
            numbers = np.zeros(len(is_null), dtype)
            pieces = Pieces.of(array)
            numbers[~is_null] = pieces.data.view(f"c{pieces.sizes.max(initial=8)}")
        else:
            numbers = as_numpy(
                _in_its_unit(name, array, leaf, slots, faults) if is_a_time else array
            )
        if numbers.dtype != dtype:
            given, (numbers, is_altered) = numbers, _exactly(numbers, dtype)
            altered = np.flatnonzero(is_altered)
            for row, value in zip(
                rows_of(altered, slots.starts).tolist(), given[altered].tolist(), strict=True
            ):
                faults[row] = (
                    f"its {name} has the number {value}, which {dtype} does not hold exactly."
                )
        if numbers.dtype.kind in "fc" and is_null.any():
            numbers = np.where(is_null, np.nan, numbers).astype(dtype)
        return slots.holding(dtype, numbers, str(leaf.type) if is_a_time else "")


def _cast_or_fault(array: Any, kind: Any, slots: _Slots, faults: dict[int, str], fault: str) -> Any:
    try:
        return array.cast(kind)
    except pa.ArrowInvalid:
        for slot in range(len(array)):
            try:
                array.slice(slot, 1).cast(kind)
            except pa.ArrowInvalid:
                faults[int(rows_of(np.array(slot), slots.starts))] = fault
    return array.cast(kind, safe=False)


def _as_strings(name: str, array: Any, dtype: str, slots: _Slots, faults: dict[int, str]) -> Any:
    if dtype != "text" and is_binary(array.type):
        return array
    return _cast_or_fault(array, pa.large_string(), slots, faults, f"its {name} is not UTF-8 text.")


def _in_its_unit(
    name: str, array: Any, leaf: ColumnType, slots: _Slots, faults: dict[int, str]
) -> Any:
    """One file may count a time in seconds, and another in nanoseconds."""
    return _cast_or_fault(array, leaf.type, slots, faults, f"its {name} does not fit {leaf.type}.")


def layout_of(types: ColumnType, declarations: Mapping[str, str], masks: Collection[str]) -> Layout:
    """Raises unless the flags name columns that can be what they say."""
    leaves = {feature_name(path, leaf): leaf for path, leaf in types.leaves()}
    declared = {name: Feature.parse(text) for name, text in declarations.items()}
    for flag, names in ("--features", declared), ("--mask_columns", masks):
        for name in (name for name in names if name not in leaves):
            raise UsageError(
                f"{flag}: the rows have no column '{name}'.{did_you_mean(name, leaves)}"
            )
    for name, dtype in (
        {name: each.dtype for name, each in declared.items()} | dict.fromkeys(masks, IMAGE)
    ).items():
        leaf, own = leaves[name], _own_dtype(leaves[name])
        is_possible = dtype in (own, "text") or (own in STRINGS) == (dtype in STRINGS)
        if leaf.kind != UNKNOWN and (not is_possible or (own in COMPLEX and dtype != own)):
            raise UsageError(f"--features: the column '{name}' holds {own}, which is no {dtype}.")
        if name in masks:
            leaf.meaning = MASK
    return Layout(types, declared)
