"""Made-up micrographs of cells, outlined as in COCO."""

import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from recordmill.formats.annotations.outlines import Polygon
from recordmill.jobs.made_up_cells import cell_ellipses, make_cells


def write_outlined(folder: str, count: int, width: int = 240, height: int = 180) -> None:
    os.makedirs(folder, exist_ok=True)
    images, annotations = list[Any](), list[Any]()
    for number in range(1, count + 1):
        name = f"field{number:02}.jpg"
        Image.fromarray(make_cells(width, height, number)[0]).save(os.path.join(folder, name))
        images.append({"id": number, "file_name": name, "width": width, "height": height})
        for label, centre, radii in cell_ellipses(width, height, np.random.default_rng(number)):
            points = Polygon.ellipse(centre, radii).points[::8].clip(0, (width, height))
            ids = {"id": len(annotations) + 1, "image_id": number, "category_id": label}
            annotations.append(ids | {"segmentation": [points.round(1).ravel().tolist()]})
    categories = [{"id": 1, "name": "cell"}, {"id": 2, "name": "nucleus"}]
    with open(os.path.join(folder, "instances.json"), "w") as file:
        json.dump({"images": images, "annotations": annotations, "categories": categories}, file)


def object_commands(folder: str) -> Iterator[list[str]]:
    fields = os.path.join(folder, "outlined")
    if not os.path.exists(fields):
        write_outlined(fields, 20)
    yield [
        *(
            "objects",
            "--image_dir",
            fields,
            "--annotations",
            os.path.join(fields, "instances.json"),
        ),
        *("--masks", "--train_size", "0.6", "--validation_size", "0.2"),
        *("--output_dir", os.path.join(folder, "objects")),
    ]
