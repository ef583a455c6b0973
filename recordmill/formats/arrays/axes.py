"""Deciding which of an array's stored axes is which."""

import re

from recordmill.errors import InputError
from recordmill.formats.arrays.stored import UNNAMED, Stored, axis_letters

AXES = "zyxc"
_EXAMPLES = {2: ["yx"], 3: ["zyx", "cyx", "yxc"], 4: ["czyx", "zcyx", "zyxc"]}
# What libraries call an axis that their user did not name.
_PLACEHOLDER = re.compile(r"((phony_)?dim(ension)?|axis|d)?[_ ]?\d*|none|null", re.I)


def _long_axes(stored: Stored, axes: str) -> str:
    return "".join(axis for axis, size in zip(axes, stored.shape, strict=True) if size != 1)


def customary_axes(stored: Stored, spatial: str) -> str:
    """Returns the axes of an array without channels that is known to have these, or nothing."""
    way = -1 if stored.is_x_first else 1
    stated = stored.axes or UNNAMED * len(stored.shape)
    long_axes = _long_axes(stored, stated)
    if stated.strip(UNNAMED):
        lacks_only_z = "z" in spatial and "z" not in long_axes and long_axes.count(UNNAMED) == 1
        # In NIfTI, the axis after a z of length 1 is as likely time.
        if not lacks_only_z or (stored.is_x_first and "z" in stated):
            return stated
        sizes = zip(stated.replace("z", UNNAMED), stored.shape, strict=True)
        return "".join("z" if axis == UNNAMED and size != 1 else axis for axis, size in sizes)
    if len(stated) in (2, len(spatial)):
        return "zyx"[-len(stated) :][::way]
    if len(long_axes) == len(spatial) == 2:
        letters = iter(spatial[::way])
        return "".join(UNNAMED if size == 1 else next(letters) for size in stored.shape)
    return stated


def _is_usable(stored: Stored, axes: str) -> bool:
    long_axes = _long_axes(stored, axes)
    is_plain = set(long_axes) <= set(AXES) and len(set(long_axes)) == len(long_axes)
    return is_plain and {"y", "x"} <= set(axes)


def _foreign_name(stored: Stored, at: int) -> str:
    """Returns what the file calls an axis, if that is none of space, time or channels."""
    name = str(stored.axis_names[at]) if stored.axis_names else ""
    is_known = stored.axes[at : at + 1].strip(UNNAMED) or axis_letters([name]) != UNNAMED
    return "" if is_known or _PLACEHOLDER.fullmatch(name) else name


def _examples(stored: Stored, axes: str) -> list[str]:
    """Returns likely values for the flag, in the order of the shape."""
    long_axes, count = _long_axes(stored, axes), len(stored.shape)
    if axes.strip(UNNAMED) and long_axes.count(UNNAMED) == 1:
        letters = [each for each in "zc" if each not in long_axes] or ["c"]
        sizes = zip(axes, stored.shape, strict=True)
        form = "".join("t" if axis == UNNAMED and size == 1 else axis for axis, size in sizes)
        return [form.replace(UNNAMED, each) for each in letters]
    examples = _EXAMPLES.get(count, ["t" * (count - 4) + "czyx"])
    return [each[::-1] for each in examples] if stored.is_x_first else examples


def _unclear_axes(stored: Stored, axes: str, flag: str) -> InputError:
    shape = stored.shape
    names = [_foreign_name(stored, at) for at, size in enumerate(shape) if size > 1]
    if any(names):
        listed = ", ".join(f"'{name}'" for name in names if name)
        reason = f"it has shape {shape}, with axes that are none of z, y, x and channel: {listed}."
    else:
        reason = f"it has shape {shape}, and does not say which axis is which."
    *others, last = _examples(stored, axes)
    examples = f"{', '.join(others)} or {last}" if others else last
    remedy = f"Name them in that order with {flag}, such as {examples}."
    return InputError(str(stored), reason, remedy)


def _time_points(stored: Stored, axes: str, flag: str) -> InputError:
    shape = stored.shape
    reason = f"it has {shape[axes.index('t')]:,} time points: its shape is {shape}, as {axes}."
    remedy = "Save each as a file of its own"
    if "z" not in _long_axes(stored, axes):
        remedy += f", or pass {flag} {axes.translate(str.maketrans('tz?', 'ztt'))}"
    return InputError(str(stored), reason, f"{remedy}.")


def resolve_axes(stored: Stored, given: str | None, spatial: str, flag: str) -> str:
    """Returns a letter for each stored axis. `spatial` are those that the caller expects."""
    shape = stored.shape
    if len(shape) < 2 or (given and len(given) != len(shape)):
        remedy = f"Give {flag} a letter for each axis." if given else "Give an image or a volume."
        raise InputError(str(stored), f"it has shape {shape}.", remedy)
    axes = given or customary_axes(stored, spatial)
    if "t" in _long_axes(stored, axes):
        raise _time_points(stored, axes, flag)
    if not _is_usable(stored, axes):
        raise _unclear_axes(stored, axes, flag)
    # Two axes can only be an image, whatever they are called. Of three, one may be no depth.
    has_foreign_axis = any(_foreign_name(stored, at) for at, size in enumerate(shape) if size > 1)
    if not given and has_foreign_axis and len(_long_axes(stored, axes)) > 2:
        raise _unclear_axes(stored, stored.axes, flag)
    return axes


def require_volume(stored: Stored, flag: str) -> None:
    """For a caller that reads across planes, and was not told the axes."""
    if stored.has_separate_images and stored.shape[0] > 1:
        reason = f"its header says that it holds {stored.shape[0]:,} separate images, not a volume."
        raise InputError(str(stored), reason, f"If it is one volume, pass {flag} {stored.axes}.")
