"""The shard store: the files of every version, read-only, each kept once."""

import contextlib
import os
import stat
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from recordmill import storage
from recordmill.dataset.checksums import is_intact, mismatch
from recordmill.dataset.layout import Destination
from recordmill.dataset.versions import read_version, shards_of, stored_numbers
from recordmill.formats.files import map_inputs
from recordmill.schemas.manifest import Manifest, OutputFile

_COMPARED_BYTES = 1 << 20
_READING = stat.S_IRUSR | stat.S_IRGRP | stat.S_IROTH


class _Access(NamedTuple):
    """Who may read a dataset's files."""

    mode: int = _READING
    group: int | None = None


def _access_to(destination: Destination, version: Manifest | None) -> _Access:
    """Returns no more than each of its files allows."""
    access = _Access()
    for file in version.files if version and not storage.is_url(destination.folder) else ():
        with contextlib.suppress(FileNotFoundError):
            found = os.stat(destination.path(file.name))
            access = _Access(access.mode & found.st_mode, found.st_gid)
    return access


def _restrict(path: str, access: _Access) -> None:
    found, mode = os.stat(path), access.mode | stat.S_IRUSR
    if access.group is not None and access.group != found.st_gid:
        try:
            os.chown(path, -1, access.group)
        except OSError:
            # Its own group gets only what everyone had.
            mode &= _READING if mode & stat.S_IROTH else ~stat.S_IRGRP
    # Some disks have no modes, and only a file's owner may change them.
    with contextlib.suppress(OSError):
        os.chmod(path, found.st_mode & mode)


def _have_the_same_bytes(one: str, other: str) -> bool:
    if not storage.is_url(one) and not storage.is_url(other) and os.path.samefile(one, other):
        return True
    with storage.open_file(one) as first, storage.open_file(other) as second:
        while piece := first.read(_COMPARED_BYTES):
            if piece != second.read(len(piece)):
                return False
        return not second.read(1)


def store_files(
    destination: Destination,
    version: Manifest,
    sources: Mapping[str, str],
    others: Sequence[Manifest],
) -> Manifest:
    """Returns the version with a shard for each file. It is safe to repeat.

    `sources` has, by each file's documented path, where its bytes are now. A file that one of
    the `others` has already takes no further space. The last of those is the current version.
    """
    access = _access_to(destination, others[-1] if others else None)
    earlier = {
        (file.bytes, file.crc32, file.ends_crc32): file.shard
        for other in others
        for file in (*other.files, *other.own_files)
    }

    def stored(numbered: tuple[int, tuple[str, OutputFile]]) -> OutputFile:
        number, (path, file) = numbered
        source, shard = sources[path], earlier.get((file.bytes, file.crc32, file.ends_crc32))
        # Such as a shard that an update keeps, or one of an earlier version.
        folder, name = storage.split(source)
        if folder == destination.shards_folder:
            return file.model_copy(update={"shard": name})
        if shard:
            target = destination.shard_path(shard)
            if storage.stat(target) and _have_the_same_bytes(source, target):
                return file.model_copy(update={"shard": shard})
        # A damaged shard is mended for all versions. A sound one only shares its checksum.
        if not shard or is_intact(target, file):
            shard = f"{version.run_id[:12]}-{number:05}"
            target = destination.shard_path(shard)
            present = storage.stat(target)
            if not mismatch(target, present and present.size, file):
                return file.model_copy(update={"shard": shard})
        storage.link(source, target)
        if not storage.is_url(target):
            _restrict(target, access)
        return file.model_copy(update={"shard": shard})

    files = list(enumerate(destination.files_of(version).items()))
    done = map_inputs(stored, files, is_remote=len(files) > 1)
    if done:
        storage.sync(destination.shards_folder)
    count = len(version.files)
    return version.model_copy(update={"files": done[:count], "own_files": done[count:]})


def remove_unused_shards(destination: Destination) -> int:
    """Removes those that no version lists, and returns their bytes. The caller holds the lock."""
    # Listed first, so that no shard of a commit that ends meanwhile is among them.
    stored = list(storage.list_files(destination.shards_folder))
    used: set[str] = set()
    for number in stored_numbers(destination) if stored else ():
        used.update(shards_of(read_version(destination, number)))
    unused = [file for file in stored if storage.split(file.path)[1] not in used]
    map_inputs(lambda file: storage.remove(file.path), unused, is_remote=len(unused) > 1)
    return sum(file.size for file in unused)
