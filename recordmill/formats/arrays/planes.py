"""Volumes that are decoded a plane at a time."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.formats.arrays.spacing import Spacing
from recordmill.formats.arrays.stored import Region, Stored, region_shape


@dataclass(kw_only=True, eq=False)
class Planes(Stored):
    """Its axes are z, y, x and channel."""

    @abc.abstractmethod
    def plane(self, z: int) -> NDArray[Any]:
        """Returns (y, x, channel)."""

    def read(self, region: Region) -> NDArray[Any]:
        values = np.empty(region_shape(region), self.dtype)
        for into, z in zip(values, range(region[0].start, region[0].stop), strict=True):
            into[...] = self.plane(z)[region[1:]]
        return values


def plane_fields(shape: Sequence[int]) -> dict[str, Any]:
    """Returns the fields of `Planes` that follow from its shape."""
    return {"shape": tuple(shape), "chunks": (1, *shape[1:]), "axes": "zyxc"}


def body_fields(affine: NDArray[np.float64], unit: str = "mm") -> dict[str, Any]:
    """Returns the fields of `Stored` that follow from its affine."""
    sizes = np.linalg.norm(affine[:3, :3], axis=0).tolist()
    # Directions are stated to a few digits, which would show in the last ones of a size.
    stated = ((axis, float(f"{size:.7g}"), unit) for axis, size in zip("xyz", sizes, strict=True))
    return {"affine": affine, "spacing": Spacing.of(stated)}
