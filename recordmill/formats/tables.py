"""Small tables as people and spreadsheets save them."""

import csv
import functools
import io
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from recordmill.errors import InputError, did_you_mean
from recordmill.formats.text import is_number, read_text

_DELIMITERS = ("\t", ";", ",", "|", " ")
_WORKBOOKS = (".xlsx", ".xlsm", ".ods", ".numbers")
_SAMPLE_CHARACTERS = 1 << 16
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
    widths = Counter(len(line.cells) for line in _lines(text[:_SAMPLE_CHARACTERS], delimiter))
    return max((count / widths.total() for width, count in widths.items() if width > 1), default=0)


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
        if path.lower().endswith(_WORKBOOKS):
            raise InputError(path, "it is a workbook.", "Save its sheet as CSV, in UTF-8.")
        text = read_text(path, max_text_mb)
        try:
            evenness = {each: _evenness(text, each) for each in _DELIMITERS}
            even = [each for each in _DELIMITERS if evenness[each] >= 0.6 * max(evenness.values())]
            # Of equals the first, the rarer mark: a semicolon table may have a comma in every row.
            sample = text[:_SAMPLE_CHARACTERS]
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
        cells = (cell for line in self.lines for cell in line.cells)
        return any(
            _DECIMAL_COMMA.fullmatch(cell) and not _THOUSANDS.fullmatch(cell) for cell in cells
        )

    def as_decimal(self, cell: str) -> Decimal | None:
        """Returns a cell's number with all of its digits, which a float may not hold."""
        cell = unicodedata.normalize("NFKC", cell)
        # With both marks there is no doubt which of them groups the thousands.
        grouped = re.fullmatch(r"([-+]?\d{1,3}([ ,.])\d{3}(?:\2\d{3})*)(?!\2)[.,](\d+)", cell)
        if grouped:
            cell = f"{grouped[1].replace(grouped[2], '')}.{grouped[3]}"
        if _DECIMAL_COMMA.fullmatch(cell) and self._has_decimal_commas:
            cell = cell.replace(",", ".")
        cell = cell.replace("\N{MINUS SIGN}", "-")
        if not is_number(cell) or not math.isfinite(float(cell)):
            return None
        # Decimal refuses an exponent of 19 digits, of which a float makes zero.
        return Decimal(cell) if float(cell) else Decimal(0)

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
