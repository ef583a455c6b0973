"""The ordered writer's plain functions: workers write parts, which are joined into files.

Every attempt writes under a new name, so a runner may repeat any call.
"""

import contextlib
import io
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np

from recordmill import storage
from recordmill.datasets.checksums import TRUSTED, Checksum, check_file
from recordmill.datasets.layout import block_table_path
from recordmill.datasets.ledger import StagedFile
from recordmill.datasets.run import Run
from recordmill.errors import RecordmillError
from recordmill.schemas.manifest import FileFormat, OutputFile
from recordmill.tfrecord.framing import Bytes, Frames
from recordmill.tfrecord.gzip_blocks import GZIP_HEADER, BlockCutter, deflate_block, gzip_trailer

_COPY_BYTES = 1 << 20


class Batch(NamedTuple):
    """Records for one shard of one of the destination's series."""

    series: int
    shard: int
    frames: Frames


@dataclass(frozen=True)
class Part:
    """A stretch of one shard, in a scratch file.

    In a gzip part the deflate blocks are followed by three int64 per block: its stored size, its
    inflated size and its number of records.
    """

    series: int
    shard: int
    order: int
    path: str
    records: int
    stored: Checksum
    inflated: Checksum


class _PartWriter:
    def __init__(self, path: str, file: IO[bytes], gzip: bool) -> None:
        self._path = path
        self._file = file
        self._cutter = BlockCutter() if gzip else None
        self._blocks: list[tuple[int, int, int]] = []
        self._records = 0
        self._stored = Checksum()
        self._inflated = Checksum()

    def write(self, frames: Frames) -> None:
        self._records += len(frames.ends)
        if self._cutter:
            self._deflate(self._cutter.add(frames))
        else:
            self._store(frames.data)

    def finish(self, series: int, shard: int, order: int) -> Part:
        if self._cutter:
            self._deflate(self._cutter.flush())
            self._file.write(np.array(self._blocks, "<i8").tobytes())
        return Part(series, shard, order, self._path, self._records, self._stored, self._inflated)

    def _deflate(self, blocks: Iterable[tuple[bytearray, int]]) -> None:
        for block, records in blocks:
            deflated = deflate_block(block)
            self._inflated.update(block)
            self._blocks.append((len(deflated), len(block), records))
            self._store(deflated)

    def _store(self, data: Bytes) -> None:
        self._file.write(data)
        self._stored.update(data)


def write_parts(order: int, batches: Iterable[Batch], run: Run) -> list[Part]:
    """Writes one work unit's records: a part for each shard that it has records for."""
    writers: dict[tuple[int, int], _PartWriter] = {}
    with contextlib.ExitStack() as files:
        for series, shard, frames in batches:
            if (series, shard) not in writers:
                path = run.new_scratch_path()
                file = files.enter_context(storage.create(path))
                writers[series, shard] = _PartWriter(
                    path, file, run.destination.series[series].gzip
                )
            writers[series, shard].write(frames)
        return [writer.finish(*target, order) for target, writer in writers.items()]


def read_checked(file: IO[bytes], expected: Checksum, path: str) -> Iterator[bytes]:
    """Yields what was written to the start of a scratch file, or fails if it has changed."""
    found = Checksum()
    while piece := file.read(min(_COPY_BYTES, expected.size - found.size)):
        found.update(piece)
        yield piece
    if found != expected:
        raise RecordmillError(
            f"{path}: a temporary file changed after it was written. Check the disk and run again."
        )


def stage_copy(source: IO[bytes], run: Run) -> tuple[str, Checksum]:
    path, checksum = run.new_staging_path(), Checksum()
    with storage.create(path, durable=True) as file:
        while piece := source.read(_COPY_BYTES):
            file.write(piece)
            checksum.update(piece)
    return path, checksum


def stage_bytes(name: str, kind: FileFormat, data: Bytes, run: Run) -> StagedFile:
    """For a small file that holds no records."""
    checksum = Checksum()
    checksum.update(data)
    storage.write_bytes(path := run.new_staging_path(), data, durable=True)
    file = OutputFile(name=name, format=kind, records=0, bytes=checksum.size, crc32=checksum.crc32)
    return StagedFile(path, file)


def _format(gzip: bool) -> FileFormat:
    return "tfrecord+gzip" if gzip else "tfrecord"


def join_parts(name: str, gzip: bool, parts: Iterable[Part], run: Run) -> StagedFile:
    """Copies parts, in their order, into one staged file. No parts give a valid empty file."""
    parts = sorted(parts, key=lambda part: part.order)
    if len(parts) == 1 and not gzip and run.is_local and not storage.is_url(run.staging):
        return _as_it_is(name, parts[0], run)
    path, records = run.new_staging_path(), 0
    stored, inflated = Checksum(), Checksum()
    block_rows = [np.array([len(GZIP_HEADER), 0, 0], "<i8").tobytes()]
    with storage.create(path, durable=True) as joined:
        if gzip:
            joined.write(GZIP_HEADER)
            stored.update(GZIP_HEADER)
        for part in parts:
            with storage.open_file(part.path) as file:
                for piece in read_checked(file, part.stored, part.path):
                    joined.write(piece)
                block_rows.append(file.read())
            run.release(part.path)
            storage.start_flushing(path, joined)
            stored.extend(part.stored)
            inflated.extend(part.inflated)
            records += part.records
            run.events.advance("Joining", part.records)
        if gzip:
            trailer = gzip_trailer(inflated.crc32, inflated.size)
            joined.write(trailer)
            stored.update(trailer)
    file_entry = OutputFile(
        name=name, format=_format(gzip), records=records, bytes=stored.size, crc32=stored.crc32
    )
    return StagedFile(path, file_entry, _stage_block_table(name, block_rows, run) if gzip else None)


def _as_it_is(name: str, part: Part, run: Run) -> StagedFile:
    """A file's only part needs no copy, where no second attempt will look for it."""
    storage.sync(part.path)
    run.events.advance("Joining", part.records)
    size, crc32 = part.stored.size, part.stored.crc32
    return StagedFile(
        part.path,
        OutputFile(name=name, format="tfrecord", records=part.records, bytes=size, crc32=crc32),
    )


def _stage_block_table(name: str, rows: Sequence[bytes], run: Run) -> StagedFile:
    """Stores each block's file offset, inflated offset and first record, and then the ends."""
    table = np.frombuffer(b"".join(rows), "<i8").reshape(-1, 3).cumsum(axis=0)
    np.save(buffer := io.BytesIO(), table)
    return stage_bytes(storage.split(block_table_path(name))[1], "npy", buffer.getvalue(), run)


def audit_file(path: str, gzip: bool) -> OutputFile:
    """Reads back a file that Beam's sink wrote, which neither counts, checksums nor syncs it."""
    with ThreadPoolExecutor(1) as pool:
        synced = pool.submit(storage.sync, path)
        records, checksum = check_file(path, TRUSTED)
        synced.result()
    return OutputFile(
        name=storage.split(path)[1],
        format=_format(gzip),
        records=records,
        bytes=checksum.size,
        crc32=checksum.crc32,
    )
