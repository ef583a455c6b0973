"""An array on the grid of another, wherever the two lie in space."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.formats.arrays.array import Array, as_xyz
from recordmill.formats.arrays.spacing import Spacing, converted
from recordmill.formats.arrays.stored import Region, Stored, region_shape
from recordmill.storage import FileInfo

# In voxels of the array that is moved.
_MOST_OVERHANG = 1
_GRID_TOLERANCE = 0.01
_CHUNK_SIDE = 64
_RESAMPLED = "Sources whose mask or further channel was resampled from a grid of its own."


def _corners(matrix: NDArray[np.float64], region: Region) -> NDArray[np.float64]:
    ends = [(each.start, each.stop - 1) for each in region[:3]]
    return np.asarray(np.array(list(itertools.product(*ends, [1]))) @ matrix.T)


@dataclass(kw_only=True, eq=False)
class Regridded(Stored):
    """Images are interpolated linearly, and masks take the nearest voxel."""

    array: Array
    matrix: NDArray[np.float64]
    """From z, y, x and 1 here to z, y and x in `array`."""
    as_labels: bool

    def read(self, region: Region) -> NDArray[Any]:
        from scipy import ndimage

        corners, last = _corners(self.matrix, region), np.subtract(self.array.shape[:3], 1)
        start = np.floor(corners.min(axis=0)).clip(0, last).astype(int)
        stop = np.ceil(corners.max(axis=0)).clip(0, last).astype(int) + 1
        own = self.array.read(start.tolist(), stop.tolist())[..., region[3]].astype(self.dtype)
        values = np.empty(region_shape(region), self.dtype)
        for channel in range(values.shape[3]):
            values[..., channel] = ndimage.affine_transform(
                own[..., channel],
                self.matrix[:, :3],
                offset=corners[0] - start,
                output_shape=values.shape[:3],
                order=0 if self.as_labels else 1,
                mode="grid-constant" if self.array.stored.may_be_cropped else "nearest",
            )
        return values

    def files(self) -> list[FileInfo]:
        return self.array.stored.files()

    def check(self) -> None:
        self.array.stored.check()


def regridded(other: Array, image: Array, *, as_labels: bool, may_resample: bool) -> Array | None:
    """Returns None unless both lie in the body, and `other` says what all of the image is."""
    own, wanted = other.affine, image.affine
    if own is None or wanted is None or other.stored.affine is None or image.stored.affine is None:
        return None
    own = own * converted(1, other.unit, image.unit)
    matrix: NDArray[Any] = np.linalg.solve(own[:, :3], wanted - own * (0, 0, 0, 1))
    whole = tuple(map(slice, (0, 0, 0), image.shape))
    corners = _corners(matrix, whole)
    is_on_the_grid = np.abs(corners - _corners(np.rint(matrix), whole)).max() < _GRID_TOLERANCE
    is_on_the_grid &= np.abs(np.rint(matrix[:, :3])).sum() == 3
    low, high, last = corners.min(axis=0), corners.max(axis=0), np.subtract(other.shape[:3], 1)
    if other.stored.may_be_cropped:
        fits = (may_resample or is_on_the_grid) and max(*(low - last), *-high) < _MOST_OVERHANG
    else:
        fits = may_resample and max(*-low, *(high - last)) < _MOST_OVERHANG
    if not fits:
        return None
    shape = (*image.shape[:3], other.shape[3])
    stored = Regridded(
        path=other.stored.path,
        name=other.stored.name,
        shape=shape,
        dtype=other.dtype if as_labels else np.dtype(np.float32),
        chunks=(*(min(side, _CHUNK_SIDE) for side in shape[:3]), shape[3]),
        axes="zyxc",
        affine=as_xyz(wanted),
        spacing=Spacing(dict(zip("zyx", image.spacing, strict=True)), image.unit),
        channel_names=other.channel_names,
        segment_names=other.stored.segment_names,
        is_read_whole=other.stored.is_read_whole,
        warnings=[*other.stored.warnings, *([] if is_on_the_grid else [_RESAMPLED])],
        array=other,
        matrix=np.rint(matrix) if is_on_the_grid else matrix,
        as_labels=as_labels,
    )
    return Array(stored, "zyxc")
