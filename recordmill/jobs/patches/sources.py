"""One source, opened and checked: its image's channels, its mask, and the region to cut."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.engine.units import Input
from recordmill.errors import InputError, some_of
from recordmill.formats.arrays import Array, Limits, Stored, open_stored, resolve_axes
from recordmill.formats.arrays.stored import METRES, UNNAMED
from recordmill.formats.boxes import Box, Zyx, zyx
from recordmill.formats.images.picture import Colouring
from recordmill.formats.volumes import check_voxel_limit
from recordmill.jobs.pairs.classes import class_ids, is_grey
from recordmill.jobs.pairs.encoding import INDICES, LOSSY
from recordmill.jobs.patches.finding import volumes_of
from recordmill.schemas.patches import PatchesConfig

_TOLERANCE = 1e-3
_SHIFTED = (
    "Masks whose header puts them elsewhere than their image. They were laid on it voxel by voxel."
)
_SPARSE = (
    "Stores that lack some chunks, which read as the fill value. Check that they were copied whole."
)
_RESAMPLE = "Resample it onto the image's grid."


@dataclass
class Source:
    name: str
    images: Sequence[Array]
    channels: Sequence[tuple[int, int]]
    """Each one's array, and its number there."""
    channel_names: Sequence[str]
    mask: Array | None
    region: Box
    remarks: list[str] = field(default_factory=list)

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
        elif self._scaling:
            dtype = np.dtype(np.int32)
        label = (
            config.padding_label if config.pad else config.ignore_label if config.class_ids else 0
        )
        if not label or dtype.kind == "f" or np.iinfo(dtype).min <= label <= np.iinfo(dtype).max:
            return dtype
        if (wide := np.result_type(dtype, np.min_scalar_type(label))).kind == "f":
            reason = f"no type holds both its {dtype} and the label {label}."
            raise InputError(str(self.mask), reason, "Choose another --ignore_label.")
        return wide

    @property
    def _scaling(self) -> tuple[float, float] | None:
        return getattr(self.mask and self.mask.stored, "scaling", None)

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
        values, place = self.mask.read(*box), str(self.mask)
        if self._scaling:
            # nibabel stretches a mask of floats over the whole type that it is told to save.
            whole = np.rint(values)
            if (
                np.abs(values - whole).max() > min(abs(self._scaling[0]), 0.1)
                or abs(whole).max() >= 2**31
            ):
                reason = "with its header's slope and intercept, its values are no class ids."
                raise InputError(place, reason, "Save it as whole numbers.")
            values = whole.astype(np.int32)
        colouring = self.mask.stored.colouring or Colouring(place, "bands", 8 * values.itemsize)
        colouring = colouring._replace(path=place)
        if config.class_ids:
            ids, remarks = class_ids(colouring, values, config.class_ids, config.ignore_label)
            self.remarks += (each for each in remarks if each not in self.remarks)
            return ids[..., None].astype(dtype, copy=False)
        if not is_grey(values[..., : values.shape[3] - colouring.has_alpha]):
            reason = f"it has {values.shape[3]} channels that differ, and not one of class ids."
            remedy = (
                "Give --class_ids a map from its colours, or export the classes as one channel."
            )
            raise InputError(place, reason, remedy)
        return values[..., :1].astype(dtype, copy=False)


def _mask_axes(mask: Stored, image: Array, config: PatchesConfig) -> str:
    given = config.mask_axes
    is_like_image = mask.axes == image.stored.axes
    if not given and config.axes and (is_like_image or UNNAMED in mask.axes or not mask.axes):
        if mask.is_x_first != image.stored.is_x_first:
            reason = f"it has shape {mask.shape}, and its format orders axes unlike its image's."
            raise InputError(str(mask), reason, "Name its axes in that order, with --mask_axes.")
        options = (
            config.axes,
            config.axes.replace("c", ""),
            config.axes.replace("c", "").replace("t", ""),
        )
        given = next((each for each in options if len(each) == len(mask.shape)), None)
    return resolve_axes(mask, given, "zyx" if image.shape[0] > 1 else "yx", "--mask_axes")


def _spacing_text(array: Array) -> str:
    return ", ".join(f"{size:g}" for size in array.spacing) + f" {array.unit}".rstrip()


def _check_grid(other: Array, image: Array) -> Iterator[str]:
    """Raises unless a mask or a further channel lies on the image's grid. Yields remarks."""
    if other.shape[:3] != image.shape[:3]:
        reason = (
            f"its shape is z, y, x = {other.shape[:3]}, but that of {image} is {image.shape[:3]}."
        )
        raise InputError(str(other), reason, "Export it at the image's size, or check its axes.")
    scale = METRES[other.unit] / METRES[image.unit] if other.unit and image.unit else 1
    for own, theirs, length in zip(other.spacing, image.spacing, image.shape, strict=False):
        if length > 1 and abs(own * scale / theirs - 1) > _TOLERANCE:
            reason = (
                f"its spacing is z, y, x = {_spacing_text(other)}, but that of {image} is "
                f"{_spacing_text(image)}."
            )
            raise InputError(
                str(other), reason, f"{_RESAMPLE} If only its header is wrong, mend that."
            )
    ours, its = other.stored, image.stored
    is_comparable = (ours.affine is None) == (its.affine is None)
    if is_comparable and len({ours.orientation, its.orientation} - {""}) > 1:
        reason = f"its orientation is {ours.orientation}, but that of {image} is {its.orientation}."
        raise InputError(str(other), reason, "Save both in one orientation.")
    if ours.affine is not None and its.affine is not None:
        a, b = (
            each[:3, :3] / np.linalg.norm(each[:3, :3], axis=0)
            for each in (ours.affine, its.affine)
        )
        if np.abs(a - b).max() > _TOLERANCE:
            raise InputError(
                str(other), f"its orientation is tilted against that of {image}.", _RESAMPLE
            )
        shift = np.linalg.norm(ours.affine[:3, 3] * scale - its.affine[:3, 3])
        if shift > np.linalg.norm(its.affine[:3, :3], axis=0).min() / 2:
            yield _SHIFTED


def _picked(
    images: Sequence[Array], config: PatchesConfig
) -> tuple[list[tuple[int, int]], list[str]]:
    held = [(at, number) for at, each in enumerate(images) for number in range(each.shape[3])]
    names = [name for each in images for name in each.channel_names or [""] * each.shape[3]]
    numbers, folded = [], [name.casefold() for name in names]
    for word in config.channels:
        if word.isdecimal() and int(word) < len(held):
            numbers.append(int(word))
        elif folded.count(word.casefold()) == 1:
            numbers.append(folded.index(word.casefold()))
        else:
            named = f", named {some_of(names, 20)}" * any(names)
            reason = f"it has no channel '{word}'. Its channels are 0 to {len(held) - 1}{named}."
            raise InputError(str(images[0]), reason, "Check --channels.")
    numbers = numbers or list(range(len(held)))
    return [held[at] for at in numbers], [names[at] for at in numbers]


def _one_plane(image: Array, config: PatchesConfig) -> str:
    """Says what may be meant, where patches with depth are asked of an image without."""
    if image.shape[0] > 1 or config.size_zyx[0] == 1:
        return ""
    if image.shape[3] > 1 and (axes := image.stored.axes).count("c") == 1 and "z" not in axes:
        return f"If its {image.shape[3]} channels are planes, pass --axes {axes.replace('c', 'z')}."
    return "If a folder of slices is one volume, give it as --image, or by --image_glob."


def _region(image: Array, split: str, config: PatchesConfig) -> Box:
    start, stop = [0, 0, 0], list(image.shape[:3])
    if config.split_axis:
        axis, at = "zyx".index(config.split_axis), list(config.shares).index(split)
        edges = [0, *itertools.accumulate(config.shares.values())]
        start[axis], stop[axis] = (round(edge * stop[axis]) for edge in edges[at : at + 2])
    region, count = Box(zyx(start), zyx(stop)), len(config.patch_size)
    if count == 2 and image.shape[0] > 1:
        reason = f"it has {image.shape[0]:,} planes, and --patch_size is y,x."
        remedy = "Give z,y,x, such as 1,{},{} for its slices.".format(*config.patch_size)
        raise InputError(str(image), reason, remedy)
    if not region.voxels or (
        not config.pad and min(np.subtract(region.shape, config.size_zyx)) < 0
    ):
        axes, shape = ", ".join("zyx"[-count:]), region.shape[-count:]
        reason = f"its shape is {axes} = {shape}, and a patch takes {config.patch_size}."
        remedy = "Pass --pad, or a smaller --patch_size."
        raise InputError(str(image), reason, _one_plane(image, config) or remedy)
    return region


def open_source(each: Input, config: PatchesConfig) -> Source:
    name, volumes, mask_volume = volumes_of(each)
    limits, spatial = (
        Limits(config.max_block_mb, config.max_pixels),
        "zyx"[-len(config.patch_size) :],
    )
    images, mask, remarks = list[Array](), None, list[str]()
    for stored in (open_stored(volume, limits, as_labels=False) for volume in volumes):
        images.append(Array(stored, resolve_axes(stored, config.axes, spatial, "--axes")))
        remarks += [_SPARSE] * stored.lacks_chunks()
    if mask_volume:
        stored = open_stored(mask_volume, limits, as_labels=True)
        mask = Array(stored, _mask_axes(stored, images[0], config))
        if mask.dtype.kind == "c":
            raise InputError(str(mask), f"it holds {mask.dtype}.", "Save it as whole numbers.")
        if look := stored.colouring:
            remarks += [LOSSY] * look.is_lossy
            remarks += [INDICES] * (look.model == "palette" and not config.class_ids)
    check_voxel_limit(math.prod(images[0].shape[:3]), config)
    region = _region(images[0], each.split, config)
    source = Source(name, images, *_picked(images, config), mask, region, remarks)
    if hint := _one_plane(images[0], config):
        remarks.append(f"Images of one plane were padded along z. {hint}")
    if mask:
        source.mask_dtype(config)
    for array in source.arrays:
        remarks += [*_check_grid(array, images[0]), *array.stored.remarks]
        array.stored.check()
    return source
