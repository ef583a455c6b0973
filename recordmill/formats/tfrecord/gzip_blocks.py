"""Gzip that is compressed in parallel and can be read from the middle.

A file is one gzip member, because TensorFlow 1.12 hangs on several. Its deflate stream is a row of
independent blocks. Each is cut between records and ends in a full flush, so blocks from different
workers concatenate, and any block inflates without those before it.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from recordmill.formats.tfrecord.framing import Frames

BLOCK_BYTES = 256 * 1024
# No name, no time and an unknown system, so that the bytes depend on the records alone.
GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"
FINAL_BLOCK = b"\x03\x00"

# Within 2% of the size that zlib's default level gives on coordinates, at 14 times its speed.
_LEVEL = 2
_PRIMER_BYTES = 16
# Every block of records begins so, and then has its first frame's header as it is.
BLOCK_START = struct.pack("<BHH", 0, _PRIMER_BYTES, _PRIMER_BYTES ^ 0xFFFF)


def deflate_block(data: bytes | bytearray | memoryview) -> bytes:
    """Compresses `data` to raw deflate that refers to nothing before it and is not final."""
    # Started without history, ISA-L hashes part of its own address, and about one block in 10,000
    # comes out differently from run to run. So the first bytes are stored and become its history.
    view = memoryview(data)
    primer = bytes(view[:_PRIMER_BYTES])
    stored = struct.pack("<BHH", 0, len(primer), len(primer) ^ 0xFFFF) + primer
    if len(view) <= _PRIMER_BYTES:
        return stored
    compressor = isal_zlib.compressobj(_LEVEL, isal_zlib.DEFLATED, -15, zdict=primer)
    body = compressor.compress(view[_PRIMER_BYTES:])
    return stored + body + compressor.flush(isal_zlib.Z_FULL_FLUSH)


def gzip_trailer(crc32: int, size: int) -> bytes:
    """Ends a file whose blocks inflate to `size` bytes with this checksum."""
    return FINAL_BLOCK + struct.pack("<II", crc32, size & 0xFFFFFFFF)


class BlockCutter:
    """Regroups batches of frames into blocks that end at the first record past `BLOCK_BYTES`."""

    def __init__(self) -> None:
        self._pending = bytearray()
        self._records = 0

    def add(self, frames: Frames) -> Iterator[tuple[bytearray, int]]:
        """Yields each block that `frames` completes, with its number of records."""
        data, start, first = memoryview(frames.data), 0, 0
        while first < len(frames.ends):
            wanted = start + BLOCK_BYTES - len(self._pending)
            last = min(int(np.searchsorted(frames.ends, wanted)), len(frames.ends) - 1)
            end = int(frames.ends[last])
            self._pending += data[start:end]
            self._records += last + 1 - first
            start, first = end, last + 1
            if len(self._pending) >= BLOCK_BYTES:
                yield from self.flush()

    def flush(self) -> Iterable[tuple[bytearray, int]]:
        """Returns the unfinished block, if there is one."""
        block, self._pending, self._records = (self._pending, self._records), bytearray(), 0
        return [block] if block[1] else []


class BlockReader:
    """Reads a gzip stream at any offset, by going on from the nearest block's start."""

    def __init__(self, file: IO[bytes], table: NDArray[np.int64]) -> None:
        """Each row of `table` starts with a block's offset in the file and in the stream."""
        self._file, self._table = file, np.asfortranarray(table)
        self._inflater = isal_zlib.decompressobj(-15)
        self._offset = -1

    def _take(self, size: int) -> bytes:
        taken = bytearray()
        while len(taken) < size and not self._inflater.eof:
            data = self._inflater.unconsumed_tail or self._file.read(1 << 16)
            piece = self._inflater.decompress(data, size - len(taken))
            if not data and not piece:
                break
            taken += piece
        self._offset += len(taken)
        return bytes(taken)

    def read_at(self, size: int, offset: int) -> bytes:
        block = self._table[:, 1].searchsorted(offset, "right") - 1
        stored, inflated = self._table[block, :2].tolist()
        if not inflated <= self._offset <= offset:
            self._file.seek(stored)
            self._inflater, self._offset = isal_zlib.decompressobj(-15), inflated
        while self._offset < offset:
            skipped = self._take(min(offset - self._offset, 1 << 20))
            if not skipped:
                break
        return self._take(size)
