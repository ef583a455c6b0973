"""The limits on reading a TFRecord file, and the configs of the commands that read any."""

import datetime
import urllib.parse
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from recordmill.schemas.config import (
    AnyPath,
    Config,
    FilePath,
    JobConfig,
    Limit,
    Operational,
    Pattern,
    Positional,
    Prunes,
    Several,
    SeveralPaths,
    lower_case,
)

IndexFormat = Literal["slideflow", "npy", "dali"]


Paths = Annotated[SeveralPaths, Positional]


class ReadLimits(Config):
    max_record_mb: Limit = 2148
    """Refuse a record of more MB than this. Protobuf itself stops at 2 GiB."""
    max_expansion: Limit = 250
    """Refuse a gzip file that inflates to more than this many times its size, plus 128 MiB."""


class HeedsManifests(ReadLimits):
    check_manifest: Annotated[bool, Operational] = True
    """Refuse files that are not as their dataset's manifest describes them."""


class NamesAKey(Config):
    key: str | None = None
    """A feature that says whose record it is, such as a patient's or a slide's name."""
    key_pattern: Pattern | None = None
    """Compare only what this regular expression finds in --key, or what its parentheses do."""

    @model_validator(mode="after")
    def _has_a_key(self) -> Self:
        if self.key_pattern and not self.key:
            raise ValueError("--key_pattern needs --key")
        return self


class IndexConfig(JobConfig, HeedsManifests, Prunes):
    """Index TFRecord files for random access, checking every record."""

    job = "index"
    example = "'pairs/train-*' --format dali"

    paths: Paths
    """TFRecord files, folders, globs or NAME@N patterns."""
    format: Annotated[IndexFormat, BeforeValidator(lower_case)] = "slideflow"
    """slideflow writes .index.npz, with tile locations; npy writes .index.npy; dali writes text."""
    output_dir: AnyPath | None = None
    """Put all indexes here, and not beside the data or in its .recordmill folder."""


class VerifyConfig(ReadLimits):
    """Check every record's checksums, and each dataset against its manifest."""

    paths: Paths
    """TFRecord files, folders, globs or NAME@N patterns."""


class InspectConfig(HeedsManifests):
    """Show a file's record count, its features, and any one record."""

    paths: Paths
    """A TFRecord file; or a folder, glob or NAME@N pattern, read as one sequence."""
    record: int | None = None
    """Show this record. The first is 0, and the last is -1."""


class SalvageConfig(ReadLimits):
    """Copy the intact records of a damaged file, and report what was lost."""

    source: Annotated[AnyPath, Positional]
    """The damaged file. It is left as it is."""
    target: Annotated[AnyPath, Positional]
    """The new file: gzip if it ends in .gz, plain if in .tfrecord, and else as the source."""
    overwrite: bool = False
    """Replace the new file if it exists."""


class InputsConfig(Config):
    """List a dataset's inputs as CSV: each one's group, split, status, file and records."""

    path: Annotated[AnyPath, Positional]
    """A dataset's folder, or one of its files."""
    record: int | None = None
    """With a file, list only the input that gave this record. The first is 0."""


class OverlapConfig(HeedsManifests, NamesAKey):
    """Find what two datasets, or the splits of one, have in common."""

    paths: Paths
    """Two datasets, or one with splits. Each is a folder, a file, a quoted glob or NAME@N."""
    images: bool = False
    """Find the same picture too, also if it was resized or encoded again."""
    image_feature: str | None = None
    """The feature that holds the pictures, if not every one but masks and labels."""
    output: FilePath | None = None
    """Write a page that shows each copy beside its original."""
    overwrite: bool = False
    """Replace a file there that is not such a page."""
    max_pixels: Limit = 1 << 28
    """Refuse an image of more pixels than this."""

    @model_validator(mode="after")
    def _has_sides(self) -> Self:
        if len(self.paths) > 2:
            raise ValueError("give one dataset or two. Put quotes around a glob")
        if self.image_feature and not self.images:
            raise ValueError("--image_feature needs --images")
        return self


def _web_address(text: str) -> str:
    parts = urllib.parse.urlsplit(text)
    if not (parts.scheme and parts.netloc):
        raise ValueError("expected a whole address, such as https://example.org/cells")
    return text


def _iso_date(value: object) -> str:
    text = str(value).strip()
    try:
        moment = datetime.datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("expected a date such as 2025-03-31") from None
    return moment.isoformat() if ":" in text else moment.date().isoformat()


Names = Annotated[
    tuple[Annotated[str, Field(pattern=r"\S")], ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    Several,
]


class ExportConfig(HeedsManifests):
    """Make a dataset open in TensorFlow Datasets, or describe it in Croissant."""

    path: Annotated[AnyPath, Positional]
    """A dataset's folder, a file, a quoted glob or NAME@N."""
    to: Annotated[Literal["tfds", "croissant"], BeforeValidator(lower_case)]
    """tfds gives a data_dir for tfds.load. croissant writes croissant.json."""
    output_dir: AnyPath | None = None
    """Where it goes. croissant.json goes beside the records unless this is given."""
    file_format: Annotated[Literal["tfrecord", "array_record"], BeforeValidator(lower_case)] = (
        "tfrecord"
    )
    """For TFDS: array_record gives random access, for tfds.data_source and Grain."""
    name: str | None = None
    """The dataset's name, if not that of its folder."""
    description: str = ""
    """What the dataset is, for its users."""
    license: str = ""
    """Its licence, as an address or a name."""
    url: Annotated[str, AfterValidator(_web_address)] | None = None
    """For Croissant: the address of the dataset's web page."""
    creator: Names = ()
    """For Croissant: the people who made it, each name in quotes."""
    creator_organization: Names = ()
    """For Croissant: the organisations that made it, each name in quotes."""
    date_published: Annotated[str, BeforeValidator(_iso_date)] | None = None
    """For Croissant: the day on which it was published, such as 2025-03-31."""
    overwrite: bool = False
    """Replace files in the export's place that no earlier export wrote."""

    @model_validator(mode="after")
    def _has_a_place(self) -> Self:
        if self.to == "tfds" and not self.output_dir:
            raise ValueError("--to tfds needs --output_dir")
        if self.to != "tfds" and self.file_format != "tfrecord":
            raise ValueError("--file_format needs --to tfds")
        for name in ("url", "creator", "creator_organization", "date_published"):
            if self.to == "tfds" and getattr(self, name):
                raise ValueError(f"--{name} needs --to croissant")
        return self
