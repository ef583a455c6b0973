"""From a task to its records: converting its inputs, or copying what they gave before."""

import contextlib
import itertools
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from recordmill import storage
from recordmill.batches import runs_of
from recordmill.dataset.checksums import Checksum
from recordmill.engine.chunks import (
    UNREADABLE,
    Batch,
    RangeTracker,
    in_small_chunks,
    read_range,
    write_chunks,
)
from recordmill.engine.plan import Plan
from recordmill.engine.result import ByteRange, Chunk, Entry, Result
from recordmill.engine.resume import resume, save_result
from recordmill.engine.run import Run
from recordmill.engine.task import Task
from recordmill.errors import InputError
from recordmill.formats.files import blaming
from recordmill.formats.tfrecord.framing import Frames, frame_records
from recordmill.inputs.input import Input, reading_ahead

_BATCH_BYTES = 1 << 20
_MOST_HELD_BYTES = 32 << 20
_SECONDS_BETWEEN_EVENTS = 0.2

Converter = Callable[[Input, Plan[Any], Entry], Iterable[bytes]]
"""Yields the records of one input."""
MakeBatches = Callable[[Task, Run, Result], Iterable[Batch]]
"""Yields the records of one task, and enters its inputs in the result."""


def held_back(batches: Iterable[Batch], run: Run) -> Iterable[Batch]:
    """Takes in all of an input's records, so that one that fails halfway leaves none."""
    held, size, batches = list[Batch](), 0, iter(batches)
    for batch in batches:
        held.append(batch)
        size += len(batch.frames.data)
        if size >= _MOST_HELD_BYTES:
            return itertools.chain(held, _spooled(batches, run))
    return held


def _spooled(batches: Iterable[Batch], run: Run) -> Iterator[Batch]:
    """Writes them all to a temporary file before it returns."""
    # Beside the output if that is a disk, since the system's folder is often small.
    folder = None if storage.is_url(run.scratch) else run.scratch
    with contextlib.ExitStack() as unless_written:
        spool = unless_written.enter_context(tempfile.TemporaryFile(dir=folder))
        listed = []
        for series, shard, frames, names in batches:
            spool.writelines([frames.data, frames.ends.tobytes()])
            listed.append((series, shard, names, len(frames.data), frames.ends.nbytes))
        unless_written.pop_all()

    def read_back() -> Iterator[Batch]:
        with spool:
            spool.seek(0)
            for series, shard, names, data_bytes, ends_bytes in listed:
                data = spool.read(data_bytes)
                ends = np.frombuffer(spool.read(ends_bytes), np.int64)
                yield Batch(series, shard, Frames(data, ends), names)

    return read_back()


def one_by_one(convert: Converter) -> MakeBatches:
    """Whatever `convert` raises is that input's reject."""

    def framed(each: Input, task: Task, plan: Plan[Any], entry: Entry) -> Iterator[Batch]:
        payloads = convert(each, plan, entry)
        if each.extra:
            # Protobuf reads two messages end to end as one with the features of both.
            payloads = (payload + each.extra for payload in payloads)
        for frames in map(frame_records, runs_of(payloads, len, _BATCH_BYTES)):
            entry.records += len(frames.ends)
            yield Batch(task.series, task.shard, frames, (each.name,))

    def batches(task: Task, run: Run, result: Result) -> Iterator[Batch]:
        plan = run.plan
        for each in reading_ahead(task.inputs):
            entry = Entry()
            try:
                with blaming(each.path, each.files):
                    held = held_back(framed(each, task, plan, entry), run)
            except InputError as error:
                result.reject(each.name, each.reject_for(error))
            else:
                result.enter_converted(each, entry)
                yield from held

    return batches


def _copied(name: str, task: Task) -> Iterator[Batch]:
    for series, byte_range in enumerate(task.earlier[name].ranges, task.series):
        for frames in read_range(byte_range):
            yield Batch(series, task.shard, frames, (name,))


def copy_or_convert(convert: MakeBatches, task: Task, run: Run, result: Result) -> Iterator[Batch]:
    """Copies the records of the inputs that have some from before, unless those are damaged."""
    if not task.earlier:
        yield from convert(task, run, result)
        return
    for is_known, inputs in itertools.groupby(task.inputs, lambda each: each.name in task.earlier):
        if not is_known:
            yield from convert(replace(task, inputs=list(inputs)), run, result)
            continue
        for each in inputs:
            try:
                held = held_back(_copied(each.name, task), run)
            except UNREADABLE:
                yield from convert(replace(task, inputs=[each]), run, result)
            else:
                result.enter(each.name, replace(task.earlier[each.name], ranges=()))
                yield from held


def _ranges_in_a_row(task: Task, run: Run) -> list[ByteRange]:
    """Returns one for each input, if all can be copied as they lie in one plain file."""
    ranges = []
    for each in task.inputs:
        entry = task.earlier.get(each.name)
        if entry is None or len(entry.ranges) != 1:
            return []
        ranges.append(entry.ranges[0])
    series = run.plan.destination.series[task.series]
    if not ranges or ranges[0].file.is_gzip or series.gzip or series.size or not run.is_local:
        return []
    for before, after in itertools.pairwise(ranges):
        if (before.file, before.offset + before.size) != (after.file, after.offset):
            return []
    return ranges


def _take_as_a_chunk(task: Task, run: Run, result: Result) -> bool:
    """If all of a task's records lie in a row in an earlier file, those bytes serve as its chunk.

    They are then checked, but copied only once, into their shard. Returns whether that was so.
    """
    ranges = _ranges_in_a_row(task, run)
    if not ranges:
        return False
    try:
        for _ in itertools.chain.from_iterable(map(read_range, ranges)):
            pass
    except UNREADABLE:
        return False
    path, stored, records = run.new_scratch_path(), Checksum(), 0
    for each, earlier in zip(task.inputs, ranges, strict=True):
        in_chunk = earlier._replace(file=path, first=records, offset=stored.size)
        result.enter(each.name, replace(task.earlier[each.name], ranges=[in_chunk]))
        stored.extend(Checksum(earlier.size, earlier.crc32))
        records += earlier.records
    source = ranges[0].file
    within = source.path, source.start + ranges[0].offset
    result.chunks.append(
        Chunk(task.order, path, stored, records, task.series, task.shard, within=within)
    )
    return True


def tracked(batches: Iterable[Batch], tracker: RangeTracker, run: Run) -> Iterator[Batch]:
    """Also advances the progress bar."""
    records, due = 0, time.monotonic()
    for batch in batches:
        tracker.add(batch)
        yield batch
        records += len(batch.frames.ends)
        if time.monotonic() > due:
            run.events.advance("Writing", records)
            records, due = 0, time.monotonic() + _SECONDS_BETWEEN_EVENTS
    run.events.advance("Writing", records)


def convert_to_chunks(convert: MakeBatches, task: Task, run: Run, result: Result) -> None:
    """Fills the result with the task's chunks, and with where in them each input's records lie."""
    if isinstance(task.part, Chunk):
        # The sort has placed its records already.
        result.chunks.append(task.part)
        return
    if _take_as_a_chunk(task, run, result) or resume("convert", task, run, result):
        run.events.advance("Writing", sum(chunk.records for chunk in result.chunks))
        return
    tracker = RangeTracker()
    batches = copy_or_convert(convert, task, run, result)
    batches = in_small_chunks(batches, run.plan.destination.series)
    result.chunks = write_chunks(task, tracked(batches, tracker, run), run)
    paths = {(chunk.series, chunk.shard): chunk.path for chunk in result.chunks}

    def with_ranges(name: str, entry: Entry) -> Entry:
        ranges = tracker.ranges[name].items()
        entry.ranges = [ByteRange(paths[target], *each[1:]) for target, each in ranges]
        return entry

    result.change_entries(with_ranges)
    save_result("convert", task, run, result)
