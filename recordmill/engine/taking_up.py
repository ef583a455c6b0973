"""Making use of what `reuse` has found: the units that remain, and the files that stay."""

import hashlib
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from recordmill.cores import usable_cores
from recordmill.dataset.checksums import Checksum, checksum_file
from recordmill.engine.books import StagedFile
from recordmill.engine.entries import Entry, Source
from recordmill.engine.history import History
from recordmill.engine.mixing import KeyRange
from recordmill.engine.plan import Plan
from recordmill.engine.reuse import Reusable, mixed_entries
from recordmill.engine.run import Run
from recordmill.engine.units import Input, Unit
from recordmill.formats import storage
from recordmill.schemas.manifest import OutputFile

# Smaller files are written again with the new records, or each update would add one.
_LEAST_KEPT_BYTES = 64 << 20
_LEAST_KEPT_SHARE = 1 / 8


def _carry_mixed(plan: Plan[Any], history: History, run: Run) -> Iterator[Unit]:
    """Enters those inputs in the books, and yields a unit for each file and series to fill."""
    if not (entries := mixed_entries(plan, history)) or not (
        history.catalogue and history.manifest
    ):
        return
    series = {each.stem: number for number, each in enumerate(plan.destination.series)}
    now, by_split = {each.name: each for each in plan.inputs}, defaultdict(list)
    for row in history.catalogue.rows():
        target = series[now[row.name].split] if row.name in entries else None
        by_split[row.split].append((row.name, row.records or 0, target))
    for split, inputs in by_split.items():
        files = [
            each for each in history.catalogue.header.files if each.name.startswith(f"{split}-")
        ]
        paths = [plan.destination.path(each.name) for each in files]
        with ThreadPoolExecutor(usable_cores()) as pool:
            if not all(pool.map(_is_intact, paths, files)):
                continue
        table = hashlib.sha256(repr((inputs, files)).encode()).hexdigest()
        run.put(table, inputs)
        for name in (name for name, _, target in inputs if target is not None):
            plan.tally.enter(now[name], entries[name])
        targets = sorted({target for _, _, target in inputs if target is not None})
        for (shard, path), target in itertools.product(enumerate(paths), targets):
            keys = KeyRange.of(shard, [each.records for each in files], history.manifest.config)
            yield Unit([Input(f"{table}:{shard}")], target, part=(path, keys, table))


def _is_intact(path: str, file: OutputFile) -> bool:
    return bool(storage.stat(path)) and checksum_file(path) == Checksum(file.bytes, file.crc32)


def _linked(source: Source, file: OutputFile, run: Run) -> StagedFile | None:
    try:
        os.link(source.path, path := run.new_staging_path())
    except OSError:
        # Not every disk has hard links. Its records are copied then.
        return None
    return StagedFile(path, file) if _is_intact(path, file) else None


def _keep_whole_files(
    plan: Plan[Any], files: Mapping[Source, OutputFile], earlier: dict[str, Entry], run: Run
) -> None:
    """Where the runner picks the files anyway, one in which nothing has changed is not copied."""
    members, series = defaultdict(list), plan.destination.series
    for each in plan.inputs:
        if each.name in earlier and len(spans := earlier[each.name].spans) == 1:
            members[spans[0].file].append(each)
    least = min(_LEAST_KEPT_BYTES, _LEAST_KEPT_SHARE * sum(file.bytes for file in files.values()))
    numbers, whole = {each.split: 0 for each in plan.inputs}, []
    numbers |= {each.split: number for number, each in enumerate(series)}
    for source in members.keys() & files.keys():
        spans = sorted(earlier[each.name].spans[0] for each in members[source])
        edges = [0, *itertools.accumulate(span.records for span in spans)]
        is_covered = edges == [*(span.first for span in spans), files[source].records]
        number, *others = {numbers[each.split] for each in members[source]}
        if (
            is_covered
            and not others
            and files[source].bytes >= least
            and source.is_gzip == series[number].gzip
        ):
            whole.append((source, number))
    with ThreadPoolExecutor(usable_cores()) as pool:
        links = list(pool.map(lambda each: _linked(each[0], files[each[0]], run), sorted(whole)))
    kept = []
    for (source, number), staged in zip(sorted(whole), links, strict=True):
        if staged:
            kept.append((number, staged))
            for each in members[source]:
                entry = earlier.pop(each.name)
                plan.tally.enter(
                    each, replace(entry, spans=[entry.spans[0]._replace(file=staged.path)])
                )
    plan.kept_files = kept


def take_up(plan: Plan[Any], history: History, run: Run) -> tuple[Iterator[Unit], int]:
    """Clears away the work that is of no use. Returns the units, and the bytes of work kept."""
    reusable = Reusable(plan, history, run.scratch)
    earlier, size = dict(reusable.entries()), 0
    for folder in {run.scratch, run.staging} - {run.handoffs}:
        for file in storage.list_files(folder, recursive=True):
            if file.path in reusable.needed:
                size += file.size
            elif not file.path.startswith(storage.join(folder, run.id)):
                storage.remove(file.path)
    plan.resumes = bool(reusable.needed)
    run.put("joined", reusable.joined)
    if run.uses_the_sink:
        if earlier and not storage.is_url(run.staging):
            _keep_whole_files(plan, reusable.files, earlier, run)
        run.put("kept", plan.kept_files)
    carried = list(_carry_mixed(plan, history, run))

    def units() -> Iterator[Unit]:
        for unit in plan.units:
            inputs = [each for each in unit.inputs if each.name not in plan.tally.entries]
            own = {each.name: earlier[each.name] for each in inputs if each.name in earlier}
            if inputs or not unit.inputs:
                yield replace(unit, inputs=inputs, earlier=own)

    return itertools.chain(carried, units()), size
