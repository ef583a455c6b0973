"""A long list that takes a twentieth of its memory, for a plan that several processes hold."""

import itertools
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from isal import isal_zlib

from recordmill.batches import runs_of

T = TypeVar("T")
_BLOCK = 256


def pack(value: object) -> bytes:
    return isal_zlib.compress(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))


def unpack(data: bytes) -> Any:
    """Only for what this run has packed."""
    return pickle.loads(isal_zlib.decompress(data))


class Packed(Sequence[T]):
    """Quick to go through in order. Any single item costs unpacking its block."""

    def __init__(self, items: Iterable[T]) -> None:
        self._blocks, self._count = list[bytes](), 0
        for block in runs_of(items, lambda _: 1, _BLOCK):
            self._blocks.append(pack(block))
            self._count += len(block)

    def _block(self, number: int) -> list[T]:
        items: list[T] = unpack(self._blocks[number])
        return items

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        return itertools.chain.from_iterable(map(self._block, range(len(self._blocks))))

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return list(self)[at]
        number, place = divmod(range(self._count)[at], _BLOCK)
        return self._block(number)[place]
