"""Encoding coordinate records by the thousand, byte for byte as protobuf would.

Records of one volume whose three varints have the same total length differ only in those varints
and in the checksum. So protobuf makes one template of each kind, and NumPy fills in the rest.
CRC32C is linear: a record's checksum is that of its template with zeros for the varints, XOR one
table entry for each varint byte, found by the byte's value and its distance from the end.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from recordmill.formats.tfrecord.framing import FOOTER, Frames, crc32c, frame_header, mask_crcs
from recordmill.schemas.coordinates import Coordinate

_MAX_VARINT_BYTES = 9
_KINDS_PER_VOLUME = 3 * _MAX_VARINT_BYTES + 1


def _crc_contributions(distances: int) -> NDArray[np.uint32]:
    """Returns, at `[d, b]`, what the byte `b` adds to a CRC32C when `d` more bytes follow it."""
    table = np.empty((distances, 256), np.uint32)
    table[0] = [crc32c(bytes([byte])) ^ crc32c(b"\0") for byte in range(256)]
    for distance in range(1, distances):
        table[distance] = table[0][table[distance - 1] & 0xFF] ^ (table[distance - 1] >> 8)
    return table


def _template(name: str, varint_bytes: int) -> tuple[bytes, int]:
    """Returns a payload with zeros for its varints, and how many bytes follow them."""
    widths = [(varint_bytes + axis) // 3 for axis in range(3)]
    x, y, z = (1 << 7 * (width - 1) for width in widths)
    payload = Coordinate((x, y, z), name).encode()
    other = Coordinate((x + 1, y, z), name).encode()
    start = next(at for at, byte in enumerate(payload) if byte != other[at])
    tail = payload[start + varint_bytes :]
    return payload[:start] + bytes(varint_bytes) + tail, len(tail)


class CoordinateFramer:
    """Turns arrays of coordinates, from 0 to 2^63 - 1, and volume numbers into frames."""

    def __init__(self, volume_names: Sequence[str]) -> None:
        self._names = volume_names
        kinds = len(volume_names) * _KINDS_PER_VOLUME
        self._templates = np.empty(kinds, object)
        self._sizes = np.zeros(kinds, np.int64)
        self._tails = np.zeros(kinds, np.int64)
        self._crcs = np.zeros(kinds, np.uint32)
        longest = max(volume_names, key=lambda name: len(name.encode()))
        self._contributions = _crc_contributions(len(_template(longest, 27)[0])).reshape(-1)

    def frame(self, center_xyz: Sequence[NDArray[np.int64]], volume: NDArray[np.int64]) -> Frames:
        # For each axis, which records have a second varint byte, which a third, and so on.
        longer = [
            [axis >= 1 << shift for shift in range(7, int(axis.max()).bit_length(), 7)]
            for axis in center_xyz
        ]
        kinds = volume * _KINDS_PER_VOLUME + 3
        for masks in longer:
            for mask in masks:
                kinds += mask
        ends = self._sizes_of(kinds).cumsum()
        data = bytearray().join(self._templates.take(kinds).tolist())
        as_bytes = np.frombuffer(data, np.uint8)
        crcs = self._crcs.take(kinds)

        # From the last varint byte backwards. A record without this byte puts a zero, which adds
        # nothing to its checksum, in the place that its next real byte will then take.
        last_payload_byte = ends - (FOOTER.size + 1)
        distance = self._tails.take(kinds)
        for axis, masks in zip(center_xyz[::-1], longer[::-1], strict=True):
            for number in range(len(masks), -1, -1):
                byte = (axis >> 7 * number).astype(np.uint8)
                if number < len(masks):
                    byte |= masks[number].view(np.uint8) << 7
                as_bytes[last_payload_byte - distance] = byte
                crcs ^= self._contributions.take(distance << 8 | byte)
                distance += masks[number - 1] if number else 1

        at_every_offset = np.ndarray(len(data) - 3, "<u4", data, strides=(1,))
        at_every_offset[last_payload_byte + 1] = mask_crcs(crcs)
        return Frames(data, ends)

    def _sizes_of(self, kinds: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns the frames' sizes, having made any template that is missing."""
        sizes = self._sizes.take(kinds)
        if sizes.all():
            return sizes
        for kind in np.unique(kinds[sizes == 0]).tolist():
            volume, varint_bytes = divmod(kind, _KINDS_PER_VOLUME)
            payload, self._tails[kind] = _template(self._names[volume], varint_bytes)
            self._templates[kind] = frame_header(len(payload)) + payload + bytes(FOOTER.size)
            self._crcs[kind] = crc32c(payload)
            # Last, because a size tells other threads that the template is ready.
            self._sizes[kind] = len(self._templates[kind])
        return self._sizes.take(kinds)
