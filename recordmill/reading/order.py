"""The order of one epoch, of which any stretch can be had without working out the rest.

Records are mixed within a window, and windows follow each other. Without a cache there is one.
"""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.keys import scrambled
from recordmill.reading.choice.weights import Draws

# Enough for an even shuffle of a handful of records too.
_ROUNDS = 12
_LEAST_HALF_BITS = 2


def key_of(*facts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=8).digest())


def permuted(places: NDArray[Any], sizes: Any, keys: Any) -> NDArray[np.int64]:
    """Maps the places under a size one to one onto each other, in an order that the key draws.

    It is a Feistel network over a power of four. A result that is too large goes through it again.
    Sizes and keys are one for all places, or one for each.
    """
    sizes, keys = (np.broadcast_to(np.asarray(e, np.uint64), places.shape) for e in (sizes, keys))
    bits = np.frexp(sizes - np.uint64(1))[1]
    half_bits = np.maximum((bits + 1) // 2, _LEAST_HALF_BITS).astype(np.uint64)
    results, open_places = places.astype(np.uint64), np.arange(len(places))
    while len(open_places):
        half, key = half_bits[open_places], keys[open_places]
        mask = (np.uint64(1) << half) - np.uint64(1)
        left, right = results[open_places] >> half, results[open_places] & mask
        for number in range(_ROUNDS):
            left, right = right, (left + scrambled((right | np.uint64(number << 32)) ^ key)) & mask
        results[open_places] = left << half | right
        open_places = open_places[results[open_places] >= sizes[open_places]]
    return results.astype(np.int64)


def _whole_edges(expected: NDArray[Any], total: int, key: int) -> NDArray[np.int64]:
    """Rounds counts up or down by chance, so that they add up to the total. Returns their sums."""
    sums = np.cumsum(expected)
    edges = np.floor(sums * (total / sums[-1]) + (key >> 32) / 2**32).astype(np.int64)
    edges[sums == sums[-1]] = total
    return np.append(0, edges.clip(max=total))


class _Window:
    def __init__(
        self, numbers: Sequence[range], length: int, draws: Draws | None, key: int
    ) -> None:
        self._starts = np.array([each.start for each in numbers])
        self._edges = np.cumsum([0, *map(len, numbers)])
        self._length, self._key, self._is_weighted = length, key, draws is not None
        if draws:
            codes = np.concatenate([draws.codes[each.start : each.stop] for each in numbers])
            self._by_code = codes.argsort(kind="stable").astype(np.min_scalar_type(len(codes)))
            self._counts = np.bincount(codes, minlength=len(draws.copies))
            self._firsts = np.cumsum(self._counts) - self._counts
            self._turns = _whole_edges(self._counts * draws.copies, length, key_of(key, "turns"))

    def at(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        own = permuted(places, self._length, self._key)
        if self._is_weighted:
            # A value's records take turns, so that none comes again before all have come.
            codes = self._turns.searchsorted(own, "right") - 1
            counts, keys = self._counts[codes], scrambled(codes) ^ np.uint64(self._key)
            members = permuted((own - self._turns[codes]) % counts, counts, keys)
            own = self._by_code[self._firsts[codes] + members].astype(np.int64)
        files = self._edges.searchsorted(own, "right") - 1
        return np.asarray(self._starts[files] + own - self._edges[files])


class EpochOrder:
    def __init__(
        self, numbers: Sequence[range], live_shards: int | None, draws: Draws | None, key: int
    ) -> None:
        """`numbers` are those of each file's records."""
        self._numbers, self._draws, self._key = numbers, draws, key
        files = [at for at, each in enumerate(numbers) if each]
        self.windows = [files]
        """The files of each."""
        if live_shards:
            mixed = np.array(files)[
                permuted(np.arange(len(files)), len(files), key_of(key, "files"))
            ]
            self.windows = [
                e.tolist() for e in np.array_split(mixed, -(-len(files) // live_shards))
            ]
        expected = [sum(map(self._expected, each)) for each in self.windows]
        self.edges = _whole_edges(np.array(expected), sum(map(len, numbers)), key)
        self._window = functools.lru_cache(maxsize=2)(self._make_window)

    def _expected(self, file: int) -> float:
        own = self._numbers[file]
        if not self._draws:
            return len(own)
        counts = np.bincount(self._draws.codes[own.start : own.stop])
        return float(counts @ self._draws.copies[: len(counts)])

    def _make_window(self, number: int) -> _Window:
        numbers = [self._numbers[file] for file in self.windows[number]]
        length = int(self.edges[number + 1] - self.edges[number])
        return _Window(numbers, length, self._draws, key_of(self._key, number))

    def _window_at(self, place: Any) -> Any:
        return self.edges.searchsorted(place, "right") - 1

    def coming_files(self, place: int) -> list[int]:
        """Returns the next window's once this one is half done.

        By then a loader's workers are done with the window before.
        """
        window = int(self._window_at(place))
        is_half_done = 2 * place >= self.edges[window] + self.edges[window + 1]
        return self.windows[window + 1] if is_half_done and window + 1 < len(self.windows) else []

    def at(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns the records that come at these places of the epoch."""
        records, windows = np.empty_like(places), self._window_at(places)
        for number in np.unique(windows).tolist():
            is_own = windows == number
            records[is_own] = self._window(number).at(places[is_own] - self.edges[number])
        return records
