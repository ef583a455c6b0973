"""Parsing records with TensorFlow's own ops."""

import os
from collections.abc import Callable
from typing import Any

from recordmill.errors import RecordmillError, import_tensorflow
from recordmill.reading.described import described_features
from recordmill.reading.inference import WHOLE_PAYLOAD
from recordmill.reading.opening import open_files
from recordmill.schemas.config import absolute_path
from recordmill.schemas.description import (
    Feature,
    ImageForm,
    Member,
    Members,
    is_fixed,
    members_of,
    tables_of,
)

TENSORFLOWS_FORMATS = ("BMP", "GIF", "JPEG", "PNG")
_ANY_IMAGE = ImageForm(formats=TENSORFLOWS_FORMATS, dtypes=("uint16", "uint8"), shape=(None,) * 3)
_LISTS = {"int64_list": "int64", "float_list": "float32"}
# decode_raw lacks these.
_SIGNED = {"uint32": "int32", "uint64": "int64"}
_PNG_DEPTH_OFFSET = 24

Parser = Callable[[Any], dict[str, Any]]


def _png_with_any_clear_colour(tf: Any, data: Any, depth: str) -> Any:
    """TensorFlow drops that transparency unless it is asked for four channels."""
    head = tf.strings.split(data, "IDAT", maxsplit=1)[0]
    is_grey = tf.equal(tf.strings.substr(data, _PNG_DEPTH_OFFSET + 1, 1), b"\0")
    return tf.cond(
        tf.size(tf.strings.split(head, "tRNS", maxsplit=1)) > 1,
        lambda: tf.io.decode_png(data, 4, depth)[..., :: tf.where(is_grey, 3, 1)],
        lambda: tf.io.decode_png(data, 0, depth),
    )


def _image(tf: Any, data: Any, form: ImageForm, dtype: str) -> Any:
    stated = form.shape[-1] if form.shape else None
    channels = stated if stated in (1, 3, 4) else 0

    def png(depth: str) -> Any:
        if form.has_clear_colour:
            return tf.cast(_png_with_any_clear_colour(tf, data, depth), dtype)
        return tf.cast(tf.io.decode_png(data, channels, depth), dtype)

    def jpeg() -> Any:
        # The quick default is a few levels off what every other decoder gives.
        return tf.cast(tf.io.decode_jpeg(data, channels, dct_method="INTEGER_ACCURATE"), dtype)

    def other() -> Any:
        return tf.cast(tf.io.decode_image(data, expand_animations=False), dtype)

    if form.formats == ("JPEG",):
        return jpeg()
    if form.formats == ("PNG",) and len(form.dtypes) == 1:
        return png(*form.dtypes)
    start = tf.strings.substr(data, 0, _PNG_DEPTH_OFFSET + 1)
    is_png = tf.equal(tf.strings.substr(start, 1, 3), b"PNG")
    is_deep = is_png & tf.equal(tf.strings.substr(start, _PNG_DEPTH_OFFSET, 1), b"\x10")
    cases = [(is_deep, lambda: png("uint16")), (is_png, lambda: png("uint8"))]
    message = "An image has 16 bits. Pass image_dtype='uint16'."
    may_lose_bits = dtype == "uint8" and "uint16" in form.dtypes
    with tf.control_dependencies(
        [tf.debugging.Assert(~is_deep, [message])] if may_lose_bits else []
    ):
        return tf.case([*cases, (tf.io.is_jpeg(data), jpeg)], other)


def _images(tf: Any, files: Any, member: Member, image_dtype: str | None) -> Any:
    form, shape = member.image or _ANY_IMAGE, member.feature.shape
    dtype = image_dtype or min(form.dtypes)

    def one(data: Any) -> Any:
        return tf.ensure_shape(_image(tf, data, form, dtype), form.shape)

    if shape == ():
        return one(files)
    if shape is None or len(shape) > 1 or not is_fixed(form.shape):
        return files
    return tf.map_fn(one, files, fn_output_signature=tf.TensorSpec(form.shape, dtype))


def _masks(tf: Any, files: Any, image: Any) -> Any:
    masks = tf.cond(
        tf.size(files) > 0,
        lambda: tf.map_fn(lambda e: tf.io.decode_png(e, 1), files, fn_output_signature=tf.uint8),
        lambda: tf.zeros([0, tf.shape(image)[0], tf.shape(image)[1], 1], tf.uint8),
    )
    return tf.ensure_shape(masks, [None, *image.shape[:2], 1])


def _spec(tf: Any, member: Member) -> Any:
    feature, dtype = member.feature, tf.as_dtype(_LISTS.get(member.feature.stored, "string"))
    if feature.stored == "raw" and not feature.is_sequence:
        return tf.io.FixedLenFeature([], dtype)
    if is_fixed(feature.shape) and all(feature.shape or ()) and not feature.is_sequence:
        return tf.io.FixedLenFeature(feature.shape, dtype)
    return tf.io.RaggedFeature(dtype)


def _raw_numbers(tf: Any, data: Any, dtype: str) -> Any:
    numbers = tf.io.decode_raw(data, _SIGNED.get(dtype, dtype))
    return tf.bitcast(numbers, dtype) if dtype in _SIGNED else numbers


def _steps(tf: Any, feature: Feature, steps: Any) -> Any:
    if feature.stored != "raw":
        return steps
    # Each step is one value of little-endian bytes.
    data = steps.flat_values
    numbers = _raw_numbers(tf, tf.strings.reduce_join(data), feature.dtype)
    lengths = tf.strings.length(data) // tf.as_dtype(feature.dtype).size
    return tf.RaggedTensor.from_row_lengths(numbers, tf.cast(lengths, tf.int64))


def _tensor(tf: Any, member: Member, parsed: dict[str, Any], batch: list[Any]) -> Any:
    feature, values = member.feature, parsed[member.key]
    if feature.stored == "raw":
        values = _raw_numbers(tf, values, feature.dtype)
    elif feature.stored == "int64_list":
        values = tf.cast(values, feature.dtype)
    if is_fixed(feature.shape):
        return tf.reshape(values, [*batch, *(feature.shape or ())])
    if member.sizes:
        sizes = [
            parsed[each] if isinstance(each, str) else tf.constant([each], tf.int64)
            for each in member.sizes
        ]
        values = tf.reshape(values, tf.concat(sizes, 0))
    return tf.ensure_shape(values, feature.shape)


def parses_batches(members: Members) -> bool:
    """Tells whether `parser` takes a batch of payloads too, which is far quicker for small ones."""
    return all(
        is_fixed(feature.shape)
        and all(feature.shape or ())
        and not feature.is_sequence
        and feature.dtype != "image"
        for feature in (each.feature for each in members.values())
    )


def parser(members: Members, image_dtype: str | None = None) -> Parser:
    tf = import_tensorflow()
    if members == WHOLE_PAYLOAD:
        return lambda payload: dict.fromkeys(members, payload)
    context, lists = dict[str, Any](), dict[str, Any]()
    for each in members.values():
        if each.feature.is_sequence:
            lists[each.key.removeprefix("feature_lists/")] = _spec(tf, each)
            continue
        context[each.key] = _spec(tf, each)
        for key in () if is_fixed(each.feature.shape) else each.sizes:
            context |= {key: tf.io.RaggedFeature(tf.int64)} if isinstance(key, str) else {}
    tables = tables_of({name: each.feature for name, each in members.items()})

    def parse(payload: Any) -> dict[str, Any]:
        is_a_batch, steps = tf.convert_to_tensor(payload).shape.rank == 1, {}
        batch = [tf.shape(payload)[0]] if is_a_batch else []
        if lists:
            parsed, steps = tf.io.parse_single_sequence_example(payload, context, lists)
        else:
            parsed = (tf.io.parse_example if batch else tf.io.parse_single_example)(
                payload, context
            )
        record = {}
        for name, each in members.items():
            if each.feature.is_sequence:
                own = steps[each.key.removeprefix("feature_lists/")]
                record[name] = _steps(tf, each.feature, own)
            elif each.feature.dtype == "image" and not each.feature.masks_of:
                record[name] = _images(tf, _tensor(tf, each, parsed, batch), each, image_dtype)
            else:
                record[name] = _tensor(tf, each, parsed, batch)
        for name, each in members.items():
            if each.feature.masks_of:
                record[name] = _masks(tf, record[name], record[each.feature.masks_of])
        for table, columns in tables.items():
            record[table] = tf.stack([record[name] for name in columns], axis=-1)
        return record

    return parse


def record_parser(
    path: str | os.PathLike[str], *, image_dtype: str = "uint8", version: int | None = None
) -> Callable[[Any], dict[str, Any]]:
    """For `tf.data.Dataset.map`: parses a dataset whose manifest describes its features.

    Each feature becomes a tensor of its own type and shape, and a feature list a ragged one. An
    image is decoded to (H, W, C), and never rescaled. A list of images stays encoded.
    """
    opened = open_files([str(absolute_path(path))], check_manifest=True, version=version)
    owners = opened.listed_files.owners
    features = described_features(owners[e.path] for e in opened.found.files if e.path in owners)
    if not features:
        raise RecordmillError(
            f"{path}: no manifest describes one set of features for it. Give one dataset, or "
            "use recordmill.load."
        )
    return parser(members_of(features), image_dtype)
