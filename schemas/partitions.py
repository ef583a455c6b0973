"""The partitions job's config."""

import itertools
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from recordmill.schemas.config import Cumulative, Extents, Numbers, count_or, split_list
from recordmill.schemas.volumes import AlignsMasks, Volume, VolumeJobConfig

IGNORE = 255
"""The partition of voxels that must not be trained on."""


def _ascending(thresholds: tuple[float, ...]) -> tuple[float, ...]:
    if any(low > high for low, high in itertools.pairwise(thresholds)):
        raise ValueError("expected ascending fractions with decimal points, such as 0.1,0.5")
    return thresholds


Fraction = Annotated[float, Field(ge=0, le=1)]
SegmentId = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Position = Annotated[float, Field(allow_inf_nan=False)]
Sphere = tuple[Position, Position, Position, Annotated[Position, Field(ge=0)]]


Thresholds = Annotated[
    Numbers[Fraction], Field(min_length=1, max_length=IGNORE - 2), AfterValidator(_ascending)
]
SegmentIds = Annotated[Numbers[SegmentId], Field(min_length=1)]


def _in_fours(value: object) -> object:
    """Groups `x,y,z,r,x,y,z,r`, whether it comes as text, a flat list or a list per sphere."""
    items = split_list(value)
    if not isinstance(items, list | tuple):
        return items
    groups = [
        group if isinstance(group := split_list(item), list | tuple) else [item] for item in items
    ]
    numbers = list(itertools.chain.from_iterable(groups))
    if len(numbers) % 4 or {len(group) for group in groups} not in (set(), {1}, {4}):
        raise ValueError("expected four numbers for each sphere: x,y,z,r")
    return [numbers[start : start + 4] for start in range(0, len(numbers), 4)]


class PartitionsConfig(VolumeJobConfig, AlignsMasks):
    """Turn a segmentation into an FFN partition volume."""

    job = "partitions"
    example = (
        "--input_volume cells.h5:stack --output_volume out.h5:af --lom_radius 8,8,8 "
        "--thresholds 0.1,0.5,0.9"
    )

    input_volume: Volume
    """The segmentation in any format, as PATH, or PATH:DATASET in a file of several arrays."""
    output_volume: Volume
    """The partition volume to write: HDF5 as PATH:DATASET, or NAME.zarr. It holds nothing else."""
    thresholds: Annotated[Thresholds, Cumulative]
    """Ascending fractions of the box that separate the partitions, such as 0.1,0.5,0.9."""
    lom_radius: Extents
    """Radius of the box around each voxel, as x,y,z."""
    min_size: Annotated[int, count_or(least=0)] = 10_000
    """Segments with fewer voxels than this in the whole volume count as background."""
    id_whitelist: Annotated[SegmentIds | None, Cumulative] = None
    """Only these segment ids count; all others are background."""
    ignore_ids: Annotated[SegmentIds | None, Cumulative] = None
    """Mark these ids' voxels as ignored, such as glia, or 0 where that means unlabelled."""
    exclusion_regions: Annotated[tuple[Sphere, ...], BeforeValidator(_in_fours), Cumulative] = ()
    """Spheres to mark as ignored, as x,y,z,r[,x,y,z,r...]."""
    mask_volume: Volume | None = None
    """Ignore each voxel whose box touches a non-zero voxel of this volume."""

    @property
    def writes_zarr(self) -> bool:
        return self.output_volume.path.lower().endswith(".zarr")
