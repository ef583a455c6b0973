"""From payloads to the values that a reader gives: one record at a time, or a batch by column."""

import functools
import math
from collections import UserList
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from recordmill.reading.choice.features import needed_features, require_features
from recordmill.reading.described import decode_described, stored_values
from recordmill.schemas.description import Feature, Features, Members, is_fixed
from recordmill.schemas.example import Example
from recordmill.schemas.features import parse_message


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


def _has_a_column(feature: Feature) -> bool:
    if feature.is_sequence or feature.dtype == "image" or not is_fixed(feature.shape):
        return False
    return feature.shape == () if feature.stored == "bytes_list" else all(feature.shape or ())


def _column(feature: Feature, stored: Sequence[Any]) -> Any:
    """Raises ValueError if some record differs from the description."""
    shape: Any = len(stored), *(feature.shape or ())
    if feature.stored == "int64_list":
        numbers = np.array([each.int64_list.value[:] for each in stored], np.int64).reshape(shape)
        narrow = numbers.astype(feature.dtype, copy=False)
        if narrow is not numbers and (narrow != numbers).any():
            raise ValueError(feature)
        return narrow
    dtype = np.dtype(feature.dtype if feature.stored != "bytes_list" else "u1").newbyteorder("<")
    size = math.prod(shape[1:]) * dtype.itemsize
    if feature.stored == "float_list":
        # A packed list is a tag, its length in 7 bits to a byte, and the values.
        head = 1 + -(-size.bit_length() // 7)
        pieces = [each.float_list.SerializeToString()[head:] for each in stored]
    else:
        pieces = [value for (value,) in (each.bytes_list.value[:] for each in stored)]
    if feature.stored == "bytes_list":
        return [each.decode() for each in pieces] if feature.dtype == "text" else pieces
    if set(map(len, pieces)) != {size}:
        raise ValueError(feature)
    return np.frombuffer(bytearray().join(pieces), dtype).reshape(shape)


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

    def _columns(self, payloads: Sequence[bytes]) -> dict[str, Any]:
        maps = [Example.FromString(each).features.feature for each in payloads]
        keys = len(self.features) + sum(each.has_shape_key for each in self.features.values())
        columns = {
            name: _column(self.features[name], [each[name] for each in maps])
            for name in self.wanted or self.features
        }
        # Asking a map for a key that it lacks adds that, so this comes last.
        if set(map(len, maps)) != {keys}:
            raise ValueError(keys)
        return columns

    def batch(self, payloads: Sequence[bytes]) -> Sequence[dict[str, Any]]:
        if payloads and all(map(_has_a_column, self._needed.values())):
            try:
                return Records.of(self._columns(payloads))
            except (ValueError, DecodeError):
                # One by one, the record is named.
                pass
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
