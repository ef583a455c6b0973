"""The first pass of the coordinates job: how many voxels each partition has, block by block."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from recordmill.engine.books import Tally
from recordmill.engine.job import Findings
from recordmill.engine.plan import Plan
from recordmill.engine.units import Unit
from recordmill.errors import InputError, Reject
from recordmill.formats.boxes import Box
from recordmill.formats.files import blaming
from recordmill.formats.volumes import VolumeInfo, inspect_volume, read_box
from recordmill.jobs.coordinates.regions import Centres, allowed_centres
from recordmill.schemas.coordinates import CoordinatesConfig
from recordmill.schemas.partitions import IGNORE
from recordmill.schemas.volumes import NamedVolume

BLOCK_VOXELS = 1 << 20


@dataclass(frozen=True)
class Source:
    """A partition volume, and the part of it from which centres may be drawn."""

    name: str
    info: VolumeInfo
    centres: Centres

    @property
    def region(self) -> Box:
        return self.centres.bounds

    def blocks(self) -> Iterator[Box]:
        return self.centres.blocks(self.info, BLOCK_VOXELS)

    def reject(self, reason: str, remedy: str) -> Reject:
        return Reject(f"{self.name}:{self.info.volume}", reason, remedy)


@dataclass(frozen=True)
class BlockCounts:
    source: int
    box: Box
    voxels: dict[int, int]
    """By partition, without the ignored one."""


def check_source(volume: NamedVolume, config: CoordinatesConfig) -> Source:
    info = inspect_volume(volume, config, None if config.segmentations else config.axes)
    return Source(volume.name, info, allowed_centres(volume.name, info, config))


def read_partitions(source: Source, box: Box) -> NDArray[np.uint8]:
    values = read_box(source.info, box)
    if values.dtype != np.uint8 and (values.min() < 0 or values.max() > IGNORE):
        raise InputError(
            str(source.info.volume),
            f"it holds the value {values.min() if values.min() < 0 else values.max()}, "
            "but partitions run from 0 to 255.",
            "If it is a segmentation, run 'recordmill partitions' on it first.",
        )
    return source.centres.ignore_others(values.astype(np.uint8, copy=False), box)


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


def list_blocks(plan: Plan[CoordinatesConfig]) -> Iterator[Unit]:
    for number, source in enumerate(plan.context.sources):
        yield from (Unit(part=(number, box), size=box.voxels) for box in source.blocks())


def count_block(unit: Unit, plan: Plan[CoordinatesConfig], tally: Tally) -> None:
    """Finds the block's voxels by partition, or its volume's reject."""
    source, box = plan.context.sources[unit.part[0]], unit.part[1]
    try:
        with blaming(str(source.info.volume)):
            tally.findings[unit.part] = usable_voxels(read_partitions(source, box))
    except InputError as error:
        tally.findings[unit.part] = source.reject(error.reject.reason, error.reject.remedy)


def settle_census(
    counts: Findings, sources: Sequence[Source]
) -> tuple[list[BlockCounts], list[Reject]]:
    """Returns the blocks of the usable volumes in a fixed order, and a reject for each other."""
    blocks, rejects = [], dict[int, Reject]()
    for (number, box), found in sorted(counts.items()):
        if isinstance(found, Reject):
            rejects.setdefault(number, found)
        else:
            blocks.append(BlockCounts(number, box, found))
    blocks = [block for block in blocks if block.voxels and block.source not in rejects]
    usable = {block.source for block in blocks}
    for number, source in enumerate(sources):
        if number not in usable and number not in rejects:
            rejects[number] = source.reject(
                f"with shape {source.info.shape}, from {source.region.start} to "
                f"{source.region.stop}, every voxel is 255, which means ignore, or is held out.",
                "Check the margin, any boxes, and the masks of the partitions job.",
            )
    return blocks, list(rejects.values())
