"""QuPath's GeoJSON, also after a table library such as GeoPandas has saved it again."""

import ast
import json
import math
from collections.abc import Iterator
from typing import Any

from recordmill.formats.regions.shapes import (
    DERIVED,
    Drawing,
    Region,
    Role,
    enclosed,
    import_shapely,
)

_DETECTIONS = ("detection", "cell", "tile")
_CORE, _ROOT = "tmacore", "root"
# The one class with an asterisk that does not mark what to leave out.
_REGION_CLASS = "Region*"
# What a missing classification becomes when a whole column is turned into text.
_NO_CLASS = ("None", "null", "nan", "NaN", "<NA>", "NA", "N/A", "#N/A", "NULL")
# The calls in which Python and NumPy print a plain value.
_WRAPPERS = ("array", "np.str_", "OrderedDict")
_LONGEST_CLASSIFICATION = 10_000


def role_of_class(label: str) -> Role:
    """QuPath ignores a class whose name ends in an asterisk."""
    names = [name.strip() for name in label.split(DERIVED)]
    if any(name.endswith("*") and name != _REGION_CLASS for name in names):
        return Role.IGNORED
    return Role.FRAME if names[-1] == _REGION_CLASS else Role.ANNOTATION


def _as_data(node: ast.expr | None) -> Any:
    """Returns the dicts, lists and constants in Python's text. Nothing in it is run."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.List | ast.Tuple):
        return [_as_data(each) for each in node.elts]
    if isinstance(node, ast.Dict):
        return dict(zip(map(_as_data, node.keys), map(_as_data, node.values), strict=True))
    if isinstance(node, ast.Call) and ast.unparse(node.func) in _WRAPPERS and node.args:
        value = _as_data(node.args[0])
        return dict(value) if ast.unparse(node.func) == "OrderedDict" else value
    # Such as a negative colour, which is of no use here. As a name it is refused.
    return NotImplemented


def _parsed(text: str) -> Any:
    """Returns what JSON or Python's repr holds, or None if the text is neither."""
    if len(text) > _LONGEST_CLASSIFICATION:
        return None
    try:
        return json.loads(text)
    except ValueError:
        pass
    try:
        return _as_data(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, MemoryError):
        return None


def _class_in_text(text: str) -> str:
    if text in _NO_CLASS:
        return ""
    if not text.startswith(("{", "[", '"', "OrderedDict(")):
        return text
    value = _parsed(text)
    is_names = isinstance(value, list) and all(isinstance(each, str) for each in value)
    if is_names or isinstance(value, dict | str):
        return _class_of(value)
    if text.startswith("{"):
        raise ValueError(f"the classification {text[:80]} is neither JSON nor a Python dict")
    return text


def _class_of(classification: Any) -> str:
    if classification is None or (isinstance(classification, float) and math.isnan(classification)):
        return ""
    if isinstance(classification, str):
        return _class_in_text(classification.strip())
    if isinstance(classification, int | float):
        return str(classification)
    if isinstance(classification, list):
        return DERIVED.join(filter(None, map(_name, classification)))
    if not isinstance(classification, dict):
        raise TypeError("a classification has a name that is not text")
    if classification.get("names"):
        return _class_of(classification["names"])
    own = _name(classification.get("name"))
    return DERIVED.join(filter(None, [_class_of(classification.get("parentClass")), own]))


def _name(name: Any) -> str:
    """A name within a classification was typed by someone, so even None is a class."""
    return name.strip() if isinstance(name, str) else _class_of(name)


def _label(properties: Any) -> str:
    """pandas and GDAL can flatten the classification into a column for each of its keys."""
    flattened = [f"classification{mark}{key}" for key in ("names", "name") for mark in "._"]
    labels = (_class_of(properties.get(key)) for key in ("classification", *flattened))
    return next(filter(None, labels), "")


def _features(document: Any) -> Iterator[Any]:
    """Also yields the children, which an export of the hierarchy keeps inside their parents."""
    if isinstance(document, list):
        for each in document:
            yield from _features(each)
    elif "root" in document and "type" not in document:
        yield from _features(document["root"])
    elif document["type"] == "FeatureCollection":
        yield from _features(document["features"])
    else:
        yield document
        properties = document.get("properties") or {}
        children = properties.get("childObjects", properties.get("children"))
        if isinstance(children, list):
            yield from _features([each for each in children if isinstance(each, dict)])


def _kind(feature: Any, properties: Any) -> str:
    """Returns the same word for tmaCore, tma_core and TMACoreObject, and so on."""
    stated = properties.get("objectType") or properties.get("object_type")
    # Before version 0.3, QuPath told the kind of object by the id.
    legacy_id = str(feature.get("id") or properties.get("id"))
    if not stated and legacy_id.endswith("Object"):
        stated = legacy_id
    word = str(stated or properties.get("type")).lower().replace("_", "")
    return word.removeprefix("path").removesuffix("object")


def _role(kind: str, label: str, properties: Any) -> Role:
    if kind in _DETECTIONS and role_of_class(label) is Role.ANNOTATION:
        return Role.DETECTION
    if kind != _CORE:
        return role_of_class(label)
    if str(properties.get("isMissing")).lower() in ("true", "1", "1.0"):
        return Role.ABSENT
    return role_of_class(label) if label else Role.FRAME


def from_geojson(text: str, with_detections: bool = False) -> Drawing:
    shapely = import_shapely()
    regions, detections = [], 0
    for number, feature in enumerate(_features(json.loads(text)), 1):
        properties = feature.get("properties") or {}
        kind = _kind(feature, properties)
        if kind in _DETECTIONS:
            detections += 1
        if kind != _ROOT and (with_detections or kind not in _DETECTIONS):
            geometry = feature["geometry"] if feature["type"] == "Feature" else feature
            shape = enclosed(shapely.geometry.shape(geometry)) if geometry else shapely.Polygon()
            name = str(properties.get("name") or f"feature {number:,}")
            label = _label(properties)
            regions.append(Region(name, label, shape, _role(kind, label, properties)))
    return Drawing(regions, detections, starts_at_the_scan=True)
