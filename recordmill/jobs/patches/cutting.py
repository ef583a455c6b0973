"""Dividing a source's patches among workers, and cutting them."""

import copy
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.engine.plan import Plan
from recordmill.engine.result import Entry
from recordmill.errors import InputError
from recordmill.formats.arrays import Array, sweep
from recordmill.formats.arrays.sweep import Origins
from recordmill.inputs.input import Input
from recordmill.jobs.patches.grids import Grid
from recordmill.jobs.patches.sources import Source
from recordmill.schemas.patches import PatchesConfig

# Where patches straddle chunks, a part is so many of both long that few chunks are read twice.
_LEAST_SPAN = 4


class Patches(NamedTuple):
    """Some of a source's patches. A task's part has one of these for each input, by name."""

    source: Source
    origins: Origins
    keys: NDArray[np.uint64]
    """They order the records."""
    sizes: NDArray[np.int64] | None
    """Of the payloads, if they can be known."""
    is_first: bool


def _tile(source: Source, count: int, config: PatchesConfig, most_bytes: float) -> list[int]:
    """Returns the shape, in whole chunks, within which the origins of one part lie."""
    size, chunks, shape = source.extent(config), source.chunks(source.arrays), source.region.shape
    steps, least = [], []
    for side, stride, chunk, start in zip(
        size, source.stride(config), chunks, source.region.start, strict=True
    ):
        both = math.lcm(side, chunk)
        is_aligned = side == 1 or (stride == side and not source.draws(config) and not start % side)
        # A part that ends where a patch and a chunk both end shares no chunk with the next.
        shortest = _LEAST_SPAN * (side + chunk)
        if is_aligned and (both <= shortest or both == chunk):
            steps.append(both)
            least.append(both)
        else:
            steps.append(chunk)
            least.append(shortest)
    tile = [
        -(-extent // step) * step for extent, step in zip(source.region.stop, steps, strict=True)
    ]
    along, voxel = next((at for at in range(2) if shape[at] > size[at]), 2), source.voxel_bytes
    while axes := [
        at for at in range(3) if min(tile[at], shape[at] + steps[at] - 1) >= 2 * least[at]
    ]:
        sides = list(map(min, tile, shape))
        share = math.prod(sides) / source.region.voxels
        sides[along] = min(sides[along], 2 * (size[along] + chunks[along]))
        if math.prod(sides) * voxel > sweep.HELD_BYTES / 2 and axes != [along]:
            axes = [at for at in axes if at != along]
        elif share * count * math.prod(size) * voxel <= most_bytes:
            break
        axis = max(axes, key=lambda at: tile[at] / least[at])
        tile[axis] = -(-tile[axis] // 2 // steps[axis]) * steps[axis]
    return tile


def divide(
    source: Source, origins: Origins, config: PatchesConfig, most_bytes: float
) -> list[NDArray[np.intp]]:
    """Returns the numbers of each part's patches, in the order in which to cut them."""
    if not len(origins) or any(each.stored.is_read_whole for each in source.arrays):
        return [np.lexsort(origins.T[::-1])]
    tiles = origins // _tile(source, len(origins), config, most_bytes)
    order = np.lexsort([*origins.T[::-1], *tiles.T[::-1]])
    return np.split(order, np.flatnonzero(np.diff(tiles[order], axis=0).any(axis=1)) + 1)


def _patches(
    read: Any,
    arrays: Sequence[Array],
    voxel: int,
    source: Source,
    origins: Origins,
    config: PatchesConfig,
) -> Iterator[NDArray[Any]]:
    size = source.extent(config)
    cell = sweep.cell_shape(source.shape, source.chunks(arrays), size, voxel)
    return sweep.sweep(read, origins, size, cell, voxel)


def mask_patches(
    source: Source, origins: Origins, config: PatchesConfig, dtype: np.dtype[Any]
) -> Iterator[NDArray[Any]]:
    read = functools.partial(source.read_mask, config=config, dtype=dtype)
    voxel = dtype.itemsize * source.arrays[-1].shape[3] if config.overlaps else dtype.itemsize
    return _patches(read, source.arrays[-1:], voxel, source, origins, config)


def _padded(values: NDArray[Any], size: Sequence[int], fill: int) -> NDArray[Any]:
    padded = np.full((*size, values.shape[3]), fill, values.dtype)
    padded[tuple(map(slice, values.shape))] = values
    return padded


def patch_records(
    each: Input, work: Patches, plan: Plan[PatchesConfig], entry: Entry
) -> Iterator[bytes]:
    # A copy, so that what it decodes is freed with it, and not with the whole unit.
    source, layout, config = copy.deepcopy(work.source), plan.context.layout, plan.config
    read = functools.partial(source.read_image, dtype=layout.image_dtype)
    voxel = layout.image_dtype.itemsize * len(source.channels)
    images = _patches(read, source.images, voxel, source, work.origins, config)
    masks: Any = itertools.repeat(None)
    if source.mask:
        masks = mask_patches(source, work.origins, config, layout.mask_dtype)
    encode, size = layout.encoder(source, config), config.size_zyx
    for origin, image, mask in zip(work.origins.tolist(), images, masks, strict=False):
        if image.shape[:3] != size:
            image = _padded(image, size, 0)
            if mask is not None and config.ignore_label is None and config.padding_label in mask:
                reason = f"it has the value {config.padding_label}, which padding would get too."
                raise InputError(
                    str(source.mask), reason, "Say which it should get, with --ignore_label."
                )
            mask = mask if mask is None else _padded(mask, size, config.padding_label)
        yield encode(origin, image, mask)
    entry.stats = Grid.of(source, config).model_dump(exclude_defaults=True)
    for warning in source.warnings:
        entry.warn(warning, each.name)
