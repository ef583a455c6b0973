"""How users name an HDF5 dataset, and the limits that both volume jobs share."""

import re
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, model_validator

from recordmill.schemas.config import BlockLimit, FilePath, JobConfig, Limit


def _cut_inside_path(before: str, after: str) -> bool:
    """Tells whether the colon between two strings is that of `gs://` or `C:\\`."""
    is_drive = re.search(r"(^|:)[A-Za-z]$", before) and after.startswith("\\")
    return after.startswith("//") or bool(is_drive)


def _split_path_and_dataset(text: str, form: str) -> dict[str, str]:
    path, _, dataset = text.rpartition(":")
    if not path.strip() or not dataset.strip() or _cut_inside_path(path, dataset):
        raise ValueError(f"expected {form}")
    return {"path": path.strip(), "dataset": dataset.strip()}


class Volume(BaseModel):
    """A dataset in an HDF5 file, written `PATH:DATASET`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    path: FilePath
    dataset: Annotated[str, Field(min_length=1)]

    @model_validator(mode="before")
    @classmethod
    def _accept_text(cls, value: object) -> object:
        return cls._parse(value.strip()) if isinstance(value, str) else value

    @classmethod
    def _parse(cls, text: str) -> dict[str, str]:
        return _split_path_and_dataset(text, "PATH:DATASET, such as groundtruth.h5:stack")

    def __str__(self) -> str:
        return f"{self.path}:{self.dataset}"


class NamedVolume(Volume):
    """A volume with the name that the trainer knows it by, written `NAME:PATH:DATASET`."""

    name: Annotated[str, Field(min_length=1, max_length=1000)]

    @classmethod
    def _parse(cls, text: str) -> dict[str, str]:
        form = "NAME:PATH:DATASET, such as validation1:af.h5:af"
        name, _, rest = text.partition(":")
        if not name or _cut_inside_path(name, rest):
            raise ValueError(f"expected {form}")
        return {"name": name.strip()} | _split_path_and_dataset(rest, form)


class VolumeJobConfig(JobConfig, BlockLimit):
    max_voxels: Limit = 10**12
    """Refuse volumes that hold more voxels than this in all."""
