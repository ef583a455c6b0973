"""Showing masks: a colour and a name for each class, laid over an image."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from recordmill.formats.images.palettes import packed
from recordmill.report.datasets import Dataset
from recordmill.report.figures import COLOURS, GREY, Bar, Section, rgb
from recordmill.schemas.splits import SPLITS
from recordmill.storage import FileInfo

_MOST_CLASSES = 24
_BACKGROUND = "#dadce0"
Value = int | float | str
Counts = dict[str, Counter[Value]]
"""By split."""


def split_files(dataset: Dataset) -> dict[str, list[FileInfo]]:
    files: dict[str, list[FileInfo]] = {}
    for file in dataset.files:
        files.setdefault(dataset.name(file).partition("-")[0], []).append(file)
    order = [*sorted(files.keys() - SPLITS), *SPLITS]
    return {split: files[split] for split in order if split in files}


def counted_classes(dataset: Dataset, splits: Iterable[str], noun: str) -> Counts:
    rows = dataset.details.tables.get("classes", ())
    return {
        split: Counter({row["class"]: int(row[f"{split} {noun}"]) for row in rows})
        for split in splits
    }


def mask_values(mask: NDArray[Any], size: tuple[int, int]) -> NDArray[Any]:
    """Returns, at the picture's size, each pixel's grey value or its colour's hex code."""
    rows, columns = (
        np.arange(new) * old // new for new, old in zip(size[::-1], mask.shape, strict=False)
    )
    small = mask[rows][:, columns]
    if small.shape[2] < 3 or (small[..., :3] == small[..., :1]).all():
        return np.asarray(small[..., 0])
    colours, places = np.unique(packed(small.astype(np.int64) & 255), return_inverse=True)
    return np.take([f"#{colour:06x}" for colour in colours], places.reshape(size[::-1]))


@dataclass(frozen=True)
class Classes:
    colours: Mapping[Value, str]
    names: Mapping[str, str]
    are_instances: bool

    @classmethod
    def of(cls, counts: Counts, dataset: Dataset, *, may_be_instances: bool = False) -> "Classes":
        """A colour stands for itself. Other values get distinct ones, but for 0, the background."""
        total = sum(counts.values(), Counter[Value]())
        common = sorted(
            (value for value, _ in total.most_common(_MOST_CLASSES)),
            key=lambda value: (isinstance(value, str), value),
        )
        plain = [value for value in common if not str(value).startswith("#") and value]
        painted = {0: _BACKGROUND} | dict(zip(plain, itertools.cycle(COLOURS)))
        are_words = any(isinstance(value, str) for value in plain)
        rows = dataset.details.tables.get("classes", ())
        names = {str(row["class"]): str(row["name"]) for row in rows if row.get("name")}
        return cls(
            {value: painted.get(value, str(value)) for value in common},
            dataset.config.get("class_names") or names,
            may_be_instances and (are_words or len(total) > _MOST_CLASSES),
        )

    def label(self, value: Value) -> str:
        name = self.names.get(str(value))
        return f"{name} ({value})" if name else str(value)

    @property
    def legend(self) -> list[tuple[str, str]]:
        listed = () if self.are_instances else self.colours.items()
        return [(self.label(value), colour) for value, colour in listed]

    def overlay(self, image: Image.Image, values: NDArray[Any]) -> Image.Image:
        base = np.asarray(image.convert("L").convert("RGB"))
        paint = np.broadcast_to(rgb(GREY), base.shape).copy()
        in_turn = enumerate([_BACKGROUND, *COLOURS])
        for value, colour in in_turn if self.are_instances else self.colours.items():
            if isinstance(value, str) == (values.dtype.kind == "U"):
                paint[values == value] = rgb(colour) if value else base[values == value]
        return Image.fromarray((0.45 * base + 0.55 * paint).astype(np.uint8))

    def shares(self, counts: Counts, source: str) -> Section:
        section = Section("Class shares per split", source, legend=self.legend)
        for split, found in counts.items():
            total = found.total() or 1
            parts = [(found[value] / total, colour) for value, colour in self.colours.items()]
            text = ", ".join(
                f"{self.label(value)}: {count / total:.1%}" for value, count in found.most_common(4)
            )
            rest = max(1 - sum(share for share, _ in parts), 0), GREY
            section.bars.append(Bar(split, [*parts, rest], text))
        return section
