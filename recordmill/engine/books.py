"""The books of a run. They travel as data, because Beam's metrics are not exact."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from recordmill.dataset.checksums import Checksum, ends_crc32
from recordmill.engine.entries import Entry, Part
from recordmill.engine.known_digests import read_entries
from recordmill.engine.units import Input
from recordmill.errors import InputError, RecordmillError, Reject
from recordmill.formats.files import blaming
from recordmill.schemas.manifest import Details, FileFormat, OutputFile, Receipt, Row

_MOST_NAMED = 20


@dataclass(frozen=True)
class StagedFile:
    """A finished file that waits for the commit."""

    path: str
    file: OutputFile
    block_table: "StagedFile | None" = None

    @classmethod
    def of(
        cls, path: str, name: str, kind: FileFormat, checksum: Checksum, records: int = 0
    ) -> "StagedFile":
        size, crc32, ends = checksum.size, checksum.crc32, ends_crc32(path, checksum.size)
        file = OutputFile(
            name=name, format=kind, records=records, bytes=size, crc32=crc32, ends_crc32=ends
        )
        return cls(path, file)


class Published(NamedTuple):
    """What the books keep of a file that has a receipt of its own. There may be millions."""

    name: str
    records: int
    bytes: int
    crc32: int

    @classmethod
    def of(cls, receipt: Receipt) -> "Published":
        return cls(*(getattr(receipt.file, field) for field in cls._fields))


@dataclass
class Tally:
    """What became of some inputs. Each step fills one per unit, and the commit adds them up."""

    order: int = 0
    inputs: int = 0
    """Those converted."""
    records: int = 0
    """Those due, counted apart from the writer."""
    rejects: list[Reject] = field(default_factory=list)
    rejected: list[str] = field(default_factory=list)
    """The names of those inputs, where they have one."""
    entries: dict[str, Entry] = field(default_factory=dict)
    """By name."""
    parts: list[Part] = field(default_factory=list)
    places: dict[Any, list[tuple[str, int, int]]] = field(default_factory=dict)
    """Where spans ended up, by their `file`: a file's name, a record number and an offset."""
    is_resumed: bool = False
    files: list[StagedFile] = field(default_factory=list)
    unjoined_bytes: int = 0
    """Of those files. Other tallies subtract what they have filled in."""
    published: dict[str, Published] = field(default_factory=dict)
    """By input, in a job that publishes file by file."""
    tables: dict[str, list[Row]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    remarks: dict[str, tuple[int, list[str]]] = field(default_factory=dict)
    """Legal results that users may not mean: how many inputs earned each, and the first names."""
    counts: Counter[Any] = field(default_factory=Counter)
    """For the job's next step. They are summed."""
    findings: dict[Any, Any] = field(default_factory=dict)
    """Likewise. They keep the order of the units, and the first under a key stands."""
    digests: bytearray = field(default_factory=bytearray)
    """Those of the input files that this run has read, as `KnownDigests` takes them."""

    @classmethod
    def total(cls, tallies: Iterable["Tally"]) -> "Tally":
        total = cls()
        for tally in sorted(tallies, key=lambda each: each.order):
            total.add(tally)
        return total

    def add(self, other: "Tally") -> None:
        self.inputs += other.inputs
        self.records += other.records
        self.rejects += other.rejects
        self.rejected += other.rejected
        self.entries |= other.entries
        self.parts += other.parts
        self.files += other.files
        self.unjoined_bytes += other.unjoined_bytes
        self.published |= other.published
        self.tables |= other.tables
        self.notes += other.notes
        self.digests += other.digests
        self.counts.update(other.counts)
        for text, (count, names) in other.remarks.items():
            self.remark(text, *names, count=count)
        for key, places in other.places.items():
            self.places.setdefault(key, []).extend(places)
        for key, finding in other.findings.items():
            self.findings.setdefault(key, finding)

    def remark(self, text: str, *names: str, count: int = 1) -> None:
        before, first = self.remarks.get(text, (0, []))
        self.remarks[text] = before + count, sorted([*first, *names])[:_MOST_NAMED]

    def enter(self, each: Input, entry: Entry) -> None:
        entry.fingerprint = entry.fingerprint or each.fingerprint()
        if not each.content and not entry.is_reused:
            # Its files have just been read, so the system still holds them.
            self.digests += read_entries(each.files)
        self.inputs += 1
        self.records += entry.records
        self.entries[each.name] = entry
        for text, name in entry.remarks:
            self.remark(text, name)

    def reject(self, name: str, reject: Reject) -> None:
        self.rejects.append(reject)
        self.rejected.append(name)

    @contextlib.contextmanager
    def attempt(self, each: Input) -> Iterator["Tally"]:
        """Yields a tally for one input. If the block fails, only a reject is entered."""
        try:
            with blaming(each.path, each.files):
                yield (own := Tally())
        except InputError as error:
            reason = f"{each.about}{error.reject.reason}"
            self.reject(each.name, replace(error.reject, reason=reason))
        else:
            self.add(own)

    def details(self) -> Details:
        remarks = [
            f"{text} This concerns {', '.join(names)}"
            + (f" and {count - len(names):,} more." if count > len(names) else ".")
            for text, (count, names) in sorted(self.remarks.items())
        ]
        return Details(tables=dict(sorted(self.tables.items())), notes=self.notes + remarks)

    def check(self, inputs: int) -> None:
        """Fails unless each input was converted or rejected, and the records due were written."""
        converted = self.inputs + len(self.published)
        # A file with a gap could be any of them, so then none counts.
        written = 0 if self.unjoined_bytes else sum(staged.file.records for staged in self.files)
        if converted + len(self.rejects) != inputs or written != self.records:
            raise RecordmillError(
                f"The books do not balance: of {inputs:,} inputs, {converted:,} were converted and "
                f"{len(self.rejects):,} rejected; {self.records:,} records were due and "
                f"{written:,} written. Please report this as a bug.",
                code="internal",
            )


def check_rejects(rejects: Sequence[Reject], inputs: int, allowed: int | Literal["all"]) -> None:
    """Fails, with all the rejects, if there are too many or nothing else is left."""
    if len(rejects) >= inputs:
        raise RecordmillError("No input is usable. Nothing was written.", sorted(rejects))
    if allowed != "all" and len(rejects) > allowed:
        raise RecordmillError(
            f"{len(rejects):,} of {inputs:,} inputs rejected. Nothing was written. Mend them, or "
            f"pass --max_rejects {len(rejects)} to go on without them.",
            sorted(rejects),
        )
