"""The tasks that convert rows, and those that copy the records of a shard that does not stay."""

import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from recordmill.dataset.row_tables import numbers_in
from recordmill.dataset.staging import StagedFile
from recordmill.engine.plan import Plan
from recordmill.engine.rows.records import ToConvert, ToCopy
from recordmill.engine.rows.reuse import Lines
from recordmill.engine.rows.touched import Touched, sort_keys
from recordmill.engine.run import Handoff, Run
from recordmill.engine.task import Task
from recordmill.inputs.rows.picking import wanted_rows
from recordmill.keys import NOWHERE, Places

_TASKS = 16
_MOST_BYTES = 256 << 20
_LEAST_BYTES = 4 << 20
# Each task reads its range from the start.
_MOST_TASKS_PER_RANGE = 16


def _digest(*columns: Any) -> str:
    digest = hashlib.sha256()
    for values in columns:
        digest.update(np.ascontiguousarray(values).data)
    return digest.hexdigest()


def _series_numbers(plan: Plan[Any]) -> Places:
    """Returns each split's."""
    numbers = {series.split: number for number, series in enumerate(plan.destination.series)}
    return np.array([numbers.get(split, NOWHERE) for split in plan.config.shares], np.int8)


def _edges(counts: list[int], budget: int) -> list[int]:
    """Cuts the wanted rows of all ranges into tasks, between two ranges if that will do."""
    edges, place = [0], 0
    for count in counts:
        pieces = min(count // budget, _MOST_TASKS_PER_RANGE)
        edges += [place + count * at // pieces for at in range(1, pieces)]
        place += count
        if place - edges[-1] >= budget:
            edges.append(place)
    return edges if edges[-1] == place else [*edges, place]


def converting_tasks(
    plan: Plan[Any], touched: Touched, row_bytes: float, run: Run
) -> Iterator[Task[Handoff[ToConvert]]]:
    """Nothing tells how long a user's function takes, so then even a few rows make many tasks."""
    listing, rows = touched.listing, touched.to_convert()
    if not len(rows):
        return
    places = touched.places[rows]
    budget = min(len(rows) // _TASKS, _MOST_BYTES / row_bytes)
    budget = budget // 4 if plan.config.convert else max(budget, _LEAST_BYTES / row_bytes)
    counts = np.diff(places.searchsorted(listing.starts)).tolist()
    class_numbers = {name: number for number, name in enumerate(plan.classes)}
    classes = np.array([class_numbers.get(label, 0) for label in touched.counts.labels], np.int32)
    keys, series = listing.tables.take(places, ["key"]), _series_numbers(plan)
    for start, stop in itertools.pairwise(_edges(counts, max(int(budget), 1))):
        own, own_places = rows[start:stop], places[start:stop]
        wanted = wanted_rows(listing, own_places)
        part = ToConvert(
            wanted,
            series[touched.splits[own]],
            touched.first_keys(own),
            classes[touched.labels[own]],
        )
        own_keys = numbers_in(keys.slice(start, stop - start), "key")
        key = _digest(own_keys, listing.numbers_at(own_places), *part[1:])
        yield Task(part=run.hand_off(part), size=len(own), key=key)


def copying_task(
    plan: Plan[Any], touched: Touched, staged: StagedFile, lines: Lines, run: Run
) -> Task[Handoff[ToCopy]]:
    series = _series_numbers(plan)[touched.splits[lines.rows]]
    series[lines.rows == NOWHERE] = NOWHERE
    keys = sort_keys(touched.first_keys(lines.rows), lines.numbers, plan.config)
    key = _digest(series, keys, [staged.file.bytes, staged.file.crc32])
    return Task(part=run.hand_off(ToCopy(staged.path, series, keys)), key=key)
