"""The digests of an output's input files, kept so that an unchanged file is read only once.

`.recordmill/NAME.digests` is a cache, and no part of any version. It holds a listing's key and a
digest for each file, and then a CRC32 of all that. Without it, the files are read again.
"""

import bisect
import contextlib
import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from isal import isal_zlib

from recordmill import storage
from recordmill.batches import runs_of
from recordmill.dataset.layout import Destination
from recordmill.errors import RecordmillError
from recordmill.formats.digests import (
    DIGEST_BYTES,
    KEY_BYTES,
    MOST_DIGESTED_BYTES,
    listing_digest,
    listing_key,
    read_digest,
)
from recordmill.formats.files import map_inputs
from recordmill.storage import FileInfo

_ENTRY = np.dtype([("key", "<u8"), ("digest", f"V{DIGEST_BYTES}")])
_CHECKSUM_BYTES = 4
_FILES_AT_ONCE = 1024
_MOST_RECENT = 200_000
# Threads gain nothing on smaller local files.
_LEAST_BYTES_FOR_THREADS = 256 << 10


def _cache_path(destination: Destination) -> str:
    return destination.own_path(".digests")


def _checksum(entries: bytes | bytearray) -> bytes:
    return isal_zlib.crc32(entries).to_bytes(_CHECKSUM_BYTES)


def _stored_entries(destination: Destination) -> bytes:
    try:
        data = storage.read_bytes(_cache_path(destination))
    except (OSError, storage.AccessDenied):
        return b""
    entries, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
    is_whole = checksum == _checksum(entries) and len(entries) % _ENTRY.itemsize == 0
    return entries if is_whole else b""


def save_entries(destination: Destination, entries: bytes | bytearray) -> None:
    """Failing to do so only costs the next run some time."""
    with contextlib.suppress(OSError, RecordmillError):
        storage.write_bytes(_cache_path(destination), bytes(entries) + _checksum(entries))


def cache_entry(key: int, digest: bytes) -> bytes:
    return key.to_bytes(KEY_BYTES, "little") + digest


def read_entries(files: Iterable[FileInfo]) -> bytearray:
    """Reads the files, as a worker does that has just converted them."""
    entries = bytearray()
    for file in files:
        digest = read_digest(file) if file.size <= MOST_DIGESTED_BYTES else None
        if digest:
            entries += cache_entry(listing_key(file), digest)
    return entries


class KnownDigests:
    """Those in the cache, and those in `learnt`, to which it adds what it reads."""

    def __init__(self, destination: Destination, learnt: bytearray) -> None:
        self._learnt = learnt
        self._recent: dict[int, bytes] = {}
        self._index(_stored_entries(destination) + learnt)

    def _index(self, data: bytes) -> None:
        """Two sorted columns take a seventh of a dictionary's memory."""
        entries = np.frombuffer(data, _ENTRY)
        entries = entries[np.argsort(entries["key"], kind="stable")]
        self._keys = memoryview(entries["key"].astype(np.uint64).tobytes()).cast("Q")
        self._digests = entries["digest"].tobytes()

    def _sort_in_recent(self) -> None:
        entries = np.empty(len(self._keys), _ENTRY)
        entries["key"] = self._keys
        entries["digest"] = np.frombuffer(self._digests, _ENTRY["digest"])
        recent = b"".join(itertools.starmap(cache_entry, self._recent.items()))
        self._index(entries.tobytes() + recent)
        self._recent.clear()

    @property
    def is_empty(self) -> bool:
        return not (self._keys or self._recent)

    def get(self, file: FileInfo) -> bytes | None:
        """Reads nothing."""
        if file.size > MOST_DIGESTED_BYTES:
            return listing_digest(file)
        return self.look_up(listing_key(file))

    def look_up(self, key: int) -> bytes | None:
        at = bisect.bisect_left(self._keys, key)
        if at < len(self._keys) and self._keys[at] == key:
            return self._digests[at * DIGEST_BYTES : (at + 1) * DIGEST_BYTES]
        return self._recent.get(key)

    def read(self, files: Iterable[FileInfo]) -> None:
        """Reads those whose digests are not known."""
        unknown = (file for file in files if self.get(file) is None)
        for some in runs_of(unknown, lambda _: 1, _FILES_AT_ONCE):
            self._read_now(list(dict.fromkeys(some)))

    def _read_now(self, files: Sequence[FileInfo]) -> None:
        are_large = sum(file.size for file in files) > len(files) * _LEAST_BYTES_FOR_THREADS
        in_threads = are_large or storage.is_url(files[0].path)
        digests = map_inputs(read_digest, files, is_remote=in_threads)
        for file, digest in zip(files, digests, strict=True):
            if digest:
                key = listing_key(file)
                self._recent[key] = digest
                self._learnt += cache_entry(key, digest)
        if len(self._recent) > _MOST_RECENT:
            self._sort_in_recent()
