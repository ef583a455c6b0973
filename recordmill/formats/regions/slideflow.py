"""Slideflow's table of outlines. Its labels are QuPath's, from which it is exported."""

import itertools
from collections import defaultdict
from collections.abc import Collection

import numpy as np

from recordmill.errors import InputError
from recordmill.formats.marks import marks_in
from recordmill.formats.regions.qupath import role_of_class
from recordmill.formats.regions.shapes import Drawing, Region, import_shapely, polygon
from recordmill.formats.tables import Line, Table

_CSV_HEADINGS = ("roi_name", "x_base", "y_base")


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


def from_table(path: str, max_text_mb: int, named_classes: Collection[str]) -> Drawing:
    def is_headings(line: Line) -> bool:
        return set(_CSV_HEADINGS) <= set(map(str.casefold, line.cells))

    table = Table.read(path, max_text_mb, lambda start: any(map(is_headings, start.lines)))
    headings = next(filter(is_headings, table.lines), None)
    if not headings:
        reason = "it lacks the headings of Slideflow's regions: ROI_Name, X_base and Y_base."
        raise InputError(path, reason, "Add them, or export GeoJSON from QuPath.")
    name, x, y = (table.column(headings, each) for each in _CSV_HEADINGS)
    has_labels = "label" in map(str.casefold, headings.cells)
    label = table.column(headings, "label") if has_labels else len(headings.cells)
    named = {each.casefold() for each in named_classes}
    marks = marks_in({line.cell(label) for line in table.lines}, "label", ())
    no_class = {mark for mark in marks if mark.casefold() not in named}
    outlines, labels = defaultdict(list), dict[str, str]()
    for line in itertools.dropwhile(lambda each: each.number <= headings.number, table.lines):
        if not is_headings(line):
            if any(line.cells[len(headings.cells) :]):
                reason = f"line {line.number:,} has more cells than there are headings."
                raise InputError(path, reason, "Put quotes around a cell with the separator.")
            own = "" if line.cell(label) in no_class else line.cell(label)
            if not line.cell(name) or labels.setdefault(line.cell(name), own) != own:
                reason = f"line {line.number:,} has no ROI_Name, or a second label for one."
                raise InputError(path, reason, "Give each region one name and one label.")
            point = table.number(line, x), table.number(line, y)
            outlines[line.cell(name), own].append(point)
    regions = [
        Region(name, label, polygon(points), role_of_class(label))
        for (name, label), points in outlines.items()
    ]
    return Drawing(_with_holes(regions) if regions else [])
