"""CSV and TSV. Cells stay text here, since only all rows together tell a column's type."""

import contextlib
import csv
import io
import re
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from recordmill.errors import InputError
from recordmill.formats.columns.rows import CELLS, Rows
from recordmill.formats.containers.base import BATCH_ROWS
from recordmill.formats.containers.lines import Lines, TextContainer, as_text
from recordmill.formats.tables import SAMPLE_CHARACTERS, Line, Table, decimal_of, headings_of

ROW_LABELS = "column 1"
"""What a first column without a heading is called. pandas and R put the rows' labels there."""

_BATCH_CELLS = 1 << 19
_LEAST_SAMPLED_LINES = 5
_TOTALS = ("Total", "TOTAL", "Totals", "Grand Total", "Sum", "SUM")
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_FIELD_LIMIT_LOCK = threading.Lock()


@contextlib.contextmanager
def _with_long_cells() -> Iterator[None]:
    """The csv module has one limit for the whole process, and ours is on the row."""
    with _FIELD_LIMIT_LOCK:
        earlier = csv.field_size_limit(2**31 - 1)
        try:
            yield
        finally:
            csv.field_size_limit(earlier)


class _Layout(NamedTuple):
    delimiter: str
    names: list[str]
    headings: list[str]
    """As they stand in the file, where a pasted table may repeat them."""
    skipped_lines: int
    is_padded: bool
    """Whether spaces follow the separators, or line up the columns."""


def _is_a_number(cell: str) -> bool:
    return decimal_of(cell, True) is not None


def _is_blank(cells: list[str]) -> bool:
    """Beside empty cells, dashes are a sheet's line of units without any."""
    text = "".join(cells).strip()
    return not text or (not text.strip("- ") and not all(cells))


def _are_totals(cells: list[str]) -> bool:
    first, *others = filter(None, cells)
    return first.strip(": ") in _TOTALS and bool(others) and all(map(_is_a_number, others))


def _below_any_title(table: Table, headings: Line) -> Line:
    """A title with a separator in it passes for headings that lack one."""
    below = [line for line in table.lines if line.number > headings.number][:2]
    if all(headings.cells) or len(below) < 2:
        return headings
    is_all_words = all(cell and not _is_a_number(cell) for cell in below[0].cells)
    return below[0] if is_all_words and any(map(_is_a_number, below[1].cells)) else headings


class _Quotes:
    """Follows the lines, to tell which of them start outside of a quoted cell."""

    def __init__(self, layout: _Layout) -> None:
        cell_start = rf"(?<![^{re.escape(layout.delimiter)}])" + (" *" if layout.is_padded else "")
        other = rf'(?!{cell_start}")(?:[^" ]++|.)'
        self._is_closed = re.compile(
            rf'(?:{cell_start}"(?:[^"]++|"")*+"|{other})*+', re.S
        ).fullmatch
        self.is_open = False

    def starts_a_row(self, line: str) -> bool:
        was_open = self.is_open
        if '"' in line:
            self.is_open = not self._is_closed('"' + line if was_open else line)
        return not was_open


class Delimited(TextContainer):
    def _start(self) -> list[str]:
        lines, size = [], 0
        for line in self.lines():
            lines.append(as_text(line).rstrip("\r\n"))
            size += len(line)
            if size > SAMPLE_CHARACTERS and len(lines) >= _LEAST_SAMPLED_LINES:
                break
        return lines

    def _layout(self) -> _Layout:
        lines, wanted = self._start(), self.reading.columns

        def fit(table: Table) -> int:
            cells = headings_of(table, wanted).cells if table.lines else []
            return len(set(map(str.casefold, cells)) & set(map(str.casefold, wanted)))

        with _with_long_cells():
            table = Table.of_text(self.path, "\n".join(lines), fit, "\t;,|")
        line = _below_any_title(table, headings_of(table, wanted))
        headings, has_a_title = line.cells, line.number > table.lines[0].number
        raw = re.sub('"[^"]*"', "x", lines[line.number - 1])
        is_padded = f"{table.delimiter} " in raw or f" {table.delimiter}" in raw
        is_counted = headings[-1] == str(len(headings) - 1 - (not headings[0])) != "0"
        if all(map(_is_a_number, filter(None, headings))) and not is_counted:
            if has_a_title:
                reason = f"line {line.number:,} has numbers, where its headings should be."
                raise InputError(self.path, reason, "Put one line of headings above the rows.")
            self.notes.append(f"{self.path} has no headings, so its columns are numbered.")
            names = [f"column {at + 1}" for at in range(len(headings))]
            return _Layout(table.delimiter, names, [], 0, is_padded)
        if has_a_title:
            self.notes.append(f"The lines above line {line.number:,} of {self.path} are a title.")
        below = [each for each in table.lines if each.number >= line.number]
        width = max(
            at for each in below[:-1] or below for at, cell in enumerate(each.cells) if cell
        )
        # NumPy writes its headings as a comment.
        cells = [headings[0].removeprefix("# "), *headings[1 : width + 1]]
        names = [cell or f"column {at + 1}" for at, cell in enumerate(cells)]
        twice = [name for name, count in Counter(names).items() if count > 1]
        if twice:
            raise InputError(self.path, f"two columns are headed '{twice[0]}'.", "Rename one.")
        if "\N{REPLACEMENT CHARACTER}" in "".join(names):
            raise InputError(self.path, "its headings are not UTF-8.", "Save it as UTF-8.")
        return _Layout(table.delimiter, names, headings, line.number, is_padded)

    def ranges(self) -> Iterator[tuple[Lines, _Layout]]:
        layout = self._layout()
        quotes = _Quotes(layout)
        yield from (
            (lines, layout) for lines in self.cut(quotes.starts_a_row, layout.skipped_lines)
        )
        if quotes.is_open:
            raise self.damaged(f"a quote on line {self.last_row_line:,} is never closed")

    def _batch(
        self, reader: Any, layout: _Layout, lines: Lines, is_utf8: bool, totals_line: int
    ) -> Rows:
        width, faults = len(layout.names), dict[int, str]()
        table: list[list[str]] = []
        while len(table) < min(_BATCH_CELLS // width + 1, BATCH_ROWS):
            number, fault = lines.first_line + reader.line_num, ""
            try:
                cells = next(reader)
            except StopIteration:
                break
            except csv.Error:
                cells, fault = [], "has a quote out of place"
            if layout.is_padded:
                cells = [cell.strip() for cell in cells]
            if not fault and (cells == layout.headings or _is_blank(cells)):
                continue
            if not fault and reader.line_num == totals_line and _are_totals(cells):
                fault = "looks like a sheet's totals. Delete it, or give it another first cell"
            if not fault and (len(cells) < width or any(cells[width:])):
                fault = f"has {len(cells):,} cells, and there are {width:,} headings"
            if not fault and not is_utf8 and _NOT_UTF8.search("".join(cells)):
                fault = "is not UTF-8 text"
            if fault:
                faults[len(table)], cells = f"line {number:,} {fault}.", [""] * width
            table.append(cells)
        columns = {
            name: pa.array([cell or None for cell in cells], pa.large_string())
            for name, cells in zip(layout.names, zip(*table, strict=False), strict=False)
            if self.wants(name)
        }
        return Rows(columns, len(table), faults, dict.fromkeys(columns, CELLS))

    def read(self, row_range: tuple[Lines, _Layout]) -> Iterator[Rows]:
        lines, layout = row_range
        text = self.text_of(lines)
        last_line = text[max(text.rfind("\n"), text.rfind("\r")) + 1 :]
        is_short = last_line.count(layout.delimiter) < len(layout.names) - 1
        if last_line.strip() and is_short and '"' not in last_line:
            raise self.damaged("it ends within a row")
        reader = csv.reader(
            io.StringIO(text, newline=""),
            delimiter=layout.delimiter,
            skipinitialspace=layout.is_padded,
            strict=not layout.is_padded,
        )
        is_utf8 = text.isascii() or not _NOT_UTF8.search(text)
        # Only the file's last line may be one.
        totals_line = (
            text.rstrip(f"\r\n {layout.delimiter}").count("\n") + 1 if lines.is_last else 0
        )
        while True:
            with _with_long_cells():
                rows = self._batch(reader, layout, lines, is_utf8, totals_line)
            if not rows.count:
                return
            yield rows
