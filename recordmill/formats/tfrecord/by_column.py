"""Framed Examples from whole columns, with no Python object for a value.

The bytes around the values are those of `wire`, made once for each size that occurs.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recordmill.formats.columns.arrow import Offsets, Pieces, as_arrow, offsets_of
from recordmill.formats.tfrecord.framing import (
    FOOTER,
    HEADER,
    Frames,
    crc32c,
    frame_header,
    mask_crcs,
)
from recordmill.formats.tfrecord.wire import entry_head, field_head
from recordmill.keys import Places
from recordmill.schemas.description import SHAPE_SUFFIX, Feature

_MOST_COUNTED_SIZE = 1 << 16


class Values(NamedTuple):
    """One feature of some records."""

    feature: Feature
    items: NDArray[Any] | Pieces
    """Numbers, or texts and bytes, of all the records in a row."""
    starts: Offsets
    shapes: NDArray[np.int64] | None = None
    """A row for each record, if the feature has a shape key."""


class _Part(NamedTuple):
    """Some bytes of each record."""

    content: Any
    """An Arrow array, or one scalar for all."""
    sizes: NDArray[np.int64] | int

    @classmethod
    def of(cls, pieces: Pieces) -> "_Part":
        return cls(pieces.to_arrow(), pieces.sizes)

    @classmethod
    def constant(cls, data: bytes) -> "_Part":
        return cls(Pieces.of_list([data]).to_arrow()[0], len(data))


def _joined(parts: list[_Part]) -> Pieces:
    separator = _Part.constant(b"").content
    return Pieces.of(pc.binary_join_element_wise(*(part.content for part in parts), separator))


def _heads(sizes: NDArray[np.int64], head_of: Callable[[int], bytes]) -> _Part:
    least, most = int(sizes.min()), int(sizes.max())
    if least == most:
        return _Part.constant(head_of(most))
    if most < _MOST_COUNTED_SIZE:
        is_present = np.bincount(sizes) > 0
        distinct, numbers = np.flatnonzero(is_present), (is_present.cumsum() - 1)[sizes]
    else:
        distinct, numbers = np.unique(sizes, return_inverse=True)
    heads = Pieces.of_list(list(map(head_of, distinct.tolist())))
    return _Part(heads.to_arrow().take(as_arrow(numbers)), heads.sizes[numbers])


def _varints(numbers: NDArray[Any], starts: Offsets) -> Pieces:
    rest = numbers.astype(np.int64).view(np.uint64)
    width = -(-int(rest.max(initial=1)).bit_length() // 7)
    if width == 1:
        return Pieces(rest.astype(np.uint8), starts)
    digits, sizes = np.empty((len(rest), width), np.uint8), np.ones(len(rest), np.uint8)
    is_used = np.ones(digits.shape, bool)
    for place in range(width - 1):
        low = rest.astype(np.uint8)
        rest >>= np.uint64(7)
        is_used[:, place + 1] = goes_on = rest != 0
        digits[:, place] = low & 127 | goes_on.view(np.uint8) << 7
        sizes += goes_on
    digits[:, -1] = rest
    return Pieces(digits[is_used], offsets_of(sizes)[starts])


def _entry(name: str, stored: str, data: Pieces, is_one_value: bool = True) -> list[_Part]:
    head_of = functools.partial(entry_head, name, stored, is_one_value=is_one_value)
    return [_heads(data.sizes, head_of), _Part.of(data)]


def _entries(name: str, values: Values) -> list[_Part]:
    feature, items, starts, shapes = values
    parts = []
    if shapes is not None:
        sizes = _varints(shapes.ravel(), np.arange(len(starts)) * shapes.shape[1])
        parts += _entry(name + SHAPE_SUFFIX, "int64_list", sizes)
    if not isinstance(items, Pieces):
        if feature.stored == "int64_list":
            return parts + _entry(name, feature.stored, _varints(items, starts))
        little_endian = items.astype(items.dtype.newbyteorder("<"), copy=False)
        return parts + _entry(name, feature.stored, Pieces.of_numbers(little_endian, starts))
    if feature.shape == ():
        return parts + _entry(name, feature.stored, items)
    if starts[-1]:
        items = _joined([_heads(items.sizes, functools.partial(field_head, 1)), _Part.of(items)])
    return parts + _entry(name, feature.stored, Pieces(items.data, items.offsets[starts]), False)


def _frame_head(size: int) -> bytes:
    head = field_head(1, size)
    return frame_header(len(head) + size) + head


def frames_by_column(features: Mapping[str, Values]) -> Frames:
    """There must be at least one feature and one record."""
    parts = [part for name in sorted(features) for part in _entries(name, features[name])]
    sizes = np.asarray(sum(part.sizes for part in parts))
    joined = _joined([_heads(sizes, _frame_head), *parts, _Part.constant(bytes(FOOTER.size))])
    data = joined.data if joined.data.flags.writeable else joined.data.copy()
    view, footers = data.data, joined.offsets[1:] - FOOTER.size
    spans = map(slice, (joined.offsets[:-1] + HEADER.size).tolist(), footers.tolist())
    checksums = np.fromiter(map(crc32c, map(view.__getitem__, spans)), np.uint32, len(footers))
    words: NDArray[Any] = np.ndarray(len(data) - FOOTER.size + 1, "<u4", data, strides=(1,))
    words[footers] = mask_crcs(checksums)
    return Frames(view, joined.offsets[1:])


def gathered(batches: Sequence[Frames]) -> Callable[[Places], Frames]:
    """Returns a function that copies records by their numbers, with no Python object for each."""
    arrays = [
        Pieces(np.frombuffer(data, np.uint8), np.append(0, ends)).to_arrow()
        for data, ends in batches
    ]
    records = arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)

    def take(numbers: Places) -> Frames:
        data, offsets = Pieces.of(records.take(as_arrow(numbers)))
        return Frames(data.data, offsets[1:])

    return take
