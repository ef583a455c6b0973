"""From chunks to shards: which chunks each gets and what it is called, and concatenating them."""

import io
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill import storage
from recordmill.dataset.checksums import Checksum
from recordmill.dataset.layout import Series, block_table_path, check_count
from recordmill.dataset.staging import StagedFile, record_format
from recordmill.engine.chunks import read_chunk, shared_file
from recordmill.engine.plan import Plan
from recordmill.engine.result import Chunk, Result
from recordmill.engine.resume import save_moves
from recordmill.engine.run import Run
from recordmill.engine.sink import Content, SinkFile, check_sink_file, files_to_check
from recordmill.engine.task import Task
from recordmill.formats.tfrecord.gzip_blocks import GZIP_HEADER, gzip_trailer
from recordmill.schemas.manifest import FileFormat

_COPY_BYTES = 1 << 20


@dataclass(frozen=True)
class Written:
    """What became of one task's records: they are in chunks, or Beam's sink has them."""

    chunks: Sequence[Chunk] = ()
    in_the_sink: Sequence[Content] = ()


class NewShard(NamedTuple):
    name: str
    is_gzip: bool
    chunks: Sequence[Chunk]
    """In their order. None give a valid empty file."""
    mix: int = 0


class KeptShards(NamedTuple):
    """Those of the parent version, by their names in the new one."""

    files: Mapping[str, StagedFile]


def _filled_to_size(chunks: Iterable[Chunk], size: int, is_gzip: bool) -> list[list[Chunk]]:
    """Only a chunk that is larger than the size makes a shard that is."""
    room = size - len(GZIP_HEADER + gzip_trailer(0, 0)) if is_gzip else size
    shards, held = list[list[Chunk]](), 0
    for chunk in chunks:
        if not shards or held + chunk.stored.size > room:
            shards.append([])
            held = 0
        shards[-1].append(chunk)
        held += chunk.stored.size
    return shards


def _by_shard(chunks: Iterable[Chunk], series: Series) -> list[list[Chunk]]:
    """Leaves out no numbered shard, even if it is empty, or a trainer that expands NAME@N fails."""
    ordered = sorted(chunks, key=lambda chunk: (chunk.order, chunk.shard))
    if series.size:
        return _filled_to_size(ordered, series.size, series.gzip) or [[]]
    shards: list[list[Chunk]] = [[] for _ in range(series.file_count or 1)]
    for chunk in ordered:
        shards[chunk.shard].append(chunk)
    return shards


def _shards_of(
    number: int, chunks: Iterable[Chunk], plan: Plan[Any]
) -> Iterator[KeptShards | NewShard]:
    """The kept shards come first."""
    series, kept = plan.destination.series[number], plan.kept_shards.get(number, ())
    new = _by_shard(chunks, series)
    if kept:
        new = [own for own in new if own]
    count = len(kept) + len(new)
    check_count(count)
    if kept:
        yield KeptShards({series.file_name(at, count): staged for at, staged in enumerate(kept)})
    mix = plan.new_mix(number)
    for at, own in enumerate(new, len(kept)):
        yield NewShard(series.file_name(at, count), series.gzip, own, mix)


def plan_shards(
    written: Iterable[Written], run: Run
) -> Iterator[Task[KeptShards | NewShard | SinkFile]]:
    """Yields a task for each shard, once all records have been written."""
    chunks, contents = defaultdict(list), list[Content]()
    for each in written:
        contents += each.in_the_sink
        for chunk in each.chunks:
            chunks[chunk.series].append(chunk)
    for number in range(len(run.plan.destination.series)):
        of_the_sink = files_to_check(number, contents, run) if number in run.sink_series else []
        for shard in of_the_sink or _shards_of(number, chunks[number], run.plan):
            yield Task(series=number, part=shard)


def _gzip_ends(shard: NewShard) -> tuple[bytes, bytes]:
    """Returns what comes before the chunks, and after them."""
    if not shard.is_gzip:
        return b"", b""
    inflated = Checksum()
    for chunk in shard.chunks:
        inflated.extend(chunk.inflated)
    return GZIP_HEADER, gzip_trailer(inflated.crc32, inflated.size)


def _concatenate(shard: NewShard, run: Run) -> str:
    header, trailer = _gzip_ends(shard)
    path, starts, size = run.new_staging_path(), {}, len(header)
    with storage.create(path, durable=True) as file:
        file.write(header)
        for chunk in shard.chunks:
            starts[chunk.path] = size
            size += chunk.stored.size
            file.writelines(read_chunk(chunk))
            storage.start_flushing(path, file)
            run.events.advance("Joining", chunk.records)
        file.write(trailer)
    if run.is_local and shard.chunks:
        # So that the disk holds the dataset once, and not twice.
        save_moves(starts, path, run)
        for own in (*starts, shared_file(shard.chunks[0].series, run)):
            run.release(own)
    return path


def _file_of_just_these(shard: NewShard, run: Run) -> str | None:
    """Chunks that lie as they should need no copy, where no second attempt will look for them."""
    if not shard.chunks or shard.is_gzip or not run.writes_to_a_disk_locally:
        return None
    first = shard.chunks[0]
    if len(shard.chunks) == 1 and not first.within:
        return first.path
    path, size = shared_file(first.series, run), 0
    for chunk in shard.chunks:
        if chunk.within != (path, size):
            return None
        size += chunk.stored.size
    return path if os.path.getsize(path) == size else None


def _block_table(shard: NewShard, run: Run) -> StagedFile:
    """Each block's file offset, inflated offset and first record, and then the ends."""
    blocks = (block for chunk in shard.chunks for block in chunk.blocks)
    table = np.array([(len(GZIP_HEADER), 0, 0), *blocks], "<i8").cumsum(axis=0)
    return stage_array(storage.split(block_table_path(shard.name))[1], table, run)


def write_shard(shard: NewShard, run: Run) -> Result:
    path = _file_of_just_these(shard, run)
    if path:
        storage.sync(path)
        run.events.advance("Joining", sum(chunk.records for chunk in shard.chunks))
    else:
        path = _concatenate(shard, run)

    header, trailer = _gzip_ends(shard)
    checksum = Checksum()
    checksum.update(header)
    result, records, offset = Result(), 0, 0
    for chunk in shard.chunks:
        result.places[chunk.path] = [(shard.name, records, offset)]
        checksum.extend(chunk.stored)
        records += chunk.records
        offset += chunk.inflated.size if shard.is_gzip else chunk.stored.size
    checksum.update(trailer)
    file = StagedFile.of(path, shard.name, record_format(shard.is_gzip), checksum, records).file
    table = _block_table(shard, run) if shard.is_gzip else None
    result.files.append(StagedFile(path, file.model_copy(update={"mix": shard.mix}), table))
    return result


def _renamed(staged: StagedFile, name: str) -> StagedFile:
    table = staged.block_table
    if table:
        table = _renamed(table, storage.split(block_table_path(name))[1])
    return StagedFile(staged.path, staged.file.model_copy(update={"name": name}), table)


def finish_shard(task: Task[KeptShards | NewShard | SinkFile], run: Run, result: Result) -> None:
    """Enters the task's files in the result, and where the records lie in them."""
    if isinstance(task.part, NewShard):
        result.add(write_shard(task.part, run))
    elif isinstance(task.part, SinkFile):
        check_sink_file(task.part, task.series, run, result)
    else:
        for name, staged in task.part.files.items():
            result.files.append(_renamed(staged, name))
            result.places[staged.file.name] = [(name, 0, 0)]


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
    buffer = io.BytesIO()
    np.save(buffer, values)
    return stage_file(name, "npy", buffer, run)
