"""The first pass of the coordinates job: how many voxels each partition has, block by block."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.engine.job import Stats
from recordmill.engine.plan import Plan
from recordmill.engine.result import Result
from recordmill.engine.task import Task
from recordmill.errors import InputError, Reject
from recordmill.formats.boxes import Box
from recordmill.formats.byte_counts import count_values
from recordmill.formats.files import blaming
from recordmill.formats.volumes import VolumeInfo, inspect_volume, read_box
from recordmill.jobs.coordinates.outputs import TRAINING, VALIDATION, configs_by_series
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


class Block(NamedTuple):
    series: int
    source: int
    box: Box


def sources_by_series(name: str, info: VolumeInfo, config: CoordinatesConfig) -> dict[int, Source]:
    """Only a volume with a held-out box is a source for validation."""
    sources = {TRAINING: Source(name, info, allowed_centres(name, info, config))}
    if config.validation_output and any(box.name in ("", name) for box in config.holdout_boxes):
        validation = configs_by_series(config)[VALIDATION]
        sources[VALIDATION] = Source(name, info, allowed_centres(name, info, validation))
    return sources


def check_volume(volume: NamedVolume, config: CoordinatesConfig) -> dict[int, Source]:
    info = inspect_volume(volume, config, None if config.segmentations else config.axes)
    return sources_by_series(volume.name, info, config)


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


def usable_voxels(values: NDArray[np.uint8]) -> dict[int, int]:
    counts = count_values(values)[:IGNORE].tolist()
    return {partition: count for partition, count in enumerate(counts) if count}


def list_blocks(plan: Plan[CoordinatesConfig]) -> Iterator[Task[Block]]:
    for series, volumes in enumerate(plan.context):
        for number, source in enumerate(volumes.sources):
            for box in source.blocks():
                yield Task(part=Block(series, number, box), size=box.voxels)


def count_block(task: Task[Block], plan: Plan[CoordinatesConfig], result: Result) -> None:
    """Finds the block's voxels by partition, or its volume's reject."""
    series, number, box = task.part
    source = plan.context[series].sources[number]
    try:
        with blaming(str(source.info.volume)):
            result.stats[task.part] = usable_voxels(read_partitions(source, box))
    except InputError as error:
        result.stats[task.part] = source.reject(error.reject.reason, error.reject.remedy)


def settle_counts(
    counts: Stats, sources: Sequence[Sequence[Source]]
) -> tuple[list[list[BlockCounts]], dict[str, Reject]]:
    """Returns each series' usable blocks in a fixed order, and by name each volume's reject."""
    ordered = sorted(counts.items())
    rejects: dict[str, Reject] = {}
    for (series, number, _), found in ordered:
        if isinstance(found, Reject):
            rejects.setdefault(sources[series][number].name, found)

    blocks: list[list[BlockCounts]] = [[] for _ in sources]
    usable = set()
    for (series, number, box), found in ordered:
        name = sources[series][number].name
        if found and name not in rejects:
            blocks[series].append(BlockCounts(number, box, found))
            usable.add(name)
    for source in sources[TRAINING]:
        if source.name not in usable and source.name not in rejects:
            rejects[source.name] = source.reject(
                f"with shape {source.info.shape}, from {source.region.start} to "
                f"{source.region.stop}, every voxel is 255, which means ignore, or is held out.",
                "Check the margin, any boxes, and the masks of the partitions job.",
            )
    return blocks, rejects
