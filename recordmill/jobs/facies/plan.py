"""From models to a training set and a test set."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from recordmill.dataset.layout import Destination, Series
from recordmill.dataset.parent import Parent
from recordmill.engine.job import Stats
from recordmill.engine.plan import Estimate, Plan
from recordmill.engine.run import Run
from recordmill.engine.task import Task
from recordmill.formats.files import stat_input
from recordmill.formats.stacks import Stack
from recordmill.inputs.input import Input
from recordmill.jobs.facies.earlier import earlier_members
from recordmill.jobs.facies.labels import facies_labels
from recordmill.jobs.facies.models import Models, is_text
from recordmill.jobs.facies.sets import Numbers, Sets, divide, generator
from recordmill.jobs.levels import GLOBS, frame_bytes, level_series
from recordmill.schemas.facies import MAPS_SUFFIX, SETS, WELLS_SUFFIX, FaciesConfig
from recordmill.schemas.manifest import Row
from recordmill.schemas.pyramids import UPSTREAM_SEED, level_sides

# With the default seed, this is GANSim's own.
_MAP_SEED = 32
# Costs are in cells of the maps to be made.
_COST_PER_TASK = 8 << 20
_COST_PER_WORKER = 16 << 20
# With the default split, a tenth of the models keep all eight.
_MAPS_PER_MODEL = 1.7


def _notes(sets: Sets, models: Models, config: FaciesConfig) -> Iterator[str]:
    if config.separate_flips and len(sets.test):
        flips = np.isin(sets.test % len(models), sets.train % len(models)).sum()
        yield (
            f"With --separate_flips, {flips:,} of {len(sets.test):,} test models are flips of "
            "training models, and others may repeat or overlap them, as in GANSim's own split."
        )
    if sets.left_out:
        yield (
            f"{sets.left_out:,} of {len(models):,} windows are in neither set, since they would "
            "put the same cells into both."
        )
    if not config.parameters and not config.label_file:
        yield "Without --parameters, only label 1, the mud proportion, is known. The others are 0."


def find_models(config: FaciesConfig) -> Plan[FaciesConfig]:
    files, cells = [], 0
    for source in filter(None, (config.models, config.prob_maps, config.wells)):
        if source is config.models and is_text(source):
            files.append(stat_input(str(source)))
            cells += files[-1].size // 2
        else:
            stack = Stack.open(source, config.max_block_mb)
            files += stack.files
            cells += math.prod(stack.shape)
    files += [stat_input(path) for path in (config.parameters, config.label_file) if path]
    globs = tuple(f"{folder}/{glob}" for folder in SETS for glob in GLOBS)
    destination = Destination(config.output_dir, config.job, (), globs, ", ".join(SETS))
    overlap = ((config.resolution or 1) / (config.stride or config.resolution or 1)) ** 2
    workers = int(cells * overlap * (1 + config.flip) * _MAPS_PER_MODEL / _COST_PER_WORKER)
    return Plan(config, destination, files, workers=workers, shared_files=files)


def _tasks(
    number: int, members: Sequence[Input], maps: Numbers | None, models: Models
) -> Iterator[Task]:
    each = models.maps_each if maps is None else 1
    step = max(_COST_PER_TASK // (each * models.side**2), 1)
    for some in (slice(start, start + step) for start in range(0, len(members), step)):
        kept_maps = None if maps is None else maps[some].tolist()
        first_series = number * (len(level_sides(models.side)) + 2)
        yield Task(members[some], first_series, part=kept_maps)


def _name_of(number: int, models: Models) -> str:
    """Numbers past the last model stand for the flipped ones."""
    name = f"model {number % len(models)}"
    return name if number < len(models) else flipped_copies(name)[0]


def flipped_copies(name: str) -> list[str]:
    return [f"{name} flipped"]


def arrange_models(plan: Plan[FaciesConfig], _: Stats) -> None:
    """Reads all models, since the split and the labels depend on all of them."""
    config = plan.config
    models = plan.context = Models.open(config)
    mud, rejects = models.survey(config)
    plan.count, plan.result.rejects = len(models), list(rejects.values())
    plan.result.rejected = [f"model {number}" for number in rejects]
    plan.check_rejects()
    usable = np.delete(np.arange(len(models)), list(rejects))
    divided = divide(usable, models, earlier_members(Parent(plan.destination), config), config)
    plan.memo = divided.members.as_memo()
    train, test = divided.train, divided.test
    plan.count -= divided.left_out
    # GANSim's own preparation lets the test set take part in the scale.
    scaled_over = np.concatenate([train, test]) if config.separate_flips else train
    labels = facies_labels(mud, scaled_over, config).astype("<f4")
    kept_maps = generator(_MAP_SEED, config).randint(0, models.maps_each, len(train))
    order = generator(UPSTREAM_SEED, config).permutation(len(train))
    sets = [(train[order], kept_maps[order]), (test, None)][: 1 + bool(len(test))]
    inputs, tasks, series, rows, plan.for_review = [], list[Task](), [], list[Row](), {}
    for number, (members, maps) in enumerate(sets):
        name = SETS[number]
        own = [Input(_name_of(each, models), (), each, name) for each in members.tolist()]
        inputs += own
        tasks += _tasks(number, own, maps, models)
        series += level_series(f"{name}/{name}-1", models.side)
        series += [Series(f"{name}/{name}", suffix) for suffix in (MAPS_SUFFIX, WELLS_SUFFIX)]
        plan.for_review[f"{name}/{name}-4rxx.labels"] = labels[members]
        map_count = len(members) * (models.maps_each if maps is None else 1)
        rows.append({"set": name, "models": len(members), "maps": map_count})
    pattern = ", ".join(SETS[: len(sets)])
    plan.destination = replace(plan.destination, series=tuple(series), pattern=pattern)
    plan.inputs, plan.tasks, plan.result.tables["sets"] = inputs, tasks, rows
    plan.result.notes += _notes(divided, models, config)
    plan.estimate = _estimate_output(plan, sum(int(row["maps"]) for row in rows), labels[0].nbytes)


def _estimate_output(plan: Plan[FaciesConfig], maps: int, label_bytes: int) -> Estimate:
    count, sides = len(plan.inputs), level_sides(plan.context.side)
    size = count * (sum(frame_bytes(1, side) for side in sides) + label_bytes)
    size += maps * (frame_bytes(1, sides[0], 2) + frame_bytes(1, sides[0]))
    scratch = sum(stack.scratch_bytes for stack in plan.context.stacks)
    files = len(plan.destination.series) + len(plan.for_review)
    return Estimate(count * len(sides) + 2 * maps, size, scratch, files=files)


def copy_stacks(plan: Plan[FaciesConfig], run: Run) -> None:
    stacks = {
        name: stack.for_any_order(run.new_scratch_path())
        for name in ("grids", "maps", "wells")
        if (stack := getattr(plan.context, name))
    }
    plan.context = replace(plan.context, **stacks)
