"""What marks a part of a slide as background, or as out of focus."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from recordmill.formats.slide import Slide
from recordmill.formats.thresholds import LEAST_CONTRAST, otsu
from recordmill.schemas.tiles import TilesConfig

_OTSU_SIDE = 2000
_OTSU_MEDIAN = 7
# scikit-image's weights of red, green and blue.
_LUMINANCE = np.array([0.2125, 0.7154, 0.0721], np.float32) / 255
_GAUSSIAN_REACH = 4


class Mask(NamedTuple):
    """The places that fail a filter, at some scale, from some corner."""

    fails: NDArray[np.bool_]
    x: int
    y: int
    scale: tuple[float, float]

    def share(self, x: int, y: int, span: int) -> float:
        """Returns how much of a tile fails."""
        across, down = self.scale
        left = min(int((x - self.x) / across), self.fails.shape[1] - 1)
        top = min(int((y - self.y) / down), self.fails.shape[0] - 1)
        part = self.fails[top:, left:][: max(int(span / down), 1), : max(int(span / across), 1)]
        return np.count_nonzero(part) / part.size


def grey_and_white(image: Image.Image, config: TilesConfig) -> NDArray[np.bool_]:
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


@functools.lru_cache(maxsize=4)
def glass(slide: Slide) -> Mask:
    """Otsu's threshold on the saturation of the whole slide, as CLAM and Slideflow take it."""
    small = slide.thumbnail(_OTSU_SIDE)
    saturation = small.convert("HSV").getchannel("S").filter(ImageFilter.MedianFilter(_OTSU_MEDIAN))
    values = np.asarray(saturation)
    threshold, contrast = otsu(values)
    scale = slide.width / small.width, slide.height / small.height
    return Mask((values <= threshold) | (contrast < LEAST_CONTRAST), 0, 0, scale)


def blur(slide: Slide, box: tuple[int, int, int, int], scale: float, config: TilesConfig) -> Mask:
    """Reads a margin around the box too, so that its edges are judged as any other place is."""
    from scipy import ndimage

    margin = math.ceil((_GAUSSIAN_REACH * config.qc_blur_radius + 2) * scale)
    x, y = max(box[0] - margin, 0), max(box[1] - margin, 0)
    span = min(box[2] + margin, slide.width) - x, min(box[3] + margin, slide.height) - y
    width, height = (max(round(each / scale), 1) for each in span)
    grey = np.asarray(slide.read(x, y, span, (width, height))) @ _LUMINANCE
    edges = ndimage.gaussian_filter(abs(ndimage.laplace(grey)), config.qc_blur_radius)
    return Mask(edges <= config.qc_blur_threshold, x, y, (span[0] / width, span[1] / height))
