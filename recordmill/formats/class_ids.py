"""Masks that were saved as floats, as the class ids that they stand for."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError

# Ids that were once stretched over 8 bits and back lie up to this far from their whole numbers.
_MOST_DISTANCE = 0.1
# Values that differ by more than this were different on purpose, as in a mask with soft edges.
_MOST_NOISE = 1e-3
# Less than the least id of a 16-bit mask that was scaled to lie between 0 and 1.
_MOST_NOISE_AT_ZERO = 1e-5
_LARGEST_ID = np.iinfo(np.int32).max
_REMEDY = "Save the mask as whole class ids, and resample it by nearest neighbour."


def whole_ids(
    values: NDArray[Any], path: str, *, ignore_label: int | None = None, step: float = 0
) -> NDArray[Any]:
    """Returns a mask's floats as int32 ids, and any other type as it is.

    NaN becomes `ignore_label`. `step` is the precision to which the file keeps its values, if they
    are scaled integers.
    """
    if values.dtype.kind != "f":
        return values
    is_missing = np.isnan(values)
    if is_missing.any():
        if ignore_label is None or abs(ignore_label) > _LARGEST_ID:
            remedy = "Give those pixels a class, or send them to --ignore_label 255."
            raise InputError(path, "it holds NaN, which is no class id.", remedy)
        values = np.where(is_missing, np.float64(ignore_label), values)

    rounded = np.rint(values)
    largest = float(np.abs(rounded).max(initial=0))
    if largest > _LARGEST_ID:
        reason = f"it holds floats as large as {largest:g}, too large for a class id."
        raise InputError(path, reason, "Save the mask with an integer type.")
    if not np.array_equal(rounded, values):
        _check_nearly_whole(np.unique(values).astype(np.float64), path, abs(step))
    return np.asarray(rounded.astype(np.int32))


def is_marked(values: NDArray[Any], path: str) -> NDArray[np.bool_]:
    """Tells where a mask is not 0, if its other values are all alike to the caller."""
    if values.dtype.kind != "f":
        return np.asarray(values != 0)
    if np.isnan(values).any():
        reason = "it holds NaN, which is neither inside the mask nor outside."
        raise InputError(path, reason, "Save those voxels as 0 or as 1.")
    return np.asarray(np.abs(values) > _MOST_NOISE_AT_ZERO)


def _check_nearly_whole(distinct: NDArray[np.float64], path: str, step: float) -> None:
    """`distinct` are the mask's values, in ascending order."""
    ids = np.rint(distinct)
    allowed_at_zero = min(max(step, _MOST_NOISE_AT_ZERO), _MOST_DISTANCE)
    allowed = np.where(ids == 0, allowed_at_zero, _MOST_DISTANCE)
    fractions = distinct[np.abs(distinct - ids) > allowed]
    if len(fractions):
        example = fractions[len(fractions) // 2]
        reason = f"it holds values such as {example:.6g}, which are no whole class ids."
        raise InputError(path, reason, _REMEDY)

    least_of_same_id = distinct[np.searchsorted(ids, ids)]
    merged = np.flatnonzero(distinct - least_of_same_id > _MOST_NOISE)
    if len(merged):
        low, high = least_of_same_id[merged[0]], distinct[merged[0]]
        reason = f"it holds both {low:.6g} and {high:.6g}, which are not two whole class ids."
        raise InputError(path, reason, _REMEDY)
