"""The partition of each voxel: how much of the box around it belongs to its own segment."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.formats.boxes import Box, Zyx, zyx
from recordmill.schemas.partitions import IGNORE, Sphere


def _sums_along_rows(mask: NDArray[np.bool_], radius: int, keep: slice, dtype: Any) -> NDArray[Any]:
    """Sums over `radius` to both sides along the last axis, at the positions in `keep`.

    Sums over 1, 2, 4... neighbours are each one vector addition of the array to itself, and they
    add up to any width. That is several times faster than cumsum, which takes a voxel at a time.
    """
    start, stop = max(keep.start - radius, 0), min(keep.stop + radius, mask.shape[-1])
    width = keep.stop - keep.start
    padded = np.zeros((*mask.shape[:-1], width + 2 * radius), dtype)
    padded[..., start - keep.start + radius : stop - keep.start + radius] = mask[..., start:stop]
    # Flat, so that an addition is one loop. Sums that run into the next row are not kept.
    spans = padded.reshape(-1)
    sums = spans.copy()
    span = covered = 1
    while covered < 2 * radius + 1:
        spans = spans[:-span] + spans[span:]
        span *= 2
        if 2 * radius & span:
            sums[: len(spans) - covered] += spans[covered:]
            covered += span
    return sums.reshape(padded.shape)[..., :width]


def _sums_along_planes(planes: NDArray[Any], radius: int, keep: slice, dtype: Any) -> NDArray[Any]:
    """The same along the first axis, as a window that takes in one plane and lets one go."""
    sums = np.empty((keep.stop - keep.start, *planes.shape[1:]), dtype)
    planes[max(keep.start - radius, 0) : keep.start + radius + 1].sum(0, dtype, out=sums[0])
    for at, (before, now) in enumerate(itertools.pairwise(sums), start=keep.start + 1):
        if at > radius:
            before = np.subtract(before, planes[at - radius - 1], out=now)
        if at + radius < len(planes):
            np.add(before, planes[at + radius], out=now)
        elif at <= radius:
            now[...] = before
    return sums


def box_counts(mask: NDArray[np.bool_], radius: Zyx, keep: Sequence[slice]) -> NDArray[Any]:
    """Counts the true voxels in the box around each voxel of `mask[keep]`."""
    depth, height, width = (
        min(2 * r + 1, side) for r, side in zip(radius, mask.shape, strict=True)
    )
    narrowest = np.min_scalar_type
    rows = _sums_along_rows(mask, min(radius[2], mask.shape[2]), keep[2], narrowest(width))
    # Turned so that each pass adds contiguous planes.
    by_y = np.ascontiguousarray(rows.swapaxes(0, 1), narrowest(width * height))
    squares = _sums_along_planes(by_y, radius[1], keep[1], by_y.dtype)
    by_z = np.ascontiguousarray(squares.swapaxes(0, 1), narrowest(width * height * depth))
    return _sums_along_planes(by_z, radius[0], keep[0], by_z.dtype)


def least_counts(thresholds: Sequence[float], radius: Zyx) -> NDArray[np.int64]:
    """Returns for each threshold the least count whose float64 share of the box reaches it."""
    box = math.prod(2 * side + 1 for side in radius)
    counts = []
    for threshold in thresholds:
        count = max(0, math.floor(threshold * box) - 1)
        while count / box < threshold:
            count += 1
        counts.append(count)
    return np.array(counts, np.int64)


def partition_labels(
    labels: NDArray[Any], extents: Mapping[int, Box], radius: Zyx, thresholds: Sequence[float]
) -> NDArray[np.uint8]:
    """Returns the partitions of `labels` less a border of `radius`.

    Each segment costs its own bounding box, given in `extents`, not the whole array.
    """
    core = Box.whole(zyx(labels.shape)).shrink(radius)
    own_counts = np.zeros(core.shape, np.min_scalar_type(math.prod(2 * r + 1 for r in radius)))
    cutoffs = least_counts(thresholds, radius)
    # Every count from the last cutoff up has the same partition.
    by_count = np.repeat(
        np.arange(1, len(cutoffs) + 2, dtype=np.uint8),
        np.diff(cutoffs, prepend=0, append=cutoffs[-1] + 2),
    )
    # A segment's voxel counts itself, so only background is left at 0.
    by_count[0] = 0
    for label, segment in extents.items():
        target = segment.overlap(core)
        if target.voxels:
            context = segment.overlap(target.grow(radius))
            mask = labels[context.slices()] == label
            counts = box_counts(mask, radius, target.slices(context))
            own = mask[target.slices(context)]
            np.copyto(own_counts[target.slices(core)], counts, where=own)
    return np.stack([by_count.take(plane, mode="clip") for plane in own_counts])


def ignore_spheres(partitions: NDArray[np.uint8], box: Box, spheres: Sequence[Sphere]) -> None:
    """Marks the voxels in and on each sphere. `partitions` holds `box`."""
    for *center_xyz, radius in spheres:
        center = center_xyz[::-1]
        around = Box(
            zyx(math.floor(at - radius) for at in center),
            zyx(math.ceil(at + radius) + 1 for at in center),
        ).overlap(box)
        if around.voxels:
            z, y, x = (
                (np.arange(start, stop) - at) ** 2
                for start, stop, at in zip(*around, center, strict=True)
            )
            in_plane = y[:, None] + x
            for plane, height in zip(partitions[around.slices(box)], z, strict=True):
                plane[in_plane + height <= radius**2] = IGNORE


def ignore_masked(partitions: NDArray[np.uint8], masked: NDArray[np.bool_], radius: Zyx) -> None:
    """Marks the voxels whose box touches a masked one. `masked` has a border of `radius` more."""
    if masked.any():
        core = Box.whole(zyx(masked.shape)).shrink(radius)
        partitions[box_counts(masked, radius, core.slices()) > 0] = IGNORE
