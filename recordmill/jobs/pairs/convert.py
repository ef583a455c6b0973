"""One pair of files to one record."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from recordmill import storage
from recordmill.engine.plan import Plan
from recordmill.engine.result import Entry
from recordmill.errors import InputError
from recordmill.formats import arrays
from recordmill.formats.annotations.outlines import Window
from recordmill.formats.class_ids import whole_ids
from recordmill.formats.files import read_input
from recordmill.formats.images import (
    SUFFIXES,
    Picture,
    decode_pixels,
    encode_png,
    image_form,
    open_picture,
)
from recordmill.formats.images.orientation import UPRIGHT, Oriented, exif_turns
from recordmill.inputs.input import Input
from recordmill.jobs.annotated.class_masks import draw_classes, mask_dtype
from recordmill.jobs.annotated.placing import ImageAnnotation, place, turn_of
from recordmill.jobs.masks.channels import Channels
from recordmill.jobs.masks.image_bytes import encode_image
from recordmill.jobs.masks.meanings import MaskSurvey, MaskValues
from recordmill.jobs.pairs.encoding import encode_mask
from recordmill.schemas.features import single_values
from recordmill.schemas.pairs import Pair, PairsConfig

_SURVEYED_PIXELS = 1 << 22
TOO_LARGE = "'recordmill patches' cuts an image of any size into records."


class PairStats(NamedTuple):
    """What the review needs to know of a pair's mask."""

    is_uniform: bool
    pixels: Sequence[tuple[int, int]]
    """Each class id with its count, if --class_ids is given."""
    values: Sequence[Any]
    """The fields of `MaskValues`."""


def _opened(path: str, config: PairsConfig) -> Picture:
    try:
        return open_picture(path, read_input(path), config.max_pixels)
    except InputError as error:
        reason, remedy = error.reject.reason, error.reject.remedy
        if "--max_pixels" in remedy:
            raise InputError(path, reason, f"{TOO_LARGE} {remedy}") from error
        if path.lower().endswith(arrays.SUFFIXES) and not path.lower().endswith(SUFFIXES):
            raise InputError(
                path, reason, "'recordmill patches' reads arrays and volumes."
            ) from error
        raise


def _oriented(picture: Picture) -> Oriented:
    return Oriented(picture.path, picture.size, picture.orientation)


def _turns(image: Picture, mask: Picture, config: PairsConfig) -> tuple[int, int]:
    apply_exif = config.apply_exif
    is_alike = (image.size, image.orientation) == (mask.size, mask.orientation)
    if config.keep_bytes and is_alike:
        apply_exif = False
    return exif_turns(_oriented(image), _oriented(mask), apply_exif)


def all_mask_values(path: str, config: PairsConfig) -> Collection[int]:
    mask = _opened(path, config)
    survey = MaskSurvey(mask.colouring())
    for strip in mask.strips(_SURVEYED_PIXELS):
        survey.add(strip if config.keep_bytes else whole_ids(strip, path))
    return survey.result().values or ()


def read_pair(
    pair: Input, config: PairsConfig, entry: Entry, channels: Channels | None = None
) -> Pair:
    """Leaves `PairStats` in the entry."""
    image, mask = (_opened(file.path, config) for file in pair.files)
    image_turn, mask_turn = _turns(image, mask, config)
    stored_image = encode_image(
        image, image_turn, channels or Channels(), keep_bytes=config.keep_bytes
    )
    stored_mask = encode_mask(mask, config, mask_turn, channels or Channels())
    mask_name = mask.path.removeprefix(storage.join(config.mask_dir or config.image_dir, ""))
    for name, warnings in (pair.name, stored_image.warnings), (mask_name, stored_mask.warnings):
        for warning in warnings:
            entry.warn(warning, name)
    pixels = list(stored_mask.pixels.items())
    entry.stats = tuple(PairStats(stored_mask.is_uniform, pixels, tuple(stored_mask.values)))
    forms = image_form(stored_image.data, image), image_form(stored_mask.data, mask)
    entry.saw_images(dict(zip(("image", "mask"), forms, strict=True)))
    return Pair(stored_image.data, stored_mask.data, pair.name, mask_name)


def draw_pair(pair: Input, config: PairsConfig, entry: Entry, channels: Channels) -> Pair:
    """As `read_pair`, with a mask that is drawn from the annotation's outlines."""
    image, labelled = _opened(pair.path, config), ImageAnnotation.of(pair)
    annotation = labelled.reference.load()
    turn = turn_of(_oriented(image), annotation, labelled, config.apply_exif)
    size = image.size if turn == UPRIGHT else image.upright_size
    objects, warnings = place(annotation, labelled, pair.name, size)
    dtype = mask_dtype(config.class_names)
    classes = draw_classes(objects, Window(0, 0, *size), dtype, config.on_top, pair.name)
    stored = encode_image(image, turn, channels, keep_bytes=config.keep_bytes)
    mask = encode_png(classes)
    entry.warnings += [*warnings, *((each, pair.name) for each in stored.warnings)]
    counts = np.bincount(classes.ravel())
    pixels = [(label, int(counts[label])) for label in np.flatnonzero(counts).tolist()]
    entry.stats = tuple(PairStats(len(pixels) == 1, pixels, tuple(MaskValues("grey", None))))
    entry.saw_images({"image": image_form(stored.data, image), "mask": image_form(mask)})
    own_file = storage.split(pair.files[1].path)[1] if len(pair.files) > 1 else ""
    return Pair(stored.data, mask, pair.name, own_file)


def convert_pair(pair: Input, plan: Plan[PairsConfig], entry: Entry) -> list[bytes]:
    make = draw_pair if plan.config.annotations else read_pair
    return [make(pair, plan.config, entry, plan.context).encode()]


def decode_pair(payload: bytes) -> dict[str, Any]:
    pair = Pair.decode(payload)
    pixels = {"image": decode_pixels(pair.image), "mask": decode_pixels(pair.mask, as_labels=True)}
    return pair._asdict() | pixels | single_values(payload, Pair._fields)
