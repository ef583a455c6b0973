"""What the plan must know of each row of a batch: its name, digests, group, class and split."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.dataset.row_matching import STANDS_OUT
from recordmill.errors import InputError
from recordmill.formats.columns.arrow import (
    Pieces,
    as_arrow,
    is_list,
    repeated,
    texts,
)
from recordmill.formats.columns.digests import digests_of
from recordmill.formats.columns.rows import CELLS, NAME, Rows
from recordmill.formats.containers.archives import KEY
from recordmill.formats.containers.base import is_among
from recordmill.formats.containers.delimited import ROW_LABELS
from recordmill.inputs.input import Input
from recordmill.inputs.labels import label_of
from recordmill.inputs.rows.reading import name_of_rows
from recordmill.inputs.rows.samples import RowSamples, ids_of
from recordmill.inputs.splits.given import group_of
from recordmill.keys import Keys, scrambled
from recordmill.schemas.rows import RowsConfig
from recordmill.schemas.splits import SPLIT_FILES, SPLIT_FOLDERS

# Rows with fewer bytes than this in floats, arrays and long texts may well agree by chance.
_LEAST_TELLING_BYTES = 64
_LEAST_LONG_BYTES = 32
_FLOAT_BYTES = 8
_OWN_NAMES = (KEY, "id")


def picked(rows: Rows, config: RowsConfig) -> Rows:
    """Returns the columns that are stored, or that the user's function gets."""
    if not config.columns:
        return rows
    return rows.only(name for name in rows.columns if is_among(name, config.columns))


@dataclass
class JoinedRows:
    """Some rows of a container, joined with the samples table."""

    container: Input
    rows: Rows
    config: RowsConfig
    samples: RowSamples | None

    def _own_text(self, path: str) -> Any:
        """A null is empty, and so are all rows if they lack the column."""
        values = self.rows.at(path)
        if values is None:
            return repeated("", self.rows.count)
        if is_list(values.type) or pa.types.is_struct(values.type):
            reason = f"its column '{path}' has several values in a row, and a flag needs one."
            raise InputError(self.container.path, reason, "Name a column of text or numbers.")
        values = values.cast(pa.large_string())
        if values.null_count:
            values = values.fill_null("")
        return pc.utf8_trim_whitespace(values) if CELLS in self.rows.meanings.values() else values

    @functools.cached_property
    def names(self) -> Any:
        """None if the rows are only numbered."""
        return self._own_text(self.config.name_column) if self.config.name_column else None

    @functools.cached_property
    def own_names(self) -> Any:
        """As `names`, or else those that the format gives: a member's stem, a sequence's id."""
        if self.names is not None:
            return self.names
        own = [name for name in _OWN_NAMES if self.rows.meanings.get(name) == NAME]
        return self._own_text(own[0]) if own else None

    @functools.cached_property
    def sample_lines(self) -> Any:
        assert self.samples
        return self.samples.lines_of(self.own_names)

    @functools.cached_property
    def cells(self) -> Rows:
        """Each row's line of the samples table."""
        cells = self.samples.cells_at(self.sample_lines) if self.samples else {}
        return Rows(cells, self.rows.count)

    def has(self, path: str) -> bool:
        """Tells whether it has a column that a flag names. --columns may name a group of arrays."""
        if self.rows.at(path) is not None:
            return True
        if path in self.config.columns:
            return any(name.startswith(f"{path}/") for name in self.rows.columns)
        return path != self.config.name_column and self.cells.at(path) is not None

    def text(self, path: str) -> Any:
        """Returns a column of the samples table, or else of the container."""
        cells = self.cells.at(path)
        return self._own_text(path) if cells is None else cells

    def _found(self, find: Callable[[str, str], str | None], pattern: str) -> Any:
        """Returns what a function finds in each row's own name, or else in the container's."""
        in_file = find(name_of_rows(self.container), pattern) or ""
        if self.own_names is None:
            return repeated(in_file, self.rows.count)
        return texts([find(name, pattern) or in_file for name in self.own_names.to_pylist()])

    @functools.cached_property
    def groups(self) -> Any:
        config = self.config
        if config.group_by:
            return self._found(group_of, config.group_by)
        cells = [self.text(path) for path in config.group_column]
        return pc.binary_join_element_wise(*cells, texts(["\0"])[0]) if cells else None

    def labels(self) -> Any:
        config = self.config
        if config.label_by:
            return self._found(label_of, config.label_by)
        return self.text(config.stratify_column) if config.stratify_column else None

    def given_splits(self) -> Any:
        """As they are spelt."""
        config = self.config
        if config.split_column:
            return self.text(config.split_column)
        if config.split_by and config.split_by != SPLIT_FILES:
            return self._found(group_of, config.split_by)
        in_file = group_of(name_of_rows(self.container), SPLIT_FILES)
        if in_file:
            return repeated(in_file, self.rows.count)
        stems = self._own_text(KEY).to_pylist() if KEY in self.rows.columns else []
        return texts([group_of(stem, SPLIT_FOLDERS) or "" for stem in stems]) if stems else None

    def digests(self) -> tuple[Keys, Keys]:
        """Returns each row's key, which covers all that its records depend on, and its content.

        The content leaves out what names and places a row, so that a copy is known under another
        name. It leaves out the group too, unless the rest is so little that it may recur by chance.
        """
        rows, config = self.rows, self.config
        keys, contents = np.zeros((2, rows.count), np.uint64)
        telling_bytes, stored = np.zeros(rows.count, np.int64), picked(rows, config).columns
        naming = [path for path, meaning in rows.meanings.items() if meaning == NAME]
        naming += filter(None, [config.name_column, config.split_column, *config.group_column])
        if ROW_LABELS in stored and "column 2" not in stored:
            naming.append(ROW_LABELS)
        left_out = set(map(str.casefold, naming))
        for name, values in rows.columns.items():
            for path, own, sizes, is_float in digests_of(name, values):
                keys += own
                if name in stored and path.casefold() not in left_out:
                    contents += own
                    if sizes is not None:
                        telling_bytes += np.where(sizes >= _LEAST_LONG_BYTES, sizes, 0)
                    elif is_float:
                        telling_bytes += _FLOAT_BYTES
        if self.samples:
            keys += self.samples.keys[self.sample_lines]
        stands_out = telling_bytes >= _LEAST_TELLING_BYTES
        # Rows of nothing but names have no content to compare.
        contents = np.where(contents == 0, keys, contents)
        if config.is_grouped and not stands_out.all():
            contents += np.where(stands_out, np.uint64(0), scrambled(ids_of(self.groups)))
        return keys, contents & ~STANDS_OUT | stands_out

    def facts(self) -> dict[str, Any]:
        """Returns the columns of the listing. A column that no flag fills is None."""
        count, (keys, contents) = self.rows.count, self.digests()
        faults = dict(self.rows.faults)
        if self.samples:
            for at in np.flatnonzero(self.sample_lines < 0).tolist():
                faults.setdefault(at, f"{self.config.samples} has no row for it.")
        if self.names is not None:
            for at in np.flatnonzero(Pieces.of(self.names).sizes == 0).tolist():
                faults[at] = self.rows.faults.get(at, f"it has no {self.config.name_column}.")
        labels = self.labels()
        if self.config.label_by:
            keys += scrambled(ids_of(labels))
        return {
            "name": self.names,
            "id": None if self.names is None else as_arrow(ids_of(self.names)),
            "key": as_arrow(keys),
            "content": as_arrow(contents),
            "group": self.groups,
            "label": labels,
            "cells": self.samples.joined_cells(self.cells.columns) if self.samples else None,
            "given": self.given_splits(),
            "fault": texts([faults.get(at, "") for at in range(count)]) if faults else None,
        }
