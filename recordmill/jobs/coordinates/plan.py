"""What the coordinates job can tell before it writes: its files, and their size."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from recordmill import storage
from recordmill.dataset.outputs import read_output
from recordmill.dataset.place import in_place
from recordmill.engine.job import Stats
from recordmill.engine.plan import Estimate, Plan
from recordmill.engine.result import Result
from recordmill.engine.task import Task
from recordmill.errors import InputError, RecordmillError, Reject, some_of
from recordmill.formats.axis_notes import in_words, swap_notes
from recordmill.formats.files import blaming
from recordmill.formats.tfrecord.gzip_blocks import deflate_block
from recordmill.formats.volumes import check_voxel_limit
from recordmill.inputs.input import Input
from recordmill.jobs.coordinates.balance import Balance, Selection, plan_selections, task_size
from recordmill.jobs.coordinates.counting import BlockCounts, Source, check_volume, settle_counts
from recordmill.jobs.coordinates.earlier_jobs import partition_volumes
from recordmill.jobs.coordinates.outputs import (
    TRAINING,
    VALIDATION,
    configs_by_series,
    destination_to_check,
    has_moved_validation,
    series_of,
    stray_validation_notes,
)
from recordmill.jobs.coordinates.shuffle import Volumes
from recordmill.schemas.coordinates import CoordinatesConfig
from recordmill.schemas.manifest import Details

# About a second's work, which is what a worker takes to start.
_VOXELS_PER_WORKER = 2_000_000
_SAMPLE_RECORDS = 4000
# compute_partitions is run with about a dozen thresholds.
_SUSPICIOUS_PARTITION_COUNT = 100
_PURPOSES = {TRAINING: "training", VALIDATION: "validation"}


def _check_whole(source: Source) -> None:
    """A Zarr array reads a lost file as ignored voxels, so only its manifest can tell."""
    if source.info.volume.path.lower().endswith(".zarr"):
        made = read_output(*storage.split(source.info.volume.path))
        lost = [path for path, is_there in in_place(made.files).items() if not is_there]
        if made.fault or lost:
            reason = made.fault.reason if made.fault else f"{lost[0]} is missing or has changed."
            raise InputError(str(source.info.volume), reason, "Run the partitions job again.")


def _notes(source: Source, config: CoordinatesConfig) -> Iterator[str]:
    made = read_output(*storage.split(source.info.volume.path)).manifest
    radius = made.config.get("lom_radius", ()) if made else ()
    if config.margin:
        yield from swap_notes("--margin", config.margin, "zyx", source.info, radius[::-1])
    yield from stray_validation_notes(config)
    if config.holdout_boxes and not all(config.margin_zyx):
        yield "--margin has a 0, so along that axis fields of view reach into --holdout_boxes."


def find_volumes(config: CoordinatesConfig) -> Plan[CoordinatesConfig]:
    volumes = partition_volumes(config)
    files = list(filter(None, map(storage.stat, dict.fromkeys(each.path for each in volumes))))
    by_series: list[list[Source]] = [[] for _ in configs_by_series(config)]
    sources, rejects = by_series[TRAINING], []
    for volume in volumes:
        try:
            with blaming(str(volume)):
                checked = check_volume(volume, config)
                _check_whole(checked[TRAINING])
            for series, source in checked.items():
                by_series[series].append(source)
            files += checked[TRAINING].info.files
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
        destination_to_check(config),
        files,
        inputs,
        len(volumes),
        Result(rejects=rejects),
    )
    plan.result.rejected = sorted({each.name for each in volumes} - {each.name for each in sources})
    plan.result.notes += (note for each in sources for note in each.info.notes)
    with contextlib.suppress(storage.AccessDenied, PermissionError):
        plan.result.notes += _notes(sources[0], config) if sources else ()
    plan.is_outdated = has_moved_validation(config)
    plan.context = [Volumes(own) for own in by_series]
    plan.workers, plan.shared_files = workers, files
    return plan


def _estimate_output(volumes: Volumes, blocks: Sequence[BlockCounts], records: int) -> Estimate:
    """Estimates the output's size by compressing a sample of made-up records."""
    weights = [sum(block.voxels.values()) for block in blocks]
    sample = random.Random(0).choices(blocks, weights, k=_SAMPLE_RECORDS)
    starts, stops = np.array([block.box for block in sample]).transpose(1, 2, 0)
    centers = np.asarray(np.random.default_rng(0).integers(starts, stops))
    frames = volumes.framer.frame(list(centers[::-1]), np.array([each.source for each in sample]))
    size = records * len(deflate_block(frames.data)) // _SAMPLE_RECORDS
    # The packed voxels. Chunks are not counted, since a local run frees each as it joins it.
    return Estimate(records, size, records * volumes.packing.dtype.itemsize)


def _unused_notes(
    plan: Plan[CoordinatesConfig], series: int, blocks: Sequence[BlockCounts]
) -> list[str]:
    """Tells of volumes that serve only the other series. Raises if this one has none left."""
    sources, purpose = plan.context[series].sources, _PURPOSES[series]
    if not blocks:
        raise RecordmillError(
            f"No voxel is left for {purpose}: each is 255, which means ignore, or lies outside its "
            "boxes or in a rejected volume. Check --holdout_boxes and --margin."
        )
    used = {sources[block.source].name for block in blocks}
    unused = sorted({source.name for source in sources} - used - set(plan.result.rejected))
    return [f"No {purpose} coordinate lies in {some_of(unused)}."] if unused else []


def _enter_balances(plan: Plan[CoordinatesConfig], balances: Sequence[Balance]) -> None:
    result, training = plan.result, balances[TRAINING]
    result.records += sum(balance.records for balance in balances)
    result.tables["partitions"] = training.rows("partition")
    if len(training.voxels) > _SUSPICIOUS_PARTITION_COUNT:
        result.notes.append(
            f"{len(training.voxels)} partitions are unusually many. If the input is a "
            "segmentation, run 'recordmill partitions' on it first."
        )
    if plan.config.validation_output:
        validation = balances[VALIDATION]
        result.tables["validation partitions"] = validation.rows("validation partition")
        name = storage.split(plan.config.validation_output)[1]
        result.notes.append(f"{validation.records:,} of the records are for validation, in {name}.")


def _selections(
    plan: Plan[CoordinatesConfig],
    blocks: Sequence[Sequence[BlockCounts]],
    balances: Sequence[Balance],
) -> Iterator[Task[Selection]]:
    for series, balance in enumerate(balances):
        shards = plan.destination.series[series].file_count or 1
        size = task_size(balance.records)
        for selection in plan_selections(blocks[series], balance, shards, plan.config.seed, size):
            yield Task(series=series, part=selection, size=int(selection.shares.sum()))


def arrange_selections(plan: Plan[CoordinatesConfig], counts: Stats) -> None:
    config = plan.config
    blocks, rejects = settle_counts(counts, [volumes.sources for volumes in plan.context])
    for name, reject in rejects.items():
        plan.result.reject(name, reject)
    plan.conditions = repr(sorted(each.name for each in plan.inputs if each.name not in rejects))
    plan.check_rejects()
    for series, own in enumerate(blocks):
        plan.result.notes += _unused_notes(plan, series, own)
    balances = [Balance.of(own, config) for own in blocks]
    plan.result.inputs += len(plan.inputs) - len(rejects)
    _enter_balances(plan, balances)

    # The engine gives --shard_size to every series, but it is meant for training alone.
    plan.destination = replace(plan.destination, series=series_of(config))
    estimates = [
        _estimate_output(volumes, own, balance.records)
        for volumes, own, balance in zip(plan.context, blocks, balances, strict=True)
    ]
    note = f"--margin leaves out, at both ends, {in_words(config.margin_zyx, 'zyx')}."
    plan.estimate = Estimate(
        records=plan.result.records,
        bytes=sum(each.bytes for each in estimates),
        scratch_bytes=sum(each.scratch_bytes for each in estimates),
        details=Details(notes=[note]),
    )
    stages = ["Shuffling", "Writing", "Joining"]
    plan.stages = dict.fromkeys(stages, (plan.result.records, "records"))
    plan.tasks = _selections(plan, blocks, balances)
