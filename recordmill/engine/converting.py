"""From a plain converter, which knows one input, to the batches of a unit of work."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np

from recordmill.engine.books import Tally
from recordmill.engine.parts import Batch, MakeBatches
from recordmill.engine.plan import Plan
from recordmill.engine.run import Run
from recordmill.engine.units import Input, Unit, runs_of
from recordmill.formats import storage
from recordmill.formats.tfrecord.framing import Frames, frame_records

_BATCH_BYTES = 1 << 20
_MOST_HELD_BYTES = 32 << 20

Converter = Callable[[Input, Plan[Any], Tally], Iterable[bytes]]


def _spooled(spool: IO[bytes], sizes: Iterable[tuple[int, int]]) -> Iterator[Frames]:
    spool.seek(0)
    for size, records in sizes:
        yield Frames(spool.read(size), np.frombuffer(spool.read(8 * records), np.int64))


def _held_back(
    payloads: Iterable[bytes], run: Run, tally: Tally, files: contextlib.ExitStack
) -> Iterable[Frames]:
    """Takes in all of an input's records, so that one that fails halfway leaves none."""
    held, sizes, size, spool = list[Frames](), [], 0, None
    for frames in map(frame_records, runs_of(payloads, len, _BATCH_BYTES)):
        if size < _MOST_HELD_BYTES:
            held.append(frames)
        else:
            # Beside the output if that is a disk, since the system's folder is often small.
            folder = None if storage.is_url(run.scratch) else run.scratch
            spool = spool or files.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
            spool.writelines([frames.data, frames.ends.tobytes()])
            sizes.append((len(frames.data), len(frames.ends)))
        size += len(frames.data)
        tally.records += len(frames.ends)
    return itertools.chain(held, _spooled(spool, sizes) if spool else ())


def one_by_one(convert: Converter) -> MakeBatches:
    """Whatever `convert` raises is that input's reject."""

    def batches(unit: Unit, run: Run, tally: Tally) -> Iterator[Batch]:
        for each in unit.inputs:
            rejects = len(tally.rejects)
            with contextlib.ExitStack() as files:
                with tally.attempt(each) as own:
                    held = _held_back(convert(each, run.plan, own), run, own, files)
                    own.inputs = 1
                if len(tally.rejects) == rejects:
                    yield from (Batch(unit.series, unit.shard, frames) for frames in held)
                held = ()

    return batches


def read_pieces(unit: Unit) -> bytearray:
    """Returns the data that `Regroup` sent to a unit, in the order of its sources."""
    joined = bytearray()
    for _, _, data in unit.part:
        joined += data if isinstance(data, bytes) else storage.read_bytes(*data)
    return joined
