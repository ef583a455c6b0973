"""Telling a picture's foreground from its background."""

import numpy as np
from numpy.typing import NDArray

# Otsu's rule splits even an empty slide in two, but then the halves hardly differ.
LEAST_CONTRAST = 5


def otsu(values: NDArray[np.uint8]) -> tuple[int, float]:
    """Returns the threshold, which is the lower class's last value, and the classes' distance."""
    counts = np.bincount(values.ravel(), minlength=256).astype(float)
    below, sums = counts.cumsum(), (counts * np.arange(256)).cumsum()
    above = below[-1] - below
    distance = (sums[-1] - sums) / np.maximum(above, 1) - sums / np.maximum(below, 1)
    threshold = int(np.argmax(below * above * distance**2))
    return threshold, float(distance[threshold]) * bool(below[threshold] * above[threshold])
