"""What is in an output's place already: our last run's files, or someone else's."""

import hashlib
import itertools
import os
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from recordmill import storage
from recordmill.dataset.checksums import mismatch
from recordmill.dataset.layout import Destination
from recordmill.dataset.outputs import Output, outputs_near, read_output, refuse_to_replace
from recordmill.errors import RecordmillError, UsageError, some_of
from recordmill.formats.files import map_inputs
from recordmill.schemas.manifest import OWN_FOLDER, FileManifest, Manifest, OutputFile
from recordmill.storage import FileInfo


def fingerprint(files: Iterable[FileInfo]) -> str:
    digest = hashlib.sha256()
    for file, _ in itertools.groupby(sorted(files)):
        digest.update(os.fsencode(f"{file.path}\0{file.size}\0{file.modified_ns}\n"))
    return digest.hexdigest()


def sizes_in_folder(destination: Destination) -> dict[str, int]:
    return {
        posixpath.join(subfolder, name): file.size
        for subfolder in ("", *destination.subfolders)
        for file in storage.list_files(destination.path(subfolder))
        # macOS leaves these beside files on foreign disks, and no trainer's glob sees them.
        if not (name := storage.split(file.path)[1]).startswith("._")
    }


def in_place(files: Mapping[str, OutputFile]) -> dict[str, bool]:
    """Tells of each path whether the file there is the described one, as far as a glance shows."""

    def fits(path: str) -> bool:
        file = storage.stat(path)
        return not mismatch(path, file and file.size, files[path])

    is_remote = any(map(storage.is_url, files))
    return dict(zip(files, map_inputs(fits, files, is_remote=is_remote), strict=True))


@dataclass(frozen=True)
class Place:
    """An output's folder as it is now. Files are named relative to it."""

    destination: Destination
    last: Output
    sizes: dict[str, int]
    neighbours: dict[str, Output]
    """Other outputs' files that a trainer might take for part of this one, with their owners."""
    foreign: list[str]
    """Such files that no manifest lists."""
    unreadable: list[Output]

    @classmethod
    def of(cls, destination: Destination) -> "Place":
        last, sizes = (
            read_output(destination.folder, destination.name),
            sizes_in_folder(destination),
        )
        if last.is_unreadable:
            raise RecordmillError(str(last.fault), code="damaged_output")
        others = {
            path: name
            for name in sizes
            if destination.claims(name) and (path := destination.path(name)) not in last.paths
        }
        near = outputs_near(others)
        neighbours = {others[path]: each for each in near for path in each.paths & others.keys()}
        foreign = sorted(set(others.values()) - neighbours.keys())
        return cls(
            destination,
            last,
            sizes,
            neighbours,
            foreign,
            [each for each in near if each.is_unreadable],
        )

    @property
    def manifest(self) -> Manifest | None:
        return self.last.manifest if isinstance(self.last.manifest, Manifest) else None

    @property
    def ours(self) -> set[str]:
        return {path.removeprefix(self.destination.path("")) for path in self.last.paths}

    def is_whole(self) -> bool:
        """Tells whether the last run's files, and no strangers, are in place."""
        if not self.manifest or self.foreign:
            return False
        own = self.destination.path(OWN_FOLDER)
        own_files = {storage.join(own, each.name): each for each in self.manifest.own_files}
        return self.has_its_files() and all(in_place(own_files).values())

    def has_its_files(self) -> bool:
        return not self.last.fault and all(in_place(self.last.files).values())

    def names_to_replace(self, job: str, *, overwrite: bool, new: Sequence[str] = ()) -> set[str]:
        """Returns the files that a run supersedes. Refuses if it has no right to one."""
        destination = self.destination
        if not storage.is_url(destination.folder) and os.path.isdir(destination.folder):
            for entry in os.scandir(destination.folder):
                if destination.claims(entry.name) and entry.is_dir():
                    raise RecordmillError(
                        f"{entry.path} is a folder, but the output needs its name for a file. "
                        "Choose another output.",
                        code="output_taken",
                    )
        if self.manifest and self.manifest.job != job and self.ours & self.sizes.keys():
            raise refuse_to_replace(min(self.last.paths), self.last)
        for name, owner in sorted(self.neighbours.items()):
            if name in new or any(series.could_name(name) for series in destination.series):
                raise refuse_to_replace(destination.path(name), owner)
        if self.foreign and not overwrite:
            raise RecordmillError(
                f"{destination.folder} holds {some_of(self.foreign, 5)}, which this output did not "
                "write and which would be replaced by it or be read with it. Choose another "
                "output, or pass --overwrite to remove what is there.",
                code="output_taken",
            )
        if self.foreign and self.unreadable:
            raise RecordmillError(
                f"{self.foreign[0]} may be another dataset's. {self.unreadable[0].fault}",
                code="output_taken",
            )
        return self.ours | set(self.foreign)

    def notes(self) -> list[str]:
        if not self.neighbours:
            return []
        return [
            "The folder also holds another dataset's "
            f"{some_of(sorted(self.neighbours))}. A trainer "
            f"that reads {' or '.join(self.destination.globs[:1])} would mix the two: give each a "
            "folder of its own, or name the files as below."
        ]


def protect_inputs(destination: Destination, inputs: Iterable[FileInfo]) -> None:
    """Refuses an output that would replace or remove an input, also by way of a link."""

    def identity(path: str) -> object:
        if storage.is_url(path) or not os.path.exists(path):
            return path
        found = os.stat(path)
        return found.st_dev, found.st_ino

    place = Place.of(destination)
    ours = place.ours
    sizes = {
        name: size for name, size in place.sizes.items() if name in ours or destination.claims(name)
    }
    at_risk, suspect_sizes = {identity(destination.path(name)) for name in sizes}, {*sizes.values()}
    for file in inputs:
        if file.size in suspect_sizes and identity(file.path) in at_risk:
            raise UsageError(
                f"{file.path} is an input, and the output would replace it. Choose another output."
            )


def is_current(
    manifest: FileManifest, config: dict[str, Any], sources: Iterable[FileInfo], output: FileInfo
) -> bool:
    """For a job that publishes file by file."""
    if (manifest.config, manifest.fingerprint) != (config, fingerprint(sources)):
        return False
    return not mismatch(output.path, output.size, manifest.file)
