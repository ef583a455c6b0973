"""The digest of a file's or a folder's bytes, and the key under which it may be remembered.

A digest is taken over the CRC32 and the CRC32C of each block. Together they are a 64-bit check,
five times as fast as SHA-256 on a processor that has instructions for that. It tells apart what
differs by chance, and is no defence against a forger.
"""

import functools
import hashlib
import os
from collections.abc import Callable

import google_crc32c
from isal import isal_zlib

from recordmill import storage
from recordmill.batches import runs_of
from recordmill.formats.files import data_files_below, map_inputs
from recordmill.storage import FileInfo
from recordmill.storage.local import change_time_ns

DIGEST_BYTES = 16
KEY_BYTES = 8
MOST_DIGESTED_BYTES = 16 << 30
"""A larger file or folder is known by its listing, since a job may need only a corner of it."""
_BLOCK_BYTES = 1 << 20
_FILES_AT_ONCE = 1024


def _hash(data: bytes | bytearray, size: int = DIGEST_BYTES) -> bytes:
    return hashlib.blake2b(data, digest_size=size).digest()


def _listing(file: FileInfo) -> bytes:
    """A local file's stamp has its inode, so its path is not needed, and its folder may move."""
    needs_path = not file.stamp or not file.path.startswith("/")
    place = file.path if needs_path else ""
    return os.fsencode(f"{file.size} {file.modified_ns} {file.stamp} {place}")


def listing_key(file: FileInfo) -> int:
    """Is 64 bits that stay the same only for as long as the file's bytes do."""
    if file.stamp and file.path.startswith("/"):
        # Python's hash of numbers is the same in every process, and ten times as fast.
        return hash((file.size, file.modified_ns, file.stamp, file.stamp >> 60)) % 2**64
    return int.from_bytes(_hash(_listing(file), KEY_BYTES))


def listing_digest(file: FileInfo) -> bytes:
    """Stands in for the digest of a file that was not read. It equals no other file's."""
    return _hash(_listing(file))


def bytes_alone(digest: bytes) -> bytes:
    """Returns the half that the names of a folder's files do not change."""
    return digest[: DIGEST_BYTES // 2]


def block_check(block: bytes | memoryview) -> int:
    return int(isal_zlib.crc32(block) | google_crc32c.value(block) << 32)


def _digest_of_bytes(read: Callable[[int], bytes], size: int) -> bytes:
    sums = bytearray()
    for start in range(0, size, _BLOCK_BYTES):
        wanted = min(_BLOCK_BYTES, size - start)
        block = read(wanted)
        # A network disk may give less than it is asked for.
        while len(block) < wanted and (more := read(wanted - len(block))):
            block += more
        sums += block_check(block).to_bytes(8, "little")
    return _hash(sums)


def _digest_of_local_file(file: FileInfo) -> bytes:
    """Without a file object, whose making takes longer than reading a small file."""
    descriptor = os.open(file.path, os.O_RDONLY)
    try:
        digest = _digest_of_bytes(functools.partial(os.read, descriptor), file.size)
        has_changed = os.fstat(descriptor).st_ctime_ns != change_time_ns(file)
    finally:
        os.close(descriptor)
    # If it has changed, the records may be of other bytes than these.
    return listing_digest(file) if file.stamp and has_changed else digest


def _digest_of_file(file: FileInfo) -> bytes:
    if not file.size:
        # It may be a pipe, which has no end.
        return _hash(b"")
    if not storage.is_url(file.path):
        return _digest_of_local_file(file)
    with storage.open_file(file.path) as opened:
        return _digest_of_bytes(opened.read, file.size)


def _digest_of_folder(folder: FileInfo) -> bytes:
    """Sums, so that the files need not be held or sorted."""
    without_names = with_names = 0
    is_remote = storage.is_url(folder.path)
    for files in runs_of(data_files_below(folder.path), lambda _: 1, _FILES_AT_ONCE):
        digests = map_inputs(_digest_of_file, files, is_remote=is_remote)
        for file, digest in zip(files, digests, strict=True):
            name = os.fsencode(file.path[len(folder.path) :].lstrip("/"))
            without_names += int.from_bytes(digest)
            with_names += int.from_bytes(_hash(name + digest))
    half = DIGEST_BYTES // 2
    return b"".join((total % 256**half).to_bytes(half) for total in (without_names, with_names))


def _digest_of(file: FileInfo) -> bytes:
    try:
        return _digest_of_file(file)
    except (IsADirectoryError, FileNotFoundError):
        if not any(data_files_below(file.path)):
            raise
        return _digest_of_folder(file)


# A million rows of a table may name one large file.
_remembered_digest_of = functools.lru_cache(maxsize=4096)(_digest_of)


def read_digest(file: FileInfo) -> bytes | None:
    """Reads a file, or a folder that is listed as one. Returns None if it cannot be read."""
    try:
        return _remembered_digest_of(file) if file.size > _BLOCK_BYTES else _digest_of(file)
    except (OSError, storage.AccessDenied):
        # Its conversion meets the same error, and makes it a reject.
        return None
