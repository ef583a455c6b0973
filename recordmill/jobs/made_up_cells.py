"""Made-up micrographs of cells, for the demos of several jobs."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

_STAINS = np.array([[238, 226, 232], [214, 130, 176], [84, 52, 140]], np.uint8)


def cell_ellipses(width: int, height: int, rng: np.random.Generator) -> Iterator[Any]:
    """Yields the class, the centre and the radii of each cell, and of its nucleus."""
    for x, y, across, down in rng.uniform([0, 0, 0.04, 0.04], [1, 1, 0.11, 0.11], (14, 4)):
        for label, scale in ((1, width), (2, 0.4 * width)):
            yield label, np.array([x * width, y * height]), np.array([across, down]) * scale


def make_cells(width: int, height: int, seed: int) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Returns an RGB image and its mask: 0 for background, 1 for a cell, 2 for its nucleus."""
    rng = np.random.default_rng(seed)
    mask = Image.new("L", (width, height))
    draw = ImageDraw.Draw(mask)
    for label, centre, radii in cell_ellipses(width, height, rng):
        draw.ellipse([*(centre - radii), *(centre + radii)], label)
    stained = Image.fromarray(_STAINS[np.asarray(mask)]).filter(
        ImageFilter.GaussianBlur(width / 200)
    )
    noise = rng.integers(-12, 13, (height, width, 1), np.int16)
    return (np.asarray(stained) + noise).clip(0, 255).astype(np.uint8), np.asarray(mask)
