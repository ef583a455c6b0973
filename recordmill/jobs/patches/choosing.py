"""Where a source's patches lie: on a grid, or drawn at random.

All chance comes from a hash of the seed, the source's name and a position. So neither a format, its
chunks, nor a library's version has a say.
"""

import hashlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError, RecordmillError
from recordmill.formats.arrays.sweep import Origins
from recordmill.formats.boxes import block_shape
from recordmill.jobs.patches.cutting import divide, mask_patches
from recordmill.jobs.patches.sources import BLOCK_VOXELS, Source, is_foreground
from recordmill.schemas.patches import PatchesConfig

_MOST_CLASSES = 256
_NO_FOREGROUND = "Sources without foreground, whose patches were all drawn at random."


def scrambled(numbers: NDArray[Any], salt: int) -> NDArray[np.uint64]:
    """SplitMix64: distinct numbers give distinct hashes."""
    hashes: NDArray[np.uint64] = numbers.astype(np.uint64) * np.uint64(
        0x9E3779B97F4A7C15
    ) + np.uint64(salt)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        hashes ^= hashes >> np.uint64(shift)
        hashes *= np.uint64(factor)
    hashes ^= hashes >> np.uint64(31)
    return hashes


def salt_of(*words: object) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(words).encode(), digest_size=8).digest())


def check_count(count: int, config: PatchesConfig) -> None:
    if count > config.max_records:
        raise RecordmillError(
            f"That makes {count:,} patches, over the limit of {config.max_records:,}. "
            "Take larger patches, a longer --stride, or fewer per source, or raise --max_records."
        )


def _grid_steps(source: Source, config: PatchesConfig) -> list[range]:
    """Each ends at the last patch along its axis, which is moved back inside."""
    last = np.subtract(source.region.stop, source.extent(config)).tolist()
    return list(map(range, source.region.start, last, source.stride(config)))


def count_candidates(source: Source, config: PatchesConfig) -> int:
    """Returns how many patches there are before --min_foreground drops any, without making them."""
    on_the_grid = math.prod(len(each) + 1 for each in _grid_steps(source, config))
    return source.draws(config) or on_the_grid


def _grid(source: Source, config: PatchesConfig) -> Origins:
    axes = (np.array([*each, each.stop]) for each in _grid_steps(source, config))
    return np.stack(np.meshgrid(*axes, indexing="ij", copy=False), axis=-1).reshape(-1, 3)


def _by_class(mask: NDArray[Any], config: PatchesConfig) -> Iterator[tuple[Any, NDArray[Any]]]:
    """Takes (voxels, channels)."""
    has_background = config.foreground_share is None
    if not config.balance_classes:
        yield 1, is_foreground(mask, config)
    elif config.overlaps == "channels":
        yield from enumerate(mask.T, 1)
        if has_background:
            yield 0, ~is_foreground(mask, config)
    else:
        ids = mask[:, 0]
        starts = np.append(True, ids[1:] != ids[:-1])
        for value in np.unique(ids[starts]).tolist():
            if value != config.ignore_label and (value or has_background):
                yield value, ids == value


def _candidates(source: Source, count: int, salt: int, config: PatchesConfig) -> list[NDArray[Any]]:
    """Returns, for each class, up to `count` voxels: those with the least hashes, in that order."""
    shape = source.shape
    kept: dict[Any, NDArray[np.int64]] = {}
    for block in source.blocks_of_mask():
        whole = source.read_mask(block, config, source.mask_dtype(config))
        for piece in block.blocks(block_shape(shape, (1, 1, 1), BLOCK_VOXELS)):
            rows = np.ravel_multi_index(np.ogrid[(*piece.slices()[:2], slice(0, 1))], shape).ravel()
            mask = whole[piece.slices(block)].reshape(piece.voxels, -1)
            for value, is_own in _by_class(mask, config):
                row, x = np.divmod(np.flatnonzero(is_own), piece.shape[2])
                voxels = np.append(kept.get(value, rows[:0]), rows[row] + x + piece.start[2])
                if len(voxels) > count:
                    voxels = voxels[scrambled(voxels, salt).argpartition(count)[:count]]
                kept |= {value: voxels} if len(voxels) else {}
                if len(kept) > _MOST_CLASSES:
                    reason = f"it has over {_MOST_CLASSES} values, which look like instances."
                    remedy = "Use --foreground_share in place of --balance_classes."
                    raise InputError(str(source.mask), reason, remedy)
    return [kept[value][scrambled(kept[value], salt).argsort()] for value in sorted(kept)]


def _drawn(source: Source, name: str, count: int, config: PatchesConfig) -> Origins:
    first, extent = np.array(source.region.start), np.array(source.extent(config))
    last = source.region.stop - extent
    hashes = scrambled(np.arange(3 * count), salt_of(config.seed, name, "anywhere")).reshape(-1, 3)
    origins: Origins = first + (hashes % (last - first + 1).astype(np.uint64)).astype(np.int64)
    share = config.balance_classes if config.foreground_share is None else config.foreground_share
    centred = round(count * share)
    if not centred:
        return origins
    salt = salt_of(config.seed, name)
    classes = _candidates(source, centred, salt, config)
    if not classes:
        source.warnings.append(_NO_FOREGROUND)
        return origins
    # The classes take turns, from a seeded first one, and a small class repeats its voxels.
    turns = (np.arange(centred) + salt % len(classes)) % len(classes)
    voxels = np.empty(centred, np.int64)
    for turn, own in enumerate(classes):
        voxels[turns == turn] = np.resize(own, np.count_nonzero(turns == turn))
    centres = np.column_stack(np.unravel_index(voxels, source.shape))
    origins[:centred] = np.clip(centres - extent // 2, first, last)
    return origins


def choose_origins(source: Source, name: str, config: PatchesConfig) -> tuple[Origins, int]:
    """Returns them, and how many more were dropped."""
    count = source.draws(config)
    origins = _drawn(source, name, count, config) if count else _grid(source, config)
    origins = origins.astype(np.int32 if max(source.region.stop) < 2**30 else np.int64)
    if not config.min_foreground or not source.is_sampled:
        return origins, 0
    is_kept = np.zeros(len(origins), bool)
    for numbers in divide(source, origins, config, math.inf):
        masks = mask_patches(source, origins[numbers], config, source.mask_dtype(config))
        shares = (is_foreground(mask, config).mean() for mask in masks)
        is_kept[numbers] = [share >= config.min_foreground for share in shares]
    return origins[is_kept], int(np.count_nonzero(~is_kept))
