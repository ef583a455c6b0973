"""Which segments count: their sizes over the whole volume, found block by block.

Ids travel as uint64, whatever the volume's type. A segmentation is mostly long runs of one id, so
the sorting and searching here is done on runs, not on voxels.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.engine.run import Run
from recordmill.engine.shuffle import Group, rows_by_key
from recordmill.engine.task import Task
from recordmill.formats.boxes import Box, zyx
from recordmill.formats.volumes import VolumeInfo, read_slabs

# More groups need less memory each, but every block sends a piece to every group.
_BLOCKS_PER_GROUP = 256
_MOST_GROUPS = 32
_SIZE_ROW = np.dtype([("id", "<u8"), ("block", "<i8"), ("voxels", "<i8")])


def _runs(values: NDArray[Any]) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
    """Returns the id and the length of each run along x."""
    flat = values.reshape(-1)
    is_start = np.empty(len(flat), bool)
    np.not_equal(flat[1:], flat[:-1], out=is_start[1:])
    is_start[:: values.shape[-1]] = True
    starts = np.flatnonzero(is_start)
    return flat[starts].astype(np.uint64), np.diff(starts, append=len(flat))


def _as_uint64(ids: Sequence[int]) -> NDArray[np.uint64]:
    return np.array([each % 2**64 for each in ids], np.uint64)


def _sum_by_id(
    ids: NDArray[np.uint64], voxels: NDArray[np.int64]
) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
    distinct = np.unique(ids)
    totals = np.zeros(len(distinct), np.int64)
    np.add.at(totals, distinct.searchsorted(ids), voxels)
    return distinct, totals


def measure_block(task: Task[Box], run: Run) -> Iterator[tuple[int, bytes]]:
    """Yields the sizes of a block's segments, in groups that each own a share of all ids."""
    partitioning = run.plan.context
    groups = min(-(-partitioning.block_count // _BLOCKS_PER_GROUP), _MOST_GROUPS)
    # Background is always listed, so that an empty block too hears back from `keep_segments`.
    found = [(np.zeros(1, np.uint64), np.zeros(1, np.int64))]
    found += [
        _sum_by_id(*_runs(values)) for _, values in read_slabs(partitioning.segmentation, task.part)
    ]
    ids, voxels = _sum_by_id(*map(np.concatenate, zip(*found, strict=True)))
    rows = np.empty(len(ids), _SIZE_ROW)
    rows["id"], rows["block"], rows["voxels"] = ids, task.order, voxels
    # Mixed first, since ids often step by a power of two.
    return rows_by_key((ids * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)) % groups, rows)


def keep_segments(task: Task[Group], run: Run) -> Iterator[tuple[int, bytes]]:
    """From one group's sizes, yields each block's number and the ids in it that count."""
    rows = np.frombuffer(task.part.read(run), _SIZE_ROW)
    whitelist = run.plan.config.id_whitelist
    ids, totals = _sum_by_id(rows["id"], rows["voxels"])
    counts = totals >= run.plan.config.min_size
    if whitelist is not None:
        counts &= np.isin(ids, _as_uint64(whitelist))
    kept = rows[(counts | (ids == 0))[ids.searchsorted(rows["id"])]]
    return rows_by_key(kept["block"], kept["id"])


def read_labels(
    info: VolumeInfo, box: Box, kept_ids: bytearray, ignore_ids: Sequence[int] | None
) -> tuple[NDArray[Any], dict[int, Box], NDArray[np.bool_] | None]:
    """Reads `box` with the kept segments numbered from 1 and all else 0.

    Also returns each number's bounding box in that array, and where the ids to ignore are.
    """
    ids = np.union1d(np.frombuffer(kept_ids, "<u8"), np.zeros(1, np.uint64))
    labels = np.empty(box.shape, np.min_scalar_type(len(ids)))
    ignored = np.empty(box.shape, bool) if ignore_ids else None
    lowest = np.full((3, len(ids)), max(box.shape))
    highest = np.full((3, len(ids)), -1)
    for slab, values in read_slabs(info, box):
        run_ids, lengths = _runs(values)
        at = ids.searchsorted(run_ids, side="right") - 1
        at[ids[at] != run_ids] = 0
        labels[slab.slices(box)] = at.astype(labels.dtype).repeat(lengths).reshape(slab.shape)
        if ignored is not None:
            is_listed = np.isin(run_ids, _as_uint64(ignore_ids or ()))
            ignored[slab.slices(box)] = is_listed.repeat(lengths).reshape(slab.shape)
        z, y, last_x = np.unravel_index(lengths.cumsum() - 1, slab.shape)
        z = z + slab.start[0] - box.start[0]
        for axis, (first, last) in enumerate([(z, z), (y, y), (last_x - lengths + 1, last_x)]):
            np.minimum.at(lowest[axis], at, first)
            np.maximum.at(highest[axis], at, last)
    corners = enumerate(zip(lowest.T.tolist(), (highest.T + 1).tolist(), strict=True))
    extents = {label: Box(zyx(low), zyx(high)) for label, (low, high) in corners if label}
    return labels, extents, ignored
