"""Pictures of contact maps under their boxes and masks."""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw

from recordmill.report.datasets import Dataset
from recordmill.report.figures import COLOURS, Section, figure, rgb, scaled_to
from recordmill.schemas.proteins import Protein

_SHOWN = 6
_SIDE = 356
_CLASSES = {
    1: ("helices", COLOURS[3]),
    2: ("parallel strands", COLOURS[2]),
    3: ("antiparallel strands", COLOURS[0]),
}


def _picture(protein: Protein) -> Image.Image:
    scores = protein.image[..., 0]
    least, most = np.percentile(scores, [50, 99.7])
    shades = 255 - 215 * ((scores - least) / ((most - least) or 1)).clip(0, 1)
    pixels = np.dstack([shades] * 3)
    for box, mask in zip(protein.boxes, protein.masks, strict=True):
        # Below the diagonal only, so that the scores stay bare in the mirror image.
        covered = np.tril(mask) > 0
        pixels[covered] = 0.25 * pixels[covered] + 0.75 * rgb(_CLASSES[int(box[4])][1])
    picture = scaled_to(Image.fromarray(pixels.astype(np.uint8)), _SIDE)
    for box in protein.boxes:
        corners = np.minimum(box[:4] * _SIDE / len(scores), _SIDE - 1).tolist()
        ImageDraw.Draw(picture).rectangle(corners, outline=_CLASSES[int(box[4])][1], width=2)
    return picture


def protein_sections(dataset: Dataset) -> Iterator[Section]:
    rows = [
        [
            figure(
                f"{each.name}: {len(each.image):,} residues, {len(each.boxes):,} boxes",
                _picture(each),
            )
        ]
        for each in map(Protein.decode, dataset.sample(_SHOWN))
    ]
    note = (
        f"{len(rows)} from the starts of the files. Grey is the predicted contact score. The masks "
        "are painted below the diagonal only."
    )
    yield Section("Contact maps, boxes and masks", note, rows, legend=list(_CLASSES.values()))
