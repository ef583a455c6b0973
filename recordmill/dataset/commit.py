"""Committing a version, and linking the documented names to its shards.

Creating the version's file is the commit. All that follows can be repeated after a kill.
"""

import time
from collections.abc import Collection, Mapping

from recordmill import storage
from recordmill.dataset.checksums import mismatch
from recordmill.dataset.layout import Destination, block_table_path
from recordmill.dataset.manifests import encode_stored, read_manifest, read_stored
from recordmill.dataset.store import remove_unused_shards, store_files
from recordmill.dataset.upgrade import in_this_format, replace_tile_receipts
from recordmill.dataset.versions import read_version, shards_of, stored_numbers
from recordmill.errors import RecordmillError
from recordmill.formats.files import map_inputs
from recordmill.schemas.manifest import Journal, Manifest


def utc_now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def _create(destination: Destination, version: Manifest) -> None:
    path = destination.version_path(version.dataset_version)
    if storage.create_if_absent(path, encode_stored(version)):
        return
    if read_version(destination, version.dataset_version).run_id != version.run_id:
        raise RecordmillError(
            f"Another run has committed version {version.dataset_version} of the dataset in "
            f"{destination.folder} meanwhile. Do not let runs on one output overlap.",
            code="superseded",
        )


def latest_version(destination: Destination) -> Manifest | None:
    """Returns the newest in the store. A dataset that lies only under its names is put there.

    So an earlier release's dataset, or a checkout in another folder, outlives its first update.
    """
    numbers, manifest = stored_numbers(destination), read_manifest(destination)
    if numbers:
        return read_version(destination, numbers[-1])
    if manifest is None:
        return None
    files = destination.files_of(manifest)
    for path, file in files.items():
        present = storage.stat(path)
        if mismatch(path, present and present.size, file):
            return None
    upgraded = in_this_format(destination, manifest)
    sources = {path: path for path in destination.files_of(upgraded)}
    version = store_files(destination, upgraded, sources, [])
    _create(destination, version)
    return version


def _holds_the_same(version: Manifest, parent: Manifest) -> bool:
    """Tells whether a run has changed nothing but what later runs know the inputs by."""
    changes = version.changes
    return (
        version.files == parent.files
        and version.config == parent.config
        and version.classes == parent.classes
        and version.samples_crc32 == parent.samples_crc32
        and not (changes.new or changes.gone or changes.moved)
        # A row's group or class may have changed, which only its table shows.
        and not (version.is_of_rows and changes.changed)
    )


def link_names(destination: Destination, version: Manifest, old_names: Collection[str]) -> None:
    """Gives the documented names the version's files. The manifest comes last."""
    journal = read_stored(destination.journal_path, Journal)
    earlier = read_manifest(destination)
    before = destination.files_of(earlier) if earlier else {}
    is_as_before = journal is None
    names = {*old_names, *(journal.names if journal else ()), *(e.name for e in version.files)}
    journal = Journal(
        run_id=version.run_id, names=sorted(names), dataset_version=version.dataset_version
    )
    storage.write_bytes(destination.journal_path, encode_stored(journal), durable=True)
    storage.sync(storage.split(destination.journal_path)[0])

    files, paths = destination.files_of(version), [destination.path(name) for name in names]
    stale = {*paths, *map(block_table_path, paths), *before, destination.rejects_path}
    stale -= files.keys()

    def link(path: str) -> None:
        # Linking again costs nothing on a disk, but is a copy in a bucket.
        if storage.is_url(path) and is_as_before and before.get(path) == files[path]:
            present = storage.stat(path)
            if not mismatch(path, present and present.size, files[path]):
                return
        storage.link(destination.shard_path(files[path].shard), path)

    is_remote = storage.is_url(destination.folder)
    map_inputs(storage.remove, stale, is_remote=is_remote)
    map_inputs(link, files, is_remote=len(files) > 2)
    for folder in {storage.split(path)[0] for path in files}:
        storage.sync(folder)
    storage.write_bytes(destination.manifest_path, encode_stored(version), durable=True)
    storage.sync(storage.split(destination.manifest_path)[0])
    storage.remove(destination.journal_path)


def commit_version(
    destination: Destination,
    manifest: Manifest,
    sources: Mapping[str, str],
    old_names: Collection[str],
) -> Manifest:
    """Makes `manifest` the current version, and returns it as that. It is safe to repeat.

    `sources` has, by each file's documented path, where its bytes are now. `old_names` go, unless
    the new version has them too.
    """
    parent = latest_version(destination)
    if parent and parent.run_id == manifest.run_id:
        version = parent
    else:
        version = store_files(destination, manifest, sources, [parent] if parent else [])
        if parent and _holds_the_same(version, parent):
            kept = "dataset_version", "id", "created", "changes", "restores"
            version = version.model_copy(update={name: getattr(parent, name) for name in kept})
            path = destination.version_path(version.dataset_version)
            storage.write_bytes(path, encode_stored(version), durable=True)
        else:
            # A dataset that was too damaged to keep has had its number all the same.
            last = parent or read_manifest(destination)
            number = last.dataset_version + 1 if last else 1
            version = version.model_copy(update={"dataset_version": number, "created": utc_now()})
            _create(destination, version)
    link_names(destination, version, old_names)
    return version


def _restore_lost_version(destination: Destination) -> None:
    """The manifest is a copy of the current version's file, so the loss of that costs nothing."""
    manifest, numbers = read_manifest(destination), stored_numbers(destination)
    if manifest is None or manifest.dataset_version <= max(numbers, default=0):
        return
    paths = [destination.shard_path(shard) for shard in shards_of(manifest)]
    if paths and (numbers or all(map(storage.stat, paths))):
        _create(destination, manifest)


def finish_commit(destination: Destination) -> None:
    """Does what a run left undone if it was killed in its commit. The caller holds the lock."""
    replace_tile_receipts(destination)
    _restore_lost_version(destination)
    numbers = stored_numbers(destination)
    if numbers:
        latest, manifest = read_version(destination, numbers[-1]), read_manifest(destination)
        has_journal = storage.stat(destination.journal_path) is not None
        if has_journal or manifest is None or manifest.run_id != latest.run_id:
            # A link that was never renamed would keep its shard's records past any `prune`.
            own = destination.manifest_path, destination.journal_path
            storage.remove_partials([*destination.files_of(latest), *own])
            old_names = [file.name for file in manifest.files] if manifest else []
            link_names(destination, latest, old_names)
    remove_unused_shards(destination)
