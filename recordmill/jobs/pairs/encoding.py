"""An image or a mask as bytes that TensorFlow decodes to its values."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError
from recordmill.formats.images import Picture, encode_png, png_values, strips_of, turned
from recordmill.jobs.pairs.classes import IN_ALPHA, Classes, class_ids, is_grey, packed
from recordmill.schemas.pairs import PairsConfig

# Most masks show a second class early. Mapping takes some 20 bytes for each pixel.
_GLANCED_PIXELS, _MAPPED_PIXELS = 1 << 16, 1 << 22
_PALETTE = (
    "Palette masks: TensorFlow decodes these to colours or grey levels, not to their indices. "
    "--class_ids stores class ids."
)
INDICES = (
    "Palette masks were stored as their indices. If the colour is the class, give --class_ids a "
    "map from colours."
)
_COLOURS = (
    "Colour masks: Pair.parse keeps only their red, which merges classes such as blue and green. "
    "Give --class_ids a map from the colours, or parse with mask_channels=3."
)
_FEW_BITS = (
    "Masks of under 8 bits were stored with their own values, such as 0 and 1, whatever a viewer "
    "shows. --class_ids maps them to others."
)
_WHITE_AT_ZERO = (
    "Files in which 0 is white: masks keep their stored values, and images are inverted, as "
    "viewers show them."
)
LOSSY = "Lossy masks: JPEG blurs class values, most at edges. Export masks as PNG if you can."
_DEEP = (
    "16-bit files: recordmill.load keeps all bits. In a parser of your own, decode these with "
    "dtype uint16, or TensorFlow drops the low byte."
)
_DEEP_IDS = (
    "Class ids over 255 are stored in 16 bits. Pair.parse(mask_dtype='uint16') gives the ids of 8 "
    "and 16 bits alike."
)
_EXIF = (
    "EXIF rotation: viewers turn these files, but TensorFlow does not. The sizes agree as stored, "
    "so check that the mask lies on its image. If it was drawn upright, pass --apply_exif."
)
_TURNED = "EXIF rotation: these files were turned upright."
_KEPT = "Stored as --keep_bytes asks, although TensorFlow cannot decode them, or misreads them."
_CONVERTED = "Stored as lossless PNG, since TensorFlow cannot decode them, or misreads them."
_CHANNELS = (
    "Files of {0} channels: the last is data, although PNG calls it transparency. Pair.parse keeps "
    "it only with {1}_channels={0}."
)


class Encoded(NamedTuple):
    data: bytes
    remarks: list[str]


class EncodedMask(NamedTuple):
    data: bytes
    remarks: list[str]
    is_uniform: bool
    pixels: dict[int, int]
    """By class id."""
    palette: dict[int, int]
    """The colour of each index, if indices are taken for classes."""


def _turns(picture: Picture, config: PairsConfig) -> int:
    return picture.orientation if config.apply_exif else 1


def _common_remarks(picture: Picture, config: PairsConfig) -> list[str]:
    remarks = [_TURNED if config.apply_exif else _EXIF] * (picture.orientation > 1)
    return remarks + [_WHITE_AT_ZERO] * picture.is_white_at_zero + [*filter(None, [picture.doubt])]


def _as_it_is(picture: Picture, suits_tensorflow: bool) -> Encoded:
    return Encoded(picture.data, [_DEEP] * (picture.bits > 8) if suits_tensorflow else [_KEPT])


def _as_png(picture: Picture, pixels: NDArray[Any], role: str, config: PairsConfig) -> Encoded:
    remedy = (
        "'recordmill patches' keeps any channels and type. Or pass --keep_bytes, which "
        "RecordReader can decode."
    )
    narrow = png_values(picture, pixels, remedy, role == "mask")
    remarks = [_CONVERTED] * (not picture.suits_tensorflow) + [_DEEP] * (narrow.itemsize > 1)
    if picture.model == "bands" and picture.bands != 3:
        remarks.append(_CHANNELS.format(picture.bands, role))
    return Encoded(encode_png(turned(narrow, _turns(picture, config))), remarks)


def encode_image(image: Picture, config: PairsConfig) -> Encoded:
    is_kept = _turns(image, config) == 1 and (image.suits_tensorflow or config.keep_bytes)
    if is_kept:
        image.check()
        data, remarks = _as_it_is(image, image.suits_tensorflow)
    else:
        data, remarks = _as_png(image, image.shown(), "image", config)
    return Encoded(data, remarks + _common_remarks(image, config))


def _looks(mask: Picture, strips: Iterable[NDArray[Any]]) -> tuple[bool, bool]:
    """Tells whether it is uniform and whether it has colours, from as few strips as show that."""
    first, is_uniform, has_colours = None, True, False
    for strip in strips:
        bands = [strip[..., at] for at in range(mask.bands - mask.has_alpha)]
        first = first or [each[0, 0] for each in bands]
        is_uniform = is_uniform and all((e == v).all() for e, v in zip(bands, first, strict=True))
        has_colours = has_colours or (mask.bands > 2 and not is_grey(strip[..., :3]))
        if not is_uniform and (has_colours or mask.bands <= 2):
            break
    return is_uniform, has_colours


def _without_class_ids(mask: Picture, config: PairsConfig) -> EncodedMask:
    has_palette, indices = mask.model == "palette", set[int]()
    # A GIF shows only when it is decoded whether TensorFlow would take it.
    pixels = None if mask.format == "PNG" else mask.stored()
    strips = mask.strips(_GLANCED_PIXELS) if pixels is None else strips_of(pixels, _GLANCED_PIXELS)
    is_uniform, has_colours = _looks(mask, strips)
    # TensorFlow stretches 1, 2 and 4 bits to 255.
    suits_tensorflow = mask.suits_tensorflow and (has_palette or mask.bits >= 8)
    if _turns(mask, config) == 1 and (suits_tensorflow or config.keep_bytes):
        data, remarks = _as_it_is(mask, suits_tensorflow)
        remarks += [_PALETTE] * has_palette
    elif has_palette and mask.format in ("PNG", "GIF"):
        # As TensorFlow gives those of its kind that need no converting.
        data, remarks = _as_png(mask, mask.shown(), "mask", config)
        remarks.append(_PALETTE)
    else:
        data, remarks = _as_png(
            mask, pixels := mask.stored() if pixels is None else pixels, "mask", config
        )
        remarks += [INDICES] if has_palette else [_FEW_BITS] * (mask.bits < 8)
        for strip in strips_of(pixels[..., 0], _MAPPED_PIXELS) if has_palette else ():
            indices.update(np.unique(strip).tolist())
    remarks += [_COLOURS] * has_colours
    return EncodedMask(data, remarks, is_uniform, {}, _colours_of(mask, sorted(indices)))


def _colours_of(mask: Picture, indices: Collection[int]) -> dict[int, int]:
    colours = packed(mask.palette()) if indices else ()
    return {index: int(colours[index]) for index in indices if index < len(colours)}


def _with_class_ids(mask: Picture, classes: Classes, config: PairsConfig) -> EncodedMask:
    # Deep colours show their scale only as a whole.
    is_whole = math.prod(mask.size) <= _MAPPED_PIXELS or (mask.bands > 2 and mask.bits > 8)
    strips = [mask.stored()] if is_whole else mask.strips(_MAPPED_PIXELS)
    ids, top = np.empty(mask.size[::-1], np.uint8), 0
    counts, remarks, alphas = Counter[int](), list[str](), set[Any]()
    for strip in strips:
        try:
            values, own = class_ids(mask.colouring(), strip, classes, config.ignore_label)
        except InputError as error:
            rows = f"in rows {top:,} to {top + len(strip) - 1:,}, " * (not is_whole)
            raise InputError(mask.path, rows + error.reject.reason, error.reject.remedy) from error
        ids = ids.astype(np.promote_types(ids.dtype, values.dtype), copy=False)
        ids[top : top + len(strip)], top = values, top + len(strip)
        found = np.bincount(values.ravel())
        counts.update({label: int(found[label]) for label in np.flatnonzero(found).tolist()})
        remarks += own
        alphas.add(strip[0, 0, -1] if mask.has_alpha else 0)
    remarks = list(dict.fromkeys([IN_ALPHA] * (len(alphas) > 1) + remarks))
    remarks += [_DEEP_IDS] * (ids.itemsize > 1)
    data, pixels = encode_png(turned(ids, _turns(mask, config))), dict(sorted(counts.items()))
    palette = _colours_of(mask, pixels if mask.model == classes == "palette" else ())
    return EncodedMask(data, remarks, len(pixels) == 1, pixels, palette)


def encode_mask(mask: Picture, config: PairsConfig) -> EncodedMask:
    if config.class_ids:
        encoded = _with_class_ids(mask, config.class_ids, config)
    else:
        encoded = _without_class_ids(mask, config)
    encoded.remarks.extend([LOSSY] * mask.is_lossy + _common_remarks(mask, config))
    return encoded
