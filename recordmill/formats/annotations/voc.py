"""Pascal VOC's XML, as LabelImg writes it too, with the splits in ImageSets."""

import functools
from collections.abc import Iterator
from xml.etree import ElementTree

from recordmill import storage
from recordmill.formats.annotations.objects import (
    Annotation,
    Files,
    Format,
    Listing,
    Object,
    list_own_files,
    reading,
)
from recordmill.formats.annotations.outlines import Corners
from recordmill.formats.text import read_text, read_xml_text
from recordmill.storage import FileInfo

FORMAT = Format("Pascal VOC", has_difficult=True)


def _number(element: ElementTree.Element, tag: str) -> float:
    text = element.findtext(tag)
    if text is None:
        raise KeyError(tag)
    return float(text.replace(",", "."))


def _box(element: ElementTree.Element) -> Corners:
    """VOC numbers pixels from 1, and a box includes its last. Equal corners are a stray click."""
    left, top, right, bottom = (
        _number(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax")
    )
    if left >= right or top >= bottom:
        return left, top, right, bottom
    return left - min(max(left, 0), 1), top - min(max(top, 0), 1), right, bottom


def _load(path: str, max_text_mb: int) -> Annotation:
    with reading(path, "its XML"):
        root = ElementTree.fromstring(read_xml_text(path, max_text_mb))
        if root.tag != "annotation":
            raise ValueError(f"it starts with <{root.tag[:40]}>, and not with <annotation>")
        width, height = (
            round(float((root.findtext(f"size/{side}") or "").strip() or 0))
            for side in ("width", "height")
        )
    objects = []
    for number, element in enumerate(root.iterfind("object"), 1):
        with reading(path, f"object {number}"):
            label = (element.findtext("name") or "").strip()
            if not label:
                raise KeyError("name")
            is_difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
            objects.append(
                Object(f"object {number}", label, _box(element), is_difficult=is_difficult)
            )
    return Annotation(objects, (width, height) if width and height else None)


def _image_sets(folder: str) -> Iterator[tuple[str, FileInfo]]:
    places = [
        storage.join(root, sets)
        for root in (folder, storage.split(folder)[0])
        for sets in ("ImageSets/Main", "ImageSets")
    ]
    for place in places:
        found = {
            name: storage.stat(storage.join(place, f"{name}.txt"))
            for name in ("trainval", "train", "val", "test")
        }
        lists = {name: file for name, file in found.items() if file}
        both = lists.pop("trainval", None)
        if both and not lists.keys() & {"train", "val"}:
            lists["train"] = both
        if lists:
            yield from lists.items()
            return


def list_voc(files: Files, folder: str, max_text_mb: int) -> Listing:
    images = list_own_files(files, lambda path: functools.partial(_load, path, max_text_mb))
    listing = Listing(FORMAT, images)
    for split, file in _image_sets(folder):
        lines = read_text(file.path, max_text_mb).splitlines()
        listing.split_lists[split] = [line.strip() for line in lines if line.strip()]
        listing.files.append(file)
    return listing
