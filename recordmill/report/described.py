"""Pictures of records that their manifest describes: a section for each feature."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from recordmill.batches import spaced
from recordmill.formats.images import decode_pixels
from recordmill.reading.described import described_arrays
from recordmill.report.datasets import Dataset
from recordmill.report.figures import (
    COLOURS,
    Bar,
    Figure,
    Section,
    bars,
    figure,
    heat,
    photo,
    scaled_to,
)

_SAMPLE = 200
_SHOWN = 6
_MOST_FEATURES = 24
_BINS = 12
_SIDE = 176
_MOST_CHARACTERS = 80


def _real(array: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(abs(array) if array.dtype.kind == "c" else array, np.float64)


def _scaled(array: NDArray[Any]) -> tuple[NDArray[np.float64], str]:
    """Returns the values from 0 to 1, and their true range."""
    values = _real(array)
    finite = values[np.isfinite(values)]
    least, most = (finite.min(), finite.max()) if finite.size else (0, 0)
    # Halved, so that no difference overflows.
    shares = (values / 2 - least / 2) / ((most / 2 - least / 2) or 1)
    return np.nan_to_num(shares).clip(0, 1), f"{least:.4g} to {most:.4g}"


def _curve(shares: NDArray[np.float64]) -> Image.Image:
    """Draws each column's least and greatest value, so that no narrow peak is lost."""
    picture, height = Image.new("RGB", (2 * _SIDE, _SIDE // 2), "white"), _SIDE // 2 - 3
    columns = np.array_split(shares, min(len(shares), picture.width))
    step = (picture.width - 1) / max(len(columns) - 1, 1)
    points = [
        (at * step, 1 + height * (1 - share))
        for at, column in enumerate(columns)
        for share in (column.min(), column.max())
    ]
    ImageDraw.Draw(picture).line(points, COLOURS[0])
    return picture


def _figure(array: NDArray[Any], is_image: bool) -> Figure:
    caption = " x ".join(map(str, array.shape))
    is_colour = array.ndim == 3 and array.shape[2] in (3, 4) and array.dtype == np.uint8
    if is_image or is_colour:
        return figure(caption, scaled_to(photo(array), _SIDE), is_photo=True)
    array = np.atleast_1d(array.squeeze())
    while array.ndim > 2:
        axis = int(np.argmin(array.shape))
        array, caption = array.take(array.shape[axis] // 2, axis), f"a middle slice of {caption}"
    shares, extent = _scaled(array)
    picture = _curve(shares) if array.ndim == 1 else heat(shares)
    if array.ndim == 2:
        # Stretched if need be, since a list of points would be a hairline.
        size = [max(_SIDE * side // max(picture.size), _SIDE // 4) for side in picture.size]
        picture = picture.resize((size[0], size[1]), Image.Resampling.NEAREST)
    return figure(f"{caption}: {extent}", picture)


def _distribution(values: list[Any]) -> list[Bar]:
    found = Counter(str(value)[:_MOST_CHARACTERS] for value in values)
    if len(found) > _BINS and not isinstance(values[0], str | bytes):
        numbers = np.sort(_real(np.array(values)))
        finite = numbers[np.isfinite(numbers)]
        bins = np.minimum(_scaled(finite)[0] * _BINS, _BINS - 1).astype(int)
        groups = [finite[bins == at] for at in np.unique(bins)]
        shown = [(f"{group[0]:.4g} to {group[-1]:.4g}", len(group)) for group in groups]
        shown += [("not finite", len(numbers) - len(finite))] if len(finite) < len(numbers) else []
    else:
        shown = found.most_common(_BINS)
    counts = [count for _, count in shown]
    return bars([label for label, _ in shown], counts, [f"{count:,}" for count in counts])


def described_sections(dataset: Dataset) -> Iterator[Section]:
    features = dataset.features or {}
    records = [described_arrays(features, payload) for payload in dataset.sample(_SAMPLE)]
    for name, feature in itertools.islice(features.items(), _MOST_FEATURES):
        values = [record[name] for record in records]
        if feature.is_sequence:
            values = [np.concatenate([step.ravel() for step in steps]) for steps in values if steps]
        values = [array for array in values if array.size]
        section = Section(f"{name}: {feature}")
        if feature.dtype == "image":
            values = [decode_pixels(array.flat[0]) for array in spaced(values, _SHOWN)]
        elif feature.dtype == "bytes":
            values = [np.array(len(array.flat[0])) for array in values]
            section.title += ", by length"
        if feature.dtype == "text" or all(array.size == 1 and array.ndim < 2 for array in values):
            section.bars = _distribution([array.flat[0] for array in values])
        else:
            values = spaced(values, _SHOWN)
            section.rows = [[_figure(array, feature.dtype == "image")] for array in values]
        section.note = f"From {len(values):,} records at the starts of the files."
        yield section
