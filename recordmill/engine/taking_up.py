"""Making use of what `reuse` has found: the units that remain, and the files that stay."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from recordmill.cores import usable_cores
from recordmill.dataset.checksums import Checksum, checksum_file
from recordmill.engine.entries import Entry
from recordmill.engine.history import History
from recordmill.engine.kept_shards import keep_mixes, keep_shards, may_keep_shards
from recordmill.engine.mixes import windows_of_mix
from recordmill.engine.mixing import Carried
from recordmill.engine.plan import Plan
from recordmill.engine.reuse import Reusable, mixed_entries, stored_source
from recordmill.engine.run import Run
from recordmill.engine.units import Input, Unit
from recordmill.formats import storage
from recordmill.schemas.manifest import OutputFile


def _carry_mixed(
    plan: Plan[Any], history: History, entries: Mapping[str, Entry], run: Run
) -> Iterator[Unit]:
    """Enters those inputs in the books, and yields a unit for each file and series to fill."""
    if not entries or not history.catalogue or not history.manifest:
        return
    series = {each.stem: number for number, each in enumerate(plan.destination.series)}
    now, by_mix = {each.name: each for each in plan.inputs}, defaultdict(list)
    for row in history.catalogue.rows():
        if row.records:
            target = series[now[row.name].split] if row.name in entries else None
            by_mix[row.split, row.mix].append((row.name, row.records, target))

    for (split, mix), inputs in by_mix.items():
        reused = [name for name, _, target in inputs if target is not None]
        if not reused:
            continue
        windows = windows_of_mix(history.manifest.files, split, mix)
        paths = [stored_source(history, file).path for file in windows]
        is_kept = entries[reused[0]].is_kept
        if not is_kept:
            with ThreadPoolExecutor(usable_cores()) as pool:
                if not all(pool.map(_is_intact, paths, windows)):
                    continue
            for name in reused:
                plan.tally.enter(now[name], entries[name])
        table = hashlib.sha256(repr((inputs, windows, is_kept)).encode()).hexdigest()
        run.put(table, inputs)
        targets = sorted({target for _, _, target in inputs if target is not None})
        for shard, (path, window) in enumerate(zip(paths, windows.values(), strict=True)):
            part = Carried(path, window, table, is_kept)
            for target in targets:
                yield Unit([Input(f"{table}:{shard}")], target, part=part)


def _is_intact(path: str, file: OutputFile) -> bool:
    return bool(storage.stat(path)) and checksum_file(path) == Checksum(file.bytes, file.crc32)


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


def _remaining_units(plan: Plan[Any], earlier: Mapping[str, Entry]) -> Iterator[Unit]:
    """Leaves out the inputs that the books have already."""
    for unit in plan.units:
        inputs = [each for each in unit.inputs if each.name not in plan.tally.entries]
        own = {each.name: earlier[each.name] for each in inputs if each.name in earlier}
        if inputs or not unit.inputs:
            size = unit.size * len(inputs) // len(unit.inputs) if unit.inputs else unit.size
            yield replace(unit, inputs=inputs, earlier=own, size=size)


def take_up(plan: Plan[Any], history: History, run: Run) -> tuple[Iterator[Unit], int]:
    """Clears away the work that is of no use. Returns the units, and the bytes of work kept."""
    reusable, entered_before = Reusable(plan, history, run.scratch), plan.tally.inputs
    earlier, mixed = reusable.in_parent(), mixed_entries(plan, history)
    if not run.uses_the_sink and may_keep_shards(plan, history):
        if mixed:
            keep_mixes(plan, history, mixed)
        elif run.sizes_shards:
            keep_shards(plan, history, earlier)
    earlier |= reusable.in_stopped_work()

    size = _clear_useless_work(reusable.needed, run)
    plan.resumes = bool(reusable.needed)
    run.put("joined", reusable.joined)
    carried = list(_carry_mixed(plan, history, mixed, run))
    for stage, (total, measure) in plan.stages.items():
        if measure == "inputs":
            plan.stages[stage] = total - (plan.tally.inputs - entered_before), measure
    return itertools.chain(carried, _remaining_units(plan, earlier)), size
