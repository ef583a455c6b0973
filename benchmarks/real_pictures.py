"""Different pictures from the real datasets, and the ways in which copies are made of them."""

import io
import itertools
from collections.abc import Iterator

import nibabel
import numpy as np
import openslide
from PIL import Image

from benchmarks.measure import REAL_DATA

Named = tuple[str, Image.Image]


def _eight_bits(values: np.ndarray) -> Image.Image:
    least, most = float(values.min()), float(values.max())
    return Image.fromarray(((values - least) * 255 / (most - least or 1)).round().astype(np.uint8))


def whole_pictures() -> Iterator[Named]:
    for pattern in ("axon-sem/sub-*/micr/*.png", "dubai-aerial/*/images/*", "nist-16bit/images/*"):
        for path in sorted((REAL_DATA / "pairs").glob(pattern)):
            image = Image.open(path)
            is_deep = image.mode.startswith("I")
            name = str(path.relative_to(REAL_DATA))
            yield name, _eight_bits(np.asarray(image)) if is_deep else image.convert("RGB")


def tiles_of(name: str, image: Image.Image, side: int, step: int) -> Iterator[Named]:
    corners = (range(0, length - side + 1, step) for length in image.size)
    for x, y in itertools.product(*corners):
        yield f"{name} at {x},{y}", image.crop((x, y, x + side, y + side))


def _slide(name: str) -> Image.Image:
    slide = openslide.OpenSlide(REAL_DATA / "slides" / name)
    return slide.read_region((0, 0), 0, slide.dimensions).convert("RGB")


def _slices() -> Iterator[Named]:
    path = max((REAL_DATA / "arrays").rglob("*.nii.gz"), key=lambda each: each.stat().st_size)
    for at, values in enumerate(np.asarray(nibabel.load(path).dataobj).T):
        yield f"slice {at}", _eight_bits(values)


def collections() -> dict[str, list[Named]]:
    """Within each, no picture is a copy of another, and neighbours follow one another."""
    whole, stained = list(whole_pictures()), _slide("CMU-1-Small-Region.svs")
    return {
        "whole micrographs and aerial photos": whole,
        "their 128 px tiles, overlapping by half": [
            tile for name, image in whole for tile in tiles_of(name, image, 128, 64)
        ],
        "H&E slide, 256 px tiles with glass": list(tiles_of("H&E", stained, 256, 256)),
        "H&E slide, 64 px tiles with glass": list(tiles_of("H&E", stained, 64, 64)),
        "fluorescence slide, 128 px tiles": list(
            tiles_of("TRITC", _slide("test3-TRITC.ndpi"), 128, 128)
        ),
        "neighbouring CT slices": list(_slices()),
    }


def encoded(image: Image.Image, kind: str = "PNG", **options: int) -> bytes:
    image.save(buffer := io.BytesIO(), kind, **options or {"compress_level": 1})
    return buffer.getvalue()


def _scaled(image: Image.Image, factor: float, how: Image.Resampling) -> Image.Image:
    return image.resize((round(image.width * factor), round(image.height * factor)), how)


COPIES = {
    "JPEG 90": lambda image: encoded(image, "JPEG", quality=90),
    "JPEG 50": lambda image: encoded(image, "JPEG", quality=50),
    "half size": lambda image: encoded(_scaled(image, 0.5, Image.Resampling.LANCZOS)),
    "0.7, nearest": lambda image: encoded(_scaled(image, 0.7, Image.Resampling.NEAREST)),
    "224 px, JPEG 75": lambda image: encoded(image.resize((224, 224)), "JPEG", quality=75),
}
