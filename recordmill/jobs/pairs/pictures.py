"""Pictures of images under their masks."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from recordmill.formats.images import decode_pixels
from recordmill.report.datasets import Dataset
from recordmill.report.figures import COLOURS, GREY, Bar, Section, figure, photo, rgb, scaled_to
from recordmill.schemas.pairs import Pair
from recordmill.schemas.splits import SPLITS

_SHOWN = 4
_COUNTED = 12
_SIDE = 264
_MOST_CLASSES = 24
Value = int | str


def _mask_values(mask: NDArray[Any], size: tuple[int, int]) -> NDArray[Any]:
    """Returns, at the picture's size, each pixel's grey value or its colour's hex code."""
    rows, columns = (
        np.arange(new) * old // new for new, old in zip(size[::-1], mask.shape, strict=False)
    )
    small = mask[rows][:, columns].astype(np.int64)
    if small.shape[2] < 3 or (small[..., :3] == small[..., :1]).all():
        return np.asarray(small[..., 0])
    colours, places = np.unique((small[..., :3] & 255) @ [1 << 16, 1 << 8, 1], return_inverse=True)
    return np.take([f"#{colour:06x}" for colour in colours], places.reshape(size[::-1]))


def _colours(counts: Counter[Value]) -> dict[Value, str]:
    """A colour stands for itself. Grey values get distinct colours, but for 0, the background."""
    common = sorted(
        (value for value, _ in counts.most_common(_MOST_CLASSES)),
        key=lambda value: (isinstance(value, str), value),
    )
    greys = [value for value in common if not isinstance(value, str) and value]
    painted = {0: "#dadce0"} | dict(zip(greys, itertools.cycle(COLOURS)))
    return {value: value if isinstance(value, str) else painted[value] for value in common}


def _overlay(image: Image.Image, values: NDArray[Any], colours: dict[Value, str]) -> Image.Image:
    base = np.asarray(image.convert("L").convert("RGB"))
    paint = np.broadcast_to(rgb(GREY), base.shape).copy()
    for value, colour in colours.items():
        if isinstance(value, str) == (values.dtype.kind == "U"):
            paint[values == value] = rgb(colour) if value else base[values == value]
    return Image.fromarray((0.45 * base + 0.55 * paint).astype(np.uint8))


def pair_sections(dataset: Dataset) -> Iterator[Section]:
    samples: dict[str, list[tuple[str, Image.Image, NDArray[Any]]]] = {}
    counts: dict[str, Counter[Value]] = {}
    found_splits = {dataset.name(file).partition("-")[0] for file in dataset.files}
    for split in [*sorted(found_splits.difference(SPLITS)), *SPLITS]:
        files = [file for file in dataset.files if dataset.name(file).startswith(f"{split}-")]
        for pair in map(Pair.decode, dataset.sample(_COUNTED, files) if files else ()):
            image = scaled_to(photo(decode_pixels(pair.image)), _SIDE)
            values = _mask_values(decode_pixels(pair.mask, as_labels=True), image.size)
            samples.setdefault(split, []).append((pair.image_filename, image, values))
            found, pixels = np.unique(values, return_counts=True)
            counts.setdefault(split, Counter()).update(
                dict(zip(found.tolist(), pixels.tolist(), strict=True))
            )
    source = f"Estimated from {sum(map(len, samples.values()))} pairs at the starts of the files."
    if rows := dataset.details.tables.get("classes"):
        counts = {
            split: Counter({int(row["class"]): int(row[f"{split} pixels"]) for row in rows})
            for split in counts
        }
        source = "Counted over all pixels when the dataset was written."
    colours = _colours(sum(counts.values(), Counter[Value]()))
    legend = [(str(value), colour) for value, colour in colours.items()]

    for split, pairs in samples.items():
        note = (
            f"{len(pairs[:_SHOWN])} from the starts of the files: each image, then its mask "
            "over it."
        )
        section = Section(f"{split.capitalize()} pairs", note, legend=legend)
        for name, image, values in pairs[:_SHOWN]:
            overlay = figure("", _overlay(image, values, colours), is_photo=True)
            section.rows.append([figure(name, image, is_photo=True), overlay])
        yield section
    shares = Section("Class shares per split", source, legend=legend)
    for split, found_in_split in counts.items():
        total = found_in_split.total() or 1
        parts = [(found_in_split[value] / total, colour) for value, colour in colours.items()]
        text = ", ".join(
            f"{value}: {count / total:.1%}" for value, count in found_in_split.most_common(4)
        )
        shares.bars.append(
            Bar(split, [*parts, (max(1 - sum(share for share, _ in parts), 0), GREY)], text)
        )
    yield shares
