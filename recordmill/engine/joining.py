"""The second half of the ordered writer: copying parts, in their order, into staged files."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from recordmill.dataset.checksums import END_BYTES, Checksum
from recordmill.dataset.layout import Series, block_table_path
from recordmill.engine.books import StagedFile, Tally
from recordmill.engine.entries import Part
from recordmill.engine.parts import (
    PLACED,
    file_format,
    note_places,
    placed_path,
    read_part,
    stage_array,
)
from recordmill.engine.run import Run
from recordmill.engine.units import Unit
from recordmill.formats import storage
from recordmill.formats.tfrecord.gzip_blocks import GZIP_HEADER, gzip_trailer

STRETCH_BYTES = 128 << 20
# Network disks write whole pages, so two machines must never write within the same one.
ALIGNMENT = 1 << 20


class _Segment(NamedTuple):
    start: int
    stop: int
    content: Part | bytes


class _Layout:
    """One file's bytes, as far as they are known without reading its parts."""

    def __init__(self, gzip: bool, parts: Iterable[Part]) -> None:
        self.gzip, self.parts = gzip, sorted(parts, key=lambda part: (part.order, part.shard))
        self.segments: list[_Segment] = []
        self.stored, inflated = Checksum(), Checksum()
        self._add(GZIP_HEADER * gzip)
        for part in self.parts:
            self._add(part)
            inflated.extend(part.inflated)
        self._add(gzip_trailer(inflated.crc32, inflated.size) * gzip)

    def _add(self, content: Part | bytes) -> None:
        start = self.stored.size
        if isinstance(content, Part):
            self.stored.extend(content.stored)
        else:
            self.stored.update(content)
        self.segments.append(_Segment(start, self.stored.size, content))

    def between(self, start: int, stop: int) -> list[_Segment]:
        first = bisect.bisect_right(self.segments, start, key=lambda each: each.stop)
        last = bisect.bisect_left(self.segments, stop, key=lambda each: each.start)
        return self.segments[first:last]

    def tally(self, name: str, path: str, run: Run) -> Tally:
        """The file must have its first and last bytes."""
        tally, records, offset = Tally(), 0, 0
        for part in self.parts:
            tally.places[part.path] = [(name, records, offset)]
            records += part.records
            offset += (part.inflated if self.gzip else part.stored).size
        staged = StagedFile.of(path, name, file_format(self.gzip), self.stored, records)
        if self.gzip:
            # Each block's file offset, inflated offset and first record, and then the ends.
            blocks = (block for part in self.parts for block in part.blocks)
            table = np.array([(len(GZIP_HEADER), 0, 0), *blocks], "<i8").cumsum(axis=0)
            table_name = storage.split(block_table_path(name))[1]
            staged = replace(staged, block_table=stage_array(table_name, table, run))
        tally.files.append(staged)
        return tally


def _file_of_just_these(layout: _Layout, run: Run) -> str | None:
    """Parts that lie as they should need no copy, where no second attempt will look for them."""
    if layout.gzip or not layout.parts or not run.writes_in_place:
        return None
    first = layout.parts[0]
    if len(layout.parts) == 1 and not first.joined:
        return first.path
    path = placed_path(first.series, run)
    places = [(path, each.start) for each in layout.segments if isinstance(each.content, Part)]
    is_whole = (file := storage.stat(path)) and file.size == layout.stored.size
    return path if is_whole and [part.joined for part in layout.parts] == places else None


def join_parts(name: str, gzip: bool, parts: Iterable[Part], run: Run) -> Tally:
    """No parts give a valid empty file."""
    layout = _Layout(gzip, parts)
    if path := _file_of_just_these(layout, run):
        storage.sync(path)
        run.events.advance("Joining", sum(part.records for part in layout.parts))
        return layout.tally(name, path, run)
    starts = {}
    with storage.create(path := run.new_staging_path(), durable=True) as joined:
        for start, _, content in layout.segments:
            if isinstance(content, bytes):
                joined.write(content)
                continue
            starts[content.path] = start
            for piece in read_part(content):
                joined.write(piece)
            storage.start_flushing(path, joined)
            run.events.advance("Joining", content.records)
    release_parts(starts, path, run)
    for placed in {e.source.path for e in layout.parts if e.source.path.endswith(PLACED)}:
        run.release(placed)
    return layout.tally(name, path, run)


class _Stretch(NamedTuple):
    """Bytes of a file on a shared disk that one worker fills."""

    path: str
    start: int
    stop: int
    segments: Sequence[_Segment]


def _within(segment: _Segment, start: int, stop: int) -> bytes:
    first, last = (
        min(max(at, segment.start), segment.stop) - segment.start for at in (start, stop)
    )
    if isinstance(segment.content, bytes):
        return segment.content[first:last]
    source = segment.content.source
    return storage.read_bytes(source.path, source.start + first, last - first)


def begin_join(name: str, gzip: bool, parts: Iterable[Part], run: Run) -> tuple[Tally, list[Unit]]:
    """Makes a file of the full size, and returns the units in which `fill_stretch` completes it."""
    layout = _Layout(gzip, parts)
    size, edges = layout.stored.size, [0]
    for segment in layout.segments:
        edge = -(-segment.stop // ALIGNMENT) * ALIGNMENT
        if edges[-1] + STRETCH_BYTES <= edge < size:
            edges.append(edge)
    with storage.create(path := run.new_staging_path()) as file:
        for start in (0, max(size - END_BYTES, 0)):
            file.seek(start)
            ends = start, start + END_BYTES
            file.writelines(_within(each, *ends) for each in layout.between(*ends))
    (tally := layout.tally(name, path, run)).unjoined_bytes = size
    pairs = itertools.pairwise([*edges, size])
    return tally, [Unit(part=_Stretch(path, *ends, layout.between(*ends))) for ends in pairs]


def _stretch_bytes(stretch: _Stretch, run: Run) -> Iterator[bytes]:
    """A part is checked, whole, by the stretch in which it ends."""
    for segment in stretch.segments:
        if isinstance(segment.content, bytes) or segment.stop > stretch.stop:
            yield _within(segment, stretch.start, stretch.stop)
            continue
        at = segment.start
        for piece in read_part(segment.content):
            yield piece[max(stretch.start - at, 0) :]
            at += len(piece)
        run.events.advance("Joining", segment.content.records)


def fill_stretch(unit: Unit, run: Run, tally: Tally) -> None:
    """Safe to repeat, since every attempt writes the same bytes to the same place."""
    with open((stretch := unit.part).path, "r+b") as file:
        file.seek(stretch.start)
        tally.unjoined_bytes -= sum(map(file.write, _stretch_bytes(stretch, run)))
        storage.sync_file(file)


def release_parts(starts: Mapping[str, int], joined: str, run: Run) -> None:
    """Frees their space, once a run that resumes this one can find them in the joined file."""
    if run.is_local and starts:
        note_places(starts, joined, run)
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
