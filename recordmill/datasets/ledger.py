"""The entries that a pipeline's steps send to the commit, and the check that they add up."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from recordmill.datasets.run import Run, check_rejects
from recordmill.errors import RecordmillError, Reject
from recordmill.schemas.manifest import Details, OutputFile

_MOST_NAMED = 20


@dataclass(frozen=True)
class StagedFile:
    path: str
    file: OutputFile
    block_table: "StagedFile | None" = None


@dataclass
class Remarks:
    """Legal results that users may not mean, each with the inputs that earned it."""

    found: dict[str, tuple[int, list[str]]] = field(default_factory=dict)
    """By text: how many earned it, and the first names."""

    def add(self, text: str, *names: str, count: int = 1) -> None:
        before, first = self.found.get(text, (0, []))
        self.found[text] = before + count, sorted([*first, *names])[:_MOST_NAMED]

    def update(self, other: "Remarks") -> None:
        for text, (count, names) in other.found.items():
            self.add(text, *names, count=count)

    def count(self, text: str) -> int:
        return self.found.get(text, (0, []))[0]

    def notes(self) -> list[str]:
        return [
            f"{text} This concerns {', '.join(names)}"
            + (f" and {count - len(names):,} more." if count > len(names) else ".")
            for text, (count, names) in sorted(self.found.items())
        ]


@dataclass(frozen=True)
class Tally:
    """Inputs that were converted and the records due from them, counted apart from the writer."""

    inputs: int = 0
    records: int = 0
    details: Details = field(default_factory=Details)
    remarks: Remarks = field(default_factory=Remarks)


Entry = StagedFile | Tally | Reject


@dataclass(frozen=True)
class Books:
    files: list[StagedFile]
    rejects: list[Reject]
    details: Details


def balance_books(entries: Iterable[Entry], run: Run) -> Books:
    """Fails unless each input was converted or rejected, and the records due were written."""
    files, rejects, tables, notes = [], [], {}, []
    converted, due, remarks = 0, 0, Remarks()
    for entry in entries:
        if isinstance(entry, StagedFile):
            files.append(entry)
        elif isinstance(entry, Reject):
            rejects.append(entry)
        else:
            converted += entry.inputs
            due += entry.records
            tables.update(entry.details.tables)
            notes += entry.details.notes
            remarks.update(entry.remarks)
    check_rejects(rejects, run.inputs, run.max_rejects)
    written = sum(staged.file.records for staged in files)
    if converted + len(rejects) != run.inputs or written != due:
        raise RecordmillError(
            f"The books do not balance: of {run.inputs:,} inputs, {converted:,} were "
            f"converted and {len(rejects):,} rejected; {due:,} records were due and {written:,} "
            "written. Nothing was published. Please report this as a bug."
        )
    files.sort(key=lambda staged: staged.file.name)
    details = Details(tables=dict(sorted(tables.items())), notes=sorted(notes + remarks.notes()))
    return Books(files, sorted(rejects), details)
