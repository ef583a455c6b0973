"""Where a dataset's files go, and where recordmill keeps its own beside them."""

import fnmatch
import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from recordmill import storage
from recordmill.errors import UsageError
from recordmill.schemas.config import MAX_SHARDS, NamesShards
from recordmill.schemas.manifest import OWN_FOLDER, Manifest, OutputFile

MANIFEST_SUFFIX = ".manifest.json"
JOURNAL_SUFFIX = ".publishing.json"
CATALOGUE_SUFFIX = ".catalogue.jsonl.gz"
FILE_MANIFEST_SUFFIX = ".receipt.json"
SURVEY_SUFFIX = ".survey.json"


@dataclass(frozen=True)
class Series:
    """Files that hold one stream of records, such as a split, numbered from 0."""

    stem: str
    suffix: str = ""
    shards: int | Literal["auto"] | None = None
    """A count, "auto" to leave it to the runner, or None for one file without a number."""
    gzip: bool = False
    numbering: str = "-{shard:05d}-of-{count:05d}"
    size: int | None = None
    """The bytes up to which each file is filled. The count then shows only at the end."""

    @property
    def split(self) -> str:
        return self.stem.partition("-")[0]

    @property
    def file_count(self) -> int | None:
        return None if self.shards == "auto" or self.size else self.shards or 1

    def file_name(self, shard: int, count: int) -> str:
        number = self.numbering.format(shard=shard, count=count) if self.shards else ""
        return self.stem + number + self.suffix

    def could_name(self, name: str) -> bool:
        """Tells whether one of its files has this name, with this or any other shard count."""
        number = re.sub(r"\{.*?\}", r"\\d+", self.numbering) if self.shards else ""
        return bool(re.fullmatch(re.escape(self.stem) + number + re.escape(self.suffix), name))


@dataclass(frozen=True)
class Destination:
    """One output. Its name tells it from other outputs in the same folder."""

    folder: str
    name: str
    series: tuple[Series, ...]
    globs: tuple[str, ...]
    """File names that a trainer would take for part of this output."""
    pattern: str
    """What to give the trainer. `{count}` stands for the number of files."""

    def sized(self, size: int | None) -> "Destination":
        series = tuple(replace(each, shards=1, size=size) for each in self.series)
        return replace(self, series=series) if size else self

    def path(self, name: str) -> str:
        return storage.join(self.folder, name)

    @property
    def subfolders(self) -> set[str]:
        """Those that its globs look into, such as a folder for each split."""
        return {each.rpartition("/")[0] for each in self.globs if "/" in each}

    def claims(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, each) for each in self.globs)

    def describe(self, count: int | None) -> str:
        shown = self.pattern.replace("{count}", str(count or "N"))
        return shown if storage.is_url(shown) else self.path(shown)

    def own_path(self, suffix: str) -> str:
        return storage.join(self.folder, OWN_FOLDER, self.name + suffix)

    @property
    def manifest_path(self) -> str:
        return self.own_path(MANIFEST_SUFFIX)

    @property
    def journal_path(self) -> str:
        return self.own_path(JOURNAL_SUFFIX)

    @property
    def rejects_path(self) -> str:
        return self.own_path(".rejects.jsonl")

    @property
    def catalogue_path(self) -> str:
        return self.own_path(CATALOGUE_SUFFIX)

    @property
    def other_rows_path(self) -> str:
        return self.own_path(".other_rows.parquet")

    @property
    def shards_folder(self) -> str:
        return storage.join(self.own_path(""), "shards")

    @property
    def versions_folder(self) -> str:
        return storage.join(self.own_path(""), "versions")

    def shard_path(self, shard: str) -> str:
        return storage.join(self.shards_folder, shard)

    def files_of(self, version: Manifest) -> dict[str, OutputFile]:
        """Returns a version's files and then its own files, by their documented paths."""
        files = {self.path(file.name): file for file in version.files}
        own = self.path(OWN_FOLDER)
        return files | {storage.join(own, file.name): file for file in version.own_files}

    def version_path(self, number: int) -> str:
        return storage.join(self.versions_folder, f"{number:06}.json")

    @property
    def work_folder(self) -> str:
        """It outlives a run that fails, with the tasks that it finished."""
        return storage.join(self.staging_root, "work")

    @property
    def staging_root(self) -> str:
        return self.own_path(".staging")


def check_count(shards: float) -> None:
    if shards > MAX_SHARDS:
        raise UsageError(
            f"--shard_size would give about {shards:,.0f} shards, and names allow {MAX_SHARDS:,}. "
            "Raise it."
        )


def named_destination(config: NamesShards, gzip: bool, splits: Sequence[str] = ()) -> Destination:
    """For an output that is given as NAME or NAME@N. A split's files start with its name."""
    stem_path, suffix = config.output_stem_and_suffix
    folder, stem = storage.split(stem_path)
    stems = [f"{split}-{stem}" for split in splits] or [stem]
    shards = 1 if config.shard_size else config.shard_count
    ends = glob.escape(suffix), f"-*-of-*{glob.escape(suffix)}"
    count = "-*-of-*" if splits and not isinstance(config.shard_count, int) else "@{count}"
    count = count.replace("{count}", str(shards)) if splits else count
    return Destination(
        folder,
        name=stem + suffix,
        series=tuple(Series(each, suffix, shards, gzip) for each in stems),
        globs=tuple(glob.escape(each) + end for each in stems for end in ends),
        pattern=", ".join(each + count * bool(shards) + suffix for each in stems),
    )


def block_table_path(data_path: str) -> str:
    """Returns where the table of a gzip file's blocks is kept."""
    folder, name = storage.split(data_path)
    return storage.join(folder, OWN_FOLDER, name + ".blocks.npy")


def row_table_path(data_path: str) -> str:
    """Returns where the table of a shard's rows is kept."""
    folder, name = storage.split(data_path)
    return storage.join(folder, OWN_FOLDER, name + ".rows.parquet")


def own_folder(output_path: str) -> str:
    folder = storage.split(output_path)[0]
    return folder if storage.split(folder)[1] == OWN_FOLDER else storage.join(folder, OWN_FOLDER)


def file_manifest_path(output_path: str) -> str:
    return storage.join(
        own_folder(output_path), storage.split(output_path)[1] + FILE_MANIFEST_SUFFIX
    )
