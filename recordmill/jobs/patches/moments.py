"""The mean, the deviation and the range of values that come in pieces."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# As float64, so many stay in a core's cache.
PIECE_VALUES = 1 << 15
_ONES = np.ones(PIECE_VALUES)


class Moments:
    """For each channel, over its finite values. Pieces are merged as Chan, Golub and LeVeque do."""

    def __init__(self, channels: int) -> None:
        self.rows = np.zeros((5, channels))
        """The count, the mean, the sum of squared deviations, the least and the greatest."""
        self.rows[3:] = [[np.inf], [-np.inf]]

    def merge(self, other: Any, channels: slice = slice(None)) -> None:
        count, mean, squares, least, most = self.rows[:, channels]
        share, step = other[0] / np.maximum(count + other[0], 1), other[1] - mean
        squares += other[2] + step**2 * count * share
        mean += step * share
        count += other[0]
        np.minimum(least, other[3], out=least)
        np.maximum(most, other[4], out=most)

    def add(self, planes: NDArray[Any], channels: slice = slice(None)) -> None:
        """Takes (channels, voxels)."""
        least, most = planes.min(axis=1), planes.max(axis=1)
        if planes.dtype.kind == "f" and not np.isfinite([least, most]).all():
            for at, plane in enumerate(planes):
                finite = plane[np.isfinite(plane)]
                if len(finite):
                    self.add(finite[None], slice(at, at + 1))
            return
        count, step = planes.shape[1], max(PIECE_VALUES // len(planes), 1)
        # Sums of small whole numbers are exact. Others are taken near 0, where they lose least.
        is_exact = planes.dtype.kind != "f" and planes.itemsize <= 2
        shift = np.zeros(len(planes)) if is_exact else planes[:, 0].astype(np.float64)
        sums, squares = np.zeros((2, len(planes)))
        for start in range(0, count, step):
            piece = planes[:, start : start + step].astype(np.float64)
            if not is_exact:
                piece -= shift[:, None]
            sums += piece @ _ONES[: piece.shape[1]]
            squares += (piece[:, None] @ piece[:, :, None]).ravel()
        deviations = np.maximum(squares - sums**2 / count, 0)
        self.merge((count, shift + sums / count, deviations, least, most), channels)
