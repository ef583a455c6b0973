"""Picking records by what the version's table says of their inputs."""

import re
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import RecordmillError, did_you_mean, some_of
from recordmill.reading.choice.table import Column, Table

Row = Mapping[str, Any]
Where = Mapping[str, Any] | Callable[[Row], object]
_LISTED = 20
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")


def cell_matches(cell: Any, wanted: Any) -> bool:
    """Cells are text, and 7 matches the cells 7, 7.0 and 007."""
    if isinstance(wanted, bool | np.bool_):
        return str(cell).casefold() in (str(wanted).casefold(), str(int(wanted)))
    if isinstance(wanted, int | float | np.number) and isinstance(cell, str):
        # As decimals, since a float cannot tell long ids apart.
        return bool(_NUMBER.fullmatch(cell)) and Decimal(cell) == Decimal(str(wanted))
    return bool(cell == wanted) or str(cell) == wanted or (wanted is None and cell == "")


def listed(values: Iterable[Any]) -> str:
    return some_of(sorted(map(repr, values)), _LISTED)


def _no_column(name: str, table: Table) -> RecordmillError:
    return RecordmillError(
        f"where: {table.place} has no column '{name}'. It has {', '.join(table.headings)}."
        + did_you_mean(name, table.headings)
    )


def _test_for(wanted: Any) -> Callable[[Any], bool]:
    if callable(wanted):
        return lambda cell: bool(wanted(cell))
    values = (
        list(wanted) if isinstance(wanted, Iterable) and not isinstance(wanted, str) else [wanted]
    )
    # A list of names may be as long as the dataset.
    texts = {each for each in values if isinstance(each, str)}
    others = [each for each in values if not isinstance(each, str)]
    return lambda cell: str(cell) in texts or any(cell_matches(cell, each) for each in others)


def _by_values(where: Mapping[str, Any], table: Table) -> NDArray[np.bool_]:
    tests, found = [], []
    for name, wanted in where.items():
        heading = table.heading(name)
        if not heading:
            raise _no_column(name, table)
        column = table.column(heading)
        tests.append(np.array(list(map(_test_for(wanted), column.values)), bool)[column.codes])
        found.append((heading, column))
    is_picked: NDArray[np.bool_] = np.logical_and.reduce(tests)
    if not is_picked.any():
        held = "; ".join(f"{name} has {listed(column.present())}" for name, column in found)
        raise RecordmillError(f"where picks no record of {table.place}. There, {held}.")
    return is_picked


def _by_function(where: Callable[[Row], object], table: Table) -> NDArray[np.bool_]:
    headings = table.headings

    def verdicts(columns: Mapping[str, Callable[[], Column]]) -> Column:
        own = [columns[name]() for name in headings]
        lines = zip(*(map(e.values.__getitem__, e.codes) for e in own), strict=True)
        try:
            return Column.of(bool(where(dict(zip(headings, e, strict=True)))) for e in lines)
        except KeyError as error:
            raise _no_column(str(error.args[0]), table) from error

    found = table.by_record(verdicts)
    is_picked: NDArray[np.bool_] = np.array(found.values, bool)[found.codes]
    if not is_picked.any():
        first = {name: table.column(name).at([0]).present()[0] for name in headings}
        raise RecordmillError(f"where picks no record of {table.place}. Its first row is {first}.")
    return is_picked


def picked_numbers(where: Where, table: Table) -> NDArray[Any]:
    """Returns the numbers of the records, in their order."""
    table.require("where")
    is_picked = _by_function(where, table) if callable(where) else _by_values(where, table)
    return np.flatnonzero(is_picked).astype(np.min_scalar_type(len(is_picked)))
