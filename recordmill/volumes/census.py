"""The first pass of the coordinates job: how many voxels each partition has, block by block."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from recordmill.datasets.inputs import blaming
from recordmill.errors import InputError, Reject
from recordmill.schemas.coordinates import CoordinatesConfig
from recordmill.schemas.partitions import IGNORE
from recordmill.schemas.volumes import NamedVolume
from recordmill.volumes.boxes import Box, block_shape
from recordmill.volumes.hdf5 import VolumeInfo, inspect_volume, read_box

BLOCK_VOXELS = 1 << 20


@dataclass(frozen=True)
class Source:
    """A partition volume, and the part of it that lies within the margin."""

    name: str
    info: VolumeInfo
    region: Box

    def blocks(self) -> Iterator[Box]:
        return self.region.blocks(block_shape(self.info.shape, self.info.chunks, BLOCK_VOXELS))

    def reject(self, reason: str, remedy: str) -> Reject:
        return Reject(f"{self.name}:{self.info.volume}", reason, remedy)


@dataclass(frozen=True)
class BlockCounts:
    source: int
    box: Box
    voxels: dict[int, int]
    """By partition, without the ignored one."""


def check_source(volume: NamedVolume, config: CoordinatesConfig) -> Source:
    info = inspect_volume(volume, config)
    region = info.box.shrink(config.margin)
    if not region.voxels:
        raise InputError(
            str(volume),
            f"a margin of {config.margin} leaves nothing of its shape {info.shape}.",
            "Use a smaller --margin; its order is z,y,x.",
        )
    return Source(volume.name, info, region)


def read_partitions(source: Source, box: Box) -> NDArray[np.uint8]:
    values = read_box(source.info, box)
    if values.dtype != np.uint8 and (values.min() < 0 or values.max() > IGNORE):
        raise InputError(
            str(source.info.volume),
            f"it holds the value {values.min() if values.min() < 0 else values.max()}, "
            "but partitions run from 0 to 255.",
            "If it is a segmentation, run 'recordmill partitions' on it first.",
        )
    return values.astype(np.uint8, copy=False)


def count_values(values: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Returns how often each of the 256 values occurs."""
    flat = values.ravel()
    even = len(flat) // 2 * 2
    # Two voxels at a time, since bincount first widens every element to 64 bits.
    pairs = np.bincount(flat[:even].view(np.uint16), minlength=1 << 16).reshape(256, 256)
    counts: NDArray[np.int64] = pairs.sum(axis=0) + pairs.sum(axis=1)
    counts[flat[even:]] += 1
    return counts


def usable_voxels(values: NDArray[np.uint8]) -> dict[int, int]:
    counts = count_values(values)[:IGNORE].tolist()
    return {partition: count for partition, count in enumerate(counts) if count}


def count_block(number: int, source: Source, box: Box) -> BlockCounts | tuple[int, Reject]:
    try:
        with blaming(str(source.info.volume)):
            return BlockCounts(number, box, usable_voxels(read_partitions(source, box)))
    except InputError as error:
        return number, source.reject(error.reject.reason, error.reject.remedy)


def settle_census(
    results: Iterable[BlockCounts | tuple[int, Reject]], sources: Sequence[Source]
) -> tuple[list[BlockCounts], list[Reject]]:
    """Returns the blocks of the usable volumes in a fixed order, and a reject for each other."""
    blocks, rejects = [], dict[int, Reject]()
    for result in results:
        if isinstance(result, BlockCounts):
            blocks.append(result)
        else:
            number, reject = result
            rejects[number] = min(reject, rejects.get(number, reject))
    blocks = [block for block in blocks if block.voxels and block.source not in rejects]
    usable = {block.source for block in blocks}
    for number, source in enumerate(sources):
        if number not in usable and number not in rejects:
            rejects[number] = source.reject(
                f"with shape {source.info.shape} and a margin of {source.region.start}, "
                "every voxel is 255, which means ignore.",
                "Check the margin, and the masks of the partitions job.",
            )
    return sorted(blocks, key=lambda block: (block.source, block.box)), list(rejects.values())
