"""Python's values and NumPy's arrays as columns. A value that would not be exact is a fault.

Arrow's own inference makes floats of large whole numbers, and fails a whole batch for one value.
"""

import contextlib
import datetime
import decimal
import functools
import itertools
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recordmill.formats.columns.arrow import Pieces, as_arrow, nested, offsets_of, rows_of
from recordmill.formats.columns.rows import IMAGE, MASK, Rows
from recordmill.formats.images.encoded import EncodedImage
from recordmill.schemas.description import NUMBERS

Faults = dict[int, str]
_NULL, _NUMBER, _LIST = "null", "a number", "a list"
# Each field takes room in every row, so keys that are data, as in a count of words, must not pass.
_MOST_FIELDS = 1000
_MOST_COLUMNS = 100_000
_MOST_DEPTH = 32
_FAMILIES: list[tuple[Any, str]] = [
    (type(None), _NULL),
    (bool | np.bool_, "true or false"),
    (datetime.timedelta | np.timedelta64, "a duration"),
    (int | float | complex | np.number, _NUMBER),
    (str, "text"),
    (bytes | bytearray | memoryview, "bytes"),
    (EncodedImage, "an image"),
    (Mapping, "a dict"),
    (list | tuple | range | np.ndarray, _LIST),
    (datetime.datetime | np.datetime64, "a date with a time"),
    (datetime.date, "a date"),
    (datetime.time, "a time"),
    (decimal.Decimal, "a decimal"),
]
_KNOWN = {family for _, family in _FAMILIES}


class Unstorable(ValueError):
    """A whole column that no record can hold. The message goes on from the column's name."""


@functools.cache
def _family(kind: type) -> str:
    pandas = sys.modules.get("pandas")
    if pandas and kind in (type(pandas.NA), type(pandas.NaT)):
        return _NULL
    return next((name for base, name in _FAMILIES if issubclass(kind, base)), f"a {kind.__name__}")


def _commonest(kinds: Iterable[Any]) -> Any:
    return Counter(kinds).most_common(1)[0][0]


def _flat_column(values: NDArray[Any], path: str, meanings: dict[str, str]) -> tuple[Any, Faults]:
    kind, dtype = values.dtype.kind, values.dtype
    if np.ma.is_masked(values) and not dtype.names:
        column, faults = _flat_column(np.ma.getdata(values), path, meanings)
        places = pa.array(np.arange(len(values)), mask=np.ma.getmaskarray(values))
        return column.take(places), faults
    if dtype.names:
        parts = {
            name: column_of_array(values[name], f"{path}/{name}", meanings) for name in dtype.names
        }
        return _struct(parts, len(values))
    if kind == "c" and dtype.name in NUMBERS:
        meanings[path] = dtype.name
        data = pa.py_buffer(np.ascontiguousarray(values, dtype.newbyteorder("=")))
        column = pa.Array.from_buffers(pa.binary(dtype.itemsize), len(values), [None, data])
        return column.cast(pa.large_binary()), {}
    if dtype.name in NUMBERS:
        return as_arrow(np.asarray(values)), {}
    if kind in "mM" and np.datetime_data(dtype) in [(unit, 1) for unit in ("s", "ms", "us", "ns")]:
        return pa.array(np.asarray(values, dtype.newbyteorder("="))), {}
    if kind in "mM" and np.datetime_data(dtype)[0] in "DWhm":
        is_a_date = dtype == np.dtype("datetime64[D]")
        return pa.array(values if is_a_date else values.astype(f"{kind}8[s]")), {}
    if kind in "OSTUV":
        return column_of(values.tolist(), path, meanings)
    raise Unstorable(f"'{path}' has the type {dtype}, which a record cannot hold")


def column_of_array(array: NDArray[Any], path: str, meanings: dict[str, str]) -> tuple[Any, Faults]:
    """Its first axis is the rows. Enters in `meanings` what Arrow's types do not say."""
    values, faults = _flat_column(array.reshape(-1), path, meanings)
    per_row = array.size // max(len(array), 1)
    return nested(values, array.shape), {at // per_row: fault for at, fault in faults.items()}


def _struct(
    parts: Mapping[str, tuple[Any, Faults]], count: int, is_null: Any = None
) -> tuple[Any, Faults]:
    faults = {at: fault for _, own in parts.values() for at, fault in own.items()}
    if not parts:
        return pa.array(
            [None if is_null and is_null[at].as_py() else {} for at in range(count)]
        ), {}
    columns = [column for column, _ in parts.values()]
    return pa.StructArray.from_arrays(columns, list(parts), mask=is_null), faults


def _number_type(numbers: Sequence[Any]) -> np.dtype[Any]:
    kinds = set(map(type, numbers))
    if all(issubclass(kind, np.number) for kind in kinds):
        return np.result_type(*kinds)
    if any(issubclass(kind, complex | np.complexfloating) for kind in kinds):
        return np.dtype(np.complex128)
    if any(issubclass(kind, float | np.floating) for kind in kinds):
        return np.dtype(np.float64)
    is_unsigned = min(numbers) >= 0 and any(2**63 <= number < 2**64 for number in numbers)
    return np.dtype(np.uint64 if is_unsigned else np.int64)


def _holds(dtype: np.dtype[Any], number: Any) -> bool:
    if not isinstance(number, int | np.integer):
        return True
    whole = int(number)
    if dtype.kind in "iu":
        return bool(np.iinfo(dtype).min <= whole <= np.iinfo(dtype).max)
    return abs(whole) < 2**1023 and int(float(whole)) == whole


def _numbers(values: list[Any], path: str, meanings: dict[str, str]) -> tuple[Any, Faults]:
    present = [each for each in values if each is not None]
    dtype, kinds, faults = _number_type(present), set(map(type, present)), Faults()
    is_safe = len(kinds) == 1 and (
        kinds != {int} or -(2**63) <= min(present) <= max(present) < 2**63
    )
    for at, number in enumerate(() if is_safe else values):
        if not _holds(dtype, number):
            faults[at] = f"its {path} has the number {number}, which {dtype} does not hold exactly."
            values[at] = None
    array = np.array([0 if each is None else each for each in values], dtype)
    masked = np.ma.masked_array(array, [each is None for each in values])
    return _flat_column(masked, path, meanings)[0], faults


def _texts(values: list[Any], path: str) -> tuple[Any, Faults]:
    faults = Faults()
    for at, text in enumerate(values):
        if text and not text.isascii() and text.encode(errors="replace").decode() != text:
            faults[at], values[at] = f"its {path} is not UTF-8 text.", None
    return pa.array(values, pa.large_string()), faults


def _dicts(values: list[Any], path: str, meanings: dict[str, str]) -> dict[str, tuple[Any, Faults]]:
    names = dict.fromkeys(itertools.chain.from_iterable(filter(None, values)))
    if len(names) > (_MOST_FIELDS if path else _MOST_COLUMNS):
        raise Unstorable(f"'{path}' has {len(names):,} different keys, and each would be a feature")
    parts = {}
    for name in names:
        own = [each.get(name) if each else None for each in values]
        if str(name) in parts or not isinstance(name, str | int):
            raise Unstorable(f"'{path}' has the key {name!r}, which is no name for a feature")
        parts[str(name)] = column_of(own, f"{path}/{name}" if path else str(name), meanings)
    return parts


def _arrays(values: list[Any], path: str, meanings: dict[str, str]) -> tuple[Any, Faults]:
    """Takes NumPy's arrays, and rejects those of another type or number of axes than most."""
    present = [each for each in values if each is not None]
    rank = _commonest(each.ndim for each in present)
    dtype = _commonest(each.dtype.name for each in [e for e in present if e.size] or present)
    faults = Faults()
    for at, array in enumerate(values):
        if array is not None and (array.ndim != rank or (array.size and array.dtype.name != dtype)):
            found = f"{array.dtype.name} of shape {array.shape}"
            faults[at] = f"its {path} is {found}, where most rows have {dtype} with {rank} axes."
            values[at] = None
    present = [each.astype(dtype, copy=False) for each in values if each is not None]
    if not present:
        return pa.nulls(len(values)), faults
    join = np.ma.concatenate if any(map(np.ma.isMaskedArray, present)) else np.concatenate
    column, _ = _flat_column(join([each.reshape(-1) for each in present]), path, meanings)
    shapes = np.array([(0,) * rank if each is None else each.shape for each in values])
    for axis in range(rank - 1, -1, -1):
        sizes = {each.shape[axis] for each in present}
        if axis and len(sizes) == 1 and all(sizes):
            column = pa.FixedSizeListArray.from_arrays(column, sizes.pop())
            continue
        lengths = shapes[:, axis].repeat(shapes[:, :axis].prod(axis=1))
        is_null = pa.array([each is None for each in values]) if axis == 0 else None
        column = pa.LargeListArray.from_arrays(as_arrow(offsets_of(lengths)), column, mask=is_null)
    return column, faults


def _lists(
    values: list[Any], path: str, meanings: dict[str, str], depth: int
) -> tuple[Any, Faults]:
    present = [each for each in values if each is not None]
    if all(isinstance(each, np.ndarray) and each.dtype.name in NUMBERS for each in present):
        return _arrays(values, path, meanings)
    offsets = offsets_of(np.array([0 if each is None else len(each) for each in values]))
    items, faults = column_of(list(itertools.chain(*present)), path, meanings, depth + 1)
    is_null = pa.array([each is None for each in values])
    column = pa.LargeListArray.from_arrays(as_arrow(offsets), items, mask=is_null)
    rows = rows_of(np.array(list(faults), np.int64), offsets).tolist()
    return column, dict(zip(rows, faults.values(), strict=True))


def _times(values: list[Any], path: str, meanings: dict[str, str]) -> tuple[Any, Faults]:
    present = [each for each in values if each is not None]
    if all(isinstance(each, np.generic) for each in present):
        dtype = np.result_type(*{each.dtype for each in present})
        return _flat_column(np.array(values, dtype), path, meanings)
    faults, has_a_zone = Faults(), _commonest(bool(getattr(e, "tzinfo", None)) for e in present)
    for at, time in enumerate(values):
        has_own_zone = bool(getattr(time, "tzinfo", None))
        if time is not None and (has_own_zone != has_a_zone or isinstance(time, np.generic)):
            faults[at], values[at] = f"its {path} differs from most in having a time zone.", None
        elif has_own_zone and isinstance(time, datetime.time):
            faults[at], values[at] = f"its {path} is a time of day with a time zone.", None
    kind = pa.infer_type(values)
    # Those of pandas are finer than Python's.
    is_fine = any(getattr(each, "nanosecond", getattr(each, "nanoseconds", 0)) for each in present)
    if pa.types.is_timestamp(kind):
        kind = pa.timestamp("ns" if is_fine else "us", "UTC" if has_a_zone else None)
    elif pa.types.is_duration(kind) and is_fine:
        kind = pa.duration("ns")
    return pa.array(values, kind), faults


def _of_one_family(
    values: list[Any], family: str, path: str, meanings: dict[str, str], depth: int
) -> tuple[Any, Faults]:
    if family == _NULL:
        return pa.nulls(len(values)), {}
    if family == _NUMBER:
        return _numbers(values, path, meanings)
    if family == "true or false":
        return pa.array(values, pa.bool_()), {}
    if family in ("text", "a decimal"):
        return _texts([None if each is None else str(each) for each in values], path)
    if family == "an image":
        meanings[path] = MASK if any(each and each.is_mask for each in values) else IMAGE
        values = [each and each.data for each in values]
    if family in ("bytes", "an image"):
        # Arrow's own way grows its buffer step by step, and copies large values many times.
        joined = Pieces.of_list([bytes(each or b"") for each in values]).to_arrow()
        if any(each is None for each in values):
            joined = pc.if_else(as_arrow(np.array([each is None for each in values])), None, joined)
        return joined, {}
    if depth + path.count("/") > _MOST_DEPTH:
        raise Unstorable(f"'{path[:80]}' is nested over {_MOST_DEPTH} deep")
    if family == "a dict":
        is_null = pa.array([each is None for each in values])
        return _struct(_dicts(values, path, meanings), len(values), is_null)
    if family == _LIST:
        return _lists(values, path, meanings, depth)
    return _times(values, path, meanings)


def column_of(
    values: Sequence[Any], path: str, meanings: dict[str, str], depth: int = 0
) -> tuple[Any, Faults]:
    """Takes the kind of value that most rows have. The other rows get faults."""
    values, faults = list(values), Faults()
    families = {kind: _family(kind) for kind in set(map(type, values))}
    usable = set(families.values()) & _KNOWN - {_NULL}
    family = min(usable, default=_NULL)
    if len(usable) > 1:
        family = _commonest(own for each in values if (own := families[type(each)]) in usable)
    if any(own != family and kind is not type(None) for kind, own in families.items()):
        for at, own in enumerate([families[type(each)] for each in values]):
            if own not in _KNOWN:
                faults[at] = f"its {path} is {own}, which a record cannot hold."
            elif own not in (family, _NULL):
                faults[at] = f"its {path} is {own}, where most rows have {family}."
            if own != family:
                values[at] = None
    elif family == _NULL:
        return pa.nulls(len(values)), {}
    column, more_faults = _of_one_family(values, family, path, meanings, depth)
    return column, more_faults | faults


def rows_of_dicts(records: Sequence[Mapping[str, Any] | str]) -> Rows:
    """In the place of a row that could not be read, `records` has its fault."""
    rows = Rows({}, len(records))
    dicts = [None if isinstance(each, str) else each for each in records]
    for name, (column, faults) in _dicts(dicts, "", rows.meanings).items():
        rows.columns[name] = column
        rows.faults |= faults
    rows.faults |= {at: each for at, each in enumerate(records) if isinstance(each, str)}
    return rows


def rows_for_a_function(records: Sequence[Mapping[str, Any] | str]) -> Rows:
    """As `rows_of_dicts`, but any values will do, since the function gets the dicts themselves.

    The columns then serve only to name, group and compare the rows.
    """
    dicts = [{} if isinstance(each, str) else each for each in records]
    faults = {at: each for at, each in enumerate(records) if isinstance(each, str)}
    rows = Rows({}, len(records), faults, originals=dicts)
    for name in dict.fromkeys(itertools.chain.from_iterable(dicts)):
        values, unfit = [each.get(name) for each in dicts], {0: ""}
        with contextlib.suppress(Unstorable):
            rows.columns[name], unfit = column_of(values, name, rows.meanings)
        if unfit:
            with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
                spelt = [
                    each if each is None or type(each) is str else ascii(each) for each in values
                ]
            rows.columns[name], unfit = _texts(spelt, name)
            rows.faults = unfit | rows.faults
    return rows
