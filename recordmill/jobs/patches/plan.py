"""From the inspected sources to the tasks that cut them."""

import hashlib
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from recordmill.engine.job import Stats
from recordmill.engine.plan import Estimate, Plan
from recordmill.engine.split_outputs import (
    shards_for,
)
from recordmill.engine.task import Task
from recordmill.errors import RecordmillError
from recordmill.inputs.input import Input
from recordmill.inputs.samples import kept_features
from recordmill.jobs.masks.meanings import refuse_unlike_masks
from recordmill.jobs.patches import statistics
from recordmill.jobs.patches.conventions import Conventions
from recordmill.jobs.patches.cutting import Patches, divide
from recordmill.jobs.patches.fitted import Fitted
from recordmill.jobs.patches.inspecting import Chosen
from recordmill.jobs.patches.intensities import fit_ct
from recordmill.jobs.patches.keyed import record_keys_of, to_be_placed
from recordmill.jobs.patches.layouts import common_layout, without_rejects
from recordmill.jobs.patches.listing import Listing
from recordmill.jobs.patches.review import ForReview, split_rows
from recordmill.jobs.patches.sources import Source
from recordmill.jobs.patches.spacings import spread_rows, unlike_spacings
from recordmill.schemas.description import feature_rows
from recordmill.schemas.patches import PatchesConfig
from recordmill.schemas.splits import is_training

_TASK_BYTES = 8 << 20, 256 << 20
_LEAST_TASKS = 32
_RECORD_OVERHEAD = 120
_NO_PATCH = "Sources in which no patch has --min_foreground, and which so gave none."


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


def _fit(chosen: Sequence[Chosen], conventions: Conventions, plan: Plan[PatchesConfig]) -> Fitted:
    """Completes each source's scales, and enters what was fitted in the summary."""
    methods, kept = chosen[0].source.methods, plan.for_review.kept.ct_scales
    ct_scales = {
        at: kept.get(at) or fit_ct([each.foreground for each in chosen], at)
        for at, method in enumerate(methods)
        if method == "ct"
    }
    for source in (each.source for each in chosen):
        source.scales = [ct_scales.get(at, own) for at, own in enumerate(source.scales)]
    fitted = Fitted(
        conventions.orientation.value, conventions.spacing, ct_scales, conventions.segments
    )
    plan.result.tables |= fitted.tables(conventions.unit.value, methods, plan.config)
    return fitted


def _tell_spacings(sources: Sequence[Source], unit: str, plan: Plan[PatchesConfig]) -> None:
    config = plan.config
    rows = spread_rows([each.own_spacing for each in sources])
    axes = "".join(axis for axis, side in zip("zyx", config.size_zyx, strict=True) if side > 1)
    note = unlike_spacings(rows, axes, unit)
    if note or config.spacing:
        plan.result.tables["spacings of the sources"] = rows
    if note and not config.spacing:
        plan.result.notes.append(note)


def _name_classes(segments: Sequence[str], plan: Plan[PatchesConfig]) -> Mapping[str, str] | None:
    if not segments or plan.config.class_names:
        return plan.config.class_names
    names = ["background", *segments]
    if plan.config.overlaps != "channels":
        plan.value_names = {"mask": names}
    return {str(number): name for number, name in enumerate(names)}


def arrange_patches(plan: Plan[PatchesConfig], chosen: Stats) -> None:
    config = plan.config
    conventions: Conventions = plan.context.conventions
    listing: Listing = plan.for_review
    layout = common_layout(without_rejects(chosen, plan), plan)
    chosen = dict(sorted(without_rejects(chosen, plan).items()))
    masks = [(str(e.source.mask), e.mask_values) for e in chosen.values() if e.mask_values]
    refuse_unlike_masks(sorted(masks))
    by_name = sorted(chosen.values(), key=lambda each: each.source.name)
    fitted = _fit(by_name, conventions, plan)
    _tell_spacings([each.source for each in by_name], conventions.unit.value, plan)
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
        if is_training(each.split)
    )
    first = members[0][1].source
    sample = min(statistics.SAMPLED_VOXELS, statistics.SAMPLED_VALUES // len(first.channels))
    plan.context = statistics.Context(layout, min(sample / max(voxels, 1), 1))
    named = (found.source.channel_names for _, found in members if any(found.source.channel_names))
    patches = {each.name: len(found.origins) for each, found in members}
    class_names = _name_classes(conventions.segments, plan)
    plan.for_review = ForReview(next(named, first.channel_names), class_names, patches)
    plan.features = layout.features | kept_features(config)
    regions = config.shares if config.split_axis else None
    features = sorted(map(str, layout.features.items()))
    plan.conditions = repr((features, regions, conventions.shaping_records, fitted.ct_scales))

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
    details = split_rows(plan, patches)
    if listing.series:
        details = details.model_copy(update={"tables": {"series": listing.series} | details.tables})
    plan.result.tables["features"] = feature_rows(plan.features)
    size = records * each_bytes
    scratch_bytes = 0 if to_be_placed(tasks, plan) else size
    plan.estimate = Estimate(records, size, scratch_bytes, details=details)
