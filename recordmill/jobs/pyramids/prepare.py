"""Any image to (C, R, R): uint8, or float32 that is still to be rounded."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from recordmill.errors import InputError
from recordmill.formats.images import Picture, turned
from recordmill.formats.value_ranges import is_translucent, opaque_value
from recordmill.jobs.pyramids.scales import Usage, scaled
from recordmill.schemas.pyramids import PyramidsConfig, is_side

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class ImageShape(NamedTuple):
    channels: int
    width: int
    height: int

    @classmethod
    def of(cls, picture: Picture, config: PyramidsConfig) -> "ImageShape":
        if picture.colours not in (1, 3):
            reason = (
                f"it has {picture.colours:,} channels that are not transparency, and a pyramid "
                "holds 1 or 3."
            )
            raise InputError(picture.path, reason, "Export the one or three that you train on.")
        if picture.model == "bands":
            check_not_mixed(picture.path, config)
        return cls(picture.colours, *(picture.upright_size if config.apply_exif else picture.size))

    def check(self, path: str, target: "ImageShape", config: PyramidsConfig) -> None:
        if not config.resolution and (self[1:] != target[1:] or not is_side(self.width)):
            wanted = (
                f"{target.width}x{target.height} as the others"
                if is_side(target.width)
                else "a square of 4, 8, 16, ... pixels"
            )
            reason = f"it is {self.width}x{self.height}, not {wanted}."
            raise InputError(path, reason, "Pass --resolution, with --fit crop, pad or resize.")
        if not config.channels and self.channels != target.channels:
            kinds = ("grey", "in colour") if self.channels == 1 else ("in colour", "grey")
            reason = "it is {}, but most images are {}.".format(*kinds)
            raise InputError(path, reason, "Pass --channels 3 or --channels 1.")


def check_not_mixed(path: str, config: PyramidsConfig) -> None:
    """For three channels that are not red, green and blue."""
    if config.channels == 1:
        reason = "its 3 channels are not RGB, so there is no one grey to mix of them."
        raise InputError(path, reason, "Export the one that you train on, or pass --channels 3.")


def picture_planes(
    picture: Picture, config: PyramidsConfig, warnings: list[str], *, keeps_bytes: bool = False
) -> tuple[NDArray[Any], Usage | None]:
    """Returns (C, H, W) as `scaled` does, with any transparency on the background.

    With `keeps_bytes`, --value_range does not apply to an image of 8 bits.
    """
    pixels = turned(picture.shown(), picture.orientation if config.apply_exif else 1)
    warnings += filter(None, [picture.doubt])
    planes = np.moveaxis(pixels, 2, 0)
    value_range = None if keeps_bytes and planes.dtype == np.uint8 else config.value_range
    colours, usage = scaled(
        planes[: picture.colours], picture.bits, picture.path, value_range, warnings
    )
    if len(planes) == picture.colours:
        return colours, usage
    opaque = opaque_value(planes.dtype, picture.bits)
    if planes[-1].min() >= opaque:
        return colours, usage
    # tifffile marks the last of four channels as transparency without being asked.
    may_be_data = picture.format == "TIFF" and is_translucent(planes[-1], opaque)
    if may_be_data and "background" not in config.model_fields_set:
        reason = f"its channel {len(planes)} is marked as transparency, but looks like data."
        remedy = "If it is transparency, give --background. If not, export one or three channels."
        raise InputError(picture.path, reason, remedy)
    warnings.append(
        f"Transparent pixels were put on the grey level {config.background} of --background."
    )
    alpha = (planes[-1] / np.float32(opaque)).clip(0, 1)
    return np.asarray(colours * alpha + config.background * (1 - alpha), np.float32), usage


def _fitted(plane: NDArray[Any], side: int, config: PyramidsConfig) -> NDArray[Any]:
    height, width = plane.shape
    if config.fit == "crop":
        least = min(height, width)
        plane = plane[(height - least) // 2 :, (width - least) // 2 :][:least, :least]
    size = side, side
    if config.fit == "pad":
        scale = side / max(height, width)
        size = max(round(width * scale), 1), max(round(height * scale), 1)
    resized = np.asarray(
        Image.fromarray(np.ascontiguousarray(plane)).resize(size, Image.Resampling.LANCZOS)
    )
    margins = [((side - length) // 2, (side - length + 1) // 2) for length in resized.shape]
    return np.pad(resized, margins, constant_values=config.background)


def conformed(
    planes: NDArray[Any], target: ImageShape, config: PyramidsConfig, warnings: list[str]
) -> NDArray[Any]:
    if len(planes) > target.channels:
        warnings.append("Colours were mixed into grey, as --channels 1 asks.")
        planes = (planes * _LUMA[:, None, None]).sum(axis=0, keepdims=True, dtype=np.float32)
    if planes.shape[1:] != target[1:]:
        warnings.append(f"Images were brought to {target.width:,} pixels by --fit {config.fit}.")
        planes = np.stack([_fitted(plane, target.width, config) for plane in planes])
    return np.broadcast_to(planes, target)
