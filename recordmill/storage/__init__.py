"""Files by path, wherever they are kept. `Store` states what each operation promises."""

import contextlib
import os
import posixpath
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import IO, Any, cast

from recordmill.errors import UsageError, import_extra
from recordmill.schemas.config import is_url
from recordmill.storage import local
from recordmill.storage.base import PARALLEL_REQUESTS, FileInfo, ReadAt, Store, Tree
from recordmill.storage.local import LocalStore, if_supported, sync_descriptor
from recordmill.storage.objects import AccessDenied

__all__ = ["PARALLEL_REQUESTS", "AccessDenied", "FileInfo", "ReadAt", "Tree", "is_url"]

_LOCAL = LocalStore()
_EXTRAS = {"s3": "aws", "gs": "gcp"}


def _store(path: str) -> Store:
    if not is_url(path):
        return _LOCAL
    scheme = path.partition("://")[0]
    if scheme not in _EXTRAS:
        raise UsageError(f"{path}: a path must be local, or start with s3:// or gs://.")
    module = import_extra(f"{__name__}.{scheme}", _EXTRAS[scheme], f"A path on {scheme}://")
    return cast(Store, module.Store.for_process(os.getpid()))


def connect(path: str) -> None:
    """Sets up this process for the path's store, as the first use of it would."""
    _store(path)


def join(folder: str, *names: str) -> str:
    return posixpath.join(folder, *names) if is_url(folder) else os.path.join(folder, *names)


def split(path: str) -> tuple[str, str]:
    """Returns a path's folder and file name."""
    if is_url(path) and path.count("/") == 2:
        return path, ""
    return posixpath.split(path) if is_url(path) else os.path.split(path)


def stat(path: str) -> FileInfo | None:
    return _store(path).stat(path)


def list_files(folder: str, *, recursive: bool = False) -> Iterator[FileInfo]:
    return _store(folder).list(folder, recursive=recursive)


def walk(folder: str, *, also: str = "") -> Tree:
    return _store(folder).walk(folder, also)


def sync(path: str) -> None:
    _store(path).sync(path)


def sync_file(file: IO[bytes]) -> None:
    """Waits until what was written to an open local file is on the disk."""
    file.flush()
    sync_descriptor(file.fileno())


def open_file(path: str) -> IO[bytes]:
    return _store(path).open(path)


def open_at_random(path: str) -> ReadAt:
    return _store(path).open_at_random(path)


def key_value_spec(folder: str) -> dict[str, Any]:
    return _store(folder).key_value_spec(folder)


def read_bytes(path: str, offset: int = 0, size: int = -1) -> bytes:
    with open_file(path) as file:
        file.seek(offset)
        return file.read(size)


def create(path: str, *, durable: bool = False) -> AbstractContextManager[IO[bytes]]:
    """Opens a new file. A durable one is on the disk, not just in its cache, when it appears."""
    return _store(path).create(path, durable=durable)


def start_flushing(path: str, file: IO[bytes], offset: int = 0, size: int = 0) -> None:
    """Lets the disk work while a durable file is still being written, and not only at its end."""
    if not is_url(path) and hasattr(os, "posix_fadvise"):
        with if_supported():
            os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def write_within(path: str, offset: int) -> Iterator[IO[bytes]]:
    """Opens a local file, of which other processes may be writing other parts."""
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(offset)
            yield file
            file.flush()
            start_flushing(path, file, offset, file.tell() - offset)
    except OSError as error:
        error.filename = error.filename or path
        raise


def start_reading(file: FileInfo) -> None:
    """Lets the disk fetch a local file while the one before is being converted."""
    if not is_url(file.path) and hasattr(os, "posix_fadvise"):
        # Whoever reads it will meet any error, and report it.
        with contextlib.suppress(OSError):
            descriptor = os.open(file.path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                os.posix_fadvise(descriptor, 0, file.size, os.POSIX_FADV_WILLNEED)
            finally:
                os.close(descriptor)


def reserve(file: IO[bytes], size: int) -> None:
    """Gives a local file its full size, in one piece of the disk if that can be had."""
    if size and hasattr(os, "posix_fallocate"):
        with if_supported():
            os.posix_fallocate(file.fileno(), 0, size)
    file.truncate(size)


def write_bytes(path: str, data: bytes | bytearray | memoryview, *, durable: bool = False) -> None:
    with create(path, durable=durable) as file:
        file.write(data)


def create_if_absent(path: str, data: bytes) -> bool:
    return _store(path).create_if_absent(path, data)


def link(source: str, target: str) -> None:
    if _store(source) is _store(target):
        _store(source).link(source, target)
        return
    with open_file(source) as original, create(target, durable=True) as copy:
        shutil.copyfileobj(original, copy)


def move(source: str, target: str) -> None:
    _store(source).move(source, target)


def remove(path: str) -> None:
    _store(path).remove(path)


def remove_partials(paths: Iterable[str]) -> None:
    """For the holder of these files' lock. In a bucket, a killed process leaves none."""
    local.remove_partials(path for path in paths if not is_url(path))


def remove_tree(folder: str) -> None:
    _store(folder).remove_tree(folder)
