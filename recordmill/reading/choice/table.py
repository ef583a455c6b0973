"""What a version's table says of each record, which takes no shard to find out."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill import storage
from recordmill.dataset.catalogue import CatalogueRow, vouched_catalogue
from recordmill.dataset.layout import row_table_path
from recordmill.dataset.mixes import is_in_key_order, owners_of_mix, windows_of_mix
from recordmill.dataset.outputs import Output
from recordmill.errors import RecordmillError
from recordmill.reading.contents import Contents
from recordmill.schemas.manifest import Manifest

_UNPLACED = -1


class Column(NamedTuple):
    """A value for each input or record. Values repeat, so each has a number."""

    codes: NDArray[Any]
    values: list[Any]

    @classmethod
    def of(cls, values: Iterable[Hashable]) -> "Column":
        known: dict[Any, int] = {}
        codes = np.fromiter((known.setdefault(each, len(known)) for each in values), np.int32)
        return cls(codes.astype(np.min_scalar_type(len(known))), list(known))

    @classmethod
    def joined(cls, columns: Sequence["Column"]) -> "Column":
        shared = cls.of(value for each in columns for value in each.values)
        starts = np.cumsum([0, *(len(each.values) for each in columns)])
        codes = [shared.codes[at:][e.codes] for at, e in zip(starts, columns, strict=False)]
        return cls(np.concatenate(codes), shared.values)

    def at(self, places: Any) -> "Column":
        return Column(self.codes[places], self.values)

    def mapped(self, change: Callable[[Any], Hashable]) -> "Column":
        return Column.of(map(change, self.values)).at(self.codes)

    def present(self) -> list[Any]:
        return [self.values[at] for at in np.unique(self.codes).tolist()]


class FileTable(NamedTuple):
    """The inputs that gave one file's records."""

    columns: Mapping[str, Callable[[], Column]]
    """Each is read when it is asked for, and has a value for each input."""
    owners: NDArray[Any] | slice
    """The input of each record."""


def _fold(split: str) -> int | None:
    return int(split[4:]) if split.startswith("fold") else None


def _with_derived(
    facts: dict[str, Callable[[], Column]], cells: Mapping[str, Callable[[], Column]], config: Any
) -> dict[str, Callable[[], Column]]:
    """Adds the fold, and the flags' columns.

    The samples table's headings win, except for the split and the fold: its column of that name
    may be one that the run did not follow, and picking by it would leak.
    """
    groups, parts = facts["group"], config.get("group_column") or ()
    derived = {
        "fold": lambda: facts["split"]().mapped(_fold),
        "group": lambda: groups().mapped(lambda group: group.replace("\0", ", ")),
    }

    def part_of_the_group(at: int) -> Column:
        return groups().mapped(lambda group: "".join(group.split("\0")[at : at + 1]))

    for at, heading in enumerate(parts):
        derived[heading] = functools.partial(part_of_the_group, at)
    if config.get("stratify_column") and "class" in facts:
        derived[config["stratify_column"]] = facts["class"]
    own = {name: read for name, read in cells.items() if name.casefold() not in ("split", "fold")}
    return {name: functools.cache(read) for name, read in (facts | derived | own).items()}


def _owners(rows: Sequence[CatalogueRow], version: Manifest) -> dict[str, NDArray[np.int32]]:
    """Returns each record's row, by the file's name."""
    owners = {file.name: np.full(file.records, _UNPLACED, np.int32) for file in version.files}
    by_number, numbers = list(owners.values()), {row.name: at for at, row in enumerate(rows)}
    mixes = defaultdict(list)
    for at, row in enumerate(rows):
        for number, first, records, *_ in row.ranges:
            by_number[number][first : first + records] = at
        if row.records and not row.ranges and is_in_key_order(version.config):
            mixes[row.split, row.mix].append(at)
    for file in version.files:
        if file.input:
            owners[file.name][:] = numbers.get(file.input, _UNPLACED)
    for (split, mix), members in mixes.items():
        counts = [(rows[at].name, rows[at].records or 0) for at in members]
        of_mix = np.array(members, np.int32)[owners_of_mix(counts, version.config["seed"])]
        for file, window in windows_of_mix(version.files, split, mix).items():
            if window.total == len(of_mix):
                owners[file.name] = of_mix[window.first : window.stop]
    return owners


def _tables_of_files(output: Output, version: Manifest) -> Callable[[str], FileTable | None]:
    catalogue = vouched_catalogue(output)
    if not catalogue:
        return lambda _: None
    rows = [row._replace(stats=None, warnings=()) for row in catalogue.converted_rows()]

    def fact(field: str) -> Column:
        return Column.of(getattr(row, field) for row in rows)

    def cell(at: int) -> Column:
        return Column.of(row.cells[at] if row.cells else "" for row in rows)

    fields = {"name": "name", "split": "split", "group": "group", "class": "label"}
    if version.classes and not any(row.label for row in rows):
        # Format 2 did not store each input's class.
        del fields["class"]
    columns = _with_derived(
        {name: functools.partial(fact, field) for name, field in fields.items()},
        {name: functools.partial(cell, at) for at, name in enumerate(catalogue.header.columns)},
        version.config,
    )
    by_name = _owners(rows, version)

    def table_of(path: str) -> FileTable | None:
        owners = by_name[output.files[path].name]
        return None if (owners == _UNPLACED).any() else FileTable(columns, owners)

    return table_of


def _table_of_rows(output: Output, version: Manifest, path: str) -> FileTable:
    from recordmill.dataset import row_tables
    from recordmill.formats.columns.arrow import Coded

    stored = output.stored_path(row_table_path(path))

    def fact(name: str) -> Column:
        return Column(*Coded.of(row_tables.column(row_tables.read_table(stored, [name]), name)))

    def names() -> Column:
        return Column.of(
            row_tables.names_in(row_tables.read_table(stored, row_tables.NAME_COLUMNS))
        )

    def cell(at: int) -> Column:
        return fact(row_tables.CELLS).mapped(lambda line: line.split("\0")[2 * at + 1])

    fields = {"file": "file", "split": "split", "group": "group", "class": "label"}
    facts = {name: functools.partial(fact, field) for name, field in fields.items()}
    lines = fact(row_tables.CELLS).values if version.config.get("samples") else []
    headings = lines[0].split("\0")[::2] if any(lines) else []
    cells = {name: functools.partial(cell, at) for at, name in enumerate(headings)}
    return FileTable(_with_derived({"name": names, **facts}, cells, version.config), slice(None))


class Table:
    """Its records are numbered through the files of the contents."""

    def __init__(self, contents: Contents) -> None:
        self.place = contents.name
        self.files: list[FileTable] = []
        self.fault = ""
        """Why nothing is known of the records, if that is so."""
        readers: dict[int, Callable[[str], FileTable | None]] = {}
        for file in contents.files:
            output, table = file.owner, None
            if output and isinstance(output.manifest, Manifest) and file.stored.listed_file:
                if output.manifest.is_of_rows:
                    table = _table_of_rows(output, output.manifest, file.path)
                else:
                    if id(output) not in readers:
                        readers[id(output)] = _tables_of_files(output, output.manifest)
                    table = readers[id(output)](file.path)
            if table is None:
                self.files = []
                self.fault = f"no table says which inputs gave {storage.split(file.path)[1]}"
                return
            self.files.append(table)

    @property
    def headings(self) -> list[str]:
        """Those that all its files have."""
        first = self.files[0].columns if self.files else ()
        return [name for name in first if all(name in each.columns for each in self.files)]

    def heading(self, name: str) -> str | None:
        """Finds it in any letter case."""
        alike = [each for each in self.headings if each.casefold() == name.casefold()]
        return name if name in alike else next(reversed(alike), None)

    def require(self, asked_by: str) -> None:
        if self.fault:
            raise RecordmillError(
                f"{asked_by}: in {self.place}, {self.fault}. Only a job that takes inputs singly "
                "keeps such a table, and with shuffled records it needs a number for --shards."
            )

    def by_record(
        self, of_inputs: Callable[[Mapping[str, Callable[[], Column]]], Column]
    ) -> Column:
        """`of_inputs` is called once for all files that share their inputs."""
        by_inputs = defaultdict(list)
        for file in self.files:
            by_inputs[id(file.columns)].append(file)
        found = {key: of_inputs(files[0].columns) for key, files in by_inputs.items()}
        shared = Column.joined(list(found.values()))
        sizes = [len(each.codes) for each in found.values()]
        codes = dict(zip(found, np.split(shared.codes, np.cumsum(sizes)[:-1]), strict=True))
        pieces = [codes[id(file.columns)][file.owners] for file in self.files]
        return Column(np.concatenate(pieces), shared.values)

    def column(self, heading: str) -> Column:
        return self.by_record(lambda columns: columns[heading]())
