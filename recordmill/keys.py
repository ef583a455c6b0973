"""Columns of 64-bit keys that are as good as random: making, ordering and matching them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]
Places = NDArray[np.signedinteger[Any]]
"""Indices into a column, or `NOWHERE`."""

NOWHERE = -1
# Arrays of this many keys stay in the processor's cache.
_BLOCK = 1 << 15


def scrambled(numbers: NDArray[Any]) -> Keys:
    """Maps distinct 64-bit numbers to distinct keys, as the SplitMix64 generator does."""
    keys: Keys = np.add(numbers, np.uint64(0x9E3779B97F4A7C15), dtype=np.uint64, casting="unsafe")
    shifted = np.empty(min(len(keys), _BLOCK), np.uint64)
    for start in range(0, len(keys), _BLOCK):
        block = keys[start : start + _BLOCK]
        block ^= np.right_shift(block, np.uint64(30), shifted[: len(block)])
        block *= np.uint64(0xBF58476D1CE4E5B9)
        block ^= np.right_shift(block, np.uint64(27), shifted[: len(block)])
        block *= np.uint64(0x94D049BB133111EB)
        block ^= np.right_shift(block, np.uint64(31), shifted[: len(block)])
    return keys


def order_of(keys: Keys) -> NDArray[np.int32]:
    """As a stable `argsort`, and several times as fast.

    NumPy sorts numbers far faster than it sorts by them. So each key's place is put into its last
    bits, and only the keys that tie without those bits are sorted again.
    """
    bits = np.uint64(max(len(keys) - 1, 1).bit_length())
    packed = keys >> bits
    packed <<= bits
    packed |= np.arange(len(keys), dtype=np.uint32)
    packed.sort()
    order = packed.astype(np.uint32).view(np.int32)
    order &= (1 << int(bits)) - 1
    packed >>= bits
    is_tied = np.zeros(len(keys), bool)
    ties = np.flatnonzero(packed[1:] == packed[:-1])
    is_tied[ties] = is_tied[ties + 1] = True
    tied = order[is_tied]
    order[is_tied] = tied[keys[tied].argsort(kind="stable")]
    return order


def repeats_in(keys: Keys) -> tuple[Places, Places]:
    """Returns the place of each key that came before, and the place at which it first did."""
    ordered = np.sort(keys)
    repeats = np.flatnonzero(ordered[1:] == ordered[:-1]) + 1
    if not len(repeats):
        return repeats, repeats
    order = order_of(keys)
    return order[repeats], order[ordered.searchsorted(ordered[repeats])]


def pair_up(keys: Keys, others: Keys) -> Places:
    """Returns each key's place among the others. Equal keys are paired one to one, in order."""
    places = np.full(len(keys), NOWHERE, np.int32)
    if not len(keys) or not len(others):
        return places
    order, other_order = order_of(keys), order_of(others)
    keys, others = keys[order], others[other_order]
    for start in range(0, len(keys), _BLOCK):
        block = keys[start : start + _BLOCK]
        found = others.searchsorted(block)
        if (block[1:] == block[:-1]).any() or (start and keys[start - 1] == block[0]):
            found += np.arange(start, start + len(block)) - keys.searchsorted(block)
        is_there = (found < len(others)) & (others.take(found, mode="clip") == block)
        own = order[start : start + _BLOCK][is_there]
        places[own] = other_order[found[is_there]]
    return places
