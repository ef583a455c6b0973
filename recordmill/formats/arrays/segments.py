"""Masks whose segments have names and may overlap, as class ids or as channels."""

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError
from recordmill.formats.arrays.planes import Planes, plane_fields
from recordmill.formats.arrays.stored import Stored
from recordmill.formats.files import stat_input
from recordmill.storage import FileInfo

Overlaps = Literal["channels", "order"]


def segment_key(name: str) -> str:
    """Returns a name as it is compared."""
    return " ".join(name.replace("_", " ").split()).casefold()


@dataclass(eq=False)
class Segmentation(abc.ABC):
    """One file's segments."""

    path: str
    names: Sequence[str]

    @abc.abstractmethod
    def planes(self, z: int) -> Iterator[tuple[str, NDArray[np.bool_]]]:
        """Yields the segments of one slice, each with its name."""

    def __getstate__(self) -> dict[str, Any]:
        """What it has parsed stays behind."""
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}


class Painting(NamedTuple):
    """How named segments become a mask."""

    classes: Sequence[str] = ()
    """The names of the ids from 1. Other segments are left out. If empty, the mask's own."""
    overlaps: Overlaps | None = None


@dataclass(kw_only=True, eq=False)
class SegmentMask(Planes):
    segmentations: Sequence[Segmentation]
    painting: Painting

    def plane(self, z: int) -> NDArray[Any]:
        classes, overlaps = self.painting
        ids = {segment_key(name): number for number, name in enumerate(classes, 1)}
        mask = np.zeros(self.shape[1:], self.dtype)
        for segmentation in self.segmentations:
            for name, marked in segmentation.planes(z):
                number = ids.get(segment_key(name))
                if number is None:
                    continue
                if overlaps == "channels":
                    mask[..., number - 1] |= marked
                    continue
                before = mask[..., 0][marked]
                others = before[(before != 0) & (before != number)]
                if len(others) and not overlaps:
                    raise _overlap(segmentation.path, classes[others[0] - 1], name, z)
                mask[..., 0][marked] = np.maximum(before, number)
        return mask

    def check(self) -> None:
        if len(self.segment_names or ()) > 1 and not self.painting.overlaps:
            for z in range(self.shape[0]):
                self.plane(z)

    def files(self) -> list[FileInfo]:
        return [stat_input(each.path) for each in self.segmentations]


def _overlap(path: str, one: str, other: str, z: int) -> InputError:
    return InputError(
        path,
        f"the segments '{one}' and '{other}' overlap, as in slice {z}.",
        "Keep both with --overlaps channels. Or list those that you want in --segments, and pass "
        "--overlaps order, so that a later one covers an earlier one.",
    )


def segment_mask(
    segmentations: Sequence[Segmentation], shape: Sequence[int], grid: Stored, painting: Painting
) -> SegmentMask:
    """`shape` is z, y and x, and `grid` gives the position."""
    wanted = set(map(segment_key, painting.classes))
    owners, names = dict[str, str](), dict[str, str]()
    for segmentation in segmentations:
        for name in segmentation.names:
            key, path = segment_key(name), segmentation.path
            names.setdefault(key, name)
            if owners.setdefault(key, path) != path and key in wanted:
                reason = f"{owners[key]} has a segment '{name}' for this series too."
                raise InputError(
                    path, reason, "Keep one of the two files, and move the other away."
                )
    painting = painting._replace(classes=painting.classes or list(names.values()))
    count = len(painting.classes)
    as_channels = painting.overlaps == "channels"
    return SegmentMask(
        path=segmentations[0].path,
        dtype=np.min_scalar_type(1 if as_channels else count),
        segmentations=segmentations,
        painting=painting,
        segment_names=list(names.values()),
        affine=grid.affine,
        spacing=grid.spacing,
        **plane_fields((*shape, max(count, 1) if as_channels else 1)),
    )
