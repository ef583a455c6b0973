"""Loaders of a pyramid's folder, and of one of its files."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from recordmill import storage
from recordmill.errors import InputError, RecordmillError
from recordmill.formats.files import stat_input
from recordmill.loaders.core import Loader, check_resolution
from recordmill.loaders.files import (
    ArrayFile,
    Folder,
    first_columns,
    load_labels,
    resolved,
)
from recordmill.loaders.streams import Arrays, Draw, Order, Position, Stream
from recordmill.reading.listed_files import ListedFiles, heed_manifest, refuse_broken
from recordmill.reading.opening import open_files
from recordmill.reading.paths import Found
from recordmill.reading.stored import StoredFile
from recordmill.schemas.config import PathLike
from recordmill.schemas.pyramids import level_sides
from recordmill.storage import FileInfo

_MOST_BUFFER_MB = 256
_MIRRORING = 1


class FileLoader(Loader):
    """Reads one file per level of detail. The level in use is kept in memory if it is small."""

    def __init__(
        self,
        files: dict[int, ArrayFile],
        labels: NDArray[Any],
        order: Order,
        buffer_mb: float,
        **options: Any,
    ) -> None:
        super().__init__(files[0].shape, files, labels, order, dtype=files[0].dtype.name, **options)
        self._files, self._buffer_bytes = files, min(buffer_mb, _MOST_BUFFER_MB) * 2**20
        self.num_images = len(labels)
        self._stored = [file.stored for file in files.values()]

    def _stay_with_labels(self, labels: StoredFile | None) -> None:
        """A state then tells versions apart that differ only in their labels."""
        if labels and labels.version == self._stored[0].version and self.label_size:
            self._stored.append(labels)

    def _open_streams(self, at: Position) -> dict[str, Stream]:
        for each in sorted(self._files, key=lambda each: each == at.lod):
            self._files[each].keep_in_memory(self._buffer_bytes * (each == at.lod))
        return super()._open_streams(at)

    def _images(self, lod: int, draw: Draw) -> NDArray[Any]:
        return self._files[lod].read(draw.rows)


def files_by_lod(
    folder: Folder, resolution: int | None, allow_missing_levels: bool
) -> dict[int, ArrayFile]:
    levels = folder.levels()
    resolution = resolution or max(levels)
    check_resolution(resolution)
    sides = level_sides(resolution)
    missing = [side for side in sides[: 1 if allow_missing_levels else None] if side not in levels]
    if missing:
        remedy = (
            "Lower the resolution."
            if missing[0] == resolution
            else "Restore it, or pass allow_missing_levels=True."
        )
        raise RecordmillError(
            f"{folder.path} has no level of side {missing[0]}, only {sorted(levels)}. {remedy}"
        )
    return {lod: levels[side] for lod, side in enumerate(sides) if side in levels}


class TFRecordDataset(FileLoader):
    """A pyramid's folder, shuffled as a whole.

    The `*_mb` arguments are upper bounds, and `shuffle_mb=0` turns shuffling off. Workers that
    pass one `seed` and their own `worker_index` get disjoint shares of each epoch.
    """

    def __init__(
        self,
        tfrecord_dir: PathLike,
        resolution: int | None = None,
        label_file: PathLike | None = None,
        max_label_size: int | Literal["full"] = 0,
        repeat: bool = True,
        shuffle_mb: float = 4096,
        prefetch_mb: float = 2048,
        buffer_mb: float = 256,
        num_threads: int = 2,
        *,
        max_images: int | None = None,
        max_validation: int | None = 10_000,
        shuffle: bool = True,
        mirror_augment: bool = False,
        prefix: str | None = None,
        allow_missing_levels: bool = False,
        version: int | None = None,
        check_manifest: bool = True,
        seed: int = 0,
        worker_index: int = 0,
        worker_count: int = 1,
    ) -> None:
        folder = Folder.open(
            tfrecord_dir,
            prefix,
            label_file,
            version=version,
            check_manifest=check_manifest,
            allow_missing_levels=allow_missing_levels,
        )
        files = files_by_lod(folder, resolution, allow_missing_levels)
        self.tfrecord_dir, self.label_file = tfrecord_dir, folder.label_file(label_file)
        self._columns = first_columns(max_label_size)
        labels = load_labels(
            folder.source(self.label_file), self._columns, files[0].count, folder.path
        )
        order = Order(shuffle and shuffle_mb > 0, repeat, seed, worker_index, worker_count)
        super().__init__(
            files,
            labels[:max_images],
            order,
            buffer_mb,
            num_threads=num_threads,
            prefetch_mb=prefetch_mb,
        )
        self.mirror_augment, self.max_validation = mirror_augment, max_validation
        self._stay_with_labels(folder.stored(self.label_file))
        self._folder, self._validation_name = folder, folder.validation_name
        self.has_validation_set = self._validation_name is not None

    def _images(self, lod: int, draw: Draw) -> NDArray[Any]:
        images = super()._images(lod, draw)
        if self.mirror_augment:
            chosen = draw.generator(_MIRRORING).random(len(images)) < 0.5
            images[chosen] = images[chosen, ..., ::-1]
        return images

    def load_validation_set_np(self) -> Arrays:
        """Returns the first `max_validation` images and labels of the files named validation-*."""
        if not self._validation_name:
            raise RecordmillError(f"{self.tfrecord_dir} has no files named validation-*.")
        folder = self._folder.validation_set(self._validation_name)
        file = files_by_lod(folder, self.resolution, allow_missing_levels=True)[0]
        path = folder.source(storage.join(folder.path, f"{folder.name}-rxx.labels"))
        rows = np.arange(file.count)[: self.max_validation]
        return file.read(rows), np.asarray(
            load_labels(path, self._columns, file.count, file.path)[rows]
        )


def _open_with_labels(
    path: str, label_path: str | None, version: int | None, check_manifest: bool
) -> tuple[StoredFile, StoredFile | None]:
    """Returns both from one version. The labels are None unless they are the dataset's own."""
    if not version:
        stat_input(path)
    opened = open_files([path], check_manifest=check_manifest, version=version)
    if [each.path for each in opened.found.files] != [path]:
        raise InputError(path, "it is not one file.", "Name the file of one level.")
    (records,) = opened.stored(opened.found.files)
    owner = opened.listed_files.owners.get(path)
    if not label_path:
        return records, None
    if not (owner and label_path in owner.files):
        if check_manifest:
            heed_manifest(label_path)
        return records, None
    if check_manifest:
        listed_files = ListedFiles.of(Found(named={label_path}), [owner])
        refuse_broken(listed_files.broken_names([label_path]))
    named = storage.stat(label_path) or FileInfo(label_path, 0, 0)
    return records, opened.stored([named])[0]


class SingleFileDataset(FileLoader):
    """One level's file, once and in order, for evaluation. The last batch may be short."""

    def __init__(
        self,
        tfrecord_file: PathLike,
        resolution: int | None = None,
        label_file: PathLike | None = None,
        max_label_size: int | Literal["full"] = 0,
        buffer_mb: float = 256,
        num_threads: int = 2,
        *,
        version: int | None = None,
        check_manifest: bool = True,
    ) -> None:
        path, label_path = resolved(tfrecord_file), resolved(label_file) if label_file else None
        stored, own_labels = _open_with_labels(path, label_path, version, check_manifest)
        file = ArrayFile(stored)
        if resolution not in (None, file.shape[-1]):
            raise InputError(
                path, f"its side is {file.shape[-1]}, not {resolution}.", "Leave out resolution."
            )
        self.tfrecord_file, self.label_file = tfrecord_file, label_path
        source = own_labels.source if own_labels else label_path
        labels = load_labels(source, first_columns(max_label_size), file.count, path)
        super().__init__(
            {0: file}, labels, Order(), 0, num_threads=num_threads, prefetch_mb=buffer_mb
        )
        self._stay_with_labels(own_labels)
