"""Finding what need not be converted again: in the last dataset, and in a stopped run's work."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from recordmill.dataset.catalogue import CONVERTED, Catalogue, CatalogueRow
from recordmill.engine.entries import Entry, Source, Span
from recordmill.engine.history import History
from recordmill.engine.notes import FINISHED, JOINED, UNPUBLISHED, read_note
from recordmill.engine.plan import Plan
from recordmill.engine.published import in_place
from recordmill.engine.resume import tally_of
from recordmill.errors import InputError
from recordmill.formats import storage
from recordmill.schemas.config import is_by_the_sink
from recordmill.schemas.manifest import OutputFile

_MOST_MIXED_FILES = 512


def _entry(row: CatalogueRow, spans: Sequence[Span]) -> Entry:
    remarks = [(text, name) for text, name in row.remarks]
    return Entry(
        row.records or 0, remarks, row.facts, spans, row.fingerprint, True, sys.intern(row.images)
    )


class Reusable:
    """Looks, and changes nothing."""

    def __init__(self, plan: Plan[Any], history: History, scratch: str) -> None:
        self._plan, self._history, self._scratch = plan, history, scratch
        self._now = {each.name: each for each in plan.inputs}
        self.needed: set[str] = set()
        """The temporary files that are still of use. The rest is filled as `entries` runs."""
        self.files: dict[Source, OutputFile] = {}
        self.joined: dict[str, tuple[str, int]] = {}
        self.resumed: set[str] = set()
        """The inputs of the units that this very plan has finished."""
        self.units = 0
        """Finished ones that have no inputs of their own."""

    def _is_current(self, name: str, fingerprint: str) -> bool:
        return name in self._now and self._now[name].fingerprint() == fingerprint

    def _listed(self, catalogue: Catalogue, paths: Sequence[str]) -> Iterator[tuple[str, Entry]]:
        if catalogue.header.signature != self._plan.signature:
            return
        files = dict(zip(paths, catalogue.header.files, strict=True))
        sources = [Source(path, file.format.endswith("gzip")) for path, file in files.items()]
        is_there = list(in_place(files).values())
        self.files |= dict(zip(sources, files.values(), strict=True))
        for row in catalogue.rows():
            if row.status != CONVERTED or row.records is None:
                continue
            if self._is_current(row.name, row.fingerprint) and all(
                is_there[at] for at, *_ in row.spans
            ):
                yield row.name, _entry(row, [Span(sources[at], *rest) for at, *rest in row.spans])

    def _unpublished(self) -> Iterator[tuple[str, Entry]]:
        try:
            catalogue = Catalogue.read(storage.join(self._scratch, UNPUBLISHED))
        except InputError:
            return
        folder = self._plan.destination.work_folder
        for name, entry in self._listed(
            catalogue, [storage.join(folder, each) for each in catalogue.header.staged]
        ):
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
                if name not in seen and self._is_current(name, each.fingerprint)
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

    def entries(self) -> Iterator[tuple[str, Entry]]:
        """Yields each input once, if its records can be copied."""
        catalogue, seen = self._history.catalogue, set()
        if self._plan.config.force or self._plan.file_by_file:
            return
        paths = (
            [self._plan.destination.path(each.name) for each in catalogue.header.files]
            if catalogue
            else []
        )
        published = self._listed(catalogue, paths) if catalogue else ()
        for name, entry in itertools.chain(self._unpublished(), self._finished(), published):
            if name not in seen and entry.can_be_copied and self._plan.job.copies_records:
                seen.add(name)
                yield name, entry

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
    shuffles = {last.config.get("shuffle"), getattr(plan.config, "shuffle", None)}
    # Each file's keys are drawn again from all of its split's, which many files would not repay.
    is_in_order = not is_by_the_sink(last.config) and len(last.files) <= _MOST_MIXED_FILES
    if shuffles != {"records"} or not is_in_order or catalogue.header.signature != plan.signature:
        return {}
    now = {each.name: each for each in plan.inputs}
    return {
        row.name: _entry(row, ())
        for row in catalogue.rows()
        if row.records and row.name in now and now[row.name].fingerprint() == row.fingerprint
    }
