"""The first half of the ordered writer: workers write parts, which `joining` makes files of.

A cluster may repeat any call, so there every attempt writes under a new name.
"""

import contextlib
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.dataset.checksums import Checksum
from recordmill.engine.books import StagedFile, Tally
from recordmill.engine.entries import Part
from recordmill.engine.notes import JOINED, write_note
from recordmill.engine.run import Run, changed_file
from recordmill.engine.units import Unit
from recordmill.formats import storage
from recordmill.formats.tfrecord.framing import Bytes, Frames
from recordmill.formats.tfrecord.gzip_blocks import BlockCutter, deflate_block
from recordmill.schemas.manifest import FileFormat

PLACED = ".placed"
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


def placed_path(series: int, run: Run) -> str:
    return storage.join(run.staging, f"{run.id}-{series}{PLACED}")


def note_places(starts: Mapping[str, int], file: str, run: Run) -> None:
    """Leaves word of where in a file these parts lie, for a run that resumes this one."""
    places = {storage.split(path)[1]: start for path, start in starts.items()}
    write_note(run.new_scratch_path() + JOINED, [storage.split(file)[1], places])


def write_parts(unit: Unit, batches: Iterable[Batch], run: Run) -> list[Part]:
    """Writes one work unit's records: a part for each shard that it has records for.

    Within a series, each shard's batches must come in a row. A part whose place is known goes
    straight there, and then needs no joining.
    """
    is_placed = unit.starts and run.writes_in_place
    writers: dict[int, tuple[int, _PartWriter, contextlib.ExitStack]] = {}
    parts = []

    def finish(series: int) -> None:
        shard, writer, file = writers.pop(series)
        with file:
            part = writer.finish(series, shard, unit.order)
        if is_placed:
            part = replace(part, joined=(path := placed_path(series, run), unit.starts[series]))
            note_places({part.path: unit.starts[series]}, path, run)
        parts.append(part)

    with contextlib.ExitStack() as files:
        for series, shard, frames, _ in batches:
            if series in writers and writers[series][0] != shard:
                finish(series)
            if series not in writers:
                path, own = run.new_scratch_path(), files.enter_context(contextlib.ExitStack())
                gzip = run.plan.destination.series[series].gzip
                file = own.enter_context(
                    storage.write_within(placed_path(series, run), unit.starts[series])
                    if is_placed
                    else storage.create(path)
                )
                writers[series] = shard, _PartWriter(path, file, gzip), own
            writers[series][1].write(frames)
        for series in list(writers):
            finish(series)
    return parts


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
