"""The order in which a loader serves its rows, and reading ahead."""

import functools
import itertools
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.reading.workers import Epoch

Arrays = tuple[NDArray[Any], ...]
Stream = Generator[Arrays, None, None]


class OutOfRangeError(Exception):
    """The data has ended. If TensorFlow is imported, it is a `tf.errors.OutOfRangeError` too."""


@functools.cache
def _joined_with(tensorflows: type[Exception]) -> type[Exception]:
    return type("OutOfRangeError", (tensorflows, OutOfRangeError), {})


def end_of_data() -> Exception:
    message = "The data has ended. Pass repeat=True, or configure the loader anew."
    tf = sys.modules.get("tensorflow")
    if tf:
        return _joined_with(tf.errors.OutOfRangeError)(None, None, message)
    return OutOfRangeError(message)


@dataclass
class Position:
    """How far a loader has come in the streams that it opened together."""

    minibatch_size: int
    lod: int
    start: int
    """How many the loader had opened before. It decides their order."""
    taken: dict[str, int] = field(default_factory=dict)
    """The batches served, by stream."""
    drop_remainder: bool = False

    def advance(self, names: Iterable[str]) -> None:
        self.taken |= {name: self.taken.get(name, 0) + 1 for name in names}


class Draw(NamedTuple):
    """One batch to read."""

    rows: NDArray[np.intp]
    key: tuple[int, ...]

    def generator(self, purpose: int) -> np.random.Generator:
        """Returns chance that depends on the batch's place, and not on the thread that reads it."""
        return np.random.default_rng([*self.key, purpose])


@dataclass(frozen=True)
class Order:
    shuffle: bool = False
    repeat: bool = False
    seed: int = 0
    worker_index: int = 0
    worker_count: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.worker_index < self.worker_count or self.seed < 0:
            raise ValueError(
                "worker_index must be from 0 to worker_count - 1, and seed not negative"
            )

    def draws(
        self,
        count: int,
        size: int,
        key: tuple[int, ...],
        taken: int = 0,
        *,
        drop_remainder: bool = False,
    ) -> Iterator[Draw]:
        """Workers with one seed and key share out each epoch, and get equally many batches.

        The first `taken` batches are left out, at no cost.
        """
        if count < self.worker_count:
            raise ValueError(f"{self.worker_count} workers cannot share {count} items")
        key = (self.seed, *key)
        if self.repeat:
            batches = self._without_end(count, size, key, taken)
        else:
            batches = self._one_pass(count, size, key, taken, drop_remainder)
        for number, rows in enumerate(batches, taken):
            yield Draw(rows, (*key, self.worker_index, number))

    def _share(self, count: int, key: tuple[int, ...], epoch: int) -> NDArray[np.intp]:
        rows = np.arange(count)
        if self.shuffle:
            rows = np.random.default_rng([*key, epoch]).permutation(count)
        return rows[self.worker_index :: self.worker_count]

    def _without_end(
        self, count: int, size: int, key: tuple[int, ...], taken: int
    ) -> Iterator[NDArray[np.intp]]:
        """Batches run across epochs."""
        left = np.empty(0, np.intp)
        first, served = divmod(
            taken * size, len(range(self.worker_index, count, self.worker_count))
        )
        for epoch in itertools.count(first):
            left = np.append(left, self._share(count, key, epoch)[served:])
            served = 0
            while len(left) >= size:
                yield left[:size]
                left = left[size:]

    def _one_pass(
        self, count: int, size: int, key: tuple[int, ...], taken: int, drop_remainder: bool
    ) -> Iterator[NDArray[np.intp]]:
        rows = self._share(count, key, 0)
        if drop_remainder:
            rows = rows[: count // self.worker_count // size * size]
        edges = [*range(0, len(rows), size), len(rows)]
        if not drop_remainder:
            if size == 1 and count % self.worker_count and not self.shuffle:
                raise ValueError(
                    f"{self.worker_count} workers cannot take equally many of {count} items one "
                    "at a time, and an evaluation must count each once. Give a minibatch_size of "
                    "2 or more."
                )
            own_epoch = Epoch.of(len(rows), count, self.worker_count, size)
            if own_epoch.holds_one_back:
                edges.insert(-1, len(rows) - 1)
            elif own_epoch.repeats_one:
                rows = np.append(rows, rows[0])
                edges.append(len(rows))
        for start, stop in itertools.pairwise(edges[taken:]):
            yield rows[start:stop]


def read_ahead(
    read: Callable[[Draw], Arrays], draws: Iterator[Draw], threads: int, ahead: int
) -> Stream:
    """Maps in order, with up to `ahead` further batches under way."""
    if not ahead:
        yield from map(read, draws)
        return
    pool = ThreadPoolExecutor(threads, "recordmill-loader")
    pending: deque[Future[Arrays]] = deque()
    try:
        for draw in draws:
            pending.append(pool.submit(read, draw))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
