"""How users name an array and its axes, and the limits that the volume jobs share."""

import math
import os
import re
from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from recordmill.schemas.config import BlockLimit, Config, JobConfig, Limit, absolute_path

AS_STORED = "stored"
# How a file's name ends, which a volume's name would not.
_FILE_NAME = re.compile(r".+\.(h5|hdf5?|zarr|n5|tiff?)/?", re.I)


def axis_order(text: str) -> str:
    letters = re.sub(r"[\s,;()\[\]]", "", text).lower()
    named = letters.replace("t", "")
    if not {"y", "x"} <= set(named) <= set("zyxc") or len(set(named)) < len(named):
        raise ValueError("expected a letter for each axis, such as zyx, cyx or zyxc")
    return letters


def orientation_code(text: str) -> str:
    if text.strip().lower() == AS_STORED:
        return AS_STORED
    letters = text.strip().upper()
    if sorted(letters.translate(str.maketrans("LPI", "RAS"))) != sorted("RAS"):
        raise ValueError("expected stored, or a letter each of R or L, A or P, and S or I")
    return letters


def voxel_sizes(sizes: Sequence[float]) -> tuple[float, ...]:
    if len(sizes) not in (2, 3) or not all(0 < size < math.inf for size in sizes):
        raise ValueError("expected a spacing of z,y,x or y,x in mm, such as 2.5,0.8,0.8")
    return tuple(sizes)


def _without_slash(value: object) -> object:
    """A shell completes a folder's name with one."""
    return path.rstrip("/") or path if isinstance(path := absolute_path(value), str) else path


Axes = Annotated[str, AfterValidator(axis_order)]


def _cut_inside_path(before: str, after: str) -> bool:
    """Tells whether the colon between two strings is that of `gs://` or `C:\\`."""
    is_drive = re.search(r"(^|:)[A-Za-z]$", before) and after.startswith("\\")
    return after.startswith("//") or bool(is_drive)


def _split_path_and_dataset(text: str, form: str) -> dict[str, str]:
    path, colon, dataset = text.rpartition(":")
    is_bare = not colon or _cut_inside_path(path, dataset)
    if text.strip() and (is_bare or (os.path.exists(text) and not os.path.exists(path))):
        return {"path": text.strip()}
    if not path.strip() or not dataset.strip():
        raise ValueError(f"expected {form}")
    return {"path": path.strip(), "dataset": dataset.strip()}


class Volume(BaseModel):
    """An array, written `PATH`, or `PATH:DATASET` in a file that holds several."""

    model_config = ConfigDict(defer_build=True, frozen=True, extra="forbid")

    path: Annotated[str, BeforeValidator(_without_slash)]
    dataset: str = ""

    @model_validator(mode="before")
    @classmethod
    def _accept_text(cls, value: object) -> object:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        return cls._parse(value.strip()) if isinstance(value, str) else value

    @classmethod
    def _parse(cls, text: str) -> dict[str, str]:
        return _split_path_and_dataset(text, "PATH or PATH:DATASET, such as groundtruth.h5:stack")

    def __str__(self) -> str:
        return f"{self.path}:{self.dataset}" if self.dataset else self.path


class ListedVolume(Volume):
    """A DICOM series or its masks, among the other files of the folder at `path`."""

    files: tuple[str, ...]


class NamedVolume(Volume):
    """A volume with the name that the trainer knows it by, written `NAME:PATH[:DATASET]`."""

    name: Annotated[str, Field(min_length=1, max_length=1000)]

    @classmethod
    def _parse(cls, text: str) -> dict[str, str]:
        form = "NAME:PATH or NAME:PATH:DATASET, such as validation1:af.h5:af"
        name, _, rest = text.partition(":")
        lacks_name = _FILE_NAME.fullmatch(name) and not (":" in rest or os.path.exists(rest))
        if not name or lacks_name or _cut_inside_path(name, rest):
            raise ValueError(f"expected {form}")
        return {"name": name.strip()} | _split_path_and_dataset(rest, form)


class VolumeJobConfig(JobConfig, BlockLimit):
    axes: Axes | None = None
    """The input's axes in their stored order, such as xyz, if the file does not say or is wrong."""
    max_voxels: Limit = 10**12
    """Refuse volumes that hold more voxels than this in all."""


class AlignsMasks(Config):
    align_masks: bool = True
    """Put each mask where its header says, or refuse it. If off, it lies voxel on voxel."""
