"""Made-up images in two classes."""

import os
from collections.abc import Iterator

from PIL import Image

from recordmill.jobs.made_up_cells import make_cells


def write_classes(folder: str | os.PathLike[str], count: int, side: int) -> None:
    for number in range(count):
        kind = os.path.join(folder, ("pale", "dark")[number % 2])
        os.makedirs(kind, exist_ok=True)
        image = make_cells(side, side, seed=number)[0] // (1 + number % 2)
        Image.fromarray(image).save(os.path.join(kind, f"{number}.png"))


def pyramid_commands(folder: str) -> Iterator[list[str]]:
    images = os.path.join(folder, "stains")
    if not os.path.exists(images):
        write_classes(images, 24, 128)
    output = os.path.join(folder, "pyramid")
    yield ["pyramids", "--image_dir", images, "--folder_labels", "--output_dir", output]
