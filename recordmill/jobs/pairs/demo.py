"""Made-up micrographs of cells, with their masks."""

import os
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

_STAINS = np.array([[238, 226, 232], [214, 130, 176], [84, 52, 140]], np.uint8)


def make_cells(width: int, height: int, seed: int) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Returns an RGB image and its mask: 0 for background, 1 for a cell, 2 for its nucleus."""
    rng = np.random.default_rng(seed)
    mask = Image.new("L", (width, height))
    draw = ImageDraw.Draw(mask)
    for x, y, across, down in rng.uniform([0, 0, 0.04, 0.04], [1, 1, 0.11, 0.11], (14, 4)):
        for label, scale in ((1, width), (2, 0.4 * width)):
            centre, radii = np.array([x * width, y * height]), np.array([across, down]) * scale
            draw.ellipse([*(centre - radii), *(centre + radii)], label)
    stained = Image.fromarray(_STAINS[np.asarray(mask)]).filter(
        ImageFilter.GaussianBlur(width / 200)
    )
    noise = rng.integers(-12, 13, (height, width, 1), np.int16)
    return (np.asarray(stained) + noise).clip(0, 255).astype(np.uint8), np.asarray(mask)


def write_pairs(folder: str, count: int, width: int = 160, height: int = 128) -> None:
    for number in range(count):
        os.makedirs(patient := os.path.join(folder, f"patient{number // 4:02}"), exist_ok=True)
        image, mask = make_cells(width, height, seed=number)
        Image.fromarray(image).save(os.path.join(patient, f"{number}.jpg"), quality=90)
        Image.fromarray(mask * np.uint8(127)).save(os.path.join(patient, f"{number}_mask.png"))


def pair_commands(folder: str) -> Iterator[list[str]]:
    if not os.path.exists(cells := os.path.join(folder, "micrographs")):
        write_pairs(cells, 40)
    yield [
        *("pairs", "--image_dir", cells, "--mask_suffix", "_mask.png"),
        *("--train_size", "0.6", "--validation_size", "0.2", "--group_by", "patient[0-9]+"),
        *("--class_ids", "0=0,127=1,254=2", "--output_dir", os.path.join(folder, "pairs")),
    ]
