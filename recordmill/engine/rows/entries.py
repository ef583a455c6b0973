"""Rows' warnings and stats. Few of them differ, so each is kept once, and rows refer to it."""

import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from recordmill.engine.result import Entry, Result
from recordmill.inputs.rows.listing import Listing
from recordmill.keys import Places

_MOST_NAMED = 20


def text_of(entry: Entry) -> str:
    warnings = sorted({text for text, _ in entry.warnings})
    return json.dumps([warnings, entry.stats, entry.images], sort_keys=True)


def entry_of(text: str) -> Entry:
    """A row that was never converted has an empty text."""
    warnings, stats, images = json.loads(text or '[[], null, ""]')
    return Entry(warnings=[(each, "") for each in warnings], stats=stats, images=images)


def enter_entries(
    entries: Sequence[Entry],
    numbers: Places,
    places: Places,
    has_records: NDArray[np.bool_],
    listing: Listing,
    result: Result,
) -> dict[int, str]:
    """Enters each entry in use under the name of one row that has it, for the job's review.

    `numbers` says which entry the row at each of the places has. Returns the names by those.
    """
    counts = np.bincount(numbers, minlength=len(entries))
    records = np.bincount(numbers[has_records], minlength=len(entries))
    some_place = np.zeros(len(entries), np.int64)
    some_place[numbers[::-1]] = places[::-1]
    used = np.flatnonzero(counts).tolist()
    names = dict(zip(used, listing.describe(some_place[used]), strict=True))
    by_warning: dict[str, list[int]] = {}
    for number, name in names.items():
        result.entries.add(name, replace(entries[number], records=int(records[number])))
        for text in {text for text, _ in entries[number].warnings}:
            by_warning.setdefault(text, []).append(number)
    for text, own in by_warning.items():
        concerned = places[np.isin(numbers, own)]
        result.warn(text, *listing.describe(concerned[:_MOST_NAMED]), count=len(concerned))
    return names
