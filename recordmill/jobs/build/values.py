"""What a converter may yield, as arrays that have lost nothing."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from recordmill.formats.images.encoded import EncodedImage
from recordmill.formats.tfrecord.framing import Bytes
from recordmill.jobs.build.columns import columns_of, whole_array
from recordmill.schemas.description import NUMBERS, STRINGS

_PYTHON_NUMBERS = (bool, int, float, complex)
_MISSING = (
    "has null or masked values, which a record cannot hold. Fill them, and yield where they were "
    "as a feature of its own"
)


class Unfit(ValueError):
    """A value that no record can hold. The message goes on from the feature's name."""


class Value(NamedTuple):
    dtype: str
    """Empty for an empty list, which suits any."""
    array: NDArray[Any]
    is_plain: bool = False
    """Whether it is made of Python's numbers, whose type says little about their width."""

    def as_dtype(self, dtype: str) -> NDArray[Any] | None:
        """Returns None unless it has that type, or is plain numbers which that holds exactly."""
        if not self.dtype:
            return self.array.astype(object if dtype in STRINGS else dtype)
        if self.dtype == dtype:
            return self.array
        if not self.is_plain or dtype in STRINGS or "bool" in (dtype, self.dtype):
            return None
        return _exactly(self.array, dtype) if _RANKS[dtype[0]] >= _RANKS[self.dtype[0]] else None


# A whole number may become a float, but a float stays one even if it happens to be whole.
_RANKS = {"i": 0, "u": 0, "f": 1, "c": 2}


def _exactly(array: NDArray[Any], dtype: Any) -> NDArray[Any] | None:
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    # As objects, since Python compares a whole number with a float exactly and NumPy does not.
    return (
        cast if np.all((cast.astype(object) == array.astype(object)) | (array != array)) else None
    )


def _string_kind(item: Any) -> str | None:
    if isinstance(item, str):
        return "text"
    return (
        "image" if isinstance(item, EncodedImage) else "bytes" if isinstance(item, Bytes) else None
    )


def _plain_numbers(items: Sequence[Any]) -> Value:
    objects = np.array(items, object)
    kinds = set(map(type, items))
    if complex in kinds:
        wanted = ["complex128"]
    elif float in kinds:
        wanted = ["float64"]
    else:
        wanted = ["bool"] if kinds == {bool} else ["int64", "uint64"]
    for dtype in wanted:
        with contextlib.suppress(OverflowError):
            # NumPy 1 wraps a negative number into uint64, where NumPy 2 raises.
            is_safe = len(kinds) == 1 and dtype != "uint64"
            array = objects.astype(dtype) if is_safe else _exactly(objects, dtype)
            if array is not None:
                return Value(dtype, array, True)
    if len(items) == 1:
        raise Unfit("is a whole number that takes more than 64 bits")
    raise Unfit("has numbers that no one type holds exactly")


def _table(columns: Sequence[Any]) -> Value:
    """Returns (rows, columns), in a type that holds every column exactly."""
    values = list(map(as_value, columns))
    dtypes = {each.dtype for each in values}
    if len(dtypes) < 2 or not dtypes <= set(NUMBERS):
        dtype, array, _ = _stacked(columns)
        return Value(dtype, array.swapaxes(0, 1) if columns else array)
    wanted = [np.result_type(*dtypes).name]
    if wanted == ["float64"] and all(each.array.dtype.kind in "biu" for each in values):
        wanted = ["int64", "uint64"]
    for dtype in wanted:
        arrays = [_exactly(each.array, dtype) for each in values]
        if all(each is not None for each in arrays):
            return Value(dtype, np.stack(cast(Any, arrays), axis=1))
    raise Unfit(
        f"is a table of {' and '.join(sorted(dtypes))}, which no one type holds exactly. Yield "
        "each column as a feature of its own"
    )


def _stacked(items: Sequence[Any]) -> Value:
    if not items:
        return Value("", np.empty(0))
    if all(type(item) in _PYTHON_NUMBERS for item in items):
        return _plain_numbers(items)
    values = list(map(as_value, items))
    if len({each.array.shape for each in values}) > 1:
        raise Unfit("is a list whose items differ in shape, so it is no array")
    # An array's own type comes first, and then the widest of the plain numbers.
    first = max(
        values,
        key=lambda each: (bool(each.dtype), not each.is_plain, _RANKS.get(each.dtype[:1], 0)),
    )
    arrays = [each.as_dtype(first.dtype) if first.dtype else each.array for each in values]
    if any(each is None for each in arrays):
        raise Unfit(f"is a list that mixes {' and '.join(sorted({each.dtype for each in values}))}")
    return Value(first.dtype, np.stack(cast(Any, arrays)), first.is_plain)


def as_value(value: Any) -> Value:
    kind = _string_kind(value)
    if kind:
        (array := np.empty((), object))[()] = bytes(value) if kind == "bytes" else value
        return Value(kind, array)
    if type(value) in _PYTHON_NUMBERS:
        dtype, array, _ = _plain_numbers([value])
        return Value(dtype, array.reshape(()), True)
    if isinstance(value, list | tuple | range):
        return _stacked(value)
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return _from_array(np.asarray(value))
    if hasattr(value, "as_py") and hasattr(value, "type"):
        return _from_arrow_scalar(value)
    columns = columns_of(value)
    if columns is not None:
        return _table(columns)
    if not hasattr(value, "__array__") and not hasattr(value, "__array_interface__"):
        if isinstance(value, int | float):
            return as_value(int(value) if isinstance(value, int) else float(value))
        raise Unfit("is None" if value is None else f"is a {type(value).__name__}")
    whole = whole_array(value)
    if whole is None:
        raise Unfit(_MISSING)
    return _from_array(whole)


def _from_arrow_scalar(scalar: Any) -> Value:
    import pyarrow

    column = as_value(pyarrow.repeat(scalar, 1))
    return Value(column.dtype, column.array[0, ...], column.is_plain)


def _from_array(array: NDArray[Any]) -> Value:
    if array.dtype.kind in "OSTU":
        if not array.size:
            return Value(
                {"O": "", "S": "bytes"}.get(array.dtype.kind, "text"), array.astype(object)
            )
        return as_value(array.tolist())
    if array.dtype.name not in NUMBERS:
        raise Unfit(f"is an array of {array.dtype}, which TensorFlow cannot parse")
    return Value(array.dtype.name, array)
