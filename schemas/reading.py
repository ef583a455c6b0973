"""The limits on reading a TFRecord file, and the index job's config."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from recordmill.schemas.config import (
    AnyPath,
    Config,
    JobConfig,
    Limit,
    Operational,
    Positional,
    Prunes,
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


class IndexConfig(JobConfig, HeedsManifests, Prunes):
    """Index TFRecord files for random access, checking every record."""

    job = "index"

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
