"""The coordinates job's config, and the record that FFN's trainer reads."""

import re
from collections import Counter
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, field_validator, model_validator

from recordmill.errors import import_tensorflow
from recordmill.schemas.config import (
    SHARD_COUNT,
    Cumulative,
    Extents,
    FilePath,
    Limit,
    NamesShards,
    Seed,
    count_or,
)
from recordmill.schemas.description import Feature, Member, Members
from recordmill.schemas.example import Example, encode_in_order
from recordmill.schemas.partitions import SegmentIds, Thresholds
from recordmill.schemas.volumes import NamedVolume, VolumeJobConfig

SEGMENTATION_FIELDS = ("lom_radius", "thresholds", "min_size", "id_whitelist", "ignore_ids")
_BOX_NAME = re.compile(r"([^\s,;:()\[\]][^,;:]*):")


class Coordinate(NamedTuple):
    """One training position: a voxel of the uncropped volume."""

    center_xyz: tuple[int, int, int]
    volume_name: str

    def encode(self) -> bytes:
        # With the centre beside the checksum, all that repeats is in one piece, and gzip gains 12%.
        return encode_in_order(
            {"label_volume_name": self.volume_name.encode(), "center": self.center_xyz}
        )

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        features = Example.FromString(payload).features.feature
        x, y, z = features["center"].int64_list.value
        (name,) = features["label_volume_name"].bytes_list.value
        return cls((x, y, z), name.decode())

    @staticmethod
    def feature_spec() -> dict[str, Any]:
        """Returns the `tf.io` features with which FFN's trainer parses the record."""
        tf = import_tensorflow()
        return {
            "center": tf.io.FixedLenFeature([1, 3], tf.int64),
            "label_volume_name": tf.io.FixedLenFeature([1], tf.string),
        }


def decode_coordinate(payload: bytes) -> dict[str, Any]:
    center_xyz, name = Coordinate.decode(payload)
    return {"center": np.array(center_xyz, np.int64), "label_volume_name": name}


def coordinate_members(_: bytes) -> Members:
    features = {"center": Feature.of("int64", (3,)), "label_volume_name": Feature.of("text", ())}
    return {name: Member(name, feature) for name, feature in features.items()}


def _split_volumes(value: object) -> object:
    if isinstance(value, str):
        return [spec for spec in value.split(",") if spec.strip()]
    return value


class NamedBox(BaseModel):
    """A start and a size in x, y, z, as FFN has them. Without a name, it is the only volume's."""

    model_config = ConfigDict(defer_build=True, frozen=True, extra="forbid")

    name: str = ""
    start: Extents
    size: Extents

    def __str__(self) -> str:
        return f"{self.name}{':' * bool(self.name)}" + ",".join(map(str, self.start + self.size))


def _split_boxes(value: object) -> object:
    """Reads `x,y,z,width,height,depth` again and again. A NAME: holds until the next one."""
    if isinstance(value, list | tuple) and any(isinstance(each, NamedBox | dict) for each in value):
        return value
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    pieces, boxes = ["", *_BOX_NAME.split(text.replace("'", ""))], []
    for name, listed in zip(pieces[::2], pieces[1::2], strict=True):
        numbers = re.findall(r"[^\s,;()\[\]]+", listed)
        if len(numbers) % 6 or (name and not numbers):
            raise ValueError("expected six numbers for each box: x,y,z,width,height,depth")
        boxes += [
            {"name": name.strip(), "start": numbers[at : at + 3], "size": numbers[at + 3 : at + 6]}
            for at in range(0, len(numbers), 6)
        ]
    return boxes


def name_beside(path: str, output: str) -> str | None:
    """Returns what the manifest of `output` calls a file, or None if it cannot list that file."""
    folder = output.rpartition("/")[0] + "/"
    name = path.removeprefix(folder)
    is_too_deep = name.count("/") > 1 or ("/" in name and name.startswith("."))
    return name if path.startswith(folder) and not is_too_deep else None


Boxes = Annotated[tuple[NamedBox, ...], BeforeValidator(_split_boxes), Cumulative]
NamedVolumes = Annotated[tuple[NamedVolume, ...], BeforeValidator(_split_volumes), Cumulative]


class CoordinatesConfig(VolumeJobConfig, NamesShards):
    """Turn partition volumes or segmentations into balanced, shuffled FFN training coordinates."""

    job = "coordinates"
    example = "--segmentations cells:cells.h5 --lom_radius 8,8,8 --coordinate_output out/train.gz"

    partition_volumes: NamedVolumes = ()
    """The partition volumes, as NAME:PATH[:DATASET][,...]."""
    segmentations: NamedVolumes = ()
    """Or segmentations, likewise. Their partitions go to NAME.partitions.h5 beside the output."""
    coordinate_output: FilePath
    """The gzip TFRecord file to write. NAME@N, such as coords@25.gz, writes N shards."""
    margin: Extents | None = None
    """Voxels to leave out at both ends of each axis and box, as z,y,x: half the field of view.
    Required, but with --segmentations it is the radius by default."""
    bounding_boxes: Boxes = ()
    """Keep each field of view within one of these, as [NAME:]x,y,z,width,height,depth[,...]."""
    holdout_boxes: Boxes = ()
    """Keep every field of view out of these, likewise."""
    validation_output: FilePath | None = None
    """Also write the coordinates whose fields of view lie within --holdout_boxes, to this file in
    the output's folder."""
    lom_radius: Extents | None = None
    """With --segmentations: the radius of the box around each voxel, as x,y,z."""
    thresholds: Annotated[Thresholds | None, Cumulative] = None
    """With --segmentations: as for partitions, if not the twelve of FFN's own example."""
    min_size: Annotated[int | None, count_or(least=0)] = None
    """With --segmentations: as for partitions."""
    id_whitelist: Annotated[SegmentIds | None, Cumulative] = None
    """With --segmentations: only these ids count; all others are background."""
    ignore_ids: Annotated[SegmentIds | None, Cumulative] = None
    """With --segmentations: draw no voxel of these ids, such as glia, or 0 for unlabelled."""
    per_partition: Annotated[Literal["max", "min"] | int, count_or("max", "min")] = "max"
    """Records per partition: as many as the largest has voxels (max), the smallest (min), or N."""
    seed: Seed = 0
    """Decides the shuffle, and which voxels are drawn once more than the others."""
    max_records: Limit = 10**11
    """Refuse to write more records than this."""

    @field_validator("partition_volumes", "segmentations")
    @classmethod
    def _names_differ(cls, volumes: tuple[NamedVolume, ...]) -> tuple[NamedVolume, ...]:
        for name, count in Counter(volume.name for volume in volumes).items():
            if count > 1:
                raise ValueError(
                    f"the name '{name}' is given to {count} volumes. The trainer finds a "
                    "record's volume by its name, so give each volume its own"
                )
        return volumes

    @model_validator(mode="after")
    def _sources_agree(self) -> Self:
        if self.partition_volumes and self.segmentations:
            raise ValueError("give only one of --partition_volumes and --segmentations")
        if self.segmentations and not self.lom_radius:
            raise ValueError("--segmentations needs --lom_radius")
        if not self.segmentations:
            if not self.partition_volumes:
                raise ValueError("--partition_volumes is required, or --segmentations")
            if not self.margin:
                raise ValueError("--margin is required")
            for name in (name for name in SEGMENTATION_FIELDS if getattr(self, name) is not None):
                raise ValueError(
                    f"--{name} needs --segmentations. Or give it to 'recordmill partitions'"
                )
        return self

    @model_validator(mode="after")
    def _boxes_agree(self) -> Self:
        names = [each.name for each in self.partition_volumes or self.segmentations]
        for box in (*self.bounding_boxes, *self.holdout_boxes):
            if box.name not in names and (box.name or len(names) > 1):
                raise ValueError(
                    f"the box {box} must begin with one of {', '.join(names[:9])} and ':'"
                )
            if 0 in box.size:
                raise ValueError(f"the box {box} is empty: its last three numbers are its size")
        if self.validation_output and not self.holdout_boxes:
            raise ValueError("--validation_output needs --holdout_boxes")
        if SHARD_COUNT.sub("", self.validation_output or "") == SHARD_COUNT.sub(
            "", self.coordinate_output
        ):
            raise ValueError("--validation_output must differ from --coordinate_output")
        validation = self.validation_output
        if validation and not name_beside(validation, self.coordinate_output):
            raise ValueError(
                "--validation_output is one dataset with --coordinate_output, so that the two "
                f"never overlap. Put it in {self.coordinate_output.rpartition('/')[0]}, or in a "
                "folder directly within that"
            )
        return self

    @property
    def margin_zyx(self) -> tuple[int, int, int]:
        x, y, z = self.lom_radius or (0, 0, 0)
        return self.margin or (z, y, x)

    def _output_path(self) -> str:
        return self.coordinate_output
