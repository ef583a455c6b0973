"""Where a run keeps its files until they are committed, and its hold on those folders."""

import contextlib
import glob
import hashlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

from recordmill import storage
from recordmill.dataset.checksums import Checksum, ends_crc32
from recordmill.dataset.commit import finish_commit
from recordmill.dataset.layout import Destination
from recordmill.dataset.locking import locked
from recordmill.errors import InputError, RecordmillError
from recordmill.schemas.manifest import FileFormat, OutputFile


@dataclass(frozen=True)
class StagedFile:
    """A finished file that waits for the commit."""

    path: str
    file: OutputFile
    block_table: "StagedFile | None" = None
    records_sum: int | None = None
    """Where the runner picks the files: a checksum of its records in any order."""

    @classmethod
    def of(
        cls, path: str, name: str, kind: FileFormat, checksum: Checksum, records: int = 0
    ) -> "StagedFile":
        size, crc32, ends = checksum.size, checksum.crc32, ends_crc32(path, checksum.size)
        file = OutputFile(
            name=name, format=kind, records=records, bytes=size, crc32=crc32, ends_crc32=ends
        )
        return cls(path, file)


def _temp_path(destination: Destination, name: str) -> str:
    digest = hashlib.sha256(os.fsencode(destination.manifest_path)).hexdigest()
    return os.path.join(tempfile.gettempdir(), name.format(digest[:16]))


def local_scratch(destination: Destination) -> str:
    """Returns where a local run keeps its chunks."""
    if storage.is_url(destination.folder):
        return _temp_path(destination, f"recordmill-work-{os.getuid()}-{{}}")
    return destination.work_folder


def clear_work(destination: Destination) -> None:
    storage.remove_tree(local_scratch(destination))
    storage.remove_tree(destination.staging_root)


@contextlib.contextmanager
def claimed(destination: Destination) -> Iterator[str]:
    """Locks an output, and clears all that earlier runs left but their work.

    Yields a folder on this machine.
    """
    prefix, root = _temp_path(destination, "recordmill-{}-"), destination.staging_root
    with locked(destination):
        paths = (file.path[len(root) + 1 :] for file in storage.list_files(root, recursive=True))
        for name in {path.partition("/")[0] for path in paths} - {"work"}:
            storage.remove_tree(storage.join(root, name))
        try:
            finish_commit(destination)
        except InputError as error:
            raise RecordmillError(str(error), code="damaged_output") from error
        for leftover in glob.glob(glob.escape(prefix) + "*"):
            storage.remove_tree(leftover)
        with tempfile.TemporaryDirectory(
            prefix=os.path.basename(prefix), ignore_cleanup_errors=True
        ) as folder:
            yield folder


def record_format(gzip: bool) -> FileFormat:
    return "tfrecord+gzip" if gzip else "tfrecord"
