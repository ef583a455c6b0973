"""The rows of --stack as images: which axis is colour, and what the values stand for."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError
from recordmill.formats.images import turned
from recordmill.formats.stacks import Stack
from recordmill.jobs.pyramids.prepare import ImageShape, check_not_mixed
from recordmill.jobs.pyramids.scales import Usage, check_usage, scaled
from recordmill.schemas.pyramids import PyramidsConfig

_SAVE_AS = "Save it as (N, H, W), (N, C, H, W) or (N, H, W, C), with 1 or 3 channels."
_NOT_COLOURS = {"z": "planes", "t": "time points"}


def _channels_first(row: NDArray[Any], stack: Stack) -> NDArray[Any]:
    if row.ndim == 2:
        return row[None]
    return row if stack.names_its_axes or len(row) in (1, 3) else np.moveaxis(row, 2, 0)


def _palette(stack: Stack) -> NDArray[np.uint8] | None:
    """Returns the RGB that each stored value stands for, or its grey if all are grey."""
    colouring = stack.stored.colouring
    # On deeper data, a palette is only the colour in which ImageJ shows a camera's values.
    if not colouring or stack.stored.dtype != np.uint8:
        return None
    if colouring.palette is None:
        if colouring.bits >= 8:
            return None
        return np.rint(np.linspace(0, 255, 2**colouring.bits)).astype(np.uint8)[:, None]
    colours = colouring.palette[:, :3]
    return colours[:, :1] if (colours == colours[:, :1]).all() else colours


def _shown(row: NDArray[Any], stack: Stack, config: PyramidsConfig) -> NDArray[Any]:
    """Returns (C, H, W) as a viewer shows it, and as it would come from --image_dir."""
    planes = _channels_first(row, stack)
    palette = _palette(stack)
    if palette is not None and len(planes) == 1:
        planes = np.moveaxis(palette[planes[0]], 2, 0)
    if config.apply_exif and stack.stored.exif_turn > 1:
        planes = np.moveaxis(turned(np.moveaxis(planes, 0, 2), stack.stored.exif_turn), 2, 0)
    return planes


def row_planes(
    row: NDArray[Any], stack: Stack, path: str, config: PyramidsConfig, warnings: list[str]
) -> tuple[NDArray[Any], Usage | None]:
    colouring = stack.stored.colouring
    bits = colouring.bits if colouring else 8 * row.itemsize
    return scaled(_shown(row, stack, config), bits, path, config.value_range, warnings)


def _check_layout(stack: Stack) -> None:
    sizes = stack.shape[1:]
    channel_sizes = sizes[:1] if stack.names_its_axes else sizes[::2]
    has_channels = len(sizes) == 3 and any(size in (1, 3) for size in channel_sizes)
    if not (len(sizes) == 2 or has_channels):
        raise InputError(str(stack), f"its shape is {stack.shape}.", _SAVE_AS)
    if len(sizes) == 2 and not stack.names_its_axes and sizes[1] <= 4 < sizes[0]:
        reason = f"its shape is {stack.shape}, which is that of one image and not of a stack."
        raise InputError(str(stack), reason, _SAVE_AS)


def _check_three_channels(stack: Stack, config: PyramidsConfig) -> None:
    """An array that says nothing of its axes is taken to be laid out as --stack asks."""
    stored = stack.stored
    if stored.axes and not stack.names_its_axes:
        axis = stored.axes[stack.order[1 if stack.shape[1] == 3 else 3]]
        if axis in _NOT_COLOURS:
            reason = f"its axes are {stored.axes}, so its 3 {_NOT_COLOURS[axis]} are not colours."
            raise InputError(str(stack), reason, "Save it as (N, H, W), with a row for each.")
    model = stored.colouring.model if stored.colouring else None
    if model == "lab":
        raise InputError(str(stack), "its colours are Lab.", "Save it as RGB.")
    if model == "rgb" or not (model or any(stored.channel_names)):
        return
    if len(stack) == 1 and config.channels != 3:
        reason = "its 3 planes are not marked as RGB, so they may be one image or three."
        remedy = "Pass --channels 3 if they are one. If they are three, save them along z or t."
        raise InputError(str(stack), reason, remedy)
    check_not_mixed(str(stack), config)


def stack_shape(stack: Stack, config: PyramidsConfig) -> ImageShape:
    _check_layout(stack)
    channels, height, width = _channels_first(np.broadcast_to(0, stack.shape[1:]), stack).shape
    if height * width > config.max_pixels:
        reason = f"its images are {width}x{height}, over {config.max_pixels:,} pixels."
        raise InputError(str(stack), reason, "If you trust the file, raise --max_pixels.")
    if channels == 3:
        _check_three_channels(stack, config)
    blank = np.broadcast_to(np.uint8(0), stack.shape[1:])
    channels, height, width = _shown(blank, stack, config).shape
    return ImageShape(channels, width, height)


def _usages(
    rows: Iterable[NDArray[Any]], stack: Stack, config: PyramidsConfig
) -> Iterator[Usage | None]:
    for row in rows:
        # A row with NaN is a reject of its own, when it is converted.
        with contextlib.suppress(InputError):
            yield row_planes(row, stack, str(stack), config, [])[1]


def check_scale_early(stack: Stack, config: PyramidsConfig) -> None:
    """If the first row is on another scale, judges the whole stack before anything is written."""
    usages = list(_usages(stack.rows([0]), stack, config))
    try:
        check_usage(usages, str(stack))
    except InputError:
        usages = []
        # After damage, the rows that can be read are judged when they have been converted.
        with contextlib.suppress(InputError):
            usages = list(_usages((row for slab in stack.slabs() for row in slab), stack, config))
    check_usage(usages, str(stack))
