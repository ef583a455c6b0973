"""Pictures of images across their levels, and of facies with their maps and wells."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ImageDraw

from recordmill import storage
from recordmill.batches import spaced
from recordmill.loaders.files import ArrayFile, Folder, load_labels
from recordmill.report.datasets import Dataset
from recordmill.report.figures import COLOURS, Figure, Section, figure, heat, photo, scaled_to
from recordmill.schemas.facies import MAPS_SUFFIX, WELLS_SUFFIX

_ACROSS_LEVELS = 2
_SHOWN = 16
_SIDE = 128
_MOST_LABELS = 6
_WELLS = {1: ("well in mud", COLOURS[1]), 2: ("well in channel or levee", COLOURS[3])}


def _row(file: ArrayFile, row: int) -> NDArray[Any]:
    return np.asarray(file.read(np.array([row]))[0])


def _level(file: ArrayFile, row: int, caption: str) -> Figure:
    picture = scaled_to(photo(np.moveaxis(_row(file, row), 0, 2)), _SIDE)
    return figure(caption, picture, is_photo=file.shape[-1] >= _SIDE)


def _map_and_wells(maps: ArrayFile, wells: ArrayFile, record: int) -> list[Figure]:
    probabilities, codes = _row(maps, record)[0], _row(wells, record)[0]
    picture = scaled_to(heat(probabilities), _SIDE)
    marked = picture.copy()
    for row, column in np.argwhere(codes):
        x, y = (np.array([column, row]) + 0.5) * _SIDE / len(codes)
        colour = _WELLS[codes[row, column]][1]
        ImageDraw.Draw(marked).ellipse([x - 4, y - 4, x + 4, y + 4], colour, "white")
    return [figure("probability map", picture), figure("wells", marked)]


def _label_text(values: NDArray[Any], meanings: list[str]) -> str:
    if meanings and set(values.tolist()) <= {0, 1}:
        return ", ".join(meanings[column] for column in np.flatnonzero(values)[:_MOST_LABELS])
    return ", ".join(f"{value:.2g}" for value in values[:_MOST_LABELS])


def pyramid_sections(dataset: Dataset) -> Iterator[Section]:
    meanings = [str(row["meaning"]) for row in dataset.details.tables.get("labels", ())]
    names = {storage.split(file.path)[0]: storage.split(file.path)[1] for file in dataset.files}
    for path, name in sorted(names.items(), reverse=True):
        folder = Folder(path, name.rpartition("-")[0])
        levels = [file for _, file in sorted(folder.levels().items(), reverse=True)]
        count, label_file = levels[0].count, folder.label_file(None)
        maps, wells = folder.companion(MAPS_SUFFIX), folder.companion(WELLS_SUFFIX)
        rows = spaced(range(count), _ACROSS_LEVELS)
        across = Section(
            f"{folder.name}: across the levels",
            f"Records {' and '.join(map(str, rows))} of each file.",
        )
        for row in rows:
            across.rows.append([_level(file, row, f"{file.shape[-1]:,} px") for file in levels])
            if maps and wells:
                across.rows[-1] += _map_and_wells(maps, wells, row * (maps.count // count))
                across.legend = list(_WELLS.values())
        yield across

        labels = load_labels(label_file, slice(None) if label_file else None, count, path)
        # The least level that fills a picture.
        level = min(levels, key=lambda file: (file.shape[-1] < _SIDE, abs(file.shape[-1] - _SIDE)))
        rows = spaced(range(count), _SHOWN)
        figures = [
            [_level(level, row, f"{row:,}: {_label_text(labels[row], meanings)}".rstrip(": "))]
            for row in rows
        ]
        note = f"{len(rows)} of {count:,}, evenly spaced, with their numbers and labels."
        yield Section(f"{folder.name}: samples", note, figures)
