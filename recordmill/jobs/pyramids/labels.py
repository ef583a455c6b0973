"""A row of labels for each input, from its folder, an array or a table."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.engine.name_column import rows_by_input
from recordmill.engine.samples import numbered_classes
from recordmill.errors import InputError, UsageError
from recordmill.formats import images
from recordmill.formats.class_names import (
    are_counted,
    class_name,
    class_order,
    lookalike_notes,
    marks_of_no_value,
)
from recordmill.formats.stacks import Stack
from recordmill.formats.tables import Line, Table
from recordmill.schemas.pyramids import PyramidsConfig

_LEAST_ROUNDED_WHOLE_NUMBER = 2**24


@dataclass
class Labels:
    values: NDArray[np.float32]
    """A row for each input, rejected or not."""
    meanings: list[str]
    """Of each column."""
    missing: dict[int, str] = field(default_factory=dict)
    """Why an input has none."""
    notes: list[str] = field(default_factory=list)


def _zeros(count: int, width: float, source: str, config: PyramidsConfig) -> NDArray[np.float32]:
    if 4 * count * width > config.max_label_mb * 10**6:
        reason = (
            f"{count:,} rows of {width:,.0f} labels would take over {config.max_label_mb:,} MB."
        )
        raise InputError(
            source, reason, "Check --label_columns and --label_type, or raise --max_label_mb."
        )
    return np.zeros((count, int(width)), np.float32)


def _one_hot(
    classes: dict[int, Any],
    count: int,
    source: str,
    config: PyramidsConfig,
    earlier: Sequence[str],
    order: Any = None,
) -> Labels:
    """Whole numbers from 0 are their own columns. Any other classes keep theirs, or are sorted."""
    found = sorted(set(classes.values()), key=order)
    is_numbered = bool(found) and all(
        isinstance(each, float) and each >= 0 and each % 1 == 0 for each in found
    )
    if is_numbered and not config.classes:
        values = _zeros(count, found[-1] + 1, source, config)
        values[list(classes), list(map(int, classes.values()))] = 1
        return Labels(values, list(map(str, range(values.shape[1]))))
    spelt = {each: str(int(each) if is_numbered else each) for each in found}
    names = numbered_classes(list(spelt.values()), earlier, config.classes)
    columns = {name: column for column, name in enumerate(names)}
    labels = Labels(_zeros(count, len(names), source, config), names)
    for number, each in classes.items():
        if spelt[each] in columns:
            labels.values[number, columns[spelt[each]]] = 1
        else:
            labels.missing[number] = f"its class '{spelt[each]}' is not among --classes"
    return labels


def _are_classes(numbers: Sequence[float], is_alone: bool, config: PyramidsConfig) -> bool:
    if config.label_type != "auto" or config.classes:
        return config.label_type == "classes" or bool(config.classes)
    return is_alone and all(number >= 0 and number % 1 == 0 for number in numbers)


def from_folders(names: Sequence[str], config: PyramidsConfig, earlier: Sequence[str]) -> Labels:
    classes = {number: name.partition("/")[0] for number, name in enumerate(names) if "/" in name}
    labels = _one_hot(classes, len(names), str(config.image_dir), config, earlier)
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
    values = _zeros(len(names), stack.shape[1] if stack.shape[1:] else 1, path, config)
    values[rows] = np.concatenate(list(stack.slabs())).reshape(len(rows), -1)
    usable = np.zeros(len(names), bool)
    usable[rows] = np.isfinite(values[rows]).all(axis=1)
    labels = Labels(values, [f"column {column}" for column in range(values.shape[1])])
    if len(stack.shape) == 1 and _are_classes(numbers := values[usable, 0].tolist(), True, config):
        classes = dict(zip(np.flatnonzero(usable).tolist(), numbers, strict=True))
        labels = _one_hot(classes, len(names), path, config, earlier)
    labels.missing |= dict.fromkeys(
        np.flatnonzero(~usable).tolist(), f"{path} has NaN or no row for it"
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


def _column_labels(
    table: Table,
    column: int,
    rows: dict[int, Line],
    count: int,
    is_alone: bool,
    config: PyramidsConfig,
    earlier: Sequence[str],
) -> Labels:
    """The meanings are those of the classes, or one empty one for a column of values."""
    cells = {number: class_name(line.cell(column), table.path) for number, line in rows.items()}
    spellings = set(cells.values())
    starts_as_a_number = sum(cell.lstrip("+-(.$€£")[:1].isdigit() for cell in cells.values())
    classes: dict[int, Any] = cells
    if config.classes:
        return _one_hot(classes, count, table.path, config, earlier)
    if config.label_type == "classes":
        if all(table.as_number(cell) is not None for cell in spellings):
            numbers = {cell: table.as_number(cell) for cell in spellings}
            is_fractional = any((number or 0) % 1 for number in numbers.values())
            if len(set(numbers.values())) == len(numbers) and (
                is_fractional or are_counted(spellings, table)
            ):
                classes = {number: numbers[cell] for number, cell in cells.items()}
    elif (
        config.label_type == "values"
        or 2 * starts_as_a_number > len(cells)
        or all(table.as_number(cell) is not None for cell in spellings)
    ):
        hint = " If these are classes, pass --label_type classes."
        values = {number: table.number(line, column, hint) for number, line in rows.items()}
        if not _are_classes(list(values.values()), is_alone, config):
            labels = Labels(_zeros(count, 1, table.path, config), [""])
            labels.values[list(values), 0] = list(values.values())
            return labels
        classes = values if are_counted(spellings, table) else cells
    return _one_hot(classes, count, table.path, config, earlier, class_order)


def from_table(
    path: str, names: Sequence[str], config: PyramidsConfig, earlier: Sequence[str] = ()
) -> Labels:
    table, key, rows = rows_by_input(path, config.max_text_mb, names, config.image_dir or "")
    columns = _columns(table, key, list(rows.values()), config)
    if config.classes and len(columns) > 1:
        raise UsageError(f"--classes is for one column of {path}. Name it with --label_columns.")
    missing = dict.fromkeys(set(range(len(names))) - rows.keys(), f"{path} has no row for it")
    for column, heading in reversed(columns.items()):
        cells = {line.cell(column) for line in rows.values()}
        marks = marks_of_no_value(
            cells, table, are_classes=config.label_type == "classes" or bool(config.classes)
        )
        doubtful = marks - marks_of_no_value(cells, table, are_classes=True)
        for number, line in rows.items():
            if (cell := line.cell(column)) in marks:
                hint = f" (if '{cell}' is a class, pass --label_type classes)" * (cell in doubtful)
                missing[number] = f"line {line.number:,} of {path} has no value for {heading}{hint}"
    rows = {number: line for number, line in rows.items() if number not in missing}
    blocks, meanings, notes = [], [], list[str]()
    for column, heading in columns.items():
        known = [
            each[len(heading) + 2 :]
            for each in earlier
            if each.casefold().startswith(f"{heading}: ".casefold())
        ]
        block = _column_labels(table, column, rows, len(names), len(columns) == 1, config, known)
        missing |= block.missing
        blocks.append(block.values)
        meanings += [f"{heading}: {each}" if each else heading for each in block.meanings]
        notes += lookalike_notes(heading, block.meanings, table) if all(block.meanings) else ()
    return Labels(np.hstack(blocks), meanings, missing, notes)


def read_labels(
    names: Sequence[str], config: PyramidsConfig, earlier: Sequence[str]
) -> Labels | None:
    """`earlier` are the meanings of the last dataset's columns."""
    if not config.label_file:
        return from_folders(names, config, earlier) if config.folder_labels else None
    is_array = config.label_file.lower().endswith((".npy", ".labels"))
    with np.errstate(over="ignore"):
        labels = (from_array if is_array else from_table)(config.label_file, names, config, earlier)
    sizes = np.abs(np.delete(labels.values, list(labels.missing), 0)).max(axis=0, initial=0)
    for column in np.flatnonzero(sizes >= _LEAST_ROUNDED_WHOLE_NUMBER):
        if np.isinf(sizes[column]):
            reason = f"{labels.meanings[column]} has a value that float32 cannot hold."
            raise InputError(config.label_file, reason, "Scale that column.")
        labels.notes.append(
            "Labels are float32, which rounds the values of "
            f"{labels.meanings[column]} to 7 digits. "
            "If they are ids, leave them out with --label_columns."
        )
    return labels
