"""Cutting a stream of items into batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


def runs_of(items: Iterable[T], cost: Callable[[T], float], budget: float) -> Iterator[list[T]]:
    """Cuts `items`, in their order, wherever their cost reaches the budget."""
    run: list[T] = []
    spent = 0.0
    for item in items:
        run.append(item)
        spent += cost(item)
        if spent >= budget:
            yield run
            run, spent = [], 0
    if run:
        yield run


def spaced(items: Sequence[T], most: int) -> list[T]:
    """Returns up to `most` of them, at even steps."""
    count = min(most, len(items))
    return [items[at * len(items) // count] for at in range(count)]
