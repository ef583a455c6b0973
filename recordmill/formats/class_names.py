"""A table's cells as classes. They are text, unless all of them plainly count."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator

from recordmill.errors import InputError, some_of
from recordmill.formats.tables import Table, is_missing

# 3, or 3.0 as pandas writes it, or 3.000e+00 as NumPy does. Not the well 3E1.
_WHOLE_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?(\d+([.,]0*)?|\d\.\d+e[-+]\d+)")


def class_name(cell: str, path: str) -> str:
    if "\N{REPLACEMENT CHARACTER}" in cell:
        raise InputError(path, f"the cell '{cell}' is not UTF-8.", "Save the table as UTF-8.")
    return unicodedata.normalize("NFC", cell)


def class_order(name: str | float) -> tuple[str | float, str | float]:
    return name.casefold() if isinstance(name, str) else name, name


def marks_of_no_value(cells: Collection[str], table: Table, *, are_classes: bool) -> set[str]:
    """NA is no number, but may be a region, and - beside + is a test's result."""
    marks = set(filter(is_missing, cells))
    others = set(cells) - marks
    if others and all(table.as_number(cell) is not None for cell in others):
        return marks
    if any(not cell.strip("+") for cell in others):
        marks = {mark for mark in marks if mark.strip("-") or not mark}
    return marks & {""} if are_classes else marks


def are_counted(cells: Collection[str], table: Table) -> bool:
    """Tells whether the classes are whole numbers, each spelt in one way."""
    numbers = {table.as_number(cell) for cell in cells if _WHOLE_NUMBER.fullmatch(cell)}
    return None not in numbers and len(numbers) == len(set(cells))


def lookalike_notes(
    heading: str, names: Collection[str], table: Table, noun: str = "class"
) -> Iterator[str]:
    alike = defaultdict(list)
    for name in sorted(set(names)):
        number = table.as_number(name)
        folded = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
        alike[folded if number is None else number].append(f"'{name}'")
    if groups := [" and ".join(group) for group in alike.values() if len(group) > 1]:
        yield (
            f"In {heading}, each of these spellings is a {noun} of its own: "
            f"{some_of(groups, 10)}. If "
            f"they are one {noun}, spell them alike in {table.path}."
        )
    if marks := sorted({f"'{name}'" for name in names if is_missing(name) and name.strip("-")}):
        yield (
            f"In {heading}, {some_of(marks)} counts as a {noun}. If it means no value, empty those "
            "cells."
        )
