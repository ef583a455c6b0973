"""The pairs job's config, and its record."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from recordmill.errors import import_tensorflow
from recordmill.schemas.annotations import PLACING, OutlinesAsMasks
from recordmill.schemas.config import (
    AnyPath,
    Cumulative,
    ImageJobConfig,
    Shards,
    SizesShards,
    lower_case,
)
from recordmill.schemas.description import Feature, Member, Members, unnamed
from recordmill.schemas.example import Example, encode_example
from recordmill.schemas.splits import SplitConfig

MOST_CLASS_ID = 65_535
# The text chunk that follows the header of a PNG whose last channel is no transparency.
LAST_CHANNEL_IS_DATA = b"Comment\0The last channel is data."
_PNG_DEPTH_OFFSET, _PNG_TEXT_OFFSET = 24, 41
_ENTRY = re.compile(r"[\s,;]*(\([^)]*\)|[^=:,;]+?)\s*[=:]\s*(\d+)[\s,;]*")


class Pair(NamedTuple):
    """An encoded image and its mask, with their paths under the folders that were given."""

    image: bytes
    mask: bytes
    image_filename: str
    mask_filename: str

    def encode(self) -> bytes:
        values = self.image, self.mask, self.image_filename.encode(), self.mask_filename.encode()
        return encode_example(dict(zip(self._fields, values, strict=True)))

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        features = Example.FromString(payload).features.feature
        image, mask, *names = (features[name].bytes_list.value[0] for name in cls._fields)
        return cls(image, mask, names[0].decode(), names[1].decode())

    @classmethod
    def feature_spec(cls) -> dict[str, Any]:
        tf = import_tensorflow()
        return {name: tf.io.FixedLenFeature([], tf.string) for name in cls._fields}

    @classmethod
    def parse(
        cls,
        payload: Any,
        *,
        image_channels: int = 3,
        mask_channels: int | None = None,
        image_dtype: Any = "uint8",
        mask_dtype: Any = "uint8",
    ) -> tuple[Any, Any]:
        """For `tf.data.Dataset.map`: returns the image and the mask as (H, W, C) tensors.

        Grey is repeated to fill the channels, and channels beyond them, such as alpha, are dropped.
        It is an error if the types cannot hold a file's values, or if classes would merge. A
        mask's values are labels, so as integers they are never rescaled.

        A mask has one channel. A colour mask needs `mask_channels=3` in a traced function, as in
        `map`, whose shapes are set before any record is seen. An eager call finds that by itself.
        """
        tf = import_tensorflow()
        record = tf.io.parse_single_example(payload, cls.feature_spec())
        return (
            _parsed_image(tf, record["image"], image_channels, tf.as_dtype(image_dtype)),
            _parsed_mask(tf, record["mask"], mask_channels, tf.as_dtype(mask_dtype)),
        )


def _png_has(tf: Any, data: Any, offset: int, wanted: bytes) -> Any:
    start = tf.strings.substr(data, 0, offset + len(wanted))
    # Padded, since a short file of another format may end before the offset.
    found = tf.strings.substr(tf.strings.join([start, bytes(offset)]), offset, len(wanted))
    return tf.equal(tf.strings.substr(start, 1, 3), b"PNG") & tf.equal(found, wanted)


def _unless(tf: Any, is_wrong: Any, message: str, tensor: Any) -> Any:
    with tf.control_dependencies([tf.debugging.Assert(~is_wrong, [message])]):
        return tf.identity(tensor)


def _with_channels(tf: Any, pixels: Any, channels: int) -> Any:
    stored = tf.shape(pixels)[-1]
    is_grey = (stored < 3) & (stored != channels)
    picks = tf.where(is_grey, 0, tf.minimum(tf.range(channels), stored - 1))
    return tf.ensure_shape(tf.gather(pixels, picks, axis=-1), [None, None, channels])


def _parsed_image(tf: Any, data: Any, channels: int, dtype: Any) -> Any:
    if dtype == tf.uint8:
        is_deep = _png_has(tf, data, _PNG_DEPTH_OFFSET, b"\x10")
        data = _unless(tf, is_deep, "An image has 16 bits. Pass image_dtype='uint16'.", data)
    if channels == 3:
        has_bands = _png_has(tf, data, _PNG_TEXT_OFFSET, LAST_CHANNEL_IS_DATA)
        message = "An image has 2 or 4 channels of data. Pass that number as image_channels."
        data = _unless(tf, has_bands, message, data)
    pixels = tf.io.decode_image(data, dtype=dtype, expand_animations=False)
    return _with_channels(tf, pixels, channels)


def _labels(tf: Any, data: Any, dtype: Any) -> Any:
    """Returns all of a mask's channels."""
    if not dtype.is_integer:
        return tf.io.decode_image(data, dtype=dtype, expand_animations=False)

    def decoded(depth: Any) -> Any:
        values = tf.io.decode_image(data, dtype=depth, expand_animations=False)
        if depth.max <= dtype.max:
            return tf.cast(values, dtype)
        values = tf.cast(values, tf.int32)
        # Such as 0 and 65,535, which are 0 and 255 in a wider file.
        is_stretched = (tf.reduce_max(values) == MOST_CLASS_ID) & tf.reduce_all(values % 257 == 0)
        values = tf.where(is_stretched, values // 257, values)
        message = f"A mask has values that {dtype.name} cannot hold. Pass mask_dtype='uint16'."
        return tf.cast(_unless(tf, tf.reduce_max(values) > dtype.max, message, values), dtype)

    is_deep = _png_has(tf, data, _PNG_DEPTH_OFFSET, b"\x10")
    return tf.cond(is_deep, lambda: decoded(tf.uint16), lambda: decoded(tf.uint8))


def _parsed_mask(tf: Any, data: Any, channels: int | None, dtype: Any) -> Any:
    labels = _labels(tf, data, dtype)
    if channels not in (None, 1):
        return _with_channels(tf, labels, channels or 1)
    first, stored = labels[..., :1], tf.shape(labels)[-1]
    has_bands = _png_has(tf, data, _PNG_TEXT_OFFSET, LAST_CHANNEL_IS_DATA)

    def count_needed() -> Any:
        colours = tf.where(has_bands, stored, tf.where(stored < 3, 1, 3))
        needed = tf.where(tf.reduce_any(labels[..., :colours] != first), colours, 1)
        is_uniform = tf.reduce_all(first == first[0, 0])
        alpha_varies = tf.reduce_any(labels[..., -1] != labels[0, 0, -1])
        return tf.where((needed == 1) & is_uniform & alpha_varies, stored, needed)

    needed = tf.cond(stored == 1, lambda: tf.constant(1), count_needed)
    if channels is None and tf.executing_eagerly():
        return labels[..., :needed]
    message = (
        "A mask's channels differ, and one alone would merge classes. Pass their number as "
        "mask_channels, which is 3 for colours, or write the dataset with --class_ids."
    )
    return tf.ensure_shape(_unless(tf, needed > 1, message, first), [None, None, 1])


def pair_members(_: bytes) -> Members:
    kinds = zip(Pair._fields, ("image", "image", "text", "text"), strict=True)
    return {name: Member(name, Feature.of(kind, ())) for name, kind in kinds}


def _class_key(text: str) -> str:
    """Returns a colour as #rrggbb, and grey values as FIRST-LAST."""
    key = text.strip().lower()
    colour = re.fullmatch(r"#?([0-9a-f]{6})", key)
    if colour:
        return f"#{colour[1]}"
    numbers = [int(number) for number in re.findall(r"\d+", key)]
    if (
        re.fullmatch(r"[(\[]?(\s*\d+[\s,;]*){3}[)\]]?", key)
        and len(numbers) == 3
        and max(numbers) < 256
    ):
        return f"#{bytes(numbers).hex()}"
    if re.fullmatch(r"\d+(\s*-\s*\d+)?", key) and numbers[0] <= numbers[-1] < 1 << 16:
        return f"{numbers[0]}-{numbers[-1]}"
    raise ValueError(
        f"'{text}' is not a grey value, a range such as 120-135, or a colour such as #3c1098"
    )


def grey_range(key: str) -> range:
    """Returns the grey values that a key of `class_ids` covers. A colour may be one."""
    if key.startswith("#"):
        grey = int(key[1:3], 16)
        return range(grey, grey + (key[1:] == key[1:3] * 3))
    first, last = map(int, key.split("-"))
    return range(first, last + 1)


def _class_map(value: object) -> object:
    if value is None or lower_case(value) == "palette":
        return lower_case(value)
    if isinstance(value, Mapping):
        entries = [(str(key), label) for key, label in value.items()]
    else:
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        entries = _ENTRY.findall(text)
        if _ENTRY.sub("", text) or not entries:
            raise ValueError(
                "expected palette, or a map such as 0=0,255=1 or '#3c1098=0,#8429f6=1'"
            )
    classes: dict[str, int] = {}
    taken: dict[object, int] = {}
    for text, label in entries:
        key = _class_key(text)
        if not str(label).isdigit() or int(label) > MOST_CLASS_ID:
            raise ValueError(f"the class id of {text} must be from 0 to {MOST_CLASS_ID:,}")
        classes[key] = int(label)
        if any(
            taken.setdefault(each, int(label)) != int(label) for each in grey_range(key) or [key]
        ):
            raise ValueError(f"{text} is given two class ids")
    return classes


def _names_by_id(value: object) -> object:
    """Takes names in the order of their ids from 0, or as ID=NAME."""
    if value is None or isinstance(value, Mapping):
        return value and {str(key): str(name) for key, name in value.items()}
    words = map(str, value) if isinstance(value, list | tuple) else str(value).split(",")
    names, number = {}, -1
    for word in words:
        found = re.fullmatch(r"\s*(?:(\d+)\s*[=:])?\s*(\S.*?)\s*", word)
        if not found or str(number := int(found[1] or number + 1)) in names:
            raise ValueError("expected a name for each id, such as land,road or 0=land,255=road")
        names[str(number)] = found[2]
    return names


def mask_value_names(settings: Mapping[str, Any]) -> dict[str, list[str]]:
    names = settings.get("class_names") or {}
    count = min(max(map(int, names), default=-1), MOST_CLASS_ID) + 1
    return {"mask": [names.get(str(at), unnamed(at)) for at in range(count)]} if names else {}


class MaskConfig(OutlinesAsMasks):
    """The flags of every job that pairs images with masks."""

    mask_dir: AnyPath | None = None
    """The folder of the masks, if it is not --image_dir."""
    image_glob: str | None = None
    """Pick the images by a glob under --image_dir, such as '*/images/*.jpg'."""
    mask_pattern: str | None = None
    """A mask's path under --mask_dir, from its image's {dir} and {stem}, such as
    '{dir}/../masks/{stem}.png'. It takes the place of --mask_suffix."""
    class_ids: Annotated[
        Literal["palette"] | dict[str, int] | None, BeforeValidator(_class_map), Cumulative
    ] = None
    """Store masks as one-channel PNGs of class ids: by 'palette' index, or by a map from grey
    values, ranges or colours, such as 0=0,120-135=1,255=2 or '#3c1098=0,#8429f6=1'."""
    class_names: Annotated[dict[str, str] | None, BeforeValidator(_names_by_id), Cumulative] = None
    """What the class ids stand for, from 0, such as land,road or 0=land,255=road."""

    @field_validator("mask_pattern")
    @classmethod
    def _has_a_field(cls, pattern: str | None) -> str | None:
        fields = set(re.findall(r"\{(\w*)\}", pattern or "{stem}"))
        if not fields or fields - {"dir", "stem"}:
            raise ValueError("expected a path with {stem} or {dir}, and with no other field")
        return pattern


class _Images(ImageJobConfig):
    image_dir: AnyPath
    """The folder of the images. Its subfolders are searched too."""


class PairsConfig(SplitConfig, MaskConfig, _Images, SizesShards):
    """Turn images and their masks into train, val and test shards."""

    job = "pairs"
    example = (
        "--image_dir micrographs --mask_suffix _mask.png --output_dir out "
        "--train_size 0.8 --validation_size 0.1"
    )
    placing = SplitConfig.placing | PLACING | {"class_names"}

    image_suffix: str = ".jpg"
    """How the images' names end, in any letter case. What precedes it is the stem."""
    mask_suffix: str = "_mask.jpg"
    """What follows the stem in a mask's name."""
    output_dir: Annotated[AnyPath, Field(validate_default=True)] = "./"
    """Where train-, val- and test-SSSSS-of-NNNNN go."""
    shards: Shards = "auto"
    """N shards per split, or with auto as many as the runner likes, through WriteToTFRecord."""
    shuffle: bool = True
    """Split and write in a seeded random order, and not in name order."""
    ignore_label: Annotated[int, Field(ge=0, le=MOST_CLASS_ID)] | None = None
    """The class id for values that --class_ids lacks. Without it they are rejects."""
    keep_bytes: bool = False
    """Store TIFF and other formats that TensorFlow cannot decode as they are, not as PNG."""
    apply_exif: bool | None = None
    """Turn files upright by their EXIF orientation, or with --no-apply_exif leave them as stored.
    Without either, a pair's sizes decide, and a pair that fits both ways is a reject."""

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.ignore_label is not None and not self.class_ids:
            raise ValueError("--ignore_label needs --class_ids")
        if self.keep_bytes and self.apply_exif:
            raise ValueError("--keep_bytes and --apply_exif exclude each other")
        return self
