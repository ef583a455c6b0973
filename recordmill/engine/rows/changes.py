"""What a run does to the parent version's rows, for the guards and the summary."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.dataset.catalogue import CONVERTED
from recordmill.dataset.parent import Parent
from recordmill.dataset.row_tables import column, numbers_in
from recordmill.engine.guards import (
    Cases,
    Comparison,
    Difference,
    judge,
    splits_with_the_same_files,
)
from recordmill.engine.plan import Plan
from recordmill.engine.rows.touched import Known, Touched
from recordmill.formats.columns.arrow import Coded
from recordmill.keys import Places

REJECTED_ROW = -1
"""In the place of a row's number of records."""

_MOST_NAMED = 10


def _cases(which: NDArray[np.bool_], known: Known, places: Places, words: Any = None) -> Cases:
    """`words` gives what follows the name of the row at an index."""
    cases = np.flatnonzero(which)
    first = cases[:_MOST_NAMED]
    names = known.stored.names_at(places[first]) if len(first) else []
    if words:
        names = [f"{name} {words(at)}" for name, at in zip(names, first.tolist(), strict=True)]
    return Cases(len(cases), names)


def _difference(
    plan: Plan[Any], parent: Parent, touched: Touched, known: Known, records: Places | None
) -> Difference:
    """The columns here have the absent rows first, and then the touched ones that were there."""
    places, names = np.concatenate([known.absent, known.match.earlier]), list(plan.config.shares)
    lines = known.stored.take(places, ["split", "status", "records"])
    was_in = Coded.of(column(lines, "split"))
    was_there = Coded.of(column(lines, "status")).mapped(CONVERTED.__eq__, bool)
    had = numbers_in(lines, "records")

    def padded(values: NDArray[Any], if_absent: Any) -> NDArray[Any]:
        return np.concatenate([np.full(len(known.absent), if_absent, values.dtype), values])

    has = padded(had[len(known.absent) :] if records is None else records[known.rows], REJECTED_ROW)
    splits, is_absent = padded(touched.splits[known.rows], 0), has == REJECTED_ROW
    is_there, has_same_key = was_there & ~is_absent, padded(known.match.has_same_key, False)
    is_renamed = is_there & ~padded(known.match.has_same_name, True) & touched.listing.are_named
    is_moved = is_there & (
        was_in.mapped(lambda e: names.index(e) if e in names else -1, np.int8) != splits
    )
    losses = np.where(was_there, had - has.clip(min=0), 0).clip(min=0)
    is_alike = bool(parent.catalogue and parent.catalogue.header.signature == plan.signature)
    settled = splits_with_the_same_files(plan, parent, plan.config.freeze)
    may_differ = np.zeros(len(places), bool)
    if records is not None:
        is_remade = ~padded(known.is_reused, True) & ((had != has) | (not is_alike))
        may_differ = is_remade & ~was_in.mapped(settled.__contains__, bool)
    is_thawed = was_there & was_in.mapped(plan.config.freeze.__contains__, bool)
    is_thawed &= is_absent | is_moved | ~has_same_key | may_differ

    def split_before(at: int) -> str:
        return was_in.names[int(was_in.numbers[at])]

    def thaw(at: int) -> str:
        fault = "has changed" if is_alike else "would get other records from these settings"
        if is_absent[at] or is_moved[at]:
            fault = "is gone or rejected" if is_absent[at] else f"would move to {names[splits[at]]}"
        return f"in {split_before(at)} {fault}"

    return Difference(
        before=known.inputs,
        changed=int(np.count_nonzero(is_there & ~has_same_key & ~is_renamed)),
        gone=_cases(was_there & is_absent | is_renamed, known, places),
        moved=_cases(
            is_moved, known, places, lambda at: f"from {split_before(at)} to {names[splits[at]]}"
        ),
        frozen=_cases(is_thawed, known, places, thaw),
        shrunk=_cases(was_there & is_absent | (losses > 0), known, places),
        lost_records=int(losses.sum()),
        records=known.records,
    )


def compare_rows(
    plan: Plan[Any], parent: Parent, touched: Touched, records: Places | None = None
) -> Comparison:
    """`records` has those of each touched row, once they are made."""
    known, now = touched.known, int(touched.counts.by_class.sum())
    difference = _difference(plan, parent, touched, known, records) if known else None
    return judge(difference, now, plan, parent, records is None).having_reused(touched.reused)
