"""Pictures of patches: each channel, and planes with the mask laid over them."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from recordmill.jobs.masks.overlays import Classes, counted_classes, mask_values, split_files
from recordmill.jobs.patches.volume_pictures import volume_sections
from recordmill.reading.described import described_arrays
from recordmill.report.datasets import Dataset
from recordmill.report.figures import COLOURS, Figure, Section, figure, scaled_to

_SHOWN = 3
_LOOKED_AT = 24
_MOST_CHANNELS = 40
_SIDE = 168


def _grey(values: NDArray[Any], row: Any) -> Image.Image:
    """Stretches every patch alike, by the training split's percentiles."""
    values = np.asarray(abs(values) if values.dtype.kind == "c" else values, np.float64)
    low, high = (each if isinstance(each, float) else 0 for each in (row["p0.5"], row["p99.5"]))
    if low == high and isinstance(row["max"], float):
        low, high = row["min"], row["max"]
    shades = np.nan_to_num((values - low) / ((high - low) or 1)).clip(0, 1)
    return Image.fromarray((255 * shades).astype(np.uint8))


def _plane(values: NDArray[Any], row: Any) -> Image.Image:
    return scaled_to(_grey(values, row), _SIDE)


def _with_mask(picture: Image.Image, mask: NDArray[Any], classes: Classes) -> Image.Image:
    if mask.shape[2] > 1:
        # Of the segments that overlap, the last shows.
        mask = ((mask == 1) * np.arange(1, mask.shape[2] + 1)).max(axis=2, keepdims=True)
    values = mask_values(np.nan_to_num(mask), picture.size)
    if classes.are_instances:
        # They take the colours in turn.
        values = np.where(values, values % len(COLOURS) + 1, 0)
    return classes.overlay(picture, values)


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
            picture = _with_mask(picture, planes[1], classes)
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
    channels = dataset.details.tables["channels"]
    for split, own in files.items():
        records = [described_arrays(features, each) for each in dataset.sample(_LOOKED_AT, own)]
        records.sort(key=lambda each: not np.any(each.get("mask", 0)))
        note = f"{len(records[:_SHOWN])} from the starts of the files"
        note += ", with foreground if any has some." if classes else "."
        section = Section(
            f"{split.capitalize()} patches", note, legend=classes.legend if classes else []
        )
        section.rows = [list(_figures(each, channels, classes)) for each in records[:_SHOWN]]
        yield section
    if classes:
        yield classes.shares(counts, "Counted over all patches when the dataset was written.")

    def paint(
        values: NDArray[Any], mask: NDArray[Any] | None, size: tuple[int, int]
    ) -> Image.Image:
        picture = _grey(values, channels[0]).resize(size, Image.Resampling.BOX)
        return _with_mask(picture, mask, classes) if classes and mask is not None else picture

    yield from volume_sections(dataset, paint, classes.legend if classes else [])
