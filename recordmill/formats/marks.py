"""The marks that programs and people put into a table's cell that has no value."""

import re
from collections.abc import Collection

# What pandas, R, NumPy, C's printf, databases and LibreOffice write.
_WORD = re.compile(
    r"n/?a|n\.a\.?|na_(character|integer|real)_|nat|none|null|\\n|[-+]?nan(\(ind\))?"
    r"|-?1\.#(ind|qnan)0*|err:\d{3}",
    re.IGNORECASE,
)
# MATLAB, ArcGIS, database clients and pivot tables put their word in brackets.
_BRACKETED = re.compile(r"[<(\[](n/?a|none|null|missing|undefined|blank|empty)[>)\]]")
# Excel's error values are in the language of its menus. All but these end in ! or ?.
_NOT_AVAILABLE = (
    *("N/A N/A", "N/A", "NA", "NV", "N/D", "N/B", "N/V", "I/T", "YOK", "HIÁNYZIK"),
    *("Н/Д", "Δ/Υ", "NENÍ_K_DISPOZICI", "NEDOSTUPNÝ", "NEDOSTUPNÉ", "GETTING_DATA"),  # noqa: RUF001
)
ERROR_VALUE = re.compile(rf"#({'|'.join(_NOT_AVAILABLE)}|[\w/.¡¿]+[!?])", re.IGNORECASE)
_DASH = re.compile(r"[-\N{EN DASH}\N{EM DASH}\N{MINUS SIGN}]+")
# The point is what SAS and Stata write, and ### what Excel shows in a column that is too narrow.
_SIGN = re.compile(r"\?+|\.|#{3,}")
_ANY_MARK = re.compile(
    "|".join(each.pattern for each in (_WORD, _BRACKETED, ERROR_VALUE, _DASH, _SIGN)), re.IGNORECASE
)
_POSITIVE_RESULT = re.compile(r"\d?\++|\+/-|±")
_WHOLE_COLUMN = "*"


def is_missing(cell: str) -> bool:
    """Judges a cell where a number belongs. For text, `marks_in` heeds the rest of the column."""
    return not cell or _ANY_MARK.fullmatch(cell) is not None


def is_literal(cell: str, heading: str, literal_cells: Collection[str]) -> bool:
    """Tells whether `--literal_cells` names this cell."""
    for entry in literal_cells:
        column, _, spelling = entry.rpartition("=")
        is_here = not column or column.casefold() == heading.casefold()
        if entry == cell or (is_here and spelling in (cell, _WHOLE_COLUMN)):
            return True
    return False


def marks_in(cells: Collection[str], heading: str, literal_cells: Collection[str]) -> set[str]:
    """Returns those of a column's distinct cells that count as empty, the empty one included."""
    marks = {cell for cell in cells if is_missing(cell)}
    if any(map(_DASH.fullmatch, marks)) and any(map(_POSITIVE_RESULT.fullmatch, cells)):
        # Beside +, a dash is a test's result or a strand.
        marks = {mark for mark in marks if not _DASH.fullmatch(mark)}
    return {""} | {mark for mark in marks if not is_literal(mark, heading, literal_cells)}


def literal_flag(cell: str, heading: str) -> str:
    """Returns the flag that makes this cell a value, as a shell takes it."""
    return f"--literal_cells '{heading}={cell}'"
