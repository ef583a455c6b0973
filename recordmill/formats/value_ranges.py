"""Values of any type on the scale of 0 to 255, and the range that they were found to have."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Bounds = tuple[float, float]

# Cameras have an even number of bits.
_USUAL_HIGHS = (255, 1023, 4095, 16383, 65535)


class FoundRange(NamedTuple):
    """Whole numbers stay ints."""

    least: float
    most: float

    @classmethod
    def of(cls, values: NDArray[Any]) -> "FoundRange":
        return cls(values.min().item(), values.max().item())

    @classmethod
    def over(cls, ranges: Iterable["FoundRange"]) -> "FoundRange":
        leasts, mosts = zip(*ranges, strict=True)
        return cls(min(leasts), max(mosts))

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.least) and math.isfinite(self.most)

    def __str__(self) -> str:
        return f"{_spelt(self.least)} to {_spelt(self.most)}"

    def remedy(self) -> str:
        """Offers the range that was found, after the usual one that holds it, if any."""
        usual = [1] if isinstance(self.most, float) else []
        highs = [high for high in (*usual, *_USUAL_HIGHS) if self.least >= 0 and self.most <= high]
        examples = [f"0,{high}" for high in highs[:1]]
        if self.least < self.most:
            examples.append(f"{_spelt(self.least)},{_spelt(self.most)}")
        # A value that starts with a minus sign would be taken for a flag.
        flags = [f"--value_range{'=' if each[0] == '-' else ' '}{each}" for each in examples]
        offer = " or ".join(dict.fromkeys(flags)) or "--value_range LOW,HIGH"
        return f"Say which values become 0 and 255, as with {offer}."


def _spelt(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.6g}"


def on_byte_scale(values: NDArray[Any], bounds: Bounds) -> NDArray[np.float32]:
    """Maps the bounds to 0 and 255, and clips. The result is still to be rounded."""
    low, high = bounds
    # float32 has 24 bits, too few for a narrow range of large values.
    exact: Any = np.float32 if values.itemsize <= 2 else np.float64
    with np.errstate(over="ignore"):
        scaled = (values.astype(exact) - exact(low)) * exact(255 / (high - low))
    return np.asarray(scaled.clip(0, 255), np.float32)


def opaque_value(dtype: np.dtype[Any], bits: int) -> int:
    """Returns the alpha of a pixel without transparency."""
    return 1 if dtype.kind == "f" else min(2 ** max(bits, 8) - 1, int(np.iinfo(dtype).max))


def is_translucent(alpha: NDArray[Any], opaque: int) -> bool:
    """Tells whether most pixels are neither clear nor opaque, as in a channel of data."""
    return 2 * int(np.count_nonzero((alpha != 0) & (alpha != opaque))) > alpha.size
