"""The ordered writer's plain functions: workers write parts, which are joined into files.

Every attempt writes under a new name, so a runner may repeat any call.
"""

import contextlib
import io
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.engine.books import StagedFile, Tally
from recordmill.engine.checksums import TRUSTED, Checksum, check_file
from recordmill.engine.layout import Series, block_table_path
from recordmill.engine.run import Run, changed_file
from recordmill.engine.units import Unit
from recordmill.formats import storage
from recordmill.formats.tfrecord.framing import Bytes, Frames
from recordmill.formats.tfrecord.gzip_blocks import (
    GZIP_HEADER,
    BlockCutter,
    deflate_block,
    gzip_trailer,
)
from recordmill.schemas.manifest import FileFormat

_COPY_BYTES = 1 << 20


class Batch(NamedTuple):
    """Records for one shard of one of the destination's series."""

    series: int
    shard: int
    frames: Frames


MakeBatches = Callable[[Unit, Run, Tally], Iterable[Batch]]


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
                    path, file, run.plan.destination.series[series].gzip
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
        raise changed_file(path)


def stage_file(name: str, kind: FileFormat, source: IO[bytes], run: Run) -> StagedFile:
    """For a file that holds no records."""
    path, checksum = run.new_staging_path(), Checksum()
    source.seek(0)
    with storage.create(path, durable=True) as file:
        while piece := source.read(_COPY_BYTES):
            file.write(piece)
            checksum.update(piece)
    return StagedFile.of(path, name, kind, checksum)


def stage_array(name: str, values: NDArray[Any], run: Run) -> StagedFile:
    np.save(buffer := io.BytesIO(), values)
    return stage_file(name, "npy", buffer, run)


def _format(gzip: bool) -> FileFormat:
    return "tfrecord+gzip" if gzip else "tfrecord"


def join_parts(name: str, gzip: bool, parts: Iterable[Part], run: Run) -> StagedFile:
    """Copies parts, in their order, into one staged file. No parts give a valid empty file."""
    parts = sorted(parts, key=lambda part: part.order)
    if len(parts) == 1 and not gzip and run.is_local and not storage.is_url(run.staging):
        # A file's only part needs no copy, where no second attempt will look for it.
        storage.sync(parts[0].path)
        run.events.advance("Joining", parts[0].records)
        return StagedFile.of(parts[0].path, name, "tfrecord", parts[0].stored, parts[0].records)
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
    staged = StagedFile.of(path, name, _format(gzip), stored, records)
    if not gzip:
        return staged
    # Each block's file offset, inflated offset and first record, and then the ends.
    table = np.frombuffer(b"".join(block_rows), "<i8").reshape(-1, 3).cumsum(axis=0)
    table_name = storage.split(block_table_path(name))[1]
    return replace(staged, block_table=stage_array(table_name, table, run))


def empty_shards(
    staged: Iterable[StagedFile], series: Iterable[Series], run: Run
) -> list[StagedFile]:
    """Stages the shards that got no record, or a trainer that expands NAME@N would fail."""
    present = {each.file.name for each in staged}
    missing = [
        (name, each.gzip)
        for each in series
        if each.file_count or not any(map(each.could_name, present))
        for shard in range(each.file_count or 1)
        if (name := each.file_name(shard, each.file_count or 1)) not in present
    ]
    with ThreadPoolExecutor(storage.PARALLEL_REQUESTS) as pool:
        return list(pool.map(lambda shard: join_parts(shard[0], shard[1], (), run), missing))


def audit_file(unit: Unit, run: Run, tally: Tally) -> None:
    """Reads back a file that Beam's sink wrote, which neither counts, checksums nor syncs it."""
    (path, name), gzip = unit.part, run.destination.series[unit.series].gzip
    with ThreadPoolExecutor(1) as pool:
        synced = pool.submit(storage.sync, path)
        records, checksum = check_file(path, TRUSTED)
        synced.result()
    tally.files.append(StagedFile.of(path, name, _format(gzip), checksum, records))
