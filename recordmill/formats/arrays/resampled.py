"""An array at another spacing."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError
from recordmill.formats.arrays.array import Array, as_xyz
from recordmill.formats.arrays.resampling import NEAREST, Resampling
from recordmill.formats.arrays.spacing import Spacing, converted
from recordmill.formats.arrays.stored import Region, Stored
from recordmill.formats.boxes import Box, Zyx, block_shape, zyx
from recordmill.formats.class_ids import whole_ids
from recordmill.storage import FileInfo

_SCANNED_VOXELS = 1 << 22
# A cubic block reads 15 more old voxels along each axis than it needs for itself.
_LEAST_OLD_SIDE = 48
_MOST_BLOCK_VOXELS = 1 << 24


def length_unit(array: Array, assumed: str | None = None) -> str:
    return array.unit or assumed or array.stored.usual_unit


def spacing_in_mm(array: Array, count: int, assumed_unit: str | None = None) -> list[float]:
    """Returns that of the last `count` axes."""
    unit, sizes = length_unit(array, assumed_unit), array.spacing[-count:]
    if any(map(math.isnan, sizes)):
        reason = "its header gives no spacing, so it cannot be resampled."
        raise InputError(str(array), reason, "Save it with its spacing, or leave out --spacing.")
    if not unit:
        reason = "its spacing has no unit, so it cannot be resampled."
        raise InputError(str(array), reason, "Say which it is, with --spacing_unit.")
    return [converted(size, unit, "mm") for size in sizes]


def resampling_of(
    array: Array, spacing: Sequence[float], assumed_unit: str | None = None
) -> Resampling:
    if array.dtype.kind == "c":
        reason = "it holds complex numbers, which are not resampled."
        raise InputError(str(array), reason, "Save their parts as channels.")
    own = spacing_in_mm(array, len(spacing), assumed_unit)
    return Resampling.to_spacing(zyx(array.shape[:3]), own, spacing)


def block_of(resampling: Resampling, old_chunks: Sequence[int], channels: int) -> Zyx:
    """Returns the least box that is worth resampling at once, in new voxels."""
    scales = resampling.scales
    old = np.maximum(old_chunks[:3], np.where(scales == 1, 1, _LEAST_OLD_SIDE))
    sides = np.minimum(np.ceil(old / scales), resampling.new_shape)
    while np.prod(sides * np.maximum(scales, 1)) * channels > _MOST_BLOCK_VOXELS and max(sides) > 1:
        longest = np.argmax(np.where(sides > 1, sides * np.maximum(scales, 1), 0))
        sides[longest] = np.ceil(sides[longest] / 2)
    return zyx(sides)


def blocks_of(array: Array, region: Box) -> Iterator[Box]:
    """Divides a region along the array's chunks."""
    shape, chunks = zyx(array.shape[:3]), zyx(array.chunks[:3])
    return region.blocks(block_shape(shape, chunks, max(_SCANNED_VOXELS, math.prod(chunks))))


class Ranges:
    """The least and the greatest old values, beyond which no cubic result is let.

    Each channel has its own, and so has each plane along a coarse axis.
    """

    def __init__(self, resampling: Resampling, channels: int) -> None:
        self._resampling, axis = resampling, resampling.coarse_axis
        shape = [side if at == axis else 1 for at, side in enumerate(resampling.old_shape)]
        self.least = np.full((*shape, channels), np.inf, np.float32)
        self.most = -self.least

    def add(self, box: Box, values: NDArray[Any], place: str) -> None:
        axis = self._resampling.coarse_axis
        others = tuple(at for at in range(3) if at != axis)
        planes = tuple(each if at == axis else slice(1) for at, each in enumerate(box.slices()))
        least, most = values.min(others, keepdims=True), values.max(others, keepdims=True)
        if not np.isfinite([least, most]).all():
            reason = "it holds NaN or infinite values, which resampling would spread."
            raise InputError(place, reason, "Replace them, or leave out --spacing.")
        self.least[planes] = np.minimum(self.least[planes], least)
        self.most[planes] = np.maximum(self.most[planes], most)

    def of(self, box: Box) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """For a box of new voxels, in shapes that broadcast to it."""
        axis = self._resampling.coarse_axis
        if axis is None:
            return self.least.copy(), self.most.copy()
        planes = self._resampling.taps(axis, box, NEAREST)[0][:, 0]
        return self.least.take(planes, axis), self.most.take(planes, axis)


@dataclass(kw_only=True, eq=False)
class Resampled(Stored):
    array: Array
    resampling: Resampling
    ranges: Ranges | None
    """None for a mask."""

    def _ids(self, box: Box) -> NDArray[Any]:
        return whole_ids(self.array.read(*box), str(self))

    def read(self, region: Region) -> NDArray[Any]:
        box = Box(zyx(each.start for each in region[:3]), zyx(each.stop for each in region[:3]))
        values = np.empty((*box.shape, self.shape[3]), self.dtype)
        for block in box.blocks(zyx(self.chunks[:3])):
            into = values[block.slices(box)]
            if self.ranges:
                new = self.resampling.image(lambda old: self.array.read(*old), block)
                np.clip(new, *self.ranges.of(block), out=into)
            else:
                into[...] = self.resampling.labels(self._ids, block)
        return values[..., region[3]]

    def files(self) -> list[FileInfo]:
        return self.array.stored.files()


def resampled_array(array: Array, resampling: Resampling, *, as_labels: bool) -> Array:
    channels, ranges, affine = array.shape[3], None, array.affine
    dtype = np.dtype(np.int32) if array.dtype.kind == "f" else array.dtype
    if not as_labels:
        ranges, dtype = Ranges(resampling, channels), np.dtype(np.float32)
        for block in blocks_of(array, resampling.within):
            ranges.add(block, array.read(*block), str(array))
    sizes = zip("zyx", (array.spacing * resampling.scales).tolist(), strict=True)
    is_in_the_body = array.stored.affine is not None
    stored = Resampled(
        path=array.stored.path,
        name=array.stored.name,
        shape=(*resampling.new_shape, channels),
        dtype=dtype,
        chunks=(*block_of(resampling, array.chunks, channels), channels),
        axes="zyxc",
        spacing=Spacing({axis: size for axis, size in sizes if size > 0}, length_unit(array)),
        affine=as_xyz(affine @ resampling.matrix)
        if affine is not None and is_in_the_body
        else None,
        channel_names=array.channel_names,
        segment_names=array.stored.segment_names,
        array=array,
        resampling=resampling,
        ranges=ranges,
    )
    return Array(stored, "zyxc")
