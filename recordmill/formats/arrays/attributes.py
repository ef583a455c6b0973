"""The axes, spacing and position that attributes give an array in a Zarr or N5 folder."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from recordmill.errors import InputError
from recordmill.formats.arrays.spacing import Spacing
from recordmill.formats.arrays.stored import UNNAMED, axis_letters
from recordmill.formats.arrays.stores import Node, group_of_level

Description = dict[str, Any]
"""Fields of `Stored`."""

_RESOLUTION_KEYS = ("pixelResolution", "voxel_size", "resolution")
_SHARED_BY_LEVELS = (*_RESOLUTION_KEYS, "axes", "axis_names", "units", "unit", "offset")


def _ome_letters(axes: Sequence[Mapping[str, Any]]) -> str:
    """An axis's type decides. Those of space are z, y, x unless their names say otherwise."""
    names = [
        each["type"] if each.get("type") in ("channel", "time") else each["name"] for each in axes
    ]
    letters = list(axis_letters(names))
    in_space = [at for at, each in enumerate(axes) if each.get("type") == "space"]
    unused = [letter for letter in "zyx"[-len(in_space) :] if letter not in letters]
    unnamed = [at for at in in_space if letters[at] == UNNAMED]
    for at, letter in zip(unnamed, unused, strict=False):
        letters[at] = letter
    return "".join(letters)


def from_ome(image: Node, level: Mapping[str, Any], count: int) -> Description:
    """Reads NGFF 0.1 to 0.5."""
    multiscale = image.ome["multiscales"][0]
    if "coordinateSystems" in multiscale:
        reason = "it is OME-Zarr 0.6 or later, which cannot be read yet."
        raise InputError(image.path, reason, "Save it as version 0.5.")
    # Before version 0.4 they are bare names, and before 0.3 always these five.
    stated = multiscale.get("axes", "tczyx"[-count:])
    axes = [each if isinstance(each, dict) else {"name": each} for each in stated]
    if len(axes) != count:
        reason = f"its description names {len(axes)} axes, but its array has {count}."
        raise InputError(image.path, reason, "Correct the axes in its multiscales attribute.")
    letters = _ome_letters(axes)

    # Those of the level apply first, and then those of the whole image, each in its turn.
    steps = [*level.get("coordinateTransformations", ())]
    steps += multiscale.get("coordinateTransformations", ())
    scale, origin = np.ones(count), np.zeros(count)
    for step in steps:
        if len(step.get("scale", ())) == count:
            scale, origin = scale * step["scale"], origin * step["scale"]
        elif len(step.get("translation", ())) == count:
            origin = origin + step["translation"]
        elif step.get("type") != "identity":
            reason = f"its '{step.get('type')}' transformation is not a list of {count} numbers."
            raise InputError(image.path, reason, "Save it with the numbers in its attributes.")

    units = [each.get("unit") for each in axes]
    # The standard demands a scale, and has 1 for one that is not known.
    is_known = any(units) or (scale != 1).any() or origin.any()
    spacing = Spacing.of(
        zip(letters, scale, units, strict=True) if is_known else (),
        dict(zip(letters, origin, strict=True)) if steps else None,
    )
    channels = image.ome.get("omero", {}).get("channels", ())
    return {
        "axes": letters,
        "axis_names": [str(each["name"]) for each in axes],
        "spacing": spacing,
        "channel_names": [str(each.get("label") or "") for each in channels],
    }


def _by_axis(values: object, letters: str, spatial: str) -> dict[str, Any]:
    """Writers give one value for all axes, one for each, or one for each axis of space."""
    if isinstance(values, str):
        return dict.fromkeys(spatial, values)
    for axes in spatial, letters:
        if isinstance(values, list) and len(values) == len(axes):
            return dict(zip(axes, values, strict=True))
    return {}


def _with_those_of_its_group(node: Node) -> dict[str, Any]:
    """The levels s0, s1 and so on are described once, by their group, in the terms of s0."""
    own = dict(node.attributes)
    group = group_of_level(node)
    if not group:
        return own
    shared = {key: group.attributes[key] for key in _SHARED_BY_LEVELS if key in group.attributes}
    number = int(re.sub(r".*/s", "", node.path))
    factors = group.attributes.get("downsamplingFactors", group.attributes.get("scales"))
    has_own_resolution = any(key in own for key in _RESOLUTION_KEYS)
    if isinstance(factors, list) and number < len(factors) and not has_own_resolution:
        own.setdefault("downsamplingFactors", factors[number])
    if has_own_resolution or (number and "downsamplingFactors" not in own):
        shared = {key: value for key, value in shared.items() if key not in _RESOLUTION_KEYS}
    return shared | own


def _attribute_spacing(stated: Mapping[str, Any], letters: str, spatial: str) -> Spacing:
    transform = stated.get("transform")
    if isinstance(transform, dict) and {"axes", "scale", "translate"} <= transform.keys():
        # Janelia's way, which lists its own axes.
        own = axis_letters(transform["axes"])
        units = transform.get("units", [""] * len(own))
        origin = dict(zip(own, transform["translate"], strict=True))
        return Spacing.of(zip(own, transform["scale"], units, strict=True), origin)

    resolution = next((stated[key] for key in _RESOLUTION_KEYS if key in stated), None)
    unit = stated.get("units", stated.get("unit"))
    if isinstance(resolution, dict):
        unit = resolution.get("unit")
        resolution = resolution.get("dimensions")
    sizes = _by_axis(resolution if isinstance(resolution, list) else None, letters, spatial)
    for axis, factor in _by_axis(stated.get("downsamplingFactors"), letters, spatial).items():
        if axis in sizes:
            sizes[axis] *= factor
    units = _by_axis(unit, letters, spatial)
    origin = _by_axis(stated.get("offset"), letters, spatial) or dict.fromkeys(sizes, 0)
    return Spacing.of(
        ((axis, size, units.get(axis)) for axis, size in sizes.items()), origin or None
    )


def from_attributes(node: Node, store: Any, is_x_first: bool) -> Description:
    """`store` is the array, opened by TensorStore."""
    stated, count = _with_those_of_its_group(node), store.ndim
    names: Sequence[str] = store.domain.labels
    transform = stated.get("transform")
    if not any(names) and isinstance(transform, dict) and len(transform.get("axes", ())) == count:
        # Janelia's transform lists them in C order, also in N5.
        is_reversed = is_x_first and transform.get("ordering", "C") == "C"
        names = transform["axes"][::-1] if is_reversed else transform["axes"]
    for key in "axes", "axis_names", "_ARRAY_DIMENSIONS":
        listed = stated.get(key)
        is_list_of_names = isinstance(listed, list) and all(isinstance(e, str) for e in listed)
        if is_list_of_names and len(stated[key]) == count:
            names = stated[key]
    letters = axis_letters(names)
    customary = "xyz"[:count] if is_x_first else "zyx"[-count:]
    spatial = "".join(each for each in letters if each in "zyx") or customary
    if not letters.strip(UNNAMED) and is_x_first:
        every_axis = customary.ljust(count, UNNAMED)
    elif not letters.strip(UNNAMED):
        every_axis = customary.rjust(count, UNNAMED)
    else:
        every_axis = letters
    spacing = _attribute_spacing(stated, every_axis, spatial)
    return {"axes": letters, "axis_names": names, "spacing": spacing}


def from_precomputed(store: Any) -> Description:
    sizes = [(each.multiplier, each.base_unit) for each in store.dimension_units[:3]]
    stated = [(axis, size, unit) for axis, (size, unit) in zip("xyz", sizes, strict=True)]
    voxel_offset = zip(stated, store.domain.origin, strict=False)
    origin = {axis: voxels * size for (axis, size, _), voxels in voxel_offset}
    return {"axes": "xyzc", "spacing": Spacing.of(stated, origin)}
