"""The one look-up of what an input gave before: in the parent version, or in a finished chunk.

An entry is reused if the settings' signature and the input's fingerprint are what they were.
"""

import itertools
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from recordmill import storage
from recordmill.dataset.layout import block_table_path
from recordmill.dataset.mixes import is_in_key_order
from recordmill.dataset.parent import Parent
from recordmill.dataset.place import in_place
from recordmill.engine.plan import FinishedWork, Plan
from recordmill.engine.result import ByteRange, Entry, Source
from recordmill.engine.resume import load_moves, load_result
from recordmill.engine.run import FINISHED_SUFFIX
from recordmill.inputs.input import index_of
from recordmill.packed import PackedTable
from recordmill.schemas.manifest import OutputFile

_MOST_MIXED_FILES = 512


class Earlier(NamedTuple):
    """The inputs that need no converting, by name. The files of their ranges are `Source`s."""

    in_parent: PackedTable[Entry]
    in_chunks: PackedTable[Entry]
    work: FinishedWork
    in_finished_tasks: set[str]
    """Other inputs, whose records can be reused only together with the rest of their task's."""

    def reused_count(self) -> int:
        """Returns how many inputs a run would reuse, or if they are volumes how many tasks."""
        others = itertools.chain(self.in_chunks, self.in_finished_tasks)
        inputs = len(self.in_parent) + sum(name not in self.in_parent for name in others)
        return inputs or self.work.tasks

    def to_copy(self, name: str) -> Entry | None:
        entry = self.in_chunks.get(name) or self.in_parent.get(name)
        return entry if entry and entry.can_be_copied else None


def stored_source(parent: Parent, file: OutputFile) -> Source:
    """Returns where a file of the parent version lies, whatever has become of its usual name."""
    path, stored_path = parent.destination.path(file.name), parent.output.stored_path
    if not file.format.endswith("gzip"):
        return Source(stored_path(path))
    return Source(stored_path(path), True, block_table=stored_path(block_table_path(path)))


def can_be_picked_out(plan: Plan[Any], parent: Parent) -> bool:
    """Tells whether the parent's records are shuffled singly, in an order that this run can use."""
    last = parent.manifest
    if not last or parent.output.fault or not is_in_key_order(last.config):
        return False
    # Each file's keys are drawn again from all of its mix's, which many files would not repay.
    most_files = max(Counter(file.mix for file in last.files).values(), default=0)
    return getattr(plan.config, "shuffle", None) == "records" and most_files <= _MOST_MIXED_FILES


class _LookUp:
    def __init__(self, plan: Plan[Any]) -> None:
        self._plan = plan
        self._inputs = index_of(plan.inputs)

    def _is_current(self, name: str, fingerprint: str, stats: Any) -> bool:
        found = self._inputs.find(name)
        if not found or found[1].fingerprint() != fingerprint:
            return False
        is_stale = self._plan.job.is_stale
        return not (is_stale and is_stale(self._plan, stats))

    def in_parent(self, parent: Parent) -> Iterator[tuple[str, Entry]]:
        catalogue = parent.catalogue
        if not catalogue or catalogue.header.signature != self._plan.signature:
            return
        files, is_mixed = catalogue.header.files, can_be_picked_out(self._plan, parent)
        sources = [stored_source(parent, file) for file in files]
        is_there = in_place({each.path: file for each, file in zip(sources, files, strict=True)})
        first_of_mix: dict[tuple[str, int], str] = {}
        for file in files:
            first_of_mix.setdefault((file.name.partition("-")[0], file.mix), file.name)
        for row in catalogue.converted_rows():
            if row.records is None or not self._is_current(row.name, row.fingerprint, row.stats):
                continue
            ranges = [ByteRange(sources[number], *rest) for number, *rest in row.ranges]
            warnings = [(text, name) for text, name in row.warnings]
            images = sys.intern(row.images)
            entry = Entry(row.records, warnings, row.stats, ranges, row.fingerprint, True, images)
            if is_mixed and row.records:
                entry.held_in = first_of_mix.get((row.split, row.mix), "")
            elif len(ranges) == 1:
                entry.held_in = files[row.ranges[0][0]].name
            if is_mixed or (entry.can_be_copied and all(is_there[r.file.path] for r in ranges)):
                yield row.name, entry

    def in_scratch(self, scratch: str, earlier: Earlier) -> None:
        """Enters the results that a stopped run has saved."""
        plan, work, staging = self._plan, earlier.work, self._plan.destination.work_folder
        # The newest first, so that a chain of failed runs does not keep a copy from each.
        files = sorted(storage.list_files(scratch), key=lambda file: -file.modified_ns)
        paths = [file.path for file in files]
        told_by: dict[str, str] = {}
        for path, shard, starts in load_moves(paths, staging):
            if storage.stat(shard):
                work.moved_chunks |= {name: (shard, start) for name, start in starts.items()}
                told_by[shard] = path

        seen = earlier.in_chunks, earlier.in_finished_tasks
        for path in (path for path in paths if path.endswith(FINISHED_SUFFIX)):
            saved = load_result(path, staging, work.moved_chunks)
            if not saved or saved.signature != plan.signature:
                continue
            result, is_of_this_plan = saved.result, saved.work_key == plan.work_key
            current = {
                name: entry
                for name, entry in result.entries.items()
                if not any(name in each for each in seen)
                and self._is_current(name, entry.fingerprint, entry.stats)
            }
            is_other_work = is_of_this_plan and not result.entries
            sources = {chunk.path: chunk.source for chunk in result.chunks}
            chunk_files = {source.path for source in sources.values()}
            if not (current or is_other_work) or not all(map(storage.stat, chunk_files)):
                continue

            work.files |= {path, *chunk_files, *(told_by[e] for e in chunk_files if e in told_by)}
            if is_other_work and not result.rejects:
                work.tasks += 1
            for name, entry in current.items():
                entry.ranges = [each._replace(file=sources[each.file]) for each in entry.ranges]
                if entry.can_be_copied and plan.job.copies_records:
                    earlier.in_chunks.add(name, entry)
                elif is_of_this_plan:
                    earlier.in_finished_tasks.add(name)


def look_up(plan: Plan[Any], parent: Parent, scratch: str) -> Earlier:
    """Changes nothing. With `--force` it finds nothing."""
    if plan.config.force:
        return Earlier(PackedTable(), PackedTable(), FinishedWork(), set())
    inputs = _LookUp(plan)
    in_parent = PackedTable(inputs.in_parent(parent) if plan.job.copies_records else ())
    earlier = Earlier(in_parent, PackedTable(), FinishedWork(), set())
    inputs.in_scratch(scratch, earlier)
    return earlier


def finished_tasks(plan: Plan[Any], scratch: str) -> FinishedWork:
    """For a job whose tasks resume by their own keys alone."""
    earlier = Earlier(PackedTable(), PackedTable(), FinishedWork(), set())
    if not plan.config.force:
        _LookUp(plan).in_scratch(scratch, earlier)
    return earlier.work
