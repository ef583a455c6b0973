"""An ordinary image as an array."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.formats.arrays.stored import Region, Stored
from recordmill.formats.files import read_input
from recordmill.formats.images import open_picture, peek_picture

_PALETTE = "Palette images were taken as their RGB colours."


@dataclass(kw_only=True, eq=False)
class WholePicture(Stored):
    max_pixels: int
    has_colours: bool
    """Whether a palette's colours take the place of its indices."""

    @classmethod
    def open(cls, path: str, max_pixels: int, as_labels: bool) -> "WholePicture":
        picture = peek_picture(path, max_pixels)
        has_colours = picture.model == "palette" and not as_labels
        shape = *picture.size[::-1], 3 if has_colours else picture.bands
        colouring = picture.colouring()
        return cls(
            path=path,
            shape=shape,
            dtype=np.dtype({16: np.uint16, 32: np.float32}.get(picture.bits, np.uint8)),
            chunks=shape,
            axes="yxc",
            exif_turn=picture.orientation,
            colouring=None if has_colours else colouring,
            is_read_whole=True,
            warnings=[_PALETTE] if has_colours else [],
            max_pixels=max_pixels,
            has_colours=has_colours,
        )

    @functools.cached_property
    def _pixels(self) -> NDArray[Any]:
        picture = open_picture(self.path, read_input(self.path), self.max_pixels)
        pixels = picture.stored()
        return picture.palette()[:, :3][pixels[..., 0]] if self.has_colours else pixels

    def read(self, region: Region) -> NDArray[Any]:
        return self._pixels[region].astype(self.dtype, casting="safe")
