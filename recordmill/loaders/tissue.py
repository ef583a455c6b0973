"""Where a slide has tissue: its mask, and the places where a patch may lie."""

import contextlib
import hashlib
import io
import os
import re
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter, PngImagePlugin
from scipy import ndimage

from recordmill import storage
from recordmill.errors import InputError
from recordmill.formats.files import read_input, stat_input
from recordmill.formats.images import open_picture
from recordmill.formats.slide import Slide
from recordmill.formats.thresholds import LEAST_CONTRAST, otsu

Background = Literal["bright", "dark"]
Mask = NDArray[np.bool_]

_MASK_SIDE = 2000
_BLUR_RADIUS = 10
_LEAST_TISSUE = 1 / 3
_MOST_MASK_PIXELS = 1 << 26
_MADE_FROM = "recordmill"
# A mask that is no brighter than this holds class ids, each of which is tissue.
_MOST_CLASS_ID = 31


def find_tissue(slide: Slide, background: Background) -> Mask:
    blurred = np.asarray(slide.thumbnail(_MASK_SIDE).filter(ImageFilter.GaussianBlur(_BLUR_RADIUS)))
    # Stains absorb red. A fluorescent signal may be in any channel.
    values = blurred[..., 0] if background == "bright" else blurred.max(axis=2)
    threshold, contrast = otsu(values)
    tissue = values <= threshold if background == "bright" else values > threshold
    return np.asarray(ndimage.maximum_filter(tissue & (contrast >= LEAST_CONTRAST), 5))


def _check_background(slide: Slide, background: Background) -> None:
    if background == "bright" and slide.is_dark:
        reason = "its background is dark, and would be taken for tissue."
        raise InputError(slide.path, reason, "Pass background='dark', or give a mask.")


def _mask_paths(path: str, mask_dir: str | None) -> list[str]:
    folder, name = os.path.split(os.path.splitext(path)[0] + "_MASK.png")
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    own = os.path.join(cache, "recordmill", hashlib.sha256(os.fsencode(folder)).hexdigest()[:16])
    return [os.path.join(each, name) for each in (mask_dir, folder, own) if each]


def tissue_mask(slide: Slide, background: Background, mask_dir: str | None) -> Mask:
    """Uses STEM_MASK.png if there is one. Else makes it, and keeps it in the first writable place.

    Our own masks say what they were made from, so a changed slide or background gets a new one.
    """
    file, paths = stat_input(slide.path), _mask_paths(slide.path, mask_dir)
    made_from = f"{background} {file.size} {file.modified_ns}"
    for path in filter(os.path.exists, paths):
        picture = open_picture(path, read_input(path), _MOST_MASK_PIXELS)
        origin = re.search(rb"tEXt%b\0(\w+ \d+ \d+)" % _MADE_FROM.encode(), picture.data)
        if not origin or origin[1].startswith(made_from.encode()):
            if origin:
                _check_background(slide, background)
            width, height = picture.size
            if abs(width * slide.height / (height * slide.width) - 1) > 0.02 + 1 / min(
                width, height
            ):
                reason = f"it is {width}x{height}, which is not the slide's proportion."
                raise InputError(path, reason, "Give a mask of the whole slide.")
            is_labelled = picture.model == "grey"
            values = (picture.stored() if is_labelled else picture.shown())[
                ..., : picture.colours
            ].max(axis=2)
            brightest = values.max().item()
            has_class_ids = values.dtype.kind in "iu" and brightest <= _MOST_CLASS_ID
            return np.asarray(values > (0 if has_class_ids else brightest / 2))
    _check_background(slide, background)
    mask, buffer, text = find_tissue(slide, background), io.BytesIO(), PngImagePlugin.PngInfo()
    text.add_text(_MADE_FROM, made_from)
    Image.fromarray(mask.astype(np.uint8) * 255).save(buffer, "PNG", pnginfo=text)
    for path in paths:
        with contextlib.suppress(OSError):
            storage.write_bytes(path, buffer.getvalue())
            break
    return mask


@dataclass(frozen=True)
class Corners:
    """The mask cells at which a patch may start, as runs, which take little memory."""

    starts: NDArray[np.intp]
    before: NDArray[np.intp]
    """The number of cells before each run, and then of all."""
    columns: int
    cell_xy: tuple[float, float]
    last_xy: tuple[int, int]

    @classmethod
    def of(cls, slide: Slide, mask: Mask, span: float) -> "Corners":
        last_x, last_y = int(slide.width - span // 1), int(slide.height - span // 1)
        if min(last_x, last_y) < 0:
            reason = (
                f"it is {slide.width:,} x {slide.height:,}, but a patch spans {span:,.0f} pixels."
            )
            raise InputError(slide.path, reason, "Lower resolution or downsample.")
        across, down = slide.width / mask.shape[1], slide.height / mask.shape[0]
        width, height = max(round(span / across), 1), max(round(span / down), 1)
        sums = np.pad(mask.cumsum(0, np.int32).cumsum(1, np.int32), [(1, 0), (1, 0)])
        rows = sums[height:] - sums[:-height]
        is_corner = rows[:, width:] - rows[:, :-width] > _LEAST_TISSUE * width * height
        starts, stops = (
            np.flatnonzero(np.diff(is_corner.ravel(), prepend=False, append=False)).reshape(-1, 2).T
        )
        if not len(starts):
            remedy = "Lower downsample, give a mask, or for fluorescence pass background='dark'."
            raise InputError(slide.path, "no patch of it is more than a third tissue.", remedy)
        before = np.append(0, (stops - starts).cumsum())
        return cls(starts, before, is_corner.shape[1], (across, down), (last_x, last_y))

    def draw(self, rng: np.random.Generator) -> tuple[int, int]:
        """Returns a uniformly chosen corner, in full-size pixels."""
        number = rng.integers(self.before[-1])
        run = np.searchsorted(self.before, number, side="right") - 1
        row, column = divmod(self.starts[run] + number - self.before[run], self.columns)
        x, y = np.minimum((np.array([column, row]) + rng.random(2)) * self.cell_xy, self.last_xy)
        return int(x), int(y)
