"""Encoding coordinate records by the thousand, byte for byte as protobuf would.

A frame is a head, three varints and a checksum. The head depends only on the volume and on the
varints' total length, so protobuf makes one of each kind, and NumPy fills in the rest, two bytes of
a varint at a time. CRC32C is linear: a record's checksum is that of its head with zeros for the
varints, XOR a table entry for each such piece, found by its value and its distance from the end.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.formats.tfrecord.framing import FOOTER, Frames, crc32c, frame_header, mask_crcs
from recordmill.schemas.coordinates import Coordinate

_MAX_VARINT_BYTES = 9
_KINDS_PER_VOLUME = 3 * _MAX_VARINT_BYTES + 1
_PIECE_BITS, _PIECES_PER_WORD = 14, 4
# Added to a piece's value if more of its varint follows. A piece that is not needed has a code too.
_CONTINUED, _ABSENT = 1 << _PIECE_BITS, 2 << _PIECE_BITS


class _Pieces(NamedTuple):
    """By code."""

    words: NDArray[np.uint64]
    """Eight bytes: zeros, and then the piece."""
    widths: NDArray[np.int64]
    crcs: NDArray[np.uint32]
    """Flat, by the number of bytes that follow the piece, and then by code."""


@functools.cache
def _pieces() -> _Pieces:
    codes = np.arange(_ABSENT + 1)
    low, high = codes & 0x7F, codes >> 7 & 0xFF
    first, last = np.where(high, low | 0x80, 0), np.where(high, high, low)
    widths = np.where(high, 2, codes != _ABSENT)
    adds = np.empty((_KINDS_PER_VOLUME + 1, 256), np.uint32)
    adds[0] = [crc32c(bytes([byte])) ^ crc32c(b"\0") for byte in range(256)]
    for distance in range(1, len(adds)):
        adds[distance] = adds[0][adds[distance - 1] & 0xFF] ^ (adds[distance - 1] >> 8)
    crcs = adds[1:, first] ^ adds[:-1, last]
    return _Pieces((first | last << 8).astype(np.uint64) << np.uint64(48), widths, crcs.reshape(-1))


def _codes(axis: NDArray[np.int64]) -> Iterator[NDArray[np.int64]]:
    """Yields the pieces of the varints, the last first."""
    most = int(axis.max())
    if most < _CONTINUED:
        yield axis
        return
    for shift in reversed(range(0, most.bit_length(), _PIECE_BITS)):
        rest = axis >> shift
        codes = np.where(rest < _CONTINUED, rest, rest % _CONTINUED + _CONTINUED)
        yield np.where(rest, codes, _ABSENT) if shift else codes


def _at_every_offset(data: NDArray[np.uint8], dtype: str) -> NDArray[Any]:
    return np.ndarray(len(data) - np.dtype(dtype).itemsize + 1, dtype, data, strides=(1,))


def _head(name: str, varint_bytes: int) -> tuple[bytes, int]:
    """Returns a frame up to its varints, and its checksum if those were zeros."""
    x, y, z = (1 << 7 * ((varint_bytes + axis) // 3 - 1) for axis in range(3))
    payload = Coordinate((x, y, z), name).encode()
    start = payload[:-varint_bytes]
    return frame_header(len(payload)) + start, crc32c(start + bytes(varint_bytes))


class _Heads(NamedTuple):
    """By kind. Those that no record has needed yet have the size 0."""

    data: NDArray[np.uint8]
    starts: NDArray[np.int64]
    sizes: NDArray[np.int64]
    crcs: NDArray[np.uint32]


class CoordinateFramer:
    """Turns arrays of coordinates, from 0 to 2^63 - 1, and volume numbers into frames."""

    def __init__(self, volume_names: Sequence[str]) -> None:
        self._names = volume_names
        none = np.zeros(len(volume_names) * _KINDS_PER_VOLUME, np.int64)
        self._heads = _Heads(np.zeros(0, np.uint8), none, none, none.astype(np.uint32))

    def frame(self, center_xyz: Sequence[NDArray[np.int64]], volume: NDArray[np.int64]) -> Frames:
        pieces, placed = _pieces(), []
        distance, crcs = np.zeros(len(volume), np.int64), np.zeros(len(volume), np.uint32)
        for at, codes in enumerate(codes for axis in center_xyz[::-1] for codes in _codes(axis)):
            if at % _PIECES_PER_WORD == 0:
                words = pieces.words.take(codes)
                following = distance
                placed.append((words, following))
            else:
                words |= pieces.words.take(codes) >> ((distance - following) << 3).view(np.uint64)
            crcs ^= pieces.crcs.take(distance * len(pieces.words) + codes)
            distance = distance + pieces.widths.take(codes)
        kinds = volume * _KINDS_PER_VOLUME + distance
        heads = self._heads_for(kinds)
        sizes = heads.sizes.take(kinds)
        lengths = sizes + distance + FOOTER.size
        ends = lengths.cumsum()

        # From each frame's end backwards, so that what a short word spills is written over.
        data = np.empty(ends[-1], np.uint8)
        _at_every_offset(data, "<u4")[ends - FOOTER.size] = mask_crcs(crcs ^ heads.crcs.take(kinds))
        as_words, last_word = _at_every_offset(data, "<u8"), ends - (FOOTER.size + 8)
        for words, following in placed:
            as_words[last_word - following] = words
        starts, sources, least = ends - lengths, heads.starts.take(kinds), int(sizes.min())
        target, source = (_at_every_offset(each, f"V{least}") for each in (data, heads.data))
        target[starts] = source[sources]
        for offset in range(least, int(sizes.max()), least):
            shifts = np.minimum(offset, sizes - least)
            target[starts + shifts] = source[sources + shifts]
        return Frames(data.data, ends)

    def _heads_for(self, kinds: NDArray[np.int64]) -> _Heads:
        """Makes any that are missing, in a copy, since other threads may be using the old."""
        heads = self._heads
        is_known = heads.sizes.take(kinds)
        if is_known.all():
            return heads
        data, starts = bytearray(heads.data), heads.starts.copy()
        sizes, crcs = heads.sizes.copy(), heads.crcs.copy()
        for kind in np.unique(kinds[is_known == 0]).tolist():
            volume, varint_bytes = divmod(kind, _KINDS_PER_VOLUME)
            head, crcs[kind] = _head(self._names[volume], varint_bytes)
            starts[kind], sizes[kind] = len(data), len(head)
            data += head
        self._heads = heads = _Heads(np.frombuffer(data, np.uint8), starts, sizes, crcs)
        return heads
