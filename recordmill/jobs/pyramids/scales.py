"""How an image's values reach 0 to 255, and whether that suits the dataset as a whole."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError
from recordmill.formats.value_ranges import Bounds, FoundRange, on_byte_scale

_BYTES = 0, 255
# Up to this, floats are shares or standard scores, and would be stored as black.
_DARK_FLOAT = 16
# A camera of 14 bits reaches a quarter of the range of 16.
_DARK_SHARE = 1 / 4
# One of 12 bits covers a sixteenth of it, wherever its offset puts that.
_NARROW_SHARE = 1 / 16
_SAMPLES_PER_HOT_PIXEL = 1000
# A scale bar, a time stamp or a dead column, all at the largest value of the type.
_MOST_OVERLAY = 1 / 10
# Images that reach the end of such a camera's range, and never pass it, are no dark frames.
_CAMERA_HIGHS = (1023, 4095, 16383)
_NEARLY_FULL = 0.99
_LEAST_OF_ANOTHER_CAMERA = 1 / 10


class Usage(NamedTuple):
    """What one image uses of the range that its type is taken to have. JSON can hold it."""

    kind: str
    """Such as "16-bit". Images of one kind are judged together."""
    high: int
    """The value that becomes 255."""
    least: float
    most: float
    dark_peak: float | None
    """If the image would be nearly black, its largest value that is no hot pixel."""


def _usage(planes: NDArray[Any], found: FoundRange, high: int) -> Usage:
    if high > _BYTES[1]:
        kind, dark = f"{high.bit_length()}-bit", int(high * _DARK_SHARE)
    elif planes.dtype.kind == "f":
        kind, dark = "floating-point", _DARK_FLOAT
    else:
        # Whole numbers from 0 to 255 are stored as they are, however dark.
        return Usage("integer", high, *found, None)
    is_bright = planes > dark
    # Every frame of a camera has the same few hot pixels.
    most_hot = min(max(planes.size // _SAMPLES_PER_HOT_PIXEL, 1), planes.size - 1)
    bright = np.count_nonzero(is_bright)
    if bright <= most_hot:
        return Usage(kind, high, *found, planes[~is_bright].max().item())
    may_be_overlay = high > _BYTES[1] and bright <= planes.size * _MOST_OVERLAY
    if may_be_overlay and np.count_nonzero(planes[is_bright] < high) <= most_hot:
        rest = FoundRange.of(planes[~is_bright])
        # On a flat ground, the bright pixels are the picture.
        if rest.least < rest.most:
            return Usage(kind, high, *found, rest.most)
    return Usage(kind, high, *found, None)


def scaled(
    planes: NDArray[Any], bits: int, path: str, value_range: Bounds | None, warnings: list[str]
) -> tuple[NDArray[Any], Usage | None]:
    """Returns the values on the scale of 0 to 255. `bits` are those that the file says it uses.

    If that scale was assumed, also returns what `check_usage` must see before it is published.
    """
    if planes.dtype == bool:
        return planes.astype(np.uint8) * np.uint8(255), None
    if planes.dtype == np.uint8 and not value_range:
        return planes, None
    found = FoundRange.of(planes)
    if not found.is_finite:
        raise InputError(path, "it has NaN or infinite values.", "Replace them with numbers.")
    if value_range:
        low, high = value_range
        slack = (high - low) / 255 / 2
        if found.least < low - slack or found.most > high + slack:
            warnings.append(f"Values outside --value_range {low:g},{high:g} were clipped.")
        return on_byte_scale(planes, value_range), None
    if planes.dtype.kind == "u" and planes.itemsize == 2:
        top = 2 ** (bits if 8 < bits < 16 else 16) - 1
        warnings.append(f"Values from 0 to {top} became 0 to 255. --value_range sets others.")
        return on_byte_scale(planes, (0, top)), _usage(planes, found, top)
    return on_byte_scale(planes, _BYTES), _usage(planes, found, _BYTES[1])


def _fills_a_smaller_range(usage: Usage) -> bool:
    is_at_an_end = any(top * _NEARLY_FULL <= usage.most <= top for top in _CAMERA_HIGHS)
    return is_at_an_end and usage.dark_peak is not None


def _misfit(usages: Sequence[Usage]) -> tuple[str, FoundRange] | None:
    """Returns what is wrong with images of one kind, and the range of their values."""
    kind, high = usages[0].kind, usages[0].high
    found = FoundRange.over(FoundRange(each.least, each.most) for each in usages)
    if found.least < -0.5 or found.most > high + 0.5:
        return f"its {kind} values run from {found}, which is not a scale of 0 to {high}.", found
    # A frame of zeros says nothing of the scale.
    exposed = [each for each in usages if each.least or each.most]
    dark = [FoundRange(e.least, e.dark_peak) for e in exposed if e.dark_peak is not None]
    if 2 * len(dark) > len(exposed):
        of_dark = FoundRange.over(dark)
        reason = (
            f"{len(dark):,} of its {len(usages):,} {kind} images would be nearly black on a scale "
            f"of 0 to {high}: their values run from {of_dark}"
        )
        if of_dark != found:
            reason += f", and with hot pixels and the other images from {found}"
        return f"{reason}.", of_dark
    shallow = [FoundRange(e.least, e.most) for e in exposed if _fills_a_smaller_range(e)]
    if len(shallow) > len(exposed) * _LEAST_OF_ANOTHER_CAMERA:
        reason = (
            f"{len(shallow):,} of its {len(usages):,} {kind} images seem to have fewer bits, with "
            f"values from {FoundRange.over(shallow)}. Unless you scale them first, they would be "
            f"nearly black beside the others, which reach {found.most}."
        )
        return reason, found
    if high > _BYTES[1] and 0 < found.most - found.least <= high * _NARROW_SHARE:
        return f"its {kind} values run only from {found}, which would be one flat grey.", found
    shares = sum(0.5 < each.most <= 1 for each in usages)
    if kind == "floating-point" and shares:
        reason = f"its values run from {found}, but those of {shares:,} images only up to 1."
        return reason, found
    return None


def check_usage(usages: Iterable[Usage | None], source: str) -> None:
    """Refuses a dataset whose values do not fit, or hardly use, the scale that was assumed."""
    by_kind = defaultdict(list)
    for usage in filter(None, usages):
        by_kind[usage.kind].append(usage)
    for _, alike in sorted(by_kind.items()):
        misfit = _misfit(alike)
        if misfit:
            reason, found = misfit
            raise InputError(source, reason, f"{found.remedy()} Nothing was written.")
