"""The sizes and checksums of whole files, as manifests keep them."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

from isal import isal_zlib

from recordmill import storage
from recordmill.formats.tfrecord.framing import Bytes, Frames
from recordmill.formats.tfrecord.scan import Scanner
from recordmill.schemas.manifest import FileFormat, OutputFile
from recordmill.schemas.reading import ReadLimits

_READ_BYTES = 1 << 20
END_BYTES = 4096
# For files that we wrote, which may be very regular. Deflate cannot pass 1,032.
TRUSTED = ReadLimits(max_expansion=2000)


@dataclass
class Checksum:
    """The size and CRC32 of a run of bytes."""

    size: int = 0
    crc32: int = 0

    def update(self, data: Bytes) -> None:
        self.size += len(data)
        self.crc32 = isal_zlib.crc32(data, self.crc32)

    def extend(self, following: "Checksum") -> None:
        self.size += following.size
        self.crc32 = isal_zlib.crc32_combine(self.crc32, following.crc32, following.size)


def checksum_file(path: str) -> Checksum:
    checksum = Checksum()
    with storage.open_file(path) as file:
        while piece := file.read(_READ_BYTES):
            checksum.update(piece)
    return checksum


def ends_crc32(path: str, size: int) -> int:
    read_at = storage.open_at_random(path)
    return isal_zlib.crc32(read_at(END_BYTES, 0) + read_at(END_BYTES, max(size - END_BYTES, 0)))


def described(path: str, name: str, kind: FileFormat, records: int = 0) -> OutputFile:
    """Reads the file, and returns its entry for a manifest."""
    checksum = checksum_file(path)
    return OutputFile(
        name=name,
        format=kind,
        records=records,
        bytes=checksum.size,
        crc32=checksum.crc32,
        ends_crc32=ends_crc32(path, checksum.size),
    )


def mismatch(path: str, size: int | None, listed_file: OutputFile) -> str | None:
    """Says how a file of `size` bytes differs from its description, as far as a glance shows.

    Records and chunks have checksums of their own. Any other file is small, and is read whole.
    """
    if size is None:
        return "it is in the manifest, but missing."
    if size != listed_file.bytes:
        return f"it has {size:,} bytes, but the manifest says {listed_file.bytes:,}."
    if listed_file.format in ("npy", "index", "json"):
        agrees = checksum_file(path).crc32 == listed_file.crc32
    else:
        agrees = listed_file.ends_crc32 is None or listed_file.ends_crc32 == ends_crc32(path, size)
    return None if agrees else "its checksum is not the one in the manifest."


class _Checksummed(io.RawIOBase):
    """Sums what is read in one pass, so that the manifest's checksum costs no second one."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file: Any = file
        self.checksum = Checksum()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.checksum = Checksum()
        return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        received = int(self._file.readinto(buffer))
        self.checksum.update(memoryview(buffer)[:received])
        return received


def check_file(
    path: str, limits: ReadLimits, watch: Callable[[Frames], None] | None = None
) -> tuple[int, Checksum]:
    """Checks every frame. Returns the number of records and the file's checksum."""
    with storage.open_file(path) as file:
        summed: Any = _Checksummed(file)
        scanner = Scanner(path, summed, limits, keep_large=bool(watch))
        for _, frames in scanner:
            if watch:
                watch(frames)
    return scanner.records, summed.checksum


def is_intact(path: str, file: OutputFile) -> bool:
    """Reads all of it, where `mismatch` takes a glance."""
    return bool(storage.stat(path)) and checksum_file(path) == Checksum(file.bytes, file.crc32)
