"""What the coordinates job can tell before it writes: its files, and their size."""

import contextlib
import random
from collections.abc import Iterator, Sequence

import numpy as np

from recordmill.dataset.layout import named_destination
from recordmill.dataset.outputs import read_output
from recordmill.engine.books import Tally
from recordmill.engine.job import Findings
from recordmill.engine.plan import Forecast, Plan
from recordmill.engine.published import in_place
from recordmill.engine.units import Input, Unit
from recordmill.errors import InputError, Reject
from recordmill.formats import storage
from recordmill.formats.files import blaming
from recordmill.formats.tfrecord.gzip_blocks import deflate_block
from recordmill.formats.volumes import check_voxel_limit
from recordmill.jobs.coordinates.balance import Balance, plan_selections, unit_size
from recordmill.jobs.coordinates.census import BlockCounts, Source, check_source, settle_census
from recordmill.jobs.coordinates.earlier_jobs import partition_volumes
from recordmill.jobs.coordinates.shuffle import Volumes
from recordmill.jobs.partitions.axis_notes import in_words, swap_notes
from recordmill.schemas.coordinates import CoordinatesConfig
from recordmill.schemas.manifest import Details

# About a second's work, which is what a worker takes to start.
_VOXELS_PER_WORKER = 2_000_000
_SAMPLE_RECORDS = 4000


def _check_whole(source: Source) -> None:
    """A Zarr array reads a lost file as ignored voxels, so only its manifest can tell."""
    if source.info.volume.path.lower().endswith(".zarr"):
        made = read_output(*storage.split(source.info.volume.path))
        lost = [path for path, is_there in in_place(made.files).items() if not is_there]
        if made.fault or lost:
            reason = made.fault.reason if made.fault else f"{lost[0]} is missing or has changed."
            raise InputError(str(source.info.volume), reason, "Run the partitions job again.")


def _notes(source: Source, config: CoordinatesConfig) -> Iterator[str]:
    made = read_output(*storage.split(source.info.volume.path)).document
    radius = made.config.get("lom_radius", ()) if made else ()
    if config.margin:
        yield from swap_notes("--margin", config.margin, "zyx", source.info, radius[::-1])
    place = named_destination(config, gzip=True)
    last = read_output(place.folder, place.name).document
    if last and (earlier := last.config.get("validation_output")) not in (
        None,
        config.validation_output,
    ):
        yield f"{earlier} is from an earlier run, and its regions may be training data now."
    if config.holdout_boxes and not all(config.margin_zyx):
        yield "--margin has a 0, so along that axis fields of view reach into --holdout_boxes."


def find_volumes(config: CoordinatesConfig) -> Plan[CoordinatesConfig]:
    volumes = partition_volumes(config)
    files = list(filter(None, map(storage.stat, dict.fromkeys(each.path for each in volumes))))
    sources, rejects = [], []
    for volume in volumes:
        try:
            with blaming(str(volume)):
                _check_whole(source := check_source(volume, config))
            sources.append(source)
            files += source.info.files
        except InputError as error:
            reason, remedy = error.reject.reason, error.reject.remedy
            rejects.append(Reject(f"{volume.name}:{volume}", reason, remedy))
    voxels = sum(source.region.voxels for source in sources)
    check_voxel_limit(voxels, config)
    # The number of partitions is not known yet; a dozen is usual.
    records = 12 * config.per_partition if isinstance(config.per_partition, int) else voxels
    slow_sink = 50 if config.shards == "auto" else 1
    workers = max(voxels // 10, records * slow_sink) // _VOXELS_PER_WORKER
    inputs = [Input(each.name, each.info.files) for each in sources]
    plan = Plan(
        config,
        named_destination(config, gzip=True),
        files,
        inputs,
        len(volumes),
        Tally(rejects=rejects),
    )
    plan.tally.rejected = sorted({each.name for each in volumes} - {each.name for each in sources})
    plan.tally.notes += (note for each in sources for note in each.info.notes)
    with contextlib.suppress(storage.AccessDenied, PermissionError):
        plan.tally.notes += _notes(sources[0], config) if sources else ()
    plan.context, plan.workers, plan.shared_files = Volumes(sources), workers, files
    return plan


def _forecast(volumes: Volumes, blocks: Sequence[BlockCounts], records: int) -> Forecast:
    """Estimates the output's size by compressing a sample of made-up records."""
    weights = [sum(block.voxels.values()) for block in blocks]
    sample = random.Random(0).choices(blocks, weights, k=_SAMPLE_RECORDS)
    starts, stops = np.array([block.box for block in sample]).transpose(1, 2, 0)
    centers = np.asarray(np.random.default_rng(0).integers(starts, stops))
    frames = volumes.framer.frame(list(centers[::-1]), np.array([each.source for each in sample]))
    size = records * len(deflate_block(frames.data)) // _SAMPLE_RECORDS
    # The packed voxels. Parts are not counted, since a local run frees each as it joins it.
    return Forecast(records, size, records * volumes.packing.dtype.itemsize)


def arrange_selections(plan: Plan[CoordinatesConfig], counts: Findings) -> None:
    blocks, rejects = settle_census(counts, plan.context.sources)
    usable = {plan.inputs[block.source].name for block in blocks}
    plan.tally.rejects += rejects
    plan.tally.rejected += [each.name for each in plan.inputs if each.name not in usable]
    plan.conditions = repr(sorted(usable))
    plan.check_rejects()
    records = (balance := Balance.of(blocks, plan.config)).records
    plan.tally.add(balance.tally(len(plan.inputs) - len(rejects)))
    note = f"--margin leaves out, at both ends, {in_words(plan.config.margin_zyx, 'zyx')}."
    plan.forecast = _forecast(plan.context, blocks, records)._replace(details=Details(notes=[note]))
    plan.stages = dict.fromkeys(["Shuffling", "Writing", "Joining"], (records, "records"))
    shards = plan.destination.series[0].file_count or 1
    selections = plan_selections(blocks, balance, shards, plan.config.seed, unit_size(records))
    plan.units = (Unit(part=each, size=int(each.shares.sum())) for each in selections)
