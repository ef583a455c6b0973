"""The tasks into which a job's work is divided."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, cast

from typing_extensions import TypeVar

from recordmill.batches import runs_of
from recordmill.engine.result import Entry
from recordmill.inputs.input import Input

Part = TypeVar("Part", default=Any)
_NO_PART = cast(Any, None)


@dataclass(frozen=True)
class Task(Generic[Part]):
    """The inputs, or the part of one, that a worker converts in a row."""

    inputs: Sequence[Input] = ()
    series: int = 0
    shard: int = 0
    part: Part = _NO_PART
    """Which part, in the job's own terms: a block of a volume, say."""
    size: int = 0
    """By how much it advances the progress bar."""
    order: int = 0
    """Its place among the tasks of its step, which fixes that of its records in a file."""
    key: str = ""
    """What a later run knows it by, beside its inputs. Without one, its order serves."""
    fills_its_shard: bool = False
    """If so, its one chunk will be the shard, and can go to the disk while it is written."""
    starts: Sequence[int] = ()
    """Where each series is one plain file: its records' offset in each, if no input is rejected.

    A local run to a disk then writes them there.
    """
    earlier: Mapping[str, Entry] = field(default_factory=dict)
    """By name, the inputs whose records can be copied."""

    @property
    def is_empty(self) -> bool:
        return not self.inputs and self.part is None


def series_tasks(
    series: int,
    inputs: Iterable[Input],
    count: int,
    shards: int,
    cost: Callable[[Input], float],
    budget: float,
) -> Iterator[Task[None]]:
    """Gives each shard some of the `count` inputs in a row. Their numbers differ by at most one."""
    edges, remaining = (math.ceil(count * at / shards) for at in range(shards + 1)), iter(inputs)
    for shard, (start, stop) in enumerate(itertools.pairwise(edges)):
        for some in runs_of(itertools.islice(remaining, stop - start), cost, budget):
            yield Task(some, series, shard, size=len(some))
