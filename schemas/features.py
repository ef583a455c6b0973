"""Anyone's `Example` or `SequenceExample` as NumPy arrays."""

from collections.abc import Collection
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from recordmill.schemas.example import SequenceExample

_DTYPES = {"int64_list": np.int64, "float_list": np.float32}


def feature_values(feature: Any) -> NDArray[Any]:
    """Returns int64, float32, or bytes objects. NumPy's own strings would drop trailing zeros."""
    kind = feature.WhichOneof("kind")
    if kind in _DTYPES:
        return np.array(getattr(feature, kind).value, _DTYPES[kind])
    return np.array(list(feature.bytes_list.value), object)


def parse_whole(payload: bytes) -> Any:
    """Raises ValueError unless it is an Example or a SequenceExample, and nothing more."""
    # An Example is a SequenceExample without feature lists.
    try:
        message = SequenceExample.FromString(payload)
    except DecodeError as error:
        raise ValueError("the record is not an Example or a SequenceExample") from error
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() != size:
        raise ValueError("the record is a protobuf, but not an Example or a SequenceExample")
    return message


def parse_message(payload: bytes) -> tuple[Any, dict[str, Any]]:
    """Returns the features and the feature lists. Raises ValueError for any other payload."""
    message = parse_whole(payload)
    features = message.context.feature
    return features, {
        f"feature_lists/{name}" if name in features else name: steps.feature
        for name, steps in sorted(message.feature_lists.feature_list.items())
    }


def decode_features(payload: bytes) -> dict[str, Any]:
    """Returns an array for each feature, and a list of arrays for each feature list."""
    features, lists = parse_message(payload)
    decoded: dict[str, Any] = {name: feature_values(features[name]) for name in sorted(features)}
    return decoded | {name: list(map(feature_values, steps)) for name, steps in lists.items()}


def single_values(payload: bytes, but: Collection[str]) -> dict[str, str | int]:
    """Returns the texts and numbers that a record has beside its schema's own features."""
    features = parse_message(payload)[0]
    firsts = {
        name: feature_values(features[name])[0] for name in sorted(features) if name not in but
    }
    return {
        name: value.decode() if isinstance(value, bytes) else int(value)
        for name, value in firsts.items()
    }
