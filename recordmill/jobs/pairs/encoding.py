"""An image or a mask as bytes that TensorFlow decodes to its values."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError
from recordmill.formats.class_ids import whole_ids
from recordmill.formats.images import Picture, encode_png, png_values, strips_of, turned
from recordmill.formats.images.orientation import UPRIGHT
from recordmill.formats.images.png import Png, png_of_strips, with_text
from recordmill.jobs.masks.classes import IN_ALPHA, INDICES, LOSSY, Classes, class_ids
from recordmill.jobs.masks.meanings import MaskSurvey, MaskValues, palette_entries
from recordmill.jobs.pairs.channels import Channels
from recordmill.schemas.pairs import LAST_CHANNEL_IS_DATA, PairsConfig

# A colour mask shows early that it is one. Mapping takes some 20 bytes for each pixel.
_GLANCED_PIXELS, _MAPPED_PIXELS = 1 << 16, 1 << 22
_THEIR_OWN = Channels()
_COLOURS = (
    "Colour masks were stored as they are, and load with their colours. For class ids, give "
    "--class_ids a map from the colours."
)
_FEW_BITS = (
    "Masks of under 8 bits were stored with their own values, such as 0 and 1, whatever a viewer "
    "shows. --class_ids maps them to others."
)
_WHITE_AT_ZERO = (
    "Files in which 0 is white: masks keep their stored values, and images are inverted, as "
    "viewers show them."
)
_DEEP = (
    "16-bit files: recordmill.load keeps all bits. In a parser of your own, decode these with "
    "dtype uint16, or TensorFlow drops the low byte."
)
_DEEP_IDS = (
    "Class ids over 255 are stored in 16 bits. Pair.parse(mask_dtype='uint16') gives the ids of 8 "
    "and 16 bits alike."
)
_NOT_TURNED = "EXIF rotation: viewers turn these files. They were paired and stored unturned."
_TURNED = "EXIF rotation: these files were turned upright."
_KEPT = "Stored as --keep_bytes asks, although TensorFlow cannot decode them, or misreads them."
_CONVERTED = "Stored as lossless PNG, since TensorFlow cannot decode them, or misreads them."
_AS_RGB = "Grey images were stored as RGB, in lossless PNG, since other images are RGB."
_WITHOUT_ALPHA = "Opaque images were stored without their alpha, since other images have none."
_FEWER_CHANNELS = "Masks were stored without channels that add nothing, since others lack them."
_CHANNELS = (
    "Files of {0} channels: the last is data, although PNG calls it transparency. Give Pair.parse "
    "{1}_channels={0}."
)


class Encoded(NamedTuple):
    data: bytes
    warnings: list[str]


class EncodedMask(NamedTuple):
    data: bytes
    warnings: list[str]
    is_uniform: bool
    pixels: dict[int, int]
    """By class id, with --class_ids."""
    values: MaskValues


def _common_warnings(picture: Picture, turn: int) -> list[str]:
    warnings = []
    if picture.orientation != UPRIGHT:
        warnings.append(_NOT_TURNED if turn == UPRIGHT else _TURNED)
    if picture.is_white_at_zero:
        warnings.append(_WHITE_AT_ZERO)
    if picture.doubt:
        warnings.append(picture.doubt)
    return warnings


def _as_it_is(picture: Picture) -> Encoded:
    if not picture.suits_tensorflow:
        return Encoded(picture.data, [_KEPT])
    return Encoded(picture.data, [_DEEP] if picture.bits > 8 else [])


def _as_png(picture: Picture, pixels: NDArray[Any], role: str, config: PairsConfig) -> Encoded:
    remedy = "'recordmill patches' keeps any channels and type."
    if config.keep_bytes:
        remedy += " --keep_bytes cannot keep a file that must be turned or given other channels."
    else:
        remedy += " Or pass --keep_bytes, which RecordReader can decode."
    narrow = png_values(picture, pixels, remedy, role == "mask")
    data, warnings = encode_png(narrow), []
    if not picture.suits_tensorflow:
        warnings.append(_CONVERTED)
    if narrow.itemsize > 1:
        warnings.append(_DEEP)
    if picture.model == "bands" and narrow.shape[2] in (2, 4):
        data = with_text(data, LAST_CHANNEL_IS_DATA)
        warnings.append(_CHANNELS.format(picture.bands, role))
    return Encoded(data, warnings)


def _without_alpha(image: Picture, pixels: NDArray[Any], other_image: str) -> NDArray[Any]:
    opaque = 1 if pixels.dtype.kind == "f" else 2 ** max(image.bits, 8) - 1
    if pixels[..., -1].min() < opaque:
        reason = f"parts of it are transparent, but {other_image} has no alpha channel."
        remedy = "Flatten it onto a background, or save all images with alpha."
        raise InputError(image.path, reason, remedy)
    return pixels[..., :-1]


def encode_image(
    image: Picture, config: PairsConfig, turn: int = UPRIGHT, channels: Channels = _THEIR_OWN
) -> Encoded:
    loses_alpha = image.shows_alpha and bool(channels.image_without_alpha)
    gains_colours = channels.image_colours not in (None, image.colours)
    is_changed = turn != UPRIGHT or loses_alpha or gains_colours
    if not is_changed and (image.suits_tensorflow or config.keep_bytes):
        # This may find that a GIF does not suit TensorFlow after all.
        image.check()
        if image.suits_tensorflow or config.keep_bytes:
            data, warnings = _as_it_is(image)
            return Encoded(data, warnings + _common_warnings(image, turn))

    pixels, changes = turned(image.shown(), turn), []
    if loses_alpha:
        pixels = _without_alpha(image, pixels, channels.image_without_alpha)
        changes.append(_WITHOUT_ALPHA)
    if gains_colours:
        pixels = np.dstack([pixels[..., :1], pixels[..., :1], pixels])
        changes.append(_AS_RGB)
    data, warnings = _as_png(image, pixels, "image", config)
    return Encoded(data, changes + warnings + _common_warnings(image, turn))


def _classes_in_alpha(mask: Picture) -> InputError:
    reason = "it has one colour throughout, and its shapes are in its transparency alone."
    return InputError(mask.path, reason, "Save its alpha channel as a grey image.")


def _is_large(mask: Picture) -> bool:
    return math.prod(mask.size) > _MAPPED_PIXELS


def _can_be_kept(mask: Picture, config: PairsConfig) -> bool:
    """Whether the readers give the stored values of this very file."""
    if mask.format == "TIFF":
        return config.keep_bytes
    # Decoders paint indices, stretch 1, 2 and 4 bits to 255, and make alpha of a clear colour.
    if mask.model == "palette" or mask.bits < 8 or mask.shows_alpha != mask.has_alpha:
        return False
    return mask.suits_tensorflow or config.keep_bytes


def _surveyed(
    mask: Picture, config: PairsConfig, channels: Channels
) -> tuple[MaskSurvey, NDArray[Any] | None]:
    """Checks the file. Also returns its pixels, unless it was read a strip at a time."""
    pixels = None
    if isinstance(mask, Png) and (_is_large(mask) or mask.model != "palette"):
        strips = mask.strips(_GLANCED_PIXELS)
    else:
        pixels = mask.stored()
        if not config.keep_bytes:
            pixels = whole_ids(pixels, mask.path)
        strips = strips_of(pixels, _MAPPED_PIXELS)
    survey = MaskSurvey(mask.colouring())
    for strip in strips:
        survey.add(strip)
        # Where depths differ, the highest values tell whether one scale was stretched.
        if survey.is_settled and not channels.widens_masks:
            break
    return survey, pixels


def _bands_to_store(mask: Picture, survey: MaskSurvey, channels: Channels) -> int:
    if mask.model == "palette":
        return 1
    if channels.mask_colours is None:
        return mask.bands
    return mask.bands - mask.has_alpha if survey.has_colours else channels.mask_colours


def _without_class_ids(
    mask: Picture, config: PairsConfig, turn: int, channels: Channels
) -> EncodedMask:
    survey, pixels = _surveyed(mask, config, channels)
    bands = _bands_to_store(mask, survey, channels)
    is_widened = channels.widens_masks and mask.bits <= 8

    def labels(stored: NDArray[Any]) -> NDArray[Any]:
        own = whole_ids(stored[..., :bands], mask.path)
        return own.astype(np.uint16) if is_widened else own

    changes = []
    if mask.model == "palette":
        changes.append(INDICES)
    elif mask.bits < 8:
        changes.append(_FEW_BITS)
    elif bands < mask.bands:
        changes.append(_FEWER_CHANNELS)
    if bands < mask.bands and survey.alpha_varies:
        if survey.is_uniform:
            raise _classes_in_alpha(mask)
        changes.append(IN_ALPHA)
    if survey.has_colours and mask.model != "bands":
        changes.append(_COLOURS)

    is_unchanged = turn == UPRIGHT and bands == mask.bands and not is_widened
    warnings = [_DEEP] if mask.bits > 8 or is_widened else []
    if is_unchanged and _can_be_kept(mask, config):
        data, warnings = _as_it_is(mask)
    elif is_unchanged and isinstance(mask, Png) and mask.bits >= 8:
        data = mask.of_stored_values()
    elif turn == UPRIGHT and isinstance(mask, Png) and _is_large(mask):
        data = png_of_strips(map(labels, mask.strips(_GLANCED_PIXELS)))
    else:
        pixels = labels(mask.stored() if pixels is None else pixels)
        data, warnings = _as_png(mask, turned(pixels, turn), "mask", config)
    return EncodedMask(data, changes + warnings, survey.is_uniform, {}, survey.result())


def _mapped_strips(
    mask: Picture, classes: Classes, config: PairsConfig
) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Yields the stored pixels of each strip, and their ids."""
    # Deep colours show their scale only as a whole.
    is_whole = not _is_large(mask) or (mask.bands > 2 and mask.bits > 8)
    strips: Iterable[NDArray[Any]] = [mask.stored()] if is_whole else mask.strips(_MAPPED_PIXELS)
    top = 0
    for strip in strips:
        try:
            ids, _ = class_ids(mask.colouring(), strip, classes, config.ignore_label)
        except InputError as error:
            if is_whole:
                raise
            reason = f"in rows {top:,} to {top + len(strip) - 1:,}, {error.reject.reason}"
            raise InputError(mask.path, reason, error.reject.remedy) from error
        yield strip, ids
        top += len(strip)


def _with_class_ids(mask: Picture, classes: Classes, config: PairsConfig, turn: int) -> EncodedMask:
    ids, top = np.empty(mask.size[::-1], np.uint8), 0
    counts, survey = Counter[int](), MaskSurvey(mask.colouring())
    for strip, values in _mapped_strips(mask, classes, config):
        ids = ids.astype(np.promote_types(ids.dtype, values.dtype), copy=False)
        ids[top : top + len(strip)] = values
        top += len(strip)
        found = np.bincount(values.ravel())
        counts.update({label: int(found[label]) for label in np.flatnonzero(found).tolist()})
        if mask.has_alpha:
            survey.add(strip)

    warnings = []
    if survey.alpha_varies:
        if survey.is_uniform:
            raise _classes_in_alpha(mask)
        warnings.append(IN_ALPHA)
    if ids.itemsize > 1:
        warnings.append(_DEEP_IDS)
    pixels = dict(sorted(counts.items()))
    listed = MaskValues("grey", None)
    if mask.model == "palette" and classes == "palette":
        listed = MaskValues("palette", None, palette_entries(mask.palette(), pixels))
    return EncodedMask(encode_png(turned(ids, turn)), warnings, len(pixels) == 1, pixels, listed)


def encode_mask(
    mask: Picture, config: PairsConfig, turn: int = UPRIGHT, channels: Channels = _THEIR_OWN
) -> EncodedMask:
    if config.class_ids:
        encoded = _with_class_ids(mask, config.class_ids, config, turn)
    else:
        encoded = _without_class_ids(mask, config, turn, channels)
    if mask.is_lossy:
        encoded.warnings.append(LOSSY)
    encoded.warnings.extend(_common_warnings(mask, turn))
    return encoded
