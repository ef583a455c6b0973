"""What the containers of text share: they are cut into ranges where a row starts."""

import codecs
import io
from collections.abc import Callable, Iterator
from typing import NamedTuple

from recordmill.errors import InputError
from recordmill.formats.containers.base import RANGE_BYTES, Container, inflated, range_bytes
from recordmill.formats.files import kept_open
from recordmill.formats.tfrecord.scan import check_expansion

# It has a character for each byte, so that lengths are offsets.
_BYTE_FOR_BYTE = "latin-1"
_BOM = codecs.BOM_UTF8.decode(_BYTE_FOR_BYTE)


class Lines(NamedTuple):
    """A range. Its offsets are into the inflated text."""

    start: int
    stop: int
    first_line: int
    is_last: bool


def as_text(line: str) -> str:
    """Takes a line as `TextContainer.lines` gives it."""
    return line.encode(_BYTE_FOR_BYTE).decode("utf-8-sig", "replace")


class TextContainer(Container):
    """A gzip file cannot be entered in its middle, so each worker inflates up to its range."""

    def lines(self) -> Iterator[str]:
        """Yields them with their ends, and with a character for each byte."""
        most, offset, checked = self.reading.max_row_mb * 10**6, 0, 0
        with inflated(self.path) as (content, stored):
            text = io.TextIOWrapper(content, _BYTE_FOR_BYTE, newline="")
            while line := text.readline(most + 1):
                if not offset and "\0" in line[:4096]:
                    reason = "it is UTF-16 or binary, not UTF-8 text."
                    raise InputError(self.path, reason, "Save it as UTF-8.")
                offset += len(line)
                if offset - checked > min(most, RANGE_BYTES):
                    self.check_row_bytes(len(line), "a line")
                    check_expansion(self.path, offset, stored.tell(), self.reading.max_expansion)
                    checked = offset
                yield line

    def cut(self, starts_a_row: Callable[[str], bool], skipped_lines: int = 0) -> Iterator[Lines]:
        """`starts_a_row` is given each line in turn, after those that are skipped."""
        step, most = range_bytes(self.size), self.reading.max_row_mb * 10**6
        start = row_start = offset = 0
        first_line = row_line = skipped_lines + 1
        for number, line in enumerate(self.lines(), 1):
            if number == 1 and line.startswith(_BOM):
                start = offset = len(_BOM)
                line = line.removeprefix(_BOM)
            if number <= skipped_lines:
                start = row_start = offset + len(line)
            elif starts_a_row(line):
                row_start, row_line = offset, number
                if offset - start >= step:
                    yield Lines(start, offset, first_line, False)
                    start, first_line = offset, number
            elif offset - row_start > most:
                self.check_row_bytes(offset - row_start, f"the row from line {row_line:,}")
            offset += len(line)
        self.last_row_line = row_line
        if offset > start:
            yield Lines(start, offset, first_line, True)

    def text_of(self, lines: Lines) -> str:
        """Bytes that are not UTF-8 become lone surrogates, which make their row a fault."""
        with kept_open(inflated, self.path) as (content, _):
            content.seek(lines.start)
            return content.read(lines.stop - lines.start).decode(errors="surrogateescape")
