"""The parts of a page, and turning arrays into pictures."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

# Okabe and Ito's colours, which colour-blind readers can tell apart, and then a few more.
COLOURS = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#d55e00",
    "#cc79a7",
    "#56b4e9",
    "#f0e442",
    "#7f3c8d",
    "#80ba5a",
    "#8c564b",
)
GREY = "#9aa0a6"
_HEAT = np.array([[250, 250, 247], [160, 205, 225], [45, 115, 175], [15, 30, 80]])


class Figure(NamedTuple):
    caption: str
    source: str
    width: int
    height: int


class Bar(NamedTuple):
    label: str
    parts: list[tuple[float, str]]
    """Each part's share of the full width, and its colour."""
    text: str


@dataclass
class Section:
    title: str
    note: str = ""
    """Says what was sampled."""
    rows: list[list[Figure]] = field(default_factory=list)
    """The figures of one row stay together."""
    bars: list[Bar] = field(default_factory=list)
    legend: list[tuple[str, str]] = field(default_factory=list)
    """Meanings and their colours."""
    table: str = ""
    """The summary's table that it shows, if any."""
    lines: Sequence[Mapping[str, Figure | int | float | str]] = ()
    """A table of its own, shown whole."""


def rgb(colour: str) -> NDArray[np.uint8]:
    return np.frombuffer(bytes.fromhex(colour[1:]), np.uint8)


def scaled_to(image: Image.Image, longest: int, *, smooth: bool = True) -> Image.Image:
    """Enlarging keeps the pixels square, so that a small level looks as it is."""
    scale = longest / max(image.size)
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    return image.resize(
        size, Image.Resampling.BOX if smooth and scale < 1 else Image.Resampling.NEAREST
    )


def figure(caption: str, image: Image.Image, *, is_photo: bool = False) -> Figure:
    buffer, kind = io.BytesIO(), "jpeg" if is_photo else "png"
    image.save(buffer, kind, quality=88)
    return Figure(
        caption,
        f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}",
        *image.size,
    )


def photo(pixels: NDArray[Any]) -> Image.Image:
    """Takes (H, W, C). Values of more than 8 bits are stretched, or they would look black."""
    pixels = pixels[..., : 3 if pixels.shape[2] >= 3 else 1]
    if pixels.dtype != np.uint8:
        least, most = np.percentile(pixels[::4, ::4].astype(np.float32), [0.5, 99.5])
        pixels = ((pixels - least) * (255 / ((most - least) or 1))).clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).convert("RGB")


def heat(values: NDArray[Any]) -> Image.Image:
    """Shades values from 0, which is pale, to 1."""
    stops, shares = np.linspace(0, 1, len(_HEAT)), np.nan_to_num(values.astype(np.float32))
    return Image.fromarray(
        np.dstack([np.interp(shares, stops, each) for each in _HEAT.T]).astype(np.uint8)
    )


def bars(labels: Sequence[object], values: Sequence[float], texts: Sequence[str]) -> list[Bar]:
    most = max(values, default=0) or 1
    rows = zip(labels, values, texts, strict=True)
    return [Bar(str(label), [(value / most, COLOURS[0])], text) for label, value, text in rows]
