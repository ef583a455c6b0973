"""Any image to (C, R, R): uint8, or float32 that is still to be rounded."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from recordmill.errors import InputError
from recordmill.formats.images import Picture, turned
from recordmill.schemas.pyramids import PyramidsConfig, is_side

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
# Resampling overshoots 255 a little. Values far beyond it are on another scale.
_PLAUSIBLE = -128, 511
# Below this, floats are shares or standard scores, and would be stored as black.
_LEAST_FLOAT_PEAK = 16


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


def scaled(
    planes: NDArray[Any], path: str, config: PyramidsConfig, remarks: list[str], bits: int = 16
) -> NDArray[Any]:
    """Brings values to the scale of 0 to 255. `bits` are those in use of a uint16."""
    if planes.dtype == bool:
        return planes.astype(np.uint8) * np.uint8(255)
    if planes.dtype == np.uint8 and not config.value_range:
        return planes
    is_16_bit = planes.dtype.kind == "u" and planes.itemsize == 2
    with np.errstate(over="ignore"):
        values = planes.astype(np.float32)
    least, most = float(values.min()), float(values.max())
    if not np.isfinite([least, most]).all():
        raise InputError(path, "it has NaN or infinite values.", "Replace them with numbers.")
    low, high = config.value_range or (0, 2**bits - 1 if is_16_bit else 255)
    slack = (high - low) / 255 / 2
    if least < low - slack or most > high + slack:
        remarks.append(
            f"Values outside {low:g} to {high:g} were clipped. --value_range sets others."
        )
    if config.value_range or is_16_bit:
        remarks.append(
            f"Values from {low:g} to {high:g} became 0 to 255. --value_range sets others."
        )
        return ((values - np.float32(low)) * np.float32(255 / (high - low))).clip(0, 255)
    is_float = planes.dtype.kind == "f"
    floor, ceiling = _PLAUSIBLE if is_float else (0, 255)
    if least < floor or most > ceiling or (is_float and least < most < _LEAST_FLOAT_PEAK):
        reason = f"its values run from {least:.4g} to {most:.4g}, which is not a scale of 0 to 255."
        raise InputError(path, reason, "Say what its scale is with --value_range, such as 0,1.")
    return values


def picture_planes(picture: Picture, config: PyramidsConfig, remarks: list[str]) -> NDArray[Any]:
    """Returns (C, H, W) on the scale of 0 to 255, with any transparency on the background."""
    pixels = turned(picture.shown(), picture.orientation if config.apply_exif else 1)
    remarks += filter(None, [picture.doubt])
    planes = np.moveaxis(pixels, 2, 0)
    colours = scaled(planes[: picture.colours], picture.path, config, remarks, picture.bits)
    if len(planes) == picture.colours:
        return colours
    opaque = (
        1
        if planes.dtype.kind == "f"
        else min(2 ** max(picture.bits, 8) - 1, np.iinfo(planes.dtype).max)
    )
    if planes[-1].min() >= opaque:
        return colours
    remarks.append(
        f"Transparent pixels were put on the grey level {config.background} of --background."
    )
    alpha = (planes[-1] / np.float32(opaque)).clip(0, 1)
    return np.asarray(colours * alpha + config.background * (1 - alpha), np.float32)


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
    planes: NDArray[Any], target: ImageShape, config: PyramidsConfig, remarks: list[str]
) -> NDArray[Any]:
    if len(planes) > target.channels:
        remarks.append("Colours were mixed into grey, as --channels 1 asks.")
        planes = (planes * _LUMA[:, None, None]).sum(axis=0, keepdims=True, dtype=np.float32)
    if planes.shape[1:] != target[1:]:
        remarks.append(f"Images were brought to {target.width:,} pixels by --fit {config.fit}.")
        planes = np.stack([_fitted(plane, target.width, config) for plane in planes])
    return np.broadcast_to(planes, target)
