"""Sorting files into the datasets that they belong to, and sampling their records."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from recordmill import storage
from recordmill.batches import spaced
from recordmill.dataset.history import describe_versions
from recordmill.dataset.manifests import read_rejects
from recordmill.dataset.versions import id_of
from recordmill.errors import InputError, RecordmillError, Reject
from recordmill.formats.tfrecord.scan import Scanner
from recordmill.reading.described import described_features
from recordmill.reading.listed_files import ListedFiles
from recordmill.schemas.description import Features
from recordmill.schemas.manifest import Details, Manifest
from recordmill.schemas.reading import ReadLimits
from recordmill.storage import FileInfo

_SAMPLED_FILES = 16
_SAMPLE_BYTES = 96 << 20


@dataclass
class Dataset:
    job: str | None
    """None for files that no manifest covers."""
    folder: str
    limits: ReadLimits
    files: list[FileInfo] = field(default_factory=list)
    records: dict[str, int] = field(default_factory=dict)
    """By path, where known."""
    checksums: dict[str, int] = field(default_factory=dict)
    """Each file's CRC32, where known."""
    config: dict[str, Any] = field(default_factory=dict)
    details: Details = field(default_factory=Details)
    features: Features | None = None
    rejects: list[Reject] = field(default_factory=list)
    version: int | None = None
    id: str = ""
    history: list[dict[str, Any]] = field(default_factory=list)
    """As `recordmill versions` lists it, the oldest first."""
    problems: list[str] = field(default_factory=list)
    """What making the report found to be wrong."""

    def name(self, file: FileInfo) -> str:
        return file.path.removeprefix(storage.join(self.folder, ""))

    def payloads(self, file: FileInfo, most_bytes: int = _SAMPLE_BYTES) -> Iterator[bytes]:
        """Yields a file's first records. Damage ends them, and is noted."""
        try:
            with storage.open_file(file.path) as opened:
                scanner = Scanner(file.path, opened, self.limits)
                for _, frames in scanner:
                    yield from frames.payloads()
                    if scanner.offset > most_bytes:
                        return
                self.records.setdefault(file.path, scanner.records)
        except InputError as error:
            self.problems.append(str(error))

    def sample(self, count: int, files: Sequence[FileInfo] | None = None) -> Iterator[bytes]:
        """Yields about `count` records, from the starts of a few files. That needs no index."""
        chosen = spaced(
            [file for file in files or self.files if file.size], min(count, _SAMPLED_FILES)
        )
        for file in chosen:
            yield from itertools.islice(
                self.payloads(file, _SAMPLE_BYTES // len(chosen)), -(-count // len(chosen))
            )


def sort_into_datasets(
    files: Sequence[FileInfo], listed_files: ListedFiles, limits: ReadLimits
) -> list[Dataset]:
    datasets: dict[str, Dataset] = {}
    for file in files:
        owner = listed_files.owners.get(file.path)
        if not owner or not (manifest := owner.manifest):
            folder = storage.split(file.path)[0]
            datasets.setdefault(folder, Dataset(None, folder, limits)).files.append(file)
            continue
        destination = owner.destination
        key = destination.manifest_path
        if key not in datasets:
            dataset = datasets[key] = Dataset(
                manifest.job, destination.folder, limits, config=manifest.config
            )
            dataset.details = manifest.details if isinstance(manifest, Manifest) else Details()
            dataset.features = described_features([owner])
            try:
                dataset.rejects = read_rejects(destination)
                if isinstance(manifest, Manifest):
                    dataset.version, dataset.id = manifest.dataset_version, id_of(manifest)
                    dataset.history = describe_versions(destination)
            except RecordmillError as error:
                dataset.problems.append(str(error))
        datasets[key].files.append(file)
        if file.path in owner.files:
            datasets[key].records[file.path] = owner.files[file.path].records
            datasets[key].checksums[file.path] = owner.files[file.path].crc32
    return list(datasets.values())
