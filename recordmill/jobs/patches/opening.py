"""Opening a source: its image's channels, and its mask laid on them."""

import functools
from collections.abc import Sequence

from recordmill.errors import InputError, some_of
from recordmill.formats.arrays import Array, Limits, Stored, open_stored, resolve_axes
from recordmill.formats.arrays.alignment import EXIF_TURNS, require_shape
from recordmill.formats.arrays.axes import require_volume
from recordmill.formats.arrays.masks import on_the_grid
from recordmill.formats.arrays.segments import Painting
from recordmill.formats.arrays.slices import Slices
from recordmill.formats.arrays.stored import UNNAMED
from recordmill.formats.boxes import Box, zyx
from recordmill.formats.images.orientation import UPRIGHT, Oriented, exif_turns
from recordmill.inputs.input import Input
from recordmill.jobs.annotated.class_masks import DrawnMask
from recordmill.jobs.annotated.placing import ImageAnnotation, turn_of
from recordmill.jobs.patches.finding.inputs import is_sampled, stated_channels, volumes_of
from recordmill.jobs.patches.sources import Source
from recordmill.schemas.patches import Method, PatchesConfig

_MOST_COLOURS = 4


def _image_axes(stored: Stored, stated_channels: int, config: PatchesConfig) -> str:
    spatial = "zyx"[-len(config.patch_size) :]
    if not config.axes and stored.axes == f"xyz{UNNAMED}" and stored.shape[3] == stated_channels:
        return "xyzc"
    axes = resolve_axes(stored, config.axes, spatial, "--axes")
    if config.axes or "z" not in spatial:
        return axes
    depth, _, width = config.patch_size
    if depth > 1:
        require_volume(stored, "--axes")
    if stored.may_have_planes_as_colours:
        reason = (
            f"it calls its {stored.shape[0]} planes colours, as tifffile does with any stack of "
            "three or four unless it is told otherwise."
        )
        remedy = "If its channels are planes, pass --axes zyx. If they are colours, --axes cyx."
        raise InputError(str(stored), reason, remedy)
    is_guessed = not stored.axes.strip(UNNAMED) and axes == "zyx"
    if is_guessed and stored.shape[2] <= _MOST_COLOURS and stored.shape[2] < width:
        reason = f"it has shape {stored.shape}, and its last axis looks like channels."
        raise InputError(str(stored), reason, "Say which, with --axes yxc or --axes zyx.")
    return axes


def _mask_axes(mask: Stored, image: Array, config: PatchesConfig) -> str:
    if mask.segment_names is not None:
        return mask.axes
    given = config.mask_axes
    is_like_image = mask.axes == image.stored.axes
    if not given and config.axes and (is_like_image or UNNAMED in mask.axes or not mask.axes):
        if mask.is_x_first != image.stored.is_x_first:
            reason = f"it has shape {mask.shape}, and its format orders axes unlike its image's."
            raise InputError(str(mask), reason, "Name its axes in that order, with --mask_axes.")
        options = (
            config.axes,
            config.axes.replace("c", ""),
            config.axes.replace("c", "").replace("t", ""),
        )
        given = next((each for each in options if len(each) == len(mask.shape)), None)
    if not given and mask.may_have_planes_as_colours and image.shape[0] == mask.shape[0]:
        given = "zyx"
    return resolve_axes(mask, given, "zyx" if image.shape[0] > 1 else "yx", "--mask_axes")


def _settle_palettes(mask: Stored, config: PatchesConfig) -> None:
    """The planes of one mask may differ in their palettes, and --class_ids says what counts."""
    if mask.has_several_palettes and config.class_ids != "palette":
        remedy = (
            "If the stored number is the class, pass --class_ids palette. If the colour is, save "
            "it as RGB, and give --class_ids a map from colours."
        )
        raise InputError(str(mask), "its pages have different palettes.", remedy)
    if isinstance(mask, Slices) and mask.colouring and mask.colouring.palette is not None:
        if config.class_ids == "palette":
            mask.palette_meaning = "index"
        elif config.class_ids:
            mask.go_by_colour()


def _oriented(array: Array) -> Oriented:
    _, height, width, _ = array.shape
    return Oriented(str(array), (width, height), array.stored.exif_turn)


def _upright(
    images: Sequence[Array], mask: Array | None, config: PatchesConfig
) -> tuple[list[Array], Array | None]:
    """Turns pictures by their EXIF orientations, unless the mask was drawn on the stored pixels."""
    turns_images = config.apply_exif is not False
    if mask and {mask.stored.exif_turn, images[0].stored.exif_turn} != {UPRIGHT}:
        turns = exif_turns(_oriented(images[0]), _oriented(mask), config.apply_exif)
        turns_images = turns != (UPRIGHT, UPRIGHT)
        mask = mask.turned(*EXIF_TURNS[turns[1]])
    if turns_images:
        images = [each.turned(*EXIF_TURNS[each.stored.exif_turn]) for each in images]
    return list(images), mask


def _with_outlines(
    each: Input, images: Sequence[Array], config: PatchesConfig
) -> tuple[list[Array], Array | None]:
    """Turns the pictures as they were when they were outlined, and adds the mask."""
    if images[0].shape[0] > 1:
        reason = f"it has {images[0].shape[0]:,} planes, and outlines are drawn on one."
        raise InputError(str(images[0]), reason, "Give it a volume of labels as its mask.")
    labelled = ImageAnnotation.of(each)
    turn = turn_of(_oriented(images[0]), labelled.reference.load(), labelled, config.apply_exif)
    turned = [image.turned(*EXIF_TURNS[turn]) for image in images]
    mask = DrawnMask.of(labelled, volumes_of(each)[0], _oriented(turned[0]).size, config)
    return turned, Array(mask, "yx")


def _on_the_grid(other: Array, image: Array, config: PatchesConfig, *, as_labels: bool) -> Array:
    if config.align_masks:
        return on_the_grid(other, image, as_labels=as_labels, may_resample=bool(config.spacing))
    require_shape(other, image)
    return other


def _picked(
    images: Sequence[Array], stated: Sequence[str], config: PatchesConfig
) -> tuple[list[tuple[int, int]], list[str]]:
    held = [(at, number) for at, each in enumerate(images) for number in range(each.shape[3])]
    names = [name for each in images for name in each.channel_names or [""] * each.shape[3]]
    if len(stated) == len(held):
        names = list(stated)
    numbers, folded = [], [name.casefold() for name in names]
    for word in config.channels:
        if word.isdecimal() and int(word) < len(held):
            numbers.append(int(word))
        elif folded.count(word.casefold()) == 1:
            numbers.append(folded.index(word.casefold()))
        else:
            named = f", named {some_of(names, 20)}" if any(names) else ""
            reason = f"it has no channel '{word}'. Its channels are 0 to {len(held) - 1}{named}."
            raise InputError(str(images[0]), reason, "Check --channels.")
    numbers = numbers or list(range(len(held)))
    return [held[at] for at in numbers], [names[at] for at in numbers]


def _methods(image: Array, channels: int, config: PatchesConfig) -> Sequence[Method]:
    methods = config.methods(channels)
    if methods and len(methods) != channels:
        reason = f"it has {channels} channels, and --normalize names {len(methods)} methods."
        raise InputError(str(image), reason, "Give one for all, or one for each.")
    if methods and image.dtype.kind == "c":
        reason = "it holds complex numbers, which are not normalised."
        raise InputError(str(image), reason, "Save their parts as channels.")
    return methods


def open_source(each: Input, config: PatchesConfig, segments: Sequence[str] = ()) -> Source:
    """Reads the headers alone. The source is as its files have it, and its region is all of it.

    `segments` are the dataset's classes, if its masks name theirs.
    """
    name, volumes, mask_volume = volumes_of(each)
    opener = functools.partial(
        open_stored,
        limits=Limits(config.max_block_mb, config.max_pixels),
        may_resample=bool(config.spacing),
    )
    images, mask, stated = [], None, stated_channels(each)
    for volume in volumes:
        stored = opener(volume, as_labels=False)
        images.append(Array(stored, _image_axes(stored, len(stated), config)))
    if mask_volume:
        painting = Painting(segments, config.overlaps)
        stored = opener(mask_volume, as_labels=True, painting=painting, image=images[0].stored)
        _settle_palettes(stored, config)
        mask = Array(stored, _mask_axes(stored, images[0], config))
        if mask.dtype.kind == "c":
            raise InputError(str(mask), f"it holds {mask.dtype}.", "Save it as whole numbers.")

    if config.annotations:
        (first, *others), mask = _with_outlines(each, images, config)
    else:
        (first, *others), mask = _upright(images, mask, config)
    images = [first, *(_on_the_grid(other, first, config, as_labels=False) for other in others)]
    channels, channel_names = _picked(images, stated, config)
    source = Source(
        name=name,
        images=images,
        channels=channels,
        channel_names=channel_names,
        mask=_on_the_grid(mask, first, config, as_labels=True) if mask else None,
        region=Box.whole(zyx(first.shape[:3])),
        spacing=first.spacing,
        is_sampled=is_sampled(each),
        methods=_methods(first, len(channels), config),
    )
    if mask:
        source.mask_dtype(config)
    return source
