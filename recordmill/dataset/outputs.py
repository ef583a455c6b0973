"""The outputs in a folder, as their manifests describe them."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from recordmill import storage
from recordmill.dataset.catalogue import Catalogue
from recordmill.dataset.layout import (
    FILE_MANIFEST_SUFFIX,
    JOURNAL_SUFFIX,
    MANIFEST_SUFFIX,
    Destination,
)
from recordmill.dataset.manifests import read_stored
from recordmill.dataset.upgrade import TILE_RECEIPT_SUFFIX, TILES, tiles_from_receipts
from recordmill.dataset.versions import read_version
from recordmill.errors import InputError, RecordmillError, Reject
from recordmill.formats.files import map_inputs
from recordmill.schemas.manifest import OWN_FOLDER, FileManifest, Journal, Manifest, OutputFile

_HALF_PUBLISHED = "a run stopped while it was publishing, so old and new files may be mixed."


@dataclass
class Output:
    """Files that were published together."""

    destination: Destination
    manifest: Manifest | FileManifest | None = None
    files: dict[str, OutputFile] = field(default_factory=dict)
    """By path."""
    paths: set[str] = field(default_factory=set)
    """All that it owns: `files`, and those of a run that stopped while it was publishing."""
    fault: Reject | None = None
    """Why none of its files can be trusted."""
    is_linked: bool = True
    """Whether the documented names hold these very files, as those of an earlier version do not."""
    catalogue: Catalogue | None = None
    """Where an earlier release left no such file."""

    @functools.cached_property
    def _shards(self) -> dict[str, str]:
        if not isinstance(self.manifest, Manifest):
            return {}
        files = self.destination.files_of(self.manifest)
        return {path: file.shard for path, file in files.items() if file.shard}

    def stored_path(self, path: str) -> str:
        """Returns where the bytes of one of its files stay as they are, through any update.

        That is the path itself for a dataset that was written or copied without its shard store.
        """
        if path not in self._shards:
            return path
        shard = self.destination.shard_path(self._shards[path])
        return shard if not self.is_linked or storage.stat(shard) else path

    @property
    def is_unreadable(self) -> bool:
        """Whether it is unknown which files it owns."""
        return bool(self.fault) and not self.paths

    def claims(self, path: str) -> bool:
        """Tells whether a trainer would take a file for part of it."""
        folder = self.destination.path("")
        return path.startswith(folder) and self.destination.claims(path[len(folder) :])


def read_output(folder: str, name: str, version: int | None = None) -> Output:
    """Returns the current version, or the one with this number. Raises if there is no such one."""
    destination = Destination(folder, name, (), (), name)
    try:
        # The journal first: a commit removes it only after the manifest has taken over its names.
        journal = read_stored(destination.journal_path, Journal)
        manifest = read_stored(destination.manifest_path, Manifest)
        upgraded = None if manifest or journal else tiles_from_receipts(destination)
        if upgraded:
            manifest = upgraded.manifest
        if journal and manifest and journal.run_id == manifest.run_id:
            journal = None
        is_linked = not journal and (
            not version or version == (manifest and manifest.dataset_version)
        )
        number = version or (journal and journal.dataset_version)
        if number and not is_linked:
            manifest = read_version(destination, number)
    except InputError as error:
        return Output(destination, fault=error.reject)
    globs = tuple(manifest.globs if manifest else ())
    output = Output(Destination(folder, name, (), globs, name), manifest, is_linked=is_linked)
    if upgraded and is_linked:
        output.catalogue = upgraded.catalogue
    if manifest:
        output.files = {destination.path(file.name): file for file in manifest.files}
    output.paths = set(output.files)
    if journal and not version:
        output.paths.update(map(destination.path, journal.names))
    if journal and not journal.dataset_version:
        output.fault = Reject(destination.path(name), _HALF_PUBLISHED, "Run the job again.")
    return output


def _read_single(folder: str, name: str) -> Output:
    path, destination = storage.join(folder, name), Destination(folder, name, (), (), name)
    try:
        manifest = read_stored(destination.own_path(FILE_MANIFEST_SUFFIX), FileManifest)
    except InputError as error:
        return Output(destination, paths={path}, fault=error.reject)
    if manifest is None or not manifest.is_ours:
        return Output(destination)
    fault = None if manifest.fingerprint else Reject(path, _HALF_PUBLISHED, "Run the job again.")
    destination = Destination(folder, manifest.job, (), (), name)
    return Output(destination, manifest, {path: manifest.file}, {path}, fault)


def outputs_in(folder: str, is_wanted: Callable[[str], bool]) -> list[Output]:
    """Returns all that have a manifest, and the wanted files among those that have a manifest."""
    own = {
        storage.split(each.path)[1] for each in storage.list_files(storage.join(folder, OWN_FOLDER))
    }

    def names(*suffixes: str) -> list[str]:
        return sorted(
            {each.removesuffix(end) for each in own for end in suffixes if each.endswith(end)}
        )

    datasets = names(MANIFEST_SUFFIX, JOURNAL_SUFFIX)
    outputs = [read_output(folder, name) for name in datasets]
    if TILES not in datasets and names(TILE_RECEIPT_SUFFIX):
        tiles = read_output(folder, TILES)
        if tiles.manifest or tiles.fault:
            outputs.append(tiles)
    listed = {path for output in outputs for path in output.paths}

    def is_single(name: str) -> bool:
        path = storage.join(folder, name)
        # An index that lies in the own folder is nobody's data.
        return name not in own and path not in listed and is_wanted(path)

    singles = filter(is_single, names(FILE_MANIFEST_SUFFIX))
    is_remote = storage.is_url(folder)
    return outputs + map_inputs(lambda e: _read_single(folder, e), singles, is_remote=is_remote)


def outputs_around(folders: Iterable[str], is_wanted: Callable[[str], bool]) -> list[Output]:
    """A manifest lies in its files' folder, or one above."""
    own, outputs = set(folders), []
    for folder in sorted(own | {storage.split(folder)[0] for folder in own}):
        try:
            outputs += outputs_in(folder, is_wanted)
        except (storage.AccessDenied, PermissionError):
            # A user may be allowed into their own folder alone.
            if folder in own:
                raise
    return outputs


def outputs_near(paths: Iterable[str]) -> list[Output]:
    wanted = set(paths)
    return outputs_around((storage.split(path)[0] for path in wanted), wanted.__contains__)


def owners_of(paths: Iterable[str]) -> dict[str, Output]:
    """Returns, by path, the output that each of these files is part of, if any."""
    wanted = set(paths)
    return {path: output for output in outputs_near(wanted) for path in wanted & output.paths}


def refuse_to_replace(path: str, owner: Output) -> RecordmillError:
    job = f" {owner.manifest.job}" if owner.manifest else ""
    return RecordmillError(
        f"{path} belongs to another{job} dataset, which even --overwrite does not replace. Choose "
        "another output, or delete that dataset and its files in .recordmill.",
        code="output_taken",
    )


def protect_datasets(path: str) -> None:
    """For a command that is about to write one file."""
    if storage.stat(path) and (owner := owners_of([path]).get(path)):
        raise refuse_to_replace(path, owner)
