"""A row of labels for each input, from its folder, an array or a table."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError, UsageError
from recordmill.formats import images
from recordmill.formats.class_names import (
    are_counted,
    class_name,
    class_order,
    refuse_lookalike_classes,
)
from recordmill.formats.float_labels import FIRST_ROUNDED_INTEGER, as_float32, check_integers
from recordmill.formats.marks import literal_flag, marks_in
from recordmill.formats.stacks import Stack
from recordmill.formats.tables import Line, Table
from recordmill.inputs.name_column import rows_by_input
from recordmill.inputs.samples import numbered_classes
from recordmill.schemas.pyramids import PyramidsConfig

_IF_IDS = (
    "If they are classes, pass --label_type classes. Otherwise scale or leave out that column."
)


@dataclass
class Labels:
    values: NDArray[np.float32]
    """A row for each input, rejected or not."""
    meanings: list[str]
    """Of each column."""
    missing: dict[int, str] = field(default_factory=dict)
    """Why an input has none."""


@dataclass
class _Budget:
    """Hands out the label columns of one run, which together must fit --max_label_mb."""

    count: int
    source: str
    config: PyramidsConfig
    width: int = 0

    def zeros(self, width: int) -> NDArray[np.float32]:
        self.width += width
        if 4 * self.count * self.width > self.config.max_label_mb * 10**6:
            reason = (
                f"{self.count:,} rows of {self.width:,} labels would take over "
                f"{self.config.max_label_mb:,} MB."
            )
            remedy = "Check --label_columns and --label_type, or raise --max_label_mb."
            raise InputError(self.source, reason, remedy)
        return np.zeros((self.count, width), np.float32)


def _is_count(number: object) -> bool:
    return isinstance(number, Decimal) and number >= 0 and number == int(number)


def _spelling(name: str | Decimal, is_numbered: bool) -> str:
    if isinstance(name, str):
        return name
    is_large_integer = abs(name) >= FIRST_ROUNDED_INTEGER and name == int(name)
    return str(int(name)) if is_numbered or is_large_integer else str(float(name))


def _one_hot(
    classes: dict[int, Any], budget: _Budget, earlier: Sequence[str], order: Any = None
) -> Labels:
    """Whole numbers from 0 are their own columns. Any other classes keep theirs, or are sorted."""
    config = budget.config
    found = sorted(set(classes.values()), key=order)
    is_numbered = bool(found) and all(map(_is_count, found))
    are_ids = is_numbered and config.label_type == "classes" and found[-1] >= FIRST_ROUNDED_INTEGER
    if is_numbered and not config.classes and not are_ids:
        values = budget.zeros(int(found[-1]) + 1)
        if found[-1] >= FIRST_ROUNDED_INTEGER:
            reason = f"its label {found[-1]} is too large for the number of a class."
            remedy = (
                "If the labels are ids, pass --label_type classes. Else pass --label_type values."
            )
            raise InputError(budget.source, reason, remedy)
        values[list(classes), list(map(int, classes.values()))] = 1
        return Labels(values, list(map(str, range(values.shape[1]))))
    spelt = {each: _spelling(each, is_numbered) for each in found}
    names = numbered_classes(list(spelt.values()), earlier, config.classes)
    columns = {name: column for column, name in enumerate(names)}
    labels = Labels(budget.zeros(len(names)), names)
    for number, each in classes.items():
        if spelt[each] in columns:
            labels.values[number, columns[spelt[each]]] = 1
        else:
            labels.missing[number] = f"its class '{spelt[each]}' is not among --classes"
    return labels


def _are_classes(numbers: Sequence[Decimal], is_alone: bool, config: PyramidsConfig) -> bool:
    if config.label_type != "auto" or config.classes:
        return config.label_type == "classes" or bool(config.classes)
    return is_alone and all(map(_is_count, numbers))


def from_folders(names: Sequence[str], config: PyramidsConfig, earlier: Sequence[str]) -> Labels:
    classes = {number: name.partition("/")[0] for number, name in enumerate(names) if "/" in name}
    folder = str(config.image_dir)
    if not config.classes:
        refuse_lookalike_classes(classes.values(), "", config.literal_cells, folder)
    labels = _one_hot(classes, _Budget(len(names), folder, config), earlier)
    labels.missing |= dict.fromkeys(
        set(range(len(names))) - classes.keys(), "it is in no subfolder"
    )
    return labels


def from_array(
    path: str, names: Sequence[str], config: PyramidsConfig, earlier: Sequence[str]
) -> Labels:
    stack = Stack.open(path, config.max_label_mb)
    pictures = [
        number for number, name in enumerate(names) if name.lower().endswith(images.SUFFIXES)
    ]
    rows = pictures if len(stack) == len(pictures) else list(range(len(names)))
    if len(stack) != len(rows) or len(stack.shape) > 2:
        reason = f"its shape is {stack.shape}, but there are {len(names):,} inputs."
        raise InputError(path, reason, "Give one row for each, in the order of their sorted paths.")
    values = _Budget(len(names), path, config).zeros(stack.shape[1] if stack.shape[1:] else 1)
    given = np.concatenate(list(stack.slabs())).reshape(len(rows), -1)
    is_finite = np.isfinite(given).all(axis=1)
    given, usable = given[is_finite], np.array(rows)[is_finite].tolist()
    numbers = [Decimal(each) for each in given[:, 0].tolist()] if len(stack.shape) == 1 else None
    if numbers is not None and _are_classes(numbers, True, config):
        classes = dict(zip(usable, numbers, strict=True))
        labels = _one_hot(classes, _Budget(len(names), path, config), earlier)
    else:
        values[usable] = as_float32(given, path)
        labels = Labels(values, [f"column {column}" for column in range(values.shape[1])])
    labels.missing |= dict.fromkeys(
        set(range(len(names))).difference(usable), f"{path} has NaN or no row for it"
    )
    return labels


def _columns(
    table: Table, key: int, rows: Sequence[Line], config: PyramidsConfig
) -> dict[int, str]:
    """Returns the columns to use, with their headings."""
    used = sorted({at for line in rows for at, cell in enumerate(line.cells) if cell and at != key})
    above = [line for line in table.lines if line.number < rows[0].number]
    # A title has one cell, and a row for a file that is absent has a name with a suffix.
    headings = [
        line
        for line in above
        if sum(map(bool, line.cells)) > 1 and not line.cell(key).lower().endswith(images.SUFFIXES)
    ]
    # R and CelebA leave out the heading of the first column, the names.
    headings = [
        line._replace(cells=["", *line.cells]) if not key and len(line.cells) == used[-1] else line
        for line in headings
        if used
    ]
    if config.label_columns:
        wanted = config.label_columns[0].casefold()
        named = (
            [line for line in headings if wanted in map(str.casefold, line.cells)]
            or headings
            or rows
        )
        return {table.column(named[0], name): name for name in config.label_columns}
    fullest = max(headings, key=lambda line: sum(map(bool, line.cells)), default=None)
    if fullest:
        used = sorted({*used, *(at for at, cell in enumerate(fullest.cells) if cell)} - {key})
    if fullest and len(used) > 1 and not fullest.cell(0):
        # pandas writes its row numbers first, without a heading.
        used = [column for column in used if column]
    if not used:
        raise InputError(table.path, "it has names but no labels.", "Add a column of labels.")
    return {column: (fullest and fullest.cell(column)) or f"column {column + 1}" for column in used}


def _value_labels(
    numbers: dict[int, Decimal], heading: str, table: Table, budget: _Budget
) -> Labels:
    # 2.3e10 is a measurement. An id has all of its digits written out.
    if all(each == int(each) and int(each.as_tuple().exponent) <= 0 for each in numbers.values()):
        check_integers(map(int, numbers.values()), heading, table.path, _IF_IDS)
    labels = Labels(budget.zeros(1), [""])
    with np.errstate(over="ignore"):
        labels.values[list(numbers), 0] = list(map(float, numbers.values()))
    if np.isinf(labels.values).any():
        reason = f"{heading} has a value that float32 cannot hold."
        raise InputError(table.path, reason, "Scale that column.")
    return labels


def _column_labels(
    table: Table,
    column: int,
    heading: str,
    rows: dict[int, Line],
    is_alone: bool,
    budget: _Budget,
    earlier: Sequence[str],
) -> Labels:
    """The meanings are those of the classes, or one empty one for a column of values."""
    config = budget.config
    cells = {number: class_name(line.cell(column), table.path) for number, line in rows.items()}
    if config.classes:
        return _one_hot(cells, budget, earlier)
    spellings = set(cells.values())
    parsed = {cell: table.as_decimal(cell) for cell in spellings}
    numbers = {at: number for at, cell in cells.items() if (number := parsed[cell]) is not None}
    are_numbers = len(numbers) == len(cells)
    starts_as_a_number = sum(cell.lstrip("+-(.$€£")[:1].isdigit() for cell in cells.values())
    classes: dict[int, Any] = cells
    if config.label_type == "classes":
        is_fractional = any(number != int(number) for number in numbers.values())
        are_distinct = are_numbers and len(set(numbers.values())) == len(spellings)
        if are_distinct and (is_fractional or are_counted(spellings, table)):
            classes = numbers
    elif config.label_type == "values" or 2 * starts_as_a_number > len(cells) or are_numbers:
        for at in sorted(cells.keys() - numbers.keys()):
            table.number(rows[at], column, " If these are classes, pass --label_type classes.")
        if not _are_classes(list(numbers.values()), is_alone, config):
            return _value_labels(numbers, heading, table, budget)
        if are_counted(spellings, table):
            classes = numbers
    if classes is cells:
        refuse_lookalike_classes(spellings, heading, config.literal_cells, table.path)
    return _one_hot(classes, budget, earlier, class_order)


def _without_values(
    table: Table, columns: dict[int, str], rows: dict[int, Line], config: PyramidsConfig
) -> dict[int, str]:
    """Returns why an input has no label, for those with an empty cell or a mark for no value."""
    missing: dict[int, str] = {}
    for column, heading in columns.items():
        cells = {line.cell(column) for line in table.lines}
        marks = marks_in(cells, heading, [*config.literal_cells, *config.classes])
        for number, line in rows.items():
            cell = line.cell(column)
            if cell not in marks:
                continue
            why = f"line {line.number:,} of {table.path} has no value for {heading}"
            if cell:
                why += f" (if '{cell}' is a class, pass {literal_flag(cell, heading)})"
            missing.setdefault(number, why)
    return missing


def from_table(
    path: str, names: Sequence[str], config: PyramidsConfig, earlier: Sequence[str] = ()
) -> Labels:
    table, key, rows = rows_by_input(path, config.max_text_mb, names, config.image_dir or "")
    columns = _columns(table, key, list(rows.values()), config)
    if config.classes and len(columns) > 1:
        raise UsageError(f"--classes is for one column of {path}. Name it with --label_columns.")
    missing = dict.fromkeys(set(range(len(names))) - rows.keys(), f"{path} has no row for it")
    missing |= _without_values(table, columns, rows, config)
    rows = {number: line for number, line in rows.items() if number not in missing}
    blocks, meanings, budget = [], [], _Budget(len(names), path, config)
    for column, heading in columns.items():
        known = [
            each[len(heading) + 2 :]
            for each in earlier
            if each.casefold().startswith(f"{heading}: ".casefold())
        ]
        block = _column_labels(table, column, heading, rows, len(columns) == 1, budget, known)
        missing |= block.missing
        blocks.append(block.values)
        meanings += [f"{heading}: {each}" if each else heading for each in block.meanings]
    return Labels(np.hstack(blocks), meanings, missing)


def read_labels(
    names: Sequence[str], config: PyramidsConfig, earlier: Sequence[str]
) -> Labels | None:
    """`earlier` are the meanings of the last dataset's columns."""
    if not config.label_file:
        return from_folders(names, config, earlier) if config.folder_labels else None
    is_array = config.label_file.lower().endswith((".npy", ".labels"))
    return (from_array if is_array else from_table)(config.label_file, names, config, earlier)
