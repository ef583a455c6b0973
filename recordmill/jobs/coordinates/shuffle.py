"""The second pass: selections of voxels are distributed to buckets, which become records."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.engine.chunks import Batch
from recordmill.engine.result import Result
from recordmill.engine.run import Run
from recordmill.engine.shuffle import Group
from recordmill.engine.task import Task
from recordmill.errors import InputError, RecordmillError
from recordmill.formats.boxes import Box
from recordmill.jobs.coordinates.balance import (
    Balance,
    Draw,
    Selection,
    Stream,
    generator,
    place_of,
)
from recordmill.jobs.coordinates.counting import Source, read_partitions, usable_voxels
from recordmill.jobs.coordinates.frames import CoordinateFramer
from recordmill.jobs.coordinates.permuting import shuffled

# Small enough for the encoder's arrays to stay in a core's cache.
_RECORDS_PER_BATCH = 1 << 13


@dataclass(frozen=True)
class Packing:
    """Packs a source's number and a voxel's z, y and x into one integer, highest bits first."""

    bits: tuple[int, ...]

    @classmethod
    def of(cls, sources: Sequence[Source]) -> "Packing":
        extents = [max(source.region.stop[axis] for source in sources) for axis in range(3)]
        packing = cls(tuple((count - 1).bit_length() for count in [len(sources), *extents]))
        if sum(packing.bits) > 63:
            raise RecordmillError(
                f"{len(sources):,} volumes that reach to z, y, x = {extents} need over 63 bits "
                "to name a voxel. Give volumes of such different shapes to separate runs."
            )
        return packing

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("<u4" if sum(self.bits) <= 32 else "<i8")

    def pack(self, source: int, box: Box) -> NDArray[Any]:
        """Returns every voxel of `box`, in C order."""
        packed = np.array(source, self.dtype)
        for start, stop, bits in zip(*box, self.bits[1:], strict=True):
            packed = (packed[..., None] << bits) | np.arange(start, stop, dtype=self.dtype)
        return packed.reshape(-1)

    def unpack(self, packed: NDArray[Any]) -> list[NDArray[np.int64]]:
        """Returns x, y, z and the source's number."""
        rest, fields = packed.astype(np.int64), []
        for bits in self.bits[:0:-1]:
            fields.append(rest & (1 << bits) - 1)
            rest >>= bits
        return [*fields, rest]


@dataclass
class Volumes:
    """What every worker knows of one series."""

    sources: list[Source]

    @functools.cached_property
    def packing(self) -> Packing:
        return Packing.of(self.sources)

    @functools.cached_property
    def framer(self) -> CoordinateFramer:
        return CoordinateFramer([source.name for source in self.sources])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.sources,)


def _cycle(voxels: NDArray[Any], start: int, stop: int) -> NDArray[Any]:
    """Returns items `start` to `stop` of `voxels` repeated without end."""
    skip = start % len(voxels)
    return np.tile(voxels, -(-(skip + stop - start) // len(voxels)))[skip : skip + stop - start]


def _draw_records(
    draw: Draw, source: Source, balance: Balance, packing: Packing, seed: int
) -> Iterator[NDArray[Any]]:
    values = read_partitions(source, draw.block.box).reshape(-1)
    if usable_voxels(values) != draw.block.voxels:
        raise InputError(str(source.info.volume), "it changed during the run.", "Run again.")
    by_partition = packing.pack(draw.block.source, draw.block.box)[values.argsort(kind="stable")]
    first_voxel = first_record = 0
    for partition, count in draw.block.voxels.items():
        voxels = by_partition[first_voxel : first_voxel + count]
        whole = balance.per_partition // balance.voxels[partition] * count
        total = whole + draw.extras[partition]
        start, stop = max(draw.start - first_record, 0), min(draw.stop - first_record, total)
        if start < min(stop, whole):
            yield _cycle(voxels, start, min(stop, whole))
        if max(start, whole) < stop:
            rng = generator(seed, Stream.EXTRAS, draw.number, partition)
            extras = rng.choice(voxels, draw.extras[partition], replace=False, shuffle=False)
            yield extras[max(start - whole, 0) : stop - whole]
        first_voxel += count
        first_record += total


def distribute_selection(task: Task[Selection], run: Run) -> Iterator[tuple[int, bytes]]:
    """Yields each bucket's share of a selection, as packed voxels."""
    selection, volumes, seed = task.part, run.plan.context[task.series], run.plan.config.seed
    records = np.concatenate(
        [
            drawn
            for draw in selection.draws
            for drawn in _draw_records(
                draw, volumes.sources[draw.block.source], selection.balance, volumes.packing, seed
            )
        ]
    )
    records = shuffled(records, generator(seed, Stream.SELECTION, selection.number))
    shares = np.split(records, selection.shares.cumsum()[:-1])
    for bucket, share in zip(selection.buckets.tolist(), shares, strict=True):
        yield bucket, share.tobytes()


def frame_bucket(task: Task[Group], run: Run, _: Result) -> Iterator[Batch]:
    """Shuffles a bucket and yields its records."""
    series, (shard, number) = task.series, place_of(task.part.key)
    volumes = run.plan.context[series]
    records = np.frombuffer(task.part.read(run), volumes.packing.dtype)
    records = shuffled(records, generator(run.plan.config.seed, Stream.BUCKET, shard, number))
    for start in range(0, len(records), _RECORDS_PER_BATCH):
        *center_xyz, source = volumes.packing.unpack(records[start : start + _RECORDS_PER_BATCH])
        yield Batch(series, shard, volumes.framer.frame(center_xyz, source))
