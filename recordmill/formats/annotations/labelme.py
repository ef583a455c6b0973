"""LabelMe's JSON. Shapes of one label and group are one object."""

import base64
import functools
import json
import math
from typing import Any

from recordmill.formats.annotations.objects import (
    Annotation,
    Files,
    Format,
    Listing,
    Object,
    list_own_files,
    reading,
)
from recordmill.formats.annotations.outlines import Bitmap, Part, Polygon
from recordmill.formats.images import open_picture
from recordmill.formats.text import read_text

FORMAT = Format("LabelMe", is_upright=True)
_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def _part(shape: Any, path: str, max_pixels: int) -> Part | None:
    kind = shape.get("shape_type") or "polygon"
    if kind in _WITHOUT_AREA:
        return None
    polygon = Polygon.of(shape["points"])
    if kind == "rectangle":
        return Polygon.rectangle(polygon.corners)
    if kind == "circle":
        centre, on_the_rim = polygon.points.tolist()
        return Polygon.ellipse(centre, [math.dist(centre, on_the_rim)] * 2)
    if kind == "mask":
        pixels = open_picture(path, base64.b64decode(shape["mask"]), max_pixels).stored()
        left, top, *_ = polygon.corners
        return Bitmap.at(int(left), int(top), pixels[..., 0] > 0)
    if kind not in ("polygon", "rotation", "oriented_rectangle"):
        raise ValueError(f"its shape_type '{kind}' is unknown")
    return polygon


def _load(path: str, max_text_mb: int, max_pixels: int) -> Annotation:
    with reading(path, "its JSON"):
        document = json.loads(read_text(path, max_text_mb))
        shapes = list(document["shapes"])
        width, height = (int(document.get(side) or 0) for side in ("imageWidth", "imageHeight"))
    objects: dict[object, Object] = {}
    for number, shape in enumerate(shapes, 1):
        with reading(path, f"shape {number}"):
            label, group = str(shape["label"]).strip(), shape.get("group_id")
            key = number if group is None else (label, group)
            own = objects.setdefault(key, Object(f"shape {number}", label))
            part = _part(shape, path, max_pixels)
            if part:
                overhangs = own.may_overhang or shape.get("shape_type") == "circle"
                objects[key] = own._replace(outline=[*own.outline, part], may_overhang=overhangs)
    return Annotation(list(objects.values()), (width, height) if width and height else None)


def list_labelme(files: Files, max_text_mb: int, max_pixels: int) -> Listing:
    def loader(path: str) -> functools.partial[Annotation]:
        return functools.partial(_load, path, max_text_mb, max_pixels)

    return Listing(FORMAT, list_own_files(files, loader))
