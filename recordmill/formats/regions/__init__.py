"""Regions drawn on a slide, as QuPath, Slideflow, ASAP and ImageScope store them."""

from collections.abc import Collection
from xml.etree import ElementTree

from recordmill.errors import InputError
from recordmill.formats.class_names import class_name
from recordmill.formats.regions.asap import from_asap
from recordmill.formats.regions.imagescope import from_imagescope
from recordmill.formats.regions.qupath import from_geojson
from recordmill.formats.regions.shapes import DERIVED, Drawing, Region, Role, import_shapely
from recordmill.formats.regions.slideflow import from_table
from recordmill.formats.text import read_text, read_xml_text

__all__ = [
    "DERIVED",
    "SUFFIXES",
    "UNCLASSIFIED",
    "Drawing",
    "Region",
    "Role",
    "import_shapely",
    "read_regions",
]

SUFFIXES = (".geojson", ".json", ".csv", ".xml")
UNCLASSIFIED = "Unclassified"
_EXPORT_AGAIN = "Export it again."


def _from_xml(text: str, path: str) -> Drawing:
    root = ElementTree.fromstring(text)
    if root.tag == "ASAP_Annotations":
        return from_asap(root)
    if root.tag == "Annotations":
        return from_imagescope(root, path)
    reason = f"it starts with <{root.tag[:40]}>, so it is neither ASAP's nor ImageScope's."
    raise InputError(path, reason, "Export GeoJSON from QuPath.")


def read_regions(
    path: str,
    max_text_mb: int,
    named_classes: Collection[str] = (),
    *,
    with_detections: bool = False,
) -> Drawing:
    """In a table, a mark for no value is a class only if it is among `named_classes`."""
    suffix = path.lower().removesuffix(".gz").rpartition(".")[2]
    try:
        if suffix == "csv":
            drawing = from_table(path, max_text_mb, named_classes)
        elif suffix == "xml":
            drawing = _from_xml(read_xml_text(path, max_text_mb), path)
        else:
            drawing = from_geojson(read_text(path, max_text_mb), with_detections)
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
