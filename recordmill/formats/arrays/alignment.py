"""Turning arrays by whole axes, so that they lie as another does or as a dataset does."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError
from recordmill.formats.arrays.array import Array
from recordmill.formats.arrays.spacing import converted

Turn = tuple[str, str]
"""The arguments of `Array.turned`."""

NO_TURN = ("zyx", "")
# What makes a picture upright, by its EXIF orientation.
EXIF_TURNS = {
    1: NO_TURN,
    2: ("zyx", "x"),
    3: ("zyx", "yx"),
    4: ("zyx", "y"),
    5: ("zxy", ""),
    6: ("zxy", "x"),
    7: ("zxy", "yx"),
    8: ("zxy", "y"),
}
# The directions in which NIfTI's three coordinates grow, and those in which they fall.
_GROWING, _FALLING = "RAS", "LPI"
_TOLERANCE = 1e-3
# Headers disagree on whether a position is a voxel's corner or its centre, which is half of one.
_MOST_SHIFT = 0.51
_UNLESS_WRONG = "If only a header is wrong, pass --no-align_masks."
_RESAMPLE = f"Resample it onto the image's grid. {_UNLESS_WRONG}"


def _directions(affine: NDArray[Any]) -> NDArray[Any]:
    """Returns a column of length 1 for each of z, y and x."""
    return np.asarray(affine[:, :3] / np.linalg.norm(affine[:, :3], axis=0))


def _nearest_turn(own: NDArray[Any], wanted: NDArray[Any]) -> Turn:
    """Both are directions. Returns the turn that brings the first closest to the second."""
    cosines = wanted.T @ own
    orders = itertools.permutations(range(3))
    nearest = max(orders, key=lambda order: float(np.abs(cosines[range(3), order]).sum()))
    order = "".join("zyx"[at] for at in nearest)
    flipped = "".join(axis for at, axis in enumerate("zyx") if cosines[at, nearest[at]] < 0)
    return order, flipped


def _directions_of(orientation: str) -> NDArray[Any]:
    directions = np.zeros((3, 3))
    for column, letter in enumerate(reversed(orientation)):
        if letter in _GROWING:
            directions[_GROWING.index(letter), column] = 1
        else:
            directions[_FALLING.index(letter), column] = -1
    return directions


def orientation_of(array: Array) -> str:
    """Returns where in the body x, y and z point, such as RAS. Empty if the file does not say."""
    affine = array.affine
    if affine is None or array.stored.affine is None:
        return ""
    order, flipped = _nearest_turn(_directions(affine), _directions_of(_GROWING))
    letters = {}
    for at, (axis, own) in enumerate(zip("xyz", reversed(order), strict=True)):
        letters[own] = _FALLING[at] if axis in flipped else _GROWING[at]
    return "".join(letters[axis] for axis in "xyz")


def turn_into(array: Array, orientation: str) -> Turn:
    """The array must have an orientation of its own."""
    return _nearest_turn(_directions_of(orientation_of(array)), _directions_of(orientation))


def _listed(values: Sequence[float], unit: str) -> str:
    return ", ".join(f"{value + 0:g}" for value in values) + f" {unit}".rstrip()


def _comparable_affines(other: Array, image: Array) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """Returns both in the image's unit, or None if the headers do not relate the two."""
    own, wanted = other.affine, image.affine
    if own is None or wanted is None:
        return None
    own = own * converted(1, other.unit, image.unit)
    in_body = [each.stored.affine is not None for each in (other, image)]
    for array, affine, theirs in (other, own, wanted), (image, wanted, own):
        has_size = array.stored.affine is not None or array.stored.spacing.sizes
        # Such is what a writer puts where a format demands numbers, and none were given.
        is_blank = not has_size and not np.nan_to_num(affine[:, 3]).any()
        if is_blank and not np.allclose(np.linalg.norm(theirs[:, :3], axis=0), 1):
            return None
        if not has_size:
            affine[:, :3] = _directions(affine) * np.linalg.norm(theirs[:, :3], axis=0)
    if in_body[0] == in_body[1]:
        return own, wanted

    # One format has no directions, and converters differ on the signs of its origin.
    plain, anatomical = (wanted, own) if in_body[0] else (own, wanted)
    if not np.nan_to_num(plain[:, 3]).any():
        return None
    plain[:, :3] = anatomical[:, :3]
    plain[:, 3] = np.copysign(plain[:, 3], anatomical[:, 3])
    return own, wanted


def _positions(other: Array, image: Array) -> str:
    own, wanted = other.affine, image.affine
    assert own is not None
    assert wanted is not None
    known = [at for at in range(3) if not math.isnan(own[at, 3] + wanted[at, 3])]
    axes = ", ".join("xyz"[at] for at in known)
    return (
        f"its first voxel lies at {axes} = {_listed(own[known, 3].tolist(), other.unit)}, but that "
        f"of {image} at {_listed(wanted[known, 3].tolist(), image.unit)}"
    )


def _shift_in_voxels(own: NDArray[Any], wanted: NDArray[Any], shape: Sequence[int]) -> float:
    """Returns how far a corner lies from the image's, at most, along any axis."""
    corners = np.array(list(itertools.product(*((0, size - 1) for size in shape[:3]), [1])))
    distances = np.nan_to_num(own - wanted) @ corners.T
    return float(np.abs(np.linalg.lstsq(wanted[:, :3], distances, rcond=None)[0]).max())


def require_shape(other: Array, image: Array, elsewhere: str = "") -> None:
    if other.shape[:3] != image.shape[:3]:
        reason = (
            f"its shape is z, y, x = {other.shape[:3]}, but that of {image} is {image.shape[:3]}"
            f"{elsewhere}."
        )
        raise InputError(str(other), reason, "Export it at the image's size, or check its axes.")


def _require_spacing(other: Array, image: Array) -> None:
    for own, wanted, length in zip(other.spacing, image.spacing, image.shape, strict=False):
        if length > 1 and abs(converted(own, other.unit, image.unit) / wanted - 1) > _TOLERANCE:
            reason = (
                f"its spacing is z, y, x = {_listed(other.spacing, other.unit)}, but that of "
                f"{image} is {_listed(image.spacing, image.unit)}."
            )
            raise InputError(str(other), reason, _RESAMPLE)


def _has_blank_spacing(array: Array) -> bool:
    """NIfTI and Analyze demand a spacing, and have 1 where their writer was given none."""
    stored = array.stored
    is_unplaced = bool(stored.usual_unit) and stored.affine is None and not array.unit
    return is_unplaced and set(stored.spacing.sizes.values()) <= {1}


def aligned(other: Array, image: Array) -> Array:
    """Returns a mask or a further channel as it lies on the image's grid, by both headers.

    It is flipped and transposed as need be. One that lies in any other way is refused, since
    nothing says what the image's voxels outside of it are.
    """
    affines = _comparable_affines(other, image)
    if affines is None:
        require_shape(other, image)
        if not _has_blank_spacing(other) and not _has_blank_spacing(image):
            _require_spacing(other, image)
        return other
    other = other.turned(*_nearest_turn(_directions(affines[0]), _directions(affines[1])))
    own, wanted = _comparable_affines(other, image) or affines
    is_shifted = _shift_in_voxels(own, wanted, (1, 1, 1)) > _MOST_SHIFT
    require_shape(other, image, f", and {_positions(other, image)}" if is_shifted else "")
    _require_spacing(other, image)
    is_long = np.greater(image.shape[:3], 1)
    if np.abs(_directions(own) - _directions(wanted))[:, is_long].max(initial=0) > _TOLERANCE:
        reason = f"its orientation is tilted against that of {image}."
        raise InputError(str(other), reason, _RESAMPLE)
    if is_shifted:
        raise InputError(str(other), f"{_positions(other, image)}.", _RESAMPLE)
    drift = _shift_in_voxels(own, wanted, image.shape)
    if drift > _MOST_SHIFT:
        reason = f"its far corner lies {drift:.1f} voxels from that of {image}."
        raise InputError(str(other), reason, _RESAMPLE)
    return other
