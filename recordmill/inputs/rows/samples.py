"""The samples table of a run whose inputs are rows. It is joined to them by name."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.errors import InputError
from recordmill.formats.columns.arrow import Pieces, as_arrow, nulls_of, plain, texts
from recordmill.formats.columns.digests import digest_pieces, salt
from recordmill.formats.containers.base import Reading
from recordmill.formats.containers.delimited import Delimited
from recordmill.formats.files import blaming, stat_input
from recordmill.formats.marks import marks_in
from recordmill.formats.tables import refuse_workbook
from recordmill.keys import NOWHERE, Keys, Places, order_of, repeats_in, scrambled
from recordmill.schemas.rows import RowsConfig


def ids_of(names: Any) -> Keys:
    return digest_pieces(Pieces.of(names))


def _read_cells(path: str, config: RowsConfig) -> dict[str, Any]:
    refuse_workbook(path)
    table = Delimited(stat_input(path), "", Reading(max_row_mb=config.max_row_mb))
    with blaming(path):
        batches = [rows for each in table.ranges() for rows in table.read(each)]
    for rows in batches:
        for fault in rows.faults.values():
            raise InputError(path, fault, "Mend it.")
    if not batches:
        raise InputError(path, "it has no row below its headings.", "Export it again.")
    chunks = {name: [rows.columns[name] for rows in batches] for name in batches[0].columns}
    return {
        name: pc.utf8_trim_whitespace(plain(pa.chunked_array(own))).fill_null("")
        for name, own in chunks.items()
    }


def _name_heading(path: str, cells: dict[str, Any], some_names: Any, config: RowsConfig) -> str:
    for heading in cells:
        if heading.casefold() == (config.name_column or "").casefold():
            return heading
    fits = {
        name: int(np.isin(ids_of(some_names), ids_of(own)).sum()) for name, own in cells.items()
    }
    best, *others = sorted(fits, key=fits.__getitem__, reverse=True)
    if not fits[best]:
        reason = f"no column holds the rows' names, such as {some_names[0].as_py()}."
        raise InputError(path, reason, "Add one, or name the rows with --name_column.")
    if others and fits[others[0]] == fits[best] and not cells[best].equals(cells[others[0]]):
        reason = f"both '{best}' and '{others[0]}' could be the rows' names."
        raise InputError(path, reason, "Give one of them the heading of --name_column.")
    return best


class RowSamples(NamedTuple):
    """In the order of the ids."""

    ids: Keys
    cells: dict[str, Any]
    """By heading. A mark such as NA is empty."""
    keys: Keys
    """The digest of each line."""
    name_heading: str

    @classmethod
    def read(cls, config: RowsConfig, some_names: Any) -> "RowSamples":
        """`some_names` are those of the first rows, by which its column of names is known."""
        path = str(config.samples)
        cells = _read_cells(path, config)
        heading = _name_heading(path, cells, some_names, config)
        ids = ids_of(cells[heading])
        keys = np.zeros(len(ids), np.uint64)
        for name, own in cells.items():
            marks = marks_in(own.unique().to_pylist(), name, config.cells_as_values)
            if name != heading:
                cells[name] = pc.if_else(pc.is_in(own, texts(sorted(marks))), texts([""])[0], own)
            keys += scrambled(ids_of(cells[name]) ^ salt(f"sample {name}"))
        repeats, firsts = repeats_in(ids)
        for repeat in repeats[keys[repeats] != keys[firsts]].tolist():
            if cells[heading][repeat].as_py():
                reason = f"{cells[heading][repeat].as_py()} is on two lines, which differ."
                raise InputError(path, reason, "Keep one.")
        order = order_of(ids)
        cells = {name: own.take(as_arrow(order)) for name, own in cells.items()}
        return cls(ids[order], cells, keys[order], heading)

    def lines_of(self, names: Any) -> Places:
        ids = ids_of(names)
        lines = self.ids.searchsorted(ids).clip(max=len(self.ids) - 1)
        return np.where((self.ids[lines] == ids) & ~nulls_of(names), lines, NOWHERE)

    def cells_at(self, lines: Places) -> dict[str, Any]:
        """A row without a line gets empty cells."""
        indices, has_no_line = as_arrow(lines.clip(min=0)), as_arrow(lines == NOWHERE)
        empty = texts([""])[0]
        return {
            name: pc.if_else(has_no_line, empty, own.take(indices))
            for name, own in self.cells.items()
        }

    def joined_cells(self, cells: dict[str, Any]) -> Any:
        """Returns them as the dataset's tables hold them, without the names."""
        pieces = [
            piece
            for heading, own in cells.items()
            if heading != self.name_heading
            for piece in (texts([heading])[0], own.cast(pa.large_string()))
        ]
        return pc.binary_join_element_wise(*pieces, texts(["\0"])[0]) if pieces else None
