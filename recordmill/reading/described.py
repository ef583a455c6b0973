"""Reading records by their manifest's description alone."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.dataset.outputs import Output
from recordmill.formats.images import decode_pixels
from recordmill.schemas.description import SHAPE_SUFFIX, Feature, Features, merged_shape, tables_of
from recordmill.schemas.features import parse_message
from recordmill.schemas.manifest import Manifest


def described_features(outputs: Iterable[Output]) -> Features | None:
    """Returns the features that all these outputs have, if their manifests describe any."""
    merged: Features | None = None
    for output in {id(each): each for each in outputs}.values():
        if not isinstance(output.manifest, Manifest) or not (features := output.manifest.features):
            return None
        if features.keys() != (merged := merged or dict(features)).keys():
            return None
        for name, feature in features.items():
            shape = {"shape": merged_shape(feature.shape, merged[name].shape)}
            merged[name], feature = (
                each.model_copy(update=shape) for each in (merged[name], feature)
            )
            if merged[name] != feature or (feature.shape is None and not feature.has_shape_key):
                return None
    return merged


def _flat(feature: Feature, stored: Any) -> NDArray[Any]:
    kind = "bytes_list" if feature.stored == "raw" else feature.stored
    if stored.WhichOneof("kind") not in (kind, None):
        raise ValueError(f"it is not a {kind}")
    values = getattr(stored, kind).value
    if feature.stored == "raw":
        (data,) = values
        return np.frombuffer(bytearray(data), np.dtype(feature.dtype).newbyteorder("<"))
    if feature.stored == "float_list":
        # As bytes, since Python's floats would be slow and would alter some NaNs.
        packed = bytearray(stored.float_list.SerializeToString())
        return np.frombuffer(packed, "<f4", len(values), len(packed) - 4 * len(values))
    if feature.stored == "int64_list":
        numbers = np.array(values, np.int64)
        narrow = numbers.astype(feature.dtype, copy=False)
        if (narrow != numbers).any():
            raise ValueError(f"{feature.dtype} cannot hold it")
        return narrow
    return np.array([each.decode() if feature.dtype == "text" else each for each in values], object)


def _array(feature: Feature, stored: Any, shape: Any = None) -> NDArray[Any]:
    flat = _flat(feature, stored)
    if shape is None:
        array = flat.reshape(()) if feature.shape == () else flat
    else:
        array = flat.reshape(tuple(shape.int64_list.value))
    if not feature.admits(array.shape):
        raise ValueError(f"its shape is {array.shape}")
    return array


def described_arrays(
    features: Features, payload: bytes, only: Features | None = None
) -> dict[str, Any]:
    """Returns an array per feature, or a list of them. Raises ValueError if the record differs."""
    context, lists = parse_message(payload)
    keys = {name: each.is_sequence for name, each in features.items()}
    keys |= {name + SHAPE_SUFFIX: False for name, each in features.items() if each.has_shape_key}
    if keys != dict.fromkeys(context, False) | dict.fromkeys(lists, True):
        raise ValueError(f"it has the features {', '.join(sorted([*context, *lists]))}")
    arrays: dict[str, Any] = {}
    for name, feature in (only or features).items():
        try:
            if feature.is_sequence:
                arrays[name] = [_array(feature, step) for step in lists[name]]
            else:
                shape = context[name + SHAPE_SUFFIX] if feature.has_shape_key else None
                arrays[name] = _array(feature, context[name], shape)
        except ValueError as error:
            raise ValueError(f"its {name} is not {feature}: {error}") from error
    return arrays


def _value(feature: Feature, array: Any) -> Any:
    if isinstance(array, list):
        return [_value(feature, step) for step in array]
    if feature.dtype == "image":
        for place in np.ndindex(array.shape):
            array[place] = decode_pixels(array[place])
    return array if array.ndim else array[()]


def stored_values(feature: Feature, stored: Any) -> Any:
    return _value(feature, _array(feature, stored))


def decode_described(
    features: Features, payload: bytes, only: Features | None = None
) -> dict[str, Any]:
    arrays, features = described_arrays(features, payload, only), only or features
    record = {name: _value(feature, arrays[name]) for name, feature in features.items()}
    for name, feature in features.items():
        if feature.masks_of:
            none = np.zeros((0, *record[feature.masks_of].shape[:2], 1), np.uint8)
            record[name] = np.stack(list(record[name])) if len(record[name]) else none
    for table, columns in tables_of(features).items():
        record[table] = np.stack([record[name] for name in columns], axis=-1)
    return record
