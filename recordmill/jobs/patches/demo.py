"""Made-up fluorescence stacks of cells, with their masks."""

import os
from collections.abc import Iterator

import numpy as np
import tifffile
from numpy.typing import NDArray


def make_stack(
    shape: tuple[int, int, int], seed: int
) -> tuple[NDArray[np.uint16], NDArray[np.uint8]]:
    """Returns (z, channel, y, x) and its mask: 0 is background, 1 a cell and 2 its nucleus."""
    rng, mask = np.random.default_rng(seed), np.zeros(shape, np.uint8)
    grid = np.moveaxis(np.indices(shape), 0, -1)
    for centre in rng.uniform(0, shape, (8, 3)):
        distance = np.linalg.norm((grid - centre) * (2, 1, 1), axis=-1) / min(shape[1:])
        mask = np.maximum(mask, (distance < 0.2).astype(np.uint8) + (distance < 0.1))
    glow = np.stack([100 + 900 * (mask == 2), 150 + 500 * (mask > 0)], axis=1)
    return rng.poisson(glow).astype(np.uint16), mask


def write_stacks(folder: str, count: int, shape: tuple[int, int, int] = (20, 72, 80)) -> None:
    os.makedirs(folder, exist_ok=True)
    sizes = {"PhysicalSizeZ": 1.0, "PhysicalSizeY": 0.5, "PhysicalSizeX": 0.5}
    for number in range(count):
        image, mask = make_stack(shape, number)
        metadata = {"axes": "ZCYX", "Channel": {"Name": ["DAPI", "actin"]}} | sizes
        stem = os.path.join(folder, f"well{number}")
        tifffile.imwrite(f"{stem}.tif", image, ome=True, metadata=metadata, compression="zlib")
        tifffile.imwrite(f"{stem}_mask.tif", mask, photometric="minisblack", compression="zlib")


def patch_commands(folder: str) -> Iterator[list[str]]:
    stacks = os.path.join(folder, "stacks")
    if not os.path.exists(stacks):
        write_stacks(stacks, 6)
    yield [
        *("patches", "--image_dir", stacks, "--mask_suffix", "_mask.tif"),
        *("--patch_size", "16,32,32", "--train_size", "0.7", "--validation_size", "0.15"),
        *("--class_names", "background,cell,nucleus"),
        *("--output_dir", os.path.join(folder, "patches")),
    ]
