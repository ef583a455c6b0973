"""Lists and tables with a row for each of a million inputs, in a tenth of the usual memory.

A short one holds its items as they are. A long one holds them in compressed blocks, and unpacks a
few at a time if it is read in order. An item that is taken from it may be a copy.
"""

import bisect
import itertools
import operator
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from isal import isal_zlib

T = TypeVar("T")
MOST_UNPACKED = 10_000
_BLOCK_ITEMS = 64
_RECENT_BLOCKS = 16
_FEW_JUMPS = 1000


def pack(value: object) -> bytes:
    return isal_zlib.compress(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), 1)


def unpack(data: bytes) -> Any:
    """Only for what this run has packed."""
    return pickle.loads(isal_zlib.decompress(data))


def _packed(block: bytes | list[T]) -> bytes:
    return block if isinstance(block, bytes) else pack(block)


class Packed(Sequence[T]):
    """A list that only grows."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._blocks: list[bytes | list[T]] = []
        self._starts: list[int] = []
        self._count = 0
        self._blocks_packed = self._jumps = 0
        self._recent: dict[int, list[T]] = {}
        for item in items:
            self.append(item)

    def __getstate__(self) -> dict[str, Any]:
        blocks = list(map(_packed, self._blocks))
        return vars(self) | {"_blocks": blocks, "_recent": {}, "_jumps": 0}

    def _pack_if_long(self) -> None:
        if self._count > MOST_UNPACKED:
            for number in range(self._blocks_packed, len(self._blocks)):
                self._blocks[number] = _packed(self._blocks[number])
            self._blocks_packed = len(self._blocks)

    def append(self, item: T) -> None:
        last = self._blocks[-1] if self._blocks else None
        if isinstance(last, list) and len(last) < _BLOCK_ITEMS:
            last.append(item)
        else:
            self._pack_if_long()
            self._blocks.append([item])
            self._starts.append(self._count)
        self._count += 1

    def extend(self, other: "Packed[T]") -> None:
        """Unpacks nothing."""
        self._blocks += (each if isinstance(each, bytes) else list(each) for each in other._blocks)
        self._starts += (self._count + start for start in other._starts)
        self._count += other._count
        self._pack_if_long()

    def _block(self, number: int) -> list[T]:
        block = self._recent.get(number) or self._blocks[number]
        if isinstance(block, list):
            return block
        items: list[T] = unpack(block)
        if self._count <= MOST_UNPACKED:
            self._blocks[number] = items
            return items
        if number - 1 not in self._recent:
            self._jumps += 1
        # Where items are wanted in no order, as after a new seed, time counts before memory.
        is_read_in_order = self._jumps < max(len(self._blocks), _FEW_JUMPS)
        if is_read_in_order and len(self._recent) >= _RECENT_BLOCKS:
            del self._recent[next(iter(self._recent))]
        self._recent[number] = items
        return items

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        return itertools.chain.from_iterable(map(self._block, range(len(self._blocks))))

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return [self[each] for each in range(self._count)[at]]
        at = range(self._count)[at]
        number = bisect.bisect_right(self._starts, at) - 1
        return self._block(number)[at - self._starts[number]]


class NameIndex(Generic[T]):
    """Finds items by their names, in a list that may go on growing."""

    def __init__(self, items: Sequence[T], name_of: Callable[[T], str]) -> None:
        self._items, self._name_of = items, name_of
        self._indexed = 0
        self._latest: dict[str, int] = {}
        # For the items before those, the names' hashes in their order, and the items' places.
        self._hashes = self._places = np.zeros(0, np.int64).data

    def _names_from(self, first: int) -> Iterator[str]:
        later = (self._items[place] for place in range(first, len(self._items)))
        return map(self._name_of, later if first else self._items)

    def _catch_up(self) -> None:
        count = len(self._items)
        if len(self._latest) + count - self._indexed <= MOST_UNPACKED:
            self._latest.update(
                zip(self._names_from(self._indexed), itertools.count(self._indexed))
            )
        else:
            first = len(self._hashes)
            added = np.fromiter(map(hash, self._names_from(first)), np.int64, count - first)
            hashes = np.concatenate([self._hashes, added])
            order = hashes.argsort()
            self._hashes = hashes[order].data
            self._places = np.concatenate([self._places, np.arange(first, count)])[order].data
            self._latest = {}
        self._indexed = count

    def find(self, name: str) -> tuple[int, T] | None:
        """Returns the item's place, and the item."""
        if self._indexed < len(self._items):
            self._catch_up()
        place = self._latest.get(name)
        if place is not None:
            return place, self._items[place]
        hashes, wanted = self._hashes, hash(name)
        at = bisect.bisect_left(hashes, wanted)
        while at < len(hashes) and hashes[at] == wanted:
            place = self._places[at]
            item = self._items[place]
            if self._name_of(item) == name:
                return place, item
            at += 1
        return None


class PackedTable(Generic[T]):
    """Values by name, in the order in which they were added. Each name is added once."""

    def __init__(self, items: Iterable[tuple[str, T]] = ()) -> None:
        self.__setstate__((Packed(items),))

    def __getstate__(self) -> tuple[Packed[tuple[str, T]]]:
        return (self._items,)

    def __setstate__(self, state: Any) -> None:
        self._items: Packed[tuple[str, T]] = state[0]
        self._index = NameIndex(self._items, operator.itemgetter(0))

    def add(self, name: str, value: T) -> None:
        self._items.append((name, value))

    def extend(self, other: "PackedTable[T]") -> None:
        self._items.extend(other._items)

    def get(self, name: str) -> T | None:
        found = self._index.find(name)
        return found[1][1] if found else None

    def __getitem__(self, name: str) -> T:
        value = self.get(name)
        if value is None:
            raise KeyError(name)
        return value

    def __contains__(self, name: str) -> bool:
        return self._index.find(name) is not None

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self._items)

    def items(self) -> Iterator[tuple[str, T]]:
        return iter(self._items)

    def values(self) -> Iterator[T]:
        return (value for _, value in self._items)
