"""From the paths that a reader is given to the files of one version.

Each manifest is read once, so an update cannot give a reader parts of two versions.
"""

import contextlib
import glob
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from recordmill import storage
from recordmill.dataset.outputs import Output, read_output
from recordmill.errors import InputError, RecordmillError, Reject, as_text
from recordmill.formats.files import map_inputs
from recordmill.inputs.listing import split_glob
from recordmill.reading.listed_files import UNCHECKED, ListedFiles, outputs_by, refuse_broken
from recordmill.reading.paths import Found, find_records, select
from recordmill.reading.stored import StoredFile, checked_version
from recordmill.schemas.manifest import Manifest
from recordmill.storage import FileInfo

_ATTEMPTS = 3
Result = TypeVar("Result")


def despite_a_commit(attempt: Callable[[], Result]) -> Result:
    """Tries again, since names that change between a listing and its check look like damage."""
    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(RecordmillError, FileNotFoundError):
            return attempt()
    return attempt()


def at_version(output: Output, version: int) -> Output:
    """Raises if the dataset has no such version."""
    wanted = read_output(output.destination.folder, output.destination.name, version)
    if wanted.fault:
        raise InputError.of(wanted.fault)
    return wanted


def has_no_versions(path: str) -> InputError:
    reason = "no manifest lists it, so it has no versions."
    return InputError(path, reason, "Leave out version, or name only a dataset's own files.")


@dataclass
class Opened:
    found: Found
    listed_files: ListedFiles
    check_manifest: bool

    def stored(self, files: Sequence[FileInfo]) -> list[StoredFile]:
        """Returns where the bytes of these files are. Raises if a shard is missing or cut."""

        def look_up(file: FileInfo) -> tuple[StoredFile, Reject | None]:
            owner = self.listed_files.owners.get(file.path)
            stored = StoredFile.of(file, owner, check_manifest=self.check_manifest)
            needs_a_check = self.check_manifest and stored.is_in_a_store
            return stored, stored.problem() if needs_a_check else None

        is_remote = any(storage.is_url(file.path) for file in files[:1])
        results = map_inputs(look_up, files, is_remote=is_remote)
        refuse_broken([problem for _, problem in results if problem], UNCHECKED)
        return [stored for stored, _ in results]


def _cover_absent_paths(found: Found, paths: Sequence[str]) -> None:
    """What holds no file now may name those of a version whose names are not linked."""
    missing = {reject.path for reject in found.missing}
    for path in paths:
        if as_text(path) in missing:
            found.named.add(path)
            found.folders.append(path)
            if glob.has_magic(path):
                found.globs.append(split_glob(path))


def _at_version(found: Found, near: Sequence[Output], version: int) -> list[Output]:
    """A dataset that only lies beside the named ones need not have that version."""
    touched = {id(output) for output in ListedFiles.of(found, near).outputs}
    outputs = []
    for output in near:
        if isinstance(output.manifest, Manifest):
            try:
                outputs.append(at_version(output, version))
                continue
            except RecordmillError:
                if id(output) in touched or (found.missing and not touched):
                    raise
        outputs.append(output)
    return outputs


def _list_from_manifests(
    found: Found, paths: Sequence[str], current: Sequence[Output], wanted: Sequence[Output]
) -> None:
    """Puts the files of each version that is not linked in the place of those under its names."""
    files = {file.path: file for file in found.files}
    versions = []
    for now, output in zip(current, wanted, strict=True):
        if output.is_linked or output.fault or not isinstance(output.manifest, Manifest):
            continue
        versions.append(str(output.manifest.dataset_version))
        for path in now.paths:
            files.pop(path, None)
        for path, file in output.files.items():
            if file.format.startswith("tfrecord"):
                files[path] = FileInfo(path, file.bytes, 0)
    if not versions:
        return
    found.files, found.missing = [], []
    for path in paths:
        for name in select(path, files) or [path]:
            if name in files:
                found.files.append(files[name])
            else:
                reason = f"version {versions[0]} has no TFRecord file there."
                found.missing.append(Reject(name, reason, "Name the dataset's folder."))


def _open(
    paths: Sequence[str], check_manifest: bool, is_a_list: bool, version: int | None
) -> Opened:
    found = find_records(paths)
    found.is_a_list |= is_a_list
    _cover_absent_paths(found, paths)
    current = outputs_by(found, [root for root, _ in found.globs if found.missing])
    wanted = _at_version(found, current, version) if version else current
    _list_from_manifests(found, paths, current, wanted)
    if found.missing or not found.files:
        raise RecordmillError(str(next(iter(found.missing), "No path was given.")), found.missing)

    listed_files = ListedFiles.of(found, wanted)
    if check_manifest:
        refuse_broken([*listed_files.faults, *listed_files.broken_names()], UNCHECKED)
        listed = {file.path for file in found.files}
        if any(found.sweeps(path) for path in listed_files.of_records() - listed):
            raise RecordmillError(f"{paths[0]} changed while it was being opened. Open it again.")
    for file in found.files if version else ():
        owner = listed_files.owners.get(file.path)
        if not owner or not isinstance(owner.manifest, Manifest):
            raise has_no_versions(file.path)
    return Opened(found, listed_files, check_manifest)


def open_files(
    paths: Sequence[str],
    *,
    check_manifest: bool,
    is_a_list: bool = False,
    version: int | None = None,
) -> Opened:
    """Finds the files at `paths`, in each dataset's current version or in the one asked for.

    With `check_manifest` it raises unless all are there, and as their manifests say.
    """
    number = checked_version(version)
    return despite_a_commit(lambda: _open(paths, check_manifest, is_a_list, number))
