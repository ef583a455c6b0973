"""Checking what lies beside the records: all of it steers some trainer or reader."""

import re
from collections.abc import Iterable, Iterator, Mapping

from recordmill import storage
from recordmill.dataset.catalogue import Catalogue
from recordmill.dataset.checksums import mismatch
from recordmill.dataset.layout import (
    CATALOGUE_SUFFIX,
    FILE_MANIFEST_SUFFIX,
    JOURNAL_SUFFIX,
    MANIFEST_SUFFIX,
    SURVEY_SUFFIX,
    block_table_path,
    file_manifest_path,
)
from recordmill.dataset.manifests import read_rejects, read_stored
from recordmill.dataset.outputs import Output
from recordmill.errors import InputError, Reject
from recordmill.formats.slideflow import (
    SLIDEFLOW_MANIFEST,
    UNFINISHED_SUFFIX,
    read_slideflow_manifest,
)
from recordmill.formats.tfrecord.index import build_index
from recordmill.formats.tfrecord.index_files import Stat, existing_indexes, read_index
from recordmill.reading.access import BlockAccess, block_table
from recordmill.reading.listed_files import REBUILD
from recordmill.reading.stored import StoredFile
from recordmill.schemas.manifest import OWN_FOLDER, FileManifest, Manifest, Stored
from recordmill.schemas.reading import ReadLimits
from recordmill.storage import FileInfo

_INDEX_AGAIN = "Run 'recordmill index --overwrite', or delete it."


def _described(path: str, manifest: FileManifest) -> Iterator[Reject]:
    file = storage.stat(path)
    reason = mismatch(path, file and file.size, manifest.file)
    if reason:
        yield Reject(path, reason.replace("it ", "this index ", 1), _INDEX_AGAIN)


def index_problems(data: FileInfo, limits: ReadLimits, stat: Stat) -> Iterator[Reject]:
    """Compares each index of a whole file with all of its records."""
    truth = None
    for path in existing_indexes(data.path, stat=stat):
        try:
            index, manifest = read_index(path), read_stored(file_manifest_path(path), FileManifest)
            has_locations = index.locations is not None
            if truth is None or has_locations:
                truth = build_index(data.path, limits, with_locations=has_locations)
        except InputError as error:
            yield error.reject
            continue
        if not truth.agrees_with(index) or (has_locations and truth.locations is None):
            yield Reject(path, f"this index does not fit {data.path}.", _INDEX_AGAIN)
        elif manifest and manifest.is_ours:
            yield from _described(path, manifest)


def block_table_problems(data: FileInfo, stat: Stat) -> Iterator[Reject]:
    """For a table whose checksum no manifest has."""
    path = block_table_path(data.path)
    if stat(path):
        try:
            table = block_table(StoredFile.plain(data), stat)
            if table is not None:
                BlockAccess(data, table).check()
                return
        except InputError:
            pass
        yield Reject(path, f"this block table does not fit {data.path}.", REBUILD)


def own_file_problems(output: Output) -> Iterator[Reject]:
    manifest = output.manifest
    if not isinstance(manifest, Manifest) or output.fault or not output.is_linked:
        return
    for file in manifest.own_files:
        path = storage.join(output.destination.folder, OWN_FOLDER, file.name)
        found = storage.stat(path)
        reason = mismatch(path, found and found.size, file)
        if reason:
            yield Reject(path, reason, REBUILD)
    try:
        listed = len(read_rejects(output.destination))
        if listed != manifest.rejects:
            reason = f"it lists {listed:,} rejects, but the manifest says {manifest.rejects:,}."
            yield Reject(output.destination.rejects_path, reason, REBUILD)
    except InputError as error:
        yield error.reject


def _lone_catalogue_problems(path: str, manifest_path: str) -> Iterator[Reject]:
    """That of a job that publishes file by file has no signature, and needs no manifest."""
    try:
        if Catalogue.read(path).header.signature:
            reason = "the dataset's manifest is missing, so nothing proves it whole."
            yield Reject(manifest_path, reason, "Restore it, or run the job with --overwrite.")
    except InputError as error:
        yield error.reject


def leftover_problems(paths: Iterable[str]) -> Iterator[Reject]:
    """Looks at every path in a folder that was named, those in `.recordmill` too."""
    present = set(paths)
    for path in present:
        if path.endswith(UNFINISHED_SUFFIX):
            reason = "it marks a slide whose tiles were not all written."
            yield Reject(path, reason, "Cut that slide again.")
        stem = path.removesuffix(CATALOGUE_SUFFIX)
        if stem != path and present.isdisjoint([stem + MANIFEST_SUFFIX, stem + JOURNAL_SUFFIX]):
            yield from _lone_catalogue_problems(path, stem + MANIFEST_SUFFIX)
        if path.endswith(SURVEY_SUFFIX) and storage.split(path)[0].endswith(OWN_FOLDER):
            try:
                read_stored(path, Stored)
            except InputError as error:
                yield Reject(path, error.reject.reason, "Run the job again with --force.")
        if (
            path.endswith(FILE_MANIFEST_SUFFIX)
            and (own := path.removesuffix(FILE_MANIFEST_SUFFIX)) in present
        ):
            try:
                manifest = read_stored(path, FileManifest)
                if manifest and manifest.is_ours:
                    yield from _described(own, manifest)
            except InputError as error:
                yield error.reject


def slideflow_problems(
    folder: str, records: Mapping[str, int], owners: Mapping[str, Output], *, is_whole: bool
) -> Iterator[Reject]:
    """`records` has the counts of the folder's files that were checked, by path."""
    path = storage.join(folder, SLIDEFLOW_MANIFEST)
    slides = {
        each
        for each in records
        if each in owners and each in owners[each].files and owners[each].files[each].input
    }
    for each in records:
        marker = each.removesuffix(".tfrecords") + UNFINISHED_SUFFIX
        if storage.stat(marker):
            yield from leftover_problems([marker])
    try:
        totals = read_slideflow_manifest(folder)
    except InputError as error:
        # Any program may keep a file of this name.
        if slides or re.search(rb"\.tfrecords\"\s*:\s*\{", storage.read_bytes(path, 0, 1 << 20)):
            yield error.reject
        return
    entries = {storage.join(folder, name): entry for name, entry in totals.items()}
    for each in sorted(entries.keys() | slides):
        total = entry.get("total") if isinstance(entry := entries.get(each), dict) else None
        if each in records and total != records[each]:
            reason = f"it gives {total} tiles for {each}, which has {records[each]:,}."
            yield Reject(path, reason, "Run the job again, or let Slideflow count anew.")
        elif is_whole and not storage.stat(each):
            yield Reject(each, f"it is in {SLIDEFLOW_MANIFEST}, but missing.", REBUILD)
    documents = [owners[each].manifest for each in slides]
    # A manifest leaves out the settings in which a release's slides differed.
    if any(each and not {"tile_px", "tile_um"} <= each.config.keys() for each in documents):
        reason = "its slides were cut with different tile_px or tile_um."
        yield Reject(folder, reason, "Run the job again, which cuts all alike.")
