"""What both exports need to know of a dataset."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill import storage
from recordmill.errors import InputError
from recordmill.formats.files import NPY_ERRORS
from recordmill.reading.conflicts import refuse_conflicts
from recordmill.reading.contents import Contents, Count, RecordFile
from recordmill.reading.listed_files import REBUILD, ListedFiles, heed_manifest, refuse_broken
from recordmill.schemas.description import Members
from recordmill.schemas.reading import ExportConfig

# By this a later export knows what it may replace.
MARK = "Exported by recordmill."


@dataclass
class Exported:
    output: str
    splits: dict[str, int]
    """The records of each."""
    linked: int = 0
    written: int = 0
    """Both count files of records."""
    notes: list[str] = field(default_factory=list)


@dataclass
class Source:
    contents: Contents
    folder: str
    name: str
    description: str
    is_a_folder: bool

    @classmethod
    def of(cls, config: ExportConfig) -> "Source":
        contents = Contents.of([config.path], config)
        # An export refers to the files by their documented names.
        outputs = [file.owner for file in contents.files if file.owner]
        refuse_broken(ListedFiles(outputs).half_linked()[:1], "use recordmill.load")
        refuse_conflicts(contents, with_tables=True)
        first = contents.files[0].path
        is_a_folder = first.startswith(storage.join(config.path, ""))
        folder = config.path if is_a_folder else storage.split(first)[0]
        name = config.name or storage.split(folder.rstrip("/"))[1]
        return cls(contents, folder, name, f"{config.description}\n\n{MARK}".strip(), is_a_folder)

    @property
    def members(self) -> Members:
        """By the keys under which they are stored."""
        return {each.key or name: each for name, each in self.contents.members.items()}

    @property
    def identifier(self) -> str:
        words = re.sub(r"[^a-z0-9]+", "_", self.name.lower()).strip("_")
        return words if re.match("[a-z]", words) else f"dataset_{words}".rstrip("_")

    def splits(self) -> Iterator[tuple[str, list[tuple[RecordFile, Count]]]]:
        """Yields those that have records. A dataset without splits is all for training."""
        files = list(zip(self.contents.files, self.contents.counts, strict=True))
        unnamed = "other" if "train" in self.contents.splits else "train"
        for split in self.contents.splits:
            own = [(file, count) for file, count in files if file.split == split and count.records]
            if own:
                yield split or unnamed, own

    @property
    def value_names(self) -> dict[str, list[str]]:
        return {key: own for key, own in self.contents.value_names.items() if key in self.members}

    def labels(self, file: RecordFile, records: int) -> NDArray[Any] | None:
        """Returns the rows that a job stored beside a file's records, if it did."""
        folder = storage.split(file.path)[0]
        beside = [
            path
            for path, each in (file.owner.files if file.owner else {}).items()
            if each.format == "npy" and storage.split(path)[0] == folder
        ]
        if len(beside) != 1:
            return None
        if self.contents.config.check_manifest:
            heed_manifest(beside[0], "pass --no-check_manifest")
        try:
            rows: NDArray[Any] = np.load(io.BytesIO(storage.read_bytes(beside[0])))
        except NPY_ERRORS as error:
            raise InputError(beside[0], "the labels cannot be read.", REBUILD) from error
        return rows if len(rows) == records and rows.size else None
