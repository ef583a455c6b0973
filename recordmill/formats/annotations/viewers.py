"""The regions of QuPath, ASAP and ImageScope as objects, by the readers that `tiles` uses."""

import functools

from recordmill.formats.annotations.objects import (
    Annotation,
    Files,
    Format,
    Listing,
    Object,
    list_own_files,
)
from recordmill.formats.annotations.outlines import Polygon
from recordmill.formats.regions import (
    UNCLASSIFIED,
    Region,
    Role,
    import_shapely,
    read_regions,
)

FORMAT = Format("QuPath, ASAP or ImageScope", is_upright=False)


def _object(region: Region) -> Object:
    parts = [
        Polygon.of(part.exterior.coords)._replace(
            holes=[Polygon.of(ring.coords) for ring in part.interiors]
        )
        for part in import_shapely().get_parts(region.shape)
        if not part.is_empty
    ]
    return Object(region.name, region.label, outline=parts, may_overhang=True)


def _load(path: str, max_text_mb: int) -> Annotation:
    drawing = read_regions(path, max_text_mb, with_detections=True)
    # QuPath finds cells within a region, which is no object itself unless it was given a class.
    regions = [
        each
        for each in drawing.regions
        if each.role is Role.DETECTION
        or (
            each.role is Role.ANNOTATION and not (drawing.detections and each.label == UNCLASSIFIED)
        )
    ]
    return Annotation(list(map(_object, regions)), starts_at_the_scan=drawing.starts_at_the_scan)


def list_regions(files: Files, max_text_mb: int) -> Listing:
    import_shapely()
    images = list_own_files(files, lambda path: functools.partial(_load, path, max_text_mb))
    return Listing(FORMAT, images)
