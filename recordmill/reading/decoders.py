"""From payloads to the values that a reader gives: one record at a time, or a batch by column."""

import contextlib
import functools
from collections import UserList
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from recordmill.reading.choice.features import needed_features, require_features
from recordmill.reading.columns import ColumnDecoder
from recordmill.reading.described import decode_described, stored_values
from recordmill.schemas.description import Features, Members
from recordmill.schemas.features import parse_message

# Joining larger records takes fresh pages of memory, which costs more than it saves.
_MOST_JOINED_BYTES = 16 << 10


class Records(UserList[dict[str, Any]]):
    """A batch. It is held by column, as `collate` wants it, until a record is asked for."""

    columns: dict[str, Any] | None = None

    @classmethod
    def of(cls, columns: dict[str, Any]) -> "Records":
        records = cls.__new__(cls)
        records.columns = columns
        return records

    @functools.cached_property
    def data(self) -> list[dict[str, Any]]:  # type: ignore[override]
        # The records may be changed from here on, and the columns would not follow.
        columns, self.columns = self.columns or {}, None
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@dataclass(frozen=True)
class DescribedDecoder:
    """For records whose manifest describes their features."""

    features: Features
    wanted: Sequence[str] | None = None

    @functools.cached_property
    def _needed(self) -> Features:
        names = needed_features(self.wanted, self.features, "it") if self.wanted else self.features
        return {name: self.features[name] for name in names}

    def __call__(self, payload: bytes) -> dict[str, Any]:
        record = decode_described(self.features, payload, self._needed)
        return {name: record[name] for name in self.wanted} if self.wanted else record

    @functools.cached_property
    def _by_column(self) -> ColumnDecoder | None:
        return ColumnDecoder.of(self.features, self.wanted or list(self.features))

    def batch(self, payloads: Sequence[bytes]) -> Sequence[dict[str, Any]]:
        if payloads and self._by_column:
            # One by one, the error says what is wrong.
            with contextlib.suppress(ValueError, DecodeError):
                if len(payloads[0]) <= _MOST_JOINED_BYTES:
                    return Records.of(self._by_column(payloads))
                return [Records.of(self._by_column([each]))[0] for each in payloads]
        return list(map(self, payloads))


def _writable(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) and not value.flags.writeable else value


@dataclass(frozen=True)
class PickingDecoder:
    """For a job's own decoder, which gives all features."""

    decode: Callable[[bytes], dict[str, Any]]
    wanted: Sequence[str] | None = None

    def __call__(self, payload: bytes) -> dict[str, Any]:
        record = self.decode(payload)
        require_features(self.wanted or (), record, "a record")
        return {name: _writable(record[name]) for name in self.wanted or record}


def decode_members(members: Members, payload: bytes) -> dict[str, Any]:
    """Decodes only these, which must each be one plain value."""
    stored = parse_message(payload)[0]
    return {name: stored_values(each.feature, stored[each.key]) for name, each in members.items()}


def decode_all(decode: Callable[[bytes], Any], payloads: Iterable[bytes]) -> Sequence[Any]:
    if isinstance(decode, DescribedDecoder):
        return decode.batch(list(payloads))
    return list(map(decode, payloads))
