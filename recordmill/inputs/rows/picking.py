"""Reading some of the listed rows again, to convert them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recordmill.dataset.row_tables import numbered_name
from recordmill.errors import TRY_AGAIN, InputError
from recordmill.formats.columns.rows import Rows
from recordmill.inputs.rows.cell_types import CellTypes
from recordmill.inputs.rows.facts import JoinedRows, picked
from recordmill.inputs.rows.listing import Listing, RowRange
from recordmill.inputs.rows.reading import name_of_rows, place_of_row, read_rows, reading_of
from recordmill.inputs.rows.samples import RowSamples
from recordmill.keys import Places
from recordmill.schemas.rows import RowsConfig


class Wanted(NamedTuple):
    """Rows of one range."""

    row_range: RowRange
    places: Places
    """Within the range, ascending."""
    numbers: Places
    """Within the file."""


def wanted_rows(listing: Listing, places: Places) -> list[Wanted]:
    """Takes ascending places in the listing."""
    edges, numbers = places.searchsorted(listing.starts), listing.numbers_at(places)
    spans = (
        (at, slice(edges[at], edges[at + 1])) for at in np.flatnonzero(np.diff(edges)).tolist()
    )
    return [
        Wanted(listing.ranges[at], places[span] - int(listing.starts[at]), numbers[span])
        for at, span in spans
    ]


@dataclass
class Picked:
    """A batch of rows to convert."""

    source: JoinedRows
    rows: Rows
    """The columns that are stored, with the types that they have in the dataset."""
    numbers: Places
    span: slice
    """Where they are among all that were asked for."""

    def name(self, at: int) -> str:
        if self.source.names is not None:
            return str(self.source.names[at].as_py())
        return numbered_name(name_of_rows(self.source.container), int(self.numbers[at]))

    def place(self, at: int) -> str:
        return place_of_row(self.source.container, int(self.numbers[at]))


class Picker(NamedTuple):
    config: RowsConfig
    samples: RowSamples | None
    cell_types: CellTypes

    def batches(self, wanted: Sequence[Wanted]) -> Iterator[Picked]:
        done = 0
        for (container, part), places, numbers in wanted:
            start = first = 0
            for rows in read_rows(container, part, reading_of(self.config)):
                stop = int(places.searchsorted(first + rows.count))
                if stop > start:
                    source = JoinedRows(
                        container, rows.taken(places[start:stop] - first), self.config, self.samples
                    )
                    typed = self.cell_types.applied(picked(source.rows, self.config))
                    yield Picked(
                        source, typed, numbers[start:stop], slice(done + start, done + stop)
                    )
                start, first = stop, first + rows.count
                if start == len(places):
                    break
            if start < len(places):
                raise InputError(container.path, "it has fewer rows than it just had.", TRY_AGAIN)
            done += len(places)
