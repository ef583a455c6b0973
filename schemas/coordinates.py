"""The coordinates job's config, and the record that FFN's trainer reads."""

import re
from collections import Counter
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BeforeValidator, Field, field_validator, model_validator

from recordmill.errors import import_tensorflow
from recordmill.schemas.config import (
    MAX_SHARDS,
    SHARD_COUNT,
    Cumulative,
    Extents,
    FilePath,
    Limit,
    Seed,
    count_or,
)
from recordmill.schemas.example import Example, encode_example
from recordmill.schemas.volumes import NamedVolume, VolumeJobConfig


class Coordinate(NamedTuple):
    """One training position: a voxel of the uncropped volume."""

    center_xyz: tuple[int, int, int]
    volume_name: str

    def encode(self) -> bytes:
        return encode_example(
            {"center": self.center_xyz, "label_volume_name": self.volume_name.encode()}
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


def _split_volumes(value: object) -> object:
    if isinstance(value, str):
        return [spec for spec in value.split(",") if spec.strip()]
    return value


class CoordinatesConfig(VolumeJobConfig):
    """Turn partition volumes into balanced, shuffled FFN training coordinates."""

    job = "coordinates"

    partition_volumes: Annotated[
        tuple[NamedVolume, ...], BeforeValidator(_split_volumes), Field(min_length=1), Cumulative
    ]
    """The partition volumes, as NAME:PATH:DATASET[,...]."""
    coordinate_output: FilePath
    """The gzip TFRecord file to write. NAME@N, such as coords@25.gz, writes N shards."""
    margin: Extents
    """Voxels to leave out at both ends of each axis, as z,y,x."""
    shards: Annotated[int | Literal["auto"] | None, count_or("auto")] = None
    """Write N shards, or with auto as many as the runner likes, through WriteToTFRecord."""
    per_partition: Annotated[Literal["max", "min"] | int, count_or("max", "min")] = "max"
    """Records per partition: as many as the largest has voxels (max), the smallest (min), or N."""
    seed: Seed = 0
    """Decides the shuffle, and which voxels are drawn once more than the others."""
    max_records: Limit = 10**11
    """Refuse to write more records than this."""

    @field_validator("partition_volumes")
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
    def _shard_counts_agree(self) -> Self:
        counts = [int(count) for count in SHARD_COUNT.findall(self.coordinate_output)]
        if len(counts) > 1 or (counts and self.shards not in (None, counts[0])):
            raise ValueError("give the shard count once: as NAME@N or as --shards")
        if isinstance(self.shard_count, int) and not 1 <= self.shard_count <= MAX_SHARDS:
            raise ValueError(f"the shard count must be from 1 to {MAX_SHARDS:,}")
        return self

    @property
    def shard_count(self) -> int | Literal["auto"] | None:
        """The count from `NAME@N` or `--shards`; None for one file under the plain name."""
        found = SHARD_COUNT.search(self.coordinate_output)
        return int(found[1]) if found else self.shards

    @property
    def output_stem_and_suffix(self) -> tuple[str, str]:
        """The output's path on either side of the place where a shard's number goes."""
        path = self.coordinate_output
        if found := SHARD_COUNT.search(path):
            return path[: found.start()], path[found.end() :]
        stem = re.sub(r"(?i)(?<=[^/\\])(\.tfrecords?)?(\.gz)?$", "", path, count=1)
        return stem, path[len(stem) :]
