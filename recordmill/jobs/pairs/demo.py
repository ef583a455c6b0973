"""Made-up micrographs of cells, with their masks."""

import os
from collections.abc import Iterator

import numpy as np
from PIL import Image

from recordmill.jobs.made_up_cells import make_cells


def write_pairs(folder: str, count: int, width: int = 160, height: int = 128) -> None:
    for number in range(count):
        patient = os.path.join(folder, f"patient{number // 4:02}")
        os.makedirs(patient, exist_ok=True)
        image, mask = make_cells(width, height, seed=number)
        Image.fromarray(image).save(os.path.join(patient, f"{number}.jpg"), quality=90)
        Image.fromarray(mask * np.uint8(127)).save(os.path.join(patient, f"{number}_mask.png"))


def pair_commands(folder: str) -> Iterator[list[str]]:
    cells = os.path.join(folder, "micrographs")
    if not os.path.exists(cells):
        write_pairs(cells, 40)
    yield [
        *("pairs", "--image_dir", cells, "--mask_suffix", "_mask.png"),
        *("--train_size", "0.6", "--validation_size", "0.2", "--group_by", "patient[0-9]+"),
        *("--class_ids", "0=0,127=1,254=2", "--output_dir", os.path.join(folder, "pairs")),
    ]
