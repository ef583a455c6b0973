"""What the object stores have in common."""

import abc
import contextlib
import errno
import functools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import IO, cast

from recordmill.errors import RecordmillError
from recordmill.storage.base import PARALLEL_REQUESTS, FileInfo, ReadAt, Tree, is_hidden
from recordmill.storage.ranged import RangedReader


def bucket_and_key(path: str) -> tuple[str, str]:
    bucket, _, key = path.partition("://")[2].partition("/")
    return bucket, key


def folder_prefix(folder: str) -> tuple[str, str]:
    """Returns the bucket, and what the keys in `folder` start with."""
    return bucket_and_key(folder.rstrip("/") + "/")


class AccessDenied(RecordmillError):
    code = "storage"


def failure(path: str, status: int | None, cause: object) -> Exception:
    """Returns the error for a request that failed for good, with this HTTP status if any.

    Only a missing object is an OSError. Anything else is not the input's fault, so it must end the
    run and not pass for a reject.
    """
    if status == 404:
        return FileNotFoundError(errno.ENOENT, "No such object or bucket", path)
    if status == 412:
        return RecordmillError(f"{path} changed while it was being read. Run again.")
    return (AccessDenied if status == 403 else RecordmillError)(
        f"{path}: {str(cause).rstrip('.')}. Check the credentials, permissions and network.",
        code="storage",
    )


class ObjectStore(abc.ABC):
    @classmethod
    @functools.cache
    def for_process(cls, process_id: int) -> "ObjectStore":
        """One per process, because a client's connections do not survive a fork."""
        return cls()

    @abc.abstractmethod
    def errors(self, path: str) -> AbstractContextManager[None]:
        """Turns the client's exceptions into those of `failure`."""

    @abc.abstractmethod
    def head(self, path: str) -> tuple[FileInfo, str]:
        """Returns what is known of an object, and a tag for this version of it."""

    @abc.abstractmethod
    def fetch(self, path: str, version: str, start: int, stop: int) -> bytes: ...

    @abc.abstractmethod
    def copy(self, source: str, target: str) -> None: ...

    @abc.abstractmethod
    def delete(self, path: str) -> None: ...

    @abc.abstractmethod
    def list(self, folder: str, *, recursive: bool) -> Iterator[FileInfo]: ...

    def stat(self, path: str) -> FileInfo | None:
        try:
            with self.errors(path):
                return self.head(path)[0] if bucket_and_key(path)[1] else None
        except FileNotFoundError:
            return None
        except AccessDenied:
            # A key that may read only below a folder may not ask about the folder's own name.
            if any(self.list(path, recursive=True)):
                return None
            raise

    def walk(self, folder: str, also: str) -> Tree:
        start = len(folder.rstrip("/")) + 1
        named = ((file.path[start:], file) for file in self.list(folder, recursive=True))
        return Tree(
            {
                name: file
                for name, file in named
                if not any(is_hidden(part, also) for part in name.split("/"))
            }
        )

    def sync(self, path: str) -> None:  # noqa: B027
        """An object is durable once it appears."""

    def open(self, path: str) -> IO[bytes]:
        with self.errors(path):
            info, version = self.head(path)
        reader = RangedReader(info.size, functools.partial(self._fetch_whole, path, version))
        return cast(IO[bytes], reader)

    def open_at_random(self, path: str) -> ReadAt:
        with self.errors(path):
            info, version = self.head(path)

        def read_at(size: int, offset: int) -> bytes:
            stop = min(offset + size, info.size)
            store = self.for_process(os.getpid())
            return store._fetch_whole(path, version, offset, stop) if offset < stop else b""

        return read_at

    def _fetch_whole(self, path: str, version: str, start: int, stop: int) -> bytes:
        with self.errors(path):
            data = self.fetch(path, version, start, stop)
        if len(data) != stop - start:
            raise failure(path, None, f"{len(data):,} bytes came in place of {stop - start:,}")
        return data

    def link(self, source: str, target: str) -> None:
        with self.errors(source):
            self.copy(source, target)

    def move(self, source: str, target: str) -> None:
        with self.errors(source):
            self.copy(source, target)
        self.remove(source)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError), self.errors(path):
            self.delete(path)

    def remove_tree(self, folder: str) -> None:
        paths = [file.path for file in self.list(folder, recursive=True)]
        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            for _ in pool.map(self.remove, paths):
                pass
