"""From sources to units of work, and from the results to the manifest."""

import copy
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from recordmill.batches import runs_of
from recordmill.dataset.layout import Series
from recordmill.engine import shares
from recordmill.engine.books import Tally
from recordmill.engine.history import History
from recordmill.engine.job import Findings, each_input
from recordmill.engine.kept_splits import refuse_other_splits
from recordmill.engine.plan import Forecast, Plan
from recordmill.engine.run import Run
from recordmill.engine.samples import kept_features, refuse_kept, table_files, with_samples
from recordmill.engine.splits import (
    input_cost,
    shards_for,
    split_destination,
    split_details,
    split_inputs,
    with_records,
)
from recordmill.engine.units import Input, Unit
from recordmill.errors import InputError, RecordmillError, Reject, some_of
from recordmill.formats import storage
from recordmill.formats.arrays.sweep import Origins
from recordmill.formats.volumes import check_voxel_limit
from recordmill.jobs.masks.classes import INDICES, LOSSY
from recordmill.jobs.masks.counts import class_rows
from recordmill.jobs.masks.meanings import MaskValues, refuse_unlike_masks
from recordmill.jobs.patches import statistics
from recordmill.jobs.patches.choosing import check_count, choose_origins, count_candidates
from recordmill.jobs.patches.conventions import Conventions, choose_conventions, conformed
from recordmill.jobs.patches.cutting import Work, divide
from recordmill.jobs.patches.finding import find_sources, image_files, with_sampling
from recordmill.jobs.patches.meanings import mask_values, refuse_two_foreground_codes
from recordmill.jobs.patches.opening import open_source
from recordmill.jobs.patches.records import NAMES, Layout, patch_features
from recordmill.jobs.patches.sources import Source
from recordmill.schemas.description import feature_rows
from recordmill.schemas.example import MAX_RECORD_BYTES
from recordmill.schemas.manifest import Details
from recordmill.schemas.patches import PatchesConfig

_BYTES_PER_WORKER = 4 << 20
_BYTES_PER_INSPECTION = 8 << 20
_UNIT_BYTES = 8 << 20, 256 << 20
_LEAST_UNITS = 32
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


def _regions(sources: Sequence[Input], config: PatchesConfig) -> list[Input]:
    return [
        each._replace(name=f"{each.name} ({split})", split=split, about=f"in its {split} region, ")
        for split, share in config.shares.items()
        for each in (sources if share else ())
    ]


def find_patches(config: PatchesConfig) -> Plan[PatchesConfig]:
    refuse_kept(config, NAMES)
    history = History(split_destination(config.output_dir, config, ()))
    found, files = find_sources(config, tally := Tally())
    files += [*(file for each in found for file in each.files), *table_files(config)]
    # So that mending one of them ends "up to date".
    files += filter(None, (storage.stat(each.path) for each in tally.rejects))
    folder = config.image_dir or storage.split(config.image[0].path)[0]
    found, classes, _ = with_samples(found, folder, config, history, tally)
    if config.split_axis:
        refuse_other_splits(history, config)
        inputs = _regions(found, config)
    else:
        inputs = split_inputs(found, config, history, tally, "sources", content_of=image_files)
    inputs = [
        with_sampling(each, config)._replace(number=number) for number, each in enumerate(inputs)
    ]
    splits = dict.fromkeys(each.split for each in inputs)
    series = [Series(split, shards=config.shards or 1) for split in splits]
    destination = split_destination(config.output_dir, config, series)
    plan = Plan(config, destination, files, inputs, len(inputs) + len(tally.rejects), tally)
    plan.workers, plan.classes = sum(map(input_cost, inputs)) // _BYTES_PER_WORKER, classes
    return plan


def inspections(plan: Plan[PatchesConfig]) -> Iterator[Unit]:
    batches = runs_of(plan.inputs, input_cost, _BYTES_PER_INSPECTION)
    return (Unit(some, size=len(some)) for some in batches)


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


def agree_on_conventions(plan: Plan[PatchesConfig], surveyed: Findings) -> None:
    """Also holds the whole run to its limits, before any patch's place is worked out."""
    config, numbers = plan.config, sorted(surveyed, key=lambda number: plan.inputs[number].name)
    plan.context = choose_conventions([surveyed[number] for number in numbers], config)
    voxels = patches = 0
    for number in numbers:
        each = plan.inputs[number]
        try:
            source = conformed(surveyed[number], each.split, plan.context, config)
        except InputError as error:
            path, reason, remedy = error.reject.path, error.reject.reason, error.reject.remedy
            plan.tally.reject(each.name, Reject(path, each.about + reason, remedy))
        else:
            voxels += source.region.voxels
            patches += count_candidates(source, config)
    check_voxel_limit(voxels, config)
    check_count(patches, config)


def _remarks(source: Source, config: PatchesConfig) -> Iterator[str]:
    for array in source.arrays:
        yield from array.stored.remarks
    if any(each.stored.lacks_chunks() for each in source.images):
        yield _SPARSE
    colouring = source.mask.stored.colouring if source.mask else None
    if colouring and colouring.is_lossy:
        yield LOSSY
    if source.palette is not None and not config.class_ids:
        yield INDICES


def inspect_sources(unit: Unit, plan: Plan[PatchesConfig], tally: Tally) -> None:
    conventions: Conventions = plan.context

    def choose(each: Input, config: PatchesConfig) -> Chosen:
        source = conformed(open_source(each, config), each.split, conventions, config)
        for array in source.arrays:
            array.stored.check()
        source.remarks += _remarks(source, config)
        origins, dropped = choose_origins(source, each.name, config)
        values = mask_values(source, config) if conventions.has_several_palettes else None
        return Chosen(copy.deepcopy(source), origins, dropped, values)

    each_input(choose)(unit, plan, tally)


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
        if odd := [dtype for dtype in own if dtype not in held]:
            reason = (
                f"its {what} holds {odd[0]}, and no type holds both that and the others' {common}."
            )
            plan.tally.reject(each.name, Reject(each.path, reason, "Save them with one type."))
        elif narrow := [dtype for dtype in own if dtype != common]:
            text = f"Types differ: {what}s of {narrow[0]} are stored as {common}, values unchanged."
            plan.tally.remark(text, each.name)
    return str(common.name)


def _without_rejects(chosen: dict[int, Chosen], plan: Plan[Any]) -> dict[int, Chosen]:
    plan.check_rejects()
    rejected = set(plan.tally.rejected)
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
            plan.tally.reject(each.name, Reject(each.path, reason, remedy))
    sources = {at: each.source for at, each in _without_rejects(chosen, plan).items()}
    image = _common_dtype("image", {at: each.dtypes for at, each in sources.items()}, plan)
    if config.has_masks:
        usable = _without_rejects(chosen, plan)
        mask = _common_dtype("mask", {at: [sources[at].mask_dtype(config)] for at in usable}, plan)
    _check_size(
        (layout := Layout(patch_features(config, channels, image, mask))).array_bytes, config
    )
    return layout


def _units(
    number: int, members: Sequence[tuple[Input, Chosen]], budget: float, plan: Plan[PatchesConfig]
) -> Iterator[Unit]:
    config, layout = plan.config, plan.context.layout
    counts = [(each.name, len(found.origins)) for each, found in members]
    own, cost, inputs = dict[str, shares.Share](), 0, list[Input]()

    def unit() -> Unit:
        return Unit(inputs, number, part=own, size=sum(len(each.keys) for each in own.values()))

    for (each, (source, origins, *_)), keys in zip(
        members, shares.series_keys(counts, config), strict=True
    ):
        for numbers in divide(source, origins, config, budget):
            if cost >= budget or each.name in own:
                yield unit()
                own, cost, inputs = {}, 0, []
            sizes = layout.sizes(source, origins[numbers], config)
            sizes = sizes if sizes is None else sizes + len(each.extra)
            own[each.name] = shares.Share(Work(source, origins[numbers]), keys[numbers], sizes)
            inputs.append(each)
            cost += max(
                len(numbers) * layout.array_bytes, each.size * len(numbers) // max(len(origins), 1)
            )
    yield unit()


def _split_rows(plan: Plan[PatchesConfig], patches: Mapping[str, int]) -> Details:
    """`patches` are by input."""
    inputs = [each for each in plan.inputs if each.name in patches]
    details = split_details(plan, inputs, "regions" if plan.config.split_axis else "sources")
    return with_records(details, ((each, patches[each.name]) for each in inputs), "patches")


def arrange_patches(plan: Plan[PatchesConfig], chosen: Findings) -> None:
    config = plan.config
    conventions: Conventions = plan.context
    layout = _layout(_without_rejects(chosen, plan), plan)
    chosen = dict(sorted(_without_rejects(chosen, plan).items()))
    masks = [(str(e.source.mask), e.mask_values) for e in chosen.values() if e.mask_values]
    refuse_unlike_masks(sorted(masks))
    records = sum(len(each.origins) for each in chosen.values())
    if dropped := sum(each.dropped for each in chosen.values()):
        plan.tally.notes.append(
            f"--min_foreground dropped {dropped:,} of {dropped + records:,} patches."
        )
    sampled = [len(each.origins) for each in chosen.values() if each.source.is_sampled]
    if sampled and not any(sampled):
        raise RecordmillError(
            "No patch has --min_foreground. Check it and the masks. Nothing was written."
        )
    members = [(plan.inputs[number], found) for number, found in chosen.items()]
    for each, (source, origins, *_) in members:
        for remark in {*source.remarks, *[_NO_PATCH] * (not len(origins))}:
            plan.tally.remark(remark, each.name)
        source.remarks = []
    if any(np.greater(config.stride_zyx, config.size_zyx)):
        plan.tally.notes.append("--stride is longer than a patch, so some of train is in none.")

    voxels = sum(
        len(found.origins) * math.prod(found.source.extent(config))
        for each, found in members
        if statistics.is_training(each.split)
    )
    first = members[0][1].source
    sample = min(statistics.SAMPLED_VOXELS, statistics.SAMPLED_VALUES // len(first.channels))
    plan.context = statistics.Context(layout, min(sample / max(voxels, 1), 1))
    named = (found.source.channel_names for _, found in members if any(found.source.channel_names))
    plan.for_review = next(named, first.channel_names), conventions
    plan.features = layout.features | kept_features(config)
    regions = config.shares if config.split_axis else None
    features = sorted(map(str, layout.features.items()))
    plan.conditions = repr((features, regions, conventions.shaping_records))

    each_bytes = layout.array_bytes + _RECORD_OVERHEAD
    budget = np.clip(records * each_bytes / _LEAST_UNITS, *_UNIT_BYTES)
    units, series = list[Unit](), []
    for number, own in enumerate(plan.destination.series):
        in_split = [(each, found) for each, found in members if each.split == own.stem]
        units += _units(number, in_split, budget, plan) if in_split else ()
        size = sum(len(found.origins) for _, found in in_split) * each_bytes
        series.append(replace(own, shards=config.shards or shards_for(size)))
    plan.units, plan.destination = units, replace(plan.destination, series=tuple(series))
    plan.stages = {"Cutting": (records, "patches")}
    details = _split_rows(plan, {each.name: len(found.origins) for each, found in members})
    plan.tally.tables["features"] = feature_rows(plan.features)
    scratch = 0 if shares.can_be_placed(plan) else records * each_bytes
    plan.forecast = Forecast(records, records * each_bytes, scratch, details=details)


def review_patches(plan: Plan[PatchesConfig], run: Run, books: Tally) -> None:
    details = _split_rows(plan, {name: entry.records for name, entry in books.entries.items()})
    books.tables |= details.tables
    books.notes += details.notes
    config, (names, conventions) = plan.config, plan.for_review
    splits = [each.stem for each in plan.destination.series]
    results = [(splits[series], result) for series, result in shares.seen(books)]
    training = (result for split, result in results if statistics.is_training(split))
    books.tables["channels"] = rows = list(
        statistics.channel_rows(training, names, plan.context.layout.image_dtype)
    )
    if flat := [str(row["channel"]) for row in rows if row["std"] == 0]:
        books.notes.append(f"Channels with one value throughout: {some_of(flat, 10)}.")
    if "not finite" in rows[0]:
        books.notes.append(
            "The images hold NaN or infinite values, which the statistics leave out."
        )
    space = {
        "unit of spacing": conventions.unit.value,
        "orientation": conventions.orientation.value,
    }
    if any(space.values()):
        books.tables["spacing"] = [{name: value for name, value in space.items() if value}]
    counts = statistics.class_counts(results)
    if not config.class_ids:
        labels = {label for label, _ in counts} - {config.ignore_label}
        sources = (open_source(each, config) for each in plan.inputs if each.name in books.entries)
        refuse_two_foreground_codes(labels, sources, config)
    if counts:
        books.tables["classes"] = class_rows(counts, splits, "voxels", plan.config.class_names)
        if len(books.tables["classes"]) == 1:
            books.notes.append(
                "Every mask has one class throughout. Check that these are the masks."
            )
