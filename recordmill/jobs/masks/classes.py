"""Masks as class ids."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError
from recordmill.formats.class_ids import whole_ids
from recordmill.formats.images.palettes import packed
from recordmill.formats.images.picture import Colouring
from recordmill.schemas.pairs import MOST_CLASS_ID, grey_range

Classes = Mapping[str, int] | str
"""A map from values to ids, or "palette"."""

_UNMAPPED = -1
_MOST_SHOWN = 5
INDICES = (
    "Palette masks were stored as their indices. If the colour is the class, give --class_ids a "
    "map from colours."
)
LOSSY = "Lossy masks: JPEG blurs class values, most at edges. Export masks as PNG if you can."
IN_ALPHA = "Masks whose transparency varies. Class ids come from the other channels alone."


@functools.lru_cache(maxsize=2)
def _lookup(classes: tuple[tuple[str, int], ...], in_colour: bool) -> NDArray[np.int32]:
    """Its last entry is for the values that no key can name."""
    table = np.full((1 << (24 if in_colour else 16)) + 1, _UNMAPPED, np.int32)
    for key, label in classes:
        greys = np.array(grey_range(key), int)
        table[greys[greys < 256] * 0x010101 if in_colour else greys] = label
        if in_colour and key.startswith("#"):
            table[int(key[1:], 16)] = label
    return table


def is_grey(channels: NDArray[Any]) -> bool:
    return all(
        np.array_equal(channels[..., 0], channels[..., at]) for at in range(1, channels.shape[-1])
    )


def _colour_bytes(mask: Colouring, colours: NDArray[Any]) -> NDArray[Any]:
    """A wider file has the bytes themselves, or the same colours stretched to 16 bits."""
    for scale in (1, 257, 256) if colours.dtype != np.uint8 else ():
        if colours.min() >= 0 and colours.max() <= 255 * scale and not (colours % scale).any():
            return np.asarray(colours // scale)
    if colours.dtype != np.uint8:
        reason = (
            f"its three channels hold values of {mask.bits} bits, which no colour such as #3c1098 "
            "can name."
        )
        raise InputError(mask.path, reason, "Export the channel with the classes alone.")
    return colours


def _values(mask: Colouring, bands: NDArray[Any], classes: Classes) -> tuple[NDArray[Any], bool]:
    """Returns one number per pixel, and whether it is a packed colour."""
    if mask.palette is not None and classes != "palette":
        return packed(mask.palette)[bands[..., 0]], True
    if mask.model not in ("cmyk", "lab") and is_grey(bands):
        return bands[..., 0], False
    if mask.model == "lab" or bands.shape[-1] != 3:
        reason = (
            f"it has {bands.shape[-1]} channels ({mask.model}), not one of classes or three of RGB."
        )
        raise InputError(mask.path, reason, "Export the classes as one channel.")
    if classes == "palette":
        remedy = "Give --class_ids a map from its colours, such as '#ff0000=1,#000000=0'."
        raise InputError(mask.path, "it is an RGB mask, which has no palette.", remedy)
    return packed(_colour_bytes(mask, bands)), True


def _mapped(mask: Colouring, keys: NDArray[Any], table: NDArray[np.int32]) -> NDArray[np.int32]:
    if mask.bits < 8 and mask.model == "grey":
        # A map may name the stored 0 and 1, or the 0 and 255 that an editor shows for them.
        stored = table[: 2**mask.bits]
        shown = table[np.rint(np.linspace(0, 255, len(stored))).astype(int)]
        table = max(stored, shown, key=lambda ids: len({*ids.tolist()} - {_UNMAPPED}))
    return np.asarray(table[keys])


def class_ids(
    mask: Colouring, pixels: NDArray[Any], classes: Classes, ignore_label: int | None
) -> tuple[NDArray[Any], list[str]]:
    """Returns the ids of a mask's stored `pixels`, and the warnings that they earn."""
    warnings = [IN_ALPHA] if mask.has_alpha and np.ptp(pixels[..., -1]) else []
    bands = pixels[..., : pixels.shape[-1] - mask.has_alpha]
    if bands.dtype.kind == "f":
        # No map can name a negative value, so NaN ends as `ignore_label`, and as no class.
        bands = whole_ids(
            bands, mask.path, ignore_label=None if ignore_label is None else _UNMAPPED
        )
    values, in_colour = _values(mask, bands, classes)
    keys = values
    if not in_colour and values.dtype not in (np.uint8, np.uint16):
        narrow = values.astype(np.uint16)
        keys = np.where(narrow == values, narrow.astype(np.int32), _UNMAPPED)
    if isinstance(classes, Mapping):
        ids = _mapped(mask, keys, _lookup(tuple(classes.items()), in_colour))
        most = max(*classes.values(), ignore_label or 0)
    else:
        ids, most = keys, max(int(keys.max()), ignore_label or 0)
    if ids.min() == _UNMAPPED:
        if ignore_label is None:
            raise _unmapped(mask, values[ids == _UNMAPPED], in_colour, classes)
        ids[ids == _UNMAPPED] = ignore_label
    return ids.astype(np.uint8 if most <= 255 else np.uint16, copy=False), warnings


def _unmapped(
    mask: Colouring, values: NDArray[Any], in_colour: bool, classes: Classes
) -> InputError:
    found, counts = np.unique(values, return_counts=True)
    shown = ", ".join(
        f"{f'#{found[at]:06x}' if in_colour else found[at]} ({counts[at]:,})"
        for at in np.argsort(-counts, kind="stable")[:_MOST_SHOWN]
    )
    more = f" and {len(found) - _MOST_SHOWN:,} more" if len(found) > _MOST_SHOWN else ""
    lossy = " Lossy compression has blurred its values." if mask.is_lossy else ""
    remedy = (
        f"Class ids run from 0 to {MOST_CLASS_ID:,}. Renumber them, or send them to --ignore_label."
        if classes == "palette"
        else "Add them to --class_ids, or send them to --ignore_label 255."
    )
    reason = f"these values, with their pixel counts, have no class: {shown}{more}.{lossy}"
    return InputError(mask.path, reason, remedy)
