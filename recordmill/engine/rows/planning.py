"""From the listing of all rows to the plan: their splits, the shards to keep and the tasks."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from recordmill.dataset.parent import Parent
from recordmill.dataset.place import Place
from recordmill.dataset.staging import StagedFile
from recordmill.engine.guards import Comparison
from recordmill.engine.plan import Plan
from recordmill.engine.planning import get_ready
from recordmill.engine.result import Result
from recordmill.engine.reuse import finished_tasks
from recordmill.engine.rows.changes import compare_rows
from recordmill.engine.rows.counts import RowCounts
from recordmill.engine.rows.entries import enter_entries, entry_of
from recordmill.engine.rows.finding import RANGES, SAMPLES
from recordmill.engine.rows.records import CELL_TYPES
from recordmill.engine.rows.reuse import Lines, Reuse
from recordmill.engine.rows.tasks import converting_tasks, copying_task
from recordmill.engine.rows.touched import TOUCHED, Known, Touched
from recordmill.engine.run import LISTED, PLANNED, Run
from recordmill.engine.split_outputs import shards_for, split_destination, split_series
from recordmill.engine.task import Task
from recordmill.errors import RecordmillError, UsageError, did_you_mean, some_of
from recordmill.formats.columns.types import ColumnType, merged
from recordmill.inputs.log import check_rejects
from recordmill.inputs.rows.cell_types import CellTypes
from recordmill.inputs.rows.listing import Listed, Listing
from recordmill.inputs.rows.picking import Picker
from recordmill.inputs.rows.reading import read_rows, reading_of
from recordmill.inputs.rows.splitting import Before, rows_before, seeded_order, split_rows
from recordmill.inputs.rows.usable import Usable, usable_rows
from recordmill.inputs.splits.deciding import frozen_out
from recordmill.inputs.splits.members import Splits
from recordmill.keys import NOWHERE, Places, order_of

CONVERTING = "Converting"
FOUND = "rows"
"""The key of `Found` in the stats that the job's `arrange` gets."""


class Found(NamedTuple):
    """What a job learns of the rows. It gives the plan its features and its estimate."""

    listing: Listing
    places: Places
    """Of those that will be in the dataset."""
    types: ColumnType
    row_bytes: float
    picker: Picker


class Planned(NamedTuple):
    plan: Plan[Any]
    touched: Touched
    comparison: Comparison
    row_bytes: float
    copies: list[tuple[StagedFile, Lines]]


def _check_listing(listing: Listing, listed: Sequence[Listed], plan: Plan[Any]) -> None:
    config = plan.config
    if not len(listing):
        files = some_of([each.path for each in plan.inputs])
        raise RecordmillError(f"There is no row in {files}. Nothing was written.", code="bad_input")
    if len(listing) > config.max_rows:
        raise RecordmillError(
            f"There are {len(listing):,} rows, which is over {config.max_rows:,}. If there is "
            "memory for them, raise --max_rows.",
            code="bad_input",
        )
    seen = set().union(*(each.seen for each in listed))
    for name in (name for name in (*config.columns, *config.named_columns) if name not in seen):
        container, part = listing.ranges[int(listing.starts.searchsorted(0, "right")) - 1]
        first = next(read_rows(container, part, reading_of(config)._replace(columns=())))
        columns = list(first.columns)
        raise UsageError(
            f"The rows have no column '{name}'. Those of {container.path} have "
            f"{some_of(columns, 20)}.{did_you_mean(name, columns)}"
        )


def _split(
    plan: Plan[Any], listing: Listing, parent: Parent
) -> tuple[Usable, Before | None, Splits]:
    """Returns the rows that will be in the dataset, unless they fail when they are converted."""
    log = plan.result
    usable = usable_rows(listing, plan.config, parent, log)
    plan.config, plan.classes = usable.config, usable.classes
    before = rows_before(listing, usable, parent, log)
    splits, is_dropped, is_refused = split_rows(listing, usable, before, parent, log)
    refused, names = usable.places[is_refused], list(plan.config.shares)
    for place, split in zip(listing.describe(refused), splits[is_refused].tolist(), strict=True):
        log.rejects.append(frozen_out(place, names[split]))
    plan.count = len(listing) - int(np.count_nonzero(is_dropped))
    check_rejects(log.rejects, plan.count, plan.config.max_rejects)
    stays = ~(is_dropped | is_refused)
    if stays.all():
        return usable, before, splits
    usable = replace(
        usable,
        places=usable.places[stays],
        groups=usable.groups.at(stays),
        labels=usable.labels.at(stays),
        rejected=np.union1d(usable.rejected, refused),
    )
    return usable, before and before._replace(match=before.match.at(stays)), splits[stays]


def _ranks(listing: Listing, places: Places, splits: Splits, config: Any) -> Places:
    order, ranks = order_of(seeded_order(listing, places, config)), np.empty(len(places), np.int32)
    splits_in_order = splits[order]
    for split in range(len(config.shares)):
        own = order[splits_in_order == split]
        ranks[own] = np.arange(len(own), dtype=np.int32)
    return ranks


def _known(plan: Plan[Any], parent: Parent, before: Before, reuse: Reuse) -> tuple[Places, Known]:
    """Returns the touched rows, and what the parent version had of them."""
    match, stored = before.match, before.stored
    is_touched = ~reuse.is_reused | (reuse.records == 0)
    copied, relisted = list(map(reuse.lines, reuse.copied)), {}
    # Other flags may give other groups and classes, although the records stay.
    has_the_same_flags = parent.manifest and plan.config.agrees_with(parent.manifest.config)
    is_as_listed = match.has_same_name & bool(has_the_same_flags)
    if not is_as_listed[reuse.is_reused].all():
        for number in reuse.kept:
            lines = reuse.lines(number)
            if not is_as_listed[lines.rows].all():
                relisted[number] = lines
    for lines in (*copied, *relisted.values()):
        is_touched[lines.rows[lines.rows != NOWHERE]] = True
    touched = np.flatnonzero(is_touched).astype(np.int32)
    renumbered = np.full(len(is_touched) + 1, NOWHERE, np.int32)
    renumbered[touched] = np.arange(len(touched), dtype=np.int32)
    for lines in (*copied, *relisted.values()):
        lines.rows[:] = renumbered[lines.rows]
    is_absent = np.ones(len(stored) + 1, bool)
    is_absent[match.earlier] = False
    rows = np.flatnonzero(match.earlier[touched] != NOWHERE).astype(np.int32)
    return touched, Known(
        stored,
        rows,
        match.at(touched[rows]),
        reuse.is_reused[touched[rows]],
        absent=np.flatnonzero(is_absent[:-1]),
        inputs=int(np.count_nonzero(stored.are_converted())),
        records=sum(file.records for file in stored.files),
        copied=copied,
        relisted=relisted,
        kept=reuse.kept,
    )


def _enter_reused(plan: Plan[Any], listing: Listing, places: Places, reuse: Reuse) -> None:
    is_reused, result = reuse.is_reused, plan.result
    records, entries = reuse.records[is_reused], list(map(entry_of, reuse.entries.names))
    numbers = reuse.entries.numbers[is_reused]
    enter_entries(entries, numbers, places[is_reused], records > 0, listing, result)
    result.inputs += len(records)
    result.records += int(records.sum())


def _lay_out(plan: Plan[Any], touched: Touched, kept: Sequence[StagedFile]) -> None:
    config, rows = plan.config, touched.counts.by_split(plan)
    row_bytes, all_series, kept_shards = plan.estimate.bytes / sum(rows.values()), [], {}
    for number, split in enumerate(rows):
        kept_shards[number] = [each for each in kept if each.file.name.startswith(f"{split}-")]
        size = rows[split] * row_bytes - sum(each.file.bytes for each in kept_shards[number])
        all_series.append(
            split_series(split, min(shards_for(int(max(size, 0))), rows[split]), config)
        )
    plan.kept_shards = kept_shards
    plan.destination = split_destination(config.output_dir, config, all_series).sized(
        config.shard_size
    )


def arrange_rows(results: Iterable[Result], run: Run, is_ordered: bool = True) -> Planned:
    """Writes nothing but handoffs. Raises if the change is one that the guards forbid."""
    plan, (ranges, opened) = run.load(LISTED.whole), run.load(RANGES)
    plan.result.add(opened)
    listed: list[Listed] = list(Result.total(results).stats.values())
    listing, parent = Listing(ranges, listed, plan.config), Parent(plan.destination)
    _check_listing(listing, listed, plan)
    if not is_ordered:
        listing.number_by_content()
    types = functools.reduce(merged, (each.types for each in listed))
    earlier_types = parent.catalogue.header.memo.get("cells", {}) if parent.catalogue else {}
    cell_types = CellTypes.choose(
        types, reading_of(plan.config).declared, earlier_types, plan.result
    )
    run.save(CELL_TYPES, cell_types)
    usable, before, splits = _split(plan, listing, parent)

    row_bytes = sum(each.size for each in listed) / len(listing) + 1
    picker = Picker(plan.config, run.load(SAMPLES), cell_types)
    plan.job.arrange(plan, {FOUND: Found(listing, usable.places, types, row_bytes, picker)})
    plan.memo["cells"] = cell_types.dtypes
    plan.conditions += repr(cell_types)
    plan.sign()
    plan.key_work()

    rows: Places | slice = slice(None)
    known, kept, copies = None, [], []
    if before:
        reuse = Reuse(plan, parent, before, splits)
        _enter_reused(plan, listing, usable.places, reuse)
        rows, known = _known(plan, parent, before, reuse)
        kept = list(map(reuse.staged, reuse.kept))
        copies = list(zip(map(reuse.staged, reuse.copied), known.copied, strict=True))
    touched = Touched(
        listing,
        usable.places[rows],
        splits[rows],
        _ranks(listing, usable.places[rows], splits[rows], plan.config),
        usable.groups.numbers[rows],
        usable.labels.numbers[rows],
        RowCounts.of(splits, usable.groups, usable.labels, len(plan.config.shares)),
        usable.rejected,
        known,
        reused=plan.result.inputs,
    )
    _lay_out(plan, touched, kept)
    Place.of(plan.destination).names_to_replace(plan.config.job, overwrite=plan.config.overwrite)
    return Planned(plan, touched, compare_rows(plan, parent, touched), row_bytes, copies)


def plan_rows(is_ordered: bool, results: Iterable[Result], run: Run) -> list[Task]:
    plan, touched, _, row_bytes, copies = arrange_rows(results, run, is_ordered)
    converting = list(converting_tasks(plan, touched, row_bytes, run))
    touched.task_keys = [task.key for task in converting]
    plan.finished_work = finished_tasks(plan, run.scratch)
    plan.stages = {CONVERTING: (sum(task.size for task in converting), "rows")}
    get_ready(plan, run)
    run.save(TOUCHED, touched)
    run.save_plan(PLANNED, plan)
    return [*converting, *(copying_task(plan, touched, *each, run) for each in copies)]
