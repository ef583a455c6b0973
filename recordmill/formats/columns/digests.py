"""A 64-bit digest of each row's values, by whole columns.

It does not depend on the other rows of the batch, on the order of the columns, or on whether a
null is stored or its column is absent. It tells apart what differs by chance.
"""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recordmill.formats.columns.arrow import (
    Items,
    Offsets,
    Pieces,
    as_numpy,
    is_binary,
    is_list,
    nulls_of,
    offsets_of,
    plain,
)
from recordmill.formats.digests import block_check
from recordmill.keys import Keys, scrambled

# Beyond this, a call for each value is quicker than a pass for each word.
_MOST_SMALL_BYTES = 128
_WORDS = _MOST_SMALL_BYTES // 8
# For each size, the bytes of the words that a value of that size fills.
_FILLED = (np.tri(_MOST_SMALL_BYTES + 1, _MOST_SMALL_BYTES, -1, np.uint8) * 255).view("<u8")
_WEIGHTS = scrambled(np.arange(_WORDS)) | np.uint64(1)


class Digest(NamedTuple):
    """Of one path's values in each row. A row's digest is the sum of these."""

    path: str
    keys: Keys
    sizes: NDArray[np.int64] | None = None
    """The bytes of each row's values, unless each is one number."""
    is_float: bool = False


def salt(text: str) -> np.uint64:
    return np.uint64(int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()))


def digest_pieces(pieces: Pieces) -> Keys:
    sizes, starts = pieces.sizes, pieces.offsets[:-1]
    keys, is_large = sizes.astype(np.uint64), sizes > _MOST_SMALL_BYTES
    if is_large.any():
        large, view = np.flatnonzero(is_large), pieces.data.data
        spans = zip(starts[large].tolist(), pieces.offsets[large + 1].tolist(), strict=True)
        keys[large] += np.array([block_check(view[start:stop]) for start, stop in spans], np.uint64)
        sizes = np.where(is_large, 0, sizes)
    width = -(-int(sizes.max(initial=0)) // 8)
    if width:
        # Each value with what follows it, as a row of words, of which those others are cleared.
        padded = np.append(pieces.data, np.zeros(width * 8, np.uint8))
        windows: NDArray[Any] = np.ndarray(
            len(pieces.data) + 1, f"V{width * 8}", padded, strides=(1,)
        )
        words = windows[starts].view("<u8").reshape(-1, width)
        words &= np.ascontiguousarray(_FILLED[:, :width]).take(sizes, axis=0)
        # So that the highest bits count, which the weights would multiply away.
        words ^= words >> np.uint64(29)
        keys += words @ _WEIGHTS[:width]
    return scrambled(keys)


def _bits_of(numbers: NDArray[Any]) -> NDArray[Any]:
    """Equal numbers get equal bits, since JSON's 1 is a float in one batch and not in the next."""
    if numbers.dtype.kind != "f":
        return numbers
    with np.errstate(invalid="ignore"):
        floats = numbers.astype(np.float64, copy=False)
        whole = floats.astype(np.int64)
    bits = floats.view(np.int64)
    is_whole = whole.astype(np.float64).view(np.int64) == bits
    return np.where(is_whole, whole, bits ^ 0x5555555555555555)


def _salted(keys: NDArray[Any], what: str, counts: NDArray[np.bool_] | None) -> Keys:
    salted = scrambled(keys.astype(np.uint64, copy=False) ^ salt(what))
    return salted if counts is None else np.where(counts, salted, np.uint64(0))


def _of_values(path: str, values: Any, starts: Offsets | None, counts: Any) -> Digest:
    if is_binary(values.type):
        pieces = Pieces.of(values)
        keys, sizes = digest_pieces(pieces), pieces.sizes
        if starts is not None:
            keys = digest_pieces(Pieces.of_numbers(keys, starts))
            sizes = np.diff(pieces.offsets[starts])
        return Digest(path, _salted(keys, path, counts), sizes)
    numbers = as_numpy(values)
    if starts is None:
        return Digest(
            path, _salted(_bits_of(numbers), path, counts), None, numbers.dtype.kind == "f"
        )
    pieces = Pieces.of_numbers(numbers, starts)
    return Digest(path, _salted(digest_pieces(pieces), path, counts), pieces.sizes)


def _of_lists(
    path: str, lists: Any, starts: Offsets | None, depth: int, counts: Any
) -> Iterator[Digest]:
    items, own_starts = Items.of(lists), np.arange(len(lists) + 1) if starts is None else starts
    item_starts = items.starts_of(own_starts)
    keys = np.diff(item_starts).astype(np.uint64)
    ragged = items.ragged_rows(own_starts)
    if len(ragged):
        keys[ragged] ^= digest_pieces(Pieces.of_numbers(np.array(items.lengths), own_starts))[
            ragged
        ]
    yield Digest(path, _salted(keys, f"{path} {depth} lengths", counts))
    yield from digests_of(path, items.values, item_starts, depth + 1)


def digests_of(
    path: str, array: Any, starts: Offsets | None = None, depth: int = 0
) -> Iterator[Digest]:
    """Within lists, `starts` says where each row's values start."""
    nulls = nulls_of(array)
    counts = ~nulls if array.null_count else None
    if starts is not None:
        counts = np.diff(starts) > 0
    if starts is not None and array.null_count:
        null_counts = np.diff(offsets_of(nulls)[starts])
        # Items that are all null have no type of their own, but only that of the other rows'.
        has_nulls, counts = null_counts > 0, null_counts < np.diff(starts)
        keys = digest_pieces(Pieces.of_numbers(nulls, starts))
        yield Digest(path, _salted(keys, f"{path} {depth} nulls", has_nulls))
    if is_list(array.type):
        yield from _of_lists(path, array, starts, depth, counts)
    elif pa.types.is_struct(array.type):
        if starts is None:
            yield Digest(path, _salted(np.zeros(len(array), np.uint64), path, counts))
        for name, values in zip(array.type.names, array.flatten(), strict=True):
            yield from digests_of(f"{path}/{name}", plain(values), starts, depth)
    elif not pa.types.is_null(array.type):
        yield _of_values(path, array, starts, counts)
