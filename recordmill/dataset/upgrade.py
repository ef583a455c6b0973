"""Reading what earlier releases stored, as if this one had."""

import functools
import io
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from recordmill import storage
from recordmill.dataset.catalogue import (
    CONVERTED,
    GONE,
    REJECTED,
    Catalogue,
    CatalogueRow,
    write_catalogue,
)
from recordmill.dataset.checksums import checksum_file, described, mismatch
from recordmill.dataset.layout import (
    FILE_MANIFEST_SUFFIX,
    SURVEY_SUFFIX,
    Destination,
    block_table_path,
    file_manifest_path,
)
from recordmill.dataset.manifests import (
    encode_stored,
    read_file_manifest,
    read_manifest,
    read_rejects,
)
from recordmill.dataset.versions import digest_of, id_of, stored_numbers
from recordmill.formats.files import map_inputs
from recordmill.formats.slideflow import SLIDEFLOW_MANIFEST
from recordmill.schemas.config import SHARD_COUNT
from recordmill.schemas.description import CLASS_ID_SUFFIX
from recordmill.schemas.manifest import (
    FORMAT_VERSION,
    OWN_FOLDER,
    CatalogueHeader,
    FileFormat,
    FileManifest,
    Manifest,
    OutputFile,
)
from recordmill.storage import FileInfo

# Up to format version 2, this job gave each slide's file a receipt, and had no manifest.
TILES = "tiles"
_RECORDS, _INDEX = ".tfrecords", ".index.npz"
TILE_RECEIPT_SUFFIX = _RECORDS + FILE_MANIFEST_SUFFIX
RETIRED_KEYS = {TILES: ("prune",)}
"""By job, the keys of stored run configs that ask for what it always does."""


@dataclass(frozen=True)
class _HeldCatalogue(Catalogue):
    """One that is in no file."""

    held_rows: Sequence[CatalogueRow]

    def rows(self) -> Iterator[CatalogueRow]:
        return iter(self.held_rows)


class Upgraded(NamedTuple):
    manifest: Manifest
    catalogue: Catalogue


def in_this_format(destination: Destination, manifest: Manifest) -> Manifest:
    """Format version 1 does not list its rejects and block tables, and has no table of classes."""
    listed = destination.files_of(manifest)
    kinds: dict[str, FileFormat] = {destination.rejects_path: "json"}
    kinds |= {block_table_path(destination.path(file.name)): "npy" for file in manifest.files}
    unlisted = [
        described(path, storage.split(path)[1], kind)
        for path, kind in kinds.items()
        if manifest.format_version == 1 and path not in listed and storage.stat(path)
    ]
    changes = {
        "format_version": FORMAT_VERSION,
        "id": id_of(manifest),
        "classes": manifest.class_names,
        "own_files": [*manifest.own_files, *unlisted],
    }
    return manifest.model_copy(update=changes)


def _shared_settings(receipts: Sequence[FileManifest]) -> dict[str, Any]:
    first, *others = [receipt.config for receipt in receipts]
    settings = {
        name: value
        for name, value in first.items()
        if name not in ("own_mpp", "columns") and all(each.get(name) == value for each in others)
    }
    # A receipt has its slide's cells in place of the flags that named their columns.
    columns = settings["keep_columns"] = []
    for key in first.get("columns", ()):
        if not all(key in each.get("columns", ()) for each in others):
            continue
        if key.endswith(CLASS_ID_SUFFIX):
            settings["stratify_column"] = key.removesuffix(CLASS_ID_SUFFIX)
        else:
            columns.append(key)
    return settings


def _file_of(slide_name: str) -> str:
    """As the releases named it."""
    return re.sub(r"(?i)\.ome$", "", posixpath.splitext(slide_name)[0]) + _RECORDS


def _slides_of(
    receipts: Sequence[FileManifest], listed: Catalogue | None
) -> tuple[list[OutputFile], list[CatalogueRow]]:
    """Returns the slides' files, and the rows of all slides that were ever given a split."""
    places = listed.header.places if listed else {}
    rows = {row.name: row for row in listed.rows()} if listed else {}
    converted = {_file_of(name): row for name, row in rows.items() if row.status == CONVERTED}
    rows |= {row.name: row._replace(status=GONE, ranges=()) for row in converted.values()}
    files = []
    for number, receipt in enumerate(receipts):
        file = receipt.file
        # In format version 1 a receipt does not name its slide.
        unlisted = CatalogueRow(storage.split(receipt.source)[1] or file.name)
        row = converted.get(file.name, unlisted)
        if row.name in rows and row is unlisted:
            # The file outlived its slide. It is in no split, but its row must keep that.
            row = CatalogueRow(file.name)
        place = number, 0, file.records, 0, file.bytes, file.crc32
        rows[row.name] = row._replace(records=file.records, ranges=[place])
        split = places.get(file.name, ("", ""))[0]
        files.append(file.model_copy(update={"input": row.name, "split": split}))
    return files, sorted(rows.values(), key=lambda row: row.name)


def _split_counts(files: Sequence[OutputFile]) -> dict[str, dict[str, int]]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for file in files:
        if file.split:
            counts[file.split].update(inputs=1, records=file.records)
    return {split: dict(each) for split, each in counts.items()}


@functools.lru_cache(maxsize=4)
def _tiles_of(folder: str, own_files: tuple[FileInfo, ...]) -> Upgraded | None:
    """Kept by the listing, since a reader may ask once for each slide."""
    destination = Destination(folder, TILES, (), (), "")
    own_names = sorted(storage.split(file.path)[1] for file in own_files)

    def receipts_of(suffix: str) -> list[FileManifest]:
        paths = [
            destination.path(name.removesuffix(FILE_MANIFEST_SUFFIX))
            for name in own_names
            if name.endswith(suffix + FILE_MANIFEST_SUFFIX)
        ]
        found = map_inputs(read_file_manifest, paths, is_remote=storage.is_url(folder))
        return [receipt for receipt in found if receipt and receipt.is_ours]

    receipts = [receipt for receipt in receipts_of(_RECORDS) if receipt.job == TILES]
    if not receipts:
        return None
    has_splits = storage.stat(destination.catalogue_path) is not None
    listed = Catalogue.read(destination.catalogue_path) if has_splits else None
    header = listed.header if listed else CatalogueHeader(signature="", files=[])
    files, rows = _slides_of(receipts, listed)

    index_names = {file.name.removesuffix(_RECORDS) + _INDEX for file in files}
    for receipt in receipts_of(_INDEX):
        if receipt.file.name in index_names and storage.stat(destination.path(receipt.file.name)):
            files.append(receipt.file.model_copy(update={"records": 0}))

    rejects, names = read_rejects(destination), {row.name for row in rows}
    rejected = {storage.split(reject.path)[1] for reject in rejects}
    rows += [CatalogueRow(name, status=REJECTED) for name in sorted(rejected - names)]
    settings = _shared_settings(receipts)
    # The flags for the splits were not stored, so all that can be known is that there were none.
    if not header.places:
        settings["train_size"] = 1.0
    manifest = Manifest(
        format_version=min(receipt.format_version for receipt in receipts),
        job=TILES,
        revision=min(receipt.revision for receipt in receipts),
        config=settings,
        inputs=len(receipts) + len(rejects),
        fingerprint="",
        tool_version="",
        run_id=digest_of(receipt.fingerprint for receipt in receipts),
        files=files,
        globs=[],
        pattern=f"*{_RECORDS}",
        splits=_split_counts(files),
        classes=header.classes,
        rejects=len(rejects),
        details=header.details,
    )
    header = header.model_copy(update={"files": files})
    return Upgraded(manifest, _HeldCatalogue(destination.catalogue_path, header, rows))


def tiles_from_receipts(destination: Destination) -> Upgraded | None:
    """Presents a folder of slides' files with receipts as one dataset. Writes nothing.

    Returns None for any other output. Raises InputError if its splits cannot be read.
    """
    if destination.name != TILES:
        return None
    own_files = storage.list_files(destination.path(OWN_FOLDER))
    return _tiles_of(destination.folder, tuple(sorted(own_files)))


def _as_it_is(path: str) -> OutputFile:
    checksum, name = checksum_file(path), storage.split(path)[1]
    return OutputFile(
        name=name, format="json", records=0, bytes=checksum.size, crc32=checksum.crc32
    )


def _store_tiles(destination: Destination, upgraded: Upgraded) -> Manifest:
    manifest, catalogue = upgraded
    write_catalogue(catalogue.header, catalogue.rows(), buffer := io.BytesIO())
    storage.write_bytes(destination.catalogue_path, buffer.getbuffer(), durable=True)

    # Deleting a slide's file was the way to take it out, and another tool may have its name now.
    files = []
    for file in manifest.files:
        path = destination.path(file.name)
        present = storage.stat(path)
        if not mismatch(path, present and present.size, file):
            files.append(file)
    if storage.stat(destination.path(SLIDEFLOW_MANIFEST)):
        files.append(_as_it_is(destination.path(SLIDEFLOW_MANIFEST)))
    own_folder = destination.path(OWN_FOLDER)
    own_paths = [destination.catalogue_path, destination.rejects_path]
    own_paths += [storage.join(own_folder, file.name + SURVEY_SUFFIX) for file in files]
    own_files = [_as_it_is(path) for path in own_paths if storage.stat(path)]
    manifest = manifest.model_copy(update={"files": files, "own_files": own_files})
    storage.write_bytes(destination.manifest_path, encode_stored(manifest), durable=True)
    storage.sync(own_folder)
    return manifest


def replace_tile_receipts(destination: Destination) -> None:
    """Gives such a folder a manifest in place of its receipts. It is safe to repeat after a kill.

    The caller holds the lock.
    """
    if destination.name != TILES:
        return
    manifest = read_manifest(destination)
    if manifest is None:
        upgraded = None if stored_numbers(destination) else tiles_from_receipts(destination)
        if upgraded is None:
            return
        manifest = _store_tiles(destination, upgraded)
    listed = {file_manifest_path(destination.path(file.name)) for file in manifest.files}
    for file in list(storage.list_files(destination.path(OWN_FOLDER))):
        if file.path in listed or file.path.endswith(TILE_RECEIPT_SUFFIX):
            storage.remove(file.path)


def separate_validation_set(path: str) -> Destination | None:
    """Returns the coordinates at NAME or NAME@N, if they are a dataset of format 2 or older.

    Then validation's coordinates had a manifest of their own, apart from training's.
    """
    folder, name = storage.split(SHARD_COUNT.sub("", path))
    place = Destination(folder, name, (), (), name)
    manifest = read_manifest(place)
    if manifest is None or manifest.format_version > 2 or storage.stat(place.journal_path):
        return None
    is_a_training_set = bool(manifest.config.get("validation_output"))
    return place if manifest.job == "coordinates" and not is_a_training_set else None


def join_datasets(destination: Destination, other: Destination) -> None:
    """Lists another dataset's files in this one's manifest, and removes its own.

    So the first version has both. It is safe to repeat. The caller holds the lock.
    """
    theirs = read_manifest(other)
    if theirs is None:
        return
    ours = read_manifest(destination) or theirs.model_copy(update={"files": [], "own_files": []})
    listed = destination.files_of(ours)
    their_files = other.files_of(theirs)
    files, own_files = list(ours.files), list(ours.own_files)
    for file in theirs.files:
        path = other.path(file.name)
        if path in listed or not storage.stat(path):
            continue
        name = path.removeprefix(destination.path(""))
        files.append(file.model_copy(update={"name": name}))
        table = block_table_path(path)
        if name == file.name and table in their_files and storage.stat(table):
            own_files.append(their_files[table])
    joined = ours.model_copy(update={"files": files, "own_files": own_files})
    storage.write_bytes(destination.manifest_path, encode_stored(joined), durable=True)
    for path in (other.manifest_path, other.catalogue_path, other.rejects_path):
        storage.remove(path)
