"""Inputs, and the units of work into which they are divided."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from recordmill.batches import runs_of
from recordmill.engine.entries import Entry
from recordmill.formats import storage
from recordmill.formats.storage import FileInfo
from recordmill.schemas.volumes import Volume

T = TypeVar("T")
_INPUTS_AHEAD, _MOST_READ_AHEAD_BYTES = 4, 8 << 20


def _without_paths(value: Any) -> Any:
    """A volume's file is among the input's own, so only the array's name in it is news."""
    if isinstance(value, list | tuple):
        return [_without_paths(each) for each in value]
    return ("volume", value.dataset) if isinstance(value, Volume) else value


class Input(NamedTuple):
    """One thing to convert or reject."""

    name: str
    files: tuple[FileInfo, ...] = ()
    """As they were listed."""
    number: int = 0
    """Its place among the job's sorted inputs."""
    split: str = ""
    row: Mapping[str, Any] | None = None
    """Its row of the samples table."""
    place: str = ""
    """What a reject names, if not the first of its files."""
    about: str = ""
    """How a reject's reason begins, where several inputs may share a file."""
    group: str = ""
    label: str = ""
    """Its class, where classes are balanced across the splits."""
    extra: bytes = b""
    """An Example with the features that each of its records gets from the samples table."""
    content: str = ""
    """The size and the digest of its files' bytes. Empty until those have been read."""

    def fingerprint(self) -> str:
        """Changes with anything of its own that its records may depend on.

        Once its content is known, it does not depend on where its files lie or on their times.
        """
        files = self.content or [tuple(file) for file in self.files]
        names = [self._own_name(file) for file in self.files]
        row = [(key, _without_paths(value)) for key, value in sorted((self.row or {}).items())]
        text = ascii((self.name, files, names, row, self.extra))
        return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()

    def _own_name(self, file: FileInfo) -> str:
        if self.place and file.path.startswith(self.place + "/"):
            return file.path.removeprefix(self.place)
        return file.path.rpartition("/")[2]

    @property
    def path(self) -> str:
        return self.place or self.files[0].path

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


@dataclass(frozen=True)
class Unit:
    """The inputs, or the part of one, that a worker converts in a row."""

    inputs: Sequence[Input] = ()
    series: int = 0
    shard: int = 0
    part: Any = None
    """Which part, in the job's own terms: a block of a volume, say."""
    size: int = 0
    """By how much it advances the progress bar."""
    order: int = 0
    """Its place among the units, which fixes that of its records in a file."""
    starts: Sequence[int] = ()
    """Where each series is one plain file: its records' offset in each, if no input is rejected."""
    earlier: Mapping[str, Entry] = field(default_factory=dict)
    """By name, the inputs whose records can be copied."""


def reading_ahead(inputs: Sequence[Input]) -> Iterator[Input]:
    """Of a large file, only a part may be wanted, and the system reads ahead by itself."""
    asked = 0
    for at, each in enumerate(inputs):
        coming, asked = inputs[asked : at + _INPUTS_AHEAD], at + _INPUTS_AHEAD
        for file in (file for other in coming for file in other.files):
            if 0 < file.size <= _MOST_READ_AHEAD_BYTES:
                storage.start_reading(file)
        yield each


def series_units(
    series: int, items: Sequence[Input], shards: int, cost: Callable[[Input], float], budget: float
) -> Iterator[Unit]:
    """Gives each shard a stretch of `items`. Their lengths differ by at most one."""
    edges = (-(-len(items) * shard // shards) for shard in range(shards + 1))
    for shard, (start, stop) in enumerate(itertools.pairwise(edges)):
        for run in runs_of(items[start:stop], cost, budget):
            yield Unit(run, series, shard, size=len(run))


def spaced(items: Sequence[T], most: int) -> list[T]:
    return [items[at * len(items) // min(most, len(items))] for at in range(min(most, len(items)))]
