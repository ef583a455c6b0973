"""The one type and number of channels that all records get."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from recordmill.engine.plan import Plan
from recordmill.errors import Reject
from recordmill.jobs.patches.inspecting import Chosen, check_size
from recordmill.jobs.patches.records import Layout, Voxel, patch_features
from recordmill.schemas.patches import PatchesConfig


def _holds(wide: np.dtype[Any], narrow: np.dtype[Any]) -> bool:
    """NumPy calls it safe to make floats of 64-bit integers, which rounds them."""
    is_rounded = narrow.kind in "iu" and narrow.itemsize == 8 and wide.kind not in "iu"
    return bool(np.can_cast(narrow, wide)) and not is_rounded


def _common_dtype(what: str, dtypes: Mapping[int, Sequence[Any]], plan: Plan[Any]) -> str:
    """Takes the type of most, widened to hold the others' values. Rejects what no type can hold."""
    counts = Counter(dtype for own in dtypes.values() for dtype in own)
    held = list[Any]()
    for dtype, _ in counts.most_common():
        if all(_holds(np.result_type(*held, dtype), each) for each in [*held, dtype]):
            held.append(dtype)
    common = np.result_type(*held)
    for number, own in dtypes.items():
        each = plan.inputs[number]
        odd = [dtype for dtype in own if dtype not in held]
        if odd:
            reason = (
                f"its {what} holds {odd[0]}, and no type holds both that and the others' {common}."
            )
            plan.result.reject(each.name, Reject(each.path, reason, "Save them with one type."))
        elif narrow := [dtype for dtype in own if dtype != common]:
            text = f"Types differ: {what}s of {narrow[0]} are stored as {common}, values unchanged."
            plan.result.warn(text, each.name)
    return str(common.name)


def without_rejects(chosen: dict[int, Chosen], plan: Plan[Any]) -> dict[int, Chosen]:
    plan.check_rejects()
    rejected = set(plan.result.rejected)
    return {at: each for at, each in chosen.items() if plan.inputs[at].name not in rejected}


def common_layout(chosen: dict[int, Chosen], plan: Plan[PatchesConfig]) -> Layout:
    config, mask = plan.config, None
    counts = Counter(len(each.source.channels) for each in chosen.values())
    lent = plan.for_review.kept.channels
    channels = lent or max(counts, key=lambda count: (counts[count], -count))
    others = f"those of {config.settings_from}" if lent else "most images"
    for number, (source, *_) in chosen.items():
        if len(source.channels) != channels:
            each = plan.inputs[number]
            reason = f"it has {len(source.channels)} channels, but {others} have {channels}."
            remedy = "Pick those that all have, such as --channels 0."
            plan.result.reject(each.name, Reject(each.path, reason, remedy))
    sources = {at: each.source for at, each in without_rejects(chosen, plan).items()}
    image = _common_dtype("image", {at: each.dtypes for at, each in sources.items()}, plan)
    if config.has_masks:
        usable = without_rejects(chosen, plan)
        dtype = _common_dtype("mask", {at: [sources[at].mask_dtype(config)] for at in usable}, plan)
        segments = plan.context.conventions.segments
        mask = Voxel(dtype, len(segments) if config.overlaps == "channels" else 1)
    has_affine = any(each.affine(config) is not None for each in sources.values())
    layout = Layout(patch_features(config, Voxel(image, channels), mask, has_affine=has_affine))
    check_size(layout.array_bytes, config)
    return layout
