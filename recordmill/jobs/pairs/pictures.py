"""Pictures of images under their masks."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from recordmill.formats.images import decode_pixels
from recordmill.jobs.masks.overlays import (
    Classes,
    Counts,
    counted_classes,
    mask_values,
    split_files,
)
from recordmill.report.datasets import Dataset
from recordmill.report.figures import Section, figure, photo, scaled_to
from recordmill.schemas.pairs import Pair

_SHOWN = 4
_COUNTED = 12
_SIDE = 264


def pair_sections(dataset: Dataset) -> Iterator[Section]:
    samples: dict[str, list[tuple[str, Image.Image, NDArray[Any]]]] = {}
    counts: Counts = {}
    for split, files in split_files(dataset).items():
        for pair in map(Pair.decode, dataset.sample(_COUNTED, files)):
            image = scaled_to(photo(decode_pixels(pair.image)), _SIDE)
            mask = decode_pixels(pair.mask, as_labels=True)
            if mask.dtype.kind == "f":
                mask = np.rint(np.nan_to_num(mask))
            values = mask_values(mask.astype(np.int64), image.size)
            samples.setdefault(split, []).append((pair.image_filename, image, values))
            found, pixels = np.unique(values, return_counts=True)
            counts.setdefault(split, Counter()).update(
                dict(zip(found.tolist(), pixels.tolist(), strict=True))
            )
    source = f"Estimated from {sum(map(len, samples.values()))} pairs at the starts of the files."
    if dataset.details.tables.get("classes"):
        counts = counted_classes(dataset, counts, "pixels")
        source = "Counted over all pixels when the dataset was written."
    classes = Classes.of(counts, dataset)
    for split, pairs in samples.items():
        note = (
            f"{len(pairs[:_SHOWN])} from the starts of the files: each image, then its mask "
            "over it."
        )
        section = Section(f"{split.capitalize()} pairs", note, legend=classes.legend)
        for name, image, values in pairs[:_SHOWN]:
            overlay = figure("", classes.overlay(image, values), is_photo=True)
            section.rows.append([figure(name, image, is_photo=True), overlay])
        yield section
    yield classes.shares(counts, source)
