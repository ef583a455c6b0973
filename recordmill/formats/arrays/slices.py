"""A folder of slices, in natural order."""

import fnmatch
import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from recordmill import storage
from recordmill.errors import InputError, some_of
from recordmill.formats.arrays.spacing import Spacing, converted
from recordmill.formats.arrays.stored import (
    UNNAMED,
    Region,
    Stored,
    chosen,
    place_of,
    region_shape,
)
from recordmill.formats.files import blaming
from recordmill.formats.images.picture import Colouring
from recordmill.formats.suffixes import one_spelling, spellings_of
from recordmill.storage import FileInfo
from recordmill.storage.base import is_hidden

_NUMBER, _DECIMAL = re.compile(r"\d+"), re.compile(r"\d+(?:\.\d+)?")
_MOST_CHANNELS = 16


def _pattern(name: str) -> str:
    return _NUMBER.sub("*", one_spelling(name.lower()))


def slice_files(folder: str, suffixes: tuple[str, ...], glob: str = "") -> dict[str, FileInfo]:
    named = ((storage.split(file.path)[1], file) for file in storage.list_files(folder))
    return {
        name: file
        for name, file in named
        if name.lower().endswith(suffixes)
        and not is_hidden(name)
        and any(
            fnmatch.fnmatchcase(each, glob.lower() or "*") for each in spellings_of(name.lower())
        )
    }


def _unevenness(numbers: Mapping[str, Decimal]) -> tuple[int, int]:
    steps = Counter(high - low for low, high in itertools.pairwise(sorted(numbers.values())))
    return steps[Decimal(0)], steps.total() - steps[min(steps, default=Decimal(0))]


def _takes_turns(numbers: Sequence[Decimal]) -> bool:
    """As a channel's number does."""
    period = len(set(numbers))
    repeats = all(a == b for a, b in zip(numbers, numbers[period:], strict=False))
    return 1 < period <= min(_MOST_CHANNELS, len(numbers) // 2) and repeats


def in_order(folder: str, glob: str, names: Sequence[str]) -> list[str]:
    """Refuses names that make two series, or one with a gap."""
    if not any(map(_NUMBER.search, names)):
        return sorted(names, key=str.casefold)
    place = place_of(folder, glob)
    patterns = Counter(map(_pattern, names))
    if len(patterns) > 1:
        if not glob:
            chosen(folder, "", [pattern for pattern, _ in patterns.most_common()], "stack")
        reason = f"its names follow several patterns: {some_of(sorted(patterns), 10)}."
        raise InputError(place, reason, "Narrow the glob, or move the other files away.")
    # The slices' own number may stand among others, such as a time, and may have decimals.
    columns = [
        dict(zip(names, map(Decimal, column), strict=True))
        for number in (_NUMBER, _DECIMAL)
        for column in zip(*map(number.findall, names), strict=False)
    ]
    counts = min(columns, key=_unevenness)
    ordered = sorted(sorted(names), key=counts.__getitem__)
    steps = [counts[high] - counts[low] for low, high in itertools.pairwise(ordered)]
    others = [] if any(step % 1 for step in steps) else columns
    if 0 in steps or any(_takes_turns([each[name] for name in ordered]) for each in others):
        first, second = ordered[steps.index(Decimal(0)) if 0 in steps else 0 :][:2]
        remedy = f"Pick one stack by a glob after a colon, as in {folder}:*_ch0.tif"
        raise InputError(place, f"{first} and {second} have the same place in the stack.", remedy)
    gaps = [at for at, step in enumerate(steps) if step != min(steps)]
    if gaps:
        before, after = ordered[gaps[0] :][:2]
        reason = f"slice {counts[before] + min(steps)} is missing, between {before} and {after}"
        reason += f", and there are {len(gaps):,} gaps" if len(gaps) > 1 else ""
        raise InputError(place, f"{reason}.", "Restore it, or number the slices without a gap.")
    return ordered


def _in_plane(spacing: Spacing) -> Spacing:
    """How far apart the slices are, none of them says."""
    sizes = {axis: size for axis, size in spacing.sizes.items() if axis != "z"}
    return Spacing(sizes, spacing.unit)


def _is_alike(one: Spacing, other: Spacing) -> bool:
    return all(
        math.isclose(converted(size, one.unit, other.unit), other.sizes[axis], rel_tol=1e-3)
        for axis, size in one.sizes.items()
        if axis in other.sizes
    )


def _palette_of(stored: Stored) -> NDArray[np.uint8]:
    assert stored.colouring
    assert stored.colouring.palette is not None
    return stored.colouring.palette[:, :3]


def _places_in(palette: NDArray[np.uint8], colours: NDArray[np.uint8]) -> NDArray[np.intp]:
    """`palette` is sorted, and has all of `colours`."""
    weights = np.array([1 << 16, 1 << 8, 1])
    return np.asarray(np.searchsorted(palette @ weights, colours @ weights))


@dataclass(kw_only=True, eq=False)
class Slices(Stored):
    suffixes: tuple[str, ...]
    open_slice: Callable[[str], Stored]
    palette_meaning: Literal["index", "colour"] | None = None
    """What makes a class. Until that is known, the slices must share one palette."""

    @classmethod
    def open(
        cls, folder: str, glob: str, suffixes: tuple[str, ...], open_slice: Callable[[str], Stored]
    ) -> "Slices":
        names = in_order(folder, glob, list(slice_files(folder, suffixes, glob)))
        if not names:
            reason = "it is a folder, but neither of slices nor Zarr, N5 or precomputed."
            raise InputError(place_of(folder, glob), reason, "Check the path.")
        first = open_slice(storage.join(folder, names[0]))
        axes = first.axes or {2: "yx"}.get(len(first.shape), UNNAMED * len(first.shape))
        if any(size > 1 and axis in "zt" for axis, size in zip(axes, first.shape, strict=True)):
            reason = f"its file {names[0]} is a stack of shape {first.shape}, not a slice."
            raise InputError(folder, reason, "Give the path of one file.")
        slices = cls(
            path=folder,
            name=glob,
            shape=(len(names), *first.shape),
            dtype=first.dtype,
            chunks=(1, *first.chunks),
            axes="z" + axes.replace("z", UNNAMED),
            axis_names=["", *first.axis_names] if first.axis_names else (),
            spacing=_in_plane(first.spacing),
            exif_turn=first.exif_turn,
            colouring=first.colouring,
            warnings=first.warnings,
            suffixes=suffixes,
            open_slice=open_slice,
        )
        slices._names = names
        return slices

    @functools.cached_property
    def _names(self) -> list[str]:
        names = list(slice_files(self.path, self.suffixes, self.name))
        return in_order(self.path, self.name, names)

    def go_by_colour(self) -> None:
        """Gives all slices one palette, with the colours of each. It reads their headers."""
        self.palette_meaning = "colour"
        palettes = [_palette_of(self._slice(name)) for name in self._names]
        assert self.colouring
        self.colouring = self.colouring._replace(palette=np.unique(np.vstack(palettes), axis=0))
        self.dtype = np.min_scalar_type(len(_palette_of(self)) - 1)

    def _check_colouring(self, name: str, own: Colouring, first: Colouring) -> None:
        if own.model != first.model:
            reason = f"its slice {name} has another palette or colour model than {self._names[0]}."
            raise InputError(str(self), reason, "Export all slices as grey or as RGB.")
        if not self.palette_meaning and not own.is_like(first):
            reason = f"its slice {name} has another palette than {self._names[0]}."
            remedy = (
                "Export all slices as grey or as RGB. For a mask of 'patches', give --class_ids a "
                "map from colours, or pass --class_ids palette if the stored number is the class."
            )
            raise InputError(str(self), reason, remedy)

    def _slice(self, name: str) -> Stored:
        path = storage.join(self.path, name)
        with blaming(path):
            one = self.open_slice(path)
        is_of_its_type = one.dtype == self.dtype or self.palette_meaning == "colour"
        if one.shape != self.shape[1:] or not is_of_its_type:
            reason = (
                f"its slice {name} is {one.dtype} of shape {one.shape}, but {self._names[0]} is "
                f"{self.dtype} of shape {self.shape[1:]}."
            )
            raise InputError(str(self), reason, "Export it like the others.")
        if one.colouring and self.colouring:
            self._check_colouring(name, one.colouring, self.colouring)
        agreement = {
            "another EXIF turn": one.exif_turn == self.exif_turn,
            "another pixel size": _is_alike(one.spacing, self.spacing),
        }
        for difference, agrees in agreement.items():
            if not agrees:
                reason = f"its slice {name} has {difference} than {self._names[0]}."
                raise InputError(str(self), reason, "Export it like the others.")
        return one

    def check(self) -> None:
        for name in self._names:
            self._slice(name)

    def read(self, region: Region) -> NDArray[Any]:
        values = np.empty(region_shape(region), self.dtype)
        for plane, name in zip(values, self._names[region[0]], strict=True):
            one = self._slice(name)
            pixels = one.read(region[1:])
            if self.palette_meaning == "colour":
                pixels = _places_in(_palette_of(self), _palette_of(one))[pixels]
            plane[...] = pixels
        return values
