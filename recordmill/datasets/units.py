"""Dividing inputs into units of work."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from recordmill.datasets.inputs import Input

T = TypeVar("T")


@dataclass(frozen=True)
class Unit:
    """Inputs that one worker converts in a row, for one shard of one series."""

    series: int
    shard: int
    inputs: list[Input]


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


def series_units(
    series: int, items: Sequence[Input], shards: int, cost: Callable[[Input], float], budget: float
) -> Iterator[Unit]:
    """Gives each shard a stretch of `items`. Their lengths differ by at most one."""
    edges = (-(-len(items) * shard // shards) for shard in range(shards + 1))
    for shard, (start, stop) in enumerate(itertools.pairwise(edges)):
        yield from (Unit(series, shard, run) for run in runs_of(items[start:stop], cost, budget))
