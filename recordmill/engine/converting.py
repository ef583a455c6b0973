"""From a plain converter, which knows one input, to the batches of a unit of work."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from recordmill.batches import runs_of
from recordmill.dataset.checksums import Checksum
from recordmill.engine.books import Tally
from recordmill.engine.entries import Entry, Part
from recordmill.engine.parts import Batch, MakeBatches
from recordmill.engine.plan import Plan
from recordmill.engine.run import Run
from recordmill.engine.spans import UNREADABLE, read_span
from recordmill.engine.units import Input, Unit, reading_ahead
from recordmill.formats import storage
from recordmill.formats.tfrecord.framing import Frames, frame_records

_BATCH_BYTES = 1 << 20
_MOST_HELD_BYTES = 32 << 20

Converter = Callable[[Input, Plan[Any], Entry], Iterable[bytes]]


def _held_back(batches: Iterable[Batch], run: Run, files: contextlib.ExitStack) -> Iterator[Batch]:
    """Takes in all of an input's records, so that one that fails halfway leaves none."""
    held, spooled, size = list[Batch](), list[Any](), 0
    for batch in batches:
        if size < _MOST_HELD_BYTES:
            held.append(batch)
        else:
            if not spooled:
                # Beside the output if that is a disk, since the system's folder is often small.
                folder = None if storage.is_url(run.scratch) else run.scratch
                spool = files.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
            spool.writelines([batch.frames.data, batch.frames.ends.tobytes()])
            spooled.append((batch[:2], batch.names, len(batch.frames.data), len(batch.frames.ends)))
        size += len(batch.frames.data)

    def released() -> Iterator[Batch]:
        while held:
            yield held.pop(0)
        if spooled:
            spool.seek(0)
        for target, names, size, records in spooled:
            frames = Frames(spool.read(size), np.frombuffer(spool.read(8 * records), np.int64))
            yield Batch(target[0], target[1], frames, names)

    return released()


def one_by_one(convert: Converter) -> MakeBatches:
    """Whatever `convert` raises is that input's reject."""

    def framed(each: Input, unit: Unit, run: Run, entry: Entry) -> Iterator[Batch]:
        payloads = convert(each, run.plan, entry)
        # Protobuf reads two messages end to end as one with the features of both.
        payloads = (payload + each.extra for payload in payloads) if each.extra else payloads
        for frames in map(frame_records, runs_of(payloads, len, _BATCH_BYTES)):
            entry.records += len(frames.ends)
            yield Batch(unit.series, unit.shard, frames, (each.name,))

    def batches(unit: Unit, run: Run, tally: Tally) -> Iterator[Batch]:
        for each in reading_ahead(unit.inputs):
            with contextlib.ExitStack() as files:
                with tally.attempt(each) as own:
                    held = _held_back(framed(each, unit, run, entry := Entry()), run, files)
                    own.enter(each, entry)
                if each.name in tally.entries:
                    yield from held

    return batches


def copy_or_convert(convert: MakeBatches, unit: Unit, run: Run, tally: Tally) -> Iterator[Batch]:
    """Copies the records of the inputs that have some from before, unless those are damaged."""
    if not unit.earlier:
        yield from convert(unit, run, tally)
        return
    for is_known, group in itertools.groupby(unit.inputs, lambda each: each.name in unit.earlier):
        inputs = list(group)
        if not is_known:
            yield from convert(replace(unit, inputs=inputs), run, tally)
            continue
        for each in inputs:
            entry = unit.earlier[each.name]
            copied = (
                Batch(series, unit.shard, frames, (each.name,))
                for series, span in enumerate(entry.spans, unit.series)
                for frames in read_span(span)
            )
            with contextlib.ExitStack() as files:
                try:
                    held = _held_back(copied, run, files)
                except UNREADABLE:
                    yield from convert(replace(unit, inputs=[each]), run, tally)
                else:
                    tally.enter(each, replace(entry, spans=()))
                    yield from held


def part_in_place(unit: Unit, run: Run, tally: Tally) -> bool:
    """If a unit's records lie in a row in a plain file, takes that stretch for its part.

    They are then checked, but copied only once, by the join. Returns whether that was so.
    """
    entries = [unit.earlier.get(each.name) for each in unit.inputs]
    spans = [entry.spans[0] for entry in entries if entry and len(entry.spans) == 1]
    is_plain = (
        spans and not spans[0].file.is_gzip and not run.plan.destination.series[unit.series].gzip
    )
    if not is_plain or len(spans) < len(entries) or not run.is_local or run.sizes_shards:
        return False
    first, stored, records = spans[0], Checksum(), 0
    if any((a.file, a.offset + a.size) != (b.file, b.offset) for a, b in itertools.pairwise(spans)):
        return False
    try:
        for _ in itertools.chain.from_iterable(map(read_span, spans)):
            pass
    except UNREADABLE:
        return False
    path = run.new_scratch_path()
    for each, span in zip(unit.inputs, spans, strict=True):
        own = span._replace(file=path, first=records, offset=stored.size)
        tally.enter(each, replace(unit.earlier[each.name], spans=[own]))
        stored.extend(Checksum(span.size, span.crc32))
        records += span.records
    place = first.file.path, first.file.start + first.offset
    tally.parts.append(
        Part(unit.order, path, stored, records, unit.series, unit.shard, joined=place)
    )
    tally.is_resumed = True
    return True
