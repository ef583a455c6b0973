"""The objects job's config, and its record: that of the TensorFlow Object Detection API."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from recordmill.schemas.annotations import PLACING, AnnotationFlags
from recordmill.schemas.config import (
    AnyPath,
    ImageJobConfig,
    Shards,
    Share,
    SizesShards,
    split_list,
)
from recordmill.schemas.description import Feature, Features
from recordmill.schemas.splits import OptionalSplits

IMAGE = "image/encoded"
FILENAME = "image/filename"
ORIGIN = "image/origin"
BOX_KEYS = tuple(f"image/object/bbox/{side}" for side in ("ymin", "xmin", "ymax", "xmax"))
LABEL = "image/object/class/label"
TEXT = "image/object/class/text"
AREA = "image/object/area"
IS_CROWD = "image/object/is_crowd"
DIFFICULT = "image/object/difficult"
MASK = "image/object/mask"
KEYPOINT_KEYS = "image/object/keypoint/y", "image/object/keypoint/x"
VISIBILITY = "image/object/keypoint/visibility"
KEYPOINT_COUNT = "image/object/keypoint/num"
BOXES = "boxes"
LABEL_MAP = "label_map.pbtxt"


def _one_or_two(value: object) -> object:
    sides = split_list(value.lower().replace("x", ",") if isinstance(value, str) else value)
    if isinstance(sides, list | tuple) and len(sides) not in (1, 2):
        raise ValueError("expected one number or y,x, such as 512 or 512,768")
    return [*sides, *sides][:2] if isinstance(sides, list | tuple) else sides


Side = Annotated[int, Field(gt=0, lt=2**16)]
Sides = Annotated[tuple[Side, Side], BeforeValidator(_one_or_two)]


class ObjectsConfig(OptionalSplits, AnnotationFlags, ImageJobConfig, SizesShards):
    """Turn images and their boxes or outlines into records for detection."""

    job = "objects"
    example = "--image_dir outlined --annotations outlined/instances.json --output_dir out --masks"
    placing = OptionalSplits.placing | PLACING

    image_dir: AnyPath
    """The folder of the images. Its subfolders are searched too."""
    annotations: AnyPath
    """A file, folder or glob: COCO, Pascal VOC, YOLO, LabelMe, CVAT, QuPath, a table of boxes, or
    label images."""
    output_dir: AnyPath
    """Where train-, val- and test-SSSSS-of-NNNNN and label_map.pbtxt go."""
    masks: bool = False
    """Store a mask for each object."""
    image_glob: str | None = None
    """Pick the images by a glob under --image_dir, such as '*/images/*.jpg'."""
    apply_exif: bool | None = None
    """The annotations were drawn on the pictures turned upright by their EXIF orientation, or with
    --no-apply_exif on the stored pixels. Without either, their sizes or their format decide."""
    tile_size: Sides | None = None
    """Cut images and slides into tiles of this many pixels: one number, or y,x."""
    stride: Sides | None = None
    """The grid's step, if not the tile's size."""
    min_visible: Share = 0.0
    """Leave an object out of a tile that has less than this share of it, such as 0.25."""
    empty_tiles: bool = True
    """Keep the training tiles that have no object. Val and test always keep theirs."""
    shards: Shards | None = None
    """N shards per split, or with auto as many as the runner likes, through WriteToTFRecord.
    Without it, one for every 256 MB."""
    shuffle: bool | Literal["records"] = True
    """Split and write in a seeded random order. Tiles are mixed across their images."""

    @model_validator(mode="after")
    def _agree(self) -> Self:
        for_tiles = self.stride, self.min_visible, not self.empty_tiles
        if any(for_tiles) and not self.tile_size:
            raise ValueError("--stride, --min_visible and --no-empty_tiles need --tile_size")
        if self.stride and any(map(int.__gt__, self.stride, self.tile_size or ())):
            raise ValueError("--stride is longer than --tile_size, so objects would be lost")
        if self.folds and not self.empty_tiles:
            raise ValueError("each of the --folds is validated on, so it keeps its empty tiles")
        return self


def _list_of(dtype: str, column_of: tuple[str, int] | None = None) -> Feature:
    return Feature.of(dtype, (None,)).model_copy(update={"column_of": column_of})


def object_features(
    config: ObjectsConfig, *, has_crowds: bool, has_difficult: bool, has_keypoints: bool
) -> Features:
    features = {IMAGE: Feature.of("image", ())}
    features |= dict.fromkeys(["image/format", FILENAME, "image/source_id"], Feature.of("text", ()))
    features |= dict.fromkeys(["image/height", "image/width"], Feature.of("int64", ()))
    features |= {key: _list_of("float32", (BOXES, at)) for at, key in enumerate(BOX_KEYS)}
    features |= {LABEL: _list_of("int64"), TEXT: _list_of("text"), AREA: _list_of("float32")}
    if has_crowds:
        features[IS_CROWD] = _list_of("int64")
    if has_difficult:
        features[DIFFICULT] = _list_of("int64")
    if has_keypoints:
        features |= {
            key: _list_of("float32", ("keypoints", at)) for at, key in enumerate(KEYPOINT_KEYS)
        }
        features |= dict.fromkeys([VISIBILITY, KEYPOINT_COUNT], _list_of("int64"))
    if config.masks:
        features[MASK] = _list_of("image").model_copy(update={"masks_of": IMAGE})
    if config.tile_size:
        features[ORIGIN] = Feature.of("int64", (2,))
    return features
