"""What `verify` looks for in a dataset's shard store, beyond the records of its version."""

from collections.abc import Iterator

from recordmill import storage
from recordmill.dataset.checksums import mismatch
from recordmill.dataset.outputs import Output
from recordmill.dataset.versions import read_version, shards_of, stored_numbers
from recordmill.errors import RecordmillError, Reject
from recordmill.reading.listed_files import REBUILD
from recordmill.schemas.manifest import Manifest


def _shard_sizes(output: Output) -> dict[str, int]:
    files = storage.list_files(output.destination.shards_folder)
    return {storage.split(file.path)[1]: file.size for file in files}


def store_problems(output: Output) -> Iterator[Reject]:
    """Finds missing shards, and damaged ones of side files. A copy without a store is whole."""
    manifest, destination = output.manifest, output.destination
    if not isinstance(manifest, Manifest) or output.fault or not shards_of(manifest):
        return
    sizes = _shard_sizes(output)
    if not sizes and not stored_numbers(destination):
        return
    version_path = destination.version_path(manifest.dataset_version)
    if not storage.stat(version_path):
        remedy = f"Copy {destination.manifest_path} there."
        yield Reject(version_path, "the file of the current version is missing.", remedy)
    else:
        try:
            read_version(destination, manifest.dataset_version)
        except RecordmillError:
            remedy = f"Copy {destination.manifest_path} over it."
            yield Reject(version_path, "it is damaged.", remedy)
    for path, file in destination.files_of(manifest).items():
        is_read_whole_elsewhere = path in output.files and file.shard in sizes
        if not file.shard or is_read_whole_elsewhere:
            continue
        shard = destination.shard_path(file.shard)
        reason = mismatch(shard, sizes.get(file.shard), file)
        if reason:
            yield Reject(path, f"its shard is {shard}, and {reason}", REBUILD)


def history_notes(output: Output) -> Iterator[str]:
    """Names each earlier version with a missing or cut shard. No run can mend that."""
    manifest, destination = output.manifest, output.destination
    if not isinstance(manifest, Manifest):
        return
    earlier = [each for each in stored_numbers(destination) if each < manifest.dataset_version]
    sizes = _shard_sizes(output) if earlier else {}
    current = shards_of(manifest)
    for number in earlier:
        try:
            shards = shards_of(read_version(destination, number))
            is_whole = all(
                sizes.get(name) == size for name, size in shards.items() if name not in current
            )
        except RecordmillError:
            is_whole = False
        if not is_whole:
            yield (
                f"Version {number} of the dataset in {destination.folder} is damaged. Restore it "
                "from a backup, or delete it with 'recordmill prune'."
            )
