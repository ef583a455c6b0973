"""The tables that a version gets: one for each shard, and one of the rows without a record."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from recordmill import storage
from recordmill.dataset.catalogue import CONVERTED, REJECTED
from recordmill.dataset.layout import row_table_path
from recordmill.dataset.row_history import as_gone
from recordmill.dataset.row_tables import (
    CELLS,
    joined,
    taken,
    with_columns,
    write_table,
)
from recordmill.dataset.staging import StagedFile
from recordmill.engine.plan import Plan
from recordmill.engine.rows.changes import REJECTED_ROW
from recordmill.engine.rows.reuse import Lines
from recordmill.engine.rows.touched import Touched, shuffles_records, sort_keys
from recordmill.engine.run import Run
from recordmill.engine.shards import stage_file
from recordmill.formats.columns.arrow import Coded, offsets_of
from recordmill.inputs.splits.kept import keeps_splits
from recordmill.keys import NOWHERE, Places, order_of


def _written(touched: Touched, records: Places, split: int, config: Any) -> Lines:
    """Returns the records of a split's new shards, in their order."""
    rows = touched.to_convert()
    rows = rows[((touched.splits == split) & (records > 0))[rows]]
    copied = touched.known.copied if touched.known else ()
    if not copied and records.max(initial=0) <= 1 and not shuffles_records(config):
        # Their ranks then are their order, which takes no sorting and a third of the memory.
        by_rank = np.full(np.count_nonzero(touched.splits == split), NOWHERE, np.int32)
        by_rank[touched.ranks[rows]] = rows
        return Lines(by_rank[by_rank != NOWHERE], np.zeros(len(rows), np.int32))
    counts = records[rows]
    numbers = np.zeros(len(rows), np.int32)
    if counts.max(initial=0) > 1:
        numbers = (np.arange(counts.sum()) - offsets_of(counts)[:-1].repeat(counts)).astype(
            np.int32
        )
        rows = rows.repeat(counts)
    pieces = [Lines(rows, numbers)]
    for lines in copied:
        is_own = (lines.rows != NOWHERE) & (touched.splits[lines.rows] == split)
        pieces.append(Lines(lines.rows[is_own], lines.numbers[is_own]))
    rows, numbers = map(np.concatenate, zip(*pieces, strict=True))
    order = order_of(sort_keys(touched.first_keys(rows), numbers, config))
    return Lines(rows[order], numbers[order])


def _shards(
    plan: Plan[Any], touched: Touched, records: Places
) -> Iterator[tuple[str, Lines | int]]:
    """Yields each one's name, with its records, or with its earlier number if its table stays."""
    known = touched.known
    for series in plan.destination.series:
        files = [each.file for each in plan.result.files if series.could_name(each.file.name)]
        kept = []
        if known:
            kept = [at for at in known.kept if series.could_name(known.stored.files[at].name)]
            for file, number in zip(files, kept, strict=False):
                yield file.name, known.relisted.get(number, number)
        split = list(plan.config.shares).index(series.split)
        lines, first = _written(touched, records, split, plan.config), 0
        for file in files[len(kept) :]:
            some = slice(first, first + file.records)
            first = some.stop
            yield file.name, Lines(lines.rows[some], lines.numbers[some])


class TableWriter:
    """`records` and `entries` have a value for each touched row."""

    def __init__(
        self, plan: Plan[Any], touched: Touched, records: Places, entries: Coded, run: Run
    ) -> None:
        self._plan, self._touched, self._run = plan, touched, run
        self._records, self._entries = records, entries
        listing = touched.listing
        columns = (
            [*listing.stored_columns, CELLS] if plan.config.samples else listing.stored_columns
        )
        self._listed = listing.tables.in_one_piece(touched.places, columns)

    def _lines(self, rows: Places, numbers: Places | int) -> Any:
        touched, records = self._touched, self._records[rows]
        return with_columns(
            touched.listing.with_names(taken(self._listed, rows), touched.places[rows]),
            split=Coded(touched.splits[rows], list(self._plan.config.shares)),
            status=Coded((records == REJECTED_ROW).view(np.int8), [CONVERTED, REJECTED]),
            records=records.clip(min=0),
            number=numbers,
            entry=self._entries.at(rows),
        )

    def _other_rows(self) -> Any:
        """A row that comes back, and any new one of its group, belongs where it was."""
        touched, known = self._touched, self._touched.known
        unplaced = touched.listing.lines_at(touched.rejected)
        tables = [self._lines(np.flatnonzero(self._records <= 0), 0)]
        if known and keeps_splits(self._plan.config) and self._plan.config.is_split:
            tables.append(as_gone(known.stored, known.absent))
        # No later row is to be taken for one of these, which has no split to give it.
        tables.append(
            with_columns(
                unplaced, key=0, content=0, split="", status=REJECTED, records=0, number=0, entry=""
            )
        )
        return joined(tables)

    def _staged(self, path: str, table: Any) -> StagedFile:
        data = io.BytesIO()
        write_table(joined([table]), data)
        return stage_file(storage.split(path)[1], "parquet", data, self._run)

    def _table_of(self, shard: tuple[str, Lines | int]) -> tuple[str, StagedFile]:
        name, lines = shard
        path, known = row_table_path(self._plan.destination.path(name)), self._touched.known
        if isinstance(lines, Lines):
            return path, self._staged(path, self._lines(*lines))
        assert known
        file = known.stored.tables[lines].model_copy(update={"name": storage.split(path)[1]})
        return path, StagedFile(known.stored.paths[lines], file)

    def write(self) -> dict[str, StagedFile]:
        """Returns the tables by their documented paths."""
        tables = dict(map(self._table_of, _shards(self._plan, self._touched, self._records)))
        path = self._plan.destination.other_rows_path
        return tables | {path: self._staged(path, self._other_rows())}
