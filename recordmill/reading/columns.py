"""Decoding a batch of small records at once, which is three times as fast as one by one."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from recordmill.schemas.description import SHAPE_SUFFIX, Feature, Features, is_fixed
from recordmill.schemas.example import Examples


def _has_a_column(feature: Feature | None) -> bool:
    if not feature or feature.dtype == "image" or not is_fixed(feature.shape):
        return False
    return feature.shape == () if feature.stored == "bytes_list" else all(feature.shape or ())


def _size(feature: Feature) -> int:
    return math.prod(side or 0 for side in feature.shape or ())


def _column(feature: Feature, values: Any, records: int) -> Any:
    """`values` are its bytes in each record, or a row of its numbers for each."""
    if feature.stored == "bytes_list":
        return [each.decode() for each in values] if feature.dtype == "text" else values
    dtype = np.dtype(feature.dtype).newbyteorder("<")
    if feature.stored == "raw":
        if set(map(len, values)) != {_size(feature) * dtype.itemsize}:
            raise ValueError(feature)
        column = np.frombuffer(bytearray().join(values), dtype)
    else:
        column = values.astype(dtype, order="C")
        if dtype != values.dtype and (column != values).any():
            raise ValueError(feature)
    return column.reshape(records, *feature.shape or ())


@dataclass(frozen=True)
class ColumnDecoder:
    """For records that all have as many values under each key. Raises ValueError for others."""

    wanted: Features
    lists: Mapping[bytes, tuple[str, int]]
    """By key, the kind of its list and how many values that has."""

    @classmethod
    def of(cls, features: Features, wanted: Sequence[str]) -> "ColumnDecoder | None":
        lists = {}
        for name, each in features.items():
            is_raw = each.stored == "raw"
            if each.is_sequence or each.shape is None or not (is_raw or is_fixed(each.shape)):
                return None
            lists[name.encode()] = ("bytes_list", 1) if is_raw else (each.stored, _size(each))
            if each.has_shape_key:
                lists[(name + SHAPE_SUFFIX).encode()] = "int64_list", len(each.shape)
        if not all(_has_a_column(features.get(name)) for name in wanted):
            return None
        return cls({name: features[name] for name in wanted}, lists)

    def __call__(self, payloads: Sequence[bytes]) -> dict[str, Any]:
        entries, records = Examples.FromString(b"".join(payloads)).features.entries, len(payloads)
        keys = entries.keys[:]
        order = keys[: len(self.lists)]
        if set(order) != self.lists.keys() or keys != order * records:
            raise ValueError(order)
        starts, widths = {}, Counter[str]()
        for key in order:
            kind, count = self.lists[key]
            starts[key] = widths[kind]
            widths[kind] += count
        if any(len(getattr(entries.values, e).value) != records * widths[e] for e in widths):
            raise ValueError(widths)

        # As bytes, since Python's floats would be slow and would alter some NaNs.
        packed, floats = (
            entries.values.float_list.SerializeToString(),
            records * widths["float_list"],
        )
        numbers = {
            "float_list": np.frombuffer(packed, "<f4", floats, len(packed) - 4 * floats),
            "int64_list": np.array(entries.values.int64_list.value[:], np.int64),
        }
        columns = {}
        for name, feature in self.wanted.items():
            (kind, count), start = self.lists[name.encode()], starts[name.encode()]
            if kind == "bytes_list":
                values = entries.values.bytes_list.value[start :: widths[kind]]
            else:
                values = numbers[kind].reshape(records, -1)[:, start : start + count]
            columns[name] = _column(feature, values, records)
        return columns
