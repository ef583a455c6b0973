"""Telling what kind of file this is, and reading gzip as the stream of frames inside it."""

import contextlib
import zlib
from typing import IO, Any, Literal

from isal import isal_zlib

from recordmill import storage
from recordmill.errors import InputError
from recordmill.formats.tfrecord.framing import HEADER, header_length
from recordmill.formats.tfrecord.gzip_blocks import BLOCK_BYTES

Compression = Literal["gzip"] | None
GZIP_MAGIC = b"\x1f\x8b\x08"
SNIFF_BYTES = 1024
INFLATE_ERRORS: Any = isal_zlib.error


class BrokenStream(Exception):
    """The gzip stream cannot be followed any further."""


def _inflate_start(start: bytes, window_bits: int) -> bytes:
    with contextlib.suppress(zlib.error):
        return zlib.decompressobj(window_bits).decompress(start, HEADER.size)
    return b""


def starts_with_a_record(start: bytes) -> bool:
    """ZLIB counts too, so that such a file is refused by name and not passed over."""
    starts = start, _inflate_start(start, 31), _inflate_start(start, 15)
    return any(header_length(each) is not None for each in starts)


def is_gzip_file(path: str) -> bool:
    return bool(detect_compression(path, storage.read_bytes(path, 0, SNIFF_BYTES)))


def detect_compression(path: str, start: bytes) -> Compression:
    """Judges by a file's first bytes. A plain file can start like gzip, so its checksum decides."""
    if header_length(start) is not None:
        return None
    if start.startswith(GZIP_MAGIC):
        return "gzip"
    if start.startswith(b"version https://git-lfs"):
        raise InputError(path, "it is a Git LFS pointer, not the data.", "Run 'git lfs pull'.")
    if header_length(_inflate_start(start, 15)) is not None:
        raise InputError(
            path,
            "it is a TFRecord file with ZLIB compression, which cannot be read at random.",
            "Write it again with GZIP or no compression.",
        )
    return None


class Inflater:
    """Reads a gzip file of one or more members, from the start of any one of them.

    `members` collects places from which reading can start, at most one per block's worth of data,
    as pairs of a file offset and an inflated offset.
    """

    def __init__(
        self, file: IO[bytes], start: tuple[int, int] = (0, 0), piece_bytes: int = 1 << 16
    ) -> None:
        self.file = file
        self.members = [start]
        self.consumed, self.position = start
        self._piece_bytes = piece_bytes
        self._pending = b""
        self._inflater = isal_zlib.decompressobj(31)
        self._broken: BrokenStream | None = None

    def readinto(self, buffer: Any) -> int:
        """Fills `buffer` if it can. What precedes damage comes before the error."""
        view, filled = memoryview(buffer), 0
        while filled < len(view) and not self._broken:
            try:
                data = self._inflate(len(view) - filled)
                if data is None:
                    break
            except INFLATE_ERRORS as error:
                self._broken = BrokenStream(f"the gzip data is damaged ({error})")
            else:
                view[filled : filled + len(data)] = data
                filled += len(data)
                self.position += len(data)
        if self._broken and not filled:
            raise self._broken
        return filled

    def _inflate(self, most: int) -> bytes | None:
        if not self._pending:
            self._pending = self.file.read(self._piece_bytes)
            self.consumed += len(self._pending)
        at_end = not self._pending
        if self._inflater.eof:
            if at_end:
                return None
            if not GZIP_MAGIC.startswith(self._pending[:3]):
                self._broken = BrokenStream("something else follows the end of the gzip data")
                return None
            self._inflater = isal_zlib.decompressobj(31)
            if self.position - self.members[-1][1] >= BLOCK_BYTES:
                self.members.append((self.consumed - len(self._pending), self.position))
        data = self._inflater.decompress(self._pending, most)
        ended = self._inflater.eof
        self._pending = self._inflater.unused_data if ended else self._inflater.unconsumed_tail
        if at_end and not data and not ended:
            self._broken = BrokenStream("the file is cut off in the middle of its gzip data")
        return data
