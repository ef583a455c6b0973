"""The pyramids job's config, and the record that ProGAN, StyleGAN and GANSim read."""

import math
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from recordmill.errors import import_tensorflow
from recordmill.schemas.config import (
    AnyPath,
    BlockLimit,
    Cumulative,
    ImageJobConfig,
    JobConfig,
    Limit,
    Name,
    ReadsTables,
    Words,
    lower_case,
)
from recordmill.schemas.description import Feature, Member, Members
from recordmill.schemas.example import Example, encode_example
from recordmill.schemas.value_range import ValueRange
from recordmill.schemas.volumes import Volume

SMALLEST_SIDE = 4
# A record of three such planes is the largest that protobuf can hold.
LARGEST_SIDE = 16_384
UPSTREAM_SEED = 123
LEVEL_ENDING = re.compile(r"-1?r(\d\d)\.tfrecords$")


class Level(NamedTuple):
    """One image at one size: uint8 (C, H, W), or float16 for a probability map."""

    pixels: NDArray[Any]

    def encode(self) -> bytes:
        return encode_example({"shape": self.pixels.shape, "data": self.pixels.tobytes()})

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        """Raises ValueError for another kind of Example."""
        features = Example.FromString(payload).features.feature
        shape, data = (
            tuple(features["shape"].int64_list.value),
            b"".join(features["data"].bytes_list.value),
        )
        if len(shape) != 3 or min(shape) < 1 or len(data) / math.prod(shape) not in (1, 2):
            raise ValueError("its 'shape' and 'data' features do not make an image")
        return cls(
            np.frombuffer(data, "u1" if len(data) == math.prod(shape) else "<f2").reshape(shape)
        )

    @staticmethod
    def feature_spec() -> dict[str, Any]:
        tf = import_tensorflow()
        return {
            "shape": tf.io.FixedLenFeature([3], tf.int64),
            "data": tf.io.FixedLenFeature([], tf.string),
        }

    @classmethod
    def parse(cls, payload: Any, *, dtype: Any = "uint8") -> Any:
        """For `tf.data.Dataset.map`: returns the (C, H, W) tensor."""
        tf = import_tensorflow()
        record = tf.io.parse_single_example(payload, cls.feature_spec())
        return tf.reshape(tf.io.decode_raw(record["data"], dtype), record["shape"])


def decode_level(payload: bytes) -> dict[str, Any]:
    return Level.decode(payload)._asdict()


def level_members(payload: bytes) -> Members:
    pixels = Level.decode(payload).pixels
    return {"pixels": Member("data", Feature.of(pixels.dtype.name, pixels.shape), ("shape",))}


def largest_levels(paths: Sequence[str]) -> list[str]:
    """Returns the files of the largest level among these, or all of them if none is a level."""
    levels = {path: found[1] for path in paths if (found := LEVEL_ENDING.search(path))}
    largest = max(levels.values(), default=None)
    return [path for path in paths if levels.get(path) == largest]


def is_side(side: int) -> bool:
    return SMALLEST_SIDE <= side <= LARGEST_SIDE and side & (side - 1) == 0


def _side(side: int) -> int:
    if not is_side(side):
        raise ValueError(f"expected a power of two from {SMALLEST_SIDE} to {LARGEST_SIDE:,}")
    return side


def _stack(value: object) -> object:
    if not isinstance(value, str) or not re.search(r"..:(?!//)", value) or value.endswith(".npy"):
        return value
    return volume if (volume := Volume.model_validate(value)).dataset else value


def _names(value: object) -> object:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


Side = Annotated[int, AfterValidator(_side)]
# NumPy's legacy generator, which fixes upstream's order, takes no more.
LegacySeed = Annotated[int, Field(ge=0, lt=2**32)]
StackPath = Annotated[AnyPath | Volume, BeforeValidator(_stack)]


class PyramidsConfig(ImageJobConfig, ReadsTables, BlockLimit):
    """Turn images into the multi-resolution files that ProGAN and StyleGAN train on."""

    job = "pyramids"
    example = "--image_dir stains --folder_labels --output_dir out"
    placing = (
        JobConfig.placing
        | {"shuffle", "seed", "folder_labels", "classes"}
        | {"label_file", "label_columns", "label_type", "literal_cells"}
    )

    image_dir: AnyPath | None = None
    """The folder of the images. Every file in it and below is an input."""
    stack: StackPath | None = None
    """Or an array of images in any format, as PATH or PATH:DATASET."""
    output_dir: AnyPath
    """Where NAME-r02.tfrecords and the larger levels go."""
    prefix: Name | None = None
    """The NAME in the files' names, if it is not the output folder's name."""
    resolution: Side | None = None
    """Bring every image to this side. Without it, odd sizes are rejects."""
    fit: Annotated[Literal["crop", "pad", "resize"], BeforeValidator(lower_case)] = "crop"
    """How an image that is not square reaches --resolution: cut to its centre, padded, or
    stretched."""
    channels: Annotated[
        Literal[1, 3] | None, BeforeValidator(lambda text: {"1": 1, "3": 3}.get(text, text))
    ] = None
    """Convert to grey or to RGB. Without it, images of the rarer kind are rejects."""
    background: Annotated[int, Field(ge=0, le=255)] = 255
    """The grey level behind transparency and in padding."""
    value_range: ValueRange = None
    """The values LOW,HIGH that become 0 and 255. Without it, data that does not suit the range of
    its type is refused."""
    apply_exif: bool = True
    """Turn images upright by their EXIF orientation."""
    folder_labels: bool = False
    """Give each image a one-hot label for its top subfolder."""
    label_file: AnyPath | None = None
    """Labels: a .npy with a row per input in name order, or a CSV table keyed by file name."""
    label_columns: Annotated[tuple[str, ...] | None, BeforeValidator(_names), Cumulative] = None
    """The table's columns to use, by their headings, if not all."""
    label_type: Annotated[Literal["auto", "classes", "values"], BeforeValidator(lower_case)] = (
        "auto"
    )
    """Whether numbers are classes, to be one-hot, or values. With auto, a lone column of whole
    numbers is classes."""
    classes: Words = ()
    """The classes' names in their order. Without it, each keeps the number that it had before."""
    shuffle: bool = True
    """Write in a seeded random order, and not in name order."""
    seed: LegacySeed = UPSTREAM_SEED
    """Decides the order. The default gives that of ProGAN's own tool."""
    max_label_mb: Limit = 2000
    """Refuse labels of more MB than this."""

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if (self.image_dir is None) == (self.stack is None):
            raise ValueError("give one of --image_dir and --stack")
        if self.folder_labels and (self.label_file or self.stack):
            raise ValueError("--folder_labels needs --image_dir, and excludes --label_file")
        if self.classes and not (self.folder_labels or self.label_file):
            raise ValueError("--classes needs --folder_labels or --label_file")
        if "fit" in self.model_fields_set and not self.resolution:
            raise ValueError("--fit needs --resolution")
        return self


def level_sides(resolution: int) -> list[int]:
    return [
        resolution >> lod for lod in range(resolution.bit_length() - SMALLEST_SIDE.bit_length() + 1)
    ]
