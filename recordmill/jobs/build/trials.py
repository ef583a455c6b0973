"""Trying a converter on one input, to learn the features and sizes of its records."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from recordmill.jobs.build.features import Described, Seen, describe, record_bytes

_DESCRIBED_RECORDS = 100
_DESCRIBED_BYTES = 32 << 20
_COUNTED_RECORDS = 10_000
_COUNTED_BYTES = 256 << 20


class Trial(NamedTuple):
    """What the converter gave for one input, as far as it was let run."""

    records: list[Described]
    bytes_each: float
    counted: int
    is_whole: bool

    @classmethod
    def of_json(cls, fields: Sequence[Any]) -> "Trial":
        records, *sizes = fields
        return cls([{name: Seen(*own) for name, own in each.items()} for each in records], *sizes)


def trial_of(records: Iterable[Any], path: str) -> Trial:
    described, size, count = list[Described](), 0, 0
    for count, record in enumerate(records, 1):
        if count <= _DESCRIBED_RECORDS and size < _DESCRIBED_BYTES:
            described.append(describe(record, path))
            size += record_bytes(record)
        if count >= _COUNTED_RECORDS or count * size > _COUNTED_BYTES * len(described):
            return Trial(described, size / len(described), count, False)
    return Trial(described, size / (len(described) or 1), count, True)
