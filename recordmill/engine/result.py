"""What became of a task. It travels as data, because Beam's metrics are not exact."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from recordmill.dataset.checksums import Checksum
from recordmill.dataset.staging import StagedFile
from recordmill.errors import InputError, RecordmillError, Reject
from recordmill.formats.files import blaming
from recordmill.inputs.input import Input
from recordmill.inputs.known_digests import read_entries
from recordmill.inputs.log import InputLog
from recordmill.packed import PackedTable
from recordmill.schemas.description import ImageForm, ImageForms, merged_forms
from recordmill.schemas.manifest import Details, Row

USES_NAME = "uses_name"
"""A key of a row's stats. If it is set, the records depend on the name, and not just the values."""

_MOST_NAMED = 20
_FORMS = TypeAdapter(ImageForms)


@functools.lru_cache(maxsize=1024)
def _with_forms(known: str, forms: tuple[tuple[str, ImageForm], ...]) -> str:
    merged = merged_forms([_FORMS.validate_json(known or "{}"), dict(forms)])
    return _FORMS.dump_json(merged).decode()


def image_forms(entries: Iterable["Entry"]) -> ImageForms:
    """Returns none unless those of every input with records are known."""
    texts = {each.images for each in entries if each.records}
    return {} if "" in texts else merged_forms(map(_FORMS.validate_json, texts))


class Source(NamedTuple):
    """A file to copy records from."""

    path: str
    is_gzip: bool = False
    start: int = 0
    """Where in the file offset 0 lies, for a chunk that has become part of a shard."""
    blocks: tuple[tuple[int, ...], ...] = ()
    """As a chunk's."""
    block_table: str = ""
    """The path of a published gzip file's table of blocks, if it has one."""


class ByteRange(NamedTuple):
    """Records in a row. Offsets are into the inflated stream."""

    file: Any
    """Its number in a catalogue; a `Source` to copy from; or a key of `Result.places`."""
    first: int
    records: int
    offset: int
    size: int
    crc32: int


@dataclass(frozen=True)
class Chunk:
    """A scratch file that a task has finished. A shard is its chunks end to end."""

    order: int
    """Its task's."""
    path: str
    stored: Checksum
    records: int = 0
    series: int = 0
    shard: int = 0
    is_gzip: bool = False
    inflated: Checksum = field(default_factory=Checksum)
    blocks: tuple[tuple[int, ...], ...] = ()
    """For gzip, each block's stored size, inflated size and number of records."""
    within: tuple[str, int] | None = None
    """The larger file and the offset at which its bytes lie, if they are not at `path`."""

    @property
    def source(self) -> Source:
        path, start = self.within or (self.path, 0)
        return Source(path, self.is_gzip, start, self.blocks)


@dataclass(slots=True)
class Entry:
    """One input's result, which the catalogue keeps. A converter adds its warnings and stats."""

    records: int = 0
    warnings: list[tuple[str, str]] = field(default_factory=list)
    stats: Any = None
    """For the job's review. JSON must be able to hold them, and will turn tuples into lists."""
    ranges: Sequence[ByteRange] = ()
    """One for each series that it has records in. Empty if they are shuffled among others."""
    fingerprint: str = ""
    is_reused: bool = False
    images: str = ""
    """The forms of its image files, as JSON. Many inputs share one such text."""
    mix: int | None = None
    """Set if its records stay in the parent version's shards: the mix of those."""
    held_in: str = ""
    """Of an entry from the parent version: the shard that has its records, or its mix's first."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Twice as fast as the default."""
        return Entry, _entry_fields(self)

    def saw_images(self, forms: ImageForms) -> None:
        self.images = _with_forms(self.images, tuple(forms.items()))

    def warn(self, text: str, name: str) -> None:
        if (text, name) not in self.warnings:
            self.warnings.append((text, name))

    @property
    def can_be_copied(self) -> bool:
        return sum(each.records for each in self.ranges) == self.records


_entry_fields = operator.attrgetter(*Entry.__slots__)


@dataclass
class Result(InputLog):
    """Each step fills one for each task, and the commit adds them up."""

    order: int = 0
    inputs: int = 0
    """Those converted."""
    records: int = 0
    """Those due, counted apart from the writer."""
    entries: PackedTable[Entry] = field(default_factory=PackedTable)
    """By the input's name."""
    parts: list[tuple[str, Entry | Reject]] = field(default_factory=list)
    """Likewise, for parts of the inputs that several tasks convert."""
    chunks: list[Chunk] = field(default_factory=list)
    files: list[StagedFile] = field(default_factory=list)
    own_files: list[StagedFile] = field(default_factory=list)
    """Those for `.recordmill/`, and not beside the records."""
    places: dict[Any, list[tuple[str, int, int]]] = field(default_factory=dict)
    """Where byte ranges ended up, by their `file`: a shard's name, a record and an offset."""
    tables: dict[str, list[Row]] = field(default_factory=dict)
    warnings: dict[str, tuple[int, list[str]]] = field(default_factory=dict)
    """Right results that users may not expect: how many inputs each concerns, and the first."""
    stats: dict[Any, Any] = field(default_factory=dict)
    """For the job's next step. They keep the tasks' order, and the first under a key stands."""

    @classmethod
    def total(cls, results: Iterable["Result"]) -> "Result":
        total = cls()
        for result in sorted(results, key=lambda each: each.order):
            total.add(result)
        return total

    def add(self, other: "Result") -> None:
        self.rejects += other.rejects
        self.rejected += other.rejected
        self.notes += other.notes
        self.digests += other.digests
        self.columns = self.columns or other.columns
        self.inputs += other.inputs
        self.records += other.records
        self.entries.extend(other.entries)
        self.parts += other.parts
        self.chunks += other.chunks
        self.files += other.files
        self.own_files += other.own_files
        self.tables |= other.tables
        for text, (count, names) in other.warnings.items():
            self.warn(text, *names, count=count)
        for key, places in other.places.items():
            self.places.setdefault(key, []).extend(places)
        for key, value in other.stats.items():
            self.stats.setdefault(key, value)

    def warn(self, text: str, *names: str, count: int = 1) -> None:
        before, first = self.warnings.get(text, (0, []))
        self.warnings[text] = before + count, sorted([*first, *names])[:_MOST_NAMED]

    def enter(self, name: str, entry: Entry) -> None:
        """Counts an input as converted. The entry must be complete."""
        self.inputs += 1
        self.records += entry.records
        self.entries.add(name, entry)
        for text, concerned in entry.warnings:
            self.warn(text, concerned)

    def change_entries(self, changed: Callable[[str, Entry], Entry]) -> None:
        """An entry that is taken from a long table is a copy, so changing that would not do."""
        items = self.entries.items()
        self.entries = PackedTable((name, changed(name, entry)) for name, entry in items)

    def read_digests(self, each: Input) -> None:
        """For the worker that has just read the input's files, which the system still holds."""
        if not each.content:
            self.digests += read_entries(each.files)

    def enter_converted(self, each: Input, entry: Entry) -> None:
        entry.fingerprint = each.fingerprint()
        self.read_digests(each)
        self.enter(each.name, entry)

    @contextlib.contextmanager
    def attempt(self, each: Input) -> Iterator[None]:
        """If the block fails, or the input's files change meanwhile, the input is rejected."""
        try:
            with blaming(each.path, each.files):
                yield
        except InputError as error:
            self.reject(each.name, each.reject_for(error))

    def whole_inputs(self) -> dict[str, Entry | Reject]:
        """Adds up `parts`. An input is rejected if any of its parts is."""
        inputs: dict[str, Entry | Reject] = {}
        for name, part in self.parts:
            whole = inputs.setdefault(name, Entry(is_reused=True))
            if isinstance(whole, Reject):
                continue
            if isinstance(part, Reject):
                inputs[name] = part
                continue
            whole.records += part.records
            whole.is_reused &= part.is_reused
            whole.stats = whole.stats or part.stats
            for warning in part.warnings:
                whole.warn(*warning)
        return inputs

    def details(self) -> Details:
        notes = list(self.notes)
        for text, (count, names) in sorted(self.warnings.items()):
            others = f" and {count - len(names):,} more" if count > len(names) else ""
            notes.append(f"{text} This concerns {', '.join(names)}{others}.")
        return Details(tables=dict(sorted(self.tables.items())), notes=notes)

    def check_counts(self, inputs: int) -> None:
        """Fails unless each input was converted or rejected, and the records due were written."""
        written = sum(staged.file.records for staged in self.files)
        if self.inputs + len(self.rejects) != inputs or written != self.records:
            raise RecordmillError(
                f"The counts do not agree: of {inputs:,} inputs, {self.inputs:,} were converted "
                f"and {len(self.rejects):,} rejected; {self.records:,} records were due and "
                f"{written:,} written. Please report this as a bug.",
                code="internal",
            )


def input_counts(result: Result) -> dict[str, int]:
    """For the runner's metrics."""
    return {"inputs": result.inputs, "rejects": len(result.rejects)}
