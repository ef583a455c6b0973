"""What the coordinates job can tell before it writes: its files, and their size."""

import glob
import random
from collections.abc import Sequence

import numpy as np

from recordmill import storage
from recordmill.datasets.inputs import blaming
from recordmill.datasets.layout import Destination, Series
from recordmill.datasets.plan import Forecast, Plan
from recordmill.errors import InputError, Reject
from recordmill.schemas.coordinates import CoordinatesConfig
from recordmill.tfrecord.gzip_blocks import deflate_block
from recordmill.volumes.balance import Balance
from recordmill.volumes.census import BlockCounts, Source, check_source, count_block, settle_census
from recordmill.volumes.coordinate_frames import CoordinateFramer
from recordmill.volumes.hdf5 import check_voxel_limit, stat_volumes
from recordmill.volumes.shuffle import Packing

# About a second's work, which is what a worker takes to start.
_VOXELS_PER_WORKER = 2_000_000
_SAMPLE_RECORDS = 4000


def _destination(config: CoordinatesConfig) -> Destination:
    stem_path, suffix = config.output_stem_and_suffix
    folder, stem = storage.split(stem_path)
    series = Series(stem, suffix, config.shard_count, gzip=True)
    return Destination(
        folder,
        name=stem + suffix,
        series=(series,),
        globs=(glob.escape(stem + suffix), f"{glob.escape(stem)}-*-of-*{glob.escape(suffix)}"),
        pattern=f"{stem}@{{count}}{suffix}" if series.shards else stem + suffix,
    )


def plan_coordinates(config: CoordinatesConfig) -> Plan[list[Source]]:
    files = stat_volumes(*config.partition_volumes)
    sources, rejects = [], []
    for volume in config.partition_volumes:
        try:
            with blaming(str(volume)):
                sources.append(check_source(volume, config))
            files += sources[-1].info.linked
        except InputError as error:
            reason, remedy = error.reject.reason, error.reject.remedy
            rejects.append(Reject(f"{volume.name}:{volume}", reason, remedy))
    voxels = sum(source.region.voxels for source in sources)
    check_voxel_limit(voxels, config)
    # The number of partitions is not known yet; a dozen is usual.
    records = 12 * config.per_partition if isinstance(config.per_partition, int) else voxels
    slow_sink = 50 if config.shards == "auto" else 1
    workers = max(voxels // 10, records * slow_sink) // _VOXELS_PER_WORKER
    inputs = len(config.partition_volumes)
    names = {"": [source.name for source in sources]}
    return Plan(
        _destination(config),
        files,
        inputs,
        rejects,
        sources,
        workers,
        splits=names,
        shared_files=files,
    )


def forecast_size(
    sources: Sequence[Source], blocks: Sequence[BlockCounts], balance: Balance
) -> Forecast:
    """Estimates the output's size by compressing a sample of made-up records."""
    weights = [sum(block.voxels.values()) for block in blocks]
    sample = random.Random(0).choices(blocks, weights, k=_SAMPLE_RECORDS)
    starts, stops = np.array([block.box for block in sample]).transpose(1, 2, 0)
    centers = np.asarray(np.random.default_rng(0).integers(starts, stops))
    frames = CoordinateFramer([source.name for source in sources]).frame(
        list(centers[::-1]), np.array([block.source for block in sample])
    )
    size = balance.records * len(deflate_block(frames.data)) // _SAMPLE_RECORDS
    # The packed voxels. Parts are not counted, since a local run frees each as it joins it.
    scratch = balance.records * Packing.of(sources).dtype.itemsize
    return Forecast(balance.records, size, scratch, details=balance.details())


def forecast_coordinates(config: CoordinatesConfig, plan: Plan[list[Source]]) -> Forecast:
    """Reads each volume once, in this process, because the record count depends on all of it."""
    counts = (
        count_block(number, source, box)
        for number, source in enumerate(plan.work)
        for box in source.blocks()
    )
    blocks, rejects = settle_census(counts, plan.work)
    if not blocks:
        return Forecast(0, 0, 0, rejects)
    size = forecast_size(plan.work, blocks, Balance.of(blocks, config))
    return Forecast(size.records, size.bytes, size.scratch_bytes, rejects, size.details)
