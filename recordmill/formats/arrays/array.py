"""Any array, with its axes as z, y, x and channel."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError, UsageError
from recordmill.formats.arrays.stored import UNNAMED, Stored

AXES = "zyxc"
_EXAMPLES = {2: "yx", 3: "zyx, cyx or yxc", 4: "czyx, zcyx or zyxc", 5: "tczyx"}


def _long_axes(stored: Stored, axes: str) -> str:
    return "".join(axis for axis, size in zip(axes, stored.shape, strict=True) if size != 1)


def _customary(stored: Stored, spatial: str) -> str:
    """Returns the axes of an array without channels that is known to have these, or nothing."""
    way = -1 if stored.is_x_first else 1
    stated = stored.axes or UNNAMED * len(stored.shape)
    if stored.axes.strip(UNNAMED):
        unnamed = _long_axes(stored, stated).count(UNNAMED)
        if "z" not in spatial or "z" in _long_axes(stored, stated) or unnamed != 1:
            return stated
        sizes = zip(stated.replace("z", UNNAMED), stored.shape, strict=True)
        is_time = stored.is_x_first and "z" in stated
        return (
            stated
            if is_time
            else "".join("z" if axis == UNNAMED and size != 1 else axis for axis, size in sizes)
        )
    if len(stated) in (2, len(spatial)):
        return "zyx"[-len(stated) :][::way]
    if len(_long_axes(stored, stated)) == len(spatial) == 2:
        letters = iter(spatial[::way])
        return "".join(UNNAMED if size == 1 else next(letters) for size in stored.shape)
    return stated


def _usable(stored: Stored, axes: str) -> bool:
    long_axes = _long_axes(stored, axes)
    is_plain = set(long_axes) <= set(AXES) and len(set(long_axes)) == len(long_axes)
    return is_plain and {"y", "x"} <= set(axes)


def resolve_axes(stored: Stored, given: str | None, spatial: str, flag: str) -> str:
    """Returns a letter for each stored axis. `spatial` are those that the caller expects."""
    shape = stored.shape
    if len(shape) < 2 or (given and len(given) != len(shape)):
        remedy = f"Give {flag} a letter for each axis." if given else "Give an image or a volume."
        raise InputError(str(stored), f"it has shape {shape}.", remedy)
    if _usable(stored, axes := given or _customary(stored, spatial)):
        return axes
    if "t" in _long_axes(stored, axes):
        reason = f"it has {shape[axes.index('t')]:,} time points: its shape is {shape}, as {axes}."
        remedy = "Save each as a file of its own"
        if "z" not in _long_axes(stored, axes):
            remedy += f", or pass {flag} {axes.replace('z', '?').replace('t', 'z')}".replace(
                "?", "t"
            )
        raise InputError(str(stored), reason, f"{remedy}.")
    if "?" in axes and axes.strip(UNNAMED) and _long_axes(stored, axes).count(UNNAMED) == 1:
        letters = [each for each in "zc" if each not in _long_axes(stored, axes)] or ["c"]
        examples = " or ".join(axes.replace(UNNAMED, each) for each in letters)
    else:
        examples = _EXAMPLES.get(len(shape), "t" * (len(shape) - 4) + "czyx")
    reason = f"it has shape {shape}, and does not say which axis is which."
    raise InputError(
        str(stored), reason, f"Name them in that order with {flag}, such as {examples}."
    )


class Array:
    """A volume or an image in any format that recordmill reads. `open_array` makes one."""

    def __init__(self, stored: Stored, axes: str) -> None:
        self.stored = stored
        # Of two axes with one letter, one has length 1.
        by_size = sorted(range(len(axes)), key=lambda at: stored.shape[at])
        self._places = {axes[at]: at for at in by_size if axes[at] in AXES}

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
        stored = self.stored
        own = _customary(stored, "zyx")
        # A size follows its axis if that is given another name.
        names = (
            own[at] if (at := self._places.get(axis)) is not None and own[at] in "zyx" else axis
            for axis in "zyx"
        )
        return tuple(stored.spacing.sizes.get(name, math.nan) for name in names)

    @property
    def unit(self) -> str:
        """m, cm, mm, um, nm or angstrom. Empty if the file does not say."""
        return self.stored.spacing.unit

    @property
    def channel_names(self) -> tuple[str, ...]:
        """Empty if the file has none."""
        names = tuple(self.stored.channel_names)
        return names if len(names) == self.shape[3] and any(names) else ()

    def read(self, start: Sequence[int] = (), stop: Sequence[int] = ()) -> NDArray[Any]:
        """Returns a box as (z, y, x, c). Its corners are z, y, x, and may name channels too."""
        shape = self.shape
        start, stop = (*start, *[0] * (4 - len(start))), (*stop, *shape[len(stop) :])
        if not all(0 <= a < b <= size for a, b, size in zip(start, stop, shape, strict=True)):
            raise UsageError(f"{self}: the box from {start} to {stop} is not within {shape}.")
        region = [slice(0, 1)] * len(self.stored.shape)
        for axis, at in self._places.items():
            region[at] = slice(int(start[AXES.index(axis)]), int(stop[AXES.index(axis)]))
        order = [self._places[axis] for axis in AXES if axis in self._places]
        order += [at for at in range(len(region)) if at not in order]
        values = self.stored.read(tuple(region)).transpose(order)
        return values.reshape(np.subtract(stop, start))

    def __str__(self) -> str:
        return str(self.stored)

    def __repr__(self) -> str:
        return f"Array({str(self)!r}, {self.dtype}, shape {self.shape})"
