"""Spelling out the radius and the margin, since one is x,y,z and the other z,y,x."""

import math
from collections.abc import Iterator, Sequence

from recordmill.formats.volumes import VolumeInfo

_WORDS = {"x": "x (width)", "y": "y (height)", "z": "z (depth)"}


def in_words(sizes: Sequence[int], order: str) -> str:
    named = zip(sizes, order, strict=True)
    return "{}, {} and {}".format(*(f"{size:,} along {_WORDS[axis]}" for size, axis in named))


def _spread(sizes: Sequence[int], spacing: Sequence[float]) -> float:
    lengths = [(2 * size + 1) * step for size, step in zip(sizes, spacing, strict=True)]
    return max(lengths) / min(lengths)


def swap_notes(
    flag: str, sizes: Sequence[int], order: str, info: VolumeInfo, expected: Sequence[int] = ()
) -> Iterator[str]:
    """`expected` is what other settings suggest, as z, y, x."""
    z, y, x = own = tuple(sizes if order == "zyx" else sizes[::-1])
    spacing = info.array.spacing
    if z == x or own == tuple(expected):
        return
    if own[::-1] == tuple(expected):
        why = "it is the reverse of the partitions' --lom_radius along each axis"
    elif not any(map(math.isnan, spacing)) and spacing[0] != spacing[2]:
        if _spread(own, spacing) < 1.5 * _spread(own[::-1], spacing):
            return
        why = "a voxel measures {:g} along z, {:g} along y and {:g} along x".format(*spacing)
    elif y == z:
        why = "x and y are usually alike"
    else:
        return
    yield (
        f"{flag} looks swapped, since {why}. Its order is {','.join(order)}, so it means "
        f"{in_words(sizes, order)}. Did you mean {','.join(map(str, sizes[::-1]))}?"
    )
