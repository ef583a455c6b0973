"""The XML of "CVAT for images". Shapes of one label and group are one object."""

import functools
import io
import re
import zlib
from xml.etree import ElementTree

import numpy as np

from recordmill.errors import InputError, Reject
from recordmill.formats.annotations.objects import (
    MEND,
    Annotation,
    Files,
    Format,
    ListedImage,
    Listing,
    Object,
    Reference,
    digest_of,
    reading,
)
from recordmill.formats.annotations.outlines import Bitmap, Polygon, Size, enclosing
from recordmill.formats.text import read_xml_text

FORMAT = Format("CVAT", is_upright=True, unlabelled="skip")
_WITHOUT_AREA = ("points", "polyline", "skeleton", "cuboid")
# A tag labels the image as a whole.
_TAG = "tag"


def _numbers(element: ElementTree.Element, *names: str) -> list[float]:
    return [float(element.attrib[name]) for name in names]


def _bitmap(element: ElementTree.Element, size: Size) -> Bitmap:
    """Its runs go row by row through its own box, and start with the background."""
    left, top, width, height = map(int, _numbers(element, "left", "top", "width", "height"))
    counts = [int(each) for each in element.attrib["rle"].split(",")]
    if sum(counts) != width * height or min(counts) < 0 or width * height > 4 * size[0] * size[1]:
        raise ValueError(f"its run lengths do not fit its {width}x{height} pixels")
    pixels = np.repeat(np.arange(len(counts)) % 2 == 1, counts)
    return Bitmap.at(left, top, pixels.reshape(height, width))


def _object(element: ElementTree.Element, name: str, size: Size) -> Object:
    plain = Object(name, element.attrib["label"].strip())
    rotation = float(element.get("rotation", 0))
    if element.tag == "box":
        left, top, right, bottom = _numbers(element, "xtl", "ytl", "xbr", "ybr")
        if not rotation:
            return plain._replace(box=(left, top, right, bottom))
        turned = Polygon.rectangle((left, top, right, bottom)).rotated(rotation)
        return plain._replace(outline=[turned], may_overhang=True)
    if element.tag == "ellipse":
        ellipse = Polygon.ellipse(_numbers(element, "cx", "cy"), _numbers(element, "rx", "ry"))
        return plain._replace(outline=[ellipse.rotated(rotation)], may_overhang=True)
    if element.tag == "polygon":
        return plain._replace(outline=[Polygon.of(re.split("[,;]", element.attrib["points"]))])
    if element.tag == "mask":
        return plain._replace(outline=[_bitmap(element, size)])
    if element.tag not in _WITHOUT_AREA:
        raise ValueError(f"the shape <{element.tag[:40]}> is unknown")
    return plain


def _joined(first: Object, other: Object) -> Object:
    boxes = [each.box for each in (first, other) if each.box]
    return first._replace(
        box=enclosing(boxes) if boxes else None,
        outline=[*first.outline, *other.outline],
        may_overhang=first.may_overhang or other.may_overhang,
    )


def _load(path: str, packed: bytes, max_pixels: int) -> Annotation:
    image = ElementTree.fromstring(zlib.decompress(packed))
    with reading(path, f"the size of {image.get('name')}"):
        width, height = map(round, _numbers(image, "width", "height"))
    # No mask is unpacked at a size that the image's own limit would refuse.
    most = min(width, max_pixels // max(height, 1)), height
    objects: dict[object, Object] = {}
    for number, element in enumerate(image, 1):
        if element.tag == _TAG:
            continue
        with reading(path, f"shape {number} of {image.get('name')}"):
            own = _object(element, f"shape {number}", most)
        group = element.get("group_id", "0")
        key = number if group == "0" else (own.label, group)
        objects[key] = _joined(objects[key], own) if key in objects else own
    return Annotation(list(objects.values()), (width, height))


def _list_file(name: str, path: str, max_text_mb: int, max_pixels: int, listing: Listing) -> None:
    declared, ids = list[str](), set[tuple[str | None, str | None]]()
    for _, element in ElementTree.iterparse(io.StringIO(read_xml_text(path, max_text_mb))):
        if element.tag == "track":
            raise InputError(path, "it has the tracks of a video.", "Export as 'CVAT for images'.")
        if element.tag == "label":
            declared.append((element.findtext("name") or "").strip())
            if element.findtext("type") != _TAG and not element.findtext("parent"):
                listing.numbers.setdefault(declared[-1], len(listing.numbers) + 1)
        if element.tag != "image":
            continue
        image, split = element.attrib["name"], element.attrib.pop("subset", "")
        # They change when images are added, and would make all later ones count as changed.
        id_ = element.attrib.pop("task_id", None), element.attrib.pop("id", None)
        labels = {each.attrib["label"].strip() for each in element if each.tag != _TAG}
        unknown = sorted(labels.difference(declared)) if declared else []
        reference: Reference | Reject
        if unknown:
            reference = Reject(path, f"{image} has the unknown class '{unknown[0]}'.", MEND)
        elif id_[1] is not None and id_ in ids:
            reference = Reject(path, f"the id {id_[1]} of {image} is used twice.", MEND)
        else:
            element.tail = None
            text = ElementTree.tostring(element)
            load = functools.partial(_load, path, zlib.compress(text, 1), max_pixels)
            reference = Reference(load, path, digest_of(text))
        ids.add(id_)
        listing.images.append(ListedImage([image], reference, tuple(labels), None, name, split))
        element.clear()


def list_cvat(files: Files, max_text_mb: int, max_pixels: int) -> Listing:
    listing = Listing(FORMAT, files=list(files.values()))
    for name, file in sorted(files.items()):
        with reading(file.path, "its XML"):
            _list_file(name, file.path, max_text_mb, max_pixels, listing)
    return listing
