"""YOLO's text files of boxes, polygons or poses, and the files that name their classes."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import yaml

from recordmill import storage
from recordmill.errors import InputError
from recordmill.formats.annotations.objects import (
    Annotation,
    Files,
    Format,
    Listing,
    Object,
    list_own_files,
    reading,
)
from recordmill.formats.annotations.outlines import Polygon
from recordmill.formats.text import is_number, read_text
from recordmill.storage import FileInfo

FORMAT = Format("YOLO", is_upright=True, unlabelled="empty")
NAME_FILES = ("data.yaml", "data.yml", "dataset.yaml", "classes.txt", "obj.names", "classes.names")
# From labels/train up to the dataset's root.
_FOLDERS_ABOVE = 2
_VISIBLE = 2


class _Description(NamedTuple):
    names: Mapping[int, str]
    keypoints: tuple[int, int] = (0, 0)
    """How many there are, and how many numbers each has."""


def _cells(line: str) -> list[str]:
    has_decimal_commas = "." not in line and re.search(r"\d[ \t;]+-?\d", line)
    return re.findall(r"[^\s,;]+", line.replace(",", ".") if has_decimal_commas else line)


def _object(name: str, numbers: list[float], description: _Description) -> Object:
    index, *numbers = numbers
    if not index.is_integer() or int(index) not in description.names:
        raise ValueError(f"its class {index:g} is not among the {len(description.names)} named")
    label, (count, each) = description.names[int(index)], description.keypoints
    if not count and len(numbers) >= 6:
        return Object(name, label, outline=[Polygon.of(numbers)])
    if len(numbers) != 4 + count * each:
        raise ValueError(f"it has {len(numbers)} numbers after its class, not {4 + count * each}")
    x, y, width, height = numbers[:4]
    points = np.reshape(numbers[4:], (count, each or 3))
    if each == 2:
        points = np.c_[points, _VISIBLE * (points > 0).any(axis=1)]
    box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    return Object(name, label, box, keypoints=points.ravel().tolist())


def _load(path: str, description: _Description, max_text_mb: int) -> Annotation:
    objects: list[Object] = []
    for number, line in enumerate(read_text(path, max_text_mb).splitlines(), 1):
        cells = _cells(line.partition("#")[0])
        is_a_title = not objects and not any(map(is_number, cells))
        if cells and not is_a_title:
            with reading(path, f"line {number}"):
                objects.append(_object(f"line {number}", list(map(float, cells)), description))
    return Annotation(objects, is_relative=True)


def _read_yaml(path: str, max_text_mb: int) -> dict[str, Any]:
    try:
        # As text throughout, since classes may be called no, on or 1e3.
        settings = yaml.load(read_text(path, max_text_mb), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        reason = f"it is not valid YAML: {' '.join(str(error).split())}."
        raise InputError(path, reason, "Mend it.") from error
    if not isinstance(settings, dict) or not isinstance(settings.get("names"), list | dict):
        raise InputError(path, "it has no list of 'names'.", "Add the classes under that key.")
    return settings


def _enter_splits(settings: Mapping[str, Any], path: str, limit: int, listing: Listing) -> None:
    for split in "train", "val", "test":
        entries = settings.get(split) or []
        for entry in [entries] if isinstance(entries, str) else entries:
            ending = re.sub(r"^(\.\.?/)+", "", entry.replace("\\", "/")).strip("/")
            if not ending.endswith(".txt"):
                listing.split_folders.setdefault(split, []).append(ending)
                continue
            folder = storage.split(path)[0]
            tails = (ending.split("/", skipped)[-1] for skipped in range(ending.count("/") + 1))
            file = next(filter(None, (storage.stat(storage.join(folder, e)) for e in tails)), None)
            if not file:
                raise InputError(path, f"its list {entry} is missing.", "Put it beside this file.")
            lines = filter(None, map(str.strip, read_text(file.path, limit).splitlines()))
            listing.split_lists.setdefault(split, []).extend(lines)
            listing.files.append(file)


def _describe(file: FileInfo, max_text_mb: int, listing: Listing) -> _Description:
    listing.files.append(file)
    if not file.path.lower().endswith((".yaml", ".yml")):
        lines = read_text(file.path, max_text_mb).splitlines()
        return _Description(dict(enumerate(filter(None, map(str.strip, lines)))))
    settings = _read_yaml(file.path, max_text_mb)
    with reading(file.path, "it"):
        names = settings["names"]
        items = names.items() if isinstance(names, dict) else enumerate(names)
        count, each = map(int, settings.get("kpt_shape") or (0, 0))
        _enter_splits(settings, file.path, max_text_mb, listing)
        return _Description({int(index): name.strip() for index, name in items}, (count, each))


def _folders_up(folder: str, root: str) -> Iterator[str]:
    below = folder.removeprefix(root).count("/")
    for _ in range(below + _FOLDERS_ABOVE + 1):
        yield folder
        folder = storage.split(folder)[0]


def list_yolo(
    files: Files, root: str, named_by: FileInfo | None, classes: Sequence[str], max_text_mb: int
) -> Listing:
    """The nearest file of names counts, or else `classes`. LabelImg writes one in each folder."""
    listing = Listing(FORMAT)
    describe = functools.cache(lambda file: _describe(file, max_text_mb, listing))

    @functools.cache
    def description_for(folder: str) -> _Description:
        paths = (storage.join(up, name) for up in _folders_up(folder, root) for name in NAME_FILES)
        found = [named_by] if named_by else list(filter(None, map(storage.stat, paths)))
        if not found and not classes:
            reason = "it has YOLO's labels, but no classes.txt or data.yaml names their classes."
            raise InputError(folder, reason, "Add one, or give the names as --object_classes.")
        description = describe(found[0]) if found else _Description(dict(enumerate(classes)))
        for file in found:
            # It has the splits and the keypoints, even where a nearer file has the names.
            if file.path.endswith((".yaml", ".yml")):
                description = description._replace(keypoints=describe(file).keypoints)
                break
        for index, name in description.names.items():
            listing.numbers.setdefault(name, index + 1)
        listing.keypoints = max(listing.keypoints, description.keypoints[0])
        return description

    for folder in sorted({storage.split(file.path)[0] for file in files.values()}):
        description_for(folder)
    lists = {file.path for file in listing.files}
    listing.images = list_own_files(
        {name: file for name, file in files.items() if file.path not in lists},
        lambda path: functools.partial(
            _load, path, description_for(storage.split(path)[0]), max_text_mb
        ),
    )
    return listing
