"""Records to `tf.train.Example` bytes, checked against the dataset's features on the way.

Filling protobuf's messages takes several times as long as a small converter does. So the wrapping
around each value is made by hand, once for each size, and the tests hold it against protobuf.
"""

import functools
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import numpy as np

from recordmill.errors import InputError
from recordmill.formats.images.encoded import EncodedImage
from recordmill.formats.tfrecord.wire import entry_head, field_head, int64_entry, varint
from recordmill.jobs.build.features import disagreement, payload_of
from recordmill.jobs.build.values import Unfit, as_value
from recordmill.reading.described import described_arrays
from recordmill.schemas.description import SHAPE_SUFFIX, Feature, Features, Shape, merged_shape
from recordmill.schemas.example import MAX_RECORD_BYTES

_MOST_CACHED = 4096
_INT64 = range(-(2**63), 2**63)
_FLOAT64 = struct.Struct("<d")

Encode = Callable[[Any], bytes]


class _Differs(Exception):
    pass


class _Cache(dict[Any, bytes]):
    def __init__(self, make: Encode) -> None:
        self._make = make

    def __missing__(self, key: Any) -> bytes:
        if len(self) > _MOST_CACHED:
            self.clear()
        made = self[key] = self._make(key)
        return made


class Encoder:
    """For one input's records. `shapes` gets what they have in common, by feature."""

    def __init__(
        self, features: Features, path: str, stored_image: Callable[[str, EncodedImage], bytes]
    ) -> None:
        self.shapes: dict[str, Shape] = {}
        self._features, self._path, self._stored_image = features, path, stored_image
        self._entries = [(name, self._encoder(name, features[name])) for name in sorted(features)]
        self._heads = _Cache(functools.partial(field_head, 1))

    def payloads(self, records: Iterable[Any]) -> Iterator[bytes]:
        entries, heads = self._entries, self._heads
        for number, record in enumerate(records):
            try:
                if type(record) is not dict and not isinstance(record, Mapping):
                    payload = self._ready_made(record)
                elif len(record) == len(entries):
                    body = b"".join([encode(record[name]) for name, encode in entries])
                    payload = heads[len(body)] + body
                else:
                    raise _Differs
            except UnicodeEncodeError as error:
                reason = f"its record {number:,} has text that is not Unicode: {error}."
                raise InputError(self._path, reason, "Yield it as bytes.") from error
            except (_Differs, KeyError, Unfit) as error:
                raise disagreement(record, number, self._features, self._path) from error
            if len(payload) > MAX_RECORD_BYTES:
                reason = (
                    f"its record {number:,} has {len(payload):,} bytes, which protobuf cannot hold."
                )
                raise InputError(self._path, reason, "Yield it in pieces of under 2 GB.")
            yield payload

    def _ready_made(self, record: Any) -> bytes:
        payload = payload_of(record)
        if payload is None:
            raise _Differs
        try:
            arrays = described_arrays(self._features, payload)
        except ValueError as error:
            raise _Differs from error
        for name, found in arrays.items():
            for array in found if isinstance(found, list) else [found]:
                self._note(name, array.shape)
        return payload

    def _note(self, name: str, shape: tuple[int, ...]) -> None:
        self.shapes[name] = merged_shape(self.shapes.get(name, shape), shape)

    def _shape_entry(self, name: str, feature: Feature, shape: tuple[int, ...]) -> bytes:
        if feature.is_sequence or not feature.admits(shape):
            raise _Differs
        self._note(name, shape)
        return int64_entry(name + SHAPE_SUFFIX, shape) if feature.has_shape_key else b""

    def _general(self, name: str, feature: Feature, given: Any) -> bytes:
        array = as_value(given).as_dtype(feature.dtype)
        if array is None:
            raise _Differs
        if (
            isinstance(given, list)
            and not given
            and feature.shape
            and None not in feature.shape[1:]
        ):
            array = array.reshape(0, *cast(Any, feature.shape[1:]))
        shape = self._shape_entry(name, feature, array.shape)
        if feature.stored == "int64_list":
            return shape + int64_entry(name, array.astype(np.int64).ravel().tolist())
        if feature.stored != "bytes_list":
            data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
            return b"".join([shape, entry_head(name, feature.stored, len(data)), data])
        items = array.ravel().tolist()
        if feature.dtype != "bytes":
            is_text = feature.dtype == "text"
            items = [each.encode() if is_text else self._stored_image(name, each) for each in items]
        data = b"".join(piece for each in items for piece in (field_head(1, len(each)), each))
        return b"".join(
            [shape, entry_head(name, feature.stored, len(data), is_one_value=False), data]
        )

    def _encoder(self, name: str, feature: Feature) -> Encode:
        """Returns a short cut for the usual type of value, which leaves any other to `_general`."""
        general = functools.partial(self._general, name, feature)
        by_size = _Cache(functools.partial(entry_head, name, feature.stored))
        scalar = feature.dtype if feature.shape == () and not feature.is_sequence else None

        def text(value: Any) -> bytes:
            return (
                by_size[len(data := value.encode())] + data
                if type(value) is str
                else general(value)
            )

        def string(value: Any) -> bytes:
            return by_size[len(value)] + value if type(value) is bytes else general(value)

        def whole(value: Any) -> bytes:
            if (type(value) is int and value in _INT64) or type(value) is np.int64:
                data = varint(int(value) % 2**64)
                return by_size[len(data)] + data
            return general(value)

        def real(value: Any) -> bytes:
            return by_size[8] + _FLOAT64.pack(value) if isinstance(value, float) else general(value)

        quick = {"text": text, "bytes": string, "int64": whole, "float64": real}.get(scalar or "")
        if quick:
            return quick
        if feature.stored not in ("raw", "float_list"):
            return general
        dtype = np.dtype(feature.dtype).newbyteorder("<")
        by_shape = _Cache(
            lambda shape: (
                self._shape_entry(name, feature, shape)
                + entry_head(name, feature.stored, math.prod(shape) * dtype.itemsize)
            )
        )
        kinds = np.ndarray, np.memmap, dtype.type

        def numbers(value: Any) -> bytes:
            if type(value) in kinds and value.dtype == dtype:
                return by_shape[value.shape] + cast(bytes, value.tobytes())
            return general(value)

        return numbers
