"""A quick histogram of an array of bytes."""

import numpy as np
from numpy.typing import NDArray


def count_values(values: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Returns how often each of the 256 values occurs."""
    flat = values.ravel()
    even = len(flat) // 2 * 2
    # Two voxels at a time, since bincount first widens every element to 64 bits.
    pairs = np.bincount(flat[:even].view(np.uint16), minlength=1 << 16).reshape(256, 256)
    counts: NDArray[np.int64] = pairs.sum(axis=0) + pairs.sum(axis=1)
    counts[flat[even:]] += 1
    return counts
