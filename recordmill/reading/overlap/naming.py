"""Telling users which record is meant."""

import bisect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from recordmill.reading.keys import as_words
from recordmill.reading.overlap.survey import Survey
from recordmill.schemas.features import parse_message
from recordmill.schemas.reading import OverlapConfig

# The likeliest first.
_NAMES = [
    re.compile(pattern, re.I)
    for pattern in (
        r"^(?!mask|label).*(file_?name|path)",
        r"^name$|slide|source",
        r"name|(\b|_)id$",
    )
]
_PLACES = re.compile(r"loc_[xy]|origin|center")
_MOST_CHARACTERS = 300


class Record(NamedTuple):
    side: str
    file: str
    record: int
    """Its number in that file."""
    name: str
    """As the record stores it, if it does."""

    def __str__(self) -> str:
        place = f"{self.file}, record {self.record:,}"
        return f"{self.name} ({place})" if self.name else place


def stored_name(payload: bytes) -> str:
    try:
        features = parse_message(payload)[0]
    except ValueError:
        return ""
    keys = sorted(features)
    for key in (key for pattern in _NAMES for key in keys if pattern.search(key)):
        values = features[key].bytes_list.value
        if len(values) == 1 and len(values[0]) < _MOST_CHARACTERS:
            place = [
                at
                for key in filter(_PLACES.fullmatch, keys)
                for at in features[key].int64_list.value
            ]
            return as_words(values[0]) + (f" at {','.join(map(str, place[:4]))}" if place else "")
    return ""


def fetch(
    survey: Survey, numbers: Iterable[int], config: OverlapConfig
) -> Iterator[tuple[int, Record, bytes]]:
    """Reads each file that has any of these records once, as far as the last of them."""
    by_file = defaultdict(set)
    for number in numbers:
        at = bisect.bisect(survey.firsts, number) - 1
        by_file[at].add(number - survey.firsts[at])
    for at, wanted in sorted(by_file.items()):
        file = survey.contents.files[at]
        path = file.path
        for record, payload in zip(range(max(wanted) + 1), file.payloads(config), strict=False):
            if record in wanted:
                found = Record(survey.name, path, record, stored_name(payload))
                yield survey.firsts[at] + record, found, payload
