"""Chunks whose records are in the order of their 64-bit keys, so that any range can be read.

Such a file has a sample of its keys, then a row for each record, and then the records' frames.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill import storage
from recordmill.batches import runs_of
from recordmill.engine.chunks import write_chunk
from recordmill.engine.result import Chunk
from recordmill.engine.run import Run, changed_file
from recordmill.formats.tfrecord.framing import OVERHEAD, Bytes, Frames, frame_records
from recordmill.formats.tfrecord.scan import frame_ends

LAST_KEY = 2**64 - 1
# The frames have checksums of their own, and `check` is the key's.
_ROW = np.dtype([("key", "<u8"), ("end", "<u4"), ("check", "<u4")])
_KEY = _ROW["key"]
_BATCH_BYTES = 1 << 20
_SMALL_RECORD_BYTES, _LARGE_RECORD_BYTES = 2 << 10, 256 << 10
_MANY_RECORDS = 20_000
# What sorting a record takes, beyond its bytes.
_BYTES_PER_RECORD = 80


def shard_of(key: int, shards: int) -> int:
    """Each shard is a range of keys."""
    return key * shards >> 64


def least_key(shard: int, shards: int) -> int:
    return ((shard << 64) + shards - 1) // shards


class KeyedFrames(NamedTuple):
    keys: NDArray[np.uint64]
    frames: Frames

    @property
    def weight(self) -> int:
        """The memory that sorting them takes."""
        return len(self.frames.data) + len(self.keys) * _BYTES_PER_RECORD

    def items(self) -> Iterator[tuple[int, memoryview]]:
        """Yields each record's key and frame."""
        view, start = memoryview(self.frames.data), 0
        for key, end in zip(self.keys.tolist(), self.frames.ends.tolist(), strict=True):
            yield key, view[start:end]
            start = end

    def picked(self, is_wanted: NDArray[np.bool_]) -> "KeyedFrames":
        return KeyedFrames(self.keys[is_wanted], self.frames.picked(is_wanted))


def framed(keyed_payloads: Iterable[tuple[int, Bytes]]) -> Iterator[KeyedFrames]:
    for some in runs_of(keyed_payloads, lambda each: len(each[1]) + OVERHEAD, _BATCH_BYTES):
        keys, payloads = zip(*some, strict=True)
        yield KeyedFrames(np.array(keys, np.uint64), frame_records(payloads))


class Sorted:
    """Records in the order of their keys. Their bytes stay where they are until they are asked for.

    Records with equal keys keep the order in which they were given.
    """

    def __init__(
        self, held: Sequence[KeyedFrames], left_out: NDArray[np.uint64] | None = None
    ) -> None:
        none = np.zeros(0, np.int64)
        keys = np.concatenate([none.astype(np.uint64), *(each.keys for each in held)])
        # The stable sort is several times slower, and random keys do not need it.
        order = keys.argsort()
        if not np.diff(keys[order]).all():
            order = keys.argsort(kind="stable")
        if left_out is not None and len(left_out):
            order = order[~np.isin(keys[order], left_out)]
        self.keys = keys[order]
        self.sizes = np.concatenate([none, *(each.frames.sizes for each in held)])[order]
        self._order, self._held = order, [each.frames for each in held]

    @functools.cached_property
    def _take(self) -> Callable[[NDArray[np.intp]], Frames]:
        """Returns a function that gives records by their places among those that were given."""
        if len(self.sizes) >= _MANY_RECORDS and self.sizes.mean() < _SMALL_RECORD_BYTES:
            # It imports Arrow, which costs more than a few records do.
            from recordmill.formats.tfrecord.by_column import gathered

            return gathered(self._held)
        views = [memoryview(each.data) for each in self._held]
        sources = np.repeat(np.arange(len(views)), [len(each.ends) for each in self._held])
        ends = np.concatenate([each.ends for each in self._held])
        sizes = np.concatenate([each.sizes for each in self._held])

        def take(places: NDArray[np.intp]) -> Frames:
            starts = ends[places] - sizes[places]
            spans = zip(
                sources[places].tolist(), starts.tolist(), ends[places].tolist(), strict=True
            )
            frames = [views[source][start:end] for source, start, end in spans]
            data = frames[0] if len(frames) == 1 else b"".join(frames)
            return Frames(data, np.cumsum(sizes[places]))

        return take

    def batches(self, first: int = 0, last: int | None = None) -> Iterator[KeyedFrames]:
        totals = np.cumsum(self.sizes[first:last])
        if not len(totals):
            return
        # Large records each make a batch, which needs no copying.
        are_large = totals[-1] >= len(totals) * _LARGE_RECORD_BYTES
        cuts = np.flatnonzero(np.diff(totals if are_large else totals // _BATCH_BYTES)) + 1
        for start, stop in itertools.pairwise([0, *cuts.tolist(), len(totals)]):
            some = slice(first + start, first + stop)
            yield KeyedFrames(self.keys[some], self._take(self._order[some]))


class SortedChunk(NamedTuple):
    """All that reading one takes."""

    path: str
    records: int

    @classmethod
    def of(cls, chunk: Chunk) -> "SortedChunk":
        return cls(chunk.path, chunk.records)

    @property
    def step(self) -> int:
        """Between the sampled keys. It makes the sample as cheap to read as the rows beside one."""
        return math.isqrt(self.records) // 2 + 1

    @property
    def rows_offset(self) -> int:
        return math.ceil(self.records / self.step) * _KEY.itemsize

    @property
    def frames_offset(self) -> int:
        return self.rows_offset + self.records * _ROW.itemsize


def weight_of(chunk: Chunk) -> int:
    """Returns that of its records, which does not depend on how they were divided among chunks."""
    frame_bytes = chunk.stored.size - SortedChunk.of(chunk).frames_offset
    return frame_bytes + chunk.records * _BYTES_PER_RECORD


def _checks(keys: NDArray[np.uint64]) -> NDArray[np.uint32]:
    return (keys ^ keys >> np.uint64(32)).astype(np.uint32)


def write_sorted(held: Sequence[KeyedFrames], order: int, series: int, run: Run) -> Chunk:
    records = Sorted(held)
    rows = np.empty(len(records.keys), _ROW)
    rows["key"], rows["check"] = records.keys, _checks(records.keys)
    rows["end"] = np.cumsum(records.sizes)
    sample = rows["key"][:: SortedChunk("", len(rows)).step]
    frames = (batch.frames.data for batch in records.batches())
    chunk = write_chunk(order, itertools.chain([sample.tobytes(), rows.tobytes()], frames), run)
    return replace(chunk, records=len(rows), series=series)


def _read_rows(file: IO[bytes], chunk: SortedChunk, start: int, stop: int) -> NDArray[Any]:
    file.seek(chunk.rows_offset + start * _ROW.itemsize)
    data = file.read(max(stop - start, 0) * _ROW.itemsize)
    if len(data) != (stop - start) * _ROW.itemsize:
        raise changed_file(chunk.path)
    rows = np.frombuffer(data, _ROW)
    if (rows["check"] != _checks(rows["key"])).any():
        raise changed_file(chunk.path)
    return rows


def read_keys(chunk: SortedChunk) -> NDArray[np.uint64]:
    with storage.open_file(chunk.path) as file:
        return _read_rows(file, chunk, 0, chunk.records)["key"]


def read_sorted(chunk: SortedChunk, first_key: int, last_key: int) -> KeyedFrames:
    """Returns the records from the one key to the other, both included."""
    first, last = np.uint64(first_key), np.uint64(last_key)
    with storage.open_file(chunk.path) as file:
        data = file.read(chunk.rows_offset)
        if len(data) != chunk.rows_offset:
            raise changed_file(chunk.path)
        sample = np.frombuffer(data, _KEY)
        start = max(int(sample.searchsorted(first)) - 1, 0) * chunk.step
        stop = min(int(sample.searchsorted(last, "right")) * chunk.step + 1, chunk.records)
        rows = _read_rows(file, chunk, start, stop)
        keys = np.ascontiguousarray(rows["key"])
        low, high = int(keys.searchsorted(first)), int(keys.searchsorted(last, "right"))
        # A row beyond each end of the range shows that the sample has hidden none.
        if (start and not low) or (stop < chunk.records and high == len(rows)):
            raise changed_file(chunk.path)
        begin, end = np.append(0, rows["end"])[[low, high]].tolist()
        file.seek(chunk.frames_offset + begin)
        data = file.read(max(end - begin, 0))
    ends = frame_ends(data)
    if len(ends) != high - low:
        raise changed_file(chunk.path)
    return KeyedFrames(keys[low:high], Frames(data, ends))
