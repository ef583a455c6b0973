"""Checking one file, and publishing its index."""

from typing import NamedTuple

from isal import isal_zlib

from recordmill import storage
from recordmill.dataset.groups import FileGroup, publish
from recordmill.dataset.layout import file_manifest_path, own_folder
from recordmill.dataset.manifests import encode_stored, read_file_manifest
from recordmill.dataset.place import fingerprint
from recordmill.engine.result import Result
from recordmill.engine.run import Run
from recordmill.engine.task import Task
from recordmill.errors import InputError
from recordmill.formats.files import blaming, check_unchanged
from recordmill.formats.tfrecord.framing import Bytes
from recordmill.formats.tfrecord.index import Index, build_index
from recordmill.formats.tfrecord.index_files import encode_index, index_path, read_index
from recordmill.inputs.input import Input
from recordmill.schemas.manifest import FileManifest, OutputFile
from recordmill.schemas.reading import IndexConfig
from recordmill.storage import FileInfo


def index_staging(path: str, job: str) -> str:
    return storage.join(own_folder(path), f"{job}.staging")


def _publish_index(
    path: str, data: Bytes, records: int, source: FileInfo, config: IndexConfig, is_ours: bool
) -> FileManifest:
    """Someone else's index gets only a manifest."""
    name, crc32 = storage.split(path)[1], isal_zlib.crc32(data)
    manifest = FileManifest(
        job=config.job,
        config={"format": config.format},
        fingerprint=fingerprint([source]),
        source=source.path,
        file=OutputFile(name=name, format="index", records=records, bytes=len(data), crc32=crc32),
        is_ours=is_ours,
    )
    encoded = file_manifest_path(path), encode_stored(manifest)
    changes = [{path: data}] if is_ours else []
    publish(FileGroup(index_staging(path, config.job), changes, encoded))
    return manifest


def _agrees(path: str, index: Index) -> bool:
    try:
        return index.agrees_with(read_index(path))
    except InputError:
        return False


def _index_file(data: Input, config: IndexConfig) -> FileManifest:
    path = index_path(data.path, config.format, config.output_dir)
    index = build_index(data.path, config, with_locations=config.format == "slideflow")
    check_unchanged(data.files)
    content: Bytes = encode_index(index, config.format)
    is_ours = True
    if (
        not config.overwrite
        and storage.stat(path)
        and not getattr(read_file_manifest(path), "is_ours", False)
    ):
        if not _agrees(path, index):
            reason = f"its index {path}, which recordmill did not write, is stale."
            raise InputError(data.path, reason, "Pass --overwrite to replace it.")
        # The very bytes that we would write are ours, from a run killed before its manifest.
        present = storage.read_bytes(path)
        content, is_ours = present, present == content
    try:
        return _publish_index(path, content, len(index), data.files[0], config, is_ours)
    except PermissionError as error:
        reason = f"its index cannot be written: {error.filename}: {error.strerror}."
        raise InputError(data.path, reason, "Pass --output_dir.") from error


class Indexed(NamedTuple):
    """What is kept in memory of a published index. There may be millions."""

    name: str
    records: int
    bytes: int
    crc32: int

    @classmethod
    def of(cls, manifest: FileManifest) -> "Indexed":
        file = manifest.file
        return cls(file.name, file.records, file.bytes, file.crc32)


def index_files(task: Task[None], run: Run, result: Result) -> None:
    """Its stats are the `Indexed`, by the path of their data. Safe to repeat."""
    for data in task.inputs:
        run.require_current()
        try:
            with blaming(data.path, data.files):
                manifest = _index_file(data, run.listing.config)
        except InputError as error:
            result.reject(data.name, error.reject)
        else:
            result.stats[data.path] = Indexed.of(manifest)
        run.events.advance("Indexing", data.size)


def index_counts(result: Result) -> dict[str, int]:
    """For the runner's metrics."""
    return {
        "inputs": len(result.stats),
        "rejects": len(result.rejects),
        "records": sum(each.records for each in result.stats.values()),
        "bytes": sum(each.bytes for each in result.stats.values()),
    }
