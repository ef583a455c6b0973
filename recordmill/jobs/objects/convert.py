"""One image and its annotation to a record, or to one for each tile."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from recordmill.engine.plan import Plan
from recordmill.engine.result import Entry
from recordmill.errors import InputError
from recordmill.formats.annotations.objects import Annotation
from recordmill.formats.annotations.outlines import Size, Window
from recordmill.formats.files import read_input
from recordmill.formats.images import Picture, encode_png, image_form, open_picture
from recordmill.formats.images.orientation import UPRIGHT, Oriented
from recordmill.formats.slide import open_slide
from recordmill.inputs.input import Input
from recordmill.jobs.annotated.placing import BoxIndex, ImageAnnotation, Placed, place, turn_of
from recordmill.jobs.masks.image_bytes import encode_image, tile_encoder
from recordmill.jobs.objects.records import object_values, source_id
from recordmill.jobs.objects.tiling import VisibleObject, is_a_slide, shown_in, tiles_of
from recordmill.schemas.description import ImageForm
from recordmill.schemas.example import MAX_RECORD_BYTES, encode_lists
from recordmill.schemas.objects import FILENAME, IMAGE, MASK, ObjectsConfig

_TILE_IT = "Cut it into tiles, with --tile_size."
_IN_NO_TILE = "Objects that are in no tile, since none has --min_visible of them."


class ImageStats(NamedTuple):
    """What the review needs to know of an image's records."""

    objects: Sequence[tuple[int, int]]
    """Each class with its count."""
    sizes: Sequence[tuple[int, int]]
    """By the power of two that a box's side is nearest below, its count."""
    empty_records: int


class _Canvas(NamedTuple):
    size: Size
    encode: Callable[[Window], bytes]
    origin: Sequence[int] = (0, 0)
    picture: Picture | None = None


@contextlib.contextmanager
def _opened(
    each: Input, annotation: Annotation, plan: Plan[ObjectsConfig], entry: Entry
) -> Iterator[_Canvas]:
    config = plan.config
    if is_a_slide(each.path):
        if not config.tile_size:
            raise InputError(each.path, "it is a whole slide.", _TILE_IT)
        with open_slide(each.path) as slide:

            def read(tile: Window) -> bytes:
                region = slide.read_level(tile.left, tile.top, 0, tile.shape[::-1])
                return encode_png(np.asarray(region))

            yield _Canvas((slide.width, slide.height), read, slide.origin)
        return
    picture = open_picture(each.path, read_input(each.path), config.max_pixels)
    oriented = Oriented(each.path, picture.size, picture.orientation)
    turn = turn_of(oriented, annotation, ImageAnnotation.of(each), config.apply_exif)
    size = picture.size if turn == UPRIGHT else picture.upright_size
    if config.tile_size:
        encode, warnings = tile_encoder(picture, turn, plan.context.channels)
        whole = Window(0, 0, *size)
        yield _Canvas(size, lambda tile: encode(tile.within(whole)))
    else:
        data, warnings = encode_image(picture, turn, plan.context.channels)
        yield _Canvas(size, lambda _: data, picture=picture)
    for warning in warnings:
        entry.warn(warning, each.name)


def _views(
    each: Input, objects: Sequence[Placed], size: Size, config: ObjectsConfig, entry: Entry
) -> Iterator[tuple[Window, list[VisibleObject]]]:
    """Yields what each record shows."""
    if not config.tile_size:
        yield Window(0, 0, *size), [VisibleObject(own, own.box, own.area) for own in objects]
        return
    index = BoxIndex(objects, [own.box for own in objects])
    unseen = {id(own): own for own in objects}
    for tile in tiles_of(size, config):
        inside = (shown_in(tile, own, config.min_visible) for own in index.within(tile))
        shown = list(filter(None, inside))
        for own in shown:
            unseen.pop(id(own.placed), None)
        if shown or config.empty_tiles or each.split != "train":
            yield tile, shown
    entry.warnings += [(_IN_NO_TILE, f"{each.name} ({own.drawn.name})") for own in unseen.values()]


def _size_bin(shown: VisibleObject) -> int:
    left, top, right, bottom = shown.box
    return max(math.floor(math.log2((right - left) * (bottom - top)) / 2), 0)


def convert_image(each: Input, plan: Plan[ObjectsConfig], entry: Entry) -> Iterator[bytes]:
    config, labelled, features = plan.config, ImageAnnotation.of(each), plan.features or {}
    annotation = labelled.reference.load()
    classes, sizes, empty_records = Counter[int](), Counter[int](), 0
    with _opened(each, annotation, plan, entry) as canvas:
        objects, warnings = place(annotation, labelled, each.name, canvas.size, canvas.origin)
        entry.warnings += warnings
        for window, shown in _views(each, objects, canvas.size, config, entry):
            data = canvas.encode(window)
            forms = {IMAGE: image_form(data, canvas.picture)}
            if config.masks:
                forms[MASK] = ImageForm(
                    formats=("PNG",), dtypes=("uint8",), shape=(*window.shape, 1)
                )
            entry.saw_images(forms)
            number = annotation.image_id
            if number is None or config.tile_size or not plan.context.has_own_ids:
                number = source_id(each.name, window.top, window.left)
            values: dict[str, Any] = {
                IMAGE: [data],
                FILENAME: [each.name.encode()],
                "image/format": [forms[IMAGE].formats[0].lower().encode()],
                "image/source_id": [str(number).encode()],
            }
            values |= object_values(shown, window, features, plan.context.keypoints)
            if len(data) + sum(map(len, values.get(MASK, ()))) > MAX_RECORD_BYTES:
                raise InputError(each.path, "its record would be over 2 GB.", _TILE_IT)
            yield encode_lists({key: (features[key].stored, own) for key, own in values.items()})
            classes.update(own.placed.number for own in shown)
            sizes.update(map(_size_bin, shown))
            empty_records += not shown
    entry.stats = tuple(ImageStats(sorted(classes.items()), sorted(sizes.items()), empty_records))
