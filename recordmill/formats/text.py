"""Text files as people save them."""

import gzip
import io
import re
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill import storage
from recordmill.errors import InputError
from recordmill.formats.files import read_input
from recordmill.formats.marks import ERROR_VALUE, is_missing

_CELL = re.compile(r'[^\s,;|"]+')
# Numbers that something other than a comma separates, or a quoted number with a comma inside.
_NOT_COMMA_SEPARATED = re.compile(r'\d"?[ \t;|]+"?[-+]?\d|"-?\d+,\d')
_GAP = re.compile(r"(^|[,;|])[ \t]*[,;|]")


def _room_for(numbers: int) -> int:
    return 100 * numbers + 10**7


def read_utf8(path: str, max_text_mb: int, numbers: int | None = None) -> bytes:
    """Returns a text file's bytes, inflating a .gz file.

    A file that should hold so many `numbers` is refused at once if it is far too long for that.
    """
    most = max_text_mb * 10**6
    is_counted = numbers is not None and _room_for(numbers) < most
    if is_counted:
        most = _room_for(numbers or 0)
    file = storage.stat(path)
    data = None if file and file.size > most else read_input(path)
    if data is not None and path.lower().endswith(".gz"):
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(most + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(
                path, f"its gzip data is damaged ({error}).", "Copy it again."
            ) from error
    if data is None or len(data) > most:
        if is_counted:
            reason = (
                f"it holds over {most / 1e6:,.0f} MB of text, where {numbers:,} numbers belong."
            )
            raise InputError(path, reason, "Check that it is the right file.")
        reason = f"it holds over {max_text_mb:,} MB of text."
        raise InputError(path, reason, "If you trust the file, raise --max_text_mb.")
    if b"\0" in data[:4096]:
        raise InputError(path, "it is UTF-16 or binary, not UTF-8 text.", "Save it as UTF-8.")
    return data


def read_text(path: str, max_text_mb: int, numbers: int | None = None) -> str:
    """As `read_utf8`. Lines end in a line feed alone."""
    data = read_utf8(path, max_text_mb, numbers)
    # A stray byte in a title or a comment does no harm, and anywhere else fails a later check.
    return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", "replace").read()


def read_xml_text(path: str, max_text_mb: int) -> str:
    """Entities could swell it without limit, or stand for other files."""
    text = read_text(path, max_text_mb)
    if "<!ENTITY" in text:
        reason = "it defines XML entities, as no viewer's file does."
        raise InputError(path, reason, "Export it again.")
    return text.lstrip()


def is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return cell.isascii() and "_" not in cell


def _uncommented(line: str) -> str:
    """Excel's error values, such as #N/A and #DIV/0!, are cells and begin no comment."""
    start = line.find("#")
    if start < 0:
        return line
    error = ERROR_VALUE.match(line, start)
    is_cell = error and error[0].isupper() and not line[error.end() : error.end() + 1].isalnum()
    return line if is_cell else line[:start]


def _is_data(line: str) -> bool:
    """A first row that lacks values must not pass for a title."""
    cells = _CELL.findall(_uncommented(line[:1000]))
    numbers = sum(map(is_number, cells))
    # Dashes and other signs may well adorn a title.
    marks = sum(
        is_missing(cell) and cell.lower() != cell.upper() for cell in cells if not is_number(cell)
    )
    return 2 * numbers > len(cells) - marks


def _check_gaps(lines: list[str], path: str, first_line: int) -> None:
    """A column may be empty. A gap elsewhere would shift the rest of its row."""
    if not any(_GAP.search(line) for line in lines if "," in line or ";" in line or "|" in line):
        return
    first_row = None
    for number, line in enumerate(lines, first_line):
        filled = [at for at, cell in enumerate(re.split("[,;|]", line)) if cell.strip(' \t"')]
        first_row = first_row or filled
        if filled and filled != first_row:
            reason = f"line {number:,} and the first row have their numbers in different columns."
            raise InputError(path, reason, "Put a number into each empty cell.")


def _fault(lines: list[str], first_line: int) -> str:
    width = None
    for number, line in enumerate(lines, first_line):
        cells = line.split()
        odd = next((cell for cell in cells if not is_number(cell)), None)
        if odd:
            return f"line {number:,} has '{odd[:40]}', which is not a number"
        if cells and len(cells) != (width := width or len(cells)):
            return f"line {number:,} has {len(cells):,} numbers, but the first row has {width:,}"
    return "it is not a table of numbers"


def parse_numbers(
    lines: list[str], path: str, *, first_line: int = 1, dtype: Any = np.float64
) -> NDArray[Any]:
    """Returns a 2-D table of finite numbers.

    Blanks, commas, semicolons or bars separate them. Titles above and # comments are passed over.
    """
    titles = next((number for number, line in enumerate(lines) if _is_data(line)), None)
    if titles is None:
        raise InputError(path, "it has no row of numbers.", "Export it again.")
    lines = [_uncommented(line) for line in lines[titles:]]
    has_decimal_commas = _NOT_COMMA_SEPARATED.search(lines[0]) and not any(
        "." in line for line in lines
    )
    if has_decimal_commas:
        lines = [line.replace(",", ".") for line in lines]
    _check_gaps(lines, path, first_line + titles)
    for separator in ',;|"':
        lines = [line.replace(separator, " ") for line in lines]
    try:
        table = np.loadtxt(lines, dtype, comments=None, ndmin=2)
    except ValueError as error:
        reason = _fault(lines, first_line + titles) + "."
        raise InputError(path, reason, "Mend it, or export it again.") from error
    if not np.isfinite(table).all():
        row, column = np.argwhere(~np.isfinite(table))[0] + 1
        reason = f"row {row:,}, column {column:,} is NaN or infinite."
        raise InputError(path, reason, "Compute it again, or put a number there.")
    return table
