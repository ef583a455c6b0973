"""An array as a stack of images or other rows, read a few at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill import storage
from recordmill.errors import InputError
from recordmill.formats.arrays import Limits, Stored, open_stored
from recordmill.formats.arrays.hdf5 import Hdf5
from recordmill.formats.arrays.raw import Raw
from recordmill.formats.arrays.stored import Region
from recordmill.schemas.config import BlockLimit
from recordmill.schemas.volumes import Volume
from recordmill.storage import FileInfo

_SLAB_BYTES = 128 << 20
_DEFAULT_BLOCK_MB = BlockLimit().max_block_mb


@dataclass(kw_only=True, eq=False)
class _Held(Stored):
    values: NDArray[Any]

    def read(self, region: Region) -> NDArray[Any]:
        return self.values[region]


def _names_its_axes(stored: Stored) -> bool:
    """Three or four planes that only their writer took for colours are rows like any others."""
    if isinstance(stored, Hdf5) or stored.may_have_planes_as_colours:
        return False
    return {"y", "x"} <= set(stored.axes)


def _arrangement(stored: Stored) -> tuple[list[int], tuple[int, ...]]:
    """Returns the stored axes' order, and the shape: (N, [C,] H, W) if the file names them."""
    axes, shape = stored.axes, stored.shape
    if not _names_its_axes(stored):
        order = list(range(len(shape)))[:: -1 if stored.is_x_first else 1]
        return order, tuple(shape[at] for at in order)
    order = sorted(range(len(shape)), key=lambda at: ("cyx".find(axes[at]), shape[at] == 1))
    rows = [shape[at] for at in order if axes[at] not in "cyx" and shape[at] != 1]
    if len(rows) > 1:
        reason = f"its shape is {shape}, as {axes}, which has two axes along which images lie."
        raise InputError(str(stored), reason, "Save it with one.")
    channels = [shape[at] for at in order if axes[at] == "c" and shape[at] != 1]
    return order, (math.prod(rows), *channels, shape[axes.index("y")], shape[axes.index("x")])


@dataclass(frozen=True)
class Stack:
    label: str
    stored: Stored
    files: tuple[FileInfo, ...]
    order: Sequence[int]
    shape: tuple[int, ...]
    names_its_axes: bool = False
    """If so, the shape is (N, H, W) or (N, C, H, W)."""

    @classmethod
    def open(cls, source: str | Volume, max_block_mb: int = _DEFAULT_BLOCK_MB) -> "Stack":
        """Reads the headers alone."""
        volume = source if isinstance(source, Volume) else Volume(path=source)
        stored = open_stored(volume, Limits(max_block_mb), as_labels=False)
        stack = cls(
            str(source),
            stored,
            tuple(stored.files()),
            *_arrangement(stored),
            _names_its_axes(stored),
        )
        if stored.dtype.kind not in "biuf" or not stack.shape:
            reason = f"it holds {stored.dtype} of shape {stack.shape}, not rows of numbers."
            raise InputError(str(source), reason, "Save it as one numeric array.")
        row_mb = stack.bytes / len(stack) / 1e6
        if row_mb > max_block_mb:
            reason = f"each of its rows takes {row_mb:,.0f} MB; the limit is {max_block_mb:,}."
            raise InputError(
                str(source), reason, "Cut it into smaller ones, or raise --max_block_mb."
            )
        stored.check()
        return stack

    def __len__(self) -> int:
        return self.shape[0]

    def __str__(self) -> str:
        return self.label

    @property
    def dtype(self) -> str:
        return self.stored.dtype.str

    @property
    def bytes(self) -> int:
        return self.stored.bytes

    @property
    def is_row_by_row(self) -> bool:
        """False if reading one row means reading many, as with chunks, gzip or Fortran's order."""
        return self.stored.chunks[self.order[0]] == 1 and not self.stored.is_read_whole

    def _read(self, start: int, stop: int) -> NDArray[Any]:
        region = [slice(0, size) for size in self.stored.shape]
        if len(self) > 1:
            region[self.order[0]] = slice(start, stop)
        values = self.stored.read(tuple(region)).transpose(self.order)
        return np.ascontiguousarray(values).reshape(stop - start, *self.shape[1:])

    def rows(self, numbers: Sequence[int]) -> list[NDArray[Any]]:
        found = {number: self._read(number, number + 1)[0] for number in sorted(set(numbers))}
        return [found[number] for number in numbers]

    def slabs(self) -> Iterator[NDArray[Any]]:
        step = max(_SLAB_BYTES * len(self) // max(self.bytes, 1), 1)
        for start in range(0, len(self), step):
            yield self._read(start, min(start + step, len(self)))

    @property
    def scratch_bytes(self) -> int:
        return 0 if self.is_row_by_row else self.bytes

    def for_any_order(self, path: str) -> "Stack":
        """Returns a stack whose rows can be read singly, which may be a copy at `path`."""
        if self.is_row_by_row:
            return self
        with storage.create(path) as file:
            for slab in self.slabs():
                file.write(slab.tobytes())
        copy = Raw.of(
            path,
            self.shape,
            self.stored.dtype,
            offset=0,
            colouring=self.stored.colouring,
            exif_turn=self.stored.exif_turn,
        )
        return replace(self, stored=copy, order=range(len(self.shape)))


def in_memory(file: FileInfo, values: NDArray[Any]) -> Stack:
    """For a text file, which can only be read whole."""
    shape = values.shape
    held = _Held(
        path=file.path,
        shape=shape,
        dtype=values.dtype,
        chunks=shape,
        is_read_whole=True,
        values=values,
    )
    return Stack(file.path, held, (file,), range(values.ndim), shape)
