"""From sources to tasks of work, and from the results to the manifest."""

import copy
import hashlib
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill import storage
from recordmill.batches import runs_of
from recordmill.dataset.layout import Series
from recordmill.dataset.parent import Parent
from recordmill.engine.job import Stats, each_input
from recordmill.engine.plan import Estimate, Plan
from recordmill.engine.result import Result
from recordmill.engine.run import Run
from recordmill.engine.split_outputs import (
    input_cost,
    shards_for,
    split_destination,
    split_details,
    with_records,
)
from recordmill.engine.task import Task
from recordmill.errors import InputError, RecordmillError, Reject, some_of
from recordmill.formats.arrays.sweep import Origins
from recordmill.formats.volumes import check_voxel_limit
from recordmill.inputs.input import Input
from recordmill.inputs.samples import kept_features, refuse_kept, table_files, with_samples
from recordmill.inputs.splits.kept import refuse_other_splits
from recordmill.inputs.splits.splitting import split_inputs
from recordmill.jobs.masks.classes import INDICES, LOSSY
from recordmill.jobs.masks.counts import class_rows
from recordmill.jobs.masks.meanings import MaskValues, refuse_unlike_masks
from recordmill.jobs.patches import statistics
from recordmill.jobs.patches.choosing import check_count, choose_origins, count_candidates
from recordmill.jobs.patches.conventions import Conventions, choose_conventions, conformed
from recordmill.jobs.patches.cutting import Patches, divide
from recordmill.jobs.patches.finding import find_sources, image_files, with_sampling
from recordmill.jobs.patches.keyed import record_keys_of, to_be_placed
from recordmill.jobs.patches.meanings import mask_values, refuse_two_foreground_codes
from recordmill.jobs.patches.opening import open_source
from recordmill.jobs.patches.records import NAMES, Layout, patch_features
from recordmill.jobs.patches.sources import Source
from recordmill.schemas.description import feature_rows
from recordmill.schemas.example import MAX_RECORD_BYTES
from recordmill.schemas.manifest import Details
from recordmill.schemas.patches import PatchesConfig
from recordmill.schemas.splits import SPLITS

_BYTES_PER_WORKER = 4 << 20
_BYTES_PER_INSPECTION = 8 << 20
_TASK_BYTES = 8 << 20, 256 << 20
_LEAST_TASKS = 32
_RECORD_OVERHEAD = 120
_SPARSE = (
    "Stores that lack some chunks, which read as the fill value. Check that they were copied whole."
)
_NO_PATCH = "Sources in which no patch has --min_foreground, and which so gave none."


class Chosen(NamedTuple):
    source: Source
    origins: Origins
    dropped: int
    mask_values: MaskValues | None
    """If the masks' palettes differ."""


class _ForReview(NamedTuple):
    channel_names: Sequence[str]
    conventions: Conventions
    patches: dict[str, int]
    """How many each input gives."""


def region_names(source: str) -> list[str]:
    """With `--split_axis`, each of a source's regions is an input."""
    return [_region_name(source, split) for split in SPLITS]


def _region_name(source: str, split: str) -> str:
    return f"{source} ({split})"


def _regions(sources: Sequence[Input], config: PatchesConfig) -> list[Input]:
    return [
        each._replace(
            name=_region_name(each.name, split), split=split, about=f"in its {split} region, "
        )
        for split, share in config.shares.items()
        for each in (sources if share else ())
    ]


def find_patches(config: PatchesConfig) -> Plan[PatchesConfig]:
    refuse_kept(config, NAMES)
    parent = Parent(split_destination(config.output_dir, config, ()))
    result = Result()
    found, files = find_sources(config, result)
    files += [*(file for each in found for file in each.files), *table_files(config)]
    # So that mending one of them ends "up to date".
    files += filter(None, (storage.stat(each.path) for each in result.rejects))
    folder = config.image_dir or storage.split(config.image[0].path)[0]
    found, classes, _ = with_samples(found, folder, config, parent, result)
    if config.split_axis:
        refuse_other_splits(parent, config)
        inputs = _regions(found, config)
    else:
        inputs = split_inputs(found, config, parent, result, "sources", content_of=image_files)
    inputs = [
        with_sampling(each, config)._replace(number=number) for number, each in enumerate(inputs)
    ]
    splits = dict.fromkeys(each.split for each in inputs)
    series = [Series(split, shards=config.shards or 1) for split in splits]
    destination = split_destination(config.output_dir, config, series)
    plan = Plan(config, destination, files, inputs, len(inputs) + len(result.rejects), result)
    plan.workers, plan.classes = sum(map(input_cost, inputs)) // _BYTES_PER_WORKER, classes
    return plan


def inspections(plan: Plan[PatchesConfig]) -> Iterator[Task]:
    batches = runs_of(plan.inputs, input_cost, _BYTES_PER_INSPECTION)
    return (Task(some, size=len(some)) for some in batches)


def _check_size(size: int, config: PatchesConfig) -> None:
    if size > min(config.max_block_mb * 10**6, MAX_RECORD_BYTES):
        raise RecordmillError(
            f"A patch takes {size / 1e6:,.0f} MB; the limit is {config.max_block_mb:,}. Use a "
            "smaller --patch_size, or raise --max_block_mb, up to 2,000."
        )


def survey_source(each: Input, config: PatchesConfig) -> Source:
    source = open_source(each, config)
    _check_size(math.prod(config.patch_size) * source.voxel_bytes, config)
    # A copy is without what it has opened or decoded.
    return copy.deepcopy(source)


def agree_on_conventions(plan: Plan[PatchesConfig], surveyed: Stats) -> None:
    """Also holds the whole run to its limits, before any patch's place is worked out."""
    config, numbers = plan.config, sorted(surveyed, key=lambda number: plan.inputs[number].name)
    plan.context = choose_conventions([surveyed[number] for number in numbers], config)
    voxels = patches = 0
    for number in numbers:
        each = plan.inputs[number]
        try:
            source = conformed(surveyed[number], each.split, plan.context, config)
        except InputError as error:
            plan.result.reject(each.name, each.reject_for(error))
        else:
            voxels += source.region.voxels
            patches += count_candidates(source, config)
    check_voxel_limit(voxels, config)
    check_count(patches, config)


def _warnings(source: Source, config: PatchesConfig) -> Iterator[str]:
    for array in source.arrays:
        yield from array.stored.warnings
    if any(each.stored.lacks_chunks() for each in source.images):
        yield _SPARSE
    colouring = source.mask.stored.colouring if source.mask else None
    if colouring and colouring.is_lossy:
        yield LOSSY
    if source.palette is not None and not config.class_ids:
        yield INDICES


def inspect_sources(task: Task, plan: Plan[PatchesConfig], result: Result) -> None:
    conventions: Conventions = plan.context

    def choose(each: Input, config: PatchesConfig) -> Chosen:
        source = conformed(open_source(each, config), each.split, conventions, config)
        for array in source.arrays:
            array.stored.check()
        source.warnings += _warnings(source, config)
        origins, dropped = choose_origins(source, each.name, config)
        values = mask_values(source, config) if conventions.has_several_palettes else None
        return Chosen(copy.deepcopy(source), origins, dropped, values)

    each_input(choose)(task, plan, result)


def _holds(wide: np.dtype[Any], narrow: np.dtype[Any]) -> bool:
    """NumPy calls it safe to make floats of 64-bit integers, which rounds them."""
    is_rounded = narrow.kind in "iu" and narrow.itemsize == 8 and wide.kind not in "iu"
    return bool(np.can_cast(narrow, wide)) and not is_rounded


def _common_dtype(what: str, dtypes: Mapping[int, Sequence[Any]], plan: Plan[Any]) -> str:
    """Takes the type of most, widened to hold the others' values. Rejects what no type can hold."""
    counts = Counter(dtype for own in dtypes.values() for dtype in own)
    held = list[Any]()
    for dtype, _ in counts.most_common():
        if all(_holds(np.result_type(*held, dtype), each) for each in [*held, dtype]):
            held.append(dtype)
    common = np.result_type(*held)
    for number, own in dtypes.items():
        each = plan.inputs[number]
        odd = [dtype for dtype in own if dtype not in held]
        if odd:
            reason = (
                f"its {what} holds {odd[0]}, and no type holds both that and the others' {common}."
            )
            plan.result.reject(each.name, Reject(each.path, reason, "Save them with one type."))
        elif narrow := [dtype for dtype in own if dtype != common]:
            text = f"Types differ: {what}s of {narrow[0]} are stored as {common}, values unchanged."
            plan.result.warn(text, each.name)
    return str(common.name)


def _without_rejects(chosen: dict[int, Chosen], plan: Plan[Any]) -> dict[int, Chosen]:
    plan.check_rejects()
    rejected = set(plan.result.rejected)
    return {at: each for at, each in chosen.items() if plan.inputs[at].name not in rejected}


def _layout(chosen: dict[int, Chosen], plan: Plan[PatchesConfig]) -> Layout:
    config, mask = plan.config, None
    counts = Counter(len(each.source.channels) for each in chosen.values())
    channels = max(counts, key=lambda count: (counts[count], -count))
    for number, (source, *_) in chosen.items():
        if len(source.channels) != channels:
            each = plan.inputs[number]
            reason = f"it has {len(source.channels)} channels, but most images have {channels}."
            remedy = "Pick those that all have, such as --channels 0."
            plan.result.reject(each.name, Reject(each.path, reason, remedy))
    sources = {at: each.source for at, each in _without_rejects(chosen, plan).items()}
    image = _common_dtype("image", {at: each.dtypes for at, each in sources.items()}, plan)
    if config.has_masks:
        usable = _without_rejects(chosen, plan)
        mask = _common_dtype("mask", {at: [sources[at].mask_dtype(config)] for at in usable}, plan)
    layout = Layout(patch_features(config, channels, image, mask))
    _check_size(layout.array_bytes, config)
    return layout


def _task(series: int, inputs: list[Input], parts: dict[str, Patches]) -> Task[dict[str, Patches]]:
    # Which patches a task has depends on the other inputs too.
    key = hashlib.sha256(b"".join(each.keys.tobytes() for each in parts.values())).hexdigest()
    size = sum(len(each.keys) for each in parts.values())
    return Task(inputs, series, part=parts, size=size, key=key)


def _tasks(
    series: int, members: Sequence[tuple[Input, Chosen]], budget: float, plan: Plan[PatchesConfig]
) -> Iterator[Task[dict[str, Patches]]]:
    config, patch_bytes = plan.config, plan.context.layout.array_bytes
    all_keys = record_keys_of([(each.name, len(found.origins)) for each, found in members], config)
    parts, cost, inputs = dict[str, Patches](), 0, list[Input]()
    for (each, found), keys in zip(members, all_keys, strict=True):
        source, origins = found.source, found.origins
        for at, numbers in enumerate(divide(source, origins, config, budget)):
            if cost >= budget or each.name in parts:
                yield _task(series, inputs, parts)
                parts, cost, inputs = {}, 0, []
            sizes = plan.context.layout.sizes(source, origins[numbers], config)
            if sizes is not None:
                sizes += len(each.extra)
            parts[each.name] = Patches(source, origins[numbers], keys[numbers], sizes, at == 0)
            inputs.append(each)
            bytes_read = each.size * len(numbers) // max(len(origins), 1)
            cost += max(len(numbers) * patch_bytes, bytes_read)
    yield _task(series, inputs, parts)


def keys_of_inputs(plan: Plan[PatchesConfig], names: Collection[str]) -> NDArray[np.uint64]:
    counts, wanted = plan.for_review.patches, []
    for series in plan.destination.series:
        members = [e.name for e in plan.inputs if e.split == series.stem and e.name in counts]
        if any(name in names for name in members):
            keys = record_keys_of([(name, counts[name]) for name in members], plan.config)
            wanted += [own for name, own in zip(members, keys, strict=True) if name in names]
    return np.concatenate(wanted)


def _split_rows(plan: Plan[PatchesConfig], patches: Mapping[str, int]) -> Details:
    """`patches` are by input."""
    inputs = [each for each in plan.inputs if each.name in patches]
    details = split_details(plan, inputs, "regions" if plan.config.split_axis else "sources")
    return with_records(details, ((each, patches[each.name]) for each in inputs), "patches")


def arrange_patches(plan: Plan[PatchesConfig], chosen: Stats) -> None:
    config = plan.config
    conventions: Conventions = plan.context
    layout = _layout(_without_rejects(chosen, plan), plan)
    chosen = dict(sorted(_without_rejects(chosen, plan).items()))
    masks = [(str(e.source.mask), e.mask_values) for e in chosen.values() if e.mask_values]
    refuse_unlike_masks(sorted(masks))
    records = sum(len(each.origins) for each in chosen.values())
    dropped = sum(each.dropped for each in chosen.values())
    if dropped:
        plan.result.notes.append(
            f"--min_foreground dropped {dropped:,} of {dropped + records:,} patches."
        )
    sampled = [len(each.origins) for each in chosen.values() if each.source.is_sampled]
    if sampled and not any(sampled):
        raise RecordmillError(
            "No patch has --min_foreground. Check it and the masks. Nothing was written."
        )
    members = [(plan.inputs[number], found) for number, found in chosen.items()]
    for each, (source, origins, *_) in members:
        for warning in set(source.warnings):
            plan.result.warn(warning, each.name)
        if not len(origins):
            plan.result.warn(_NO_PATCH, each.name)
        source.warnings = []
    if any(np.greater(config.stride_zyx, config.size_zyx)):
        plan.result.notes.append("--stride is longer than a patch, so some of train is in none.")

    voxels = sum(
        len(found.origins) * math.prod(found.source.extent(config))
        for each, found in members
        if statistics.is_training(each.split)
    )
    first = members[0][1].source
    sample = min(statistics.SAMPLED_VOXELS, statistics.SAMPLED_VALUES // len(first.channels))
    plan.context = statistics.Context(layout, min(sample / max(voxels, 1), 1))
    named = (found.source.channel_names for _, found in members if any(found.source.channel_names))
    patches = {each.name: len(found.origins) for each, found in members}
    plan.for_review = _ForReview(next(named, first.channel_names), conventions, patches)
    plan.features = layout.features | kept_features(config)
    regions = config.shares if config.split_axis else None
    features = sorted(map(str, layout.features.items()))
    plan.conditions = repr((features, regions, conventions.shaping_records))

    each_bytes = layout.array_bytes + _RECORD_OVERHEAD
    budget = np.clip(records * each_bytes / _LEAST_TASKS, *_TASK_BYTES)
    tasks, series = list[Task](), []
    for number, own in enumerate(plan.destination.series):
        in_split = [(each, found) for each, found in members if each.split == own.stem]
        tasks += _tasks(number, in_split, budget, plan) if in_split else ()
        size = sum(len(found.origins) for _, found in in_split) * each_bytes
        series.append(replace(own, shards=config.shards or shards_for(size)))
    plan.tasks, plan.destination = tasks, replace(plan.destination, series=tuple(series))
    plan.stages = {"Cutting": (records, "patches")}
    details = _split_rows(plan, patches)
    plan.result.tables["features"] = feature_rows(plan.features)
    size = records * each_bytes
    scratch_bytes = 0 if to_be_placed(tasks, plan) else size
    plan.estimate = Estimate(records, size, scratch_bytes, details=details)


def review_patches(plan: Plan[PatchesConfig], run: Run, total: Result) -> None:
    details = _split_rows(plan, {name: entry.records for name, entry in total.entries.items()})
    total.tables |= details.tables
    total.notes += details.notes
    config, (names, conventions, _) = plan.config, plan.for_review
    splits = [each.stem for each in plan.destination.series]
    results = [(splits[series], result) for series, result in statistics.seen(total)]
    training = (result for split, result in results if statistics.is_training(split))
    total.tables["channels"] = rows = list(
        statistics.channel_rows(training, names, plan.context.layout.image_dtype)
    )
    flat = [str(row["channel"]) for row in rows if row["std"] == 0]
    if flat:
        total.notes.append(f"Channels with one value throughout: {some_of(flat, 10)}.")
    if "not finite" in rows[0]:
        total.notes.append(
            "The images hold NaN or infinite values, which the statistics leave out."
        )
    space = {
        "unit of spacing": conventions.unit.value,
        "orientation": conventions.orientation.value,
    }
    if any(space.values()):
        total.tables["spacing"] = [{name: value for name, value in space.items() if value}]
    counts = statistics.class_counts(results)
    if not config.class_ids:
        labels = {label for label, _ in counts} - {config.ignore_label}
        sources = (open_source(each, config) for each in plan.inputs if each.name in total.entries)
        refuse_two_foreground_codes(labels, sources, config)
    if counts:
        total.tables["classes"] = class_rows(counts, splits, "voxels", plan.config.class_names)
        if len(total.tables["classes"]) == 1:
            total.notes.append(
                "Every mask has one class throughout. Check that these are the masks."
            )
