"""The ordered writer's plain functions: workers write parts, which are joined into files.

Every attempt writes under a new name, so a runner may repeat any call.
"""

import contextlib
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.engine.books import StagedFile, Tally
from recordmill.engine.checksums import Checksum
from recordmill.engine.entries import Part
from recordmill.engine.layout import Series, block_table_path
from recordmill.engine.notes import JOINED, write_note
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
    names: Sequence[str] = ()
    """The inputs that gave them, each as many as the others."""


MakeBatches = Callable[[Unit, Run, Tally], Iterable[Batch]]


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
        return Part(
            order,
            self._path,
            self._stored,
            self._records,
            series,
            shard,
            self._inflated,
            tuple(self._blocks),
        )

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
        for series, shard, frames, _ in batches:
            if (series, shard) not in writers:
                path = run.new_scratch_path()
                file = files.enter_context(storage.create(path))
                writers[series, shard] = _PartWriter(
                    path, file, run.plan.destination.series[series].gzip
                )
            writers[series, shard].write(frames)
        return [writer.finish(*target, order) for target, writer in writers.items()]


def write_scratch(order: int, pieces: Iterable[Bytes], run: Run) -> Part:
    checksum = Checksum()
    with storage.create(path := run.new_scratch_path()) as file:
        for piece in pieces:
            file.write(piece)
            checksum.update(piece)
    return Part(order, path, checksum)


def read_part(part: Part) -> Iterator[bytes]:
    """Yields what was written, or fails if it has changed."""
    found, source = Checksum(), part.source
    with storage.open_file(source.path) as file:
        file.seek(source.start)
        while piece := file.read(min(_COPY_BYTES, part.stored.size - found.size)):
            found.update(piece)
            yield piece
    if found != part.stored:
        raise changed_file(source.path)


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


def file_format(gzip: bool) -> FileFormat:
    return "tfrecord+gzip" if gzip else "tfrecord"


def join_parts(name: str, gzip: bool, parts: Iterable[Part], run: Run) -> Tally:
    """Copies parts, in their order, into one staged file. No parts give a valid empty file."""
    parts, tally, records, offset = sorted(parts, key=lambda part: part.order), Tally(), 0, 0
    for part in parts:
        tally.places[part.path] = [(name, records, offset)]
        records, offset = (
            records + part.records,
            offset + (part.inflated if gzip else part.stored).size,
        )
    is_plain_copy = len(parts) == 1 and not gzip and not parts[0].joined
    if is_plain_copy and run.is_local and not storage.is_url(run.staging):
        # A file's only part needs no copy, where no second attempt will look for it.
        storage.sync(parts[0].path)
        run.events.advance("Joining", records)
        tally.files.append(StagedFile.of(parts[0].path, name, "tfrecord", parts[0].stored, records))
        return tally
    stored, inflated, starts = Checksum(), Checksum(), {}
    with storage.create(path := run.new_staging_path(), durable=True) as joined:
        if gzip:
            joined.write(GZIP_HEADER)
            stored.update(GZIP_HEADER)
        for part in parts:
            starts[part.path] = stored.size
            for piece in read_part(part):
                joined.write(piece)
            storage.start_flushing(path, joined)
            stored.extend(part.stored)
            inflated.extend(part.inflated)
            run.events.advance("Joining", part.records)
        if gzip:
            joined.write(trailer := gzip_trailer(inflated.crc32, inflated.size))
            stored.update(trailer)
    release_parts(starts, path, run)
    staged = StagedFile.of(path, name, file_format(gzip), stored, records)
    if gzip:
        # Each block's file offset, inflated offset and first record, and then the ends.
        rows = [(len(GZIP_HEADER), 0, 0), *(block for part in parts for block in part.blocks)]
        table = np.array(rows, "<i8").cumsum(axis=0)
        table_name = storage.split(block_table_path(name))[1]
        staged = replace(staged, block_table=stage_array(table_name, table, run))
    tally.files.append(staged)
    return tally


def release_parts(starts: Mapping[str, int], joined: str, run: Run) -> None:
    """Frees their space, and leaves word of where they went for a run that resumes this one."""
    if run.is_local and starts:
        places = {storage.split(path)[1]: start for path, start in starts.items()}
        write_note(run.new_scratch_path() + JOINED, [storage.split(joined)[1], places])
        for path in starts:
            run.release(path)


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
        return list(
            pool.map(lambda shard: join_parts(shard[0], shard[1], (), run).files[0], missing)
        )
