"""Pictures of patches: each channel, and planes with the mask laid over them."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from recordmill.jobs.masks.overlays import Classes, counted_classes, mask_values, split_files
from recordmill.reading.described import described_arrays
from recordmill.report.datasets import Dataset
from recordmill.report.figures import COLOURS, Figure, Section, figure, scaled_to

_SHOWN = 3
_LOOKED_AT = 24
_MOST_CHANNELS = 40
_SIDE = 168


def _plane(values: NDArray[Any], row: Any) -> Image.Image:
    """Stretches every patch alike, by the training split's percentiles."""
    values = np.asarray(abs(values) if values.dtype.kind == "c" else values, np.float64)
    low, high = (each if isinstance(each, float) else 0 for each in (row["p0.5"], row["p99.5"]))
    if low == high and isinstance(row["max"], float):
        low, high = row["min"], row["max"]
    shades = np.nan_to_num((values - low) / ((high - low) or 1)).clip(0, 1)
    return scaled_to(Image.fromarray((255 * shades).astype(np.uint8)), _SIDE)


def _figures(
    record: dict[str, Any], channels: list[Any], classes: Classes | None
) -> Iterator[Figure]:
    image, mask = record["image"], record.get("mask")
    origin = ", ".join(f"{at:,}" for at in record["origin"].tolist())
    flat = image[len(image) // 2] if image.ndim == 4 else image
    for at, row in enumerate(channels[:_MOST_CHANNELS]):
        name = f"channel {at}" + (f" ({row.get('name')})" if row.get("name") else "")
        caption = f"{record['name']} at {origin}: {name}" if not at else name
        yield figure(caption, _plane(flat[..., at], row), is_photo=True)
    views = (
        list(enumerate(("z", "y", "x")))
        if image.ndim == 4
        else ([(0, "")] if mask is not None else [])
    )
    for axis, name in views:
        planes = [
            each.take(each.shape[axis] // 2, axis) if name else each
            for each in (image, image if mask is None else mask)
        ]
        picture = _plane(planes[0][..., 0], channels[0])
        if classes:
            values = mask_values(np.nan_to_num(planes[1]), picture.size)
            # Instances take the colours in turn.
            values = (
                np.where(values, values % len(COLOURS) + 1, 0) if classes.are_instances else values
            )
            picture = classes.overlay(picture, values)
        caption = ", ".join(
            ([f"middle of {name}"] if name else []) + (["with its mask"] if classes else [])
        )
        yield figure(caption, picture, is_photo=True)


def patch_sections(dataset: Dataset) -> Iterator[Section]:
    features, files = dataset.features or {}, split_files(dataset)
    counts = counted_classes(dataset, files, "voxels")
    classes = (
        Classes.of(counts, dataset, may_be_instances=True)
        if sum(counts.values(), Counter[Any]())
        else None
    )
    for split, own in files.items():
        records = [described_arrays(features, each) for each in dataset.sample(_LOOKED_AT, own)]
        records.sort(key=lambda each: not np.any(each.get("mask", 0)))
        note = f"{len(records[:_SHOWN])} from the starts of the files"
        note += ", with foreground if any has some." if classes else "."
        section = Section(
            f"{split.capitalize()} patches", note, legend=classes.legend if classes else []
        )
        channels = dataset.details.tables["channels"]
        section.rows = [list(_figures(each, channels, classes)) for each in records[:_SHOWN]]
        yield section
    if classes:
        yield classes.shares(counts, "Counted over all patches when the dataset was written.")
