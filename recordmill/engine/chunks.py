"""Writing a task's records to chunks, and reading chunks and byte ranges back.

A cluster may repeat any call, so every attempt writes under a new name.
"""

import contextlib
import io
import itertools
import math
import struct
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib

from recordmill import storage
from recordmill.dataset.checksums import Checksum
from recordmill.dataset.layout import Series
from recordmill.engine.result import ByteRange, Chunk, Source
from recordmill.engine.run import Run, changed_file
from recordmill.engine.task import Task
from recordmill.formats.files import NPY_ERRORS, kept_open
from recordmill.formats.tfrecord.framing import OVERHEAD, Bytes, Frames
from recordmill.formats.tfrecord.gzip_blocks import (
    GZIP_HEADER,
    BlockCutter,
    BlockReader,
    deflate_block,
)
from recordmill.storage.base import ReadAt

_READ_BYTES = 1 << 20
_FLUSHED_BYTES = 16 << 20
_MOST_OPEN = 32
_LENGTH = struct.Struct("<Q")
_CHUNKS_PER_SIZED_SHARD = 16

UNREADABLE: Any = (OSError, isal_zlib.error, *NPY_ERRORS)


class Batch(NamedTuple):
    """Records for one shard of one of the destination's series."""

    series: int
    shard: int
    frames: Frames
    names: Sequence[str] = ()
    """The inputs that gave them, each as many as the others."""


def frame_key(frame: Bytes) -> int:
    """Its size and its checksum, which all but tell it from any other."""
    return len(frame) << 32 | int.from_bytes(frame[-4:], "little")


class RangeTracker:
    """Follows one task's batches, and notes where each input's records lie in each shard's chunk.

    The `file` of these ranges is the key of their first frame.
    """

    def __init__(self) -> None:
        self._written: dict[tuple[int, int], tuple[int, int]] = {}
        self.ranges: dict[str, dict[tuple[int, int], ByteRange]] = defaultdict(dict)
        """By the input's name, and then by series and shard."""

    def add(self, batch: Batch) -> None:
        if not batch.names:
            return
        target, data = (batch.series, batch.shard), memoryview(batch.frames.data)
        ends = batch.frames.ends
        first, offset = self._written.get(target, (0, 0))
        self._written[target] = first + len(ends), offset + len(data)
        count, start = len(ends) // len(batch.names), 0
        for at, name in enumerate(batch.names):
            stop = int(ends[(at + 1) * count - 1])
            before = self.ranges[name].get(target)
            if before is None:
                key = frame_key(data[start : ends[at * count]])
                before = ByteRange(key, first + at * count, 0, offset + start, 0, 0)
            self.ranges[name][target] = ByteRange(
                before.file,
                before.first,
                before.records + count,
                before.offset,
                before.size + stop - start,
                isal_zlib.crc32(data[start:stop], before.crc32),
            )
            start = stop


class _ChunkWriter:
    def __init__(self, chunk: Chunk, is_final: bool) -> None:
        """`chunk` says where the records go, and has none yet."""
        self.chunk = chunk
        self.closing = contextlib.ExitStack()
        opened = storage.write_within(*chunk.within) if chunk.within else storage.create(chunk.path)
        self._file = self.closing.enter_context(opened)
        self._cutter = BlockCutter() if chunk.is_gzip else None
        self._blocks: list[tuple[int, int, int]] = []
        self._records = 0
        self._next_flush = _FLUSHED_BYTES if is_final else math.inf

    def write(self, frames: Frames) -> None:
        self._records += len(frames.ends)
        if self._cutter:
            self._deflate(self._cutter.add(frames))
        else:
            self._store(frames.data)

    def finish(self) -> Chunk:
        with self.closing:
            if self._cutter:
                self._deflate(self._cutter.flush())
        return replace(self.chunk, records=self._records, blocks=tuple(self._blocks))

    def _deflate(self, blocks: Iterable[tuple[bytearray, int]]) -> None:
        for block, records in blocks:
            deflated = deflate_block(block)
            self.chunk.inflated.update(block)
            self._blocks.append((len(deflated), len(block), records))
            self._store(deflated)

    def _store(self, data: Bytes) -> None:
        self._file.write(data)
        self.chunk.stored.update(data)
        if self.chunk.stored.size > self._next_flush:
            storage.start_flushing(self.chunk.path, self._file)
            self._next_flush += _FLUSHED_BYTES


def shared_file(series: int, run: Run) -> str:
    """Returns the one in which all tasks of a series write their chunks, each at its own place."""
    return storage.join(run.staging, f"{run.id}-{series}")


def _new_chunk(task: Task, series: int, shard: int, run: Run) -> Chunk:
    is_gzip, within = run.plan.destination.series[series].gzip, None
    # This saves two fifths of the time of `pyramids`. On a network disk, two machines must never
    # write within one page.
    if task.starts and run.writes_to_a_disk_locally:
        within = shared_file(series, run), task.starts[series]
    path = run.new_scratch_path()
    return Chunk(task.order, path, Checksum(), 0, series, shard, is_gzip, within=within)


def write_chunks(task: Task, batches: Iterable[Batch], run: Run) -> list[Chunk]:
    """Writes a chunk for each shard that has records. A shard's batches must come in a row."""
    writers: dict[int, _ChunkWriter] = {}
    chunks = []
    with contextlib.ExitStack() as open_files:
        for series, shard, frames, _ in batches:
            if series in writers and writers[series].chunk.shard != shard:
                chunks.append(writers.pop(series).finish())
            if series not in writers:
                chunk = _new_chunk(task, series, shard, run)
                writers[series] = _ChunkWriter(chunk, is_final=task.fills_its_shard)
                open_files.enter_context(writers[series].closing)
            writers[series].write(frames)
        return chunks + [writer.finish() for writer in writers.values()]


def write_chunk(order: int, pieces: Iterable[Bytes], run: Run) -> Chunk:
    """For bytes that need no compressing."""
    chunk = Chunk(order, run.new_scratch_path(), Checksum())
    with storage.create(chunk.path) as file:
        for piece in pieces:
            file.write(piece)
            chunk.stored.update(piece)
    return chunk


def _cut(frames: Frames, most_bytes: int) -> Iterator[Frames]:
    cuts = np.flatnonzero(np.diff(frames.ends // most_bytes)) + 1
    for first, last in itertools.pairwise([0, *cuts.tolist(), len(frames.ends)]):
        yield frames.between(first, last)


def in_small_chunks(batches: Iterable[Batch], all_series: Sequence[Series]) -> Iterator[Batch]:
    """Where shards have a size, numbers small chunks in their place, which later fill the shards.

    An input's records stay together.
    """
    numbers, held = Counter[int](), Counter[int]()
    last_names: Sequence[str] = ()
    for batch in batches:
        series, shard_size = batch.series, all_series[batch.series].size
        if not shard_size:
            yield batch
            continue
        most_bytes = shard_size // _CHUNKS_PER_SIZED_SHARD
        for frames in [batch.frames] if batch.names else _cut(batch.frames, most_bytes):
            # An input's batches differ when it is copied, but its first record does not.
            coming = int(frames.ends[0 if batch.names else -1])
            continues_an_input = bool(batch.names) and batch.names == last_names
            if held[series] and held[series] + coming > most_bytes and not continues_an_input:
                numbers[series] += 1
                held[series] = 0
            held[series] += len(frames.data)
            last_names = batch.names
            yield Batch(series, numbers[series], frames, batch.names)


def read_chunk(chunk: Chunk) -> Iterator[bytes]:
    """Yields what was written, or fails if it has changed."""
    found, source = Checksum(), chunk.source
    with storage.open_file(source.path) as file:
        file.seek(source.start)
        while piece := file.read(min(_READ_BYTES, chunk.stored.size - found.size)):
            found.update(piece)
            yield piece
    if found != chunk.stored:
        raise changed_file(source.path)


@contextlib.contextmanager
def _opened(source: Source) -> Iterator[ReadAt]:
    if not source.is_gzip:
        read_at = storage.open_at_random(source.path)
        yield lambda size, offset: read_at(size, source.start + offset)
        return
    if source.block_table and storage.stat(source.block_table):
        table = np.load(io.BytesIO(storage.read_bytes(source.block_table)))
    else:
        start = source.start if source.blocks else len(GZIP_HEADER)
        table = np.array([(start, 0, 0), *source.blocks]).cumsum(axis=0)
    with storage.open_file(source.path) as file:
        yield BlockReader(file, table).read_at


def _whole_frames(data: bytes) -> list[int]:
    ends, end = [], 0
    while end + OVERHEAD <= len(data):
        end += _LENGTH.unpack_from(data, end)[0] + OVERHEAD
        if end <= len(data):
            ends.append(end)
    return ends


def read_range(wanted: ByteRange) -> Iterator[Frames]:
    """Raises one of `UNREADABLE`, at the latest at its end, unless they are the very records."""
    found, rest, records = Checksum(), b"", 0
    with kept_open(_opened, wanted.file, most=_MOST_OPEN) as read_at:
        while found.size < wanted.size:
            size = wanted.size - found.size
            if wanted.records > 1:
                size = min(size, max(_READ_BYTES, len(rest)))
            piece = read_at(size, wanted.offset + found.size)
            if not piece:
                break
            found.update(piece)
            rest += piece
            ends = _whole_frames(rest)
            if ends:
                yield Frames(rest[: ends[-1]], np.array(ends, np.int64))
                rest = rest[ends[-1] :]
                records += len(ends)
    if (found.size, found.crc32, records) != (wanted.size, wanted.crc32, wanted.records):
        raise ValueError("the records have changed")
