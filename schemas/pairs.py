"""The pairs job's config, and its record."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from recordmill.errors import import_tensorflow
from recordmill.schemas.config import (
    AnyPath,
    Config,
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
_PNG_DEPTH_OFFSET = 24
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
        mask_channels: int = 1,
        image_dtype: Any = "uint8",
        mask_dtype: Any = "uint8",
    ) -> tuple[Any, Any]:
        """For `tf.data.Dataset.map`: returns the image and the mask as (H, W, C) tensors.

        Grey is repeated to fill the channels, and channels beyond them, such as alpha, are dropped.
        A mask's values are labels, so as integers they are never rescaled: one that `mask_dtype`
        cannot hold is an error.
        """
        tf = import_tensorflow()
        record = tf.io.parse_single_example(payload, cls.feature_spec())

        def decoded(name: str, channels: int, dtype: Any) -> Any:
            pixels = tf.io.decode_image(record[name], dtype=dtype, expand_animations=False)
            stored = tf.shape(pixels)[-1]
            is_grey = (stored < 3) & (stored != channels)
            picks = tf.where(is_grey, 0, tf.minimum(tf.range(channels), stored - 1))
            return tf.ensure_shape(tf.gather(pixels, picks, axis=-1), [None, None, channels])

        def labels(dtype: Any) -> Any:
            values = tf.cast(decoded("mask", mask_channels, dtype), tf.int32)
            if dtype.max <= wanted.max:
                return tf.cast(values, wanted)
            # Such as 0 and 65,535, which are 0 and 255 in a wider file.
            values = tf.where(tf.reduce_all(values % 257 == 0), values // 257, values)
            message = f"A mask has values that {wanted.name} cannot hold. Pass mask_dtype='uint16'."
            fits = tf.debugging.Assert(tf.reduce_max(values) <= wanted.max, [message])
            with tf.control_dependencies([fits]):
                return tf.cast(values, wanted)

        image, wanted = decoded("image", image_channels, image_dtype), tf.as_dtype(mask_dtype)
        if not wanted.is_integer:
            return image, decoded("mask", mask_channels, wanted)
        start = tf.strings.substr(record["mask"], 0, _PNG_DEPTH_OFFSET + 1)
        is_deep = tf.equal(tf.strings.substr(start, 1, 3), b"PNG") & tf.equal(
            tf.strings.substr(start, _PNG_DEPTH_OFFSET, 1), b"\x10"
        )
        return image, tf.cond(is_deep, lambda: labels(tf.uint16), lambda: labels(tf.uint8))


def pair_members(_: bytes) -> Members:
    kinds = zip(Pair._fields, ("image", "image", "text", "text"), strict=True)
    return {name: Member(name, Feature.of(kind, ())) for name, kind in kinds}


def _class_key(text: str) -> str:
    """Returns a colour as #rrggbb, and grey values as FIRST-LAST."""
    key = text.strip().lower()
    if colour := re.fullmatch(r"#?([0-9a-f]{6})", key):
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


class MaskConfig(Config):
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
    placing = SplitConfig.placing | {"class_names"}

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
    apply_exif: bool = False
    """Turn files upright by their EXIF orientation. Off, since it re-encodes those as PNG."""

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.ignore_label is not None and not self.class_ids:
            raise ValueError("--ignore_label needs --class_ids")
        if self.keep_bytes and self.apply_exif:
            raise ValueError("--keep_bytes and --apply_exif exclude each other")
        return self
