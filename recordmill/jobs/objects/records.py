"""One picture and its objects as a record."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from recordmill.errors import InputError
from recordmill.formats.annotations.outlines import Window
from recordmill.formats.images import encode_sparse_png
from recordmill.jobs.objects.tiling import VisibleObject
from recordmill.schemas import objects as keys
from recordmill.schemas.description import Features

# Evaluations pass ids through JSON, whose numbers have this many bits.
_ID_BITS = 53


def source_id(*facts: object) -> int:
    """Stays the same whatever other images come and go."""
    digest = hashlib.blake2b(ascii(facts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> (64 - _ID_BITS)


def _keypoints(shown: Sequence[VisibleObject], window: Window, count: int) -> dict[str, Any]:
    """A keypoint that is not labelled, or lies outside a tile, is 0 throughout."""
    points = np.zeros((len(shown), count, 3))
    for own, (placed, *_) in zip(points, shown, strict=True):
        stated = np.reshape(placed.drawn.keypoints, (-1, 3))
        if len(stated) > count:
            reason = f"{placed.drawn.name} has {len(stated)} keypoints, and its class {count}."
            raise InputError(placed.path, reason, "List them all in its category.")
        own[: len(stated)] = stated
    points[..., :2] = (points[..., :2] - window[:2]) / window.shape[::-1]
    is_inside = ((points[..., :2] >= 0) & (points[..., :2] <= 1)).all(axis=2)
    points[~is_inside | (points[..., 2] == 0)] = 0
    x, y, visibility = points.reshape(-1, 3).T
    return dict(zip(keys.KEYPOINT_KEYS, (y.tolist(), x.tolist()), strict=True)) | {
        keys.VISIBILITY: visibility.astype(int).tolist(),
        keys.KEYPOINT_COUNT: np.count_nonzero(points[..., 2], axis=1).tolist(),
    }


def object_values(
    shown: Sequence[VisibleObject], window: Window, features: Features, keypoints: int
) -> dict[str, Any]:
    """Returns the list of each feature that describes the window or its objects."""
    height, width = window.shape
    corners = np.reshape([each.box for each in shown], (-1, 2, 2))
    boxes = ((corners - window[:2]) / (width, height))[..., ::-1].reshape(-1, 4)
    objects = [each.placed for each in shown]
    values: dict[str, Any] = dict(zip(keys.BOX_KEYS, boxes.T.tolist(), strict=True))
    values |= {
        "image/height": [height],
        "image/width": [width],
        keys.ORIGIN: [window.top, window.left],
        keys.LABEL: [each.number for each in objects],
        keys.TEXT: [each.class_name.encode() for each in objects],
        keys.AREA: [each.area for each in shown],
        keys.IS_CROWD: [int(each.drawn.is_crowd) for each in objects],
        keys.DIFFICULT: [int(each.drawn.is_difficult) for each in objects],
    }
    if keypoints:
        values |= _keypoints(shown, window, keypoints)
    if keys.MASK in features:
        values[keys.MASK] = []
        for mask in (each.mask for each in objects):
            shared = window.shared_with(mask.corners)
            pixels = mask.draw(shared).view(np.uint8)
            values[keys.MASK].append(encode_sparse_png(window.shape, shared.within(window), pixels))
    return {key: value for key, value in values.items() if key in features}
