"""What GANSim derives from a model: its smaller levels, probability maps and wells."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from recordmill.jobs.levels import corners, stored
from recordmill.schemas.pyramids import level_sides

# Of mud, channel and levee. Only storing rounds the levee to 128.
VALUES = (0, 255, 127.5)
_MUD_AT_MOST = 0.4
_MOST_WELLS = 20


def has_code(cells: NDArray[Any], code: int) -> NDArray[np.bool_]:
    """NumPy would round a large code to the cells' own type of float before comparing."""
    return np.asarray(cells == (np.array([code], np.float64) if cells.dtype.kind == "f" else code))


def facies_values(codes: NDArray[Any], meanings: tuple[int, int, int]) -> NDArray[np.float32]:
    return np.select([has_code(codes, code) for code in meanings], VALUES).astype(np.float32)


def mode_levels(values: NDArray[np.float32]) -> Iterator[NDArray[np.uint8]]:
    """Each level has the most frequent value of each 2 x 2 block above, and of a tie the least."""
    level, rising = stored(values), stored(np.sort(VALUES))
    yield level
    for _ in level_sides(level.shape[-1])[1:]:
        votes = [
            sum((corner == value).view(np.uint8) for corner in corners(level)) for value in rising
        ]
        level = rising[np.argmax(votes, axis=0)]
        yield level


def probability_map(values: NDArray[np.float32], number: int) -> NDArray[np.float16]:
    """Blurs one model with a Gaussian whose width and variance are both 13 + 2 * number."""
    width = 13 + 2 * number
    weights = np.exp(-np.square(np.arange(width) - width // 2) / (2 * width))
    blurred = values.astype(np.float64) / 255
    outside = blurred.mean()
    for axis in (0, 1):
        blurred = ndimage.correlate1d(
            blurred, weights / weights.sum(), axis, mode="constant", cval=outside
        )
    return np.asarray(blurred.clip(0, 1), "<f2")


def draw_wells(probabilities: NDArray[np.float16], rng: np.random.Generator) -> NDArray[np.uint8]:
    """Wells follow the map and not the model, so one may contradict the model."""
    flat = probabilities.astype(np.float32).ravel()
    cells = rng.integers(0, flat.size, rng.integers(1, _MOST_WELLS + 1))
    chances = (flat[cells] - flat.min()) / (np.ptp(flat) or 1)
    wells = np.zeros(flat.size, np.uint8)
    wells[cells] = 1 + ((chances > _MUD_AT_MOST) & (rng.random(len(cells)) < chances))
    return wells.reshape(probabilities.shape)
