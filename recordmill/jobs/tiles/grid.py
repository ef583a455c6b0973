"""Slideflow's grid of tiles, and its background filters."""

import io
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from recordmill.errors import InputError
from recordmill.formats.images import encode_png
from recordmill.formats.slide import Slide, slide_stem
from recordmill.schemas.tiles import Tile, TilesConfig

_MOST_POWER_ERROR = 2
# In pixels of the level that is read. A block's decoded source tiles stay in OpenSlide's cache.
_BLOCK_SIDE = 2400
_LEAST_PREVIEW_SIDE = 16

Block = tuple[range, range]


def scale_remark(slide: Slide, config: TilesConfig) -> str | None:
    if slide.doubt:
        return f"--mpp was used for a slide, since {slide.doubt}."
    if slide.mpp and config.mpp and not math.isclose(slide.mpp, config.mpp, rel_tol=0.01):
        return "--mpp was not used for slides that state other microns per pixel of their own."
    return None


def _span(slide: Slide, config: TilesConfig) -> int:
    if not (mpp := (not slide.doubt and slide.mpp) or config.mpp):
        reason = slide.doubt or "it does not state its microns per pixel"
        raise InputError(slide.path, f"{reason}.", "Give its microns per pixel with --mpp.")
    if not isinstance(config.tile_um, str):
        return math.floor(config.tile_um / mpp)
    wanted, powers = float(config.tile_um[:-1]), [10 / (each * mpp) for each in slide.downsamples]
    level = int(np.argmin(abs(np.array(powers) - wanted)))
    if abs(powers[level] - wanted) > _MOST_POWER_ERROR:
        reason = (
            f"it has no level near {config.tile_um}, only "
            f"{', '.join(f'{each:.1f}x' for each in powers)}."
        )
        raise InputError(
            slide.path, reason, f"Pass --tile_um {config.tile_px * 10 / wanted:.0f}, which resizes."
        )
    return math.floor(slide.downsamples[level] * config.tile_px)


def _grey_and_white(image: Image.Image, config: TilesConfig) -> NDArray[np.bool_]:
    """Returns (2, H, W)."""
    red, green, blue = (np.asarray(band) for band in image.split())
    found = np.zeros((2, *red.shape), bool)
    if config.grayspace_fraction < 1:
        most = np.maximum(np.maximum(red, green), blue)
        chroma = most - np.minimum(np.minimum(red, green), blue)
        found[0] = chroma < np.float32(config.grayspace_threshold) * np.maximum(most, 1)
    if config.whitespace_fraction < 1:
        found[1] = red.astype(np.uint16) + green + blue > 3 * config.whitespace_threshold
    return found


def _is_background(found: NDArray[np.bool_], limits: list[float]) -> bool:
    return any(
        np.count_nonzero(each) > limit * each.size
        for each, limit in zip(found, limits, strict=True)
    )


@dataclass(frozen=True)
class Grid:
    slide: Slide
    config: TilesConfig
    span: int
    """A tile's side in full-size pixels."""
    xs: range
    ys: range

    @classmethod
    def of(cls, slide: Slide, config: TilesConfig) -> "Grid":
        span = _span(slide, config)
        if not 0 < span <= min(slide.width, slide.height):
            reason = (
                f"it is {slide.width:,} x {slide.height:,} pixels, and a tile would span {span:,}."
            )
            raise InputError(slide.path, reason, "Check --tile_um and --mpp.")
        slide.check_span(span, config.tile_px, config.max_pixels)
        stride = max(round(span / config.stride_div), 1)
        xs, ys = (range(0, size - span + 1, stride) for size in (slide.width, slide.height))
        if len(xs) * len(ys) > config.max_tiles:
            reason = f"its grid has {len(xs) * len(ys):,} positions, over {config.max_tiles:,}."
            raise InputError(slide.path, reason, "Check --tile_um, or raise --max_tiles.")
        return cls(slide, config, span, xs, ys)

    @property
    def _level(self) -> int:
        return self.slide.level_for(self.span / self.config.tile_px)

    def blocks(self) -> Iterator[Block]:
        step = max(int(_BLOCK_SIDE * self.slide.downsamples[self._level] / self.xs.step), 1)
        for row, column in itertools.product(
            range(0, len(self.ys), step), range(0, len(self.xs), step)
        ):
            yield self.xs[column : column + step], self.ys[row : row + step]

    def _candidates(self, xs: range, ys: range) -> Iterator[tuple[int, int]]:
        """Leaves out the corners whose tiles a coarser level shows to be plainly background."""
        config, level = self.config, self.slide.level_for(self.span / _LEAST_PREVIEW_SIDE)
        # Halfway to wholly empty, so that a borderline tile is judged by its own pixels.
        limits = [
            (1 + each) / 2 for each in (config.grayspace_fraction, config.whitespace_fraction)
        ]
        corners = ((x, y) for y in ys for x in xs)
        if level <= self._level or min(limits) == 1:
            return corners
        scale = self.slide.downsamples[level]
        width, height = (math.ceil((each[-1] - each[0] + self.span) / scale) for each in (xs, ys))
        found = _grey_and_white(self.slide.read_level(xs[0], ys[0], level, (width, height)), config)
        side = int(self.span / scale)

        def preview(x: int, y: int) -> NDArray[np.bool_]:
            return found[:, int((y - ys[0]) / scale) :, int((x - xs[0]) / scale) :][:, :side, :side]

        return (corner for corner in corners if not _is_background(preview(*corner), limits))

    def tile(self, x: int, y: int) -> Tile | None:
        """Returns the tile at a corner, or None if it is background."""
        config = self.config
        image = self.slide.read(x, y, (self.span, self.span), (config.tile_px, config.tile_px))
        if _is_background(
            _grey_and_white(image, config), [config.grayspace_fraction, config.whitespace_fraction]
        ):
            return None
        if config.img_format == "png":
            data = encode_png(np.asarray(image))
        else:
            image.save(buffer := io.BytesIO(), "JPEG", quality=config.jpeg_quality)
            data = buffer.getvalue()
        return Tile(slide_stem(self.slide.path), data, x + self.span // 2, y + self.span // 2)

    def tiles(self, block: Block) -> Iterator[Tile]:
        return filter(None, itertools.starmap(self.tile, self._candidates(*block)))
