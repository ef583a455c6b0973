"""Models to the records of every file of their set."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.engine.chunks import Batch
from recordmill.engine.plan import Plan
from recordmill.engine.result import Entry, Result
from recordmill.engine.run import Run
from recordmill.engine.shards import stage_array
from recordmill.engine.task import Task
from recordmill.formats.stacks import Stack
from recordmill.formats.tfrecord.arrays import frame_arrays
from recordmill.jobs.facies.conditions import (
    draw_wells,
    facies_values,
    mode_levels,
    probability_map,
)
from recordmill.jobs.facies.models import Models
from recordmill.jobs.levels import mean_levels
from recordmill.schemas.facies import FaciesConfig
from recordmill.schemas.pyramids import level_sides

_BATCH_CELLS = 1 << 18


def _given(stack: Stack | None, numbers: list[int], models: Models) -> list[NDArray[Any]] | None:
    """Returns (maps per model, side, side) for each model, flipped with it."""
    if stack is None:
        return None
    rows = stack.rows([number % len(models) for number in numbers])
    shape = models.maps_each, models.side, models.side
    return [
        np.broadcast_to(row, shape)[:, :: -1 if number >= len(models) else 1]
        for number, row in zip(numbers, rows, strict=True)
    ]


def _files(
    numbers: list[int], kept_maps: list[int] | None, plan: Plan[FaciesConfig]
) -> list[NDArray[Any]]:
    """Returns the arrays for each level, then the maps, then the wells."""
    models, config = plan.context, plan.config
    codes = np.array(models.read([number % len(models) for number in numbers]))
    is_flipped = np.array(numbers) >= len(models)
    codes[is_flipped] = codes[is_flipped, ::-1]
    values = facies_values(codes, config.codes)
    given_maps, given_wells = (
        _given(each, numbers, models) for each in (models.maps, models.wells)
    )
    maps, wells = [], []
    for at, number in enumerate(numbers):
        for each in [kept_maps[at]] if kept_maps else range(models.maps_each):
            maps.append(
                given_maps[at][each].clip(0, 1).astype("<f2")
                if given_maps
                else probability_map(values[at], each)
            )
            rng = np.random.default_rng([config.seed, number, each])
            wells.append(
                given_wells[at][each].astype(np.uint8) if given_wells else draw_wells(maps[-1], rng)
            )
    levels = (mode_levels if config.pyramid_rule == "mode" else mean_levels)(values[:, None])
    return [*levels, np.array(maps)[:, None], np.array(wells)[:, None]]


def convert_models(task: Task[list[int] | None], run: Run, result: Result) -> Iterator[Batch]:
    """A task's part is the one map that each model keeps, or None for all.

    Numbers past the last model stand for the flipped ones.
    """
    models, kept_maps = run.plan.context, task.part
    numbers, names = [each.number for each in task.inputs], [each.name for each in task.inputs]
    step = max(_BATCH_CELLS // models.side**2, 1)
    for some in (slice(start, start + step) for start in range(0, len(numbers), step)):
        files = _files(numbers[some], kept_maps and kept_maps[some], run.plan)
        for series, arrays in enumerate(files, task.series):
            yield Batch(series, 0, frame_arrays(arrays), names[some])
    records_each = len(level_sides(models.side)) + 2 * (1 if kept_maps else models.maps_each)
    for each in task.inputs:
        result.enter_converted(each, Entry(records_each))
    result.inputs = sum(number < len(models) for number in numbers)


def write_labels(plan: Plan[FaciesConfig], run: Run, total: Result) -> None:
    total.files += [stage_array(name, labels, run) for name, labels in plan.for_review.items()]
