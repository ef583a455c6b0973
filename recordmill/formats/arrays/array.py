"""Any array, with its axes as z, y, x and channel."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import UsageError
from recordmill.formats.arrays.axes import AXES, customary_axes
from recordmill.formats.arrays.stored import Stored


def as_xyz(affine: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns `Array.affine` as NIfTI has it: 4 x 4, from x, y, z and 1."""
    return np.vstack([affine[:3, [2, 1, 0, 3]], (0, 0, 0, 1)])


class Array:
    """A volume or an image in any format that recordmill reads. `open_array` makes one."""

    def __init__(self, stored: Stored, axes: str) -> None:
        self.stored = stored
        # Of two axes with one letter, one has length 1.
        by_size = sorted(range(len(axes)), key=lambda at: stored.shape[at])
        self._places = {axes[at]: at for at in by_size if axes[at] in AXES}
        self._flipped: set[str] = set()

        # What the header says of an axis follows it, if it is given another name.
        own = customary_axes(stored, "zyx")
        named = {axis: own[at] for axis, at in self._places.items() if own[at] in "zyx"}
        self._names_in_header = {axis: named.get(axis, axis) for axis in "zyx"}
        self._names_unturned = {axis: axis for axis in "zyx"}

    def _by_axis(self, values: Sequence[int]) -> tuple[int, ...]:
        return tuple(values[self._places[axis]] if axis in self._places else 1 for axis in AXES)

    @property
    def axes(self) -> str:
        """Always "zyxc". An axis that the file lacks has length 1."""
        return AXES

    @property
    def shape(self) -> tuple[int, ...]:
        return self._by_axis(self.stored.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stored.dtype

    @property
    def chunks(self) -> tuple[int, ...]:
        """The least that a read decodes."""
        return tuple(map(min, self._by_axis(self.stored.chunks), self.shape))

    @property
    def spacing(self) -> tuple[float, ...]:
        """A voxel's size along z, y and x, in `unit`. NaN where the file does not say."""
        sizes = self.stored.spacing.sizes
        return tuple(sizes.get(self._names_in_header[axis], math.nan) for axis in "zyx")

    @property
    def unit(self) -> str:
        """Such as mm, um, nm or angstrom. Empty if the file does not say."""
        return self.stored.spacing.unit

    @property
    def channel_names(self) -> tuple[str, ...]:
        """Empty if the file has none."""
        names = tuple(self.stored.channel_names)
        return names if len(names) == self.shape[3] and any(names) else ()

    @property
    def segment_names(self) -> tuple[str, ...]:
        """Those in the file of a mask that names its segments."""
        return tuple(self.stored.segment_names or ())

    @property
    def affine(self) -> NDArray[np.float64] | None:
        """A 3 x 4 matrix from a voxel's z, y, x and 1 to its position's x, y and z, in `unit`.

        It is None if the header does not place the array, and has NaN for an unknown position.
        """
        stored, spacing = self.stored, self.stored.spacing
        affine = np.zeros((3, 4))
        if stored.affine is not None:
            columns = ["xyz".index(self._names_in_header[axis]) for axis in "zyx"]
            affine = stored.affine[:3, [*columns, 3]]
        elif spacing.origin is not None:
            for column, axis in enumerate("zyx"):
                name, row = self._names_in_header[axis], "xyz".index(self._names_unturned[axis])
                size = spacing.sizes.get(name, 1)
                affine[row, column] = -size if name in spacing.descending else size
                affine[row, 3] = spacing.origin.get(name, math.nan)
        else:
            return None
        for column, axis in enumerate("zyx"):
            if axis in self._flipped:
                affine[:, 3] += affine[:, column] * (self.shape[column] - 1)
                affine[:, column] *= -1
        return affine

    def turned(self, order: str, flipped: str = "") -> "Array":
        """Returns a view whose z, y and x are the axes that `order` names.

        `flipped` names those axes of the view that run backwards.
        """
        view, old_names = copy.copy(self), dict(zip(AXES, order + "c", strict=True))
        view._places = {
            new: self._places[old] for new, old in old_names.items() if old in self._places
        }
        view._names_in_header = {new: self._names_in_header[old_names[new]] for new in "zyx"}
        view._names_unturned = {new: self._names_unturned[old_names[new]] for new in "zyx"}
        view._flipped = {new for new in "zyx" if old_names[new] in self._flipped} ^ set(flipped)
        return view

    @property
    def turn(self) -> tuple[str, str]:
        """The arguments of `turned` that make this view of the array as it was opened."""
        return "".join(map(self._names_unturned.__getitem__, "zyx")), "".join(sorted(self._flipped))

    def unturned(self) -> "Array":
        order, flipped = self.turn
        return self.turned("zyx", flipped).turned("".join("zyx"[order.index(e)] for e in "zyx"))

    def read(self, start: Sequence[int] = (), stop: Sequence[int] = ()) -> NDArray[Any]:
        """Returns a box as (z, y, x, c). Its corners are z, y, x, and may name channels too."""
        shape = self.shape
        start, stop = (*start, *[0] * (4 - len(start))), (*stop, *shape[len(stop) :])
        if not all(0 <= a < b <= size for a, b, size in zip(start, stop, shape, strict=True)):
            raise UsageError(f"{self}: the box from {start} to {stop} is not within {shape}.")
        region = [slice(0, 1)] * len(self.stored.shape)
        for axis, at in self._places.items():
            low, high = int(start[AXES.index(axis)]), int(stop[AXES.index(axis)])
            if axis in self._flipped:
                low, high = self.stored.shape[at] - high, self.stored.shape[at] - low
            region[at] = slice(low, high)
        order = [self._places[axis] for axis in AXES if axis in self._places]
        order += [at for at in range(len(region)) if at not in order]
        values = self.stored.read(tuple(region)).transpose(order).reshape(np.subtract(stop, start))
        return np.flip(values, tuple(AXES.index(axis) for axis in self._flipped))

    def __str__(self) -> str:
        return str(self.stored)

    def __repr__(self) -> str:
        return f"Array({str(self)!r}, {self.dtype}, shape {self.shape})"
