"""The spacings of a dataset's sources: how they spread, and one to resample them to."""

import warnings
from collections.abc import Sequence

import numpy as np

from recordmill.formats.arrays.resampling import ANISOTROPY
from recordmill.schemas.manifest import Row

# From this ratio on, a network would see one organ at plainly different sizes.
_MUCH = 1.5


def auto_spacing(grids: Sequence[tuple[Sequence[float], Sequence[int]]]) -> tuple[float, ...]:
    """nnU-Net's rule, from each source's spacing and shape.

    It is the median. Where that leaves few and thick slices, those get the 10th percentile.
    """
    spacings, shapes = (np.array(each) for each in zip(*grids, strict=True))
    spacing, shape = np.median(spacings, axis=0), np.median(shapes, axis=0)
    axis = int(spacing.argmax())
    in_plane = np.delete(spacing, axis).max()
    are_thick = spacing[axis] > ANISOTROPY * in_plane
    are_few = ANISOTROPY * shape[axis] < np.delete(shape, axis).min()
    if are_thick and are_few:
        spacing[axis] = max(np.percentile(spacings[:, axis], 10), in_plane)
    return tuple(float(f"{size:.7g}") for size in spacing)


def spread_rows(spacings: Sequence[Sequence[float]]) -> list[Row]:
    """Takes z, y and x of each source, with NaN where it does not say."""
    with warnings.catch_warnings(action="ignore"):
        spreads = np.nanpercentile(spacings, (0, 50, 100), axis=0).T.tolist()
    return [
        {"axis": axis, "least": least, "median": median, "most": most}
        for axis, (least, median, most) in zip("zyx", spreads, strict=True)
        if least > 0
    ]


def unlike_spacings(rows: Sequence[Row], axes: str, unit: str) -> str:
    """Returns a note, if the spacings differ much along any of these axes."""
    spans = [
        f"{row['least']:g} to {row['most']:g} {unit}".rstrip() + f" along {row['axis']}"
        for row in rows
        if str(row["axis"]) in axes and float(row["most"]) >= _MUCH * float(row["least"])
    ]
    if not spans:
        return ""
    return (
        f"The sources' spacings differ much: {', '.join(spans)}. So patches of one size cover "
        "unlike extents. To resample them, pass --spacing auto."
    )
