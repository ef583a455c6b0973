"""JPEG. Decoders fill in what a file lacks and only warn, so here a warning is taken seriously."""

import io
import re
import struct
from collections.abc import Iterator
from typing import IO, Any

import imagecodecs
import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

from recordmill.formats.images.picture import (
    Model,
    Picture,
    decoding,
    exif_orientation,
    rare_kind,
    unlimited,
)

_START, _END = b"\xff\xd8", b"\xff\xd9"
_SCAN, _HUFFMAN_TABLES, _EXIF_OR_XMP, _ADOBE, _JFIF = 0xDA, 0xC4, 0xE1, 0xEE, 0xE0
_JPEG_LS_FRAME = 0xF7
_FRAMES = set(range(0xC0, 0xD0)) - {_HUFFMAN_TABLES, 0xC8, 0xCC}
_SEQUENTIAL, _PROGRESSIVE, _LOSSLESS = (0xC0, 0xC1), 0xC2, (0xC3, 0xCB)
_MODELS: dict[int, Model] = {1: "grey", 3: "rgb", 4: "cmyk"}
_END_OF_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes")
# A lost sector has at least 512.
_ZEROS = bytes(256)
_ZERO_RUN = re.compile(rb"\0+")
_READ_AHEAD_BYTES = 16
_PADDED = (
    "JPEG files with bytes left over after their pixels. Some cameras pad so, but damage can look "
    "the same: open one and see."
)


def _segments(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yields each marker with its body, up to the first scan's. Padding is passed over."""
    file.seek(len(_START))
    previous = marker = 0
    while marker != _SCAN:
        byte = file.read(1)
        if not byte:
            raise ValueError("it ends within its header")
        if previous == 0xFF and 0xC0 <= byte[0] < 0xFF and not 0xD0 <= byte[0] <= 0xD9:
            marker, length = byte[0], int.from_bytes(file.read(2), "big")
            yield marker, file.read(max(length - 2, 0))
        previous = byte[0]


def _zeros_can_be_pixels(tables: bytes) -> bool:
    """In tables fitted to a mostly flat picture, the code of zeros ends a block."""
    offset = 0
    while offset < len(tables):
        if tables[offset] >> 4 and tables[offset + 17]:
            return False
        offset += 17 + sum(tables[offset + 1 : offset + 17])
    return bool(tables)


class Jpeg(Picture):
    starts = (_START + b"\xff",)
    format = "JPEG"

    def _read_header(self, file: IO[bytes]) -> None:
        self._head, metadata = [], dict[str, bytes]()
        for marker, body in _segments(file):
            if marker == _JPEG_LS_FRAME:
                raise rare_kind(self.path, "JPEG", "JPEG-LS")
            if marker == _EXIF_OR_XMP:
                metadata.setdefault("exif" if body.startswith(b"Exif") else "xmp", body)
            elif marker < _JFIF or marker in (_JFIF, _ADOBE):
                self._head.append((marker, body))
        self._scan_offset = file.tell()
        frames = [each for each in self._head if each[0] in _FRAMES]
        if not frames:
            raise ValueError("its header gives no size")
        self._coding = frames[0][0]
        self.bits, height, width, self.bands = struct.unpack_from(">BHHB", frames[0][1])
        self.size, self.model = (width, height), _MODELS.get(self.bands, "bands")
        self.is_lossy = self._coding not in _LOSSLESS
        is_usual = self._coding in (*_SEQUENTIAL, _PROGRESSIVE) and self.model != "bands"
        self.suits_tensorflow = is_usual and self.bits == 8
        if self._coding & 4 or self.model == "bands":
            raise rare_kind(self.path, "JPEG", f"type {self._coding:x}, {self.bands} channels")
        if width and not height:
            raise rare_kind(self.path, "JPEG", "its height follows its pixels")
        if metadata:
            holder = Image.new("1", (1, 1))
            holder.info.update(metadata.items())
            self.orientation = exif_orientation(lambda: holder)

    def _tidied(self) -> bytes:
        """Returns the file without the oddities in its header, whose warnings would hide others."""
        pieces = [_START]
        for marker, body in self._head:
            if marker == _JFIF and body.startswith(b"JFIF"):
                body = body[:5] + b"\1" + body[6:]
            if marker == _ADOBE and body[11:12] not in (b"\0", b"\1" if self.bands == 3 else b"\2"):
                continue
            if marker == _SCAN and self._coding in _SEQUENTIAL:
                body = body[:-3] + b"\0\x3f\0"
            pieces += struct.pack(">BBH", 0xFF, marker, len(body) + 2), body
        return b"".join([*pieces, memoryview(self.data)[self._scan_offset :]])

    def _check_zeros(self, left_over: int) -> None:
        """A stretch that a failed copy left as zeros decodes, to stripes."""
        start = self.data.find(_ZEROS, self._scan_offset)
        if start < 0 or self._coding not in _SEQUENTIAL:
            return
        tables = b"".join(body for marker, body in self._head if marker == _HUFFMAN_TABLES)
        end, run = (
            _END_OF_SCAN.search(self.data, self._scan_offset),
            _ZERO_RUN.match(self.data, start),
        )
        if not end or not run or start > end.start() or _zeros_can_be_pixels(tables):
            return
        if start < end.start() - left_over - _READ_AHEAD_BYTES:
            raise ValueError(f"{len(run[0]):,} bytes from offset {start:,} are zeros")

    def _strictly(self, **options: Any) -> NDArray[np.uint8] | None:
        """Returns None for a file that is sound, but that only a lenient decoder takes."""
        complaint = ""
        for is_tidied in (False, True):
            data = self._tidied() if is_tidied else self.data
            try:
                pixels: NDArray[np.uint8] = simplejpeg.decode_jpeg(data, **options)
            except ValueError as error:
                complaint = str(error)
            else:
                self._check_zeros(0)
                return pixels
        left_over = _LEFT_OVER.search(complaint)
        if not left_over and re.search("corrupt|premature|bogus|invalid", complaint, re.I):
            raise ValueError(complaint)
        if self.data.find(_END, self._scan_offset) < 0:
            raise ValueError("it ends early")
        self._check_zeros(int(left_over[1]) if left_over else 0)
        self.doubt = _PADDED if left_over else None
        return None

    def _leniently(self) -> NDArray[Any]:
        if self.bits == 8 and self.is_lossy:
            with unlimited():
                return np.asarray(Image.open(io.BytesIO(self._tidied()), formats=["JPEG"]))
        pixels: NDArray[Any] = imagecodecs.jpeg8_decode(self.data)
        return pixels

    def check(self) -> None:
        with decoding(self.path):
            if self._strictly(colorspace="GRAY", min_height=1, min_width=1) is None:
                self._leniently()

    def _samples(self) -> NDArray[Any]:
        if self.model == "cmyk":
            # Pillow knows when the inks are stored inverted.
            self.check()
            return self._leniently()
        pixels = self._strictly(colorspace="GRAY" if self.model == "grey" else "RGB")
        return self._leniently() if pixels is None else pixels
