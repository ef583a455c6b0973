"""The tiles job's config, and Slideflow's record."""

import re
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field

from recordmill.errors import import_tensorflow
from recordmill.schemas.config import (
    AnyPath,
    ImageJobConfig,
    Limit,
    Prunes,
    Seed,
    SeveralPaths,
    lower_case,
)
from recordmill.schemas.example import Example, encode_example

Share = Annotated[float, Field(ge=0, le=1)]


class Tile(NamedTuple):
    """An encoded RGB tile, and its centre in the slide's full-size pixels."""

    slide: str
    image_raw: bytes
    loc_x: int
    loc_y: int

    def encode(self) -> bytes:
        values = self.slide.encode(), self.image_raw, [self.loc_x], [self.loc_y]
        return encode_example(dict(zip(self._fields, values, strict=True)))

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        features = Example.FromString(payload).features.feature
        slide, image = (features[name].bytes_list.value[0] for name in cls._fields[:2])
        x, y = (features[name].int64_list.value[0] for name in cls._fields[2:])
        return cls(slide.decode(), image, x, y)

    @classmethod
    def feature_spec(cls) -> dict[str, Any]:
        tf = import_tensorflow()
        kinds = zip(cls._fields, (tf.string, tf.string, tf.int64, tf.int64), strict=True)
        return {name: tf.io.FixedLenFeature([], kind) for name, kind in kinds}

    @classmethod
    def parse(cls, payload: Any) -> dict[str, Any]:
        """For `tf.data.Dataset.map`: returns `slide`, `loc_x`, `loc_y` and the decoded `image`."""
        tf = import_tensorflow()
        record: dict[str, Any] = tf.io.parse_single_example(payload, cls.feature_spec())
        image = tf.io.decode_image(record.pop("image_raw"), channels=3, expand_animations=False)
        return record | {"image": image}


def _microns_or_power(value: object) -> object:
    found = re.fullmatch(r"(\d{1,6}(?:\.\d+)?)\s*(x|[uµμ]m)?", str(value).strip().lower())
    if not found or not float(found[1]):
        raise ValueError("expected microns, such as 302, or a magnification, such as 10x")
    return f"{float(found[1]):g}x" if found[2] == "x" else float(found[1])


def _image_format(value: object) -> object:
    return "jpg" if lower_case(value) == "jpeg" else lower_case(value)


class TilesConfig(ImageJobConfig, Prunes):
    """Cut whole slides into Slideflow's tile records."""

    job = "tiles"

    slides: SeveralPaths
    """Slide files, folders or globs."""
    tile_px: Annotated[int, Field(ge=1, le=16_384)]
    """A tile's side in pixels."""
    tile_um: Annotated[float | str, BeforeValidator(_microns_or_power)]
    """A tile's side in microns, or a magnification such as 10x, which needs no resizing."""
    output_dir: AnyPath
    """Where SLIDE.tfrecords and manifest.json go."""
    stride_div: Annotated[float, Field(gt=0, le=64)] = 1
    """Step by a tile's side over this, so 2 overlaps tiles by half."""
    mpp: Annotated[float, Field(gt=1e-3, lt=1e3)] | None = None
    """Microns per pixel, for slides that state none, or none that can be trusted."""
    img_format: Annotated[Literal["jpg", "png"], BeforeValidator(_image_format)] = "jpg"
    """How tiles are encoded."""
    jpeg_quality: Annotated[int, Field(ge=1, le=100)] = 95
    """The quality of JPEG tiles."""
    grayspace_fraction: Share = 0.6
    """Drop a tile with more grey pixels than this share. 1 turns the filter off."""
    grayspace_threshold: Share = 0.05
    """A pixel is grey if its HSV saturation is below this."""
    whitespace_fraction: Share = 1.0
    """Drop a tile with more white pixels than this share. 1 turns the filter off."""
    whitespace_threshold: Annotated[float, Field(ge=0, le=255)] = 230
    """A pixel is white if its mean RGB value is above this."""
    shuffle: bool = True
    """Write each slide's tiles in a seeded random order, and not row by row."""
    seed: Seed = 0
    """Decides the order."""
    max_tiles: Limit = 10**7
    """Refuse a slide with more grid positions than this."""
