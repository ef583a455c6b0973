"""Where a source's patches lie in it, as the catalogue keeps that for `stitch` and the report."""

import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from recordmill.dataset.catalogue import CatalogueRow, vouched_catalogue
from recordmill.dataset.outputs import Output
from recordmill.formats.arrays.array import as_xyz
from recordmill.formats.arrays.resampled import length_unit
from recordmill.formats.arrays.resampling import Resampling
from recordmill.formats.arrays.spacing import converted
from recordmill.formats.boxes import Box, Zyx
from recordmill.jobs.patches.sources import Source
from recordmill.schemas.manifest import Stored
from recordmill.schemas.patches import PatchesConfig


class Grid(Stored):
    """Shapes and boxes are in the dataset's orientation, and all else as the file has it."""

    name: str
    """That of the records."""
    shape: Zyx
    region: tuple[Zyx, Zyx]
    own_shape: Zyx
    """Before any resampling."""
    own_region: tuple[Zyx, Zyx]
    coarse_axis: int | None = None
    turn: tuple[str, str] = ("zyx", "")
    spacing: tuple[float | None, float | None, float | None]
    """In mm, if the file has a unit."""
    affine: list[list[float]] | None = None
    """As NIfTI's, from x, y and z to RAS mm."""
    nifti_geometry: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def of(cls, source: Source, config: PatchesConfig) -> Self:
        image = source.images[0].unturned()
        mm = converted(1, length_unit(image, config.spacing_unit), "mm")
        own, stated = image.affine, image.stored.affine
        affine = None if own is None or stated is None else as_xyz(own * mm)
        # With --axes, the header may be that of other axes.
        has_own_axes = image.stored.shape[:3][::-1] == image.shape[:3][-len(image.stored.shape) :]
        has_own_axes &= own is None or stated is None or np.allclose(as_xyz(own), stated)
        z, y, x = (None if math.isnan(size) else size * mm for size in image.spacing)
        return cls(
            name=source.name,
            shape=source.shape,
            region=source.region,
            own_shape=source.own_shape,
            own_region=source.own_region,
            coarse_axis=source.resampling.coarse_axis if source.resampling else None,
            turn=source.images[0].turn,
            spacing=(z, y, x),
            affine=None if affine is None else affine.tolist(),
            nifti_geometry=dict(image.stored.nifti_geometry) if has_own_axes else {},
        )

    @property
    def way_back(self) -> Resampling:
        return Resampling(self.shape, self.own_shape, self.coarse_axis, Box(*self.region))

    @property
    def turned_spacing(self) -> list[float | None]:
        return [self.spacing["zyx".index(axis)] for axis in self.turn[0]]

    def unturned(self, values: NDArray[Any]) -> NDArray[Any]:
        """Returns a view of (z, y, x, channel) that lies as the source's file has it."""
        order, flipped = self.turn
        values = np.flip(values, tuple(map("zyx".index, flipped)))
        return values.transpose(*map(order.index, "zyx"), 3)

    @property
    def stored_region(self) -> Box:
        """`own_region`, along the file's axes."""
        (order, flipped), ends = self.turn, {}
        for axis, own, side, start, stop in zip(
            "zyx", order, self.own_shape, *self.own_region, strict=True
        ):
            ends[own] = (side - stop, side - start) if axis in flipped else (start, stop)
        return Box(*zip(*map(ends.__getitem__, "zyx"), strict=True))


def stored_grids(output: Output) -> Iterator[tuple[CatalogueRow, Grid]]:
    """Yields none for a dataset that was repacked, or is of an earlier release."""
    catalogue = vouched_catalogue(output)
    is_ours = output.manifest and output.manifest.job == PatchesConfig.job
    for row in catalogue.converted_rows() if catalogue and is_ours else ():
        if row.records and row.stats:
            yield row, Grid.model_validate(row.stats)
