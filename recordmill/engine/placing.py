"""The sort's short cut for large records whose keys and sizes are known before they are made.

Each goes straight to its place in its shard, so the disk writes the dataset once and not twice.
The bytes are the same. It is for a local run alone: on a network disk, two machines must never
write within one page.
"""

import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from recordmill import storage
from recordmill.dataset.checksums import Checksum
from recordmill.engine.plan import Plan
from recordmill.engine.result import Chunk, Result
from recordmill.engine.run import Run
from recordmill.engine.sorted_chunks import KeyedFrames, least_key, shard_of
from recordmill.engine.task import Task
from recordmill.errors import RecordmillError
from recordmill.formats.tfrecord.framing import OVERHEAD, Bytes

# Each worker holds 16 bytes for every record.
_MOST_RECORDS = 4_000_000
# Smaller ones would each make the disk read and write pages that are mostly their neighbours'.
LEAST_RECORD_BYTES = 16 << 10
_PREFIX = "placed-"


class Coming(NamedTuple):
    """Some of a series' records."""

    series: int
    keys: NDArray[np.uint64]
    sizes: NDArray[np.int64]
    """Of the payloads."""


def can_be_placed(coming: Sequence[Coming], plan: Plan[Any]) -> bool:
    """A reject that the run survives would leave holes in the files."""
    is_all_or_nothing = plan.config.max_rejects == len(plan.result.rejects) or len(plan.inputs) == 1
    records = sum(len(each.keys) for each in coming)
    return (
        is_all_or_nothing
        and not storage.is_url(plan.destination.folder)
        and all(series.file_count and not series.gzip for series in plan.destination.series)
        and 0 < records <= _MOST_RECORDS
        and sum(int(each.sizes.sum()) for each in coming) >= records * LEAST_RECORD_BYTES
    )


def _misfit() -> RecordmillError:
    message = "The counts do not agree: records do not fill their places. Please report this bug."
    return RecordmillError(message, code="internal")


class _Place(NamedTuple):
    shard: int
    offset: int
    size: int
    following: int
    """The shard's bytes after it."""


class _SeriesPlaces(NamedTuple):
    keys: NDArray[np.uint64]
    edges: NDArray[np.int64]
    """Where each record starts if all shards lie end to end, and then their end."""
    shard_edges: NDArray[np.int64]

    @classmethod
    def of(cls, coming: Sequence[Coming], shards: int) -> "_SeriesPlaces":
        keys = np.concatenate([np.zeros(0, np.uint64), *(each.keys for each in coming)])
        sizes = np.concatenate([np.zeros(0, np.int64), *(each.sizes for each in coming)])
        order = keys.argsort()
        keys, edges = keys[order], np.append(0, np.cumsum(sizes[order] + OVERHEAD))
        least = np.array([least_key(shard, shards) for shard in range(shards)], np.uint64)
        return cls(keys, edges, np.append(edges[keys.searchsorted(least)], edges[-1]))

    def place_of(self, key: int) -> _Place:
        at, shard = self.keys.searchsorted(np.uint64(key)), shard_of(key, len(self.shard_edges) - 1)
        start, stop = self.edges[at : at + 2].tolist()
        first, last = self.shard_edges[shard : shard + 2].tolist()
        return _Place(shard, start - first, stop - start, last - stop)


@dataclass(frozen=True)
class Places:
    """A task's stats are its series, its records' keys and, by shard, what it has written there."""

    folder: str
    digest: str
    series: Sequence[_SeriesPlaces]

    def path(self, series: int, shard: int) -> str:
        return os.path.join(self.folder, f"{_PREFIX}{self.digest}-{series}-{shard}")

    def _summed(self, series: int, frames: Iterable[tuple[int, Bytes]]) -> list[list[int]]:
        """Returns a row for each shard: its number, records, bytes and share of the checksum.

        A file's CRC32 is the XOR of those of its pieces, each shifted by what follows it.
        """
        rows: dict[int, list[int]] = {}
        for key, frame in frames:
            place = self.series[series].place_of(key)
            row = rows.setdefault(place.shard, [place.shard, 0, 0, 0])
            row[1] += 1
            row[2] += len(frame)
            row[3] ^= isal_zlib.crc32_combine(isal_zlib.crc32(frame), 0, place.following)
        return sorted(rows.values())

    def write(self, batches: Iterable[KeyedFrames], task: Task, result: Result) -> None:
        keys = []

        def written() -> Iterator[tuple[int, Bytes]]:
            for key, frame in itertools.chain.from_iterable(map(KeyedFrames.items, batches)):
                place = self.series[task.series].place_of(key)
                if len(frame) != place.size:
                    raise _misfit()
                path = self.path(task.series, place.shard)
                with storage.write_within(path, place.offset) as file:
                    file.write(frame)
                keys.append(key)
                yield key, frame

        rows = self._summed(task.series, written())
        result.stats[_PREFIX + task.key] = task.series, keys, rows
        # So that a run which resumes this one keeps the files.
        for shard, *_ in rows:
            result.chunks.append(Chunk(task.order, self.path(task.series, shard), Checksum()))

    def still_hold(self, task: Task, result: Result) -> bool:
        """Reads back what a stopped run has written."""
        series, keys, rows = result.stats[_PREFIX + task.key]

        def read(key: int) -> tuple[int, bytes]:
            place = self.series[series].place_of(key)
            return key, storage.read_bytes(self.path(series, place.shard), place.offset, place.size)

        return bool(self._summed(series, map(read, keys)) == rows)

    def chunks(self, total: Result) -> Iterator[Chunk]:
        """Yields each shard's file, once all tasks have written theirs."""
        sums = [np.zeros((len(each.shard_edges) - 1, 3), np.int64) for each in self.series]
        for name in (name for name in total.stats if name.startswith(_PREFIX)):
            series, _, rows = total.stats[name]
            for shard, records, size, crc32 in rows:
                sums[series][shard, :2] += records, size
                sums[series][shard, 2] ^= crc32
        for series, own in enumerate(sums):
            if (own[:, 1] != np.diff(self.series[series].shard_edges)).any():
                raise _misfit()
            for shard, (records, size, crc32) in enumerate(own.tolist()):
                if records:
                    path = self.path(series, shard)
                    yield Chunk(0, path, Checksum(size, crc32), records, series, shard)


def make_places(coming: Sequence[Coming], plan: Plan[Any], run: Run) -> Places:
    """Also makes the shards' files, at their full size."""
    all_series, digest = [], hashlib.sha256(plan.work_key.encode())
    for number, series in enumerate(plan.destination.series):
        own = [each for each in coming if each.series == number]
        all_series.append(_SeriesPlaces.of(own, series.file_count or 1))
        for table in all_series[-1]:
            digest.update(table.data)
    places = Places(run.staging, digest.hexdigest()[:32], all_series)
    for file in storage.list_files(run.staging):
        if storage.split(file.path)[1].startswith(_PREFIX) and places.digest not in file.path:
            storage.remove(file.path)
    for number, own_places in enumerate(all_series):
        for shard, size in enumerate(np.diff(own_places.shard_edges).tolist()):
            with open(places.path(number, shard), "ab") as made:
                storage.reserve(made, size)
    return places
