"""A table's cells as classes and groups. They are text, unless all of them plainly count."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from decimal import Decimal

from recordmill.errors import InputError, some_of
from recordmill.formats.marks import is_literal, literal_flag
from recordmill.formats.tables import Table

# 3, or 3.0 as pandas writes it, or 3.000e+00 as NumPy does. Not the well 3E1.
_WHOLE_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?(\d+([.,]0*)?|\d\.\d+e[-+]\d+)")
_NUMPY_NUMBER = re.compile(r"-?[0-9]\.[0-9]+e[-+][0-9]{2}")
_DECIMAL = re.compile(r"\+?(-?[0-9]+)(?:[.,]([0-9]*))?")
_LEADING_ZEROS = re.compile(r"(?<![0-9.,])0+(?=[0-9])")
# Between two digits a separator matters: 1-11 is not 11-1.
_SEPARATOR = re.compile(r"(?<=[^\W\d_])[-_ ]+(?=[^\W_])|(?<=\d)[-_ ]+(?=[^\W\d_])")


def class_name(cell: str, path: str) -> str:
    if "\N{REPLACEMENT CHARACTER}" in cell:
        raise InputError(path, f"the cell '{cell}' is not UTF-8.", "Save the table as UTF-8.")
    return unicodedata.normalize("NFC", cell)


def class_order(name: str | float) -> tuple[str | float, str | float]:
    return name.casefold() if isinstance(name, str) else name, name


def are_counted(cells: Collection[str], table: Table) -> bool:
    """Tells whether the classes are whole numbers, each spelt in one way."""
    numbers = {table.as_decimal(cell) for cell in cells if _WHOLE_NUMBER.fullmatch(cell)}
    return None not in numbers and len(numbers) == len(set(cells))


def plain_spelling(name: str) -> str:
    """Returns what lookalikes share, such as P01, p1 and P_1, or 007, 7 and 7.0."""
    text = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    if _NUMPY_NUMBER.fullmatch(text):
        text = f"{Decimal(text):f}"
    number = _DECIMAL.fullmatch(text)
    if number:
        text = f"{number[1]}.{(number[2] or '').rstrip('0')}"
    return _LEADING_ZEROS.sub("", _SEPARATOR.sub("", text)).rstrip(".") or text


def lookalikes(
    names: Iterable[str], heading: str, literal_cells: Collection[str]
) -> list[list[str]]:
    """Returns the sets of names that may be one name, spelt in several ways."""
    by_spelling = defaultdict(list)
    for name in sorted(set(names)):
        if not is_literal(name, heading, literal_cells):
            by_spelling[plain_spelling(name)].append(name)
    return [alike for alike in by_spelling.values() if len(alike) > 1]


def refuse_lookalike_classes(
    names: Iterable[str], heading: str, literal_cells: Collection[str], path: str
) -> None:
    """Joining them would merge the genotypes AA and Aa, and not joining would part cat and Cat."""
    found = lookalikes(names, heading, literal_cells)
    if not found:
        return
    spellings = [" and ".join(f"'{name}'" for name in alike) for alike in found]
    flag = literal_flag("*", heading) if heading else "--literal_cells '*'"
    raise InputError(
        path,
        f"{heading or 'it'} has classes that look alike: {some_of(spellings, 10)}.",
        f"Spell each class in one way. If they differ, list all in --classes, or pass {flag}.",
    )
