"""Writing mixed records straight to their places in the final files.

That gives the bytes that `mixing` does, with a third of the writing. It is for a local run alone:
on a network disk, two machines must never write within one page.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from recordmill.dataset.checksums import Checksum
from recordmill.dataset.layout import Destination
from recordmill.engine.books import StagedFile, Tally
from recordmill.engine.entries import Part
from recordmill.engine.plan import Plan
from recordmill.engine.run import Run
from recordmill.engine.units import Unit
from recordmill.errors import RecordmillError
from recordmill.formats import storage
from recordmill.formats.tfrecord.framing import OVERHEAD, Bytes, frame_records

# Each worker holds 16 bytes for every record.
_MOST_RECORDS = 4_000_000
# Smaller ones would each make the disk read and write pages that are mostly their neighbours'.
LEAST_RECORD_BYTES = 16 << 10
_PREFIX, _WRITTEN = "placed-", "written"


def pays(destination: Destination, sizes: Sequence[NDArray[np.int64]]) -> bool:
    records = sum(map(len, sizes))
    return (
        not storage.is_url(destination.folder)
        and all(series.file_count and not series.gzip for series in destination.series)
        and 0 < records <= _MOST_RECORDS
        and sum(int(each.sum()) for each in sizes) >= records * LEAST_RECORD_BYTES
    )


def _misfit() -> RecordmillError:
    message = "The books do not balance: records do not fill their places. Please report this bug."
    return RecordmillError(message, code="internal")


class PlacedFile(NamedTuple):
    path: str
    name: str
    checksum: Checksum
    records: int

    def staged(self) -> StagedFile:
        storage.sync(self.path)
        return StagedFile.of(self.path, self.name, "tfrecord", self.checksum, self.records)


class _Slot(NamedTuple):
    shard: int
    offset: int
    size: int
    following: int
    """The file's bytes after it."""


class _Series(NamedTuple):
    keys: NDArray[np.uint64]
    edges: NDArray[np.int64]
    """Where each record starts if all shards lie end to end, and then their end."""
    shard_edges: NDArray[np.int64]

    def slot(self, key: int) -> _Slot:
        at = int(self.keys.searchsorted(np.uint64(key)))
        (start, stop), shard = (
            self.edges[at : at + 2].tolist(),
            key * (len(self.shard_edges) - 1) >> 64,
        )
        first, last = self.shard_edges[shard : shard + 2].tolist()
        return _Slot(shard, start - first, stop - start, last - stop)


def _enter(written: dict[str, list[int]], slot: _Slot, frame: Bytes) -> None:
    """A file's CRC32 is the XOR of those of its pieces, each shifted by what follows it."""
    totals = written.setdefault(str(slot.shard), [0, 0, 0])
    totals[0] += 1
    totals[1] += len(frame)
    totals[2] ^= isal_zlib.crc32_combine(isal_zlib.crc32(frame), 0, slot.following)


@dataclass(frozen=True)
class Slots:
    folder: str
    digest: str
    series: Sequence[_Series]

    def path(self, series: int, shard: int) -> str:
        return os.path.join(self.folder, f"{_PREFIX}{self.digest}-{series}-{shard}")

    def place(self, keyed: Iterable[tuple[int, Bytes]], unit: Unit, tally: Tally) -> None:
        written = dict[str, list[int]]()
        for key, payload in keyed:
            slot, frame = self.series[unit.series].slot(key), frame_records([payload]).data
            if len(frame) != slot.size:
                raise _misfit()
            with storage.write_within(self.path(unit.series, slot.shard), slot.offset) as file:
                file.write(frame)
            _enter(written, slot, frame)
        tally.findings[_WRITTEN] = unit.series, written
        # So that a run which resumes this one keeps the files.
        paths = (self.path(unit.series, int(shard)) for shard in written)
        tally.parts += (Part(unit.order, path, Checksum()) for path in paths)

    def holds(self, keys: Iterable[NDArray[np.uint64]], unit: Unit, tally: Tally) -> bool:
        """Reads back what a stopped run has written."""
        found = dict[str, list[int]]()
        for key in (key for some in keys for key in some.tolist()):
            slot = self.series[unit.series].slot(key)
            _enter(found, slot, storage.read_bytes(self.path(unit.series, slot.shard), *slot[1:3]))
        return bool(found == tally.findings[_WRITTEN][1])

    def files(self, tallies: Iterable[Tally], plan: Plan[Any]) -> Iterator[PlacedFile]:
        totals = [np.zeros((len(each.shard_edges) - 1, 3), np.int64) for each in self.series]
        placed = (each.findings[_WRITTEN] for each in tallies if _WRITTEN in each.findings)
        for series, written in placed:
            for shard, (records, size, crc32) in written.items():
                totals[series][int(shard), :2] += records, size
                totals[series][int(shard), 2] ^= crc32
        for number, (series, own) in enumerate(zip(plan.destination.series, totals, strict=True)):
            if (own[:, 1] != np.diff(self.series[number].shard_edges)).any():
                raise _misfit()
            for shard, (records, size, crc32) in enumerate(own.tolist()):
                name = series.file_name(shard, len(own))
                yield PlacedFile(self.path(number, shard), name, Checksum(size, crc32), records)


def make_slots(
    shares: Sequence[tuple[int, NDArray[np.uint64], NDArray[np.int64]]], plan: Plan[Any], run: Run
) -> Slots:
    """From each share's series, keys and sizes. Makes the files, at their full size."""
    tables, digest = [], hashlib.sha256(plan.work_key.encode())
    for number, series in enumerate(plan.destination.series):
        own = [share for share in shares if share[0] == number]
        keys = np.concatenate([np.zeros(0, np.uint64), *(each[1] for each in own)])
        sizes = np.concatenate([np.zeros(0, np.int64), *(each[2] for each in own)])
        order, shards = keys.argsort(), series.file_count or 1
        keys, edges = keys[order], np.append(0, np.cumsum(sizes[order] + OVERHEAD))
        least = np.array([-(-(shard << 64) // shards) for shard in range(shards)], np.uint64)
        tables.append(_Series(keys, edges, np.append(edges[keys.searchsorted(least)], edges[-1])))
        for table in tables[-1]:
            digest.update(table.data)
    slots = Slots(run.staging, digest.hexdigest()[:32], tables)
    for file in storage.list_files(run.staging):
        if storage.split(file.path)[1].startswith(_PREFIX) and slots.digest not in file.path:
            storage.remove(file.path)
    for number, own_table in enumerate(tables):
        for shard, size in enumerate(np.diff(own_table.shard_edges).tolist()):
            with open(slots.path(number, shard), "ab") as made:
                storage.reserve(made, size)
    return slots
