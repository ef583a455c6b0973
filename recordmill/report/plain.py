"""What can be shown of anyone's records."""

import contextlib
from collections.abc import Iterator
from typing import Any

from recordmill.errors import InputError
from recordmill.formats.images import decode_pixels, open_picture
from recordmill.formats.tfrecord.index_files import existing_indexes, matching_index
from recordmill.reading.inspection import describe_features, feature_rows, features_of
from recordmill.report.datasets import Dataset
from recordmill.report.figures import Figure, Section, figure, photo, scaled_to
from recordmill.schemas.manifest import Details

_SAMPLE = 100
_SHOWN = 14
_SIDE = 148
_MOST_PIXELS = 1 << 26
_COUNTED_FILES = 200
_COUNTED_BYTES = 64 << 20


def _count_records(dataset: Dataset) -> None:
    """Takes an index's count, and else reads small files for as long as the budget lasts."""
    budget = _COUNTED_BYTES
    for file in dataset.files[:_COUNTED_FILES]:
        found = matching_index(existing_indexes(file.path), file)
        if found:
            dataset.records[file.path] = len(found[1])
        elif file.size <= budget:
            budget -= max(sum(len(each) + 16 for each in dataset.payloads(file, budget)), file.size)


def _pictures(features: dict[str, Any]) -> Iterator[Figure]:
    for name, values in features.items():
        first = values[0] if len(values) else None
        with contextlib.suppress(InputError):
            if isinstance(first, bytes):
                open_picture(name, first, _MOST_PIXELS).check()
                yield figure(name, scaled_to(photo(decode_pixels(first)), _SIDE), is_photo=True)


def plain_sections(dataset: Dataset) -> Iterator[Section]:
    _count_records(dataset)
    payloads = list(dataset.sample(_SAMPLE))
    found = describe_features(payloads)
    note = f"The features are those of {found['sampled']:,} records from the starts of the files."
    if found["not_examples"]:
        note += f" {found['not_examples']:,} of them are neither Example nor SequenceExample."
    dataset.details = Details(tables={"features": feature_rows(found)}, notes=[note])
    rows: list[list[Figure]] = []
    for payload in payloads:
        if len(rows) < _SHOWN:
            rows += [[each] for each in _pictures(features_of(payload) or {})]
    if rows:
        yield Section(
            "Images", "From the first sampled records that hold an image file.", rows[:_SHOWN]
        )
