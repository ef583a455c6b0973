"""Aperio ImageScope's XML, which HALO writes too: layers of regions."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from recordmill.formats.regions.shapes import (
    DERIVED,
    Drawing,
    Points,
    Region,
    Role,
    enclosed,
    import_shapely,
    polygon,
    xml_points,
)
from recordmill.formats.regions.strokes import Stroke, join_strokes
from recordmill.formats.text import is_number

# Values of a region's Type. ImageScope writes numbers, and HALO words. Any other is the pen's.
_RECTANGLE = ("1", "rectangle")
_ELLIPSE = ("2", "ellipse")
_WITHOUT_AREA = ("3", "4", "5", "arrow", "ruler", "pin")
_ELLIPSE_CORNERS = 256
_STATED_CLASS = ("class", "classification", "label")
_CLASS_ATTRIBUTES = (*_STATED_CLASS, "description")
_DEFAULT_LAYER_NAME = re.compile(r"Layer ?\d+")


def _attributes(element: Element, headings: Mapping[str, str]) -> list[tuple[str, str]]:
    """A region's attribute is named by the id of its heading, and a layer's by a word."""
    attributes = []
    for each in element.iterfind("Attributes/Attribute"):
        name = each.get("Name", "").strip()
        attributes.append((headings.get(name, name), each.get("Value", "").strip()))
    return attributes


def _stated_class(region: Element, headings: Mapping[str, str]) -> str:
    """Returns the value of an attribute whose heading says that it is the class."""
    filled = {name.casefold(): value for name, value in _attributes(region, headings) if value}
    return next((filled[name] for name in _STATED_CLASS if name in filled), "")


def _are_numbered(regions: Sequence[Element]) -> bool:
    """Tells whether each region's text only repeats its number."""
    return all(
        each.get("Text", "").strip() in (each.get("Id"), each.get("DisplayId")) for each in regions
    )


def _class_in_attributes(element: Element, headings: Mapping[str, str]) -> str:
    attributes = _attributes(element, headings)
    filled = {name.casefold(): value for name, value in attributes if value}
    for name in _CLASS_ATTRIBUTES:
        if name in filled:
            return filled[name]
    if len(filled) > 1:
        # Among several attributes, numbers are measurements.
        return DERIVED.join(value for value in filled.values() if not is_number(value))
    if filled:
        (value,) = filled.values()
        # A lone whole number may be a grade.
        return "" if is_number(value) and not value.isdigit() else value
    if element.tag == "Annotation" and len(attributes) == 1:
        # The class is often typed over the word "Description", and the value left empty.
        name = attributes[0][0]
        return "" if name.casefold() in _CLASS_ATTRIBUTES or is_number(name) else name
    return ""


def _figure(kind: str, points: Points) -> Any:
    """Returns the area of anything but a stroke of the pen."""
    if kind in _WITHOUT_AREA or len(points) < 2:
        return polygon(())
    least, most = np.min(points, axis=0), np.max(points, axis=0)
    if kind in _RECTANGLE and len(points) == 2:
        return enclosed(import_shapely().box(*least, *most))
    if kind in _RECTANGLE:
        # Programs list the four corners around the rectangle, or row by row.
        return enclosed(import_shapely().MultiPoint(points).convex_hull)
    if len(points) > 5:
        return polygon(points)
    turn = np.linspace(0, 2 * math.pi, _ELLIPSE_CORNERS, endpoint=False)
    circle = np.c_[np.cos(turn), np.sin(turn)]
    return polygon((least + (most - least) * (1 + circle) / 2).tolist())


def _regions(layer: Element, number: int, path: str, *, negative: bool) -> Iterator[Region]:
    """Yields the layer's regions of the ordinary pen and tools, or those of the negative pen."""
    headings = {
        each.get("Id", ""): each.get("Name", "").strip() for each in layer.iter("AttributeHeader")
    }
    layer_name = layer.get("Name", "").strip()
    chosen_name = "" if _DEFAULT_LAYER_NAME.fullmatch(layer_name) else layer_name
    of_layer = chosen_name or _class_in_attributes(layer, {})
    fallback = of_layer or layer_name
    elements = list(layer.iter("Region"))
    are_numbered = _are_numbered(elements)
    # An analysis writes a layer of its own, with copies of the regions that it was given.
    is_analysis = all(each.get("InputRegionId", "0") not in ("0", "") for each in elements)
    role = Role.FRAME if is_analysis else Role.ANNOTATION
    strokes = []
    for place, each in enumerate(elements, 1):
        if (each.get("NegativeROA", "").lower() in ("1", "true")) != negative:
            continue
        name = f"layer {layer.get('Id', number)}, region {each.get('Id', place)}"
        text, in_attributes = each.get("Text", "").strip(), _class_in_attributes(each, headings)
        if are_numbered and (in_attributes or of_layer):
            text = ""
        label = _stated_class(each, headings) or chosen_name or text or in_attributes
        kind = each.get("Type", "0").lower()
        points = xml_points([*each.iter("Vertex"), *each.iter("V")])
        if kind in (*_RECTANGLE, *_ELLIPSE, *_WITHOUT_AREA) or len(points) < 2:
            yield Region(name, label or fallback, _figure(kind, points), role)
        else:
            strokes.append(Stroke(name, label, np.array(points)))
    for outline in join_strokes(strokes, path):
        shape = polygon(outline.points.tolist())
        yield Region(outline.name, outline.label or fallback, shape, role)


def _without_holes(regions: Sequence[Region], holes: Sequence[Region]) -> Iterator[Region]:
    """A region that lies within a hole of another one is an island, and stays."""
    shapely = import_shapely()
    hole_tree = shapely.STRtree([each.shape for each in holes])
    region_tree = shapely.STRtree([each.shape for each in regions])
    for region in regions:
        cut_out = []
        for at in hole_tree.query(region.shape, "intersects"):
            hole = holes[at].shape
            is_island = hole.contains_properly(region.shape) and len(
                region_tree.query(hole, "within")
            )
            if not is_island:
                cut_out.append(hole)
        yield region._replace(shape=region.shape.difference(shapely.union_all(cut_out)))


def from_imagescope(root: Element, path: str) -> Drawing:
    """What the negative pen encloses is cut out of its layer or, if it is alone there, of all."""
    regions, everywhere = list[Region](), list[Region]()
    for number, layer in enumerate(root.iter("Annotation"), 1):
        own = list(_regions(layer, number, path, negative=False))
        holes = list(_regions(layer, number, path, negative=True))
        regions += _without_holes(own, holes) if holes else own
        if not any(each.shape.area for each in own):
            everywhere += [each._replace(role=Role.ABSENT) for each in holes]
    return Drawing([*regions, *everywhere])
