"""Reading many boxes of one size, which may overlap, so that each chunk is decoded once."""

import contextlib
import itertools
import math
import mmap
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.formats.arrays.stored import chunks_in
from recordmill.formats.boxes import Box, Zyx, zyx

HELD_BYTES = 96 << 20
_CELL_BYTES = 4 << 20

Origins = NDArray[np.integer[Any]]
"""A row of z, y, x for each box."""


def cell_shape(shape: Sequence[int], chunks: Sequence[int], size: Sequence[int], voxel: int) -> Zyx:
    """Returns what to read at a time: whole chunks, about as deep and high as a box."""
    cell = list(chunks)
    for axis, wanted in (*enumerate(size), *reversed(list(enumerate(shape)))):
        room = _CELL_BYTES // (math.prod(cell) * voxel)
        cell[axis] *= max(min(room, -(-min(wanted, shape[axis]) // cell[axis])), 1)
    return zyx(cell)


class _Cells:
    """Those that a later box will need. What does not fit into memory waits in a file."""

    def __init__(self, cell_bytes: int, count: int, files: contextlib.ExitStack) -> None:
        self.values: dict[tuple[int, ...], NDArray[Any]] = {}
        self._slots: dict[tuple[int, ...], int] = {}
        self._free = list(range(count))[::-1]
        self._cell_bytes, self._files = cell_bytes, files
        self._held = 0
        self._map: mmap.mmap | None = None

    def keep(self, corner: tuple[int, ...], values: NDArray[Any]) -> None:
        if not self.values or self._held + values.nbytes <= HELD_BYTES:
            self.values[corner] = values
            self._held += values.nbytes
            return
        if self._map is None:
            self._file = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            os.truncate(self._file.fileno(), len(self._free) * self._cell_bytes)
            self._map = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        slot = self._slots[corner] = self._free.pop()
        offset = slot * self._cell_bytes
        self._file.seek(offset)
        self._file.write(np.ascontiguousarray(values).data)
        self._file.flush()
        self.values[corner] = np.ndarray(values.shape, values.dtype, self._map, offset)

    def drop(self, corner: tuple[int, ...]) -> None:
        values = self.values.pop(corner)
        if corner in self._slots:
            self._free.append(self._slots.pop(corner))
        else:
            self._held -= values.nbytes

    def give_back_pages(self) -> None:
        if self._map is not None:
            self._map.madvise(mmap.MADV_DONTNEED)


def _last_uses(origins: Origins, size: Zyx, cell: Zyx) -> dict[int, list[tuple[int, ...]]]:
    """Returns, by box, the corners of the cells that no later box needs."""
    low, high = origins // cell, (origins + np.subtract(size, 1)) // cell
    first = low.min(axis=0)
    last = np.full(high.max(axis=0) - first + 1, -1, np.int32)
    for step in itertools.product(*map(range, (high - low).max(axis=0) + 1)):
        cells = np.minimum(low + step, high) - first
        np.maximum.at(last, tuple(cells.T), np.arange(len(origins), dtype=np.int32))
    uses = defaultdict(list)
    for at in np.argwhere(last >= 0):
        uses[int(last[tuple(at)])].append(tuple(((at + first) * cell).tolist()))
    return uses


def sweep(
    read: Callable[[Box], NDArray[Any]], origins: Origins, size: Zyx, cell: Zyx, voxel: int
) -> Iterator[NDArray[Any]]:
    """Yields each box, in C order. Sorted origins keep the fewest cells waiting."""
    if not len(origins):
        return
    bounds = Box(zyx(origins.min(axis=0)), zyx(origins.max(axis=0) + size))
    uses, (_, height, _) = _last_uses(origins.astype(np.int64), size, cell), size
    cell_bytes, row = math.prod(map(min, cell, bounds.shape)) * voxel, None
    with contextlib.ExitStack() as files:
        cells = _Cells(cell_bytes, sum(map(len, uses.values())), files)
        for number, origin in enumerate(origins.tolist()):
            region = tuple(slice(at, at + side) for at, side in zip(origin, size, strict=True))
            box = None
            for corner, in_cell, in_box in chunks_in(region, cell):
                if corner not in cells.values:
                    whole = Box(zyx(corner), zyx(np.add(corner, cell)))
                    cells.keep(corner, read(whole.overlap(bounds)))
                values = cells.values[corner]
                if box is None:
                    box = np.empty((*size, values.shape[3]), values.dtype)
                # A cell at the edge starts where the bounds do.
                cuts = zip(in_cell, corner, bounds.start, strict=True)
                box[in_box] = values[
                    tuple(
                        slice(each.start - at + own, each.stop - at + own) if own < at else each
                        for each, own, at in cuts
                    )
                ]
            for corner in uses.get(number, ()):
                cells.drop(corner)
            last_row, row = row, (origin[0], origin[1] // height, origin[2] >> 12)
            if row != last_row:
                cells.give_back_pages()
            assert box is not None
            yield box
