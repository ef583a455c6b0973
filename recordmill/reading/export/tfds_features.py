"""Each feature in TFDS's terms, and how its stored form must change if TFDS cannot read that."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from recordmill.schemas.description import STRINGS, Feature, Member, Shape, is_fixed
from recordmill.schemas.example import Example
from recordmill.schemas.features import feature_values

_CLASSES = "tensorflow_datasets.core.features."
_DECODED_FORMATS = {"JPEG", "PNG", "BMP"}

Rewrite = Callable[[Any, dict[str, Any], Any], None]
"""From a record's features and feature lists, fills in the features of a new Example."""


class Mapped(NamedTuple):
    description: dict[str, Any]
    rewrite: Rewrite | None = None
    note: str = ""


def _described(kind: str, key: str, **content: Any) -> dict[str, Any]:
    return {"pythonClassName": _CLASSES + kind, key: content}


def features_dict(features: dict[str, Any]) -> dict[str, Any]:
    return _described("features_dict.FeaturesDict", "featuresDict", features=features)


def class_label(names: Sequence[str]) -> dict[str, Any]:
    return _described("class_label_feature.ClassLabel", "classLabel", numClasses=len(names))


def _dimensions(shape: Shape) -> dict[str, list[int]]:
    return {"dimensions": [-1 if each is None else each for each in shape or ()]}


def tensor(dtype: str, shape: Shape, encoding: str = "none") -> dict[str, Any]:
    content = {"dtype": "string" if dtype in STRINGS else dtype, "shape": _dimensions(shape)}
    return _described("tensor_feature.Tensor", "tensor", encoding=encoding, **content)


def _image(key: str, member: Member, names: Sequence[str]) -> Mapped:
    form = member.image
    is_odd = form and (len(form.dtypes) > 1 or set(form.formats) - _DECODED_FORMATS)
    if not form or not form.shape or is_odd or (form.has_clear_colour and form.shape[2] != 4):
        note = f"'{key}' stays encoded, since TFDS would fail on its images or alter some."
        return Mapped(tensor("bytes", ()), note=note)
    # TensorFlow takes no other count of channels as an argument.
    shape = (*form.shape[:2], form.shape[2] if form.shape[2] in (1, 3, 4) else None)
    content = {"dtype": form.dtypes[0], "shape": _dimensions(shape)}
    note = f"TFDS decodes the JPEGs in '{key}' by TensorFlow's quick method, a few levels off ours."
    if names and shape[2] == 1:
        label = {"label": {"numClasses": len(names)}, "useColormap": True}
        description = _described("labeled_image.LabeledImage", "image", **content, **label)
    else:
        description = _described("image_feature.Image", "image", **content)
    return Mapped(description, note=note * ("JPEG" in form.formats))


def _sequence_of(feature: dict[str, Any]) -> dict[str, Any]:
    return _described("sequence_feature.Sequence", "sequence", feature=feature, length=-1)


def _step_values(feature: Feature, step: Any) -> Sequence[Any]:
    """Returns a step's values as TFDS stores them, one for each number."""
    if feature.stored != "raw":
        return list(getattr(step, feature.stored).value)
    data = b"".join(step.bytes_list.value)
    if feature.dtype == "uint32":
        return list(np.frombuffer(data, "<u4").tolist())
    size = np.dtype(feature.dtype).itemsize
    if is_fixed(feature.shape):
        return [data]
    return [data[at : at + size] for at in range(0, len(data), size)]


def _sequence(key: str, member: Member) -> Mapped:
    """TFDS reads Examples only, so a feature list's steps are joined."""
    feature, is_ragged = member.feature, not is_fixed(member.feature.shape)
    kind, encoding = feature.stored, "none"
    if feature.stored == "raw" and feature.dtype == "uint32":
        # TensorFlow cannot decode uint32 from bytes.
        kind = "int64_list"
    elif feature.stored == "raw":
        kind, encoding = "bytes_list", "bytes"

    def rewrite(_: Any, lists: dict[str, Any], new: Any) -> None:
        steps = [_step_values(feature, step) for step in lists.get(member.key, ())]
        flat = getattr(new[f"{key}/ragged_flat_values" if is_ragged else key], kind)
        flat.SetInParent()
        for values in steps:
            flat.value.extend(values)
        if is_ragged:
            lengths = new[f"{key}/ragged_row_lengths_0"].int64_list
            lengths.SetInParent()
            lengths.value.extend(map(len, steps))

    # TFDS takes a sequence of sequences for ragged, and refuses one of tensors that vary.
    if is_ragged:
        step = _sequence_of(tensor(feature.dtype, (), encoding))
    else:
        step = tensor(feature.dtype, feature.shape, encoding)
    return Mapped(_sequence_of(step), rewrite)


def _raw_bytes(member: Member, features: Any) -> bytes:
    if member.feature.stored == "raw":
        return bytes(features[member.key].bytes_list.value[0])
    if member.feature.stored == "float_list":
        # As bytes, since Python's floats would alter some NaNs.
        floats = features[member.key].float_list
        packed: bytes = floats.SerializeToString()
        return packed[len(packed) - 4 * len(floats.value) :]
    dtype = np.dtype(member.feature.dtype).newbyteorder("<")
    return feature_values(features[member.key]).astype(dtype).tobytes()


def _with_its_shape(key: str, member: Member) -> Mapped:
    def rewrite(features: Any, _: dict[str, Any], new: Any) -> None:
        sizes = [
            size
            for each in member.sizes
            for size in ([each] if isinstance(each, int) else features[each].int64_list.value)
        ]
        new[f"{key}/shape"].int64_list.value.extend(sizes)
        new[f"{key}/value"].bytes_list.value.append(_raw_bytes(member, features))

    return Mapped(tensor(member.feature.dtype, member.feature.shape, "bytes"), rewrite)


def _as_numbers(key: str, member: Member, shape: Shape) -> Mapped:
    def rewrite(features: Any, _: dict[str, Any], new: Any) -> None:
        values = np.frombuffer(_raw_bytes(member, features), "<u4")
        new[key].int64_list.SetInParent()
        new[key].int64_list.value.extend(values.tolist())

    return Mapped(tensor("uint32", shape), rewrite)


def mapped(key: str, member: Member, names: Sequence[str]) -> Mapped:
    feature, shape = member.feature, member.feature.shape
    if feature.is_sequence:
        return _sequence(key, member)
    if feature.dtype == "image" and shape == ():
        return _image(key, member, names)
    if feature.dtype == "text" and shape == ():
        return Mapped(_described("text_feature.Text", "text"))
    if names and shape == ():
        return Mapped(class_label(names))
    # TensorFlow cannot decode uint32 from bytes.
    is_raw_uint32 = (feature.dtype, feature.stored) == ("uint32", "raw")
    note, varying = "", 2 if shape is None else shape.count(None)
    if varying > 1 and shape and feature.dtype not in STRINGS and not is_raw_uint32:
        return _with_its_shape(key, member)
    if varying > 1 or (varying and not math.prod(each for each in shape or () if each is not None)):
        shape, note = (None,), f"'{key}' is flat, since TFDS cannot hold its shape, {feature}."
    if is_raw_uint32:
        return _as_numbers(key, member, shape)._replace(note=note)
    encoding = "bytes" if feature.stored == "raw" else "none"
    return Mapped(tensor(feature.dtype, shape, encoding), note=note)


def rewritten(features: Any, lists: dict[str, Any], rewrites: dict[str, Rewrite | None]) -> Any:
    example = Example()
    new = example.features.feature
    for key, rewrite in rewrites.items():
        if rewrite:
            rewrite(features, lists, new)
        elif key in features:
            new[key].CopyFrom(features[key])
    return example
