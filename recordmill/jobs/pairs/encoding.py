"""An image or a mask as bytes that TensorFlow decodes to its values."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.formats.images import Picture, encode_png, png_values, turned
from recordmill.jobs.pairs.classes import class_ids, is_grey, packed
from recordmill.schemas.pairs import PairsConfig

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
_DEEP = "16-bit files: decode these with dtype uint16, or TensorFlow drops the low byte."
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


def _without_class_ids(mask: Picture, pixels: NDArray[Any], config: PairsConfig) -> Encoded:
    has_palette = mask.model == "palette"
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
        data, remarks = _as_png(mask, pixels, "mask", config)
        remarks += [INDICES] if has_palette else [_FEW_BITS] * (mask.bits < 8)
    return Encoded(data, remarks + [_COLOURS] * (mask.bands > 2 and not is_grey(pixels[..., :3])))


def encode_mask(mask: Picture, config: PairsConfig) -> EncodedMask:
    pixels, counts = mask.stored(), {}
    if config.class_ids:
        values, remarks = class_ids(mask.colouring(), pixels, config.class_ids, config.ignore_label)
        data = encode_png(turned(values, _turns(mask, config)))
        remarks += [_DEEP_IDS] * (values.itemsize > 1)
        found = np.bincount(values.ravel())
        counts = {label: int(found[label]) for label in np.flatnonzero(found).tolist()}
        is_uniform = len(counts) == 1
    else:
        data, remarks = _without_class_ids(mask, pixels, config)
        bands = range(mask.bands - mask.has_alpha)
        is_uniform = all(pixels[..., at].min() == pixels[..., at].max() for at in bands)
    palette = {}
    if mask.model == "palette" and (config.class_ids == "palette" or INDICES in remarks):
        colours = packed(mask.palette())
        indices = counts or np.unique(pixels[..., 0]).tolist()
        palette = {index: int(colours[index]) for index in indices if index < len(colours)}
    remarks += [LOSSY] * mask.is_lossy + _common_remarks(mask, config)
    return EncodedMask(data, remarks, is_uniform, counts, palette)
