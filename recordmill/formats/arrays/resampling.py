"""Resampling a volume box by box, with the grid and the orders of nnU-Net.

The old and the new grid fill the same space, edge to edge. An axis is resampled on its own, as a
sparse matrix. A voxel's sum has the same terms in any box, so boxes meet without a seam.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.formats.boxes import Box, Zyx, zyx

Read = Callable[[Box], NDArray[Any]]
"""Returns a box as (z, y, x, channel)."""

NEAREST, LINEAR, CUBIC = 0, 1, 3
# An axis is much coarser than another from this ratio of their spacings on.
ANISOTROPY = 3
# A cubic spline through the samples weighs each about 0.27 times as much as the one before. Those
# beyond this distance have less than 0.0001 of the weight.
_CUBIC_REACH = 8
_POLE = math.sqrt(3) - 2
_VOTES_AT_ONCE = 1 << 18
# Enough to decide a tie, and far less than any true lead.
_TIE_BREAK = 1e-9


def _cardinal_spline(distances: NDArray[np.float64]) -> NDArray[np.float64]:
    """The cubic spline that is 1 at 0, and 0 at every other whole number."""
    weights = np.zeros_like(distances)
    for step in -1, 0, 1, 2:
        knots = np.floor(distances) + step
        away = np.abs(distances - knots)
        b_spline = ((2 - away).clip(0) ** 3 - 4 * (1 - away).clip(0) ** 3) / 6
        weights += b_spline * math.sqrt(3) * _POLE ** np.abs(knots).astype(int)
    return weights


def coarse_axis(old_spacing: Sequence[float], new_spacing: Sequence[float]) -> int | None:
    """Returns the one axis that is much coarser than the others, before or else after."""
    for spacing in old_spacing, new_spacing:
        if max(spacing) > ANISOTROPY * min(spacing):
            coarsest = [at for at, size in enumerate(spacing) if size == max(spacing)]
            return coarsest[0] if len(coarsest) == 1 else None
    return None


@dataclass(frozen=True)
class Resampling:
    old_shape: Zyx
    new_shape: Zyx
    coarse_axis: int | None
    """Along this one, each new plane is the nearest old one."""
    within: Box
    """The old voxels that may be used. Beyond them, those at the edge repeat."""

    @classmethod
    def to_spacing(cls, shape: Zyx, old: Sequence[float], new: Sequence[float]) -> "Resampling":
        """The spacings are of the last two axes, or of all three."""
        ratios = [1.0] * (3 - len(new)) + [a / b for a, b in zip(old, new, strict=True)]
        sides = (max(round(ratio * side), 1) for ratio, side in zip(ratios, shape, strict=True))
        axis = coarse_axis(old, new) if len(new) == 3 else None
        return cls(shape, zyx(sides), axis, Box.whole(shape))

    @property
    def scales(self) -> NDArray[np.float64]:
        """How many old voxels long a new one is."""
        return np.divide(self.old_shape, self.new_shape)

    @property
    def matrix(self) -> NDArray[np.float64]:
        """4 x 4, from a new voxel's z, y, x and 1 to its place among the old ones."""
        matrix = np.diag([*self.scales, 1])
        matrix[:3, 3] = (self.scales - 1) / 2
        return matrix

    def taps(self, axis: int, box: Box, order: int) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """Returns, for each of the box's places along an axis, old places and their weights."""
        places = self.scales[axis] * (np.arange(box.start[axis], box.stop[axis]) + 0.5) - 0.5
        if order == NEAREST or axis == self.coarse_axis or self.scales[axis] == 1:
            taps = np.floor(places + 0.5)[:, None]
            weights = np.ones_like(taps)
        else:
            reach = 1 if order == LINEAR else _CUBIC_REACH
            taps = np.floor(places)[:, None] + np.arange(1 - reach, 1 + reach)
            distances = np.abs(places[:, None] - taps)
            weights = 1 - distances if order == LINEAR else _cardinal_spline(distances)
            weights /= weights.sum(axis=1, keepdims=True)
        first, stop = self.within.start[axis], self.within.stop[axis]
        return taps.clip(first, stop - 1).astype(np.intp), weights

    def _needed(self, box: Box, order: int) -> tuple[Box, list[Any], list[Any]]:
        """Returns the old box, and for each axis the taps within it and their weights."""
        taps, weights = zip(*(self.taps(axis, box, order) for axis in range(3)), strict=True)
        old = Box(zyx(each.min() for each in taps), zyx(each.max() + 1 for each in taps))
        return old, [each - at for each, at in zip(taps, old.start, strict=True)], list(weights)

    def image(self, read: Read, box: Box, order: int = CUBIC) -> NDArray[np.float32]:
        """A cubic result may overshoot the old values."""
        old, taps, weights = self._needed(box, order)
        values = read(old)
        # What shrinks most comes first, which leaves the least work for the other axes.
        for axis in np.argsort(-self.scales, kind="stable").tolist():
            if self.scales[axis] != 1:
                values = _weighted(values, axis, taps[axis], weights[axis])
        return values.astype(np.float32, copy=False)

    def labels(self, read: Read, box: Box) -> NDArray[Any]:
        """Each class is interpolated linearly, and the highest wins. A tie goes to the nearest."""
        old, taps, weights = self._needed(box, LINEAR)
        values = read(old)
        nearest = [self.taps(axis, box, NEAREST)[0][:, 0] - old.start[axis] for axis in range(3)]
        labels = _picked(values, nearest)
        for channel in range(values.shape[3]):
            own, into = values[..., channel], labels[..., channel]
            # Elsewhere all the old voxels around a new one have one class.
            is_mixed = _picked(_near_a_border(own), [each[:, 0] for each in taps])
            mixed = np.flatnonzero(is_mixed)
            for start in range(0, len(mixed), _VOTES_AT_ONCE):
                voxels = np.unravel_index(mixed[start : start + _VOTES_AT_ONCE], into.shape)
                into[voxels] = _vote(own, voxels, taps, weights, into[voxels])
        return labels


def _weighted(
    values: NDArray[Any], axis: int, taps: NDArray[np.intp], weights: NDArray[np.float64]
) -> NDArray[Any]:
    from scipy import sparse

    if taps.shape[1] == 1:
        return values.take(taps[:, 0], axis)
    starts = np.arange(0, taps.size + 1, taps.shape[1])
    parts = weights.astype(np.float32).ravel(), taps.ravel(), starts
    matrix = sparse.csr_array(parts, shape=(len(taps), values.shape[axis]))
    shape = (*values.shape[:axis], len(taps), *values.shape[axis + 1 :])
    result = np.empty(shape, np.float32)
    # Plane by plane, so that the values stay in the processor's cache.
    across = 1 if axis == 0 else 0
    olds, news = (np.moveaxis(each, (across, axis), (0, 1)) for each in (values, result))
    for old, new in zip(olds, news, strict=True):
        rows = np.ascontiguousarray(old, np.float32).reshape(len(old), -1)
        new[...] = (matrix @ rows).reshape(new.shape)
    return result


def _picked(values: NDArray[Any], places: Sequence[NDArray[np.intp]]) -> NDArray[Any]:
    for axis in 2, 1, 0:
        values = values.take(places[axis], axis)
    return values


def _near_a_border(labels: NDArray[Any]) -> NDArray[np.bool_]:
    """Marks the voxels that are the first corner of a cell of eight with more than one class."""
    is_mixed = np.zeros(labels.shape, bool)
    for axis in range(3):
        marks, own = np.moveaxis(is_mixed, axis, 0), np.moveaxis(labels, axis, 0)
        marks[:-1] |= marks[1:] | (own[1:] != own[:-1])
    return is_mixed


def _vote(
    labels: NDArray[Any],
    voxels: Sequence[NDArray[np.intp]],
    taps: Sequence[NDArray[np.intp]],
    weights: Sequence[NDArray[np.float64]],
    nearest: NDArray[Any],
) -> NDArray[Any]:
    choices = [
        list(zip(own_taps[at].T, own_weights[at].T, strict=True))
        for at, own_taps, own_weights in zip(voxels, taps, weights, strict=True)
    ]
    corners = list(itertools.product(*choices))
    classes = np.array([labels[z, y, x] for (z, _), (y, _), (x, _) in corners])
    shares = np.array([z * y * x for (_, z), (_, y), (_, x) in corners])
    scores = np.array([((classes == each) * shares).sum(axis=0) for each in classes])
    scores += (classes == nearest) * _TIE_BREAK
    is_best = scores >= scores.max(axis=0) - _TIE_BREAK / 2
    return np.asarray(np.where(is_best, classes, classes.max()).min(axis=0))
