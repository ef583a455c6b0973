"""One source, opened and checked: its image's channels, its mask, and the region to cut."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError
from recordmill.formats.arrays import Array
from recordmill.formats.arrays.resampled import Ranges, block_of, length_unit
from recordmill.formats.arrays.resampling import Resampling
from recordmill.formats.arrays.spacing import converted
from recordmill.formats.boxes import Box, Zyx, block_shape, zyx
from recordmill.formats.class_ids import whole_ids
from recordmill.formats.images.picture import Colouring
from recordmill.jobs.masks.classes import class_ids, is_grey
from recordmill.jobs.patches.scales import Scale, normalised
from recordmill.schemas.patches import Method, PatchesConfig

BLOCK_VOXELS = 1 << 21


@dataclass
class Source:
    name: str
    images: Sequence[Array]
    channels: Sequence[tuple[int, int]]
    """Each one's array, and its number there."""
    channel_names: Sequence[str]
    mask: Array | None
    region: Box
    """On the dataset's grid, as are `spacing` and every box that is read."""
    spacing: tuple[float, ...]
    is_sampled: bool
    """Whether the flags that pick among patches apply. If not, a grid covers all of it."""
    warnings: list[str] = field(default_factory=list)
    resampling: Resampling | None = None
    """From the grid of its arrays to the dataset's."""
    methods: Sequence[Method] = ()
    scales: Sequence[Scale] = ()
    """This and `ranges` are known once its values have been surveyed."""
    ranges: Ranges | None = None

    @property
    def arrays(self) -> list[Array]:
        return [*self.images, *filter(None, [self.mask])]

    @property
    def own_shape(self) -> Zyx:
        return zyx(self.images[0].shape[:3])

    @property
    def own_region(self) -> Box:
        """On the grid of its arrays."""
        return self.resampling.within if self.resampling else self.region

    @property
    def own_spacing(self) -> Sequence[float]:
        scales = self.resampling.scales if self.resampling else (1, 1, 1)
        return [float(f"{size:.7g}") for size in np.divide(self.spacing, scales)]

    @property
    def shape(self) -> Zyx:
        return self.resampling.new_shape if self.resampling else self.own_shape

    @property
    def segment_names(self) -> Sequence[str]:
        return self.mask.segment_names if self.mask else ()

    @property
    def mask_names_segments(self) -> bool:
        """It may have none, as a scan without findings has."""
        return bool(self.mask and self.mask.stored.segment_names is not None)

    @property
    def dtypes(self) -> list[np.dtype[Any]]:
        methods = self.methods or ["none"] * len(self.channels)
        return [
            np.dtype(np.float32) if self.resampling or method != "none" else self.images[at].dtype
            for (at, _), method in zip(self.channels, methods, strict=True)
        ]

    def affine(self, config: PatchesConfig) -> NDArray[np.float64] | None:
        """Returns the 4 x 4 matrix from z, y, x and 1 to RAS millimetres, if there is one."""
        own, unit = self.images[0].affine, length_unit(self.images[0], config.spacing_unit)
        if own is None or not unit or not np.isfinite(own).all():
            return None
        affine = np.vstack([own * converted(1, unit, "mm"), (0, 0, 0, 1)])
        return affine @ self.resampling.matrix if self.resampling else affine

    def chunks(self, arrays: Sequence[Array]) -> Zyx:
        """Returns the least box that is worth a read. What is decoded whole has no such limit."""
        own = (each.chunks[:3] for each in arrays if not each.stored.is_read_whole)
        chunks = zyx(np.max([(1, 1, 1), *own], axis=0))
        return block_of(self.resampling, chunks, len(self.channels)) if self.resampling else chunks

    @property
    def voxel_bytes(self) -> int:
        mask = self.mask.dtype.itemsize if self.mask else 0
        return sum(each.itemsize for each in self.dtypes) + mask

    @property
    def palette(self) -> NDArray[np.uint8] | None:
        """The mask's."""
        colouring = self.mask.stored.colouring if self.mask else None
        return colouring.palette if colouring else None

    def stride(self, config: PatchesConfig) -> Zyx:
        if self.is_sampled:
            return zyx(config.stride_zyx)
        return zyx(map(min, config.stride_zyx, config.size_zyx))

    def draws(self, config: PatchesConfig) -> int | None:
        """Returns how many patches are drawn at random, or None for a grid."""
        return config.patches_per_source if self.is_sampled else None

    def extent(self, config: PatchesConfig) -> Zyx:
        """Returns how much of a patch is not padding."""
        return zyx(map(min, config.size_zyx, self.region.shape))

    def mask_dtype(self, config: PatchesConfig) -> np.dtype[Any]:
        assert self.mask
        dtype = np.dtype(np.uint8) if self.mask.dtype == bool else self.mask.dtype
        if isinstance(config.class_ids, dict):
            dtype = np.min_scalar_type(max(config.class_ids.values()))
        elif config.class_ids:
            dtype = np.dtype(np.uint8 if dtype.itemsize == 1 else np.uint16)
        elif dtype.kind == "f":
            dtype = np.dtype(np.int32)
        label = config.ignore_label if config.class_ids else 0
        if config.pad:
            label = config.padding_label
        if not label or np.iinfo(dtype).min <= label <= np.iinfo(dtype).max:
            return dtype
        wide = np.result_type(dtype, np.min_scalar_type(label))
        if wide.kind == "f":
            reason = f"no type holds both its {dtype} and the label {label}."
            raise InputError(str(self.mask), reason, "Choose another --ignore_label.")
        return wide

    def read_image(self, box: Box, dtype: Any) -> NDArray[Any]:
        if not self.resampling:
            return self._normalised(box, dtype)
        assert self.ranges
        values = self.resampling.image(functools.partial(self._normalised, dtype=dtype), box)
        least, most = (normalised(each, self.scales) for each in self.ranges.of(box))
        return np.clip(values, least, most, out=values)

    def _normalised(self, box: Box, dtype: Any) -> NDArray[Any]:
        if not (self.scales or self.resampling):
            return self.read_own_image(box, dtype)
        # A large offset would take all the digits of a float32.
        is_wide = any(each.dtype.itemsize == 8 for each in self.images)
        values = self.read_own_image(box, np.float64 if is_wide else dtype)
        values = normalised(np.require(values, requirements="W"), self.scales)
        return values.astype(dtype, copy=False)

    def read_own_image(self, box: Box, dtype: Any) -> NDArray[Any]:
        """Returns the values as they are stored, in a box on the grid of its arrays."""
        pieces = []
        for at, own in itertools.groupby(self.channels, lambda each: each[0]):
            array, numbers = self.images[at], [number for _, number in own]
            # Those that share chunks are read together.
            for some in [numbers] if array.chunks[3] > 1 else [[each] for each in numbers]:
                first, last = min(some), max(some)
                values = array.read((*box.start, first), (*box.stop, last + 1))
                is_all = some == list(range(first, last + 1))
                values = values if is_all else values[..., np.subtract(some, first)]
                pieces.append(values.astype(dtype, copy=False))
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=3)

    def read_mask(self, box: Box, config: PatchesConfig, dtype: Any) -> NDArray[Any]:
        read = functools.partial(self.read_own_mask, config=config, dtype=dtype)
        return self.resampling.labels(read, box) if self.resampling else read(box)

    def read_own_mask(self, box: Box, config: PatchesConfig, dtype: Any) -> NDArray[Any]:
        assert self.mask
        if config.overlaps == "channels":
            return self.mask.read(*box).astype(dtype, copy=False)
        place = str(self.mask)
        # nibabel stretches a mask of floats over the whole type that it is told to save.
        slope, _ = getattr(self.mask.stored, "scaling", None) or (0, 0)
        # No map of classes can name a negative value, so NaN gets no class from one.
        for_nan = (
            -1 if config.class_ids and config.ignore_label is not None else config.ignore_label
        )
        values = whole_ids(self.mask.read(*box), place, ignore_label=for_nan, step=slope)
        colouring = self.mask.stored.colouring or Colouring(place, "bands", 8 * values.itemsize)
        colouring = colouring._replace(path=place)
        if config.class_ids:
            ids, warnings = class_ids(colouring, values, config.class_ids, config.ignore_label)
            self.warnings += (each for each in warnings if each not in self.warnings)
            return ids[..., None].astype(dtype, copy=False)
        if not is_grey(values[..., : values.shape[3] - colouring.has_alpha]):
            reason = f"it has {values.shape[3]} channels that differ, and not one of class ids."
            remedy = (
                "Give --class_ids a map from its colours, or export the classes as one channel."
            )
            raise InputError(place, reason, remedy)
        return values[..., :1].astype(dtype, copy=False)

    def blocks_of_mask(self) -> Iterable[Box]:
        """Divides the region along the mask's chunks."""
        assert self.mask
        chunks = self.chunks([self.mask]) if self.resampling else zyx(self.mask.chunks[:3])
        voxels = max(BLOCK_VOXELS, math.prod(chunks))
        return self.region.blocks(block_shape(self.shape, chunks, voxels))


def is_foreground(mask: NDArray[Any], config: PatchesConfig) -> NDArray[np.bool_]:
    """The mask's last axis is its channels, which the result lacks."""
    found = mask != 0
    if config.ignore_label is not None:
        found &= mask != config.ignore_label
    return np.asarray(found[..., 0] if found.shape[-1] == 1 else found.any(axis=-1))
