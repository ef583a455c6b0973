"""The loader of GANSim's datasets."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError, RecordmillError
from recordmill.loaders.core import Spec
from recordmill.loaders.files import Folder, load_labels
from recordmill.loaders.pyramids import FileLoader, files_by_lod
from recordmill.loaders.streams import Arrays, Draw, Order, Position, Stream, read_ahead
from recordmill.schemas.config import PathLike
from recordmill.schemas.facies import MAPS_SUFFIX, WELLS_SUFFIX

# GANSim's megabytes have 2^17 bytes.
_MB = 1 / 8
_CHOOSING_A_MAP = 2


def enlarge_wells(wells: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A well at y, x fills rows y - 2 to y + 1 and columns x - 2 to x + 1. The higher code wins."""
    height, width = wells.shape[-2:]
    padded = np.pad(wells, [(0, 0), (0, 0), (1, 2), (1, 2)])
    rows = np.maximum.reduce([padded[..., shift : shift + height, :] for shift in range(4)])
    return np.asarray(np.maximum.reduce([rows[..., shift : shift + width] for shift in range(4)]))


class GANSimDataset(FileLoader):
    """Two streams: facies with their labels, and probability maps with their wells.

    The streams are shuffled apart, as GANSim trains on them. With `paired`, each model comes with
    one of its own maps. Maps and wells have their full size at every level of detail. `labeltypes`
    lists label columns: 0 orientation, 1 mud proportion, 2 channel width, 3 sinuosity.
    """

    def __init__(
        self,
        tfrecord_dir: PathLike,
        resolution: int | None = None,
        label_file: PathLike | None = None,
        labeltypes: Sequence[int] | None = None,
        repeat: bool = True,
        shuffle_mb: float = 4096,
        prefetch_mb: float = 2048,
        buffer_mb: float = 256,
        num_threads: int = 2,
        well_enlarge: bool = False,
        *,
        paired: bool = False,
        prefix: str | None = None,
        version: int | None = None,
        check_manifest: bool = True,
        seed: int = 0,
        worker_index: int = 0,
        worker_count: int = 1,
    ) -> None:
        folder = Folder.open(
            tfrecord_dir, prefix, label_file, version=version, check_manifest=check_manifest
        )
        files = files_by_lod(folder, resolution, allow_missing_levels=False)
        self.tfrecord_dir, self.label_file = tfrecord_dir, folder.label_file(label_file)
        columns = None if labeltypes is None else list(labeltypes)
        labels = load_labels(folder.source(self.label_file), columns, files[0].count, folder.path)
        order = Order(shuffle_mb > 0, repeat, seed, worker_index, worker_count)
        super().__init__(
            files,
            labels,
            order,
            buffer_mb * _MB,
            num_threads=num_threads,
            prefetch_mb=prefetch_mb * _MB,
        )
        self.well_enlarge, self.paired = well_enlarge, paired
        self._maps, self._wells = folder.companion(MAPS_SUFFIX), folder.companion(WELLS_SUFFIX)
        present = [file for file in (self._maps, self._wells) if file]
        self._stored += [file.stored for file in present]
        self._stay_with_labels(folder.stored(self.label_file))
        self._map_count = present[0].count if present else 0
        for file in present:
            if file.count != self._map_count or (paired and file.count % len(labels)):
                reason = (
                    f"it has {file.count:,} records, for {len(labels):,} models and "
                    f"{self._map_count:,} maps."
                )
                raise InputError(file.path, reason, "Write the dataset again.")

    def _spec(self, lod: int) -> Spec:
        present = [(file.shape, file.dtype.name) for file in (self._maps, self._wells) if file]
        return super()._spec(lod) + present

    def _conditions(self, draw: Draw) -> Arrays:
        rows = draw.rows
        if self.paired:
            each = self._map_count // len(self._labels)
            choices = each if self._order.shuffle else 1
            rows = rows * each + draw.generator(_CHOOSING_A_MAP).integers(0, choices, len(rows))
        maps = [self._maps.read(rows)] if self._maps else []
        wells = [self._wells.read(rows)] if self._wells else []
        return *maps, *(map(enlarge_wells, wells) if self.well_enlarge else wells)

    def _open_streams(self, at: Position) -> dict[str, Stream]:
        streams, start = super()._open_streams(at), at.start
        if self._map_count:
            count, key = (
                (len(self._labels), (start,)) if self.paired else (self._map_count, (start, 1, 1))
            )
            draws = self._order.draws(
                count,
                at.minibatch_size,
                key,
                at.taken.get("maps", 0),
                drop_remainder=at.drop_remainder,
            )
            streams["maps"] = read_ahead(self._conditions, draws, 1, 0)
        return streams

    def _next_maps(self) -> Arrays:
        if not self._map_count:
            raise RecordmillError(f"{self.tfrecord_dir} has no *{MAPS_SUFFIX} or *{WELLS_SUFFIX}.")
        return self._next("maps")

    def get_minibatch_tf(self, minibatch_size: int | None = None) -> tuple[Any, ...]:
        """Returns images, labels, maps and wells. The configured size holds, as in GANSim."""
        return super().get_minibatch_tf()

    def get_minibatch_imageandlabel_np(self, minibatch_size: int, lod: float = 0) -> Arrays:
        self.configure(minibatch_size, lod)
        return self._next("images")

    def get_minibatch_imageandlabel_tf(self, minibatch_size: int | None = None) -> tuple[Any, ...]:
        return self._tensors(functools.partial(self._next, "images"), self._spec(0)[:2])

    def get_minibatch_probandwell_np(self, minibatch_size: int, lod: float = 0) -> Arrays:
        self.configure(minibatch_size, lod)
        return self._next_maps()

    def get_minibatch_probandwell_tf(self, minibatch_size: int | None = None) -> tuple[Any, ...]:
        return self._tensors(self._next_maps, self._spec(0)[2:])
