"""A pyramid's levels and their files."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.dataset.layout import Series
from recordmill.formats.tfrecord.arrays import wrappings
from recordmill.formats.tfrecord.framing import FOOTER
from recordmill.schemas.pyramids import level_sides

# Past this, upstream's float32 loses bits, and we must lose the same ones.
_LAST_EXACT_LOD = 8
_LAST_16_BIT_LOD = 4

GLOBS = ("*.tfrecords", "*.labels")


def level_series(prefix: str, resolution: int) -> list[Series]:
    """Returns a file for each level of detail, the largest first."""
    return [
        Series(f"{prefix}r{side.bit_length() - 1:02}", ".tfrecords")
        for side in level_sides(resolution)
    ]


def frame_bytes(channels: int, side: int, sample_bytes: int = 1) -> int:
    size = channels * side**2 * sample_bytes
    return size + sum(map(len, wrappings((channels, side, side), size)[0])) + FOOTER.size


def corners(images: NDArray[Any]) -> list[NDArray[Any]]:
    """Returns the top left, top right, bottom left and bottom right of every 2 x 2 block."""
    return [images[..., row::2, column::2] for row in (0, 1) for column in (0, 1)]


def stored(values: NDArray[Any]) -> NDArray[np.uint8]:
    return np.asarray(np.rint(values).clip(0, 255), np.uint8)


def mean_levels(images: NDArray[Any]) -> Iterator[NDArray[np.uint8]]:
    """Yields (N, C, side, side) at each level, the largest first.

    Each is the 2 x 2 mean of the unrounded level above, rounded half to even. For uint8 that is
    done on whole sums, which gives float32's very result several times as fast.
    """
    is_whole = images.dtype == np.uint8
    yield images if is_whole else stored(images)
    values = images
    for lod in range(1, len(level_sides(images.shape[-1]))):
        if is_whole and lod <= _LAST_EXACT_LOD:
            wide = np.uint16 if lod <= _LAST_16_BIT_LOD else np.uint32
            rows = np.add(values[..., 0::2, :], values[..., 1::2, :], dtype=wide)
            values = rows[..., 0::2] + rows[..., 1::2]
            rounded = values >> 2 * lod
            rounded &= 1
            rounded += values
            rounded += (1 << 2 * lod - 1) - 1
            rounded >>= 2 * lod
            yield rounded.astype(np.uint8)
        else:
            if values.dtype == np.uint32:
                values = values.astype(np.float32) / np.float32(4**_LAST_EXACT_LOD)
            top_left, top_right, bottom_left, bottom_right = corners(values)
            values = (top_left + top_right + bottom_left + bottom_right) * np.float32(0.25)
            yield stored(values)
