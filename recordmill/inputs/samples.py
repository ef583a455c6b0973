"""The samples table: each input's row, and what its columns say."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from recordmill import storage
from recordmill.dataset.parent import Parent
from recordmill.errors import InputError, Reject, UsageError, some_of
from recordmill.formats.class_names import class_name, class_order, refuse_lookalike_classes
from recordmill.formats.files import map_inputs, stat_input
from recordmill.formats.folders import files_below
from recordmill.formats.marks import is_missing, literal_flag, marks_in
from recordmill.formats.tables import Line, Table, headings_of
from recordmill.inputs.input import Input
from recordmill.inputs.log import InputLog
from recordmill.inputs.name_column import NameFinder, rows_by_input
from recordmill.schemas.description import CLASS_ID_SUFFIX, Feature, Features
from recordmill.schemas.example import encode_example
from recordmill.schemas.splits import SplitConfig
from recordmill.storage import FileInfo

_PROBED_CELLS = 20


def _heading_names(table: Table, headings: Line) -> list[str]:
    names = [cell or f"column {at + 1}" for at, cell in enumerate(headings.cells)]
    twice = [name for name, count in Counter(names).items() if count > 1]
    if twice:
        raise InputError(table.path, f"two columns are headed '{twice[0]}'.", "Rename one.")
    return names


def _data_lines(table: Table, headings: Line) -> list[Line]:
    lines = [
        each
        for each in table.lines
        if each.number > headings.number and each.cells != headings.cells
    ]
    for line in lines:
        if not all(map(is_missing, line.cells[len(headings.cells) :])):
            reason = (
                f"line {line.number:,} has more cells than line {headings.number:,} has headings."
            )
            raise InputError(
                table.path, reason, "Put quotes around a cell that holds the separator."
            )
    return lines


@dataclass
class Samples:
    table: Table
    headings: Line
    lines: dict[str, Line]
    """By input."""
    literal_cells: Collection[str]
    name_column: int | None = None
    """The column whose cells were found to name the inputs, so that none of them is a mark."""

    @functools.cached_property
    def _marks(self) -> list[set[str]]:
        """By column, the cells that count as empty."""
        below = [line for line in self.table.lines if line.number > self.headings.number]
        return [
            marks_in({line.cell(at) for line in below}, heading, self.literal_cells)
            for at, heading in enumerate(self.headings.cells)
        ]

    def value(self, line: Line, column: int) -> str:
        """Returns a cell's text, which is empty if it is a mark for no value."""
        cell = line.cell(column)
        return "" if column != self.name_column and cell in self._marks[column] else cell

    @classmethod
    def matched(cls, names: Sequence[str], folder: str, config: SplitConfig, log: InputLog) -> Self:
        path = str(config.samples)
        table, key, rows = rows_by_input(
            path, config.max_text_mb, names, folder, config.name_column
        )
        headings, finder = (
            headings_of(table, config.named_columns),
            NameFinder([*names, *log.rejected], folder),
        )
        if any(line.number <= headings.number for line in rows.values()):
            raise InputError(path, "it has no line of headings above its rows.", "Add one.")
        spare = [
            f"'{line.cell(key)}' on line {line.number:,}"
            for line in _data_lines(table, headings)
            if not finder.find(line.cell(key))[0] and not all(map(is_missing, line.cells))
        ]
        if spare:
            log.notes.append(f"Rows of {path} without a file: {some_of(spare, 10)}.")
        lines = {names[number]: line for number, line in rows.items()}
        return cls(table, headings, lines, config.literal_cells, key)

    @classmethod
    def alone(cls, config: SplitConfig, log: InputLog) -> tuple[Self, list[Input]]:
        """Each row is an input. It has the files that its cells name, from the table's folder."""

        def fit(start: Table) -> int:
            cells = headings_of(start, config.named_columns).cells if start.lines else []
            return len(set(map(str.casefold, cells)) & set(map(str.casefold, config.named_columns)))

        table = Table.read(stat_input(str(config.samples)).path, config.max_text_mb, fit)
        headings, folder = headings_of(table, config.named_columns), storage.split(table.path)[0]
        samples, inputs = cls(table, headings, {}, config.literal_cells), list[Input]()
        columns = range(len(headings.cells))
        # R writes a sheet's empty rows as rows of NA.
        lines = [
            line
            for line in _data_lines(table, headings)
            if any(samples.value(line, at) for at in columns)
        ]

        def files_at(cell: str) -> tuple[str, list[FileInfo]]:
            path = cell if storage.is_url(cell) else storage.join(folder, cell.replace("\\", "/"))
            with contextlib.suppress(OSError, ValueError):
                if cell.strip("./\\"):
                    file = storage.stat(path)
                    return path, [file] if file else files_below(path)
            return path, []

        def names_files(column: int) -> bool:
            values = filter(None, (samples.value(line, column) for line in lines))
            cells = list(itertools.islice(values, _PROBED_CELLS))
            # A class may be the name of a folder, but not a different one in every row.
            all_differ = len(set(cells)) == len(cells)
            return any(
                found and (found[0].path == path or all_differ)
                for path, found in map(files_at, dict.fromkeys(cells))
            )

        file_columns = list(filter(names_files, columns))
        key = next(iter(file_columns), next(at for at, cell in enumerate(headings.cells) if cell))
        key = table.column(headings, config.name_column) if config.name_column else key
        found = map_inputs(
            lambda line: [
                files_at(line.cell(at)) for at in file_columns if samples.value(line, at)
            ],
            lines,
            is_remote=storage.is_url(folder),
        )
        for line, paths in zip(lines, found, strict=True):
            name, place = samples.value(line, key), f"{table.path}, line {line.number:,}"
            remedy = "Give each row its own, or choose another --name_column."
            if not name:
                remedy += samples.hint(line, key)
                log.rejects.append(Reject(place, "it has no name.", remedy))
            elif (first := samples.lines.setdefault(name, line)) is not line:
                reason = f"'{name}' is on line {first.number:,} too."
                log.rejects.append(Reject(place, reason, remedy))
            elif missing := [path for path, files in paths if not files]:
                log.reject(
                    name, Reject(place, f"there is no file {missing[0]}.", "Check the path.")
                )
            else:
                files = tuple(file for _, some in paths for file in some)
                own = files_at(name)[0] if key in file_columns else paths[0][0] if paths else place
                inputs.append(Input(name, files, len(inputs), place=own))
        return samples, inputs

    def hint(self, line: Line, column: int) -> str:
        """For a cell without a value, returns a sentence, after a space, if it holds a mark."""
        cell = line.cell(column)
        if not cell:
            return ""
        return f" If '{cell}' is a value, pass {literal_flag(cell, self.headings.cells[column])}."

    def column(self, heading: str) -> int:
        return self.table.column(self.headings, heading)

    def _text(self, line: Line, column: int) -> str:
        return class_name(self.value(line, column), self.table.path)

    def cells(self, column: str) -> dict[str, str]:
        """Returns them by input, as text."""
        at = self.column(column)
        return {name: self._text(line, at) for name, line in self.lines.items()}

    def rows(self) -> dict[str, dict[str, str]]:
        headings = _heading_names(self.table, self.headings)
        return {
            name: {heading: self._text(line, at) for at, heading in enumerate(headings)}
            for name, line in self.lines.items()
        }

    def mark_notes(self) -> list[str]:
        found = []
        for at, heading in enumerate(self.headings.cells):
            emptied = {line.cell(at) for line in self.lines.values() if not self.value(line, at)}
            found += [f"{heading}={cell}" for cell in sorted(emptied - {""})]
        if not found:
            return []
        return [
            f"These cells of {self.table.path} count as empty: {some_of(found, 10)}. Name any that "
            "is a value in --literal_cells."
        ]


def numbered_classes(
    names: Sequence[str], earlier: Sequence[str], fixed: Sequence[str]
) -> list[str]:
    """A class keeps its number even when it has no input left, so that no other takes it."""
    if fixed or not {name.casefold() for name in earlier}.intersection(map(str.casefold, names)):
        return list(fixed or names)
    # Format version 1 kept them in lower case.
    spelt = {name.casefold(): name for name in reversed(names) if name not in earlier}
    present = set(names)
    known = [name if name in present else spelt.get(name, name) for name in earlier]
    return list(dict.fromkeys([*known, *names]))


def kept_features(config: SplitConfig) -> Features:
    """Returns what `--keep_columns` adds to each record."""
    features = {column: Feature.of("text", ()) for column in config.keep_columns}
    for column in config.keep_columns:
        if column.casefold() == (config.stratify_column or "").casefold():
            features[column + CLASS_ID_SUFFIX] = Feature.of("int64", ())
    return features


def refuse_kept(config: SplitConfig, own_features: Collection[str]) -> None:
    taken = set(config.keep_columns).intersection(own_features)
    if taken:
        raise UsageError(
            f"--keep_columns: the records have '{min(taken)}' already. Rename that column."
        )


class Labelled(NamedTuple):
    inputs: list[Input]
    """With what their rows say."""
    classes: list[str]
    """In the order of their ids."""
    samples: Samples | None


def table_files(config: SplitConfig) -> list[FileInfo]:
    return [stat_input(config.samples)] if config.samples else []


def _matched_by(keys: Mapping[str, str], folder: str, config: SplitConfig) -> Samples | InputError:
    """`keys` has what the table may call each input. Those may be private: no note has them."""
    try:
        samples = Samples.matched(sorted(set(keys.values())), folder, config, InputLog())
    except InputError as error:
        return error
    lines = {name: samples.lines[key] for name, key in keys.items() if key in samples.lines}
    return replace(samples, lines=lines)


def with_samples(
    inputs: list[Input],
    folder: str,
    config: SplitConfig,
    parent: Parent,
    log: InputLog,
    other_names: Sequence[Mapping[str, str]] = (),
) -> Labelled:
    """Finds each input's row, if there is a table. `folder` is where their names start.

    Each of `other_names` is another way to call the inputs. The one that fits most is taken.
    """
    if not (config.samples and inputs):
        return Labelled(inputs, [], None)
    names = [each.name for each in inputs]
    if not other_names:
        samples = Samples.matched(names, folder, config, log)
        return with_columns(inputs, samples, config, parent, log)
    ways = [dict(zip(names, names, strict=True)), *other_names]
    tries = [_matched_by(keys, folder, config) for keys in ways]
    fitting = [each for each in tries if isinstance(each, Samples)]
    if not fitting:
        faults = [each for each in tries if isinstance(each, InputError)]
        raise next((each for each in faults if "no column" not in each.reject.reason), faults[0])
    return with_columns(inputs, max(fitting, key=lambda e: len(e.lines)), config, parent, log)


def with_columns(
    inputs: Iterable[Input], samples: Samples, config: SplitConfig, parent: Parent, log: InputLog
) -> Labelled:
    samples = replace(samples, literal_cells=config.cells_as_values)
    table, usable, features = samples.table, [], kept_features(config)
    cells = {column: samples.cells(column) for column in config.named_columns}
    needed = [*config.group_column, *filter(None, [config.stratify_column])]
    log.notes += samples.mark_notes()
    heading = config.stratify_column or ""
    labels = cells.get(heading, {})
    has_class_ids = len(features) > len(config.keep_columns)
    if has_class_ids and not config.classes:
        refuse_lookalike_classes(labels.values(), heading, config.literal_cells, table.path)
    classes = numbered_classes(
        sorted(set(labels.values()) - {""}, key=class_order), parent.classes, config.classes
    )
    numbers = {name: number for number, name in enumerate(classes)}
    # The column of names may hold patients' ids, which the inputs' own names hide.
    headings = samples.headings.cells
    stored = [at for at, name in enumerate(headings) if name and at != samples.name_column]
    log.columns = [headings[at] for at in stored]
    for each in inputs:
        name = each.name
        line = samples.lines.get(name)
        if not line:
            reason, remedy = f"{table.path} has no row for it.", "Add one, or move the file away."
            if not name.isascii() and table.has_stray_bytes:
                remedy = "The table is not UTF-8, so its row may be garbled. Save it as UTF-8."
        elif empty := [column for column in needed if not cells[column][name]]:
            reason, remedy = (
                f"line {line.number:,} of {table.path} has no {empty[0]}.",
                "Fill it in." + samples.hint(line, samples.column(empty[0])),
            )
        elif labels and labels[name] not in numbers:
            reason, remedy = f"its class '{labels[name]}' is not among --classes.", "Add it there."
        else:
            kept = {
                key: cells[key][name].encode()
                if key in config.keep_columns
                else [numbers[labels[name]]]
                for key in features
            }
            usable.append(
                each._replace(
                    group="\0".join(cells[column][name] for column in config.group_column),
                    label=labels.get(name, ""),
                    split=cells[config.split_column][name] if config.split_column else "",
                    extra=encode_example(kept) if kept else b"",
                    cells=tuple(samples.value(line, at) for at in stored),
                )
            )
            continue
        log.reject(name, Reject(each.path, reason, remedy))
    return Labelled(usable, classes, samples)
