"""Files on a mounted disk."""

import contextlib
import errno
import functools
import heapq
import os
import shutil
import stat
import uuid
import weakref
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from recordmill.storage.base import PARALLEL_REQUESTS, FileInfo, ReadAt, Tree, is_hidden

# Linux's own ENOTSUPP. It has no name in errno, but some network disks let it through.
_ENOTSUPP = 524
_INODE_BITS = 56
_NOT_SUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, _ENOTSUPP)
_DISK_FAILURES = (errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ESTALE, errno.ENOENT)


@contextlib.contextmanager
def if_supported() -> Iterator[None]:
    """For a call that no file's content depends on. Disks refuse those with all kinds of errno."""
    try:
        yield
    except OSError as error:
        if error.errno in _DISK_FAILURES:
            raise


def sync_descriptor(descriptor: int) -> None:
    """Any error but a plain lack of fsync may be that of an earlier write, and is raised."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _NOT_SUPPORTED:
            raise


def _sync_path(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    except OSError as error:
        error.filename = path
        raise
    finally:
        os.close(descriptor)


def _partial_prefix(path: str) -> str:
    """Tells whose a partial file is, since other outputs may share the folder."""
    folder, name = os.path.split(os.path.abspath(path))
    return os.path.join(folder, f".partial-{zlib.crc32(os.fsencode(name)):08x}")


def _partial_beside(path: str) -> str:
    return f"{_partial_prefix(path)}-{uuid.uuid4().hex}"


def remove_partials(paths: Iterable[str]) -> None:
    """Removes what a killed process left of writing or linking these files."""
    prefixes = set(map(_partial_prefix, paths))
    for folder in set(map(os.path.dirname, prefixes)):
        for entry in _entries(folder):
            if entry.path.rpartition("-")[0] in prefixes:
                os.remove(entry.path)


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    """One at a time, since each holds 700 bytes once its size has been asked for."""
    try:
        scan = os.scandir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return
    with scan:
        yield from scan


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()


def _listed(path: str, found: os.stat_result) -> FileInfo:
    """One number holds the ctime and the inode, since there may be millions of files."""
    stamp = (found.st_ctime_ns << _INODE_BITS) + found.st_ino % (1 << _INODE_BITS)
    return FileInfo(path, found.st_size, found.st_mtime_ns, stamp)


def change_time_ns(file: FileInfo) -> int:
    return file.stamp >> _INODE_BITS


def _info(entry: os.DirEntry[str]) -> FileInfo | None:
    try:
        found = entry.stat()
    except OSError as error:
        if entry.is_symlink():
            # A link to nothing counts as an empty file, so that it is not silently left out.
            return FileInfo(entry.path, 0, 0)
        if isinstance(error, FileNotFoundError):
            return None
        raise
    return _listed(entry.path, found)


class LocalStore:
    def stat(self, path: str) -> FileInfo | None:
        try:
            found = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if stat.S_ISDIR(found.st_mode):
            return None
        return _listed(path, found)

    def list(self, folder: str, *, recursive: bool) -> Iterator[FileInfo]:
        for entry in _entries(folder):
            if not _is_folder(entry):
                yield from filter(None, [_info(entry)])
            elif recursive and not entry.is_symlink():
                yield from self.list(entry.path, recursive=True)

    def walk(self, folder: str, also: str) -> Tree:
        tree, entered, targets = Tree(), dict[str, str](), {}
        # By the number of links on the way, so that a folder is listed under its own name.
        waiting = [(0, "", folder, os.path.realpath(folder))]
        while waiting:
            links, prefix, path, real = heapq.heappop(waiting)
            if entered.setdefault(real, prefix) != prefix:
                tree.folder_links[prefix] = entered[real]
                continue
            for entry in _entries(path):
                if is_hidden(entry.name, also):
                    continue
                name, is_link = prefix + entry.name, entry.is_symlink()
                if _is_folder(entry):
                    inner = os.path.realpath(entry) if is_link else os.path.join(real, entry.name)
                    if os.path.join(real, "").startswith(os.path.join(inner, "")):
                        # A loop. Following it upwards would list files from outside the folder.
                        tree.folder_links[name + "/"] = prefix
                    else:
                        heapq.heappush(waiting, (links + is_link, name + "/", entry.path, inner))
                elif file := _info(entry):
                    tree.files[name] = file
                    if is_link and file.size:
                        targets[name] = os.path.split(os.path.realpath(entry))
        for name, (real, target) in targets.items():
            if real in entered and entered[real] + target in tree.files:
                tree.file_links[name] = entered[real] + target
        return tree

    def sync(self, path: str) -> None:
        if os.path.isdir(path):
            with if_supported():
                _sync_path(path)
        else:
            _sync_path(path)

    def open(self, path: str) -> IO[bytes]:
        return open(path, "rb")

    def open_at_random(self, path: str) -> ReadAt:
        descriptor = os.open(path, os.O_RDONLY)
        read_at = functools.partial(os.pread, descriptor)
        weakref.finalize(read_at, os.close, descriptor)
        return read_at

    def key_value_spec(self, folder: str) -> dict[str, Any]:
        return {"driver": "file", "path": os.path.join(folder, "")}

    @contextlib.contextmanager
    def create(self, path: str, *, durable: bool) -> Iterator[IO[bytes]]:
        partial = _partial_beside(path)
        os.makedirs(os.path.dirname(partial), exist_ok=True)
        try:
            with open(partial, "w+b") as file:
                yield file
                if durable:
                    file.flush()
                    sync_descriptor(file.fileno())
            os.replace(partial, path)
        except OSError as error:
            if error.errno and error.filename in (None, partial):
                error.filename = path
            raise
        finally:
            self.remove(partial)

    def create_if_absent(self, path: str, data: bytes) -> bool:
        partial = _partial_beside(path)
        with self.create(partial, durable=True) as file:
            file.write(data)
        try:
            os.link(partial, path)
        except FileExistsError:
            return False
        except OSError:
            # On a disk without hard links, only the output's lock keeps others from this gap.
            if os.path.exists(path):
                return False
            os.replace(partial, path)
        finally:
            self.remove(partial)
        self.sync(os.path.dirname(path))
        return True

    def link(self, source: str, target: str) -> None:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        partial = _partial_beside(target)
        try:
            try:
                os.link(source, partial)
            except OSError:
                shutil.copyfile(source, partial)
                with if_supported():
                    shutil.copymode(source, partial)
                _sync_path(partial)
            os.replace(partial, target)
        finally:
            # A rename does nothing if both names are links to one file.
            self.remove(partial)

    def move(self, source: str, target: str) -> None:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.replace(source, target)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)

    def remove_tree(self, folder: str) -> None:
        # Freeing a large file takes time, as does any request to a network disk.
        with contextlib.suppress(OSError), ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            if not os.path.islink(folder):
                pool.map(os.remove, [file.path for file in self.list(folder, recursive=True)])
        # Another attempt at the same step may be removing, or still filling, the same folder.
        shutil.rmtree(folder, ignore_errors=True)
