"""The columns of a table without types: whether their cells are numbers, and those numbers."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recordmill.formats.columns.arrow import Coded, as_arrow, as_numpy, nulls_of
from recordmill.formats.marks import is_missing
from recordmill.formats.tables import decimal_of, has_a_decimal_comma

# With a leading zero it is a code, such as 007.
_SHORT_WHOLE = r"^-?(0|[1-9][0-9]{0,14})$"
_FRACTION = r"^-?(0|[1-9][0-9]*)(\.[0-9]+([eE][-+]?[0-9]{1,2})?|[eE][-+]?[0-9]{1,2})$"
_GROUPED_BY_A_POINT = r"^-?[1-9][0-9]{0,2}\.[0-9]{3}$"
_CODE = re.compile(r"[-+]?0\d")
_WHOLE = re.compile(r"[-+\N{MINUS SIGN}]?[0-9]+")
_INFINITE = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE)
_LONGEST_NUMBER = 400
_TRUTHS = {"true": True, "false": False}

WHOLE, HUGE, FRACTION, COMMA, TRUTH, MARK, TEXT = range(7)
# Such as 1,250 and 1.250, which are thousands or not as the rest of the table says.
DOUBTFUL_COMMA, DOUBTFUL_POINT = 7, 8


def _kind_of(cell: str) -> int:
    if is_missing(cell):
        return MARK
    if cell.lower() in _TRUTHS:
        return TRUTH
    if _INFINITE.fullmatch(cell):
        return FRACTION
    number = None if _CODE.match(cell) or len(cell) > _LONGEST_NUMBER else decimal_of(cell, True)
    if number is None:
        return TEXT
    if _WHOLE.fullmatch(cell):
        return WHOLE if -(2**63) <= number < 2**63 else HUGE if 0 <= number < 2**64 else TEXT
    if has_a_decimal_comma(cell):
        return COMMA
    return DOUBTFUL_COMMA if decimal_of(cell, False) is None else FRACTION


def _matches(cells: Any, pattern: str) -> NDArray[np.bool_]:
    return as_numpy(pc.match_substring_regex(cells, pattern))


def _by_distinct(cells: Any, judge: Callable[[str], Any], dtype: Any) -> NDArray[Any]:
    return Coded.of(cells.dictionary_encode()).mapped(judge, dtype)


def _kinds(cells: Any) -> tuple[NDArray[np.int8], NDArray[np.bool_]]:
    """Returns each cell's kind, and whether it is a plain number that Arrow reads rightly."""
    kinds = np.full(len(cells), MARK, np.int8)
    is_plain = _matches(cells, _SHORT_WHOLE)
    kinds[is_plain] = WHOLE
    if not is_plain.all():
        is_a_fraction = _matches(cells, _FRACTION)
        kinds[is_a_fraction] = FRACTION
        kinds[_matches(cells, _GROUPED_BY_A_POINT)] = DOUBTFUL_POINT
        is_plain = is_plain | is_a_fraction
    others = np.flatnonzero(~is_plain & ~nulls_of(cells))
    kinds[others] = _by_distinct(cells.take(as_arrow(others)), _kind_of, np.int8)
    return kinds, is_plain


@dataclass
class CellCounts:
    """How many of a column's cells are of each kind."""

    kinds: Counter[int] = field(default_factory=Counter)
    examples: dict[int, str] = field(default_factory=dict)

    @classmethod
    def of(cls, cells: Any) -> "CellCounts":
        kinds, _ = _kinds(pc.utf8_trim_whitespace(cells))
        present, firsts, counts = np.unique(kinds, return_index=True, return_counts=True)
        examples = [(cells[first].as_py() or "")[:40] for first in firsts.tolist()]
        return cls(
            Counter(dict(zip(present.tolist(), counts.tolist(), strict=True))),
            dict(zip(present.tolist(), examples, strict=True)),
        )

    def __add__(self, other: "CellCounts") -> "CellCounts":
        return CellCounts(self.kinds + other.kinds, other.examples | self.examples)

    def _odd_kinds(self, has_decimal_commas: bool) -> list[int]:
        """Those that keep it from being a column of numbers."""
        doubtful = DOUBTFUL_COMMA
        if has_decimal_commas and not self.kinds[FRACTION]:
            doubtful = DOUBTFUL_POINT
        return [kind for kind in (TEXT, TRUTH, doubtful) if self.kinds[kind]]

    def odd_cell(self, has_decimal_commas: bool) -> str | None:
        """Returns one of the few that are no numbers, or one that could be two different ones."""
        odd = self._odd_kinds(has_decimal_commas)
        words = self.kinds[TEXT] + self.kinds[TRUTH]
        is_mostly_numbers = 2 * words < self.kinds.total() - self.kinds[MARK]
        return self.examples[odd[0]] if odd and is_mostly_numbers else None

    @property
    def number_type(self) -> str:
        """The type that holds those of its cells that are numbers."""
        if self.kinds.keys() & {FRACTION, COMMA, DOUBTFUL_COMMA, DOUBTFUL_POINT}:
            return "float64"
        return "uint64" if self.kinds[HUGE] else "int64"

    def dtype(self, has_decimal_commas: bool) -> str:
        present = self.kinds.keys() - {MARK}
        if present == {TRUTH}:
            return "bool"
        return "text" if not present or self._odd_kinds(has_decimal_commas) else self.number_type


def _value_of(cell: str, dtype: np.dtype[Any], has_decimal_commas: bool) -> Any:
    """Returns None unless the type holds the cell's value. A fraction may be rounded to it."""
    if dtype.kind == "b":
        return (_TRUTHS | {"0": False, "1": True}).get(cell.lower())
    if _INFINITE.fullmatch(cell):
        return float(cell) if dtype.kind == "f" else None
    number = decimal_of(cell, has_decimal_commas) if len(cell) <= _LONGEST_NUMBER else None
    if number is None:
        return None
    if dtype.kind == "f":
        is_rounded = _WHOLE.fullmatch(cell) and int(float(number)) != number
        return None if is_rounded else float(number)
    limits = np.iinfo(dtype)
    return int(number) if number == int(number) and limits.min <= number <= limits.max else None


def parse_cells(
    cells: Any, dtype_name: str, has_decimal_commas: bool
) -> tuple[Any, NDArray[np.bool_]]:
    """Returns the numbers, with a null for each mark such as NA, and which cells are neither."""
    cells, dtype = pc.utf8_trim_whitespace(cells), np.dtype(dtype_name)
    kinds, is_plain = _kinds(cells)
    values, is_unfit = np.zeros(len(cells), dtype), np.zeros(len(cells), bool)
    wide = np.float64 if dtype.kind == "f" else np.int64
    if dtype.kind != "f":
        is_plain = (kinds == WHOLE) & is_plain & (dtype.kind != "b")
    numbers = as_numpy(cells.filter(as_arrow(is_plain)).cast(pa.from_numpy_dtype(wide)))
    with np.errstate(over="ignore"):
        values[is_plain] = numbers
    is_rounded = values[is_plain] != numbers
    is_unfit[is_plain] = is_rounded & ((kinds[is_plain] == WHOLE) | np.isinf(values[is_plain]))
    others = np.flatnonzero(~is_plain & (kinds != MARK))
    parsed = _by_distinct(
        cells.take(as_arrow(others)),
        lambda cell: _value_of(cell, dtype, has_decimal_commas),
        object,
    )
    has_a_value = np.array([each is not None for each in parsed], bool)
    values[others[has_a_value]] = parsed[has_a_value]
    is_unfit[others[~has_a_value]] = True
    return pa.array(values, mask=(kinds == MARK) | is_unfit), is_unfit
