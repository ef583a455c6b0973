"""Fetching record i of one file, in the cheapest way that the file allows.

Threads share these objects without a lock, so that a fork cannot inherit one that is held.
"""

import bisect
import io
import logging
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from google_crc32c import value as crc32c
from isal import isal_zlib
from numpy.typing import NDArray

from recordmill import storage
from recordmill.errors import InputError
from recordmill.formats.files import NPY_ERRORS
from recordmill.formats.tfrecord.framing import FOOTER, HEADER, OVERHEAD, frame_header, mask_crc
from recordmill.formats.tfrecord.gzip_blocks import FINAL_BLOCK, GZIP_HEADER
from recordmill.formats.tfrecord.index import Index, build_index
from recordmill.formats.tfrecord.index_files import Stat, existing_indexes, matching_index
from recordmill.formats.tfrecord.scan import DamageError, frame_ends
from recordmill.formats.tfrecord.streams import (
    INFLATE_ERRORS,
    BrokenStream,
    Inflater,
    is_gzip_file,
)
from recordmill.reading.stored import StoredFile
from recordmill.schemas.reading import ReadLimits
from recordmill.storage import FileInfo

_LOG = logging.getLogger(__name__)
_TRAILER_BYTES = len(FINAL_BLOCK) + 8
_SKIP_BYTES = 1 << 20
_STALE = "Run 'recordmill verify' on the file. If it is whole, its index is stale: index it again."

# Looked up once, since that is a third of the work of checking a small record.
_HEADER, _PAYLOAD = slice(HEADER.size), slice(HEADER.size, -FOOTER.size)
_FOOTER_BYTES, _read_footer = FOOTER.size, FOOTER.unpack_from

Fetch = Callable[[int], bytes]


class Access(Protocol):
    """Picklable. The function from `open` holds one open file, until it is dropped.

    `open` takes where the bytes are, if that is not `data.path`, by which errors name the file.
    """

    data: FileInfo

    def __len__(self) -> int: ...

    def open(self, source: str = "") -> Fetch: ...


def checked_payload(frame: bytes, size: int, path: str, record: int, offset: int) -> bytes:
    """Returns the payload of a frame that an index says has `size` bytes."""
    payload = frame[_PAYLOAD]
    if len(frame) != size or frame[_HEADER] != frame_header(size - OVERHEAD):
        raise DamageError(path, record, offset, "no frame of the expected length is there", _STALE)
    if _read_footer(frame, size - _FOOTER_BYTES)[0] != mask_crc(crc32c(payload)):
        raise DamageError(path, record, offset, "its payload does not match its checksum")
    return payload


class _Indexed:
    def __init__(self, data: FileInfo, index: Index) -> None:
        self.data, self._edges = data, index.edges
        self._members = [(0, 0)] if index.members is None else index.members.tolist()

    def __len__(self) -> int:
        return len(self._edges) - 1


class PlainAccess(_Indexed):
    """One read per record."""

    def open(self, source: str = "") -> Fetch:
        path, read_at = self.data.path, storage.open_at_random(source or self.data.path)
        edges = self._edges.data

        def fetch(record: int) -> bytes:
            offset = edges[record]
            size = edges[record + 1] - offset
            return checked_payload(read_at(size, offset), size, path, record, offset)

        return fetch


class _Cursor(io.RawIOBase):
    def __init__(self, read_at: storage.ReadAt, offset: int) -> None:
        self._read_at, self._offset = read_at, offset

    def read(self, size: int = -1) -> bytes:
        data = self._read_at(size, self._offset)
        self._offset += len(data)
        return data


class GzipAccess(_Indexed):
    """Inflates from the last record read if that lies on the way, else from the member's start."""

    def open(self, source: str = "") -> Fetch:
        path, read_at = self.data.path, storage.open_at_random(source or self.data.path)
        piece_bytes = 1 << (20 if storage.is_url(path) else 16)
        idle: dict[None, Inflater] = {}

        def fetch(record: int) -> bytes:
            offset, end = self._edges[record : record + 2].tolist()
            member = self._members[bisect.bisect(self._members, offset, key=lambda at: at[1]) - 1]
            inflater = idle.pop(None, None)
            if inflater is None or not member[1] <= inflater.position <= offset:
                cursor: Any = _Cursor(read_at, member[0])
                inflater = Inflater(cursor, member, piece_bytes)
            frame = bytearray()
            piece = memoryview(bytearray(min(end - inflater.position, _SKIP_BYTES)))
            try:
                while (left := offset - inflater.position) and inflater.readinto(piece[:left]):
                    pass
                while received := inflater.readinto(piece[: end - inflater.position]):
                    frame += piece[:received]
            except BrokenStream as broken:
                raise DamageError(path, record, offset, str(broken)) from None
            idle[None] = inflater
            return checked_payload(bytes(frame), end - offset, path, record, offset)

        return fetch


class BlockAccess:
    """Gzip from the ordered writer: inflates one block. Its table takes the place of an index."""

    def __init__(self, data: FileInfo, table: NDArray[np.int64]) -> None:
        self.data, self._table = data, table

    def __len__(self) -> int:
        return int(self._table[-1, 2])

    def open(self, source: str = "") -> Fetch:
        read_at = storage.open_at_random(source or self.data.path)
        firsts = np.ascontiguousarray(self._table[:, 2]).data
        last: list[tuple[int, bytes, Any]] = [(-1, b"", None)]

        def fetch(record: int) -> bytes:
            wanted = bisect.bisect(firsts, record) - 1
            block, data, edges = last[0]
            if block != wanted:
                last[0] = block, data, edges = wanted, *self._inflate(wanted, read_at)
            start, end = edges[record - firsts[block] :][:2]
            return data[start + HEADER.size : end - FOOTER.size]

        return fetch

    def check(self) -> None:
        """Raises DamageError unless every row of the table leads to its block."""
        read_at = storage.open_at_random(self.data.path)
        for block in range(len(self._table) - 1):
            self._inflate(block, read_at)

    def _inflate(self, block: int, read_at: storage.ReadAt) -> tuple[bytes, Any]:
        (start, offset, first), (stop, end, after) = self._table[block : block + 2].tolist()
        try:
            data = isal_zlib.decompressobj(-15).decompress(
                read_at(stop - start, start), end - offset
            )
        except INFLATE_ERRORS:
            data = b""
        edges = np.append(0, frame_ends(data))
        if len(edges) - 1 != after - first or edges[-1] != end - offset:
            record, at = first + len(edges) - 1, offset + int(edges[-1])
            raise DamageError(self.data.path, record, at, "its gzip block is damaged")
        return data, edges


def block_table(file: StoredFile, stat: Stat) -> NDArray[np.int64] | None:
    """Returns the ordered writer's table, if there is one and it fits the file."""
    data, path = file.named, file.block_table
    if not stat(path):
        return None
    try:
        table: NDArray[np.int64] = np.load(io.BytesIO(storage.read_bytes(path)))
        (start, *_), *_, (stop, size, _) = table[[0, -1]].tolist()
    except NPY_ERRORS:
        return None
    trailer = storage.read_bytes(file.source, max(data.size - _TRAILER_BYTES, 0))
    fits = (
        table.dtype == np.int64
        and not table[0, 1:].any()
        and (start, stop + _TRAILER_BYTES) == (len(GZIP_HEADER), data.size)
        and trailer.startswith(FINAL_BLOCK)
        and int.from_bytes(trailer[-4:], "little") == size % 2**32
        and (np.diff(table, axis=0) > 0).all()
    )
    return table if fits else None


def _scanned(file: StoredFile, limits: ReadLimits) -> Index:
    try:
        return build_index(file.source, limits)
    except DamageError as error:
        at = error.record, error.offset
        raise DamageError(file.named.path, *at, error.cause, error.reject.remedy) from None
    except InputError as error:
        raise InputError(file.named.path, error.reject.reason, error.reject.remedy) from None


def access_file(
    file: FileInfo | StoredFile,
    limits: ReadLimits,
    index_dir: str | None = None,
    stat: Stat = storage.stat,
) -> Access:
    """Uses a block table or an index that fits the file, and otherwise scans it."""
    stored = file if isinstance(file, StoredFile) else StoredFile.plain(file)
    data = stored.named
    is_gzip = is_gzip_file(stored.source)
    table = block_table(stored, stat) if is_gzip else None
    if table is not None:
        return BlockAccess(data, table)
    paths = existing_indexes(data.path, index_dir, stat)
    found = matching_index(paths, data._replace(path=stored.source))
    # An index may well be of another version than the one that is read.
    if paths and not found and stat(data.path) == data:
        _LOG.warning("%s does not fit %s, which is scanned instead.", paths[0], data.path)
    index = found[1] if found else _scanned(stored, limits)
    if len(index) and np.diff(index.edges).max() - OVERHEAD > limits.max_record_mb * 10**6:
        reason = f"it has a record of over {limits.max_record_mb:,} MB."
        raise InputError(data.path, reason, "If you trust the file, raise --max_record_mb.")
    return GzipAccess(data, index) if is_gzip else PlainAccess(data, index)
