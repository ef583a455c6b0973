"""Labels for the GAN loaders, which take float32 alone. No integer may be rounded on the way."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError

FIRST_ROUNDED_INTEGER = 2**24 + 1
# From here on a float64 may be an integer that was rounded already.
_FLOAT64_LIMIT = 2**53
# Any float beyond the largest id is a measurement, although it has no fraction.
_ID_LIMIT = 2**64


def _refusal(integer: int, column: str, path: str, remedy: str) -> InputError:
    reason = f"{column} has the whole number {integer}, which float32 labels cannot hold exactly."
    return InputError(path, reason, remedy)


def check_integers(integers: Iterable[int], column: str, path: str, remedy: str) -> None:
    for integer in integers:
        size = abs(integer)
        if size >= FIRST_ROUNDED_INTEGER and (size > _ID_LIMIT or int(np.float32(size)) != size):
            raise _refusal(integer, column, path, remedy)


def as_float32(table: NDArray[Any], path: str) -> NDArray[np.float32]:
    """For a 2-D array of finite numbers. A column without fractions is taken for integers."""
    remedy = "Scale or leave out that column. If rounding does no harm, save it as float32 .npy."
    with np.errstate(over="ignore"):
        labels = table.astype(np.float32)
    if np.can_cast(table.dtype, np.float32):
        return labels
    is_large = (np.abs(labels) >= FIRST_ROUNDED_INTEGER - 1).any(axis=0)
    for at in np.flatnonzero(is_large):
        column, name = table[:, at], f"column {at + 1}"
        if np.isinf(labels[:, at]).any():
            raise InputError(path, f"{name} has a value that float32 cannot hold.", "Scale it.")
        if table.dtype.kind == "f":
            largest = int(np.abs(column).max())
            if (column % 1).any() or largest > _ID_LIMIT:
                continue
            if largest >= _FLOAT64_LIMIT:
                raise _refusal(largest, name, path, remedy)
        check_integers(map(int, column.tolist()), name, path, remedy)
    return labels
