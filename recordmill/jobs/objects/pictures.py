"""Pictures of images with their boxes and outlines, and of the objects of each class."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from recordmill.formats.images import decode_pixels
from recordmill.jobs.masks.overlays import split_files
from recordmill.reading.described import described_arrays
from recordmill.report.datasets import Dataset
from recordmill.report.figures import COLOURS, Bar, Figure, Section, bars, figure, photo, scaled_to
from recordmill.schemas.objects import BOX_KEYS, FILENAME, IMAGE, LABEL, MASK, ORIGIN

_SAMPLED, _SHOWN, _SIDE = 48, 6, 360
_CROPS, _CROP_SIDE, _CROP_MARGIN = 8, 88, 0.15
_MOST_CLASSES, _MOST_OUTLINES = 30, 300


def _colours(numbers: Iterable[int]) -> dict[int, str]:
    """Numbers may have gaps, so the first classes get the colours in turn."""
    return dict(zip(numbers, itertools.cycle(COLOURS)))


def _boxes(record: dict[str, Any], size: tuple[int, int]) -> Any:
    """Returns left, top, right and bottom in the pixels of a picture of this size."""
    top, left, bottom, right = (record[key] for key in BOX_KEYS)
    return np.c_[left, top, right, bottom] * (*size, *size)


def _drawn(record: dict[str, Any], image: Image.Image, colours: dict[int, str]) -> Figure:
    small, labels = scaled_to(image, _SIDE), record[LABEL].tolist()
    for number, data in zip(labels[:_MOST_OUTLINES], record.get(MASK, ()), strict=False):
        mask = Image.fromarray(decode_pixels(data)[..., 0] * 255).resize(small.size)
        mask = mask.point(lambda value: 255 * (value > 127))
        small.paste(colours[number], mask=mask.point(lambda value: value // 4))
        small.paste(colours[number], mask=mask.filter(ImageFilter.FIND_EDGES))
    draw = ImageDraw.Draw(small)
    for number, box in zip(labels, _boxes(record, small.size).tolist(), strict=True):
        draw.rectangle(box, outline=colours[number], width=1 if MASK in record else 2)
    place = " at y {}, x {}".format(*record[ORIGIN]) if ORIGIN in record else ""
    return figure(f"{record[FILENAME]}{place}: {len(labels):,} objects", small, is_photo=True)


def _crop(image: Image.Image, box: Any, colour: str) -> Figure:
    margin = _CROP_MARGIN * (box[2:] - box[:2]).max() + 1
    around = np.rint([*(box[:2] - margin).clip(0), *np.minimum(box[2:] + margin, image.size)])
    crop = image.crop(tuple(around.tolist()))
    small = scaled_to(crop, _CROP_SIDE)
    inner = (box - np.tile(around[:2], 2)) * (small.width / crop.width)
    ImageDraw.Draw(small).rectangle(inner.tolist(), outline=colour)
    return figure("{:.0f} x {:.0f}".format(*box[2:] - box[:2]), small, is_photo=True)


def _counts(dataset: Dataset, splits: list[str]) -> Section:
    rows: Any = dataset.details.tables.get("classes", ())
    counts = {row["name"]: [row[f"{split} objects"] for split in splits] for row in rows}
    most = max(map(sum, counts.values()), default=1)
    legend = [(split, COLOURS[at % len(COLOURS)]) for at, split in enumerate(splits)]
    section = Section("Objects per class and split", legend=legend, table="classes")
    for name, own in sorted(counts.items(), key=lambda item: -sum(item[1])):
        parts = [(count / most, colour) for count, (_, colour) in zip(own, legend, strict=True)]
        text = ", ".join(f"{split} {count:,}" for split, count in zip(splits, own, strict=True))
        section.bars.append(Bar(name, parts, text))
    return section


def object_sections(dataset: Dataset) -> Iterator[Section]:
    tables: Any = dataset.details.tables
    names = {row["class"]: row["name"] for row in tables.get("classes", ())}
    colours = _colours(names)
    by_split, crops = split_files(dataset), defaultdict[int, list[Figure]](list)
    for split, files in by_split.items():
        section, seen = (
            Section(f"{split.capitalize()} images", "From the starts of the files."),
            set(),
        )
        for payload in dataset.sample(_SAMPLED, files):
            record = described_arrays(dataset.features or {}, payload)
            image, labels = photo(decode_pixels(record[IMAGE].item())), record[LABEL].tolist()
            if len(section.rows) < _SHOWN:
                section.rows.append([_drawn(record, image, colours)])
                seen.update(labels)
            for number, box in zip(labels, _boxes(record, image.size), strict=True):
                if len(crops[number]) < _CROPS:
                    crops[number].append(_crop(image, box, colours[number]))
        section.legend = [(names[number], colours[number]) for number in sorted(seen)]
        yield section
    if not names:
        return
    note = f"Up to {_CROPS} of each class in the sampled records, with their sizes in pixels."
    lines = [
        {"class": names[number]}
        | {
            str(at + 1): crops[number][at] if at < len(crops[number]) else ""
            for at in range(_CROPS)
        }
        for number in sorted(crops)[:_MOST_CLASSES]
    ]
    yield Section("Objects of each class", note, lines=lines)
    yield _counts(dataset, list(by_split))
    counts = [row["objects"] for row in tables["sizes"]]
    labels = [row["side of the box"] for row in tables["sizes"]]
    note = "The side of a square with the box's area, over all objects."
    yield Section(
        "Sizes", note, bars=bars(labels, counts, [f"{e:,}" for e in counts]), table="sizes"
    )
