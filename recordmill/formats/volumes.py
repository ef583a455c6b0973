"""An array as a volume of one channel, for the jobs that read segmentations."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError, RecordmillError
from recordmill.formats.arrays import Array, Limits, open_stored, resolve_axes
from recordmill.formats.arrays.alignment import aligned
from recordmill.formats.arrays.axes import require_volume
from recordmill.formats.arrays.hdf5 import Hdf5
from recordmill.formats.arrays.stored import UNNAMED
from recordmill.formats.boxes import Box, Zyx, zyx
from recordmill.formats.class_ids import is_marked
from recordmill.schemas.volumes import Volume, VolumeJobConfig
from recordmill.storage import FileInfo

_SLAB_VOXELS = 1 << 21


@dataclass(frozen=True)
class VolumeInfo:
    volume: Volume
    shape: Zyx
    chunks: Zyx
    array: Array
    files: tuple[FileInfo, ...]
    notes: tuple[str, ...] = ()

    @property
    def box(self) -> Box:
        return Box.whole(self.shape)


def inspect_volume(
    volume: Volume, config: VolumeJobConfig, axes: str | None, *, any_numbers: bool = False
) -> VolumeInfo:
    """Checks, from its headers alone, that an array is a 3-D volume of integers."""
    stored = open_stored(volume, Limits(config.max_block_mb), as_labels=True)
    files, notes = stored.files(), [f"{stored}: {warning}" for warning in stored.warnings]
    if isinstance(stored, Hdf5) and len(stored.shape) == 3 and not axes:
        # FFN's trainer heeds no labels, and the coordinates must fit what it reads.
        axes = "zyx"
        if stored.axes.strip(UNNAMED) not in ("", axes):
            notes.append(
                f"{stored} names its axes {stored.axes}, but was read as FFN reads it, as z, y, x. "
                f"To go by its names, pass --axes {stored.axes}."
            )
    if (
        len(stored.shape) < 3
        or (array := Array(stored, resolve_axes(stored, axes, "zyx", "--axes"))).shape[3] > 1
    ):
        raise InputError(
            str(volume),
            f"it has shape {stored.shape}, but a volume must be 3-D, with one channel.",
            "Save it with the axes z, y, x and no others, or name its axes with --axes.",
        )
    if stored.dtype.kind not in ("biuf" if any_numbers else "iu"):
        raise InputError(
            str(volume), f"it holds {stored.dtype}, not integers.", "Save it with an integer type."
        )
    if not axes:
        require_volume(stored, "--axes")
    stored.check()
    shape, chunks = zyx(array.shape[:3]), zyx(array.chunks[:3])
    return VolumeInfo(volume, shape, chunks, array, tuple(files), tuple(notes))


def laid_on(mask: VolumeInfo, volume: VolumeInfo) -> VolumeInfo:
    """Returns the mask where its header puts it on the volume, or raises InputError."""
    array = aligned(mask.array, volume.array)
    return replace(mask, array=array, shape=zyx(array.shape[:3]), chunks=zyx(array.chunks[:3]))


def check_voxel_limit(voxels: int, config: VolumeJobConfig) -> None:
    if voxels > config.max_voxels:
        raise RecordmillError(
            f"The input has {voxels:,} voxels, over the limit of {config.max_voxels:,}. "
            "Check the datasets' shapes, or raise --max_voxels."
        )


def read_box(info: VolumeInfo, box: Box) -> NDArray[Any]:
    return np.ascontiguousarray(info.array.read(*box)[..., 0])


def read_slabs(
    info: VolumeInfo, box: Box, *, as_mask: bool = False
) -> Iterator[tuple[Box, NDArray[Any]]]:
    """Reads `box` in whole layers of chunks, so that wide ids need little memory.

    With `as_mask`, the values say where the volume is not 0.
    """
    _, height, width = box.shape
    depth = info.chunks[0] * max(1, _SLAB_VOXELS // (info.chunks[0] * height * width))
    for slab in box.blocks((depth, *info.shape[1:])):
        try:
            values = read_box(info, slab)
            if as_mask:
                values = is_marked(values, str(info.volume))
        except InputError as error:
            raise RecordmillError("The input is not usable.", [error.reject]) from error
        yield slab, values
