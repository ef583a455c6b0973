"""A mask as bytes that TensorFlow decodes to its values."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError
from recordmill.formats.class_ids import whole_ids
from recordmill.formats.images import Picture, encode_png, strips_of, turned
from recordmill.formats.images.orientation import UPRIGHT
from recordmill.formats.images.palettes import palette_entries
from recordmill.formats.images.png import Png, png_of_strips
from recordmill.jobs.masks.channels import Channels
from recordmill.jobs.masks.classes import IN_ALPHA, INDICES, LOSSY, Classes, class_ids
from recordmill.jobs.masks.image_bytes import DEEP, as_it_is, as_png, common_warnings
from recordmill.jobs.masks.meanings import MaskSurvey, MaskValues
from recordmill.schemas.pairs import PairsConfig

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
_DEEP_IDS = (
    "Class ids over 255 are stored in 16 bits. Pair.parse(mask_dtype='uint16') gives the ids of 8 "
    "and 16 bits alike."
)
_FEWER_CHANNELS = "Masks were stored without channels that add nothing, since others lack them."


class EncodedMask(NamedTuple):
    data: bytes
    warnings: list[str]
    is_uniform: bool
    pixels: dict[int, int]
    """By class id, with --class_ids."""
    values: MaskValues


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
    warnings = [DEEP] if mask.bits > 8 or is_widened else []
    if is_unchanged and _can_be_kept(mask, config):
        data, warnings = as_it_is(mask)
    elif is_unchanged and isinstance(mask, Png) and mask.bits >= 8:
        data = mask.of_stored_values()
    elif turn == UPRIGHT and isinstance(mask, Png) and _is_large(mask):
        data = png_of_strips(map(labels, mask.strips(_GLANCED_PIXELS)))
    else:
        pixels = labels(mask.stored() if pixels is None else pixels)
        data, warnings = as_png(mask, turned(pixels, turn), "mask", config.keep_bytes)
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
    encoded.warnings.extend(common_warnings(mask, turn))
    return encoded
