"""Scratch files of records in the order of their keys, from which any range of keys can be read.

A spill is the number of the first record in each cell of keys, a row for each record, and the
records' frames.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.engine.entries import Part
from recordmill.engine.parts import write_scratch
from recordmill.engine.run import Run, changed_file
from recordmill.formats import storage
from recordmill.formats.tfrecord.framing import Frames
from recordmill.formats.tfrecord.scan import frame_ends

_CELL_BITS = 14
CELLS = 1 << _CELL_BITS
_CELL_SHIFT = np.uint64(64 - _CELL_BITS)
_TABLE_BYTES = 4 * (CELLS + 1)
# The frames have checksums of their own, and `check` is the key's.
_ROW = np.dtype([("key", "<u8"), ("start", "<u4"), ("check", "<u4")])
_BATCH_BYTES = 1 << 20
# What sorting a record takes, beyond its bytes.
_BYTES_PER_RECORD = 80


class KeyedFrames(NamedTuple):
    keys: NDArray[np.uint64]
    frames: Frames

    @property
    def weight(self) -> int:
        return len(self.frames.data) + len(self.keys) * _BYTES_PER_RECORD


def spill_weight(spill: Part) -> int:
    """Of its records, however many spills they were divided among."""
    return spill.stored.size - _TABLE_BYTES + spill.records * (_BYTES_PER_RECORD - _ROW.itemsize)


def _checks(keys: NDArray[np.uint64]) -> NDArray[np.uint32]:
    return (keys ^ keys >> np.uint64(32)).astype(np.uint32)


class Sorted:
    """Records in the order of their keys. They stay where they are until they are asked for."""

    def __init__(self, held: Sequence[KeyedFrames], left_out: Sequence[int] = ()) -> None:
        none = np.zeros(0, np.int64)
        keys = np.concatenate([none.astype(np.uint64), *(each.keys for each in held)])
        order = keys.argsort()
        order = order[~np.isin(keys[order], left_out)] if len(left_out) else order
        self.keys = keys[order]
        self._ends = np.concatenate([none, *(each.frames.ends for each in held)])[order]
        self.sizes = np.concatenate([none, *(each.frames.sizes for each in held)])[order]
        self._sources = np.repeat(np.arange(len(held)), [len(each.keys) for each in held])[order]
        self._views = [memoryview(each.frames.data) for each in held]

    def batches(self, first: int = 0, last: int | None = None) -> Iterator[KeyedFrames]:
        totals, views = np.cumsum(self.sizes[first:last]), self._views
        cuts = np.flatnonzero(np.diff(totals // _BATCH_BYTES)) + 1
        edges = [0, *cuts.tolist(), len(totals)] if len(totals) else []
        for start, stop in itertools.pairwise(edges):
            some = slice(first + start, first + stop)
            ends, sizes = self._ends[some], self.sizes[some]
            places = self._sources[some].tolist(), (ends - sizes).tolist(), ends.tolist()
            data = b"".join([views[at][a:b] for at, a, b in zip(*places, strict=True)])
            yield KeyedFrames(self.keys[some], Frames(data, np.cumsum(sizes)))


def write_spill(held: Sequence[KeyedFrames], order: int, series: int, run: Run) -> Part:
    rows = np.empty(len((records := Sorted(held)).keys), _ROW)
    rows["key"], rows["check"] = records.keys, _checks(records.keys)
    rows["start"] = np.cumsum(records.sizes) - records.sizes
    table = np.searchsorted(records.keys >> _CELL_SHIFT, np.arange(CELLS + 1, dtype=np.uint64))
    head = table.astype("<u4").tobytes(), rows.tobytes()
    frames = (batch.frames.data for batch in records.batches())
    part = write_scratch(order, itertools.chain(head, frames), run)
    return replace(part, records=len(rows), series=series)


def read_cells(path: str, records: int, first: int, last: int) -> KeyedFrames:
    """`records` is the number in all of the spill."""
    with storage.open_file(path) as file:
        file.seek(4 * first)
        start, stop = np.frombuffer(file.read(4 * (last - first + 1)), "<u4")[[0, -1]].tolist()
        if not start <= stop <= records:
            raise changed_file(path)
        file.seek(_TABLE_BYTES + start * _ROW.itemsize)
        rows = np.frombuffer(file.read((min(stop + 1, records) - start) * _ROW.itemsize), _ROW)
        data, starts = b"", rows["start"][[0, -1]].tolist() if start < stop else []
        if starts:
            file.seek(_TABLE_BYTES + records * _ROW.itemsize + starts[0])
            data = file.read(max(starts[1] - starts[0], 0) if stop < records else -1)
    rows, ends = rows[: stop - start], frame_ends(data)
    cells = rows["key"] >> _CELL_SHIFT
    is_right = (rows["check"] == _checks(rows["key"])) & (cells >= first) & (cells < last)
    if len(ends) != stop - start or not is_right.all():
        raise changed_file(path)
    return KeyedFrames(rows["key"], Frames(data, ends))
