"""One depth and one set of channels for a whole dataset, settled from the files' headers."""

import itertools
from collections.abc import Mapping
from typing import Literal, NamedTuple

from recordmill.engine.job import Stats
from recordmill.errors import RecordmillError, as_text
from recordmill.formats.images import Picture

_NUMBERS = {"u": "", "i": " signed", "f": " floating-point"}


class Kind(NamedTuple):
    """What a file's header says of the values that would be stored."""

    role: Literal["image", "mask"]
    colours: int
    has_alpha: bool
    depth: str
    are_bands: bool = False


class Channels(NamedTuple):
    """What files are converted to where they differ. By default each keeps its own."""

    image_colours: int | None = None
    image_without_alpha: str = ""
    """The path of one, if other images have alpha."""
    mask_colours: int | None = None
    widens_masks: bool = False
    """Whether masks of 8 bits are stored in 16, with the same values."""

    @property
    def in_records(self) -> "Channels":
        """Which file it was that lacks alpha changes no record."""
        return self._replace(image_without_alpha="*" if self.image_without_alpha else "")


def image_kind(image: Picture, *, keep_bytes: bool = False) -> Kind:
    if image.bits <= 8 or image.model == "palette":
        depth = "8-bit"
    elif keep_bytes:
        depth = f"{image.bits}-bit{_NUMBERS[image.number_kind]}"
    else:
        # Wider types are stored in 16 bits, with the same values.
        depth = f"{min(image.bits, 16)}-bit"
    return Kind("image", image.colours, image.shows_alpha, depth, image.model == "bands")


def _channels_text(kind: Kind) -> str:
    if kind.are_bands:
        return f"has {kind.colours} channels that it does not call colours"
    return "is grey" if kind.colours == 1 else "is RGB"


def _refuse_unlike(paths: Mapping[Kind, str]) -> None:
    for first, other in itertools.pairwise(paths):
        first_path, other_path = as_text(paths[first]), as_text(paths[other])
        if first.depth != other.depth:
            raise RecordmillError(
                f"The {first.role}s differ in depth: {first_path} is {first.depth}, but "
                f"{other_path} is {other.depth}, so a value would not mean the same in both. Save "
                "all at one depth, or pick the images of one depth with --image_glob."
            )
        differ_in_count = first.are_bands and first.colours != other.colours
        if first.are_bands != other.are_bands or differ_in_count:
            raise RecordmillError(
                f"The {first.role}s differ in their channels: {first_path} "
                f"{_channels_text(first)}, but {other_path} {_channels_text(other)}. Save all in "
                "one way, or pick the images of one kind with --image_glob."
            )


def common_channels(stats: Stats) -> Channels:
    """Raises unless the images can all be brought to one form without a change of meaning."""
    images = {kind: path for kind, path in stats.items() if kind.role == "image"}
    masks = {kind: path for kind, path in stats.items() if kind.role == "mask"}
    _refuse_unlike(images)
    # Whether a mask of several channels is grey shows only in its pixels.
    _refuse_unlike({kind: path for kind, path in masks.items() if kind.colours > 1})
    channels = Channels()
    colours = {kind.colours for kind in images}
    if len(colours) > 1:
        channels = channels._replace(image_colours=max(colours))
    opaque = [path for kind, path in images.items() if not kind.has_alpha]
    if 0 < len(opaque) < len(images):
        channels = channels._replace(image_without_alpha=opaque[0])
    if len({kind.depth for kind in masks}) > 1:
        channels = channels._replace(widens_masks=True)
    if len({(kind.colours, kind.has_alpha) for kind in masks}) > 1:
        channels = channels._replace(mask_colours=min(kind.colours for kind in masks))
    return channels
