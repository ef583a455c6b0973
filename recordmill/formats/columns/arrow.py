"""Between Arrow's arrays and NumPy's, mostly without a copy, and Arrow's many types as a few."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recordmill.keys import Places

Offsets = NDArray[np.int64]
"""Where each item starts, and then where the last one ends."""

_TEXT = pa.types.is_string, pa.types.is_string_view
_BYTES = pa.types.is_binary, pa.types.is_binary_view, pa.types.is_fixed_size_binary
_LIST_VIEWS = pa.types.is_list_view, pa.types.is_large_list_view


def _tensors_as_lists(tensors: Any) -> Any:
    if tensors.type.permutation and tensors.type.permutation != sorted(tensors.type.permutation):
        values = np.ascontiguousarray(tensors.to_numpy_ndarray())
        return nested(as_arrow(values.ravel()), values.shape)
    storage = tensors.storage
    size = storage.type.list_size
    values = storage.values.slice(storage.offset * size, len(storage) * size)
    return nested(values, (len(storage), *tensors.type.shape), storage.is_null())


def plain(array: Any) -> Any:
    """Returns the same values in one piece, and in the usual type of their kind.

    Text and bytes are large ones, categories and decimals are text, and a map is a list of structs.
    What a list or a struct holds is left as it is.
    """
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    kind = array.type
    if isinstance(kind, pa.FixedShapeTensorType):
        return _tensors_as_lists(array)
    if isinstance(kind, pa.BaseExtensionType):
        return plain(array.storage)
    if pa.types.is_dictionary(kind):
        return plain(array.dictionary).take(array.indices)
    if pa.types.is_run_end_encoded(kind):
        return plain(pc.run_end_decode(array))
    if pa.types.is_decimal(kind) or any(is_such(kind) for is_such in _TEXT):
        return array.cast(pa.large_string())
    if any(is_such(kind) for is_such in _BYTES):
        return array.cast(pa.large_binary())
    if pa.types.is_map(kind):
        return array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
    if any(is_such(kind) for is_such in _LIST_VIEWS):
        offsets = as_arrow(offsets_of(as_numpy(array.value_lengths())))
        return pa.LargeListArray.from_arrays(offsets, array.flatten(), mask=array.is_null())
    return array


def is_list(kind: Any) -> bool:
    return bool(
        pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    )


def is_binary(kind: Any) -> bool:
    """Tells of a plain type whether it is text or bytes."""
    return bool(pa.types.is_large_string(kind) or pa.types.is_large_binary(kind))


def dtype_of(kind: Any) -> np.dtype[Any]:
    """For numbers. Times and dates are whole numbers."""
    if pa.types.is_boolean(kind):
        return np.dtype(bool)
    letter = "f" if pa.types.is_floating(kind) else "i"
    if pa.types.is_unsigned_integer(kind):
        letter = "u"
    return np.dtype(f"{letter}{kind.bit_width // 8}")


def as_numpy(array: Any) -> NDArray[Any]:
    """For numbers. A null becomes zero. Arrow's own method would import pandas."""
    if pa.types.is_boolean(array.type):
        return as_numpy(array.cast(pa.uint8())).view(bool)
    dtype = dtype_of(array.type)
    if not len(array):
        return np.zeros(0, dtype)
    values = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
    return np.where(nulls_of(array), dtype.type(0), values) if array.null_count else values


def nulls_of(array: Any) -> NDArray[np.bool_]:
    return as_numpy(array.is_null()) if array.null_count else np.zeros(len(array), bool)


def as_arrow(values: NDArray[Any]) -> Any:
    """For numbers with one axis."""
    if values.dtype == bool:
        return as_arrow(values.view(np.uint8)).cast(pa.bool_())
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    kind = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])


def nested(values: Any, shape: tuple[int, ...], is_null: Any = None) -> Any:
    """Returns flat values as a column of `shape[0]` arrays."""
    for axis in range(len(shape) - 1, 0, -1):
        count, mask = int(np.prod(shape[:axis])), is_null if axis == 1 else None
        if shape[axis]:
            values = pa.FixedSizeListArray.from_arrays(values, shape[axis], mask=mask)
        else:
            offsets = as_arrow(np.zeros(count + 1, np.int64))
            values = pa.LargeListArray.from_arrays(offsets, values, mask=mask)
    return values


def offsets_of(lengths: NDArray[Any]) -> Offsets:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def rows_of(slots: Places, starts: Offsets) -> Places:
    """Returns the row of each of these slots."""
    return starts.searchsorted(slots, "right") - 1


class Items(NamedTuple):
    """What some lists hold. A null list is empty."""

    values: Any
    lengths: NDArray[np.int64] | int
    """Of each list, or of all."""

    @classmethod
    def of(cls, lists: Any) -> "Items":
        if pa.types.is_fixed_size_list(lists.type) and not lists.null_count:
            return cls(plain(lists.flatten()), lists.type.list_size)
        lengths = as_numpy(pc.list_value_length(lists)).astype(np.int64)
        is_constant = len(lengths) and (lengths == lengths[0]).all()
        return cls(plain(lists.flatten()), int(lengths[0]) if is_constant else lengths)

    def starts_of(self, starts: Offsets) -> Offsets:
        """From where each row's lists start, returns where its values do."""
        if isinstance(self.lengths, int):
            return starts * self.lengths
        return offsets_of(self.lengths)[starts]

    def ragged_rows(self, starts: Offsets) -> Places:
        """Returns the rows whose lists differ in length."""
        if isinstance(self.lengths, int) or np.diff(starts).max() < 2:
            return np.zeros(0, np.int64)
        changes = np.flatnonzero(np.diff(self.lengths)) + 1
        rows = rows_of(changes, starts)
        return np.unique(rows[starts[rows] != changes])


class Pieces(NamedTuple):
    """Runs of bytes."""

    data: NDArray[np.uint8]
    offsets: Offsets

    @classmethod
    def of(cls, array: Any) -> "Pieces":
        """For plain text or bytes. A null is empty."""
        if not len(array):
            return cls(np.zeros(0, np.uint8), np.zeros(1, np.int64))
        if array.null_count:
            array = array.cast(pa.large_binary()).fill_null(b"")
        _, offsets, data = array.buffers()
        own = np.frombuffer(offsets, np.int64, len(array) + 1, array.offset * 8)
        return cls(np.frombuffer(data or b"", np.uint8)[own[0] : own[-1]], own - own[0])

    @classmethod
    def of_numbers(cls, values: NDArray[Any], starts: Offsets) -> "Pieces":
        return cls(np.ascontiguousarray(values).view(np.uint8), starts * values.itemsize)

    @classmethod
    def of_list(cls, items: list[bytes]) -> "Pieces":
        sizes = np.fromiter(map(len, items), np.int64, len(items))
        return cls(np.frombuffer(b"".join(items), np.uint8), offsets_of(sizes))

    @property
    def sizes(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    def item(self, at: int) -> bytes:
        return self.data[self.offsets[at] : self.offsets[at + 1]].tobytes()

    def to_arrow(self) -> Any:
        buffers = [None, pa.py_buffer(np.ascontiguousarray(self.offsets)), pa.py_buffer(self.data)]
        return pa.Array.from_buffers(pa.large_binary(), len(self.offsets) - 1, buffers)


def texts(items: list[str]) -> Any:
    return Pieces.of_list([item.encode() for item in items]).to_arrow().view(pa.large_string())


class Coded(NamedTuple):
    """A column of texts that repeat."""

    numbers: Places
    names: list[str]

    @classmethod
    def of(cls, categories: Any) -> "Coded":
        return cls(as_numpy(categories.indices), categories.dictionary.to_pylist())

    @classmethod
    def constant(cls, name: str, count: int) -> "Coded":
        return cls(np.zeros(count, np.int32), [name])

    def at(self, places: Places | NDArray[np.bool_] | slice) -> "Coded":
        return Coded(self.numbers[places], self.names)

    def mapped(self, value_of: Callable[[str], Any], dtype: Any) -> NDArray[Any]:
        """Calls the function once for each name."""
        return np.array(list(map(value_of, self.names)), dtype)[self.numbers]

    def in_order(self) -> "Coded":
        """Returns the same texts, with only the names that occur, sorted."""
        used = np.flatnonzero(np.bincount(self.numbers, minlength=len(self.names))).tolist()
        used.sort(key=self.names.__getitem__)
        renumbered = np.zeros(len(self.names), np.int32)
        renumbered[used] = np.arange(len(used))
        return Coded(renumbered[self.numbers], [self.names[at] for at in used])

    def to_arrow(self) -> Any:
        indices = as_arrow(self.numbers.astype(np.int32, copy=False))
        return pa.DictionaryArray.from_arrays(
            indices, texts(self.names).cast(pa.string()), safe=False
        )


def compacted(categories: Any) -> Any:
    """Returns the same column, without the categories that it does not have."""
    numbers = as_numpy(categories.indices)
    is_used = np.bincount(numbers, minlength=len(categories.dictionary)) > 0
    if is_used.all():
        return categories
    indices = as_arrow((is_used.cumsum(dtype=np.int32) - 1)[numbers])
    names = categories.dictionary.filter(as_arrow(is_used))
    return pa.DictionaryArray.from_arrays(indices, names, safe=False)


def repeated(text: str, count: int) -> Any:
    return pa.repeat(texts([text])[0], count)
