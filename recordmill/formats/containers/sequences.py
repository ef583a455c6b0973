"""FASTA and FASTQ, through Biopython."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

from recordmill.batches import runs_of
from recordmill.errors import InputError, import_extra
from recordmill.formats.columns.rows import NAME, Rows
from recordmill.formats.columns.values import rows_of_dicts
from recordmill.formats.containers.base import BATCH_BYTES
from recordmill.formats.containers.lines import Lines, TextContainer

_BYTES_PER_ROW = 400


def _named(title: str, **others: str) -> dict[str, str]:
    name, *description = title.split(None, 1) or [""]
    return {"id": name, "description": "".join(description)} | others


def _batches(records: Iterable[Any]) -> Iterator[Rows]:
    def size(record: dict[str, str] | str) -> int:
        return _BYTES_PER_ROW + (0 if isinstance(record, str) else len(record["sequence"]))

    for some in runs_of(records, size, BATCH_BYTES):
        rows = rows_of_dicts(some)
        rows.meanings = {"id": NAME, "description": NAME}
        yield rows


class Fasta(TextContainer):
    """Its columns are `id`, `description` and `sequence`, in its own letter case."""

    def ranges(self) -> Iterator[Lines]:
        has_started = False

        def starts_a_row(line: str) -> bool:
            nonlocal has_started
            has_started = has_started or line.startswith(">")
            if not has_started and line.strip() and not line.startswith((";", "#")):
                reason = "it has text before its first line that starts with >."
                raise InputError(self.path, reason, "Remove that, or check that it is FASTA.")
            return line.startswith(">")

        return self.cut(starts_a_row)

    def read(self, row_range: Lines) -> Iterator[Rows]:
        parse = import_extra("Bio.SeqIO.FastaIO", "sequences", "FASTA").SimpleFastaParser
        text = io.StringIO(self.text_of(row_range), newline=None)
        records = parse(line for line in text if not line.startswith((";", "#")))
        return _batches(
            _named(title, sequence=sequence) if sequence else f"'{title[:80]}' has no sequence."
            for title, sequence in records
        )


class _FastqLines:
    """Follows the lines. One of qualities may start with @ too, so their lengths must tell."""

    def __init__(self) -> None:
        self.is_in_a_sequence, self.qualities_due = False, 0

    def starts_a_row(self, line: str) -> bool:
        if self.is_in_a_sequence:
            self.is_in_a_sequence = not line.startswith("+")
            self.qualities_due += len(line.rstrip()) if self.is_in_a_sequence else 0
        elif self.qualities_due > 0:
            self.qualities_due -= len(line.rstrip())
        elif line.startswith("@"):
            self.is_in_a_sequence, self.qualities_due = True, 0
            return True
        return False


class Fastq(TextContainer):
    """As FASTA, with `quality` as the text that is stored."""

    def ranges(self) -> Iterator[Lines]:
        lines = _FastqLines()
        yield from self.cut(lines.starts_a_row)
        if lines.is_in_a_sequence or lines.qualities_due > 0:
            raise self.damaged(f"the record from line {self.last_row_line:,} does not end")

    def read(self, row_range: Lines) -> Iterator[Rows]:
        parse = import_extra("Bio.SeqIO.QualityIO", "sequences", "FASTQ").FastqGeneralIterator
        records = parse(io.StringIO(self.text_of(row_range).lstrip(), newline=None))
        return _batches(
            _named(title, sequence=sequence, quality=quality)
            for title, sequence, quality in records
        )
