"""Copies of shards on a node's own disk, which all its processes share.

A copy has its final name only when it is whole and checked. Locks are the system's, so they end
with a process that is killed.
"""

import contextlib
import fcntl
import functools
import hashlib
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass

from recordmill import storage
from recordmill.dataset.checksums import Checksum
from recordmill.errors import InputError
from recordmill.reading.access import Access, Fetch, access_file
from recordmill.reading.stored import StoredFile
from recordmill.schemas.reading import ReadLimits

_LOG = logging.getLogger(__name__)
_COPY, _PARTIAL, _LOCK = ".shard", ".partial", ".lock"
_PIECE_BYTES = 8 << 20


@contextlib.contextmanager
def _locked(path: str, *, waits: bool = True) -> Iterator[None]:
    with open(path, "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX if waits else fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            yield
        finally:
            # Closing would not do if a worker has been forked meanwhile.
            fcntl.flock(file, fcntl.LOCK_UN)


@dataclass(frozen=True)
class ShardCache:
    folder: str
    most_bytes: int

    @classmethod
    def within(cls, cache_dir: str, most_bytes: int) -> "ShardCache":
        """It has a folder of its own, so that making room never touches a user's file."""
        folder = os.path.join(cache_dir, "recordmill-shards")
        os.makedirs(folder, exist_ok=True)
        return cls(folder, most_bytes)

    def _stem(self, file: StoredFile) -> str:
        listed_file = file.listed_file
        content = (listed_file.crc32, listed_file.ends_crc32) if listed_file else file.named
        digest = hashlib.blake2b(ascii((file.named.size, content)).encode(), digest_size=16)
        return os.path.join(self.folder, digest.hexdigest())

    def has(self, file: StoredFile) -> bool:
        return os.path.exists(self._stem(file) + _COPY)

    def discard(self, file: StoredFile) -> None:
        storage.remove(self._stem(file) + _COPY)

    def _make_room(self, size: int) -> bool:
        """Deletes what killed downloads left, and the copies that were opened longest ago."""
        copies, used = [], 0
        for entry in os.scandir(self.folder):
            stem, suffix = os.path.splitext(entry.path)
            with contextlib.suppress(FileNotFoundError):
                stat = entry.stat()
                if suffix == _PARTIAL:
                    with contextlib.suppress(BlockingIOError), _locked(stem + _LOCK, waits=False):
                        os.remove(entry.path)
                        continue
                used += stat.st_size
                if suffix == _COPY:
                    copies.append((stat.st_mtime_ns, stat.st_size, entry.path))
        if used - sum(own for _, own, _ in copies) + size > self.most_bytes:
            return False
        for _, own, path in sorted(copies):
            if used + size > self.most_bytes:
                storage.remove(path)
                used -= own
        return True

    def _download(self, file: StoredFile, partial: str) -> None:
        checksum, listed_file = Checksum(), file.listed_file
        with open(partial, "r+b") as copy, storage.open_file(file.locate()) as source:
            while piece := source.read(_PIECE_BYTES):
                copy.write(piece)
                checksum.update(piece)
        if checksum.size != file.named.size or (
            listed_file and checksum.crc32 != listed_file.crc32
        ):
            reason = "the bytes that were fetched are not those that were listed."
            raise InputError(file.named.path, reason, "Run 'recordmill verify' on the dataset.")

    def copy_of(self, file: StoredFile) -> str | None:
        """Fetches it, unless another process has. Returns None if the cache cannot take it."""
        stem = self._stem(file)
        try:
            with _locked(stem + _LOCK):
                with contextlib.suppress(FileNotFoundError):
                    os.utime(stem + _COPY)
                    return stem + _COPY
                try:
                    storage.remove(stem + _PARTIAL)
                    with _locked(os.path.join(self.folder, "room" + _LOCK)):
                        if not self._make_room(file.named.size):
                            raise OSError("it does not fit within cache_gb")
                        # At its full size, so that other downloads count it.
                        with open(stem + _PARTIAL, "wb") as partial:
                            partial.truncate(file.named.size)
                    self._download(file, stem + _PARTIAL)
                    os.replace(stem + _PARTIAL, stem + _COPY)
                finally:
                    storage.remove(stem + _PARTIAL)
        except OSError as error:
            _LOG.warning("%s is read without the cache: %s", file.named.path, error)
            return None
        return stem + _COPY


class CachedAccess:
    """Fetches nothing until a record is asked for. Without a sound copy, it reads the original."""

    def __init__(
        self,
        file: StoredFile,
        cache: ShardCache,
        limits: ReadLimits,
        index_dir: str | None,
        access: Access | None,
    ) -> None:
        """`access` is None if the manifest tells how many records there are."""
        self.data, self._file, self._cache = file.named, file, cache
        self._limits, self._index_dir, self._access = limits, index_dir, access
        self._reads_a_copy = False
        if access is None and file.listed_file:
            self._records = file.listed_file.records
        else:
            self._records = len(access or ())

    def has_lost_its_copy(self) -> bool:
        return self._reads_a_copy and not self._cache.has(self._file)

    def __len__(self) -> int:
        return self._records

    def _open_at(self, source: str) -> Fetch:
        if self._access is None:
            access = access_file(self._file._replace(source=source), self._limits, self._index_dir)
            if len(access) != self._records:
                reason = f"it has {len(access):,} records, but {self._records:,} are listed."
                raise InputError(self.data.path, reason, "Run 'recordmill verify' on the dataset.")
            self._access = access
        return self._access.open(source)

    def open(self, source: str = "") -> Fetch:
        original = functools.cache(lambda: self._open_at(source or self._file.source))
        copy = self._cache.copy_of(self._file)
        self._reads_a_copy = copy is not None
        try:
            from_the_copy = self._open_at(copy) if copy else original()
        except (InputError, FileNotFoundError):
            self._cache.discard(self._file)
            return original()

        def fetch(record: int) -> bytes:
            try:
                return from_the_copy(record)
            except InputError:
                self._cache.discard(self._file)
                return original()(record)

        return fetch
