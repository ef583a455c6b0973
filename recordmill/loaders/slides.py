"""Random tissue patches, straight from whole slides."""

import functools
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from recordmill import storage
from recordmill.cores import usable_cores
from recordmill.errors import InputError, RecordmillError, Reject
from recordmill.formats.slide import Slide, import_openslide
from recordmill.loaders.core import Loader, check_resolution
from recordmill.loaders.files import Folder, first_columns, load_labels, resolved
from recordmill.loaders.streams import Draw, Order
from recordmill.loaders.tissue import Background, Corners, tissue_mask
from recordmill.schemas.config import PathLike
from recordmill.schemas.pyramids import level_sides

_LOG = logging.getLogger(__name__)
_PLACING = 3
_AHEAD_MB = 256


class SlideDataset(Loader):
    """Each pass takes one random patch from each slide in a local folder.

    A patch spans `resolution * downsample` full-size pixels at every level of detail, and is more
    than a third tissue. A slide that cannot give one is an error, or with `skip_unusable` is
    listed in `skipped`. The `*_mb` arguments are accepted and ignored.
    """

    def __init__(
        self,
        tfrecord_dir: PathLike,
        wsi_ext: str = ".svs",
        resolution: int = 512,
        downsample: float = 4,
        label_file: PathLike | None = None,
        max_label_size: int | Literal["full"] = 0,
        repeat: bool = True,
        shuffle_mb: float = 4096,
        prefetch_mb: float = 2048,
        buffer_mb: float = 256,
        num_threads: int = 30,
        *,
        background: Literal["bright", "dark"] = "bright",
        mask_dir: PathLike | None = None,
        skip_unusable: bool = False,
        max_open_slides: int = 64,
        max_pixels: int = 1 << 28,
        seed: int = 0,
        worker_index: int = 0,
        worker_count: int = 1,
    ) -> None:
        import_openslide()
        check_resolution(resolution)
        if (
            background not in ("bright", "dark")
            or downsample <= 0
            or min(max_open_slides, num_threads) < 1
        ):
            raise ValueError("background must be 'bright' or 'dark', and the numbers positive")
        if storage.is_url(resolved(tfrecord_dir)):
            raise RecordmillError(
                f"{tfrecord_dir}: OpenSlide needs a local folder. Copy or mount it."
            )
        folder = Folder(tfrecord_dir, "")
        paths = [
            file.path
            for name, file in folder.files.items()
            if name.lower().endswith(wsi_ext.lower())
        ]
        if not paths:
            raise RecordmillError(
                f"{folder.path} has no *{wsi_ext} file. Check the path and wsi_ext."
            )
        self.tfrecord_dir, self.wsi_ext, self.downsample = tfrecord_dir, wsi_ext, downsample
        self.label_file, self._span = folder.label_file(label_file), resolution * downsample
        labels = load_labels(
            self.label_file, first_columns(max_label_size), len(paths), folder.path
        )
        # A slide closes when its last user lets go of it, so dropping one that is in use is safe.
        opener = functools.partial(Slide, background="black" if background == "dark" else None)
        self._open = functools.lru_cache(max_open_slides)(opener)
        masks, threads = (
            None if mask_dir is None else resolved(mask_dir),
            min(num_threads, usable_cores() + 1),
        )
        survey = functools.partial(
            self._survey,
            background=background,
            mask_dir=masks,
            side=resolution,
            max_pixels=max_pixels,
        )
        with ThreadPoolExecutor(min(threads, 4)) as pool:
            surveyed = list(pool.map(survey, paths))
        self.skipped = [each for each in surveyed if isinstance(each, Reject)]
        if self.skipped and (not skip_unusable or len(self.skipped) == len(paths)):
            message = (
                f"{len(self.skipped):,} of {len(paths):,} slides are unusable; "
                "skip_unusable=True passes over some."
            )
            raise RecordmillError(f"{message} The first: {self.skipped[0]}", self.skipped)
        for reject in self.skipped:
            _LOG.warning("Skipped %s", reject)
        kept = [number for number, each in enumerate(surveyed) if isinstance(each, Corners)]
        self.slide_files = [paths[number] for number in kept]
        self._corners = [each for each in surveyed if isinstance(each, Corners)]
        lods, order = (
            range(len(level_sides(resolution))),
            Order(True, repeat, seed, worker_index, worker_count),
        )
        super().__init__(
            (3, resolution, resolution),
            lods,
            labels[kept],
            order,
            num_threads=threads,
            prefetch_mb=_AHEAD_MB,
        )

    def _survey(
        self, path: str, background: Background, mask_dir: str | None, side: int, max_pixels: int
    ) -> Corners | Reject:
        try:
            slide = self._open(path)
            corners = Corners.of(slide, tissue_mask(slide, background, mask_dir), self._span)
            slide.check_span(self._span, side, max_pixels)
        except InputError as error:
            return error.reject
        return corners

    def _is_slow(self, minibatch_size: int, lod: int) -> bool:
        return True

    def _images(self, lod: int, draw: Draw) -> NDArray[Any]:
        side, rng = self.resolution >> lod, draw.generator(_PLACING)
        images = np.empty((len(draw.rows), 3, side, side), np.uint8)
        for image, row in zip(images, draw.rows, strict=True):
            x, y = self._corners[row].draw(rng)
            patch = self._open(self.slide_files[row]).read(
                x, y, (self._span, self._span), (side, side)
            )
            image[...] = np.moveaxis(np.asarray(patch), 2, 0)
        return images

    def close(self) -> None:
        super().close()
        self._open.cache_clear()
