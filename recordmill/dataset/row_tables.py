"""The tables of a dataset whose inputs are rows. docs/outputs.md has their columns.

Each shard has a Parquet table with a line for each of its records, which stays as long as the shard
does. One more table has the rows without a record. Readers take only the columns that they need.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from numpy.typing import NDArray

from recordmill.dataset.catalogue import CONVERTED, CatalogueRow
from recordmill.dataset.layout import row_table_path
from recordmill.dataset.outputs import Output
from recordmill.dataset.place import in_place
from recordmill.dataset.row_matching import RowKeys
from recordmill.errors import InputError
from recordmill.formats.columns.arrow import (
    Coded,
    as_arrow,
    as_numpy,
    compacted,
    dtype_of,
    offsets_of,
    plain,
)
from recordmill.formats.containers.arrow_files import open_for_arrow
from recordmill.keys import Keys, Places, order_of
from recordmill.schemas.manifest import Manifest

_CATEGORIES = pa.dictionary(pa.int32(), pa.string())
LINE = pa.schema(
    {
        "name": pa.large_string(),
        "file": _CATEGORIES,
        "row": pa.int32(),
        "id": pa.uint64(),
        "key": pa.uint64(),
        "content": pa.uint64(),
        "group": _CATEGORIES,
        "label": _CATEGORIES,
        "split": _CATEGORIES,
        "status": _CATEGORIES,
        "records": pa.int32(),
        "number": pa.int32(),
        "entry": _CATEGORIES,
    }
)
CELLS = "cells"
"""With a samples table, a shard's table has this too: headings and cells in turns, between NULs."""
NAME_COLUMNS = ("name", "file", "row")
_CATALOGUE_COLUMNS = ("split", "group", "status", "key", "records")
_LINES_PER_GROUP = 1 << 22
_LINES_AT_ONCE = 1 << 15


def numbered_name(file: str, row: int) -> str:
    return f"{file}#{row}"


def column(table: Any, name: str) -> Any:
    """Returns it in one piece."""
    chunks = table[name]
    if chunks.num_chunks == 1:
        return chunks.chunk(0)
    if pa.types.is_dictionary(chunks.type):
        chunks = chunks.unify_dictionaries()
    return chunks.combine_chunks()


def numbers_in(table: Any, name: str) -> NDArray[Any]:
    return as_numpy(column(table, name))


def names_in(table: Any) -> list[str]:
    lines = zip(*(plain(table[name]).to_pylist() for name in NAME_COLUMNS), strict=True)
    return [name or numbered_name(file, row) for name, file, row in lines]


def with_columns(table: Any, **columns: NDArray[Any] | Coded | str | int) -> Any:
    """Sets or adds columns of `LINE`. One text or number stands for all lines."""
    arrays = dict(zip(table.column_names, table.columns, strict=True))
    for name, values in columns.items():
        if isinstance(values, str):
            values = Coded.constant(values, table.num_rows)
        if isinstance(values, Coded):
            arrays[name] = values.to_arrow()
        else:
            numbers = as_arrow(np.broadcast_to(values, table.num_rows))
            arrays[name] = numbers.cast(LINE.field(name).type)
    return pa.table(arrays)


def joined(tables: Sequence[Any]) -> Any:
    """Returns them end to end, with the columns of `LINE`, and with cells if all have them."""
    have_cells = all(CELLS in table.column_names for table in tables)
    names = [*LINE.names, CELLS] if have_cells else LINE.names
    return pa.concat_tables([table.select(names) for table in tables] or [LINE.empty_table()])


def write_table(table: Any, file: IO[bytes]) -> None:
    columns = {name: column(table, name) for name in table.column_names}
    coded = [name for name, own in columns.items() if pa.types.is_dictionary(own.type)]
    # An unused category could be the name of a patient who has withdrawn.
    columns |= {name: compacted(columns[name]) for name in coded}
    counts = [name for name in ("records", "number") if name in columns]
    pyarrow.parquet.write_table(
        pa.table(columns),
        file,
        row_group_size=_LINES_PER_GROUP,
        use_dictionary=coded + counts,
        compression={name: "zstd" if name == "name" else "none" for name in columns},
        write_statistics=counts,
        write_page_checksum=True,
        write_batch_size=1 << 15,
    )


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    try:
        with open_for_arrow(path) as file:
            yield pyarrow.parquet.ParquetFile(file, page_checksum_verification=True)
    except (OSError, pa.ArrowInvalid) as error:
        raise InputError(path, "it is missing or damaged.", "Restore it.") from error


def read_table(path: str, columns: Sequence[str] | None = None) -> Any:
    with _opened(path) as file:
        return file.read(columns, use_threads=False)


class Tables:
    """Several files as one table, of which no more is held than is asked for."""

    def __init__(self, paths: Sequence[str], counts: Sequence[int]) -> None:
        self.paths, self.starts = paths, offsets_of(np.array(counts, np.int64))

    def __len__(self) -> int:
        return int(self.starts[-1])

    def read(self, number: int, columns: Sequence[str] | None) -> Any:
        return read_table(self.paths[number], columns)

    def _pieces(self, name: str) -> Iterator[tuple[slice, Any]]:
        for number in range(len(self.paths)):
            yield slice(*self.starts[number : number + 2]), column(self.read(number, [name]), name)

    def numbers(self, name: str) -> NDArray[Any]:
        values = np.empty(len(self), dtype_of(LINE.field(name).type))
        for span, piece in self._pieces(name):
            values[span] = as_numpy(piece)
        return values

    def coded(self, name: str) -> Coded:
        numbers, known = np.empty(len(self), np.int32), dict[str, int]()
        for span, piece in self._pieces(name):
            numbers[span] = Coded.of(piece).mapped(
                lambda e: known.setdefault(e, len(known)), np.int32
            )
        return Coded(numbers, list(known))

    def take(self, places: Places, columns: Sequence[str] | None = None) -> Any:
        """Reads only the files that have these lines."""
        is_in_order = bool((places[1:] > places[:-1]).all())
        order: Any = slice(None) if is_in_order else places.argsort()
        ascending = places[order]
        edges, pieces = ascending.searchsorted(self.starts), []
        for number in np.flatnonzero(np.diff(edges)).tolist() or [0]:
            own = ascending[edges[number] : edges[number + 1]] - self.starts[number]
            table = self.read(number, columns)
            is_all = is_in_order and len(own) == table.num_rows
            pieces.append(table if is_all else table.take(as_arrow(own)))
        table = pa.concat_tables(pieces)
        return table if is_in_order else taken(table, np.argsort(order))

    def in_one_piece(self, places: Places, columns: Sequence[str]) -> Any:
        """As `take`, for a table from which lines will be taken again and again."""
        return pa.table({name: column(self.take(places, [name]), name) for name in columns})


def taken(table: Any, places: Places) -> Any:
    indices = as_arrow(places)
    return pa.table({name: column(table, name).take(indices) for name in table.column_names})


class StoredRows(Tables):
    """A version's rows, each once: those of its shards in their order, and then the others.

    Raises InputError if a table is missing or damaged.
    """

    def __init__(self, output: Output) -> None:
        assert isinstance(output.manifest, Manifest)
        destination, self.files = output.destination, output.manifest.files
        self.are_named = bool(output.manifest.config.get("name_column"))
        named = [row_table_path(destination.path(file.name)) for file in self.files]
        self.named_paths = [*named, destination.other_rows_path]
        paths = list(map(output.stored_path, self.named_paths))
        described = destination.files_of(output.manifest)
        self.tables = [described[path] for path in self.named_paths]
        for path, is_there in in_place(dict(zip(paths, self.tables, strict=True))).items():
            if not is_there:
                raise InputError(path, "it is missing or damaged.", "Restore it.")
        self.has_later_records: list[bool] = []
        """For each table, whether some line is not its row's first record."""
        super().__init__(paths, list(map(self._count_rows, paths)))

    def _count_rows(self, path: str) -> int:
        with _opened(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            numbers = (each.column(LINE.get_field_index("number")).statistics for each in groups)
            self.has_later_records.append(any(each and each.max for each in numbers))
            if not self.has_later_records[-1]:
                return int(file.metadata.num_rows)
        return int(np.count_nonzero(numbers_in(read_table(path, ["number"]), "number") == 0))

    def read(self, number: int, columns: Sequence[str] | None) -> Any:
        table = super().read(number, columns or LINE.names)
        if not self.has_later_records[number]:
            return table
        numbers = numbers_in(super().read(number, ["number"]), "number")
        return table.filter(as_arrow(numbers == 0))

    def row_keys(self) -> RowKeys:
        return RowKeys(
            *(functools.partial(self.numbers, name) for name in ("id", "key", "content"))
        )

    def names_at(self, places: Places) -> list[str]:
        return names_in(self.take(places, NAME_COLUMNS))

    def are_converted(self) -> NDArray[np.bool_]:
        is_converted, others = np.ones(len(self), bool), len(self.files)
        statuses = Coded.of(column(self.read(others, ["status"]), "status"))
        is_converted[self.starts[others] :] = statuses.mapped(CONVERTED.__eq__, bool)
        return is_converted

    @functools.cached_property
    def _by_id(self) -> tuple[Keys, Places]:
        ids = self.numbers("id")[: self.starts[len(self.files)]]
        order = order_of(ids)
        return ids[order], order

    def owners(self, number: int) -> tuple[Places, Places]:
        """Returns the row of each of a shard's records, and which of that row's records it is."""
        if not self.has_later_records[number]:
            rows = np.arange(*self.starts[number : number + 2], dtype=np.int32)
            return rows, np.zeros(len(rows), np.int32)
        lines, (ids, order) = read_table(self.paths[number], ["id", "number"]), self._by_id
        return order[ids.searchsorted(numbers_in(lines, "id"))], numbers_in(lines, "number")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_by_id"}

    def catalogue_rows(self, only: int | None = None) -> Iterator[CatalogueRow]:
        """Yields one for each run of a row's records, with its shard's number, start and length."""
        for number, path in enumerate(self.paths):
            if only not in (None, number):
                continue
            lines = read_table(path)
            ids, is_a_shard = numbers_in(lines, "id"), number < len(self.files)
            starts_a_run = np.ones(len(ids), bool)
            if is_a_shard:
                starts_a_run[1:] = ids[1:] != ids[:-1]
            firsts = np.flatnonzero(starts_a_run)
            counts = np.diff(firsts, append=len(ids))
            for start in range(0, len(firsts), _LINES_AT_ONCE):
                some = slice(start, start + _LINES_AT_ONCE)
                own = taken(lines, firsts[some])
                facts = (plain(own[name]).to_pylist() for name in _CATALOGUE_COLUMNS)
                runs = zip(firsts[some].tolist(), counts[some].tolist(), strict=True)
                for name, split, group, status, key, records, run in zip(
                    names_in(own), *facts, runs, strict=True
                ):
                    ranges = [(number, *run)] if is_a_shard else []
                    yield CatalogueRow(name, split, group, status, f"{key:x}", records, ranges)
