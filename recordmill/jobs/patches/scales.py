"""Normalising a channel's values."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Scale(NamedTuple):
    """A value is clipped, less `mean`, and divided by `std`."""

    mean: float = 0
    std: float = 1
    least: float = -math.inf
    most: float = math.inf


def normalised(values: NDArray[Any], scales: Sequence[Scale]) -> NDArray[Any]:
    """Changes these floats in place. Their last axis is the channels."""
    for at, scale in enumerate(scales):
        if scale != Scale():
            channel = values[..., at]
            np.clip(channel, scale.least, scale.most, out=channel)
            channel -= scale.mean
            # One value throughout becomes 0.
            channel /= scale.std or 1
    return values
