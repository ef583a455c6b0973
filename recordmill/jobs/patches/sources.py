"""One source, opened and checked: its image's channels, its mask, and the region to cut."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError
from recordmill.formats.arrays import Array
from recordmill.formats.boxes import Box, Zyx, block_shape, zyx
from recordmill.formats.class_ids import whole_ids
from recordmill.formats.images.picture import Colouring
from recordmill.jobs.masks.classes import class_ids, is_grey
from recordmill.schemas.patches import PatchesConfig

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
    spacing: tuple[float, ...]
    is_sampled: bool
    """Whether the flags that pick among patches apply. If not, a grid covers all of it."""
    warnings: list[str] = field(default_factory=list)

    @property
    def arrays(self) -> list[Array]:
        return [*self.images, *filter(None, [self.mask])]

    @property
    def dtypes(self) -> list[np.dtype[Any]]:
        return [self.images[at].dtype for at, _ in self.channels]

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
        label = (
            config.padding_label if config.pad else config.ignore_label if config.class_ids else 0
        )
        if not label or np.iinfo(dtype).min <= label <= np.iinfo(dtype).max:
            return dtype
        wide = np.result_type(dtype, np.min_scalar_type(label))
        if wide.kind == "f":
            reason = f"no type holds both its {dtype} and the label {label}."
            raise InputError(str(self.mask), reason, "Choose another --ignore_label.")
        return wide

    def read_image(self, box: Box, dtype: Any) -> NDArray[Any]:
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
        assert self.mask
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
        shape, chunks = zyx(self.mask.shape[:3]), zyx(self.mask.chunks[:3])
        voxels = max(BLOCK_VOXELS, math.prod(chunks))
        return self.region.blocks(block_shape(shape, chunks, voxels))
