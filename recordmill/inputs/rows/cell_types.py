"""The types that the columns of CSV files take, once all of their rows have been seen."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from recordmill.errors import UsageError, some_of
from recordmill.formats.columns.cells import COMMA, MARK, parse_cells
from recordmill.formats.columns.rows import Rows
from recordmill.formats.columns.types import ColumnType
from recordmill.inputs.log import InputLog
from recordmill.schemas.description import STRINGS, Feature


class CellTypes(NamedTuple):
    dtypes: dict[str, str]
    """Of the columns that are not text."""
    has_decimal_commas: bool

    @classmethod
    def choose(
        cls,
        types: ColumnType,
        declared: Mapping[str, str],
        earlier: Mapping[str, str],
        log: InputLog,
    ) -> "CellTypes":
        """Also enters them in `types`. A column of numbers stays one when a word turns up in it."""
        columns = {name: own.cells for name, own in types.parts.items() if own.cells}
        with_commas = [name for name, cells in columns.items() if cells.kinds[COMMA]]
        dtypes, odd = {}, []
        for name, cells in columns.items():
            dtype, odd_cell = cells.dtype(bool(with_commas)), cells.odd_cell(bool(with_commas))
            if name in declared:
                dtype = Feature.parse(declared[name]).dtype
            elif odd_cell is not None and name in earlier:
                dtype = cells.number_type
            elif odd_cell is not None:
                odd.append(f"{name}, for '{odd_cell}'")
            if dtype.startswith("complex"):
                raise UsageError(f"--features: the text in '{name}' cannot be read as {dtype}.")
            if dtype not in STRINGS:
                dtypes[name], own = dtype, types.parts[name]
                own.type, own.has_nulls = pa.from_numpy_dtype(dtype), bool(cells.kinds[MARK])
        if odd:
            log.notes.append(
                f"Columns of numbers are kept as text: {some_of(odd, 10)}. To have numbers, mend "
                "such cells, or reject their rows with --features NAME=float64."
            )
        with_commas = [name for name in with_commas if name in dtypes]
        if with_commas:
            log.notes.append(f"Commas are read as decimal points in {some_of(with_commas, 10)}.")
        return cls(dtypes, bool(with_commas))

    def applied(self, rows: Rows) -> Rows:
        """Returns the rows with numbers for their text, and with a fault where there is none."""
        columns, faults = dict(rows.columns), dict(rows.faults)
        for name in self.dtypes.keys() & columns.keys():
            dtype, cells = self.dtypes[name], columns[name]
            columns[name], is_unfit = parse_cells(cells, dtype, self.has_decimal_commas)
            for at in np.flatnonzero(is_unfit).tolist():
                faults[at] = (
                    f"its {name} is '{cells[at].as_py()[:80]}', which {dtype} does not hold."
                )
        return replace(rows, columns=columns, faults=faults)
