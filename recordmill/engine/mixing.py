"""Shuffling records across inputs, in flat memory.

Each record gets a random key, and the output is in the order of the keys. Workers spill sorted
stretches of records; then each bucket, a range of keys, reads its part of every spill.
A spill is a table of the offsets at which each cell of keys starts, and then the frames.
"""

import hashlib
import io
import itertools
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from recordmill.engine.books import Tally, check_rejects
from recordmill.engine.checksums import TRUSTED
from recordmill.engine.parts import Batch, MakeBatches
from recordmill.engine.run import Run, changed_file
from recordmill.engine.units import Unit, runs_of
from recordmill.errors import InputError
from recordmill.formats import storage
from recordmill.formats.tfrecord.framing import frame_records
from recordmill.formats.tfrecord.scan import Scanner

HELD_BYTES = 32 << 20
_KEY_BYTES = 8
_CELL_BITS = 14
_CELLS = 1 << _CELL_BITS
# What Python needs to hold a record, beyond its bytes.
_BYTES_PER_RECORD = 200
_MOST_OPEN_SHARDS = 32
_BATCH_BYTES = 1 << 20


def _weight(record: bytes) -> int:
    return len(record) + _BYTES_PER_RECORD


def _key(record: bytes) -> int:
    return int.from_bytes(record[:_KEY_BYTES])


def _keyed(batches: MakeBatches, unit: Unit, run: Run, tally: Tally) -> Iterator[bytes]:
    """The keys follow from the seed and the input's name, and so not from the units."""
    for each in unit.inputs:
        for number, batch in enumerate(batches(replace(unit, inputs=[each]), run, tally)):
            seed = f"{run.plan.config.seed}:{number}:{each.name}".encode()
            keys = hashlib.shake_128(seed).digest(_KEY_BYTES * len(batch.frames.ends))
            for at, payload in zip(itertools.count(0, _KEY_BYTES), batch.frames.payloads()):
                yield keys[at : at + _KEY_BYTES] + payload


def spill(batches: MakeBatches, unit: Unit, run: Run, tally: Tally) -> None:
    for records in runs_of(_keyed(batches, unit, run, tally), _weight, HELD_BYTES):
        records.sort()
        frames = frame_records(records)
        cells = np.frombuffer(b"".join(each[:2] for each in records), ">u2") >> 16 - _CELL_BITS
        offsets = np.append(0, frames.ends)[np.searchsorted(cells, range(_CELLS + 1))]
        with storage.create(path := run.new_scratch_path()) as file:
            file.write(offsets.astype("<i8").tobytes())
            file.write(frames.data)
        tally.findings["spill", path] = unit.series, sum(map(_weight, records))


def buckets(tallies: Iterable[Tally], run: Run) -> Iterator[Unit]:
    books, plan = Tally.total(tallies), run.get("plan")
    check_rejects(plan.tally.rejects + books.rejects, plan.count, plan.config.max_rejects)
    for stage in ("Writing", "Joining"):
        run.events.expect(stage, books.records, "records")
    spills = {key[1]: found for key, found in books.findings.items() if key[0] == "spill"}
    for number, series in enumerate(plan.destination.series):
        own = {path: weight for path, (of, weight) in spills.items() if of == number}
        # Under a new name, since a repeated step has other spills.
        run.put(name := uuid.uuid4().hex, list(own))
        least = (series.file_count or 1) // _MOST_OPEN_SHARDS
        count = min(max(sum(own.values()) // HELD_BYTES, least) + 1, _CELLS)
        for first, last in itertools.pairwise(_CELLS * at // count for at in range(count + 1)):
            yield Unit(series=number, part=(name, first, last))


def _read_cells(path: str, first: int, last: int) -> Iterator[bytes]:
    with storage.open_file(path) as file:
        file.seek(8 * first)
        start, *_, stop = np.frombuffer(file.read(8 * (last - first + 1)), "<i8").tolist()
        file.seek(8 * (_CELLS + 1) + start)
        data = io.BytesIO(file.read(stop - start))
    try:
        for _, frames in Scanner(path, data, TRUSTED):
            yield from frames.payloads()
    except InputError as error:
        raise changed_file(path) from error


def mix(unit: Unit, run: Run, tally: Tally) -> Iterator[Batch]:
    """Each shard is a range of keys too."""
    name, first, last = unit.part
    shards = run.plan.destination.series[unit.series].file_count or 1
    records = sorted(
        record for path in run.get(name, keep=True) for record in _read_cells(path, first, last)
    )
    for shard, own in itertools.groupby(records, lambda each: _key(each) * shards >> 64):
        for some in runs_of((each[_KEY_BYTES:] for each in own), len, _BATCH_BYTES):
            yield Batch(unit.series, shard, frame_records(some))
