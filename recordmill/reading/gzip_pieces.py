"""Inflating what can be inflated of a damaged gzip file."""

import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

from recordmill.formats.tfrecord.framing import HEADER, header_length
from recordmill.formats.tfrecord.gzip_blocks import BLOCK_START, GZIP_HEADER
from recordmill.formats.tfrecord.streams import GZIP_MAGIC

_PIECE_BYTES = 1 << 14
_WINDOW_BYTES = 1 << 18
_RAW, _GZIP = -15, 31
_BLOCK = re.compile(re.escape(BLOCK_START))
_BLOCK_OR_MEMBER = re.compile(re.escape(BLOCK_START) + b"|" + re.escape(GZIP_MAGIC))
_LOOKAHEAD = len(BLOCK_START) + HEADER.size


class Break(str):
    """Why the inflated stream does not go on from here."""


def next_start(file: IO[bytes], start: int, stop: int, *, members_too: bool = False) -> int:
    """Returns where the next of our own blocks begins, or the next member; else `stop`."""
    for offset in range(start, stop, _WINDOW_BYTES):
        file.seek(offset)
        window = file.read(_WINDOW_BYTES + _LOOKAHEAD)
        for found in (_BLOCK_OR_MEMBER if members_too else _BLOCK).finditer(window):
            header = window[found.end() : found.end() + HEADER.size]
            if found[0] == GZIP_MAGIC or header_length(header) is not None:
                return min(offset + found.start(), stop)
    return stop


def _inflated(file: IO[bytes], inflater: Any, start: int, stop: int) -> Iterator[bytes]:
    """Yields all that precedes any damage, and then raises. Leaves `file` after what it used."""
    for offset in range(start, stop, _PIECE_BYTES):
        file.seek(offset)
        piece, before = file.read(min(_PIECE_BYTES, stop - offset)), inflater.copy()
        try:
            yield inflater.decompress(piece)
        except zlib.error:
            # zlib drops what it made of the piece in which it meets the damage.
            yield from (before.decompress(piece[at : at + 1]) for at in range(len(piece)))
            raise
        if inflater.eof:
            file.seek(offset + len(piece) - len(inflater.unused_data))
            return


def inflate_around_damage(file: IO[bytes], size: int) -> Iterator[bytes | Break]:
    """Starts afresh at each block of the ordered writer's, and after damage at the next member."""
    offset = 0
    while offset < size:
        file.seek(offset)
        start = file.read(len(GZIP_HEADER) + len(BLOCK_START))
        if start == GZIP_HEADER + BLOCK_START:
            offset += len(GZIP_HEADER)
            continue
        is_block = start.startswith(BLOCK_START)
        stop = next_start(file, offset + 1, size) if is_block else size
        inflater = zlib.decompressobj(_RAW if is_block else _GZIP)
        try:
            yield from _inflated(file, inflater, offset, stop)
        except zlib.error as error:
            yield Break(f"the gzip data is damaged ({str(error).rpartition(': ')[2]})")
            offset = next_start(file, offset + 1, stop, members_too=not is_block)
            continue
        if not inflater.eof:
            if stop == size:
                yield Break("the file is cut off in the middle of its gzip data")
            offset = stop if is_block else next_start(file, offset + 1, size, members_too=True)
        elif not is_block:
            offset = file.tell()
        else:
            # A raw stream leaves the member's checksum and size unread.
            offset = min(file.tell() + 8, stop)
