"""A dataset's versions: numbered manifests, each a list of shards that never change."""

import hashlib
import re
from collections.abc import Iterable, Sequence

from recordmill import storage
from recordmill.dataset.layout import Destination
from recordmill.dataset.manifests import read_manifest, read_stored
from recordmill.errors import RecordmillError
from recordmill.schemas.manifest import Manifest, OutputFile

_VERSION_FILE = re.compile(r"(\d{6,})\.json")
_ID_DIGITS = 16


def digest_of(facts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for fact in facts:
        digest.update(ascii(fact).encode())
    return digest.hexdigest()[:_ID_DIGITS]


def id_of_files(files: Sequence[OutputFile]) -> str:
    return digest_of(sorted((file.name, file.split, file.bytes, file.crc32) for file in files))


def id_of(version: Manifest) -> str:
    """A dataset that is older than format version 3 has none stored."""
    return version.id or id_of_files(version.files)


def stored_numbers(destination: Destination) -> list[int]:
    names = (
        storage.split(file.path)[1] for file in storage.list_files(destination.versions_folder)
    )
    return sorted(int(found[1]) for found in map(_VERSION_FILE.fullmatch, names) if found)


def version_numbers(destination: Destination) -> list[int]:
    """A dataset that was copied or written without its versions has the one in its manifest."""
    numbers = stored_numbers(destination)
    manifest = None if numbers else read_manifest(destination)
    return [manifest.dataset_version] if manifest else numbers


def no_such_version(destination: Destination, number: int) -> RecordmillError:
    numbers = version_numbers(destination)
    was_pruned = bool(numbers) and 1 <= number < numbers[-1]
    cause = "was pruned" if was_pruned else "does not exist"
    if len(numbers) > 1:
        held = f"It has versions {numbers[0]} to {numbers[-1]}; see 'recordmill versions'."
    else:
        held = f"It has only version {numbers[0]}." if numbers else "It has no version."
    return RecordmillError(
        f"Version {number} of the dataset in {destination.folder} {cause}. {held}",
        code="no_such_version",
    )


def read_version(destination: Destination, number: int) -> Manifest:
    version = read_stored(destination.version_path(number), Manifest)
    if version is None:
        version = read_manifest(destination)
    if version is None or version.dataset_version != number:
        raise no_such_version(destination, number)
    return version


def all_versions(destination: Destination) -> list[Manifest]:
    """The oldest first."""
    return [read_version(destination, number) for number in version_numbers(destination)]


def shards_of(version: Manifest) -> dict[str, int]:
    """Returns the size of each, by its name in the store."""
    return {file.shard: file.bytes for file in (*version.files, *version.own_files) if file.shard}


def history_bytes(destination: Destination, current: Manifest) -> int:
    """Returns the disk that only earlier versions hold."""
    own = shards_of(current)
    stored = storage.list_files(destination.shards_folder)
    return sum(file.size for file in stored if storage.split(file.path)[1] not in own)
