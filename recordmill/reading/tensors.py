"""Parsing described records with TensorFlow's own ops."""

import os
from collections.abc import Callable
from typing import Any

from recordmill.engine.outputs import owners_of
from recordmill.errors import RecordmillError, import_tensorflow
from recordmill.reading.described import described_features
from recordmill.reading.promises import find_checked
from recordmill.schemas.config import absolute_path
from recordmill.schemas.description import SHAPE_SUFFIX, Feature

_LISTS = {"int64_list": "int64", "float_list": "float32"}
# decode_raw lacks these.
_SIGNED = {"uint32": "int32", "uint64": "int64"}
_PNG_DEPTH_OFFSET = 24


def _image(tf: Any, data: Any, dtype: str) -> Any:
    start = tf.strings.substr(data, 0, _PNG_DEPTH_OFFSET + 1)
    is_deep = tf.equal(tf.strings.substr(start, 1, 3), b"PNG") & tf.equal(
        tf.strings.substr(start, _PNG_DEPTH_OFFSET, 1), b"\x10"
    )
    message = "An image has 16 bits. Pass image_dtype='uint16'."
    with tf.control_dependencies([tf.debugging.Assert(~is_deep | (dtype != "uint8"), [message])]):
        return tf.case(
            [
                (is_deep, lambda: tf.cast(tf.io.decode_png(data, dtype=tf.uint16), dtype)),
                # The quick default is a few levels off what every other decoder gives.
                (
                    tf.io.is_jpeg(data),
                    lambda: tf.cast(tf.io.decode_jpeg(data, dct_method="INTEGER_ACCURATE"), dtype),
                ),
            ],
            lambda: tf.cast(tf.io.decode_image(data, expand_animations=False), dtype),
        )


def _tensor(tf: Any, name: str, feature: Feature, parsed: Any, image_dtype: str) -> Any:
    values = parsed[name]
    if feature.stored == "raw":
        signed = tf.io.decode_raw(values[0], _SIGNED.get(feature.dtype, feature.dtype))
        values = tf.bitcast(signed, feature.dtype) if feature.dtype in _SIGNED else signed
    elif feature.stored == "int64_list":
        values = tf.cast(values, feature.dtype)
    if feature.has_shape_key:
        values = tf.reshape(values, parsed[name + SHAPE_SUFFIX])
    elif feature.shape == ():
        values = values[0]
    values = tf.ensure_shape(values, feature.shape)
    is_one_image = feature.dtype == "image" and feature.shape == ()
    return _image(tf, values, image_dtype) if is_one_image else values


def record_parser(
    path: str | os.PathLike[str], *, image_dtype: str = "uint8"
) -> Callable[[Any], dict[str, Any]]:
    """For `tf.data.Dataset.map`: parses the records of the `build` or `patches` dataset at `path`.

    Each feature becomes a tensor of its own type and shape, and a feature list a ragged one. An
    image is decoded to (H, W, C), and never rescaled. A list of images stays encoded.
    """
    found, _ = find_checked([str(absolute_path(path))], check_manifest=True)
    if not (features := described_features(owners_of(each.path for each in found.files).values())):
        raise RecordmillError(
            f"{path}: no manifest describes one set of features for it. Give one dataset that "
            "build or patches wrote. The other jobs' records have classes, such as Pair."
        )
    tf = import_tensorflow()
    context, lists = dict[str, Any](), dict[str, Any]()
    for name, feature in features.items():
        spec = tf.io.RaggedFeature(tf.as_dtype(_LISTS.get(feature.stored, "string")))
        if feature.is_sequence:
            lists[name.removeprefix("feature_lists/")] = spec
        else:
            context[name] = spec
        if feature.has_shape_key:
            context[name + SHAPE_SUFFIX] = tf.io.RaggedFeature(tf.int64)

    def parse(payload: Any) -> dict[str, Any]:
        if lists:
            parsed, steps = tf.io.parse_single_sequence_example(payload, context, lists)
        else:
            parsed, steps = tf.io.parse_single_example(payload, context), {}
        return {
            name: steps[name.removeprefix("feature_lists/")]
            if feature.is_sequence
            else _tensor(tf, name, feature, parsed, image_dtype)
            for name, feature in features.items()
        }

    return parse
