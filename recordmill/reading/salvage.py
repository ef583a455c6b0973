"""Copying what is intact out of a damaged file."""

import itertools
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from recordmill import storage
from recordmill.dataset.checksums import Checksum
from recordmill.dataset.outputs import protect_datasets
from recordmill.errors import InputError, RecordmillError, UsageError
from recordmill.formats.files import stat_input
from recordmill.formats.tfrecord.framing import HEADER, OVERHEAD, Frames, header_length
from recordmill.formats.tfrecord.gzip_blocks import (
    GZIP_HEADER,
    BlockCutter,
    deflate_block,
    gzip_trailer,
)
from recordmill.formats.tfrecord.ranges import next_header
from recordmill.formats.tfrecord.scan import DamageError, Scanner, check_expansion
from recordmill.formats.tfrecord.streams import SNIFF_BYTES, detect_compression
from recordmill.reading.gzip_pieces import inflate_around_damage, next_start
from recordmill.schemas.reading import ReadLimits, SalvageConfig

_PLAIN_SUFFIXES = (".tfrecord", ".tfrecords", ".tfrec", ".tfr", ".record", ".records")
_FIRST_BLOCK_WITHIN_BYTES = 4 << 20


@dataclass(frozen=True)
class Loss:
    after_records: int
    """How many records had been saved before it."""
    offset: int
    bytes: int | None
    """None where damage to gzip data hides it."""
    records: int | None
    """None if the damage hides their number."""
    cause: str


@dataclass(frozen=True)
class Salvage:
    output: str
    records: int
    losses: list[Loss]


def _length_at(file: IO[bytes], offset: int) -> int | None:
    file.seek(offset)
    return header_length(file.read(HEADER.size))


def _skip_damage(file: IO[bytes], offset: int, size: int) -> tuple[int, int | None]:
    """Returns where to go on, and the number of records that lie before it if that is known."""
    # An intact header is trusted if another follows, so a record within the payload is not taken.
    length = _length_at(file, offset)
    if length is not None:
        end = offset + length + OVERHEAD
        if end == size or (end < size and _length_at(file, end) is not None):
            return end, 1
    return next_header(file, offset + 1, size), None


class _Rescue:
    """Iterates over the intact frames of plain byte ranges, and notes what lies between."""

    def __init__(self, path: str, limits: ReadLimits) -> None:
        self._path, self._limits = path, limits
        self.records = 0
        self.losses: list[Loss] = []

    def from_plain(self, file: IO[bytes], size: int, base: int = 0) -> Iterator[Frames]:
        scanner = Scanner(self._path, file, self._limits, may_be_gzip=False)
        while True:
            try:
                for _, frames in scanner:
                    self.records += len(frames.ends)
                    yield frames
                return
            except DamageError as damage:
                scanner.offset, lost = _skip_damage(file, damage.offset, size)
                skipped = scanner.offset - damage.offset
                self.losses.append(
                    Loss(self.records, base + damage.offset, skipped, lost, damage.cause)
                )

    def from_gzip(self, file: IO[bytes], size: int, temp_folder: str | None) -> Iterator[Frames]:
        """Each unbroken range waits in a temporary file, since finding frames takes seeking."""
        base = 0
        with tempfile.TemporaryFile(dir=temp_folder) as spool:
            for piece in itertools.chain(inflate_around_damage(file, size), [None]):
                if isinstance(piece, bytes):
                    spool.write(piece)
                    check_expansion(
                        self._path, base + spool.tell(), size, self._limits.max_expansion
                    )
                    continue
                length = spool.tell()
                yield from self.from_plain(spool, length, base)
                base += length
                if piece:
                    self._widen_last_loss(base, piece)
                spool.seek(0)
                spool.truncate()

    def _widen_last_loss(self, offset: int, cause: str) -> None:
        while self.losses and self.losses[-1].after_records == self.records:
            offset = self.losses.pop().offset
        self.losses.append(Loss(self.records, offset, None, None, str(cause)))


def _is_gzip(path: str, file: IO[bytes], size: int) -> bool:
    """The first bytes may be among the damage, so a block of the ordered writer's counts too."""
    start, stop = file.read(SNIFF_BYTES), min(size, _FIRST_BLOCK_WITHIN_BYTES)
    if header_length(start) is not None:
        return False
    return bool(detect_compression(path, start)) or next_start(file, 0, stop) < stop


def _as_gzip(batches: Iterator[Frames]) -> Iterator[bytes]:
    cutter, inflated = BlockCutter(), Checksum()

    def blocks() -> Iterator[tuple[bytearray, int]]:
        for frames in batches:
            yield from cutter.add(frames)
        yield from cutter.flush()

    yield GZIP_HEADER
    for block, _ in blocks():
        inflated.update(block)
        yield deflate_block(block)
    yield gzip_trailer(inflated.crc32, inflated.size)


def _check_target(source: str, target: str, overwrite: bool) -> None:
    if not storage.stat(target):
        return
    both_local = not storage.is_url(source) and not storage.is_url(target)
    if source == target or (both_local and os.path.samefile(source, target)):
        raise UsageError(f"{target} is the damaged file itself. Choose a new name.")
    protect_datasets(target)
    if not overwrite:
        raise RecordmillError(f"{target} exists. Choose a new name, or pass --overwrite.")


def salvage(config: SalvageConfig) -> Salvage:
    source = stat_input(config.source)
    _check_target(config.source, config.target, config.overwrite)
    rescue, name = _Rescue(source.path, config), config.target.lower()
    with (
        storage.open_file(source.path) as file,
        storage.create(config.target, durable=True) as target,
    ):
        was_gzip = _is_gzip(source.path, file, source.size)
        if was_gzip:
            folder = None if storage.is_url(name) else storage.split(config.target)[0]
            batches = rescue.from_gzip(file, source.size, folder)
        else:
            batches = rescue.from_plain(file, source.size)
        is_gzip = name.endswith((".gz", ".gzip")) or (
            was_gzip and not name.endswith(_PLAIN_SUFFIXES)
        )
        for data in _as_gzip(batches) if is_gzip else (each.data for each in batches):
            target.write(data)
        if rescue.losses and not rescue.records:
            reason = f"no record is intact: {rescue.losses[0].cause}."
            raise InputError(source.path, reason, "Nothing was written.")
    return Salvage(config.target, rescue.records, rescue.losses)
