"""From the listing to the rows that can be placed, and the rejects of the others."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from recordmill.dataset.parent import Parent
from recordmill.errors import InputError, RecordmillError, Reject
from recordmill.formats.columns.arrow import Coded
from recordmill.formats.marks import literal_flag, marks_in
from recordmill.inputs.labels import class_table, no_label, unlisted_label
from recordmill.inputs.log import InputLog, check_rejects
from recordmill.inputs.rows.listing import Listing
from recordmill.inputs.splits.bonds import examples
from recordmill.inputs.splits.given import given_split, split_named
from recordmill.inputs.splits.members import FREE, Splits
from recordmill.keys import Places, repeats_in
from recordmill.schemas.rows import RowsConfig
from recordmill.schemas.splits import SPLIT_FILES

_MOST_REPORTED = 1000
_MEND = "Mend the row."

Judge = Callable[[str], Reject | None]
"""From a cell, the reject of any row that has it, without the row's place."""


@dataclass
class Usable:
    """Each column has a value for each of the places."""

    places: Places
    groups: Coded
    labels: Coded
    given: Splits
    classes: list[str]
    rejected: Places
    config: RowsConfig
    """With the splits that the layout gives."""


def _lacking(cells: list[str], heading: str, config: RowsConfig) -> dict[str, Reject]:
    """Returns the reject for each of a column's cells that counts as empty."""
    literal = [*config.literal_cells, *(f"{config.stratify_column}={e}" for e in config.classes)]
    rejects = {}
    for mark in marks_in(cells, heading, literal):
        hint = f" If '{mark}' is a value, pass {literal_flag(mark, heading)}." if mark else ""
        rejects[mark] = Reject("", f"it has no {heading}.", f"Fill it in.{hint}")
    return rejects


def _group_judge(groups: list[str], config: RowsConfig) -> Judge:
    if config.group_by:
        return {
            "": Reject("", "--group_by finds nothing in its name.", "Widen the expression.")
        }.get
    lacking = [
        _lacking([group.split("\0")[at] for group in groups], heading, config)
        for at, heading in enumerate(config.group_column)
    ]

    def judge(group: str) -> Reject | None:
        return next(filter(None, map(dict.get, lacking, group.split("\0"))), None)

    return judge


def _label_judge(labels: list[str], config: RowsConfig) -> Judge:
    if config.label_by:
        return {"": no_label("", config.label_by)}.get
    return (_lacking(labels, config.stratify_column, config) if config.stratify_column else {}).get


def _given_splits(cells: list[str], config: RowsConfig) -> tuple[dict[str, int], dict[str, Reject]]:
    splits, rejects = dict[str, int](), dict[str, Reject]()
    marks = marks_in(cells, config.split_column or "", config.literal_cells)
    for cell in cells if config.split_by or config.split_column else ():
        try:
            splits[cell] = given_split("" if cell in marks else cell, "", "its name", config)
        except InputError as error:
            rejects[cell] = error.reject
    return splits, rejects


class _Rejects:
    """Each row gets the first reject that is found for it."""

    def __init__(self, count: int) -> None:
        self.is_rejected: NDArray[np.bool_] = np.zeros(count, bool)
        self._found: list[tuple[Places, Places, list[Reject | None]]] = []

    def judge(self, cells: Coded, judge: Judge) -> None:
        rejects = list(map(judge, cells.names))
        if any(rejects):
            is_unfit = np.array(list(map(bool, rejects)))[cells.numbers]
            places = np.flatnonzero(is_unfit & ~self.is_rejected)
            self.is_rejected[places] = True
            self._found.append((places, cells.numbers[places], rejects))

    def enter(self, listing: Listing, config: RowsConfig, log: InputLog) -> None:
        """Raises if there are too many, and then lists only the first of millions."""
        count = int(self.is_rejected.sum()) + len(log.rejects)
        is_fatal = count >= len(listing) or (
            config.max_rejects != "all" and count > config.max_rejects
        )
        for places, cells, rejects in self._found:
            some = slice(_MOST_REPORTED if is_fatal else None)
            for place, cell in zip(
                listing.describe(places[some]), cells[some].tolist(), strict=True
            ):
                reject = rejects[cell]
                assert reject
                log.rejects.append(Reject(place, reject.reason, reject.remedy))
        check_rejects(log.rejects, len(listing), config.max_rejects, count)


def _refuse_repeated_names(listing: Listing, places: Places, config: RowsConfig) -> None:
    repeats, firsts = repeats_in(listing.ids_at(places))

    def describe(cases: Places) -> list[str]:
        later, earlier = places[repeats[cases]], places[firsts[cases]]
        sides = listing.names_at(later), listing.describe(earlier), listing.describe(later)
        return [f"'{name}' is {one} and {other}" for name, one, other in zip(*sides, strict=True)]

    if len(repeats):
        raise RecordmillError(
            f"A name is used twice: {examples(np.arange(len(repeats)), describe, 3)}. Nothing was "
            f"written. Give each row its own {config.name_column}, or leave out --name_column, and "
            "pass --group_column to keep such rows together.",
            code="bad_input",
        )


def _with_layout(config: RowsConfig, given: Coded) -> RowsConfig:
    splits = set(filter(None, map(split_named, given.names)))
    if not config.may_split_by_layout or len(splits) < 2:
        return config
    return config.model_copy(update={"split_by": SPLIT_FILES})


def usable_rows(listing: Listing, config: RowsConfig, parent: Parent, log: InputLog) -> Usable:
    rejects, tables = _Rejects(len(listing)), listing.tables
    rejects.judge(tables.coded("fault"), lambda fault: Reject("", fault, _MEND) if fault else None)
    groups, labels, given = map(tables.coded, ("group", "label", "given"))
    config = _with_layout(config, given)
    rejects.judge(groups, _group_judge(groups.names, config))
    rejects.judge(labels, _label_judge(labels.names, config))
    splits, unfit_splits = _given_splits(given.names, config)
    rejects.judge(given, unfit_splits.get)
    classes: list[str] = []
    if config.has_classes and not rejects.is_rejected.all():
        present = labels.at(~rejects.is_rejected).in_order().names
        classes = class_table(present, listing.ranges[0].container.path, config, parent)
        known = set(classes)
        rejects.judge(labels, lambda label: None if label in known else unlisted_label("", label))
    rejects.enter(listing, config, log)
    places = np.flatnonzero(~rejects.is_rejected).astype(np.int32)
    if listing.are_named:
        _refuse_repeated_names(listing, places, config)
    own = places if len(places) < len(listing) else slice(None)
    return Usable(
        places,
        groups.at(own).in_order(),
        labels.at(own).in_order(),
        given.at(own).mapped(lambda cell: splits.get(cell, FREE), np.int8),
        classes,
        np.flatnonzero(rejects.is_rejected),
        config,
    )
