"""PNG, decoded by libpng as TensorFlow does."""

import io
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

import imagecodecs
import numpy as np
from isal import igzip_lib, isal_zlib
from numpy.typing import NDArray
from PIL import Image

from recordmill.formats.images.picture import (
    Model,
    Picture,
    decoding,
    exif_orientation,
    rare_kind,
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
_HEIGHT, _COLOUR_TYPE_AT = slice(4, 8), 9
# The header's last bytes, for the only compression and filtering that exist, and no interlacing.
_ROW_BY_ROW = bytes(3)
_DEPTHS = {"grey": (1, 2, 4, 8, 16), "palette": (1, 2, 4, 8), "rgb": (8, 16)}
# libpng refuses a longer side, and holds a stream to any smaller window that it states.
_LONGEST_SIDE, _FULL_WINDOW = 1_000_000, b"\x78"
_LAST_FILTER = 4
_NOT_AS_STATED: Any = (EOFError, igzip_lib.IsalError)
_INFLATED_AT_ONCE = 1 << 18
_MAY_HOLD_ORIENTATION = (b"eXIf", b"iTXt", b"tEXt", b"zTXt")
_MOST_METADATA_BYTES = 1 << 20
# EXIF from a JPEG has under 64 KiB, and some short texts may follow it.
_TAIL_BYTES = 68 << 10
_HEADER_END = 33
_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
_UP_FILTER = 2
_GROWTH = 4


def _chunk(kind: bytes, body: bytes) -> bytes:
    crc = isal_zlib.crc32(kind + body).to_bytes(_CRC_BYTES, "big")
    return _CHUNK.pack(len(body), kind) + body + crc


def _decoded(header: bytes | bytearray, chunks: Iterable[bytes | memoryview]) -> NDArray[Any]:
    whole = b"".join([_SIGNATURE, _chunk(b"IHDR", bytes(header)), *chunks, _chunk(b"IEND", b"")])
    return np.atleast_3d(imagecodecs.png_decode(whole))


def _late_exif(file: IO[bytes], pixels_start: int) -> bytes:
    """Returns the eXIf chunk that some programs write after the pixels, or nothing."""
    file.seek(max(file.seek(0, io.SEEK_END) - _TAIL_BYTES, pixels_start))
    tail = file.read()
    start = tail.rfind(b"eXIf") - 4
    if start < 0:
        return b""
    length, kind = _CHUNK.unpack_from(tail, start)
    chunk = _chunk(kind, tail[start + _CHUNK.size :][:length])
    # The checksum tells a chunk from pixels that happen to spell its name.
    return chunk if tail.startswith(chunk, start) else b""


def with_text(png: bytes, text: bytes) -> bytes:
    """Puts a text chunk right after the header. `text` is a keyword, a zero byte and the words."""
    return png[:_HEADER_END] + _chunk(b"tEXt", text) + png[_HEADER_END:]


def png_of_strips(strips: Iterable[NDArray[Any]]) -> bytes:
    """Encodes strips of (rows, W, C), in uint8 or uint16, and holds only one of them."""
    deflater, deflated, height = zlib.compressobj(3), [], 0
    above: Any = np.uint8(0)
    for strip in strips:
        rows = strip.astype(strip.dtype.newbyteorder(">"), order="C").view(np.uint8)
        rows = rows.reshape(len(strip), -1)
        filtered = np.insert(np.diff(rows, axis=0, prepend=above), 0, _UP_FILTER, axis=1)
        deflated.append(deflater.compress(filtered.tobytes()))
        above = rows[-1:]
        height += len(strip)
    deflated.append(deflater.flush())
    width, bands = strip.shape[1:]
    return _png(width, height, 8 * strip.itemsize, bands, deflated)


def encode_sparse_png(
    shape: tuple[int, int], place: tuple[slice, slice], pixels: NDArray[np.uint8]
) -> bytes:
    """Encodes a grey image that is 0 but for `pixels`, ten times as fast as libpng does."""
    # Each row starts with the number of its filter, and 0 is none.
    rows = np.zeros((shape[0], 1 + shape[1]), np.uint8)
    rows[:, 1:][place] = pixels
    return _png(*shape[::-1], 8, 1, [isal_zlib.compress(rows.data, 1)])


def _png(width: int, height: int, bits: int, bands: int, deflated: Iterable[bytes]) -> bytes:
    header = struct.pack(">IIBB3x", width, height, bits, _COLOUR_TYPES[bands])
    pixels = [_chunk(b"IDAT", piece) for piece in deflated if piece]
    return b"".join([_SIGNATURE, _chunk(b"IHDR", header), *pixels, _chunk(b"IEND", b"")])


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
            if kind == b"CgBI":
                raise rare_kind(self.path, "PNG", "Apple's CgBI")
            if not kind.isalpha():
                raise ValueError(f"no chunk starts at offset {offset:,}")
            if length < _MOST_METADATA_BYTES:
                self._head[kind] = file.read(length)
                metadata += (
                    [_chunk(kind, self._head[kind])] if kind in _MAY_HOLD_ORIENTATION else []
                )
            offset += _CHUNK.size + length + _CRC_BYTES
        width, height, self.bits, colour_type = struct.unpack_from(">IIBB", self._head[b"IHDR"])
        self.size, (self.model, self.bands) = (width, height), _LAYOUTS[colour_type]
        self.has_alpha = self.bands in (2, 4)
        if b"acTL" in self._head:
            # Without a frame control of its own, the still image is one beside the frames.
            frames = int.from_bytes(self._head[b"acTL"][:4], "big") + (b"fcTL" not in self._head)
            if frames > 1:
                raise several_images(self.path, frames, "frames")
        late_exif = b"" if b"eXIf" in self._head else _late_exif(file, offset)
        if late_exif:
            metadata.append(late_exif)
        if metadata:
            head = [_SIGNATURE, _chunk(b"IHDR", self._head[b"IHDR"]), *metadata]
            start = io.BytesIO(b"".join([*head, _chunk(b"IDAT", b"")]))
            self.orientation = exif_orientation(lambda: Image.open(start, formats=["PNG"]))

    @property
    def decoded_bands(self) -> int:
        """With a palette and a transparent colour expanded."""
        colours = 3 if self.model == "palette" else self.bands
        return colours + (b"tRNS" in self._head and not self.has_alpha)

    @property
    def shows_alpha(self) -> bool:
        return self.decoded_bands in (2, 4)

    def _pixel_chunks(self) -> Iterator[memoryview]:
        """Checks that the file reaches its end, which libpng does not look for but TensorFlow does.

        Damage to a chunk that holds no pixels, such as a comment, does no harm.
        """
        data, offset, kind, pixels_end = memoryview(self.data), len(_SIGNATURE), b"", None
        while kind != b"IEND":
            length, kind = _CHUNK.unpack_from(data, offset)
            end = offset + _CHUNK.size + length + _CRC_BYTES
            if end > len(data) or not kind.isalpha():
                raise ValueError(f"the chunk at offset {offset:,} is not whole")
            if kind[:1].isupper() or kind == b"tRNS":
                crc = int.from_bytes(data[end - _CRC_BYTES : end], "big")
                if isal_zlib.crc32(data[offset + 4 : end - _CRC_BYTES]) != crc:
                    raise ValueError(f"the chunk at offset {offset:,} fails its checksum")
            is_unknown = kind[:1].isupper() and kind not in (b"IHDR", b"PLTE", b"IDAT", b"IEND")
            is_bad_palette = kind == b"PLTE" and (length % 3 or not 0 < length <= 768)
            is_apart = kind == b"IDAT" and pixels_end not in (None, offset) and length
            if is_unknown or is_apart or (is_bad_palette and self.model == "palette"):
                raise ValueError(
                    f"its {kind.decode()} chunk at offset {offset:,} breaks the format"
                )
            if kind == b"IDAT":
                yield data[offset : (pixels_end := end)]
            offset = end

    def _filtered(self, most_rows: int) -> Iterator[bytes]:
        """Yields whole rows as they inflate, each led by the number of its filter.

        The first strips are short, since a glance at them is often enough.
        """
        inflater, left = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB), self.size[1]
        bodies = (chunk[_CHUNK.size : -_CRC_BYTES] for chunk in list(self._pixel_chunks()))
        inputs = (
            body[at : at + _INFLATED_AT_ONCE]
            for body in bodies
            for at in range(0, len(body), _INFLATED_AT_ONCE)
        )

        def inflated(size: int) -> Iterator[bytes]:
            while size and not inflater.eof:
                data = next(inputs, None) if inflater.needs_input else b""
                if data is None:
                    raise EOFError
                piece = inflater.decompress(data, size)
                yield piece
                size -= len(piece)

        rows = most_rows // _GROWTH**2
        while left:
            rows = min(left, most_rows, max(rows, 1) * _GROWTH)
            yield b"".join(inflated(rows * self._row_bytes))
            left -= rows
        if b"".join(inflated(1)):
            raise EOFError

    @property
    def _row_bytes(self) -> int:
        return 1 + -(-self.size[0] * self.bands * self.bits // 8)

    def _is_flawless(self) -> bool:
        """Tells, at the cost of inflating, that libpng would take the file. Any other it judges."""
        header, first = self._head[b"IHDR"], next(self._pixel_chunks())
        if (
            header[_COLOUR_TYPE_AT + 1 :] != _ROW_BY_ROW
            or self.bits not in _DEPTHS["rgb" if self.has_alpha else self.model]
            or max(self.size) > _LONGEST_SIDE
            or first[_CHUNK.size : -_CRC_BYTES][:1] != _FULL_WINDOW
            or (self.model == "palette" and b"PLTE" not in self._head)
        ):
            return False
        size, step = 0, self._row_bytes
        try:
            for rows in self._filtered(_INFLATED_AT_ONCE // step + 1):
                size += len(rows)
                if max(rows[::step], default=0) > _LAST_FILTER:
                    return False
        except _NOT_AS_STATED:
            return False
        return size == step * self.size[1]

    def check(self) -> None:
        self.strips(1)

    def strips(self, most_pixels: int) -> Iterator[NDArray[Any]]:
        with decoding(self.path):
            is_flawless = self._is_flawless()
        return self._unfiltered(most_pixels) if is_flawless else super().strips(most_pixels)

    def _unfiltered(self, most_pixels: int) -> Iterator[NDArray[Any]]:
        """libpng decodes each strip as a file that begins with the row above, unfiltered."""
        header, above = self._header_of_values(), bytes(self._row_bytes)
        for rows in self._filtered(max(most_pixels // self.size[0], 1)):
            header[_HEIGHT] = (len(rows) // self._row_bytes + 1).to_bytes(4, "big")
            # Whole bytes, since a filter also sees the bits that pad a row.
            if self.bits < 8:
                header[:4], header[8] = (self._row_bytes - 1).to_bytes(4, "big"), 8
            pixels = _decoded(header, [_chunk(b"IDAT", zlib.compress(above + rows, 0))])[1:]
            above = b"\0" + pixels[-1].astype(pixels.dtype.newbyteorder(">")).tobytes()
            if self.bits < 8:
                values = (
                    pixels >> np.arange(0, 8, self.bits, dtype=np.uint8)[::-1] & 2**self.bits - 1
                )
                pixels = values.reshape(len(pixels), -1, 1)[:, : self.size[0]]
            yield pixels

    def _header_of_values(self) -> bytearray:
        header = bytearray(self._head[b"IHDR"])
        if self.model == "palette":
            self.palette()
            # As grey, so that libpng leaves the indices alone.
            header[_COLOUR_TYPE_AT] = 0
        return header

    def of_stored_values(self) -> bytes:
        """Returns the same pixels without a palette or a clear colour. It needs 8 or 16 bits."""
        with decoding(self.path):
            header = _chunk(b"IHDR", bytes(self._header_of_values()))
            return b"".join([_SIGNATURE, header, *self._pixel_chunks(), _chunk(b"IEND", b"")])

    def _samples(self) -> NDArray[Any]:
        pixels = _decoded(self._header_of_values(), self._pixel_chunks())
        if self.bits < 8:
            pixels //= np.uint8(255 // (2**self.bits - 1))
        return pixels

    def palette(self) -> NDArray[np.uint8]:
        return np.frombuffer(self._head[b"PLTE"].ljust(768, b"\0"), np.uint8).reshape(256, 3)

    def shown(self) -> NDArray[Any]:
        with decoding(self.path):
            colours = [_chunk(e, self._head[e]) for e in (b"PLTE", b"tRNS") if e in self._head]
            return _decoded(self._head[b"IHDR"], [*colours, *self._pixel_chunks()])
