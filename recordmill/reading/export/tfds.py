"""A folder that `tfds.load` and `tfds.builder_from_directory` open."""

import contextlib
import itertools
import json
import os
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill import storage
from recordmill.batches import runs_of
from recordmill.dataset.checksums import Checksum, checksum_file
from recordmill.dataset.groups import Content, FileGroup, publish
from recordmill.dataset.layout import Destination
from recordmill.dataset.manifests import encode_stored
from recordmill.dataset.place import Place, fingerprint
from recordmill.dataset.staging import StagedFile, claimed
from recordmill.errors import InputError, UsageError, import_extra
from recordmill.formats.tfrecord.framing import frame_records
from recordmill.reading.contents import Count, RecordFile, payloads_of
from recordmill.reading.export import tfds_features
from recordmill.reading.export.source import Exported, Source
from recordmill.reading.inference import WHOLE_PAYLOAD
from recordmill.reading.listed_files import REBUILD
from recordmill.schemas.description import SHAPE_SUFFIX, members_of
from recordmill.schemas.example import encode_example
from recordmill.schemas.features import parse_message
from recordmill.schemas.manifest import Details, FileFormat, Journal, Manifest, OutputFile
from recordmill.schemas.reading import ExportConfig
from recordmill.version import VERSION

_JOB = "export"
_INFO, _LABEL = "dataset_info.json", "label"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_GLOBS = (
    "*.tfrecord-*-of-*",
    "*.array_record-*-of-*",
    _INFO,
    "features.json",
    "metadata.json",
    "*.labels.txt",
)
_VERSION = "1.0.0"
_BATCH_BYTES = 1 << 20


@dataclass
class _Layout:
    """The features as TFDS will have them."""

    source: Source
    features: dict[str, tfds_features.Mapped]
    names: dict[str, Sequence[str]]
    labels: dict[str, NDArray[Any]]
    """By path, a value for each of a file's records."""

    @classmethod
    def of(cls, source: Source) -> "_Layout":
        members, names = source.members, source.value_names
        features = {
            key: tfds_features.mapped(key, each, names.get(key, ()))
            for key, each in members.items()
        }
        for key, each in members.items():
            if features[key].note and each.feature.has_shape_key:
                shape = {key + SHAPE_SUFFIX: each.feature.of("int64", (None,))}
                features |= {
                    k: tfds_features.mapped(k, e, ()) for k, e in members_of(shape).items()
                }
        layout = cls(source, features, dict(names), {})
        layout._add_labels()
        return layout

    def _add_labels(self) -> None:
        files = [each for _, own in self.source.splits() for each in own]
        found = {file.path: self.source.labels(file, count.records) for file, count in files}
        tables = {path: rows for path, rows in found.items() if rows is not None}
        if not tables:
            return
        widths = {path: None if rows is None else rows.shape[1:] for path, rows in found.items()}
        first = next(iter(tables))
        for path, width in widths.items():
            if width != widths[first]:
                reason = f"it has no labels, or other ones than {first} has."
                raise InputError(path, reason, "Export each dataset on its own.")
        rows, classes = np.concatenate(list(tables.values())), self.source.contents.classes
        if np.isin(rows, (0, 1)).all() and (rows.sum(axis=1) == 1).all() and len(classes) > 1:
            self.labels = {path: each.argmax(axis=1)[:, None] for path, each in tables.items()}
            self.features[_LABEL] = tfds_features.Mapped(tfds_features.class_label(classes))
        else:
            self.labels = tables
            description = tfds_features.tensor(rows.dtype.name, rows.shape[1:], "bytes")
            self.features[_LABEL] = tfds_features.Mapped(description)
        self.names |= {_LABEL: classes} if classes else {}

    @property
    def is_as_stored(self) -> bool:
        rewrites = any(each.rewrite for each in self.features.values())
        return not (rewrites or self.labels or self.source.contents.members == WHOLE_PAYLOAD)

    def payloads(self, path: str) -> Iterator[bytes]:
        rewrites = {key: each.rewrite for key, each in self.features.items()}
        for number, payload in enumerate(payloads_of(path, self.source.contents.config)):
            if self.source.contents.members == WHOLE_PAYLOAD:
                payload = encode_example(dict.fromkeys(WHOLE_PAYLOAD, payload))
            elif any(rewrites.values()):
                example = tfds_features.rewritten(*parse_message(payload), rewrites)
                payload = example.SerializeToString(deterministic=True)
            if self.labels:
                row = self.labels[path][number]
                payload += encode_example(
                    {_LABEL: row.tobytes() if row.dtype.kind == "f" else row.tolist()}
                )
            yield payload

    def documents(self) -> dict[str, bytes]:
        described = {key: each.description for key, each in self.features.items()}
        texts = {"features.json": json.dumps(tfds_features.features_dict(described), indent=1)}
        for key, names in self.names.items():
            if "numClasses" in json.dumps(described[key]):
                # TFDS takes a line for a name, and refuses one that comes twice.
                lines = [" ".join(name.split()) or "unnamed" for name in names]
                is_distinct = len(set(lines)) == len(lines)
                lines = lines if is_distinct else [f"{at} {e}" for at, e in enumerate(lines)]
                texts[f"{key.replace('/', '.')}.labels.txt"] = "\n".join([*lines, ""])
        if self.names:
            texts["metadata.json"] = json.dumps({"class_names": self.names}, indent=1)
        return {name: text.encode() for name, text in texts.items()}


def _staged(
    name: str, kind: FileFormat, pieces: Iterator[Any], folder: str, records: int = 0
) -> StagedFile:
    checksum = Checksum()
    path = storage.join(folder, uuid.uuid4().hex)
    with storage.create(path, durable=True) as file:
        for piece in pieces:
            file.write(piece)
            checksum.update(piece)
    return StagedFile.of(path, name, kind, checksum, records)


def _batches(file: RecordFile, count: Count, layout: _Layout) -> Iterator[list[bytes]]:
    records = 0
    for payloads in runs_of(layout.payloads(file.path), lambda each: len(each) + 16, _BATCH_BYTES):
        records += len(payloads)
        yield list(payloads)
    if records != count.records:
        reason = f"it has {records:,} records, but {count.records:,} were expected."
        raise InputError(file.path, reason, REBUILD)


def _array_record(batches: Iterator[list[bytes]], folder: str) -> Iterator[bytes]:
    """Its library writes only to a path on this machine."""
    module = import_extra("array_record.python.array_record_module", "array_record", "ArrayRecord")
    with tempfile.NamedTemporaryFile(dir=folder) as draft:
        # Groups of one are what random access needs.
        writer = module.ArrayRecordWriter(draft.name, "group_size:1")
        try:
            for payload in itertools.chain.from_iterable(batches):
                writer.write(payload)
        finally:
            writer.close()
        with open(draft.name, "rb") as written:
            yield from iter(lambda: written.read(_BATCH_BYTES), b"")


def _linked(
    file: RecordFile, name: str, count: Count, layout: _Layout, folder: str
) -> StagedFile | None:
    """A hard link stays as it is when the dataset is updated, since a job never writes in place."""
    if (
        count.is_gzip
        or not layout.is_as_stored
        or storage.is_url(file.path)
        or storage.is_url(folder)
    ):
        return None
    os.makedirs(folder, exist_ok=True)
    try:
        os.link(os.path.realpath(file.path), path := os.path.join(folder, uuid.uuid4().hex))
    except OSError:
        return None
    if file.owner and layout.source.contents.config.check_manifest:
        return StagedFile(path, file.owner.files[file.path].model_copy(update={"name": name}))
    return StagedFile.of(path, name, "tfrecord", checksum_file(path), count.records)


def _info(
    source: Source, config: ExportConfig, splits: dict[str, list[OutputFile]], way_up: str = ""
) -> bytes:
    info = {
        "name": source.identifier,
        "version": _VERSION,
        "description": source.description,
        "fileFormat": config.file_format,
        "redistributionInfo": {"license": config.license},
        "splits": [
            {
                "name": split,
                "filepathTemplate": way_up + _TEMPLATE,
                "numBytes": sum(each.bytes for each in files),
                "shardLengths": [each.records for each in files],
            }
            for split, files in splits.items()
        ],
    }
    return json.dumps(info, indent=1).encode()


def _publish(place: Place, staged: list[StagedFile], layout: _Layout, config: ExportConfig) -> None:
    """As a job's commit does, so that `verify` and the next export know the files."""
    destination, names = place.destination, [each.file.name for each in staged]
    old = place.names_to_replace(_JOB, overwrite=config.overwrite, new=names)
    inputs = list(filter(None, (storage.stat(each.path) for each in layout.source.contents.files)))
    manifest = Manifest(
        job=_JOB,
        config={"path": config.path, "to": config.to},
        inputs=len(inputs),
        fingerprint=fingerprint(inputs),
        tool_version=VERSION,
        run_id=uuid.uuid4().hex,
        files=[each.file for each in staged],
        globs=list(destination.globs),
        value_names={key: list(own) for key, own in layout.names.items()},
        rejects=0,
        details=Details(),
    )
    changes: dict[str, Content] = dict.fromkeys(map(destination.path, old))
    changes |= {destination.path(each.file.name): each for each in staged}
    # TFDS opens nothing without this one, so it goes first and comes last.
    infos = [destination.path(name) for name in names if name.rpartition("/")[2] == _INFO]
    info = {path: changes.pop(path) for path in infos}
    journal = Journal(run_id=manifest.run_id, names=sorted(old.union(names)))
    publish(
        FileGroup(
            destination.staging_root,
            [dict.fromkeys(info), changes, info],
            (destination.manifest_path, encode_stored(manifest)),
            (destination.journal_path, encode_stored(journal)),
        )
    )
    storage.remove(destination.journal_path)
    for name in {each.rpartition("/")[0] for each in old} - {""}:
        # TFDS would list an empty folder as a dataset.
        with contextlib.suppress(OSError):
            os.removedirs(destination.path(name))


def _check_apart(source: Source, folder: str) -> None:
    ours, its = (
        storage.join(e if storage.is_url(e) else os.path.realpath(e), "")
        for e in (folder, source.folder)
    )
    if ours == its or (ours.startswith(its) and source.is_a_folder):
        raise UsageError(
            f"--output_dir lies within {source.folder}, whose readers would then find each record "
            "twice. Choose a folder beside it."
        )


def export_tfds(source: Source, config: ExportConfig) -> Exported:
    folder = str(config.output_dir)
    _check_apart(source, folder)
    nested = f"{source.identifier}/{_VERSION}"
    destination = Destination(folder, _JOB, (), (*_GLOBS, f"{nested}/*"), "")
    Place.of(destination).names_to_replace(_JOB, overwrite=config.overwrite)
    layout, staging, kind = _Layout.of(source), destination.staging_root, config.file_format
    done = Exported(folder, {}, notes=[each.note for each in layout.features.values() if each.note])
    with claimed(destination) as local_folder, contextlib.ExitStack() as clearing:
        clearing.callback(storage.remove_tree, staging)
        staged, splits = [], dict[str, list[OutputFile]]()
        for split, files in source.splits():
            for at, (file, count) in enumerate(files):
                name = f"{source.identifier}-{split}.{kind}-{at:05d}-of-{len(files):05d}"
                batches, link = _batches(file, count, layout), None
                if kind == "tfrecord":
                    link = _linked(file, name, count, layout, staging)
                    pieces: Iterator[Any] = (frame_records(each).data for each in batches)
                else:
                    pieces = _array_record(batches, local_folder)
                staged.append(link or _staged(name, kind, pieces, staging, count.records))
                splits.setdefault(split, []).append(staged[-1].file)
                done.linked, done.written = done.linked + bool(link), done.written + (not link)
            done.splits[split] = sum(count.records for _, count in files)
        documents = layout.documents() | {_INFO: _info(source, config, splits)}
        if not (storage.is_url(folder) or folder.endswith(f"/{nested}")):
            # `tfds.load` looks there, and is sent back up for the records.
            below = documents | {_INFO: _info(source, config, splits, "../../")}
            documents |= {f"{nested}/{name}": data for name, data in below.items()}
        staged += (_staged(name, "json", iter([data]), staging) for name, data in documents.items())
        _publish(Place.of(destination), staged, layout, config)
    return done
