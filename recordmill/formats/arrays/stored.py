"""What every array format offers: its header, and a read of one region in its own axis order."""

import abc
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError, did_you_mean, some_of
from recordmill.formats.arrays.spacing import Spacing
from recordmill.formats.files import stat_input
from recordmill.formats.images.picture import COPY_AGAIN as COPY_AGAIN, Colouring
from recordmill.storage import FileInfo

Region = tuple[slice, ...]
UNNAMED = "?"
_LETTERS = {letter: letter for letter in "zyxct"}
_LETTERS |= dict.fromkeys(["channel", "channels", "ch", "c^"], "c")
_LETTERS |= dict.fromkeys(["depth", "plane", "planes", "slice", "slices", "section"], "z")
_LETTERS |= dict.fromkeys(["height", "row", "rows"], "y")
_LETTERS |= dict.fromkeys(["width", "column", "columns", "col", "cols"], "x")
_LETTERS["time"] = "t"


class Limits(NamedTuple):
    max_block_mb: int = 1024
    max_pixels: int = 1 << 30


def axis_letters(names: Iterable[object]) -> str:
    return "".join(_LETTERS.get(str(name).lower(), UNNAMED) for name in names)


def region_shape(region: Region) -> tuple[int, ...]:
    return tuple(each.stop - each.start for each in region)


def chunks_in(
    region: Region, chunks: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], Region, Region]]:
    """Yields each chunk's corner, and what it shares with `region`: within it, and within that."""
    by_axis = [
        [
            (corner, slice(low - corner, high - corner), slice(low - each.start, high - each.start))
            for corner in range(each.start // side * side, each.stop, side)
            for low, high in [(max(corner, each.start), min(corner + side, each.stop))]
        ]
        for each, side in zip(region, chunks, strict=True)
    ]
    for axes in itertools.product(*by_axis):
        corner, in_chunk, in_region = zip(*axes, strict=True)
        yield corner, in_chunk, in_region


def place_of(path: str, name: str) -> str:
    return f"{path}:{name}" if name else path


def chosen(path: str, name: str, held: Sequence[str], noun: str = "array") -> str:
    """Returns `name`, or without one the only array that a file holds."""
    if name in held or (not name and len(held) == 1):
        return name or held[0]
    if not held:
        raise InputError(place_of(path, name), f"it holds no {noun}.", "Check the path.")
    if name:
        reason = f"there is no {noun} '{name}'. The file has: {some_of(held, 20)}."
        remedy = did_you_mean(name, held).strip() or "Name one of them."
        raise InputError(place_of(path, name), reason, remedy)
    reason = f"it holds several {noun}s: {some_of(held, 20)}."
    raise InputError(path, reason, f"Name one after a colon, as in {path}:{held[0]}")


def large_chunks(place: str, chunk_mb: float, limit: int) -> InputError:
    reason = f"each of its chunks takes {chunk_mb:,.0f} MB; the limit is {limit:,}."
    return InputError(place, reason, "Save it with smaller chunks, or raise --max_block_mb.")


@dataclass(kw_only=True, eq=False)
class Stored(abc.ABC):
    """It is small when pickled. Reads raise InputError for damage."""

    path: str
    name: str = ""
    """Which array of the file."""
    shape: tuple[int, ...]
    """In the order in which the format's own library gives it."""
    dtype: np.dtype[Any]
    chunks: tuple[int, ...]
    """The least that a read decodes."""
    axes: str = ""
    """A letter for each axis, if the file names any."""
    axis_names: Sequence[str] = ()
    """What the file calls each axis, where it has words for them."""
    is_x_first: bool = False
    """Whether the format's custom is x, y, z, and not z, y, x."""
    has_separate_images: bool = False
    """Whether the file says that its planes are images of their own, and make no volume."""
    may_have_planes_as_colours: bool = False
    """Whether its writer calls three or four planes RGB without being told to."""
    spacing: Spacing = field(default_factory=Spacing)
    usual_unit: str = ""
    """What the format's readers assume where a header names no unit."""
    affine: NDArray[np.float64] | None = None
    """From a voxel's x, y and z to its place in the body: rightward, forward and upward."""
    exif_turn: int = 1
    """EXIF's number for how viewers turn it."""
    channel_names: Sequence[str] = ()
    has_plane_labels: bool = False
    """Whether `channel_names` are ImageJ's labels, which are as often the titles of files."""
    colouring: Colouring | None = None
    has_several_palettes: bool = False
    """Whether a mask's pages differ in them. `colouring` has the first."""
    is_read_whole: bool = False
    """Whether the first read decodes all of it, which this object then keeps."""
    segment_names: Sequence[str] | None = None
    """Those in the files of a mask, if its format names its classes."""
    may_be_cropped: bool = False
    """Whether the format says that all beyond this mask is background."""
    nifti_geometry: Mapping[str, Any] = field(default_factory=dict)
    """The fields of a NIfTI header that place it."""
    warnings: Sequence[str] = ()

    @abc.abstractmethod
    def read(self, region: Region) -> NDArray[Any]:
        """Returns the values in this machine's byte order, and in any layout."""

    def files(self) -> list[FileInfo]:
        """Returns all that hold its values. A folder counts as one."""
        return [stat_input(self.path, or_folder=True)]

    def attributes(self, prefix: str) -> Mapping[str, Any]:
        """Returns those whose names start so."""
        return {}

    def check(self) -> None:  # noqa: B027
        """Reads any further headers, so that their faults show before the heavy work."""

    def lacks_chunks(self) -> bool:
        return False

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return place_of(self.path, self.name)

    def __getstate__(self) -> dict[str, Any]:
        """What it has opened or decoded stays behind."""
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}
