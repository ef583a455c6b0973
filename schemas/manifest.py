"""The manifest: what a run made and from what. It is kept as JSON in `.recordmill/`."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from recordmill.schemas.description import Feature, ImageForm

FORMAT_VERSION = 3
OWN_FOLDER = ".recordmill"

# A later run removes the files that a manifest names, so a name must not lead out of its folder.
FileName = Annotated[str, Field(pattern=r"^([^/.][^/]*/){0,2}[^/]+$")]
FileFormat = Literal[
    "tfrecord",
    "tfrecord+gzip",
    "hdf5",
    "zarr",
    "npy",
    "index",
    "json",
    "parquet",
    "text",
    "array_record",
]
Row = dict[str, int | float | str]


def shown_cell(value: int | float | str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.2f}" if abs(value) >= 0.1 else f"{value:.2g}"


class Stored(BaseModel):
    model_config = ConfigDict(defer_build=True, frozen=True)


class OutputFile(Stored):
    name: FileName
    format: FileFormat
    records: int
    bytes: int
    crc32: int
    """Of the file as stored, computed as `zlib.crc32` does."""
    ends_crc32: int | None = None
    """Of its first and last 4 KiB, by which a reader tells it from another of its size."""
    shard: Annotated[str, Field(pattern=r"^([^/.][^/]*)?$")] = ""
    """Its name in the dataset's shard store, where it never changes. Empty if it is not there."""
    input: str = ""
    """The one input whose records it holds, in a job that writes a file for each."""
    split: str = ""
    """That input's, which the file's name does not tell."""
    mix: int = 0
    """Where records are shuffled singly: which of its split's mixes it belongs to."""


class Details(Stored):
    """What a job has to tell beyond the counts that all jobs share."""

    tables: dict[str, list[Row]] = {}
    notes: list[str] = []


class Changes(Stored):
    """Counts of inputs, against the version before."""

    new: int = 0
    changed: int = 0
    gone: int = 0
    """No longer in the dataset: absent, or rejected now."""
    moved: int = 0
    """In another split than before."""
    reused: int = 0
    """Not converted again. In a job whose inputs are volumes, finished units of work."""


class Manifest(Stored):
    """One version of a dataset.

    The fields up to `fingerprint` decide a dataset. A rerun with the same has nothing to do.
    """

    format_version: int = FORMAT_VERSION
    job: str
    revision: int = 1
    """The job's. It is raised when the same inputs would give other records."""
    config: dict[str, Any]
    code: str = ""
    """A digest of the user's converter, if there is one."""
    inputs: int
    fingerprint: str
    """A digest of the input files' relative names and their bytes."""
    tool_version: str
    run_id: str
    features: dict[str, Feature] | None = None
    """None for the jobs whose record has a class of its own."""
    images: dict[str, ImageForm] = {}
    """For each feature that holds image files. Where it is absent, the records must be read."""
    records_of: str = ""
    """The job whose records these are, if this one only copied them."""
    files: list[OutputFile]
    own_files: list[OutputFile] = []
    """Those in `.recordmill/`: block tables, the rejects and the catalogue."""
    globs: list[str]
    """Names that a trainer would take for part of this output."""
    pattern: str = ""
    """What to give the trainer."""
    splits: dict[str, dict[str, int]] = {}
    """Each one's `inputs` and `records`."""
    classes: list[str] = []
    """What each class number stands for."""
    samples_crc32: int | None = None
    """Of the samples table, whose cells the version keeps."""
    value_names: dict[str, list[str]] = {}
    """For copied records: by feature, what its values stand for, from 0."""
    rejects: int
    details: Details
    dataset_version: int = 1
    """Counts from 1. A dataset that is older than format version 3 is its own first."""
    id: str = ""
    """A digest of its content."""
    created: str = ""
    """In ISO 8601, in UTC."""
    changes: Changes = Changes()
    restores: int | None = None
    """The version that was checked out, if that is how this one came about."""

    @property
    def records_by(self) -> str:
        return self.records_of or self.job

    @property
    def is_of_rows(self) -> bool:
        """Whether its inputs are rows, which tables list. Its catalogue then has their files."""
        return any(file.format == "parquet" for file in self.own_files)

    @property
    def class_names(self) -> list[str]:
        # Format version 1 has them only in a table, and in lower case.
        rows = self.details.tables.get("labels", ())
        return self.classes or [str(row["meaning"]) for row in rows]


class FileManifest(Stored):
    """The manifest of one output file, in a job that commits file by file."""

    format_version: int = FORMAT_VERSION
    job: str
    revision: int = 1
    config: dict[str, Any]
    fingerprint: str
    """Empty while the file is being replaced."""
    source: str = ""
    """The input's path."""
    file: OutputFile
    is_ours: bool
    """False if another tool wrote the file, and we only found it to be right."""

    @property
    def records_by(self) -> str:
        return self.job


class Journal(Stored):
    """Written when a run starts to publish. It names every file, old or new, that is ours."""

    format_version: int = FORMAT_VERSION
    run_id: str
    names: list[FileName]
    dataset_version: int | None = None
    """The version that the names are being linked to. Without one, the files are mixed."""


class CatalogueHeader(Stored):
    """The first line of a catalogue. Each further line is an input; see docs/outputs.md."""

    format_version: int = FORMAT_VERSION
    signature: str
    """A digest of all that decides an input's records, but for the input itself."""
    files: list[OutputFile]
    memo: dict[str, Any] = {}
    """What the job wants to know again in its next run."""
    columns: list[str] = []
    """The headings of the samples table."""
    classes: list[str] = []
    """This and the next two are only in format version 2, where tiles had no manifest."""
    details: Details = Details()
    places: dict[str, tuple[str, str]] = {}
    """By its name, each file's split and group."""
