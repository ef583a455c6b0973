"""Regions drawn on a slide, as QuPath, Slideflow, ASAP and ImageScope store them."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from recordmill.errors import InputError, import_extra
from recordmill.formats.class_names import class_name
from recordmill.formats.tables import Line, Table
from recordmill.formats.text import read_text

SUFFIXES = (".geojson", ".json", ".csv", ".xml")
UNCLASSIFIED = "Unclassified"
_EXPORT_AGAIN = "Export it again."
_CSV_HEADINGS = ("roi_name", "x_base", "y_base")
_DETECTIONS = ("detection", "cell", "tile")
_ELLIPSE_CORNERS = 256
_MOST_COORDINATE = 1e9

Points = Sequence[Sequence[float]]


class Region(NamedTuple):
    name: str
    """By which its author can find it in the file."""
    label: str
    shape: Any
    """Shapely's, in full-size pixels. It is empty for a point, a line or a ruler."""


class Drawing(NamedTuple):
    regions: list[Region]
    detections: int = 0
    """Cells and the like, which a program found and which are not among the regions."""
    starts_at_the_scan: bool = False
    """Whether (0, 0) is the corner of the scanned area, and not that of the slide."""


def import_shapely() -> Any:
    return import_extra("shapely", "slides", "Reading regions")


def _area(shape: Any) -> Any:
    """A freehand outline often crosses itself. All that it encloses counts."""
    shapely = import_shapely()
    if not (abs(shapely.get_coordinates(shape)) < _MOST_COORDINATE).all():
        raise ValueError("a coordinate is not a number of pixels")
    if shape.geom_type == "GeometryCollection":
        return shapely.union_all([_area(part) for part in shape.geoms])
    if "Polygon" not in shape.geom_type:
        return shapely.Polygon()
    return shapely.make_valid(shape, method="structure", keep_collapsed=False)


def _polygon(points: Points) -> Any:
    return _area(import_shapely().Polygon(points if len(points) > 2 else None))


def _features(document: Any) -> list[Any]:
    if isinstance(document, list):
        return document
    return list(document["features"]) if document["type"] == "FeatureCollection" else [document]


def _qupath_class(classification: Any) -> str:
    if not isinstance(classification, dict):
        return str(classification or "")
    return str(classification.get("name") or ": ".join(classification.get("names", ())))


def _from_geojson(text: str) -> Drawing:
    shapely, regions, detections = import_shapely(), [], 0
    for number, feature in enumerate(_features(json.loads(text)), 1):
        properties = feature.get("properties") or {}
        # Before version 0.3, QuPath told the kind of object by the id.
        kind = properties.get("objectType") or properties.get("object_type") or feature.get("id")
        if str(kind).lower().removeprefix("path").removesuffix("object") in _DETECTIONS:
            detections += 1
            continue
        geometry = feature["geometry"] if feature["type"] == "Feature" else feature
        shape = _area(shapely.geometry.shape(geometry)) if geometry else shapely.Polygon()
        name = str(properties.get("name") or f"feature {number:,}")
        regions.append(Region(name, _qupath_class(properties.get("classification")), shape))
    return Drawing(regions, detections, starts_at_the_scan=True)


def _with_holes(regions: list[Region]) -> list[Region]:
    """In Slideflow's table, an outline within one of its class is a hole, and so on in turn."""
    shapely, around = import_shapely(), defaultdict(list)
    shapes = np.array([each.shape for each in regions], object)
    for outer, inner in shapely.STRtree(shapes).query(shapes, "contains").T.tolist():
        if regions[outer].label == regions[inner].label and not shapes[outer].equals(shapes[inner]):
            around[inner].append(outer)
    holes = {inner for inner, outers in around.items() if len(outers) % 2}
    for inner in holes:
        outer = min(around[inner], key=lambda at: regions[at].shape.area)
        shapes[outer] = shapes[outer].difference(regions[inner].shape)
    return [each._replace(shape=shapes[at]) for at, each in enumerate(regions) if at not in holes]


def _from_table(path: str, max_text_mb: int) -> Drawing:
    def is_headings(line: Line) -> bool:
        return set(_CSV_HEADINGS) <= set(map(str.casefold, line.cells))

    table = Table.read(path, max_text_mb, lambda start: any(map(is_headings, start.lines)))
    if not (headings := next(filter(is_headings, table.lines), None)):
        reason = "it lacks the headings of Slideflow's regions: ROI_Name, X_base and Y_base."
        raise InputError(path, reason, "Add them, or export GeoJSON from QuPath.")
    name, x, y = (table.column(headings, each) for each in _CSV_HEADINGS)
    has_labels = "label" in map(str.casefold, headings.cells)
    label = table.column(headings, "label") if has_labels else len(headings.cells)
    outlines, labels = defaultdict(list), dict[str, str]()
    for line in itertools.dropwhile(lambda each: each.number <= headings.number, table.lines):
        if not is_headings(line):
            if any(line.cells[len(headings.cells) :]):
                reason = f"line {line.number:,} has more cells than there are headings."
                raise InputError(path, reason, "Put quotes around a cell with the separator.")
            own = line.cell(label)
            if not line.cell(name) or labels.setdefault(line.cell(name), own) != own:
                reason = f"line {line.number:,} has no ROI_Name, or a second label for one."
                raise InputError(path, reason, "Give each region one name and one label.")
            point = table.number(line, x), table.number(line, y)
            outlines[line.cell(name), own].append(point)
    regions = [Region(name, label, _polygon(points)) for (name, label), points in outlines.items()]
    return Drawing(_with_holes(regions) if regions else [])


def _points(elements: Sequence[ElementTree.Element]) -> Points:
    # Both programs write the decimal mark of the computer's language.
    return [[float(each.attrib[axis].replace(",", ".")) for axis in "XY"] for each in elements]


def _from_asap(root: ElementTree.Element) -> Iterator[Region]:
    for number, each in enumerate(root.iter("Annotation"), 1):
        corners = sorted(each.iter("Coordinate"), key=lambda at: int(at.get("Order", 0)))
        is_area = each.get("Type", "").lower() not in ("dot", "pointset", "measurement")
        group = each.get("PartOfGroup", "None")
        yield Region(
            each.get("Name") or f"annotation {number:,}",
            "" if group == "None" else group,
            _polygon(_points(corners) if is_area else ()),
        )


def _imagescope_shape(region: ElementTree.Element) -> Any:
    kind = region.get("Type", "0").lower()
    points = _points([*region.iter("Vertex"), *region.iter("V")])
    if len(points) == 2 and kind in ("1", "rectangle"):
        return _area(import_shapely().box(*points[0], *points[1]))
    if len(points) == 2 and kind in ("2", "ellipse"):
        turn = np.linspace(0, 2 * math.pi, _ELLIPSE_CORNERS, endpoint=False)
        radii = np.subtract(points[1], points[0]) / 2
        points = (points[0] + radii * (1 + np.c_[np.cos(turn), np.sin(turn)])).tolist()
    return _polygon(points)


def _from_imagescope(root: ElementTree.Element) -> Iterator[Region]:
    """What the negative pen encloses is cut out of its layer or, if it is alone there, of all."""
    layers, everywhere = [], []
    for number, layer in enumerate(root.iter("Annotation"), 1):
        regions, holes = [], []
        for place, each in enumerate(layer.iter("Region"), 1):
            name = f"layer {layer.get('Id', number)}, region {each.get('Id', place)}"
            label, shape = layer.get("Name") or each.get("Text", ""), _imagescope_shape(each)
            if each.get("NegativeROA") == "1":
                holes.append(shape)
            else:
                regions.append(Region(name, label, shape))
        layers.append((regions, holes))
        everywhere += [] if regions else holes
    for regions, holes in layers:
        cut_out = import_shapely().union_all([*holes, *everywhere])
        yield from (each._replace(shape=each.shape.difference(cut_out)) for each in regions)


def _from_xml(text: str, path: str) -> Drawing:
    if "<!ENTITY" in text:
        raise InputError(path, "it defines XML entities, as no viewer's file does.", _EXPORT_AGAIN)
    root = ElementTree.fromstring(text.lstrip())
    if not (
        read := {"ASAP_Annotations": _from_asap, "Annotations": _from_imagescope}.get(root.tag)
    ):
        reason = f"it starts with <{root.tag[:40]}>, so it is neither ASAP's nor ImageScope's."
        raise InputError(path, reason, "Export GeoJSON from QuPath.")
    return Drawing(list(read(root)))


def read_regions(path: str, max_text_mb: int) -> Drawing:
    suffix = path.lower().removesuffix(".gz").rpartition(".")[2]
    try:
        if suffix == "csv":
            drawing = _from_table(path, max_text_mb)
        else:
            text = read_text(path, max_text_mb)
            drawing = _from_xml(text, path) if suffix == "xml" else _from_geojson(text)
    except (
        *(ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError),
        *(ElementTree.ParseError, import_shapely().errors.ShapelyError),
    ) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)[:200]
        kind = {"xml": "XML", "csv": "a table"}.get(suffix, "GeoJSON")
        reason = f"it cannot be read as {kind} of regions: {cause.rstrip('.')}."
        raise InputError(path, reason, _EXPORT_AGAIN) from error
    regions = [
        each._replace(label=class_name(each.label.strip(), path) or UNCLASSIFIED)
        for each in drawing.regions
    ]
    return drawing._replace(regions=regions)
