"""The tiles job's config, and Slideflow's record."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from recordmill.errors import import_tensorflow
from recordmill.schemas.config import (
    AnyPath,
    ImageJobConfig,
    Limit,
    Seed,
    SeveralPaths,
    Share,
    Words,
    count_or,
    lower_case,
)
from recordmill.schemas.description import CLASS_ID_SUFFIX, Feature, Member, Members
from recordmill.schemas.example import Example, encode_example
from recordmill.schemas.splits import OptionalSplits
from recordmill.schemas.value_range import ValueRange

ROI_LABEL = "roi_label"
Mpp = Annotated[float, Field(gt=1e-3, lt=1e3)]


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


def tile_members(_: bytes) -> Members:
    return {
        "image": Member("image_raw", Feature.of("image", ())),
        "slide": Member("slide", Feature.of("text", ()), is_per_file=True),
        **{name: Member(name, Feature.of("int64", ())) for name in ("loc_x", "loc_y")},
    }


def region_value_names(settings: Mapping[str, Any]) -> dict[str, list[str]]:
    names = settings.get("roi_label") and settings.get("roi_classes")
    return {ROI_LABEL + CLASS_ID_SUFFIX: list(names)} if names else {}


def _microns_or_power(value: object) -> object:
    found = re.fullmatch(r"(\d{1,6}(?:\.\d+)?)\s*(x|[uµμ]m)?", str(value).strip().lower())
    if not found or not float(found[1]):
        raise ValueError("expected microns, such as 302, or a magnification, such as 10x")
    return f"{float(found[1]):g}x" if found[2] == "x" else float(found[1])


def _centre_or_share(value: object) -> object:
    word = str(value).strip().lower()
    if word in ("center", "centre"):
        return "center"
    if not re.fullmatch(r"\d*\.?\d+%?", word):
        raise ValueError("expected center, or a share such as 0.5")
    return float(word[:-1]) / 100 if word.endswith("%") else float(word)


def _image_format(value: object) -> object:
    return "jpg" if lower_case(value) == "jpeg" else lower_case(value)


class TilesConfig(OptionalSplits, ImageJobConfig):
    """Cut whole slides into Slideflow's tile records."""

    job = "tiles"
    example = "--slides slides --tile_px 128 --tile_um 96 --output_dir out"
    # A slide's own files and cells are in its fingerprint, and a limit changes no tile.
    placing = (OptionalSplits.placing - {"shuffle"}) | {
        *("slides", "roi_dir", "mpp_column", "max_pixels", "max_tiles", "max_text_mb")
    }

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
    mpp: Mpp | None = None
    """Microns per pixel, for slides that state none, or none that can be trusted."""
    mpp_column: str | None = None
    """The column of --samples whose microns per pixel, where filled in, override a slide's own."""
    roi_dir: AnyPath | None = None
    """The regions: SLIDE.geojson from QuPath, Slideflow's SLIDE.csv, or ASAP's or ImageScope's
    SLIDE.xml."""
    roi_method: Annotated[
        Literal["inside", "outside", "auto", "ignore"], BeforeValidator(lower_case)
    ] = "inside"
    """Where tiles are kept. auto is inside, but cuts all of a slide that has no regions."""
    roi_filter_method: Annotated[
        Annotated[float, Field(gt=0, le=1)] | Literal["center"], BeforeValidator(_centre_or_share)
    ] = "center"
    """Judge a tile by its center, or ask for this share of its area, such as 0.5."""
    roi_classes: Words = ()
    """Count only the regions of these classes."""
    artifact_labels: Words = ()
    """Keep no tile in the regions of these classes."""
    roi_label: bool = False
    """Write the class of each tile's region into its record."""
    qc: Annotated[Literal["otsu", "blur", "both"] | None, BeforeValidator(lower_case)] = None
    """Drop the tiles that Otsu's threshold finds to be glass, or that are out of focus."""
    qc_filter_threshold: Share = 0.6
    """Drop a tile if more than this share of it fails --qc."""
    qc_blur_threshold: Share = 0.02
    """A place is blurred if its smoothed Laplacian, of grey from 0 to 1, is at most this."""
    qc_blur_radius: Annotated[float, Field(gt=0, le=64)] = 3
    """The deviation of that smoothing, in pixels at --qc_mpp."""
    qc_mpp: Mpp | None = None
    """The microns per pixel at which blur is judged, if not four times the tiles'."""
    tiles_per_slide: Annotated[int | None, count_or()] = None
    """Keep at most this many, drawn by --seed from the tiles that pass all filters."""
    value_range: ValueRange = None
    """The values LOW,HIGH that become 0 and 255. A slide that is grey, or of over 8 bits, is
    refused without it."""
    img_format: Annotated[Literal["jpg", "png"], BeforeValidator(_image_format)] = "jpg"
    """How tiles are encoded."""
    jpeg_quality: Annotated[int, Field(ge=1, le=100)] = 95
    """The quality of JPEG tiles."""
    grayspace_fraction: Share = 0.6
    """Drop a tile with more grey pixels than this share. 1 turns the filter off. At the default, a
    dark or grey slide loses only its blank tiles."""
    grayspace_threshold: Share = 0.05
    """A pixel is grey if its HSV saturation is below this."""
    whitespace_fraction: Share = 1.0
    """Drop a tile with more white pixels than this share. 1 turns the filter off."""
    whitespace_threshold: Annotated[float, Field(ge=0, le=255)] = 230
    """A pixel is white if its mean RGB value is above this."""
    shuffle: bool = True
    """Write each slide's tiles in a seeded random order, and not row by row. Without it, slides are
    also split in name order."""
    seed: Seed = 0
    """Decides the splits, the order, and which tiles --tiles_per_slide keeps."""
    max_tiles: Limit = 10**7
    """Refuse a slide with more grid positions than this."""

    @property
    def named_columns(self) -> list[str]:
        return [*super().named_columns, *filter(None, [self.mpp_column])]

    @property
    def uses_regions(self) -> bool:
        return bool(self.roi_dir) and self.roi_method != "ignore"

    @model_validator(mode="after")
    def _regions_agree(self) -> Self:
        for name in ("roi_filter_method", "roi_classes", "artifact_labels", "roi_label"):
            if not self.roi_dir and getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"--{name} needs --roi_dir")
        if self.roi_method == "outside" and not self.roi_dir:
            raise ValueError("--roi_method outside needs --roi_dir")
        if self.roi_label and self.roi_method in ("outside", "ignore"):
            raise ValueError(f"with --roi_method {self.roi_method}, tiles have no --roi_label")
        return self
