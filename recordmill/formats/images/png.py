"""PNG, decoded by libpng as TensorFlow does."""

import io
import struct
from collections.abc import Iterator
from typing import IO, Any

import imagecodecs
import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray
from PIL import Image

from recordmill.formats.images.picture import (
    Model,
    Picture,
    decoding,
    exif_orientation,
    several_images,
)

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK = struct.Struct(">I4s")
_CRC_BYTES = 4
_LAYOUTS: dict[int, tuple[Model, int]] = {
    0: ("grey", 1),
    2: ("rgb", 3),
    3: ("palette", 1),
    4: ("grey", 2),
    6: ("rgb", 4),
}
_COLOUR_TYPE_AT = 9
_MAY_HOLD_ORIENTATION = (b"eXIf", b"iTXt", b"tEXt", b"zTXt")
_MOST_METADATA_BYTES = 1 << 20


def _chunk(kind: bytes, body: bytes) -> bytes:
    crc = isal_zlib.crc32(kind + body).to_bytes(_CRC_BYTES, "big")
    return _CHUNK.pack(len(body), kind) + body + crc


class Png(Picture):
    starts = (_SIGNATURE,)
    format = "PNG"
    suits_tensorflow = True

    def _read_header(self, file: IO[bytes]) -> None:
        self._head: dict[bytes, bytes] = {}
        metadata, offset = [], len(_SIGNATURE)
        while True:
            file.seek(offset)
            length, kind = _CHUNK.unpack(file.read(_CHUNK.size))
            if kind == b"IDAT":
                break
            if not kind.isalpha():
                raise ValueError(f"no chunk starts at offset {offset:,}")
            if length < _MOST_METADATA_BYTES:
                self._head[kind] = file.read(length)
                metadata += [_chunk(kind, self._head[kind])] * (kind in _MAY_HOLD_ORIENTATION)
            offset += _CHUNK.size + length + _CRC_BYTES
        width, height, self.bits, colour_type = struct.unpack_from(">IIBB", self._head[b"IHDR"])
        self.size, (self.model, self.bands) = (width, height), _LAYOUTS[colour_type]
        self.has_alpha = self.bands in (2, 4)
        if b"acTL" in self._head:
            # Without a frame control of its own, the still image is one beside the frames.
            frames = int.from_bytes(self._head[b"acTL"][:4], "big") + (b"fcTL" not in self._head)
            if frames > 1:
                raise several_images(self.path, frames, "frames")
        if metadata:
            head = [_SIGNATURE, _chunk(b"IHDR", self._head[b"IHDR"]), *metadata]
            start = io.BytesIO(b"".join([*head, _chunk(b"IDAT", b"")]))
            self.orientation = exif_orientation(lambda: Image.open(start, formats=["PNG"]))

    @property
    def decoded_bands(self) -> int:
        """With a palette and a transparent colour expanded."""
        colours = 3 if self.model == "palette" else self.bands
        return colours + (b"tRNS" in self._head and not self.has_alpha)

    def _pixel_chunks(self) -> Iterator[memoryview]:
        """Checks that the file reaches its end, which libpng does not look for but TensorFlow does.

        Damage to a chunk that holds no pixels, such as a comment, does no harm.
        """
        data, offset, kind = memoryview(self.data), len(_SIGNATURE), b""
        while kind != b"IEND":
            length, kind = _CHUNK.unpack_from(data, offset)
            end = offset + _CHUNK.size + length + _CRC_BYTES
            if end > len(data) or not kind.isalpha():
                raise ValueError(f"the chunk at offset {offset:,} is not whole")
            if kind[:1].isupper() or kind == b"tRNS":
                crc = int.from_bytes(data[end - _CRC_BYTES : end], "big")
                if isal_zlib.crc32(data[offset + 4 : end - _CRC_BYTES]) != crc:
                    raise ValueError(f"the chunk at offset {offset:,} fails its checksum")
            if kind == b"IDAT":
                yield data[offset:end]
            offset = end

    def _decoded(self, header: bytes, *kinds: bytes) -> NDArray[Any]:
        chunks = [_chunk(kind, self._head[kind]) for kind in kinds if kind in self._head]
        head = b"".join([_SIGNATURE, _chunk(b"IHDR", header), *chunks])
        whole = b"".join([head, *self._pixel_chunks(), _chunk(b"IEND", b"")])
        return np.atleast_3d(imagecodecs.png_decode(whole))

    def _samples(self) -> NDArray[Any]:
        header = bytearray(self._head[b"IHDR"])
        if self.model == "palette":
            self.palette()
            # As grey, so that libpng leaves the indices alone.
            header[_COLOUR_TYPE_AT] = 0
        pixels = self._decoded(bytes(header))
        return pixels // np.uint8(255 // (2**self.bits - 1)) if self.bits < 8 else pixels

    def palette(self) -> NDArray[np.uint8]:
        return np.frombuffer(self._head[b"PLTE"].ljust(768, b"\0"), np.uint8).reshape(256, 3)

    def shown(self) -> NDArray[Any]:
        with decoding(self.path):
            return self._decoded(self._head[b"IHDR"], b"PLTE", b"tRNS")
