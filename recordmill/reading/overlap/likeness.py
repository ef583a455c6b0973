"""Finding the same picture among millions, by small grey sketches.

Each picture's coarse outline finds its nearest other, through sorted random hashes. The fine detail
of those two then decides, since different pictures often share an outline but hardly ever that.
"""

import enum
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.fft import dct
from scipy.ndimage import gaussian_filter1d

SIDE = 32
SKETCH = np.dtype([("pixels", "i1", (SIDE, SIDE)), ("step", "<f4"), ("size", "<u4", 2)])
_OUTLINE_SIDE = 8
OUTLINE_LENGTH = _OUTLINE_SIDE**2
_MOST = 127
# In grey levels of 255. Less detail is what JPEG makes of blank glass.
_LEAST_DETAIL = 0.5
# Encoding again shifts a part of a picture by less. The next slice of a scan differs by more.
_MOST_LOCAL_CHANGE = 3.0
_LEAST_OUTLINE_MATCH, _LEAST_DETAIL_MATCH, _LEAST_EVEN_MATCH = 0.7, 0.8, 0.5
_HASHES, _HASH_BITS = 24, 32
_NEIGHBOURS = (-2, -1, 0, 1)
_AT_ONCE = 1 << 14

_BLUR, _WIDE_BLUR = (gaussian_filter1d(np.eye(SIDE, dtype="f4"), by, axis=0) for by in (1.5, 2.5))
_WAVES = dct(np.eye(SIDE, dtype="f4"), norm="ortho", axis=0)[:_OUTLINE_SIDE]
# Long waves are the strongest in most pictures, and would drown the others.
_WAVE_WEIGHTS = np.hypot(*np.mgrid[:_OUTLINE_SIDE, :_OUTLINE_SIDE]).astype("f4")


class Likeness(enum.IntEnum):
    DIFFERENT = 0
    ALIKE = 1
    SAME = 2


def thumbnail(pixels: NDArray[Any]) -> NDArray[np.float32]:
    """Takes (H, W, C). Values of another type than uint8 are stretched to its range."""
    if pixels.dtype == np.uint8:
        image = Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0])
        grey = image.convert("L").convert("F")
    else:
        weights = [0.299, 0.587, 0.114] if pixels.shape[2] >= 3 else [1.0]
        with np.errstate(all="ignore"):
            values = pixels[..., : len(weights)].astype("f4") @ np.array(weights, "f4")
        is_finite = np.isfinite(values)
        finite = values[is_finite]
        least, most = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
        stretched = (np.where(is_finite, values, least) - least) * (255 / ((most - least) or 1))
        grey = Image.fromarray(np.nan_to_num(stretched).astype("f4"))
    return np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def _through(matrix: NDArray[np.float32], pictures: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(matrix @ pictures @ matrix.T)


def _unit(pictures: NDArray[Any]) -> NDArray[np.float32]:
    rows = pictures.reshape(len(pictures), pictures.shape[1] ** 2)
    return np.asarray(rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-9))


def sketched(
    thumbnails: Sequence[NDArray[np.float32]], sizes: Sequence[tuple[int, ...]]
) -> tuple[NDArray[np.bool_], NDArray[Any], NDArray[np.int8]]:
    """Returns which have enough detail to be told apart, and the sketches and outlines of those."""
    pictures = np.array(thumbnails, "f4").reshape(-1, SIDE, SIDE)
    pictures -= pictures.mean(axis=(1, 2), keepdims=True)
    has_detail = (pictures - _through(_BLUR, pictures)).std(axis=(1, 2)) > _LEAST_DETAIL
    pictures = pictures[has_detail]
    sketches = np.empty(len(pictures), SKETCH)
    sketches["step"] = abs(pictures).max(axis=(1, 2)) / _MOST
    sketches["pixels"] = (pictures / sketches["step"][:, None, None]).round()
    sketches["size"] = np.reshape(sizes, (-1, 2))[has_detail]
    outlines = _unit(_through(_WAVES, pictures) * _WAVE_WEIGHTS) * _MOST
    return has_detail, sketches, outlines.round().astype(np.int8)


def _pieces(count: int, size: int = _AT_ONCE) -> Iterator[slice]:
    return (slice(at, at + size) for at in range(0, count, size))


def _hashes(outlines: NDArray[np.int8], planes: NDArray[np.float32]) -> NDArray[np.uint32]:
    bits = [
        np.packbits(outlines[some].astype("f4") @ planes > 0) for some in _pieces(len(outlines))
    ]
    return np.concatenate(bits).view(">u4").astype(np.uint32)


def nearest(known: NDArray[np.int8], sought: NDArray[np.int8]) -> NDArray[np.intp]:
    """Returns for each sought outline the known one that is most like it, or -1."""
    farthest = 2 * (1 - _LEAST_OUTLINE_MATCH) * _MOST**2
    best, least = np.full(len(sought), -1), np.full(len(sought), farthest)
    for number in range(_HASHES) if len(known) and len(sought) else ():
        planes = np.random.default_rng(number).standard_normal((OUTLINE_LENGTH, _HASH_BITS), "f4")
        hashes = _hashes(known, planes)
        order = hashes.argsort(kind="stable")
        places = hashes[order].searchsorted(_hashes(sought, planes))
        for some in _pieces(len(sought)):
            near = order[(places[some, None] + _NEIGHBOURS).clip(0, len(known) - 1)]
            # Not by their product: rounding alters an outline's length by more than a next slice.
            gaps = np.subtract(known[near], sought[some, None], dtype="f4")
            distances = np.einsum("ijk,ijk->ij", gaps, gaps)
            top = np.arange(len(near)), distances.argmin(axis=1)
            is_better = distances[top] < least[some]
            best[some][is_better] = near[top][is_better]
            least[some][is_better] = distances[top][is_better]
    return best


def _evened(detail: NDArray[np.float32]) -> NDArray[np.float32]:
    """So that one strong edge in the same place does not outvote all the rest."""
    floor = 0.2 * detail.std(axis=(1, 2), keepdims=True)
    return np.asarray(detail / (np.sqrt(_through(_WIDE_BLUR, detail**2)) + floor + 1e-9))


def compare(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.uint8]:
    """Returns the `Likeness` of each pair of sketches."""
    both = [each["pixels"] * each["step"][:, None, None] for each in (first, second)]
    a, b = (each - _through(_BLUR, each) for each in both)
    matches = (_unit(a) * _unit(b)).sum(axis=1) >= _LEAST_DETAIL_MATCH
    matches &= (_unit(_evened(a)) * _unit(_evened(b))).sum(axis=1) >= _LEAST_EVEN_MATCH
    spreads = [each.std(axis=(1, 2), keepdims=True) for each in both]
    change = (both[0] / spreads[0] - both[1] / spreads[1]) * np.minimum(*spreads)
    is_unchanged = abs(_through(_BLUR, change)).max(axis=(1, 2)) <= _MOST_LOCAL_CHANGE
    # Resizing moves edges by more than that.
    is_resized = (first["size"] != second["size"]).any(axis=1)
    return np.asarray(matches * (Likeness.ALIKE + (is_unchanged | is_resized)), np.uint8)
