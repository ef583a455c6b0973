"""From models to a training set and a test set."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.datasets.inputs import stat_input
from recordmill.datasets.layout import Destination, Series
from recordmill.datasets.plan import Forecast, Plan
from recordmill.datasets.run import check_rejects
from recordmill.errors import RecordmillError
from recordmill.facies.convert import Portion, labels_name
from recordmill.facies.labels import facies_labels
from recordmill.facies.models import Models
from recordmill.pyramids.levels import frame_bytes, level_series, level_sides
from recordmill.pyramids.plan import GLOBS
from recordmill.schemas.facies import MAPS_SUFFIX, SETS, WELLS_SUFFIX, FaciesConfig
from recordmill.schemas.manifest import Details, Row
from recordmill.schemas.pyramids import UPSTREAM_SEED

# With the default seed, these are GANSim's own.
_SPLIT_SEED, _MAP_SEED = 232, 32
# Costs are in cells of the maps to be made.
_COST_PER_PORTION = 8 << 20
_COST_PER_WORKER = 16 << 20

Numbers = NDArray[np.intp]


@dataclass(frozen=True)
class Work:
    models: Models
    portions: list[Portion]
    labels: dict[str, NDArray[Any]]
    details: Details


def _generator(upstream_seed: int, config: FaciesConfig) -> np.random.RandomState:
    return np.random.RandomState((upstream_seed + config.seed - UPSTREAM_SEED) % 2**32)


def _split(usable: Numbers, config: FaciesConfig) -> tuple[Numbers, Numbers]:
    """`usable` has the models and then, if there are any, their flips."""
    groups = usable.reshape(2 if config.flip and not config.separate_flips else 1, -1).T
    wanted = config.train_size * (len(usable) if config.train_size <= 1 else 1)
    count = round(wanted / groups.shape[1])
    if not 0 < count <= len(groups):
        raise RecordmillError(
            f"--train_size asks for {wanted:,.0f} of {len(usable):,} models, flips included. "
            "Change it."
        )
    groups = groups[_generator(_SPLIT_SEED, config).permutation(len(groups))]
    return groups[:count].ravel(), groups[count:].ravel()


def _notes(train: Numbers, test: Numbers, models: Models, config: FaciesConfig) -> Iterator[str]:
    if twins := int(np.isin(test % len(models), train % len(models)).sum()):
        yield (
            f"{twins:,} of {len(test):,} test models are flips of training models, as in GANSim's "
            "own split. --no-separate_flips keeps each with its flip."
        )
    if models.stride < models.side and len(test):
        yield "The windows overlap, so test models share cells with training models."
    if not config.parameters and not config.label_file:
        yield "Without --parameters, only label 1, the mud proportion, is known. The others are 0."


def plan_facies(config: FaciesConfig) -> Plan[Work]:
    """Reads all models once, since the labels are scaled over all of them."""
    models = Models.open(config)
    mud, rejects = models.survey(config)
    check_rejects(list(rejects.values()), len(models), config.max_rejects)
    usable = np.delete(np.arange(len(models)), list(rejects))
    usable = np.concatenate([usable, usable + len(models)]) if config.flip else usable
    labels = facies_labels(mud, usable, config)
    train, test = _split(usable, config)
    kept_maps = _generator(_MAP_SEED, config).randint(0, models.maps_each, len(train))
    order = _generator(UPSTREAM_SEED, config).permutation(len(train))

    portions, series, rows = [], [], list[Row]()
    for number, (members, maps) in enumerate(
        [(train[order], kept_maps[order]), (test, None)][: 1 + bool(len(test))]
    ):
        each = 1 if maps is not None else models.maps_each
        step = max(_COST_PER_PORTION // (each * models.side**2), 1)
        for start in range(0, len(members), step):
            some = slice(start, start + step)
            portions.append(
                Portion(
                    number, members[some].tolist(), None if maps is None else maps[some].tolist()
                )
            )
        stem = f"{SETS[number]}/{SETS[number]}"
        series += [
            *level_series(f"{stem}-1", models.side),
            Series(stem, MAPS_SUFFIX),
            Series(stem, WELLS_SUFFIX),
        ]
        rows.append({"set": SETS[number], "models": len(members), "maps": each * len(members)})

    globs = tuple(f"{folder}/{glob}" for folder in SETS for glob in GLOBS)
    destination = Destination(
        config.output_dir, config.job, tuple(series), globs, ", ".join(SETS[: len(rows)])
    )
    details = Details(tables={"sets": rows}, notes=list(_notes(train, test, models, config)))
    work = Work(
        models, portions, {labels_name(number): labels for number in range(len(rows))}, details
    )
    files = [file for stack in models.stacks for file in stack.files]
    files += [stat_input(path) for path in (config.parameters, config.label_file) if path]
    workers = sum(int(row["maps"]) for row in rows) * models.side**2 // _COST_PER_WORKER
    splits = {
        name: [
            f"model {number % len(models)}" + " flipped" * (number >= len(models))
            for number in members.tolist()
        ]
        for name, members in zip(SETS, (train, test), strict=True)
    }
    return Plan(
        destination,
        files,
        len(models),
        list(rejects.values()),
        work,
        workers,
        splits=splits,
        shared_files=files,
    )


def forecast_facies(config: FaciesConfig, plan: Plan[Work]) -> Forecast:
    work, side = plan.work, plan.work.models.side
    sets, sides = work.details.tables["sets"], level_sides(side)
    models, maps = (sum(int(row[key]) for row in sets) for key in ("models", "maps"))
    size = models * (
        sum(frame_bytes(1, each) for each in sides) + work.labels[labels_name(0)][0].nbytes
    )
    size += maps * (frame_bytes(1, side, 2) + frame_bytes(1, side))
    scratch = sum(stack.scratch_bytes for stack in work.models.stacks)
    files = len(plan.destination.series) + len(sets)
    return Forecast(
        models * len(sides) + 2 * maps, size, scratch, details=work.details, files=files
    )
