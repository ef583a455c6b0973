"""A tile's location, read from its record without copying its image."""

import functools
import re

from google.protobuf.message import DecodeError

from recordmill.formats.tfrecord.framing import FOOTER, HEADER, OVERHEAD, Frames
from recordmill.schemas.example import Example

_VARINT = rb"([\x80-\xff]{0,4}[\x00-\x7f])"


def _location_entry(name: bytes) -> bytes:
    """A map entry that holds one packed int64 of up to five bytes, which is captured."""
    by_size = (
        re.escape(bytes([size + 13, 0x0A, 5, *name, 0x12, size + 4, 0x1A, size + 2, 0x0A, size]))
        + rb"(?=[\x80-\xff]{%d}[\x00-\x7f])" % (size - 1)
        for size in range(1, 6)
    )
    return b"(?:%b)%b" % (b"|".join(by_size), _VARINT)


_SLIDE_ENTRY = b"|".join(
    re.escape(bytes([size])) + rb"\n\x05slide.{%d}" % (size - 7) for size in range(7, 128)
)
_SMALL_ENTRIES = rb"(?:\n(?=[\x00-\x7f])(?:%b|%b|%b))*" % (
    _location_entry(b"loc_x"),
    _location_entry(b"loc_y"),
    _SLIDE_ENTRY,
)
# A tile's features come in any order. These match those before its image and those after it.
_HEAD = re.compile(
    rb"\n%b%b\n%b(?=\n\x09image_raw)" % (_VARINT, _SMALL_ENTRIES, _VARINT), re.S
).match
_TAIL = re.compile(_SMALL_ENTRIES, re.S).fullmatch


@functools.lru_cache(maxsize=1 << 16)
def _number(varint: bytes) -> int:
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(varint))


def _by_protobuf(payload: memoryview) -> tuple[int, int] | None:
    try:
        features = Example.FromString(bytes(payload)).features.feature
    except DecodeError:
        return None
    x, y = (features[name].int64_list.value for name in ("loc_x", "loc_y"))
    return (x[0], y[0]) if x and y else None


def tile_locations(frames: Frames) -> list[int] | None:
    """Returns each record's `loc_x` and `loc_y` in turn, or None if any record lacks either."""
    data, start, found = memoryview(frames.data), HEADER.size, []
    for end in (frames.ends - FOOTER.size).tolist():
        tail = None
        head = _HEAD(data, start, end)
        if head:
            size, x, y, image_size = head.groups()
            after_image = head.end() + _number(image_size)
            if after_image <= end == start + 1 + len(size) + _number(size):
                tail = _TAIL(data, after_image, end)
        if tail and (x := tail[1] or x) and (y := tail[2] or y):
            found.append(_number(x))
            found.append(_number(y))
        elif location := _by_protobuf(data[start:end]):
            found += location
        else:
            return None
        start = end + OVERHEAD
    return found
