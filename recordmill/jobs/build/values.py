"""What a converter may yield, as arrays that have lost nothing."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from recordmill.formats.tfrecord.framing import Bytes
from recordmill.schemas.description import NUMBERS, STRINGS

_PYTHON_NUMBERS = (bool, int, float, complex)


@dataclass(frozen=True, repr=False)
class EncodedImage:
    """An image file's bytes, such as `EncodedImage(sample.read_bytes())`.

    They are checked, and stored as they are if TensorFlow decodes them rightly, or else as lossless
    PNG. Readers get the pixels.
    """

    data: bytes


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
    wanted = ["bool"] if kinds == {bool} else ["int64", "uint64"]
    wanted = ["complex128"] if complex in kinds else ["float64"] if float in kinds else wanted
    for dtype in wanted:
        with contextlib.suppress(OverflowError):
            if len(kinds) == 1:
                return Value(dtype, objects.astype(dtype), True)
            if (array := _exactly(objects, dtype)) is not None:
                return Value(dtype, array, True)
    raise Unfit("has numbers that no one type holds exactly")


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
    if kind := _string_kind(value):
        (array := np.empty((), object))[()] = bytes(value) if kind == "bytes" else value
        return Value(kind, array)
    if type(value) in _PYTHON_NUMBERS:
        dtype, array, _ = _plain_numbers([value])
        return Value(dtype, array.reshape(()), True)
    if isinstance(value, list | tuple | range):
        return _stacked(value)
    if isinstance(value, np.ma.MaskedArray):
        raise Unfit("is a masked array, whose mask would be lost; yield that as a feature too")
    if not hasattr(value, "__array__") and not hasattr(value, "__array_interface__"):
        if isinstance(value, int | float):
            return as_value(int(value) if isinstance(value, int) else float(value))
        raise Unfit("is None" if value is None else f"is a {type(value).__name__}")
    array = np.asarray(value)
    if array.dtype.kind in "OSTU":
        if not array.size:
            return Value(
                {"O": "", "S": "bytes"}.get(array.dtype.kind, "text"), array.astype(object)
            )
        return as_value(array.tolist())
    if array.dtype.name not in NUMBERS:
        raise Unfit(f"is an array of {array.dtype}, which TensorFlow cannot parse")
    return Value(array.dtype.name, array)
