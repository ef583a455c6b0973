"""Small tables as people and spreadsheets save them."""

import csv
import functools
import io
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from recordmill.errors import InputError, did_you_mean
from recordmill.formats.text import is_number, read_text

_DELIMITERS = "\t;,| "
_WORKBOOKS = (".xlsx", ".xlsm", ".ods", ".numbers")
SAMPLE_CHARACTERS = 1 << 16
_MOST_TITLES = 50
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class Line(NamedTuple):
    number: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def _lines(text: str, delimiter: str) -> list[Line]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    lines = (Line(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [line for line in lines if any(line.cells)]


def _evenness(text: str, delimiter: str) -> float:
    """Returns the share of lines that the delimiter cuts into the usual number of cells."""
    widths = Counter(len(line.cells) for line in _lines(text[:SAMPLE_CHARACTERS], delimiter))
    return max((count / widths.total() for width, count in widths.items() if width > 1), default=0)


def refuse_workbook(path: str) -> None:
    if path.lower().endswith(_WORKBOOKS):
        raise InputError(path, "it is a workbook.", "Save its sheet as CSV, in UTF-8.")


def has_a_decimal_comma(cell: str) -> bool:
    """Tells whether it is a number whose comma cannot stand for thousands."""
    return bool(_DECIMAL_COMMA.fullmatch(cell)) and not _THOUSANDS.fullmatch(cell)


def decimal_of(cell: str, has_decimal_commas: bool) -> Decimal | None:
    """Returns a cell's number with all of its digits, which a float may not hold."""
    cell = unicodedata.normalize("NFKC", cell)
    # With both marks there is no doubt which of them groups the thousands.
    grouped = re.fullmatch(r"([-+]?\d{1,3}([ ,.])\d{3}(?:\2\d{3})*)(?!\2)[.,](\d+)", cell)
    if grouped:
        cell = f"{grouped[1].replace(grouped[2], '')}.{grouped[3]}"
    if has_decimal_commas and _DECIMAL_COMMA.fullmatch(cell):
        cell = cell.replace(",", ".")
    cell = cell.replace("\N{MINUS SIGN}", "-")
    if not is_number(cell) or not math.isfinite(float(cell)):
        return None
    # Decimal refuses an exponent of 19 digits, of which a float makes zero.
    return Decimal(cell) if float(cell) else Decimal(0)


@dataclass(frozen=True)
class Table:
    path: str
    delimiter: str
    lines: list[Line]
    """All that are not empty, titles and headings included."""

    @classmethod
    def read(cls, path: str, max_text_mb: int, fit: Callable[["Table"], int]) -> "Table":
        """`fit` counts what a reading of the table's start has of what the caller looks for.

        A mark may be in every row and still be part of the cells, as in `a.png,cat;dog`.
        """
        refuse_workbook(path)
        return cls.of_text(path, read_text(path, max_text_mb), fit)

    @classmethod
    def of_text(
        cls, path: str, text: str, fit: Callable[["Table"], int], delimiters: str = _DELIMITERS
    ) -> "Table":
        try:
            evenness = {each: _evenness(text, each) for each in delimiters}
            even = [each for each in delimiters if evenness[each] >= 0.6 * max(evenness.values())]
            # Of equals the first, the rarer mark: a semicolon table may have a comma in every row.
            sample = text[:SAMPLE_CHARACTERS]
            delimiter = max(even, key=lambda each: fit(cls(path, each, _lines(sample, each))))
            lines = _lines(text, delimiter)
        except csv.Error as error:
            raise InputError(path, f"it is not a table: {error}.", "Check its quotes.") from error
        if not lines:
            raise InputError(path, "it is empty.", "Export it again.")
        return cls(path, delimiter, lines)

    @functools.cached_property
    def has_stray_bytes(self) -> bool:
        return any(
            "\N{REPLACEMENT CHARACTER}" in each for line in self.lines for each in line.cells
        )

    @functools.cached_property
    def _has_decimal_commas(self) -> bool:
        """1,250 alone may be over a thousand. Another cell, such as 0,5, has to settle it."""
        return any(has_a_decimal_comma(cell) for line in self.lines for cell in line.cells)

    def as_decimal(self, cell: str) -> Decimal | None:
        return decimal_of(cell, self._has_decimal_commas)

    def as_number(self, cell: str) -> float | None:
        number = self.as_decimal(cell)
        return None if number is None else float(number)

    def number(self, line: Line, column: int, hint: str = "") -> float:
        number = self.as_number(line.cell(column))
        if number is None:
            reason = (
                f"line {line.number:,}, column {column + 1} is '{line.cell(column)[:40]}', not "
                "a number."
            )
            raise InputError(
                self.path,
                reason,
                "Give a plain number, with a decimal point and no units or other marks." + hint,
            )
        return number

    def column(self, headings: Line, name: str) -> int:
        if headings.cells.count(name) == 1:
            return headings.cells.index(name)
        folded = [cell.casefold() for cell in headings.cells]
        if folded.count(name.casefold()) != 1:
            reason = f"it has no one column '{name}'. Its headings are {', '.join(headings.cells)}."
            raise InputError(self.path, reason, did_you_mean(name, folded).strip() or "Name one.")
        return folded.index(name.casefold())


def headings_of(table: Table, wanted: Collection[str]) -> Line:
    """Returns the first line that has the wanted headings, and is too full to be a title."""
    start, folded = table.lines[:_MOST_TITLES], {name.casefold() for name in wanted}
    widest = max(sum(map(bool, line.cells)) for line in start)

    def fit(line: Line) -> tuple[int, bool]:
        is_full = sum(map(bool, line.cells)) >= max(widest - 1, min(widest, 2))
        return len(folded.intersection(map(str.casefold, line.cells))), is_full

    found = max(start, key=fit)
    below = [line.cells for line in start if line.number > found.number]
    # R leaves out the heading of the first column.
    lacks_one = below and all(len(cells) == len(found.cells) + 1 and cells[-1] for cells in below)
    return found._replace(cells=["", *found.cells]) if lacks_one else found
