"""Loaders of a pyramid's folder, and of one of its files."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError, RecordmillError
from recordmill.formats import storage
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
from recordmill.reading.promises import heed_manifest
from recordmill.schemas.config import PathLike
from recordmill.schemas.pyramids import level_sides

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
    check_resolution(resolution := resolution or max(levels))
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
        check_manifest: bool = True,
        seed: int = 0,
        worker_index: int = 0,
        worker_count: int = 1,
    ) -> None:
        folder = Folder(tfrecord_dir, prefix)
        if check_manifest:
            folder.heed_manifest(label_file, allow_missing_levels=allow_missing_levels)
        files = files_by_lod(folder, resolution, allow_missing_levels)
        self.tfrecord_dir, self.label_file = tfrecord_dir, folder.label_file(label_file)
        self._columns = first_columns(max_label_size)
        labels = load_labels(self.label_file, self._columns, files[0].count, folder.path)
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
        self._validation_name, self._check_manifest = folder.validation_name, check_manifest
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
        folder = Folder(self.tfrecord_dir, self._validation_name)
        if self._check_manifest:
            folder.heed_manifest(None, allow_missing_levels=True)
        file = files_by_lod(folder, self.resolution, allow_missing_levels=True)[0]
        path = storage.join(folder.path, f"{folder.name}-rxx.labels")
        rows = np.arange(file.count)[: self.max_validation]
        return file.read(rows), np.asarray(
            load_labels(path, self._columns, file.count, file.path)[rows]
        )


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
        check_manifest: bool = True,
    ) -> None:
        for each in filter(None, (tfrecord_file, label_file)) if check_manifest else ():
            heed_manifest(resolved(each))
        file = ArrayFile(stat_input(path := resolved(tfrecord_file)))
        if resolution not in (None, file.shape[-1]):
            raise InputError(
                path, f"its side is {file.shape[-1]}, not {resolution}.", "Leave out resolution."
            )
        self.tfrecord_file, self.label_file = tfrecord_file, label_file and resolved(label_file)
        labels = load_labels(
            self.label_file or None, first_columns(max_label_size), file.count, path
        )
        super().__init__(
            {0: file}, labels, Order(), 0, num_threads=num_threads, prefetch_mb=buffer_mb
        )
