"""Images with one id for each instance, as Cellpose and StarDist use."""

import functools
import re

import numpy as np

from recordmill.errors import InputError
from recordmill.formats.annotations.objects import (
    ANY_OBJECT,
    Annotation,
    Files,
    Format,
    ListedImage,
    Listing,
    Object,
    Reference,
)
from recordmill.formats.annotations.outlines import Bitmap
from recordmill.formats.class_ids import whole_ids
from recordmill.formats.files import read_input
from recordmill.formats.images import open_picture

FORMAT = Format("label images")
_ENDING = re.compile(r"(?i)[-_](cp_)?(masks?|labels?|seg|instances?)$")
_FOLDER = re.compile(r"(?i)(^|/)(masks?|labels?|instances?)/")
_WHITES = (1, 255, 65535)


def is_named_as_one(name: str) -> bool:
    """For a folder that has the images too."""
    return bool(_ENDING.search(name.rpartition(".")[0]) or _FOLDER.search(name))


def _load(path: str, max_pixels: int) -> Annotation:
    from scipy import ndimage

    picture = open_picture(path, read_input(path), max_pixels)
    remedy = "Save it as PNG or TIFF, with 0 for the background and a number for each object."
    if picture.is_lossy:
        raise InputError(path, "it is compressed with loss, which garbles ids.", remedy)
    pixels = whole_ids(picture.stored(), path)
    colours = pixels[..., : pixels.shape[2] - picture.has_alpha]
    if (colours != colours[..., :1]).any() or colours.min() < 0:
        raise InputError(path, "it has colours or negative values, and not ids.", remedy)
    ids = np.union1d(pixels[..., 0], np.zeros(1, pixels.dtype))
    places = np.searchsorted(ids, pixels[..., 0])
    is_black_and_white = len(ids) == 2 and ids[1] in _WHITES
    if is_black_and_white and ndimage.label(places, np.ones((3, 3)))[1] > 1:
        reason = "it is black and white, so nothing tells its objects apart."
        raise InputError(path, reason, f"{remedy} For masks of classes, use 'recordmill pairs'.")
    objects = []
    for place, (rows, columns) in enumerate(ndimage.find_objects(places), 1):
        bitmap = Bitmap.at(columns.start, rows.start, places[rows, columns] == place)
        objects.append(Object(f"id {ids[place]}", ANY_OBJECT, outline=[bitmap]))
    return Annotation(objects, picture.size)


def list_label_images(files: Files, max_pixels: int) -> Listing:
    listing = Listing(FORMAT, numbers={ANY_OBJECT: 1})
    for name, file in sorted(files.items()):
        stem = name.rpartition(".")[0]
        plain = _ENDING.sub("", stem)
        reference = Reference(functools.partial(_load, file.path, max_pixels), file.path)
        listing.images.append(
            ListedImage([plain, f"{plain}_img", stem], reference, [ANY_OBJECT], file)
        )
    return listing
