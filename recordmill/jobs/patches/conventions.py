"""What all records of a dataset share: orientation, channels, spacing and its unit, classes."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from recordmill.errors import InputError, some_of
from recordmill.formats.arrays import Array
from recordmill.formats.arrays.alignment import NO_TURN, Turn, orientation_of, turn_into
from recordmill.formats.arrays.resampled import resampling_of, spacing_in_mm
from recordmill.formats.arrays.spacing import converted
from recordmill.formats.boxes import Box, zyx
from recordmill.jobs.patches.fitted import Fitted
from recordmill.jobs.patches.segments import check_segments, segment_table
from recordmill.jobs.patches.sources import Source
from recordmill.jobs.patches.spacings import auto_spacing
from recordmill.schemas.patches import PatchesConfig
from recordmill.schemas.volumes import AS_STORED

T = TypeVar("T", bound=Hashable)


class Choice(NamedTuple, Generic[T]):
    """What most of the sources that say anything say."""

    value: T
    example: str
    """A file that says so."""
    is_unanimous: bool


class Conventions(NamedTuple):
    orientation: Choice[str]
    channel_names: Choice[tuple[str, ...]]
    heeds_plane_labels: bool
    """ImageJ's labels name channels if all sources that have names have the same ones."""
    unit: Choice[str]
    has_several_palettes: bool
    """Among masks that are stored as they are. To have none counts as one."""
    segments: tuple[str, ...]
    """The names of the class ids from 1, if the masks name their segments."""
    spacing: tuple[float, ...] = ()
    """What the sources are resampled to, in mm."""

    @property
    def shaping_records(self) -> tuple[object, ...]:
        choices = self.orientation, self.channel_names, self.unit
        return *(each.value for each in choices), self.segments, self.spacing


def _commonest(sources: Sequence[Source], value_of: Callable[[Source], T], blank: T) -> Choice[T]:
    """In a tie, the first source decides."""
    values = [value_of(source) for source in sources]
    counts = Counter(value for value in values if value != blank)
    if not counts:
        return Choice(blank, "", True)
    value = counts.most_common(1)[0][0]
    return Choice(value, str(sources[values.index(value)].images[0]), len(counts) == 1)


def _channel_keys(source: Source) -> tuple[str, ...]:
    keys = tuple(name.strip().casefold() for name in source.channel_names)
    return keys if any(keys) else ()


def _all_names(source: Source) -> frozenset[str]:
    """Includes those of channels that --channels leaves out."""
    names = (name for image in source.images for name in image.channel_names)
    return frozenset(name.strip().casefold() for name in names)


def _with_true_names(source: Source, heeds_plane_labels: bool) -> Source:
    if heeds_plane_labels:
        return source
    names = [
        "" if source.images[at].stored.has_plane_labels else name
        for (at, _), name in zip(source.channels, source.channel_names, strict=True)
    ]
    return replace(source, channel_names=names)


def _unit(source: Source, config: PatchesConfig) -> str:
    """Is empty for a source without a spacing."""
    if all(map(math.isnan, source.spacing)):
        return ""
    return source.images[0].unit or config.spacing_unit or ""


def _orientation(sources: Sequence[Source], kept: Fitted, config: PatchesConfig) -> Choice[str]:
    if config.orientation == AS_STORED:
        return Choice("", "", True)
    if config.orientation:
        return Choice(config.orientation, "", False)
    commonest = _commonest(sources, lambda source: orientation_of(source.images[0]), "")
    if kept.orientation and commonest.value not in ("", kept.orientation):
        return Choice(kept.orientation, "the dataset", False)
    return commonest


def _auto_spacing(
    training: Sequence[Source], orientation: Choice[str], config: PatchesConfig
) -> tuple[float, ...]:
    grids = []
    for source in training:
        # Such a source is rejected when it is conformed.
        with contextlib.suppress(InputError):
            image = source.images[0].turned(*_turn(source.images[0], orientation, config))
            count = len(config.patch_size)
            grids.append(
                (spacing_in_mm(image, count, config.spacing_unit), image.shape[3 - count : 3])
            )
    return auto_spacing(grids) if grids else (1.0,) * len(config.patch_size)


def choose_conventions(
    sources: Sequence[Source], training: Sequence[Source], kept: Fitted, config: PatchesConfig
) -> Conventions:
    orientation = _orientation(sources, kept, config)
    spacing = config.spacing or ()
    if isinstance(spacing, str):
        spacing = kept.spacing or _auto_spacing(training, orientation, config)
    no_names: tuple[str, ...] = ()
    palettes = {b"" if each.palette is None else each.palette.tobytes() for each in sources}
    sets_of_names = set(map(_all_names, sources)) - {frozenset()}
    heeds_plane_labels = len(sets_of_names) == 1
    named = [_with_true_names(source, heeds_plane_labels) for source in sources]
    channel_names = _commonest(named if config.match_channel_names else (), _channel_keys, no_names)
    if kept.channel_names and channel_names.value:
        channel_names = Choice(kept.channel_names, str(config.settings_from), True)
    unit = _commonest(sources, lambda source: _unit(source, config), "")
    return Conventions(
        orientation,
        channel_names,
        heeds_plane_labels,
        Choice("mm", "", True) if spacing else unit,
        has_several_palettes=len(palettes) > 1 and not config.class_ids,
        segments=segment_table(sources, kept.segments, config),
        spacing=spacing,
    )


def _turn(image: Array, wanted: Choice[str], config: PatchesConfig) -> Turn:
    if config.orientation == AS_STORED:
        return NO_TURN
    theirs = f"that of {wanted.example} is" if wanted.example else "--orientation is"
    remedy = "Save them in one orientation, or pass --orientation stored to leave each as it is."
    own = orientation_of(image)
    if not own:
        if not wanted.is_unanimous:
            reason = (
                f"its header gives no orientation, so it cannot be turned as others are: {theirs} "
                f"{wanted.value}."
            )
            raise InputError(str(image), reason, remedy)
        return "zyx", image.stored.spacing.descending
    order, flipped = turn_into(image, wanted.value)
    if image.shape[0] == 1 and order[0] != "z":
        reason = f"it is one slice, in the orientation {own}, but {theirs} {wanted.value}."
        raise InputError(str(image), reason, remedy)
    return order, flipped


def _channel_order(source: Source, wanted: Choice[tuple[str, ...]]) -> list[int]:
    own, as_stored = _channel_keys(source), list(range(len(source.channels)))
    # Another number of channels is refused with the layout, in words of its own.
    if len(as_stored) != len(wanted.value) or (not own and wanted.is_unanimous):
        return as_stored
    if own and all(
        name == theirs or not name or (not theirs and name not in wanted.value)
        for name, theirs in zip(own, wanted.value, strict=True)
    ):
        return as_stored
    if sorted(own) == sorted(wanted.value) and len(set(own)) == len(own):
        return [own.index(name) for name in wanted.value]
    named = f"are named {some_of(source.channel_names, 20)}" if own else "have no names"
    raise InputError(
        str(source.images[0]),
        f"its channels {named}, but those of {wanted.example} are {some_of(wanted.value, 20)}.",
        "Pick by name those that all have, with --channels. If each place holds the same in every "
        "file, pass --no-match_channel_names.",
    )


def _spacing(source: Source, wanted: Choice[str], config: PatchesConfig) -> tuple[float, ...]:
    image, unit = source.images[0], _unit(source, config)
    is_usual = image.stored.usual_unit == wanted.value
    if wanted.value and not unit and not is_usual and not all(map(math.isnan, image.spacing)):
        reason = f"its spacing has no unit, but that of {wanted.example} is in {wanted.value}."
        raise InputError(str(image), reason, "Say which unit such files have, with --spacing_unit.")
    return tuple(converted(size, unit, wanted.value) for size in image.spacing)


def _one_plane_remedy(image: Array) -> str:
    """Says what may be meant, where patches with depth are asked of an image without."""
    axes = image.stored.axes
    if image.shape[3] > 1 and axes.count("c") == 1 and "z" not in axes:
        return f"If its {image.shape[3]} channels are planes, pass --axes {axes.replace('c', 'z')}."
    return "If a folder of slices is one volume, give it as --image, or by --image_glob."


def _slab(shape: Sequence[int], split: str, config: PatchesConfig) -> Box:
    start, stop = [0, 0, 0], list(shape)
    if config.split_axis:
        axis, at = "zyx".index(config.split_axis), list(config.shares).index(split)
        edges = [0, *itertools.accumulate(config.shares.values())]
        start[axis], stop[axis] = (round(edge * stop[axis]) for edge in edges[at : at + 2])
    return Box(zyx(start), zyx(stop))


def _region(source: Source, split: str, config: PatchesConfig) -> Box:
    image, region, count = (
        source.images[0],
        _slab(source.shape, split, config),
        len(config.patch_size),
    )
    if count == 2 and image.shape[0] > 1:
        reason = f"it has {image.shape[0]:,} planes, and --patch_size is y,x."
        remedy = "Give z,y,x, such as 1,{},{} for its slices.".format(*config.patch_size)
        raise InputError(str(image), reason, remedy)

    axes, shape = ", ".join("zyx"[-count:]), region.shape[-count:]
    resampled = " at the dataset's spacing" if source.resampling else ""
    too_small = f"its shape{resampled} is {axes} = {shape}, and a patch takes {config.patch_size}."
    # Padding would hide that a stack was taken for a picture, unless the axes are beyond doubt.
    is_flat = image.shape[0] == 1 and config.size_zyx[0] > 1
    is_one_slice = "z" in (config.axes or image.stored.axes)
    if is_flat and not (config.pad and is_one_slice):
        raise InputError(str(image), too_small, _one_plane_remedy(image))
    is_smaller = min(np.subtract(region.shape, config.size_zyx)) < 0
    if not (region.voxels and source.own_region.voxels) or (is_smaller and not config.pad):
        raise InputError(str(image), too_small, "Pass --pad, or a smaller --patch_size.")
    return region


def conformed(
    source: Source, split: str, conventions: Conventions, config: PatchesConfig
) -> Source:
    """Returns the source as the dataset has it, with the region that its split takes."""
    source = _with_true_names(source, conventions.heeds_plane_labels)
    turn = _turn(source.images[0], conventions.orientation, config)
    order = _channel_order(source, conventions.channel_names)
    changes: dict[str, Any] = {
        "images": [each.turned(*turn) for each in source.images],
        "mask": source.mask.turned(*turn) if source.mask else None,
        "channels": [source.channels[at] for at in order],
        "channel_names": [source.channel_names[at] for at in order],
        "warnings": [],
    }
    turned = replace(source, **changes)
    check_segments(source, conventions.segments, config)
    if conventions.spacing:
        resampling = resampling_of(turned.images[0], conventions.spacing, config.spacing_unit)
        # No value of one split's region is blended into another's.
        turned.resampling = replace(resampling, within=_slab(turned.own_shape, split, config))
    turned.spacing = _spacing(turned, conventions.unit, config)
    if turned.resampling:
        turned.spacing = tuple((turned.spacing * turned.resampling.scales).tolist())
    turned.region = _region(turned, split, config)
    if turn != NO_TURN and conventions.orientation.value:
        turned.warnings.append(f"Sources that were turned into {conventions.orientation.value}.")
    if order != sorted(order):
        turned.warnings.append("Sources whose channels were put in the others' order, by name.")
    return turned
