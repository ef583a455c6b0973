"""Slideflow's grid of tiles, and what becomes of each position on it."""

import enum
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
from recordmill.formats.slide_tiffs import KEEP_CHANNELS
from recordmill.inputs.input import Input
from recordmill.jobs.tiles import quality
from recordmill.jobs.tiles.areas import Area, read_area
from recordmill.jobs.tiles.finding import regions_file
from recordmill.schemas.description import CLASS_ID_SUFFIX
from recordmill.schemas.example import encode_example
from recordmill.schemas.tiles import ROI_LABEL, Tile, TilesConfig

_MOST_POWER_ERROR = 2
# In pixels of the level that is read. A block's decoded source tiles stay in OpenSlide's cache.
_BLOCK_SIDE = 2400
_LEAST_PREVIEW_SIDE = 16
# Blur is judged at this many times the tiles' microns per pixel, as in Slideflow.
_BLUR_REDUCTION = 4
# Up to this, a dark slide's pixel is the noise of its camera or of JPEG.
_NOISE = 16
_DEFAULT_GREY_SHARE = TilesConfig.model_fields["grayspace_fraction"].default

Block = tuple[range, range]
Corner = tuple[int, int]


class Status(enum.IntEnum):
    """The first reason to drop a tile counts."""

    KEPT = 0
    OUTSIDE = 1
    GLASS = 2
    GREY = 3
    WHITE = 4
    BLURRED = 5
    SPARE = 6

    @property
    def meaning(self) -> str:
        return (
            *("kept", "left out by regions", "glass by Otsu", "grey", "white", "blurred"),
            "over the cap",
        )[self]


def _mpp(source: Input, slide: Slide, config: TilesConfig) -> float:
    mpp = (source.row or {}).get("mpp") or (not slide.doubt and slide.mpp) or config.mpp
    if not mpp:
        reason = slide.doubt or "it does not state its microns per pixel"
        raise InputError(slide.path, f"{reason}.", "Give its microns per pixel with --mpp.")
    return float(mpp)


def _span(slide: Slide, mpp: float, config: TilesConfig) -> int:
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


def _background(found: NDArray[np.bool_], limits: list[float]) -> Status:
    for status, each, limit in zip((Status.GREY, Status.WHITE), found, limits, strict=True):
        if np.count_nonzero(each) > limit * each.size:
            return status
    return Status.KEPT


@dataclass(frozen=True)
class Grid:
    source: Input
    slide: Slide
    config: TilesConfig
    mpp: float
    span: int
    """A tile's side in full-size pixels."""
    xs: range
    ys: range
    area: Area | None

    @classmethod
    def of(cls, source: Input, slide: Slide, config: TilesConfig) -> "Grid":
        if slide.is_grey and not config.value_range:
            reason = "it has one channel, and tiles are RGB."
            remedy = f"{KEEP_CHANNELS} Or pass --value_range 0,255 for three equal channels."
            raise InputError(slide.path, reason, remedy)
        mpp = _mpp(source, slide, config)
        span = _span(slide, mpp, config)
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
            remedy = "Check --tile_um, or raise --max_tiles. To keep fewer, use --tiles_per_slide."
            raise InputError(slide.path, reason, remedy)
        area = read_area(file, slide, config) if (file := regions_file(source)) else None
        return cls(source, slide, config, mpp, span, xs, ys, area)

    def warnings(self) -> list[tuple[str, str]]:
        """Each with what on the slide it concerns, if not all of it."""
        slide, given, texts = self.slide, self.config.mpp, []
        if slide.doubt and not self.source.row:
            texts.append(f"--mpp was used for a slide, since {slide.doubt}.")
        elif given and not self.source.row and not math.isclose(self.mpp, given, rel_tol=0.01):
            texts.append(
                "--mpp was not used for slides that state other microns per pixel of their own."
            )
        return [(text, "") for text in texts] + (self.area.warnings if self.area else [])

    def new_statuses(self) -> NDArray[np.uint8]:
        return np.zeros((len(self.ys), len(self.xs)), np.uint8)

    def cell(self, x: int, y: int) -> tuple[int, int]:
        return y // self.ys.step, x // self.xs.step

    @property
    def _level(self) -> int:
        return self.slide.level_for(self.span / self.config.tile_px)

    @property
    def _keeps_any_signal(self) -> bool:
        """Black counts as grey, so the filter for glass would drop sparse fluorescence."""
        is_default = self.config.grayspace_fraction == _DEFAULT_GREY_SHARE
        return is_default and (self.slide.is_grey or self.slide.is_dark)

    def _status_by_pixels(self, image: Image.Image) -> Status:
        limits = [self.config.grayspace_fraction, self.config.whitespace_fraction]
        found = quality.grey_and_white(image, self.config)
        status = _background(found, limits)
        if status is Status.GREY and self._keeps_any_signal and np.asarray(image).max() > _NOISE:
            return _background(found, [1, self.config.whitespace_fraction])
        return status

    def blocks(self) -> Iterator[Block]:
        step = max(int(_BLOCK_SIDE * self.slide.downsamples[self._level] / self.xs.step), 1)
        for row, column in itertools.product(
            range(0, len(self.ys), step), range(0, len(self.xs), step)
        ):
            yield self.xs[column : column + step], self.ys[row : row + step]

    def _by_otsu(self, corners: list[Corner], _: Block) -> Iterator[Status]:
        for x, y in corners if self.config.qc in ("otsu", "both") else ():
            share = quality.glass(self.slide).share(x, y, self.span)
            yield Status.GLASS if share > self.config.qc_filter_threshold else Status.KEPT

    def _by_preview(self, corners: list[Corner], block: Block) -> Iterator[Status]:
        """Finds the tiles that a coarser level shows to be plainly background."""
        config, level = self.config, self.slide.level_for(self.span / _LEAST_PREVIEW_SIDE)
        # Halfway to wholly empty, so that a borderline tile is judged by its own pixels.
        limits = [
            (1 + each) / 2 for each in (config.grayspace_fraction, config.whitespace_fraction)
        ]
        if level <= self._level or min(limits) == 1 or self._keeps_any_signal:
            return
        scale, (xs, ys) = self.slide.downsamples[level], block
        width, height = (math.ceil((each[-1] - each[0] + self.span) / scale) for each in block)
        preview = self.slide.read_level(xs[0], ys[0], level, (width, height))
        found, side = quality.grey_and_white(preview, config), int(self.span / scale)
        for x, y in corners:
            rest = found[:, int((y - ys[0]) / scale) :, int((x - xs[0]) / scale) :]
            yield _background(rest[:, :side, :side], limits)

    def _by_blur(self, corners: list[Corner], block: Block) -> Iterator[Status]:
        config = self.config
        if config.qc not in ("blur", "both"):
            return
        usual = _BLUR_REDUCTION * self.span / config.tile_px
        scale = max(config.qc_mpp / self.mpp if config.qc_mpp else usual, 1)
        xs, ys = block
        box = xs[0], ys[0], xs[-1] + self.span, ys[-1] + self.span
        side = box[2] - box[0]
        self.slide.check_span(side, math.ceil(side / scale), config.max_pixels)
        mask = quality.blur(self.slide, box, scale, config)
        for x, y in corners:
            is_blurred = mask.share(x, y, self.span) > config.qc_filter_threshold
            yield Status.BLURRED if is_blurred else Status.KEPT

    def candidates(self, block: Block, statuses: NDArray[np.uint8]) -> list[Corner]:
        """Returns the corners to judge by their own pixels, and enters the others' statuses."""
        xs, ys = (each.ravel() for each in np.meshgrid(*block))
        if self.area:
            is_held = self.area.holds(xs, ys, self.span)
            statuses[ys[~is_held] // self.ys.step, xs[~is_held] // self.xs.step] = Status.OUTSIDE
            xs, ys = xs[is_held], ys[is_held]
        corners = list(zip(xs.tolist(), ys.tolist(), strict=True))
        for judge in (self._by_otsu, self._by_preview, self._by_blur):
            for corner, status in zip(corners, judge(corners, block), strict=False):
                statuses[self.cell(*corner)] = status
            corners = [corner for corner in corners if not statuses[self.cell(*corner)]]
        return corners

    def tile(self, x: int, y: int, statuses: NDArray[np.uint8]) -> Tile | None:
        """Returns the tile at a corner, or enters why it is background."""
        config = self.config
        image = self.slide.read(x, y, (self.span, self.span), (config.tile_px, config.tile_px))
        status = self._status_by_pixels(image)
        if status:
            statuses[self.cell(x, y)] = status
            return None
        if config.img_format == "png":
            data = encode_png(np.asarray(image))
        else:
            buffer = io.BytesIO()
            image.save(buffer, "JPEG", quality=config.jpeg_quality)
            data = buffer.getvalue()
        return Tile(slide_stem(self.source.name), data, x + self.span // 2, y + self.span // 2)

    def payload(self, tile: Tile) -> bytes:
        # Protobuf reads two messages end to end as one with the features of both.
        payload, config = tile.encode() + self.source.extra, self.config
        if not config.roi_label:
            return payload
        x, y = tile.loc_x - self.span // 2, tile.loc_y - self.span // 2
        label = self.area.label(x, y, self.span) if self.area else ""
        features: dict[str, bytes | list[int]] = {ROI_LABEL: label.encode()}
        if config.roi_classes:
            number = config.roi_classes.index(label) if label else -1
            features[ROI_LABEL + CLASS_ID_SUFFIX] = [number]
        return payload + encode_example(features)
