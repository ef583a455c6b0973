"""Boxes of voxels, and grids that cut a volume into them."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

Zyx = tuple[int, int, int]


def zyx(values: Iterable[int]) -> Zyx:
    z, y, x = values
    return int(z), int(y), int(x)


class Box(NamedTuple):
    """The voxels from `start` up to, but not including, `stop`."""

    start: Zyx
    stop: Zyx

    @classmethod
    def whole(cls, shape: Zyx) -> "Box":
        return cls((0, 0, 0), shape)

    @property
    def shape(self) -> Zyx:
        return zyx(max(0, stop - start) for start, stop in zip(*self, strict=True))

    @property
    def voxels(self) -> int:
        return math.prod(self.shape)

    def grow(self, by: Zyx) -> "Box":
        return Box(
            zyx(start - step for start, step in zip(self.start, by, strict=True)),
            zyx(stop + step for stop, step in zip(self.stop, by, strict=True)),
        )

    def shrink(self, by: Zyx) -> "Box":
        return self.grow(zyx(-step for step in by))

    def overlap(self, other: "Box") -> "Box":
        return Box(zyx(map(max, self.start, other.start)), zyx(map(min, self.stop, other.stop)))

    def slices(self, within: "Box | None" = None) -> tuple[slice, ...]:
        """Selects this box from the whole volume, or from an array that holds `within`."""
        origin = within.start if within else (0, 0, 0)
        return tuple(slice(a - at, b - at) for a, b, at in zip(*self, origin, strict=True))

    def grid_cell(self, shape: Zyx) -> "Box":
        """Returns the whole cell, of a grid of `shape`, in which this box starts."""
        start = zyx(at // side * side for at, side in zip(self.start, shape, strict=True))
        return Box(start, zyx(at + side for at, side in zip(start, shape, strict=True)))

    def blocks(self, shape: Zyx) -> Iterator["Box"]:
        """Cuts the box wherever a coordinate is a multiple of `shape`, in C order."""
        if not self.voxels:
            return
        corners = (
            range(start // side * side, stop, side)
            for start, stop, side in zip(*self, shape, strict=True)
        )
        for corner in itertools.product(*corners):
            yield Box(zyx(corner), self.stop).grid_cell(shape).overlap(self)


def block_shape(shape: Zyx, chunks: Zyx, voxels: int) -> Zyx:
    """Returns a shape of at most `voxels` that is made of whole chunks, if one chunk fits."""
    block = [min(side, extent) for side, extent in zip(chunks, shape, strict=True)]
    while math.prod(block) > voxels:
        axis = block.index(max(block))
        block[axis] = -(-block[axis] // 2)
    for axis in (2, 1, 0):
        block[axis] = min(block[axis] * (voxels // math.prod(block)), shape[axis])
    return zyx(block)
