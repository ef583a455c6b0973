"""TFRecord frames.

A file is frames end to end. A frame is the payload's length (uint64), the masked CRC32C of those
eight bytes (uint32), the payload, and its masked CRC32C (uint32), all little-endian.
"""

import functools
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import google_crc32c
import numpy as np
from numpy.typing import NDArray

HEADER = struct.Struct("<QI")
FOOTER = struct.Struct("<I")
OVERHEAD = HEADER.size + FOOTER.size
_MASK_DELTA = 0xA282EAD8

Bytes = bytes | bytearray | memoryview


class Frames(NamedTuple):
    """A batch of whole frames, and the offset at which each one ends."""

    data: Bytes
    ends: NDArray[np.int64]

    def __reduce__(self) -> tuple[object, ...]:
        """Beam pickles some elements to measure them, and a memoryview cannot be."""
        return Frames, (bytes(self.data), self.ends)

    def payloads(self) -> Iterator[bytes]:
        data, start = bytes(self.data), 0
        for end in self.ends.tolist():
            yield data[start + HEADER.size : end - FOOTER.size]
            start = end

    @property
    def sizes(self) -> NDArray[np.int64]:
        sizes = self.ends.copy()
        sizes[1:] -= self.ends[:-1]
        return sizes

    def between(self, first: int, last: int) -> "Frames":
        """Returns these records, and copies nothing."""
        start, stop = (int(self.ends[at - 1]) if at else 0 for at in (first, last))
        return Frames(memoryview(self.data)[start:stop], self.ends[first:last] - start)

    def picked(self, is_wanted: NDArray[np.bool_]) -> "Frames":
        """Returns a copy of these records."""
        view, edges = memoryview(self.data), np.append(0, self.ends)
        rows = edges[np.flatnonzero(np.diff(is_wanted, prepend=False, append=False))]
        data = b"".join([view[start:stop] for start, stop in rows.reshape(-1, 2).tolist()])
        return Frames(data, np.cumsum(self.sizes[is_wanted]))


crc32c: Callable[[Bytes], int] = google_crc32c.value
extend_crc32c: Callable[[int, Bytes], int] = google_crc32c.extend


def mask_crc(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def mask_crcs(crcs: NDArray[np.uint32]) -> NDArray[np.uint32]:
    return (crcs >> np.uint32(15) | crcs << np.uint32(17)) + np.uint32(_MASK_DELTA)


def unmask_crcs(masked: NDArray[np.uint32]) -> NDArray[np.uint32]:
    rotated: NDArray[np.uint32] = masked - np.uint32(_MASK_DELTA)
    return rotated << np.uint32(15) | rotated >> np.uint32(17)


@functools.lru_cache(maxsize=1 << 16)
def length_crc(length: int) -> int:
    return mask_crc(crc32c(length.to_bytes(8, "little")))


@functools.lru_cache(maxsize=1 << 12)
def frame_header(length: int) -> bytes:
    return HEADER.pack(length, length_crc(length))


def header_length(start: Bytes) -> int | None:
    """Returns the payload's length, if `start` begins with a whole, valid header."""
    if len(start) < HEADER.size:
        return None
    length, crc = HEADER.unpack_from(start)
    return length if crc == length_crc(length) else None


def frame_records(payloads: Iterable[Bytes]) -> Frames:
    pieces: list[Bytes] = []
    ends, end = [], 0
    for payload in payloads:
        pieces += (frame_header(len(payload)), payload, FOOTER.pack(mask_crc(crc32c(payload))))
        end += len(payload) + OVERHEAD
        ends.append(end)
    return Frames(b"".join(pieces), np.array(ends, np.int64))
