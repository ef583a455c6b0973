"""What the values in a mask are, and whether they mean the same in every mask of a dataset."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import RecordmillError, as_text
from recordmill.formats.images.palettes import PaletteEntry, palette_conflict, palette_entries
from recordmill.formats.images.picture import Colouring
from recordmill.jobs.masks.classes import is_grey

# With more, a grey mask has instances or soft edges, and says nothing of a code for foreground.
_MOST_LISTED = 32
# What programs write for true.
FOREGROUND_CODES = (1, 255, 65_535)
_LEAST_LOSSY_WHITE = 224
_WHITE, _BYTE_STRETCH = 255, 257
_GREY_STEP = 0x010101
_BY_INDEX_OR_COLOUR = (
    "If the colour is the class, give --class_ids a map from colours, such as "
    "'#000000=0,#800000=1'. If the stored number is, pass --class_ids palette."
)


class MaskValues(NamedTuple):
    """JSON can hold it, so an update compares new masks with those that it does not read."""

    kind: Literal["grey", "grey in RGB", "colour", "16-bit colour", "palette"]
    values: Sequence[int] | None
    """None if they are many, or are colours. Of a plain grey mask, perhaps only the first two."""
    palette: Sequence[PaletteEntry] = ()


def _distinct(values: NDArray[Any]) -> list[Any]:
    """A mask is mostly runs of one value, so only the first of each run is looked at."""
    flat = values.ravel()
    firsts = np.append(flat[0], flat[1:][flat[1:] != flat[:-1]])
    if firsts.dtype in (np.uint8, np.uint16):
        return list(np.flatnonzero(np.bincount(firsts)).tolist())
    return list(np.unique(firsts)[: _MOST_LISTED + 1].tolist())


class MaskSurvey:
    """Takes in a mask's stored pixels, a strip at a time."""

    def __init__(self, mask: Colouring) -> None:
        self._mask = mask
        self._values: set[Any] = set()
        self._alphas: set[Any] = set()
        self._first_pixel: NDArray[Any] | None = None
        self.has_colours = False
        self.is_uniform = True
        """Apart from its transparency."""

    def add(self, strip: NDArray[Any]) -> None:
        if self._mask.has_alpha:
            self._alphas.update((strip[..., -1].min(), strip[..., -1].max()))
            strip = strip[..., :-1]
        if self._first_pixel is None:
            self._first_pixel = strip[0, 0].copy()
        # Band by band, since NumPy is slow along a short last axis.
        self.is_uniform = self.is_uniform and all(
            (strip[..., band] == value).all() for band, value in enumerate(self._first_pixel)
        )
        self.has_colours = self.has_colours or not is_grey(strip)
        if self._mask.is_lossy:
            # The codec blurs values, so only white can be told.
            if strip.max() >= _LEAST_LOSSY_WHITE:
                self._values.add(_WHITE)
        elif self._mask.palette is not None or len(self._values) <= _MOST_LISTED:
            self._values.update(_distinct(strip[..., 0]))

    @property
    def is_settled(self) -> bool:
        """Whether it has seen enough to tell this mask from one that would contradict it."""
        is_plain_grey = self._mask.model == "grey" and not self._mask.has_alpha
        return (self.has_colours or is_plain_grey) and not self.is_uniform

    @property
    def alpha_varies(self) -> bool:
        return len(self._alphas) > 1

    def result(self) -> MaskValues:
        if self.has_colours:
            return MaskValues("16-bit colour" if self._mask.bits > 8 else "colour", None)
        are_listed = len(self._values) <= _MOST_LISTED and all(e % 1 == 0 for e in self._values)
        values = sorted(map(int, self._values)) if are_listed else None
        if self._mask.palette is not None:
            return MaskValues("palette", values, palette_entries(self._mask.palette, self._values))
        return MaskValues("grey" if self._mask.model == "grey" else "grey in RGB", values)


NamedValues = tuple[str, Collection[int]]
NamedMasks = Iterable[tuple[str, MaskValues]]


def _shows_its_values(mask: MaskValues) -> bool:
    """Whether a viewer shows each value as that very grey."""
    return all(colour == index * _GREY_STEP for index, colour, _ in mask.palette)


def _kind_conflict(masks: NamedMasks) -> str:
    first: dict[str, str] = {}
    for name, mask in masks:
        first.setdefault(mask.kind, name)
        if not _shows_its_values(mask):
            first.setdefault("coloured palette", name)
            if any(index == 0 and colour != 0 for index, colour, _ in mask.palette):
                first.setdefault("palette whose 0 is not black", name)
        elif mask.kind in ("grey", "grey in RGB"):
            is_black = mask.values is not None and not any(mask.values)
            first.setdefault("black" if is_black else "greys", name)
    colour_kinds: list[str] = [kind for kind in ("colour", "16-bit colour") if kind in first]
    kinds = colour_kinds + [kind for kind in ("palette", "grey") if kind in first]
    if colour_kinds and len(kinds) > 1:
        kind, other = kinds[:2]
        return (
            f"The masks differ in kind: {first[kind]} is a {kind} mask, but {first[other]} is a "
            f"{other} mask. Give --class_ids a map from the colours, such as '#000000=0,#800000=1'."
        )
    for kind, other in (("coloured palette", "greys"), ("palette whose 0 is not black", "black")):
        if kind in first and other in first:
            return (
                f"The masks differ in kind: {first[kind]} has palette indices, but {first[other]} "
                f"has grey values. {_BY_INDEX_OR_COLOUR}"
            )
    return ""


def foreground_conflict(masks: Iterable[NamedValues]) -> str:
    """Names two binary masks with different codes for foreground, if there are such.

    A code that some mask has beside other classes is one of its own, as 255 is for unlabelled.
    """
    alone: dict[int, str] = {}
    beside_others: set[int] = set()
    for name, values in masks:
        labels = set(values) - {0}
        if len(labels) == 1:
            alone.setdefault(labels.pop(), name)
        elif len(labels) < _MOST_LISTED:
            beside_others |= labels
    codes = [code for code in FOREGROUND_CODES if code in alone]
    if len(codes) < 2 or codes[-1] in beside_others:
        return ""
    low, high = codes[0], codes[-1]
    return (
        f"The masks differ in their code for foreground: it is {low} in {alone[low]} but {high} in "
        f"{alone[high]}. If that is one class, pass --class_ids 0=0,{low}=1,{high}=1. If the "
        "numbers are the classes, pass --class_ids palette."
    )


def _scale_conflict(masks: Iterable[NamedValues]) -> str:
    """Finds one set of greys in two depths, such as 127 and 255 beside 32,639 and 65,535."""
    in_bytes, stretched = "", ""
    for name, values in masks:
        top = max(values, default=0)
        if top == _WHITE:
            in_bytes = in_bytes or name
        elif top == _WHITE * _BYTE_STRETCH and not any(value % _BYTE_STRETCH for value in values):
            stretched = stretched or name
    if not in_bytes or not stretched:
        return ""
    return (
        f"The masks differ in depth: white is 255 in {in_bytes} but 65535 in {stretched}. Give "
        "--class_ids a map from the values of both, or pass --class_ids palette to keep them."
    )


def until_two_classes(masks: Iterable[NamedValues]) -> Iterator[NamedValues]:
    """Stops at a mask that has a code for foreground beside another label, and so as a class."""
    for name, values in masks:
        yield name, values
        labels = set(values) - {0}
        if 1 < len(labels) < _MOST_LISTED and max(labels) in FOREGROUND_CODES:
            return


def refuse_unlike_masks(
    masks: Sequence[tuple[str, MaskValues]],
    all_values_of: Callable[[str], Collection[int]] | None = None,
) -> None:
    """For masks that are stored without --class_ids. Each comes with its file's name.

    If masks were surveyed only in part, `all_values_of` reads one whole, to confirm a conflict.
    """
    conflict = palette_conflict((name, mask.palette) for name, mask in masks)
    if conflict:
        conflict += f" {_BY_INDEX_OR_COLOUR}"
    conflict = conflict or _kind_conflict(masks)
    if not conflict:
        greys = [(name, mask.values or ()) for name, mask in masks if _shows_its_values(mask)]
        conflict = foreground_conflict(greys)
        if conflict and all_values_of:
            # Those with the highest values first, since one of them may settle it.
            greys.sort(key=lambda mask: -max(mask[1], default=0))
            whole = ((name, all_values_of(name)) for name, _ in greys)
            conflict = foreground_conflict(until_two_classes(whole))
        conflict = conflict or _scale_conflict(greys)
    if conflict:
        raise RecordmillError(f"{as_text(conflict)} Nothing was written.")
