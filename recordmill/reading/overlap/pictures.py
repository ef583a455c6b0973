"""The pictures in anyone's record: image files, and arrays whose shape the record gives."""

import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.formats.images import decode_pixels, open_picture
from recordmill.formats.images.picture import decoding
from recordmill.reading.described import described_arrays
from recordmill.schemas.description import STRINGS, Features
from recordmill.schemas.features import parse_message
from recordmill.schemas.reading import OverlapConfig

LEAST_SIDE = 8
_LABELS = re.compile(r"mask|label|annot|(?<![a-z])seg", re.I)
_IMAGE_FILE = re.compile(
    rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|BM....\0\0\0\0|II[*+]\0[^\0]|MM\0[*+]\0|RIFF....WEBP",
    re.S,
)
_MOST_CHANNELS = 4


class Found(NamedTuple):
    feature: str
    pixels: Callable[[], NDArray[Any]]
    """Returns (H, W, C)."""


def _flattened(array: NDArray[Any]) -> NDArray[Any]:
    """Averages a volume, or many channels, along the shortest axis."""
    array = abs(array) if array.dtype.kind == "c" else array
    array = array.squeeze() if sum(side > 1 for side in array.shape) > 1 else array
    while array.ndim > 2:
        shortest = array.ndim - 1 - int(np.argmin(array.shape[::-1]))
        if array.ndim == 3 and array.shape[shortest] <= _MOST_CHANNELS:
            return np.moveaxis(array, shortest, 2)
        array = array.mean(axis=shortest, dtype=np.float32)
    return array[..., None]


def _of_array(name: str, array: NDArray[Any]) -> Iterator[Found]:
    if array.size and array.ndim > 1 and sorted(array.shape)[-2] >= LEAST_SIDE:
        yield Found(name, functools.partial(_flattened, array))


def _decoded(data: bytes, path: str, config: OverlapConfig) -> NDArray[Any]:
    open_picture(path, data, config.max_pixels)
    with decoding(path):
        return decode_pixels(data)


def _stated_shape(features: Any, size: int) -> tuple[int, ...] | None:
    """Finds the shape of `size` bytes in a feature such as `shape`, or in a height and a width."""
    numbers = {name.lower(): tuple(features[name].int64_list.value) for name in sorted(features)}
    for name, values in numbers.items():
        if name.endswith("shape") and math.prod(values) == size and min(values, default=0) > 0:
            return values
        if name.endswith("height") and len(values) == 1:
            sides = values + numbers.get(name.removesuffix("height") + "width", ())
            if len(sides) == 2 and min(sides) > 0 and size / math.prod(sides) in (1, 3):
                return (*sides, size // math.prod(sides))
    return None


def pictures_in(
    payload: bytes, described: Features | None, path: str, config: OverlapConfig
) -> Iterator[Found]:
    def is_wanted(name: str) -> bool:
        return name == config.image_feature if config.image_feature else not _LABELS.search(name)

    try:
        features, lists = parse_message(payload)
    except ValueError:
        return
    arrays = {name: each for name, each in (described or {}).items() if each.dtype not in STRINGS}
    values = functools.cache(lambda: described_arrays(described or {}, payload))
    for name in filter(is_wanted, sorted({*features, *lists})):
        if name in arrays:
            yield from _of_array(name, values()[name]) if name in features else ()
            continue
        steps = lists[name] if name in lists else [features[name]]
        for data in (each for step in steps for each in step.bytes_list.value):
            if _IMAGE_FILE.match(data):
                yield Found(name, functools.partial(_decoded, data, path, config))
            elif len(data) >= LEAST_SIDE**2 and (shape := _stated_shape(features, len(data))):
                yield from _of_array(name, np.frombuffer(data, np.uint8).reshape(shape))
