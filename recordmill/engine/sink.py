"""What Beam's `WriteToTFRecord` leaves to us: it neither counts, checksums nor syncs its files.

Nor does it tell where it puts what. So an input's records are found again by their content.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from isal import isal_zlib

from recordmill import storage
from recordmill.dataset.checksums import TRUSTED, Checksum, check_file
from recordmill.dataset.staging import StagedFile, record_format
from recordmill.engine.chunks import Batch, RangeTracker, frame_key
from recordmill.engine.convert import MakeBatches, copy_or_convert, tracked
from recordmill.engine.result import Entry, Result
from recordmill.engine.run import Handoff, Run
from recordmill.engine.task import Task
from recordmill.formats.tfrecord.framing import Frames
from recordmill.storage.base import FileInfo

PREFIX = "shard"
_EMPTY_GZIP_BYTES = 20
# Inputs that begin with the same record are told apart by their sizes, up to this many.
_MOST_SIZES = 16

Sizes = dict[int, set[int]]
"""By the key of an input's first frame, the bytes of all its frames."""


class Content(NamedTuple):
    """Stands for a byte range's file until it has been found."""

    series: int
    first_frame: int
    size: int
    crc32: int


class SinkFile(NamedTuple):
    path: str
    name: str
    sizes: Handoff[Sizes]


def sink_folder(run: Run, series: int) -> str:
    return storage.join(run.staging, f"{run.id}-series{series}")


def convert_for_the_sink(
    convert: MakeBatches, task: Task, run: Run, result: Result
) -> Iterator[Batch]:
    tracker = RangeTracker()
    yield from tracked(copy_or_convert(convert, task, run, result), tracker, run)

    def with_ranges(name: str, entry: Entry) -> Entry:
        entry.ranges = [
            each._replace(file=Content(series, each.file, each.size, each.crc32), first=0, offset=0)
            for (series, _), each in tracker.ranges[name].items()
        ]
        return entry

    result.change_entries(with_ranges)


def contents_of(result: Result) -> list[Content]:
    return [each.file for entry in result.entries.values() for each in entry.ranges]


def sink_files(folder: str) -> list[FileInfo]:
    """Returns the files of the sink's last attempt.

    The names that the sink emits will not do: when its last step is retried, it leaves out those
    already renamed. And a restarted job leaves the files of any other shard count beside its own.
    """
    files = [
        file
        for file in storage.list_files(folder)
        if storage.split(file.path)[1].startswith(f"{PREFIX}-")
    ]
    if not files:
        return []
    by_count = defaultdict(list)
    for file in files:
        by_count[int(file.path.rpartition("-of-")[2])].append(file)

    # Times come last, since on some disks each node stamps its files by its own clock.
    def rank(count: int) -> tuple[bool, int]:
        return len(by_count[count]) == count, max(file.modified_ns for file in by_count[count])

    return sorted(by_count[max(by_count, key=rank)])


def files_to_check(number: int, contents: Iterable[Content], run: Run) -> list[SinkFile]:
    """Gives final names to a series' files, but for the empty ones."""
    sizes: Sizes = defaultdict(set)
    for content in contents:
        known = sizes[content.first_frame]
        if content.series == number and len(known) < _MOST_SIZES:
            known.add(content.size)
    series, handoff = run.destination.series[number], run.hand_off(sizes)
    empty_bytes = _EMPTY_GZIP_BYTES if series.gzip else 0
    paths = [file.path for file in sink_files(sink_folder(run, number)) if file.size > empty_bytes]
    return [
        SinkFile(path, series.file_name(shard, len(paths)), handoff)
        for shard, path in enumerate(paths)
    ]


class _Finder:
    """Follows a file's frames, and notes each byte range that may be one input's records."""

    def __init__(self, series: int, name: str, sizes: Sizes, result: Result) -> None:
        self._series, self._name, self._sizes, self._places = series, name, sizes, result.places
        self._read, self._records = Checksum(), 0
        # By where they would end: their first frame, record, offset and the CRC so far.
        self._begun: dict[int, list[tuple[int, int, int, int]]] = defaultdict(list)

    def watch(self, frames: Frames) -> None:
        data, read = memoryview(frames.data), self._read
        for start, stop in itertools.pairwise([0, *frames.ends.tolist()]):
            frame = data[start:stop]
            key = frame_key(frame)
            for size in self._sizes.get(key, ()):
                self._begun[read.size + size].append((key, self._records, read.size, read.crc32))
            read.update(frame)
            self._records += 1
            for key, first, offset, crc32_before in self._begun.pop(read.size, ()):
                size = read.size - offset
                crc32 = read.crc32 ^ isal_zlib.crc32_combine(crc32_before, 0, size)
                places = self._places.setdefault(Content(self._series, key, size, crc32), [])
                places.append((self._name, first, offset))


def _sum_of(frames: Frames) -> int:
    """Of the records' checksums and sizes, each scrambled so that differences do not cancel."""
    last_bytes = frames.ends[:, None] + np.arange(-4, 0)
    checksums = np.frombuffer(frames.data, np.uint8)[last_bytes].view("<u4").ravel()
    keys = frames.sizes.astype(np.uint64) << np.uint64(32) | checksums
    keys *= np.uint64(0x9E3779B97F4A7C15)
    return int((keys ^ keys >> np.uint64(29)).sum())


def check_sink_file(file: SinkFile, series: int, run: Run, result: Result) -> None:
    """Reads it back, and enters it as a shard."""
    sizes, records_sum = run.load_once(file.sizes), 0
    finder = _Finder(series, file.name, sizes, result)

    def watch(frames: Frames) -> None:
        nonlocal records_sum
        records_sum += _sum_of(frames)
        if sizes:
            finder.watch(frames)

    with ThreadPoolExecutor(1) as pool:
        synced = pool.submit(storage.sync, file.path)
        records, checksum = check_file(file.path, TRUSTED, watch)
        synced.result()
    kind = record_format(run.destination.series[series].gzip)
    staged = StagedFile.of(file.path, file.name, kind, checksum, records)
    result.files.append(replace(staged, records_sum=records_sum))
