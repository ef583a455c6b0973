"""From the inspected inputs to the plan: the tasks to run, and the shards to keep."""

import contextlib
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from recordmill import storage
from recordmill.cores import usable_cores
from recordmill.dataset.checksums import is_intact
from recordmill.dataset.disk_space import require_space
from recordmill.dataset.layout import check_count
from recordmill.dataset.mixes import windows_of_mix
from recordmill.dataset.parent import Parent
from recordmill.dataset.place import Place
from recordmill.engine.guards import compare
from recordmill.engine.kept_shards import keep_shards, may_keep_shards
from recordmill.engine.plan import Plan
from recordmill.engine.result import Entry, Result
from recordmill.engine.reuse import Earlier, can_be_picked_out, look_up, stored_source
from recordmill.engine.run import Run
from recordmill.engine.shuffle import MixedShard
from recordmill.engine.task import Task
from recordmill.formats.files import OpenFiles
from recordmill.inputs.input import index_of
from recordmill.packed import Packed, PackedTable


def conclude_survey(found: Plan[Any], surveyed: Iterable[Result]) -> Plan[Any]:
    """Returns the plan with the survey's rejects and conclusions, and leaves `found` as it is."""
    assert found.job.survey
    seen = Result.total(surveyed)
    plan = found.with_rejects_of(seen)
    plan.check_rejects()
    found.job.survey.conclude(plan, seen.stats)
    plan.check_rejects()
    return plan


def remaining_inspections(plan: Plan[Any]) -> Iterable[Task]:
    """Returns the job's inspections, without the inputs that the survey rejected."""
    if plan.job.survey:
        rejected = set(plan.result.rejected)
        plan = plan.copy(inputs=Packed(each for each in plan.inputs if each.name not in rejected))
    return plan.job.inspections(plan)


def arrange(found: Plan[Any], inspected: Iterable[Result]) -> Plan[Any]:
    """Returns the plan of a fresh build, and leaves `found` as it is."""
    seen = Result.total(inspected)
    plan = found.with_rejects_of(seen)
    plan.job.arrange(plan, seen.stats)
    plan.check_rejects()
    for series in plan.destination.series:
        if series.size and not series.gzip:
            check_count(plan.estimate.bytes / len(plan.destination.series) / series.size)
    plan.sign()
    plan.key_work()
    return plan


def arrange_here(found: Plan[Any]) -> Plan[Any]:
    """Surveys and inspects in this process, since no pipeline is to run."""
    job, inspected = found.job, Result()
    with contextlib.closing(OpenFiles()) as files, files.in_use():
        if job.survey:
            surveyed = Result()
            for task in job.inspections(found):
                job.survey.look(task, found, surveyed)
            found = conclude_survey(found, [surveyed])
        if job.inspect:
            for task in remaining_inspections(found):
                job.inspect(task, found, inspected)
    return arrange(found, [inspected])


def _mixed_shards(
    plan: Plan[Any], parent: Parent, in_parent: PackedTable[Entry], run: Run
) -> Iterator[Task[MixedShard]]:
    """Enters the inputs that are reused from shuffled shards, and yields tasks to read those."""
    assert parent.catalogue
    assert parent.manifest
    kept = {(file.name.partition("-")[0], file.mix) for file in plan.all_kept_shards()}
    numbers = {series.stem: number for number, series in enumerate(plan.destination.series)}
    present = index_of(plan.inputs)
    by_mix: dict[tuple[str, int], list[tuple[str, int, int | None]]] = defaultdict(list)
    for row in parent.catalogue.rows():
        if row.records and ((row.split, row.mix) not in kept or plan.job.reads_kept_shards):
            found = present.find(row.name) if row.name in in_parent else None
            series = numbers[found[1].split] if found else None
            by_mix[row.split, row.mix].append((row.name, row.records, series))

    for (split, mix), inputs in by_mix.items():
        reused = {name: series for name, _, series in inputs if series is not None}
        if not reused:
            continue
        windows = windows_of_mix(parent.manifest.files, split, mix)
        paths = [stored_source(parent, file).path for file in windows]
        is_kept = (split, mix) in kept
        if not is_kept:
            with ThreadPoolExecutor(usable_cores()) as pool:
                if not all(pool.map(is_intact, paths, windows)):
                    continue
            for name in reused:
                plan.result.enter(name, in_parent[name])
        # What a job samples of the records may depend on how many there are in all.
        known_by = inputs, windows, is_kept, plan.estimate.records
        digest = hashlib.sha256(repr(known_by).encode()).hexdigest()
        handoff = run.hand_off(inputs)
        for at, (path, window) in enumerate(zip(paths, windows.values(), strict=True)):
            shard = MixedShard(path, window, handoff, is_kept)
            for series in sorted(set(reused.values())):
                yield Task(series=series, part=shard, key=f"{digest} {at} {series}")


def _remaining_tasks(
    tasks: Iterable[Task], done: PackedTable[Entry], earlier: Earlier
) -> Iterator[Task]:
    if not (done or earlier.in_parent or earlier.in_chunks):
        yield from tasks
        return
    for task in tasks:
        inputs = [each for each in task.inputs if each.name not in done]
        if inputs:
            entries = {each.name: earlier.to_copy(each.name) for each in inputs}
            to_copy = {name: entry for name, entry in entries.items() if entry}
            size = task.size * len(inputs) // len(task.inputs)
            yield replace(task, inputs=inputs, earlier=to_copy, size=size)
        elif not task.inputs:
            yield task


def make_plan(plan: Plan[Any], parent: Parent, earlier: Earlier, run: Run) -> None:
    """Decides all reuse, and so turns the plan of a fresh build into that of this run.

    An unchanged input stays in its shard, or is picked out of shuffled ones, or is copied.
    """
    entered_before, is_mixed = plan.result.inputs, can_be_picked_out(plan, parent)
    has_open_layout = is_mixed or any(series.size for series in plan.destination.series)
    if plan.job.keep_files:
        plan.job.keep_files(plan, parent, earlier)
    elif has_open_layout and not run.sink_series and may_keep_shards(plan, parent):
        keep_shards(plan, parent, earlier.in_parent)
    mixed = list(_mixed_shards(plan, parent, earlier.in_parent, run)) if is_mixed else []

    remaining = _remaining_tasks(plan.tasks, plan.result.entries, earlier)
    plan.tasks, plan.finished_work = itertools.chain(mixed, remaining), earlier.work
    for stage, (total, measure) in plan.stages.items():
        if measure == "inputs":
            plan.stages[stage] = total - (plan.result.inputs - entered_before), measure


def _clear_useless_work(needed: Collection[str], run: Run) -> int:
    """Returns the bytes of earlier work that stay."""
    size = 0
    for folder in {run.scratch, run.staging} - {run.handoffs}:
        for file in storage.list_files(folder, recursive=True):
            if file.path in needed:
                size += file.size
            elif not file.path.startswith(storage.join(folder, run.id)):
                storage.remove(file.path)
    return size


def _require_space(plan: Plan[Any], finished_bytes: int, run: Run) -> None:
    estimate, kept_bytes = plan.estimate, sum(file.bytes for file in plan.all_kept_shards())
    new_bytes = max(estimate.bytes - kept_bytes, 0)
    scratch_bytes = max(estimate.scratch_bytes - kept_bytes, 0) - finished_bytes
    if not run.is_local and not run.sink_series:
        # Where a step may be repeated, the chunks stay to the end.
        scratch_bytes += new_bytes
    require_space([(run.scratch, scratch_bytes), (run.staging, new_bytes)])


def plan_run(found: Plan[Any], inspected: Iterable[Result], run: Run) -> Plan[Any]:
    """Returns the finished plan, once all that can be refused this early has been checked."""
    plan = arrange(found, inspected)
    config = plan.config
    if plan.destination != found.destination:
        Place.of(plan.destination).names_to_replace(config.job, overwrite=config.overwrite)
    parent = Parent(plan.destination, plan.job.splits_in_records)
    if parent.exists:
        compare(plan, parent, is_early=True)
    make_plan(plan, parent, look_up(plan, parent, run.scratch), run)
    get_ready(plan, run)
    return plan


def get_ready(plan: Plan[Any], run: Run) -> None:
    """Makes room for a finished plan's work, and announces its stages."""
    finished_bytes = _clear_useless_work(plan.finished_work.files, run)
    if plan.config.check_disk:
        _require_space(plan, finished_bytes, run)
    if plan.job.prepare:
        plan.job.prepare(plan, run)
    records = plan.estimate.records - plan.result.records
    stages = plan.stages or dict.fromkeys(["Writing", "Joining"], (records, "records"))
    for stage, (total, measure) in stages.items():
        run.events.expect(stage, total, measure)
