"""Where each input's records lie: noting it as they are written, and reading them back."""

import contextlib
import io
import itertools
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from recordmill.dataset.checksums import Checksum
from recordmill.engine.books import Tally
from recordmill.engine.entries import Source, Span
from recordmill.engine.parts import Batch
from recordmill.formats import storage
from recordmill.formats.files import NPY_ERRORS, kept_open
from recordmill.formats.storage import ReadAt
from recordmill.formats.tfrecord.framing import OVERHEAD, Bytes, Frames
from recordmill.formats.tfrecord.gzip_blocks import GZIP_HEADER

_READ_BYTES = 1 << 20
_MOST_OPEN = 32
_LENGTH = struct.Struct("<Q")
# Inputs that begin with the same record are told apart by their sizes, up to this many.
_MOST_SIZES = 16

UNREADABLE: Any = (OSError, isal_zlib.error, *NPY_ERRORS)


def _frame_key(frame: Bytes) -> int:
    return len(frame) << 32 | int.from_bytes(frame[-4:], "little")


class Spans:
    """Follows one unit's batches."""

    def __init__(self) -> None:
        self._written: dict[tuple[int, int], tuple[int, int]] = {}
        self._spans: dict[str, dict[tuple[int, int], Span]] = defaultdict(dict)

    def add(self, batch: Batch) -> None:
        target, data, ends = batch[:2], memoryview(batch.frames.data), batch.frames.ends
        first, offset = self._written.get(target, (0, 0))
        self._written[target] = first + len(ends), offset + int(ends[-1]) if len(ends) else offset
        each, start = len(ends) // (len(batch.names) or 1), 0
        for at, name in enumerate(batch.names):
            stop, own = int(ends[(at + 1) * each - 1]), self._spans[name]
            key = _frame_key(data[start : ends[at * each]])
            span = own.get(target) or Span(key, first + at * each, 0, offset + start, 0, 0)
            crc32 = isal_zlib.crc32(data[start:stop], span.crc32)
            own[target] = Span(
                *span[:2], span.records + each, span.offset, span.size + stop - start, crc32
            )
            start = stop

    def enter_in_parts(self, tally: Tally) -> None:
        paths = {(part.series, part.shard): part.path for part in tally.parts}
        for name, entry in tally.entries.items():
            entry.spans = [span._replace(file=paths[at]) for at, span in self._spans[name].items()]

    def enter_by_content(self, tally: Tally) -> None:
        """For Beam's sink, which does not tell where it puts what."""
        for name, entry in tally.entries.items():
            entry.spans = [
                span._replace(file=(series, span.file, span.size, span.crc32), first=0, offset=0)
                for (series, _), span in self._spans[name].items()
            ]


def sizes_by_first_frame(tallies: Iterable[Tally]) -> dict[int, set[int]]:
    sizes: dict[int, set[int]] = defaultdict(set)
    for tally in tallies:
        for span in (span for entry in tally.entries.values() for span in entry.spans):
            if len(known := sizes[span.file[1]]) < _MOST_SIZES:
                known.add(span.size)
    return sizes


class Finder:
    """Follows a file's frames, and notes each stretch that may be one input's records."""

    def __init__(self, series: int, name: str, sizes: Mapping[int, set[int]], tally: Tally) -> None:
        self._series, self._name, self._sizes, self._places = series, name, sizes, tally.places
        self._read, self._records = Checksum(), 0
        self._begun: dict[int, list[tuple[int, int, int, int]]] = defaultdict(list)

    def __call__(self, frames: Frames) -> None:
        data, read = memoryview(frames.data), self._read
        for start, stop in itertools.pairwise([0, *frames.ends.tolist()]):
            for size in self._sizes.get(key := _frame_key(frame := data[start:stop]), ()):
                self._begun[read.size + size].append((key, self._records, read.size, read.crc32))
            read.update(frame)
            self._records += 1
            for key, first, offset, before in self._begun.pop(read.size, ()):
                size = read.size - offset
                crc32 = read.crc32 ^ isal_zlib.crc32_combine(before, 0, size)
                places = self._places.setdefault((self._series, key, size, crc32), [])
                places.append((self._name, first, offset))


class _Inflating:
    """Reads a gzip stream at any offset, by going on from the nearest block's start."""

    def __init__(self, file: IO[bytes], table: NDArray[np.int64]) -> None:
        self._file, self._table, self._at = file, table, -1
        self._inflater = isal_zlib.decompressobj(-15)

    def _take(self, size: int) -> bytes:
        taken = bytearray()
        while len(taken) < size and not self._inflater.eof:
            data = self._inflater.unconsumed_tail or self._file.read(_READ_BYTES // 16)
            taken += (piece := self._inflater.decompress(data, size - len(taken)))
            if not data and not piece:
                break
        self._at += len(taken)
        return bytes(taken)

    def __call__(self, size: int, offset: int) -> bytes:
        stored, inflated = self._table[
            self._table[:, 1].searchsorted(offset, "right") - 1, :2
        ].tolist()
        if not inflated <= self._at <= offset:
            self._file.seek(stored)
            self._inflater, self._at = isal_zlib.decompressobj(-15), inflated
        while self._at < offset and self._take(min(offset - self._at, _READ_BYTES)):
            pass
        return self._take(size)


@contextlib.contextmanager
def _opened(source: Source) -> Iterator[ReadAt]:
    if not source.is_gzip:
        read_at = storage.open_at_random(source.path)
        yield lambda size, offset: read_at(size, source.start + offset)
        return
    table = np.array(
        [(source.start if source.blocks else len(GZIP_HEADER), 0, 0), *source.blocks]
    ).cumsum(0)
    if source.block_table and storage.stat(source.block_table):
        table = np.load(io.BytesIO(storage.read_bytes(source.block_table)))
    with storage.open_file(source.path) as file:
        yield _Inflating(file, np.asfortranarray(table))


def _whole_frames(data: bytes) -> list[int]:
    ends, end = [], 0
    while end + OVERHEAD <= len(data):
        if (end := end + _LENGTH.unpack_from(data, end)[0] + OVERHEAD) <= len(data):
            ends.append(end)
    return ends


def read_span(span: Span) -> Iterator[Frames]:
    """Raises one of `UNREADABLE`, at the latest at its end, unless they are the very records."""
    found, rest, records = Checksum(), b"", 0
    with kept_open(_opened, span.file, most=_MOST_OPEN) as read_at:
        while left := span.size - found.size:
            size = left if span.records == 1 else min(left, max(_READ_BYTES, len(rest)))
            if not (piece := read_at(size, span.offset + found.size)):
                break
            found.update(piece)
            if ends := _whole_frames(rest := rest + piece):
                yield Frames(rest[: ends[-1]], np.array(ends, np.int64))
                rest, records = rest[ends[-1] :], records + len(ends)
    if (found.size, found.crc32, records) != (span.size, span.crc32, span.records):
        raise ValueError("the records have changed")
