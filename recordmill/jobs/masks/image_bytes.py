"""An image as bytes that TensorFlow decodes to its values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError
from recordmill.formats.images import Picture, encode_png, png_values, turned
from recordmill.formats.images.orientation import UPRIGHT
from recordmill.formats.images.png import with_text
from recordmill.jobs.masks.channels import Channels
from recordmill.schemas.pairs import LAST_CHANNEL_IS_DATA

_THEIR_OWN = Channels()
_WHITE_AT_ZERO = (
    "Files in which 0 is white: masks keep their stored values, and images are inverted, as "
    "viewers show them."
)
DEEP = (
    "16-bit files: recordmill.load keeps all bits. In a parser of your own, decode these with "
    "dtype uint16, or TensorFlow drops the low byte."
)
_NOT_TURNED = "EXIF rotation: viewers turn these files. They were paired and stored unturned."
_TURNED = "EXIF rotation: these files were turned upright."
_KEPT = "Stored as --keep_bytes asks, although TensorFlow cannot decode them, or misreads them."
_CONVERTED = "Stored as lossless PNG, since TensorFlow cannot decode them, or misreads them."
_AS_RGB = "Grey images were stored as RGB, in lossless PNG, since other images are RGB."
_WITHOUT_ALPHA = "Opaque images were stored without their alpha, since other images have none."
_CHANNELS = (
    "Files of {0} channels: the last is data, although PNG calls it transparency. Give Pair.parse "
    "{1}_channels={0}."
)


class Encoded(NamedTuple):
    data: bytes
    warnings: list[str]


def common_warnings(picture: Picture, turn: int) -> list[str]:
    warnings = []
    if picture.orientation != UPRIGHT:
        warnings.append(_NOT_TURNED if turn == UPRIGHT else _TURNED)
    if picture.is_white_at_zero:
        warnings.append(_WHITE_AT_ZERO)
    if picture.doubt:
        warnings.append(picture.doubt)
    return warnings


def as_it_is(picture: Picture) -> Encoded:
    if not picture.suits_tensorflow:
        return Encoded(picture.data, [_KEPT])
    return Encoded(picture.data, [DEEP] if picture.bits > 8 else [])


def as_png(picture: Picture, pixels: NDArray[Any], role: str, keep_bytes: bool | None) -> Encoded:
    remedy = "'recordmill patches' keeps any channels and type."
    if keep_bytes:
        remedy += " --keep_bytes cannot keep a file that must be turned or given other channels."
    elif keep_bytes is not None:
        remedy += " Or pass --keep_bytes, which RecordReader can decode."
    narrow = png_values(picture, pixels, remedy, role == "mask")
    data, warnings = encode_png(narrow), []
    if not picture.suits_tensorflow:
        warnings.append(_CONVERTED)
    if narrow.itemsize > 1:
        warnings.append(DEEP)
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


def _shown(image: Picture, turn: int, channels: Channels) -> tuple[NDArray[Any], list[str]]:
    """Returns the pixels with the dataset's channels, and the warnings that this takes."""
    pixels, changes = turned(image.shown(), turn), []
    if image.shows_alpha and channels.image_without_alpha:
        pixels = _without_alpha(image, pixels, channels.image_without_alpha)
        changes.append(_WITHOUT_ALPHA)
    if channels.image_colours not in (None, image.colours):
        pixels = np.dstack([pixels[..., :1], pixels[..., :1], pixels])
        changes.append(_AS_RGB)
    return pixels, changes


def encode_image(
    image: Picture,
    turn: int = UPRIGHT,
    channels: Channels = _THEIR_OWN,
    *,
    keep_bytes: bool | None = None,
) -> Encoded:
    """`keep_bytes` is None for a job without that flag."""
    loses_alpha = image.shows_alpha and bool(channels.image_without_alpha)
    gains_colours = channels.image_colours not in (None, image.colours)
    is_changed = turn != UPRIGHT or loses_alpha or gains_colours
    if not is_changed and (image.suits_tensorflow or keep_bytes):
        # This may find that a GIF does not suit TensorFlow after all.
        image.check()
        if image.suits_tensorflow or keep_bytes:
            data, warnings = as_it_is(image)
            return Encoded(data, warnings + common_warnings(image, turn))

    pixels, changes = _shown(image, turn, channels)
    data, warnings = as_png(image, pixels, "image", keep_bytes)
    return Encoded(data, changes + warnings + common_warnings(image, turn))


def tile_encoder(
    image: Picture, turn: int, channels: Channels
) -> tuple[Callable[[tuple[slice, slice]], bytes], list[str]]:
    """Returns a function from rows and columns to their PNG, and the warnings."""
    pixels, changes = _shown(image, turn, channels)
    corner = as_png(image, pixels[:1, :1], "image", None)

    def encode(place: tuple[slice, slice]) -> bytes:
        return as_png(image, pixels[place], "image", None).data

    return encode, changes + corner.warnings + common_warnings(image, turn)
