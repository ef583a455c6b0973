"""A table with a row for each box."""

import functools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from recordmill.errors import InputError, Reject
from recordmill.formats.annotations.objects import (
    ANY_OBJECT,
    Annotation,
    Files,
    Format,
    ListedImage,
    Listing,
    Object,
    Reference,
    digest_of,
)
from recordmill.formats.marks import is_missing
from recordmill.formats.tables import Line, Table

FORMAT = Format("a table of boxes")
# The headings that each column may have, in lower case and without separators. The first wins.
_HEADINGS = {
    "image": "filename imagename imagepath filepath image file path imageid img frame",
    "label": "class classname label labelname category categoryname name classid categoryid "
    "classes labels tag type species celltype object objecttype objectclass",
    "left": "xmin x1 left xtl bboxx bx x",
    "top": "ymin y1 top ytl bboxy by y",
    "right": "xmax x2 right xbr",
    "bottom": "ymax y2 bottom ybr",
    "width": "bboxwidth bboxw width w",
    "height": "bboxheight bboxh height h",
    "image width": "imagewidth",
    "image height": "imageheight",
    "split": "split subset set",
}
_MOST_CLASSES = 100
# RetinaNet's table has no headings.
_BARE = {"image": 0, "left": 1, "top": 2, "right": 3, "bottom": 4, "label": 5}
_MOST_TITLES = 50
Columns = Mapping[str, int]


def _columns(line: Line) -> Columns:
    """Returns nothing unless the line has the headings of an image and a box."""
    headings = [re.sub(r"\(.*\)|[\W_]", "", cell).casefold() for cell in line.cells]
    columns = {}
    for role, words in _HEADINGS.items():
        heading = next((word for word in words.split() if word in headings), None)
        if heading:
            columns[role] = headings.index(heading)
    if {"right", "bottom"} <= columns.keys():
        for side in columns.keys() & {"width", "height"}:
            columns.setdefault(f"image {side}", columns.pop(side))
    elif not {"width", "height"} <= columns.keys():
        return {}
    return columns if {"image", "left", "top"} <= columns.keys() else {}


def _layout(table: Table) -> tuple[Columns, list[Line]]:
    """Returns the columns, and the lines below the headings."""
    for at, line in enumerate(table.lines[:_MOST_TITLES]):
        if columns := _columns(line):
            return columns, [each for each in table.lines[at:] if each.cells != line.cells]
    first = next((line for line in table.lines if line.cell(1)), None)
    if first and len(first.cells) == len(_BARE) and table.as_number(first.cells[0]) is None:
        is_bare = all(table.as_number(cell) is not None for cell in first.cells[1:5])
        if is_bare and "." in first.cells[0]:
            return _BARE, table.lines
    return {}, []


def has_boxes(path: str, text: str) -> bool:
    """Tells it from a table of samples. `text` is the file's start."""
    try:
        return bool(_layout(Table.of_text(path, text, lambda start: len(_layout(start)[0])))[0])
    except InputError:
        return False


def _object(table: Table, line: Line, columns: Columns, number: int) -> Object | None:
    """A row without a box and a class says that its image has no object."""
    has_sides = "right" not in columns or "bottom" not in columns
    roles = ["left", "top", *(("width", "height") if has_sides else ("right", "bottom"))]
    if all(is_missing(line.cell(columns[role])) or not line.cell(columns[role]) for role in roles):
        return None
    left, top, right, bottom = (table.number(line, columns[role]) for role in roles)
    if has_sides:
        right, bottom = left + right, top + bottom
    label = line.cell(columns["label"]) if "label" in columns else ANY_OBJECT
    if not label:
        raise InputError(table.path, f"line {line.number:,} has no class.", "Fill it in.")
    return Object(f"box {number}", label, (left, top, right, bottom))


def _annotation(table: Table, lines: Sequence[Line], columns: Columns) -> Annotation:
    found = (_object(table, line, columns, number) for number, line in enumerate(lines, 1))
    objects, size = list(filter(None, found)), None
    if {"image width", "image height"} <= columns.keys() and objects:
        stated = {
            tuple(round(table.number(line, columns[f"image {e}"])) for e in ("width", "height"))
            for line in lines
        }
        if len(stated) > 1:
            reason = f"the rows of {lines[0].cell(columns['image'])} differ in the image's size."
            remedy = "If those are the boxes' sides, call the columns bbox_width and bbox_height."
            raise InputError(table.path, reason, remedy)
        width, height = stated.pop()
        size = width, height
    return Annotation(objects, size)


def _given(annotation: Annotation) -> Annotation:
    return annotation


def _refuse_unknown_classes(table: Table, lines: Sequence[Line], columns: Columns) -> None:
    """Without a column of classes all boxes are of one, so none may hide under another heading."""
    headings = next((line for line in table.lines if _columns(line)), None)
    if "label" in columns or not headings:
        return
    for at, heading in enumerate(headings.cells):
        cells = {line.cell(at) for line in lines}
        words = {each for each in cells if not is_missing(each) and table.as_number(each) is None}
        if at not in columns.values() and 1 < len(words) <= _MOST_CLASSES:
            reason = f"no column is headed 'class', but '{heading}' may hold the classes."
            raise InputError(table.path, reason, "Head it 'class'. If it does not, delete it.")


def _split(table: Table, lines: Sequence[Line], columns: Columns) -> str:
    cells = {line.cell(columns["split"]).casefold() for line in lines if "split" in columns} - {""}
    if len(cells) > 1:
        image = lines[0].cell(columns["image"])
        reason = f"the rows of {image} are in several splits: {', '.join(sorted(cells))}."
        raise InputError(table.path, reason, "Give all its boxes one split.")
    return min(cells, default="")


def _list_file(name: str, path: str, max_text_mb: int, listing: Listing) -> None:
    table = Table.read(path, max_text_mb, lambda start: len(_layout(start)[0]))
    columns, lines = _layout(table)
    if not columns:
        reason = "it lacks the headings of boxes: filename, class, xmin, ymin, xmax and ymax."
        raise InputError(path, reason, "Add them above its columns.")
    _refuse_unknown_classes(table, lines, columns)
    by_image = defaultdict(list)
    for line in lines:
        by_image[line.cell(columns["image"])].append(line)
    for line in by_image.pop("", ()):
        reject = Reject(path, f"line {line.number:,} names no image.", "Fill it in, or delete it.")
        listing.strays.append((f"{name}#{line.number}", reject))
    annotations, splits = {}, {}
    for image, own in by_image.items():
        try:
            splits[image] = _split(table, own, columns)
            annotations[image] = _annotation(table, own, columns)
        except InputError as error:
            listing.images.append(ListedImage([image], error.reject, shared_file=name))
    boxes = (each.box or () for own in annotations.values() for each in own.objects)
    # No table of pixels has all its boxes within the first two.
    is_relative = all(max(box) < 2 for box in boxes)
    for image, annotation in annotations.items():
        annotation = annotation._replace(is_relative=is_relative)
        digest = digest_of(ascii(annotation).encode())
        reference = Reference(functools.partial(_given, annotation), path, digest)
        labels = tuple({each.label for each in annotation.objects})
        listing.images.append(ListedImage([image], reference, labels, None, name, splits[image]))


def list_tables(files: Files, max_text_mb: int) -> Listing:
    listing = Listing(FORMAT, files=list(files.values()))
    for name, file in sorted(files.items()):
        _list_file(name, file.path, max_text_mb, listing)
    return listing
