"""Frames of arrays that all have one shape, made and read without a copy through protobuf."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.formats.tfrecord.framing import (
    FOOTER,
    HEADER,
    Frames,
    crc32c,
    frame_header,
    mask_crcs,
)
from recordmill.schemas.example import Example, encode_example


class Wrapping(NamedTuple):
    """The bytes of a frame before its array, and those between it and the last checksum."""

    before: bytes
    after: bytes


@functools.lru_cache(maxsize=64)
def wrappings(shape: tuple[int, ...], size: int) -> tuple[Wrapping, Wrapping]:
    """Returns protobuf's own bytes around `size` bytes of data: with `shape` last, and first."""
    payload = encode_example({"data": bytes(size), "shape": shape})
    shape_entry = Example.FromString(encode_example({"shape": shape})).features.SerializeToString()
    before = frame_header(len(payload)) + payload[: len(payload) - size - len(shape_entry)]
    # The entries follow the outer message's tag and its length, whose last byte has no high bit.
    entries = next(at for at in range(HEADER.size + 1, len(before)) if before[at] < 0x80) + 1
    return Wrapping(before, shape_entry), Wrapping(
        before[:entries] + shape_entry + before[entries:], b""
    )


def frame_arrays(arrays: NDArray[Any]) -> Frames:
    """Frames each of (N, C, H, W) as a pyramid's record."""
    data = np.ascontiguousarray(arrays).reshape(len(arrays), -1).view(np.uint8)
    before, after = wrappings(arrays.shape[1:], data.shape[1])[0]
    end = len(before) + data.shape[1]
    frames = np.empty((len(arrays), end + len(after) + FOOTER.size), np.uint8)
    frames[:, : len(before)] = np.frombuffer(before, np.uint8)
    frames[:, len(before) : end] = data
    frames[:, end : -FOOTER.size] = np.frombuffer(after, np.uint8)
    crcs = np.array(
        [crc32c(frame.data) for frame in frames[:, HEADER.size : -FOOTER.size]], np.uint32
    )
    frames[:, -FOOTER.size :] = mask_crcs(crcs).astype("<u4")[:, None].view(np.uint8)
    return Frames(
        frames.reshape(-1).data, frames.shape[1] * np.arange(1, len(frames) + 1, dtype=np.int64)
    )
