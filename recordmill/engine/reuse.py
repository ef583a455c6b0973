"""Finding what need not be converted again: in the last dataset, and in a stopped run's work."""

import itertools
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from recordmill.dataset.catalogue import CONVERTED, Catalogue, CatalogueRow
from recordmill.dataset.layout import block_table_path
from recordmill.engine.entries import Entry, Source, Span
from recordmill.engine.history import History
from recordmill.engine.mixes import is_in_key_order
from recordmill.engine.notes import FINISHED, JOINED, UNPUBLISHED, read_note
from recordmill.engine.plan import Plan
from recordmill.engine.published import in_place
from recordmill.engine.resume import tally_of
from recordmill.errors import InputError
from recordmill.formats import storage
from recordmill.schemas.manifest import OutputFile

_MOST_MIXED_FILES = 512


def _entry(row: CatalogueRow, spans: Sequence[Span]) -> Entry:
    remarks = [(text, name) for text, name in row.remarks]
    return Entry(
        row.records or 0, remarks, row.facts, spans, row.fingerprint, True, sys.intern(row.images)
    )


def _is_stale(plan: Plan[Any], facts: Any) -> bool:
    return bool(plan.job.is_stale and plan.job.is_stale(plan, facts))


def stored_source(history: History, file: OutputFile) -> Source:
    """Returns where a file of the parent version lies, whatever has become of its usual name."""
    path, stored_path = history.destination.path(file.name), history.output.stored_path
    if not file.format.endswith("gzip"):
        return Source(stored_path(path))
    return Source(stored_path(path), True, block_table=stored_path(block_table_path(path)))


class Reusable:
    """Looks, and changes nothing."""

    def __init__(self, plan: Plan[Any], history: History, scratch: str) -> None:
        self._plan, self._history, self._scratch = plan, history, scratch
        self._now = {each.name: each for each in plan.inputs}
        self.needed: set[str] = set()
        """The temporary files that are still of use. `in_stopped_work` fills these four."""
        self.joined: dict[str, tuple[str, int]] = {}
        self.resumed: set[str] = set()
        """The inputs of the units that this very plan has finished."""
        self.units = 0
        """Finished ones that have no inputs of their own."""

    def _is_current(self, name: str, fingerprint: str, facts: Any) -> bool:
        if name not in self._now or self._now[name].fingerprint() != fingerprint:
            return False
        return not _is_stale(self._plan, facts)

    def _listed(
        self, catalogue: Catalogue, sources: Sequence[Source]
    ) -> Iterator[tuple[str, Entry]]:
        if catalogue.header.signature != self._plan.signature:
            return
        files = zip(sources, catalogue.header.files, strict=True)
        is_in_place = in_place({source.path: file for source, file in files})
        is_there = [is_in_place[source.path] for source in sources]
        for row in catalogue.rows():
            if row.status != CONVERTED or row.records is None:
                continue
            are_there = all(is_there[at] for at, *_ in row.spans)
            if are_there and self._is_current(row.name, row.fingerprint, row.facts):
                yield row.name, _entry(row, [Span(sources[at], *rest) for at, *rest in row.spans])

    def _unpublished(self) -> Iterator[tuple[str, Entry]]:
        try:
            catalogue = Catalogue.read(storage.join(self._scratch, UNPUBLISHED))
        except InputError:
            return
        folder = self._plan.destination.work_folder
        sources = [
            Source(storage.join(folder, name), file.format.endswith("gzip"))
            for name, file in zip(catalogue.header.staged, catalogue.header.files, strict=True)
        ]
        for name, entry in self._listed(catalogue, sources):
            self.needed |= {catalogue.path, *(span.file.path for span in entry.spans)}
            yield name, entry

    def _finished(self) -> Iterator[tuple[str, Entry]]:
        # The newest first, so that a chain of failed runs does not keep a copy from each.
        files = sorted(storage.list_files(self._scratch), key=lambda file: -file.modified_ns)
        plan, paths, seen = self._plan, [file.path for file in files], set()
        notes: dict[str, str] = {}
        for path in (path for path in paths if path.endswith(JOINED)):
            name, starts = read_note(path) or ("", {})
            if storage.stat(
                file := storage.join(plan.destination.work_folder, storage.split(name)[1])
            ):
                self.joined |= {part: (file, start) for part, start in starts.items()}
                notes |= dict.fromkeys(starts, path)
        for path in (path for path in paths if path.endswith(FINISHED)):
            if not (note := read_note(path)) or note["signature"] != plan.signature:
                continue
            tally = tally_of(note, self._scratch, self.joined)
            sources = {part.path: part.source for part in tally.parts}
            current = {
                name: each
                for name, each in tally.entries.items()
                if name not in seen and self._is_current(name, each.fingerprint, each.facts)
            }
            is_ours = not tally.entries and note["work_key"] == plan.work_key
            if (current or is_ours) and all(storage.stat(each.path) for each in sources.values()):
                self.resumed.update(current if note["work_key"] == plan.work_key else ())
                self.units += is_ours and not tally.rejects
                self.needed |= {path, *(each.path for each in sources.values())}
                self.needed |= {
                    notes[e] for path in sources if (e := storage.split(path)[1]) in notes
                }
                for name, entry in current.items():
                    seen.add(name)
                    entry.spans = [span._replace(file=sources[span.file]) for span in entry.spans]
                    yield name, entry

    def _copyable(self, entries: Iterable[tuple[str, Entry]]) -> dict[str, Entry]:
        """Of several entries for one input, the first stands."""
        found: dict[str, Entry] = {}
        if self._plan.config.force or self._plan.file_by_file:
            return found
        for name, entry in entries:
            if entry.can_be_copied and self._plan.job.copies_records:
                found.setdefault(name, entry)
        return found

    def in_parent(self) -> dict[str, Entry]:
        """Returns the inputs whose records can be copied from the parent version."""
        catalogue = self._history.catalogue
        if not catalogue:
            return {}
        sources = [stored_source(self._history, file) for file in catalogue.header.files]
        return self._copyable(self._listed(catalogue, sources))

    def in_stopped_work(self) -> dict[str, Entry]:
        """Returns the inputs whose records can be copied from what a stopped run has left."""
        return self._copyable(itertools.chain(self._unpublished(), self._finished()))

    def entries(self) -> Iterator[tuple[str, Entry]]:
        """Yields each input once, if its records can be copied."""
        yield from (self.in_parent() | self.in_stopped_work()).items()

    def count(self) -> int:
        """Returns how many inputs a run would reuse, or if they are volumes how many units."""
        names = {name for name, _ in self.entries()}
        return (
            len(names.union(self.resumed, mixed_entries(self._plan, self._history))) or self.units
        )


def mixed_entries(plan: Plan[Any], history: History) -> dict[str, Entry]:
    """Returns the inputs whose records can be picked out of files in which they are mixed."""
    last, catalogue = history.manifest, history.catalogue
    if not last or not catalogue or history.output.fault or plan.config.force:
        return {}
    if not is_in_key_order(last.config) or getattr(plan.config, "shuffle", None) != "records":
        return {}
    if catalogue.header.signature != plan.signature:
        return {}
    # Each file's keys are drawn again from all of its mix's, which many files would not repay.
    if max(Counter(file.mix for file in last.files).values(), default=0) > _MOST_MIXED_FILES:
        return {}
    now = {each.name: each for each in plan.inputs}
    entries = {}
    for row in catalogue.rows():
        if not row.records or row.name not in now:
            continue
        if now[row.name].fingerprint() == row.fingerprint and not _is_stale(plan, row.facts):
            entries[row.name] = _entry(row, ())
    return entries
