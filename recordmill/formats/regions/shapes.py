"""What the regions of every viewer have in common."""

import enum
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

from recordmill.errors import import_extra

# Between a class and one that is derived from it, as in "Tumor: Positive".
DERIVED = ": "
_MOST_COORDINATE = 1e9

Points = Sequence[Sequence[float]]


class Role(enum.Enum):
    """What its viewer means by a region."""

    ANNOTATION = enum.auto()
    DETECTION = enum.auto()
    """A cell or the like, which a program found. It is read only on request."""
    FRAME = enum.auto()
    """It holds annotations, as a TMA core does, and stands in for them if the file has none."""
    IGNORED = enum.auto()
    """It is left out, unless its class is asked for."""
    ABSENT = enum.auto()
    """It is left out whatever its class, as a missing TMA core is."""


class Region(NamedTuple):
    name: str
    """By which its author can find it in the file."""
    label: str
    shape: Any
    """Shapely's, in full-size pixels. It is empty for a point, a line or a ruler."""
    role: Role = Role.ANNOTATION


class Drawing(NamedTuple):
    regions: list[Region]
    detections: int = 0
    """How many the file has, whether or not they are among the regions."""
    starts_at_the_scan: bool = False
    """Whether (0, 0) is the corner of the scanned area, and not that of the slide."""


def import_shapely() -> Any:
    return import_extra("shapely", "slides", "Reading regions")


def enclosed(shape: Any) -> Any:
    """A freehand outline often crosses itself. All that it encloses counts."""
    shapely = import_shapely()
    if not (abs(shapely.get_coordinates(shape)) < _MOST_COORDINATE).all():
        raise ValueError("a coordinate is not a number of pixels")
    if shape.geom_type == "GeometryCollection":
        return shapely.union_all([enclosed(part) for part in shape.geoms])
    if "Polygon" not in shape.geom_type:
        return shapely.Polygon()
    return shapely.make_valid(shape, method="structure", keep_collapsed=False)


def polygon(points: Points) -> Any:
    return enclosed(import_shapely().Polygon(points if len(points) > 2 else None))


def xml_points(elements: Iterable[ElementTree.Element]) -> Points:
    # ASAP and ImageScope write the decimal mark of the computer's language.
    points = [[float(each.attrib[axis].replace(",", ".")) for axis in "XY"] for each in elements]
    if not all(abs(value) < _MOST_COORDINATE for point in points for value in point):
        raise ValueError("a coordinate is not a number of pixels")
    return points
