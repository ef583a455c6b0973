"""Whether the palettes of several masks give their classes the same indices."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

PaletteEntry = tuple[int, int, bool]
"""An index that is used, its packed colour, and whether no other index has that colour."""


def packed(colours: NDArray[Any]) -> NDArray[np.uint32]:
    red, green, blue = (colours[..., channel].astype(np.uint32) for channel in range(3))
    return np.asarray(red << 16 | green << 8 | blue)


def palette_entries(palette: NDArray[np.uint8], indices: Collection[int]) -> list[PaletteEntry]:
    colours = packed(palette).tolist()
    counts = Counter(colours)
    known = sorted(index for index in indices if index < len(colours))
    return [(index, colours[index], counts[colours[index]] == 1) for index in known]


def palette_conflict(palettes: Iterable[tuple[str, Sequence[PaletteEntry]]]) -> str:
    """Says how the palettes of two masks contradict each other, if any do."""
    by_index: dict[int, tuple[int, str]] = {}
    by_colour: dict[int, tuple[int, bool, str]] = {}
    for name, entries in palettes:
        for index, colour, _ in entries:
            first_colour, first = by_index.setdefault(index, (colour, name))
            if first_colour != colour:
                return (
                    f"The palettes differ: index {index} is #{first_colour:06x} in {first} but "
                    f"#{colour:06x} in {name}."
                )
        for index, colour, is_unique in entries:
            first_index, was_unique, first = by_colour.setdefault(colour, (index, is_unique, name))
            # One palette may give several indices the same colour.
            if first_index != index and (is_unique or was_unique):
                return (
                    f"The palettes differ: #{colour:06x} is index {first_index} in {first} but "
                    f"{index} in {name}."
                )
    return ""
