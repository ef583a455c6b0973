"""Looking at each source before any is cut: first at its headers, then at what it holds."""

import copy
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.batches import runs_of
from recordmill.engine.job import Stats, each_input
from recordmill.engine.plan import Plan
from recordmill.engine.result import Result
from recordmill.engine.split_outputs import (
    input_cost,
)
from recordmill.engine.task import Task
from recordmill.errors import InputError, RecordmillError
from recordmill.formats.arrays.segments import segment_key
from recordmill.formats.arrays.sweep import Origins
from recordmill.formats.volumes import check_voxel_limit
from recordmill.inputs.input import Input
from recordmill.jobs.masks.classes import INDICES, LOSSY
from recordmill.jobs.masks.meanings import MaskValues
from recordmill.jobs.patches.choosing import check_count, choose_origins, count_candidates
from recordmill.jobs.patches.conventions import Conventions, choose_conventions, conformed
from recordmill.jobs.patches.fitted import Fitted
from recordmill.jobs.patches.intensities import foreground_sample_size, survey_values
from recordmill.jobs.patches.meanings import mask_values
from recordmill.jobs.patches.opening import open_source
from recordmill.jobs.patches.sources import Source
from recordmill.schemas.example import MAX_RECORD_BYTES
from recordmill.schemas.patches import PatchesConfig
from recordmill.schemas.splits import is_training

_BYTES_PER_INSPECTION = 8 << 20
_SPARSE = (
    "Stores that lack some chunks, which read as the fill value. Check that they were copied whole."
)


class DatasetFacts(NamedTuple):
    """What the inspection of one source must know of all."""

    conventions: Conventions
    sample_size: int
    """Of each training source's foreground. It is 0 unless `--normalize ct` is to be fitted."""


class Chosen(NamedTuple):
    source: Source
    origins: Origins
    dropped: int
    mask_values: MaskValues | None
    """If the masks' palettes differ."""
    foreground: NDArray[np.float32]


def inspections(plan: Plan[PatchesConfig]) -> Iterator[Task]:
    batches = runs_of(plan.inputs, input_cost, _BYTES_PER_INSPECTION)
    return (Task(some, size=len(some)) for some in batches)


def check_size(size: int, config: PatchesConfig) -> None:
    if size > min(config.max_block_mb * 10**6, MAX_RECORD_BYTES):
        raise RecordmillError(
            f"A patch takes {size / 1e6:,.0f} MB; the limit is {config.max_block_mb:,}. Use a "
            "smaller --patch_size, or raise --max_block_mb, up to 2,000."
        )


def survey_source(each: Input, config: PatchesConfig) -> Source:
    source = open_source(each, config)
    check_size(math.prod(config.patch_size) * source.voxel_bytes, config)
    # A copy is without what it has opened or decoded.
    return copy.deepcopy(source)


def agree_on_conventions(plan: Plan[PatchesConfig], surveyed: Stats) -> None:
    """Also holds the whole run to its limits, before any patch's place is worked out."""
    config, numbers = plan.config, sorted(surveyed, key=lambda number: plan.inputs[number].name)
    kept: Fitted = plan.for_review.kept
    training = [surveyed[number] for number in numbers if is_training(plan.inputs[number].split)]
    conventions = choose_conventions(
        [surveyed[number] for number in numbers], training, kept, config
    )
    fits_ct = "ct" in config.normalize and not kept.ct_scales
    plan.context = DatasetFacts(
        conventions, foreground_sample_size(len(training)) if fits_ct else 0
    )
    voxels = patches = 0
    for number in numbers:
        each = plan.inputs[number]
        try:
            source = conformed(surveyed[number], each.split, conventions, config)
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
    chosen, own = (set(map(segment_key, e)) for e in (config.segments, source.segment_names))
    if chosen and own and chosen.isdisjoint(own):
        yield "Its mask has segments, but none that --segments names, so it is all background."


def inspect_sources(task: Task, plan: Plan[PatchesConfig], result: Result) -> None:
    conventions, sample_size = plan.context

    def choose(each: Input, config: PatchesConfig) -> Chosen:
        source = open_source(each, config, conventions.segments)
        source = conformed(source, each.split, conventions, config)
        for array in source.arrays:
            array.stored.check()
        source.warnings += _warnings(source, config)
        foreground = survey_values(source, sample_size if is_training(each.split) else 0, config)
        origins, dropped = choose_origins(source, each.name, config)
        values = mask_values(source, config) if conventions.has_several_palettes else None
        return Chosen(copy.deepcopy(source), origins, dropped, values, foreground)

    each_input(choose)(task, plan, result)
