"""Reading a TFRecord file from end to end, with both checksums of every frame checked."""

import io
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import google_crc32c
import numpy as np

from recordmill.errors import InputError
from recordmill.formats.tfrecord.framing import (
    FOOTER,
    HEADER,
    OVERHEAD,
    Frames,
    crc32c,
    header_length,
    length_crc,
    mask_crc,
)
from recordmill.formats.tfrecord.small_frames import intact_prefix
from recordmill.formats.tfrecord.streams import (
    SNIFF_BYTES,
    BrokenStream,
    Inflater,
    detect_compression,
)
from recordmill.schemas.reading import ReadLimits

_BUFFER_BYTES = 1 << 20
# From about this size on, a Python loop costs less per frame than NumPy's passes over its bytes.
_LARGE_FRAME_BYTES = 1500
_FREE_EXPANSION_BYTES = 128 << 20
_RESTORE = "Restore the file, or copy its intact records with 'recordmill salvage'."


class DamageError(InputError):
    """A file stops being a TFRecord file at this record, whose frame starts at this offset."""

    def __init__(
        self, path: str, record: int, offset: int, cause: str, remedy: str = _RESTORE
    ) -> None:
        super().__init__(path, f"record {record:,} at offset {offset:,}: {cause}.", remedy)
        self.record, self.offset, self.cause = record, offset, cause


def check_expansion(path: str, inflated: int, stored: int, most: int) -> None:
    if inflated > _FREE_EXPANSION_BYTES + stored * most:
        raise InputError(
            path,
            f"it inflates to over {most:,} times its size.",
            "If you trust the file, raise --max_expansion.",
        )


class FramesAt(NamedTuple):
    """Frames in a row. Their bytes are valid only until the next batch is asked for."""

    offset: int
    frames: Frames


class Scanner:
    """Iterates over a file's frames. Offsets in a gzip file are those of the inflated stream.

    It holds a megabyte, or one record if that is larger. With `keep_large` off, a larger
    record is checked in pieces, and its batch comes without bytes.
    """

    def __init__(
        self,
        path: str,
        file: IO[bytes],
        limits: ReadLimits,
        *,
        keep_large: bool = True,
        may_be_gzip: bool = True,
    ) -> None:
        self._path, self._limits, self.keep_large = path, limits, keep_large
        self._size = file.seek(0, io.SEEK_END)
        file.seek(0)
        self.compression = detect_compression(path, file.read(SNIFF_BYTES)) if may_be_gzip else None
        file.seek(0)
        self.inflater = Inflater(file) if self.compression else None
        self._file: Any = file
        self.records = self.offset = 0

    def __iter__(self) -> Iterator[FramesAt]:
        """Starts at `offset`, which in a plain file may be set to any frame's."""
        if not self.inflater:
            self._file.seek(self.offset)
        try:
            yield from self._batches()
        except BrokenStream as broken:
            raise self._damage(str(broken)) from None

    def _batches(self) -> Iterator[FramesAt]:
        buffer, held = memoryview(bytearray(_BUFFER_BYTES)), 0
        while received := self._read(buffer[held:]):
            held += received
            used = 0
            for ends in _intact_frames(buffer[:held]):
                yield self._advance(Frames(buffer[used : used + ends[-1]], ends))
                used += int(ends[-1])
            rest = buffer[used:held]
            if len(rest) >= HEADER.size:
                length = self._checked_length(rest)
                if length + OVERHEAD <= len(rest):
                    raise self._damage("its payload does not match its checksum")
                if length + OVERHEAD > len(buffer):
                    yield self._advance(self._large_frame(rest, length))
                    rest = rest[:0]
            held = len(rest)
            buffer[:held] = rest
        if held:
            raise self._cut_off()

    def _read(self, target: memoryview) -> int:
        if not self.inflater:
            return int(self._file.readinto(target))
        check_expansion(
            self._path, self.inflater.position, self.inflater.consumed, self._limits.max_expansion
        )
        return self.inflater.readinto(target[:_BUFFER_BYTES])

    def _advance(self, frames: Frames) -> FramesAt:
        batch = FramesAt(self.offset, frames)
        self.records += len(frames.ends)
        self.offset += int(frames.ends[-1])
        return batch

    def _checked_length(self, frame: memoryview) -> int:
        length = header_length(frame)
        if length is None and not self.offset:
            cause = "this is not a TFRecord file, or its first header is damaged"
            raise DamageError(self._path, 0, 0, cause, "Check the path. " + _RESTORE)
        if length is None:
            raise self._damage("its length does not match its checksum")
        if not self.inflater and self.offset + length + OVERHEAD > self._size:
            raise self._cut_off()
        if length > self._limits.max_record_mb * 10**6:
            raise InputError(
                self._path,
                f"record {self.records:,} at offset {self.offset:,} has {length:,} bytes, over the "
                f"limit of {self._limits.max_record_mb:,} MB.",
                "If you trust the file, raise --max_record_mb.",
            )
        return length

    def _large_frame(self, start: memoryview, length: int) -> Frames:
        """Grows with the bytes that really come, so a false length allocates nothing."""
        kept, piece = bytearray(start), memoryview(bytearray(_BUFFER_BYTES))
        payload_end, size = HEADER.size + length, len(start)
        crc, footer = crc32c(start[HEADER.size : payload_end]), bytes(start[payload_end:])
        while size < length + OVERHEAD:
            received = self._read(piece[: length + OVERHEAD - size])
            if not received:
                raise self._cut_off()
            in_payload = min(received, max(payload_end - size, 0))
            crc = google_crc32c.extend(crc, piece[:in_payload])
            footer += piece[in_payload:received]
            size += received
            if self.keep_large:
                kept += piece[:received]
        if FOOTER.pack(mask_crc(crc)) != footer:
            raise self._damage("its payload does not match its checksum")
        return Frames(kept if self.keep_large else b"", np.array([size], np.int64))

    def _cut_off(self) -> DamageError:
        if not self.offset and not self.inflater and self._size < HEADER.size:
            return self._damage("the file is cut off, or is not a TFRecord file")
        return self._damage("the file is cut off in the middle of it")

    def _damage(self, cause: str) -> DamageError:
        inflated = " (the offset is in the inflated data)" if self.inflater else ""
        return DamageError(self._path, self.records, self.offset, cause + inflated)


def _intact_frames(data: memoryview) -> Iterator[Any]:
    """Yields the ends of the whole, intact frames with which `data` starts, in one or two runs."""
    if len(data) >= OVERHEAD and HEADER.unpack_from(data)[0] < _LARGE_FRAME_BYTES:
        small = intact_prefix(np.frombuffer(data, np.uint8))
        if len(small):
            yield small
            data = data[small[-1] :]
    ends, start, last = [], 0, len(data) - OVERHEAD
    while start <= last:
        length, crc = HEADER.unpack_from(data, start)
        if start + length > last or crc != length_crc(length):
            break
        footer = start + HEADER.size + length
        if mask_crc(crc32c(data[footer - length : footer])) != FOOTER.unpack_from(data, footer)[0]:
            break
        start = footer + FOOTER.size
        ends.append(start)
    if ends:
        yield np.array(ends, np.int64)


def frame_ends(data: bytes) -> Any:
    """Returns the ends of the intact frames with which `data` starts."""
    ends = np.zeros(1, np.int64)
    for run in _intact_frames(memoryview(data)):
        ends = np.append(ends, run + ends[-1])
    return ends[1:]
