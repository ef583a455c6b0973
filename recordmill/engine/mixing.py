"""Shuffling records across inputs, in flat memory.

Each record gets a random key, and the output is in the order of the keys. Workers spill sorted
stretches of records; then each bucket, a range of keys, reads its part of every spill.
A spill is a table of the offsets at which each cell of keys starts, and then the frames.
"""

import array
import hashlib
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.engine.books import Tally, check_rejects
from recordmill.engine.checksums import TRUSTED
from recordmill.engine.converting import copy_or_convert
from recordmill.engine.parts import Batch, MakeBatches, write_scratch
from recordmill.engine.run import Run, changed_file
from recordmill.engine.units import Input, Unit, runs_of
from recordmill.errors import InputError
from recordmill.formats import storage
from recordmill.formats.tfrecord.framing import Bytes, frame_records
from recordmill.formats.tfrecord.scan import Scanner

HELD_BYTES = 32 << 20
_KEY_BYTES = 8
_KEYS_PER_BLOCK = 64
_CELL_BITS = 14
_CELLS = 1 << _CELL_BITS
# What Python needs to hold a record, beyond its bytes.
_BYTES_PER_RECORD = 200
_MOST_OPEN_SHARDS = 32
_BATCH_BYTES = 1 << 20

Keyed = Iterable[tuple[int, Bytes]]


def _weight(record: bytes) -> int:
    return len(record) + _BYTES_PER_RECORD


def _key_block(seed: int, name: str, block: int) -> bytes:
    """Nothing but the seed and the input's name has a say in its records' keys."""
    return hashlib.shake_128(f"{seed}:{block}:{name}".encode()).digest(_KEYS_PER_BLOCK * _KEY_BYTES)


def _record_keys(seed: int, name: str) -> Iterator[bytes]:
    for keys in (_key_block(seed, name, block) for block in itertools.count()):
        yield from (keys[at : at + _KEY_BYTES] for at in range(0, len(keys), _KEY_BYTES))


def record_keys(seed: int, name: str, count: int) -> NDArray[np.uint64]:
    blocks = (_key_block(seed, name, at) for at in range(-(-count // _KEYS_PER_BLOCK)))
    return np.frombuffer(b"".join(blocks), ">u8", count).astype(np.uint64)


def with_keys(keyed: Keyed) -> Iterator[bytes]:
    return (key.to_bytes(_KEY_BYTES) + payload for key, payload in keyed)


def unkeyed(records: Iterable[bytes]) -> Keyed:
    return ((int.from_bytes(each[:_KEY_BYTES]), memoryview(each)[_KEY_BYTES:]) for each in records)


def shard_owners(
    inputs: Iterable[tuple[str, int]], seed: int, shard: int, shards: int
) -> tuple[NDArray[Any], NDArray[Any]]:
    """From a split's names and record counts, returns each record's key and input in one file."""
    least, most = (-(-(at << 8 * _KEY_BYTES) // shards) for at in (shard, shard + 1))
    keys, owners = bytearray(), array.array("q")
    for number, (name, count) in enumerate(inputs):
        drawn = record_keys(seed, name, count)
        keys += (
            own := drawn[(drawn >= np.uint64(least)) & (drawn <= np.uint64(most - 1))]
        ).tobytes()
        owners.extend([number] * len(own))
    order = np.argsort(found := np.frombuffer(keys, np.uint64))
    return found[order].astype(">u8"), np.array(owners, np.int64)[order]


def _shard_of(key: bytes, shards: int) -> int:
    """Each shard is a range of keys."""
    return int.from_bytes(key[:_KEY_BYTES]) * shards >> 8 * _KEY_BYTES


def _keyed(batches: MakeBatches, unit: Unit, run: Run, tally: Tally) -> Iterator[bytes]:
    converted = copy_or_convert(batches, unit, run, tally)
    for (name,), own in itertools.groupby(converted, lambda batch: batch.names):
        payloads = (payload for batch in own for payload in batch.frames.payloads())
        yield from map(bytes.__add__, _record_keys(run.plan.config.seed, name), payloads)


def carried(unit: Unit, run: Run) -> Iterator[bytes]:
    """Yields those records of a file of the last run that go into the unit's series."""
    path, shard, shards, table = unit.part
    inputs = run.get(table, keep=True)
    keys, owners = shard_owners((each[:2] for each in inputs), run.plan.config.seed, shard, shards)
    is_wanted, data = np.array([each[2] == unit.series for each in inputs])[owners], keys.tobytes()
    with storage.open_file(path) as file:
        payloads = (
            each for _, frames in Scanner(path, file, TRUSTED) for each in frames.payloads()
        )
        for at, payload in zip(range(len(keys)), payloads, strict=True):
            if is_wanted[at]:
                yield data[at * _KEY_BYTES : (at + 1) * _KEY_BYTES] + payload


def spill(batches: MakeBatches, unit: Unit, run: Run, tally: Tally) -> None:
    keyed = carried(unit, run) if unit.part else _keyed(batches, unit, run, tally)
    spill_records(keyed, unit, run, tally)


def spill_records(keyed: Iterable[bytes], unit: Unit, run: Run, tally: Tally) -> None:
    for records in runs_of(keyed, _weight, HELD_BYTES):
        records.sort()
        frames = frame_records(records)
        cells = np.frombuffer(b"".join(each[:2] for each in records), ">u2") >> 16 - _CELL_BITS
        offsets = np.append(0, frames.ends)[np.searchsorted(cells, range(_CELLS + 1))]
        pieces = offsets.astype("<i8").tobytes(), frames.data
        part = write_scratch(unit.order, pieces, run)
        tally.parts.append(replace(part, records=len(records), series=unit.series))


def buckets(
    tallies: Iterable[Tally], run: Run, dropped: Sequence[NDArray[np.uint64]] = ()
) -> Iterator[Unit]:
    """`dropped` are the keys of spilled records to leave out."""
    left_out = np.sort(np.concatenate([np.zeros(0, np.uint64), *dropped]))
    books, plan = Tally.total(tallies), run.get("plan")
    check_rejects(plan.tally.rejects + books.rejects, plan.count, plan.config.max_rejects)
    for stage in ("Writing", "Joining"):
        run.events.expect(stage, books.records + plan.tally.records, "records")
    for number, series in enumerate(plan.destination.series):
        own = {
            part.path: part.stored.size + part.records * _BYTES_PER_RECORD
            for part in books.parts
            if part.series == number
        }
        # Named for the spills, so that a bucket of any others is not taken for finished.
        name = hashlib.sha256(repr(list(own)).encode() + left_out.tobytes()).hexdigest()
        run.put(name, (list(own), left_out))
        least = (series.file_count or 1) // _MOST_OPEN_SHARDS
        count = min(max(sum(own.values()) // HELD_BYTES, least) + 1, _CELLS)
        for first, last in itertools.pairwise(_CELLS * at // count for at in range(count + 1)):
            yield Unit([Input(f"{name}:{first}:{last}")], number, part=(name, first, last))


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


def mix(
    unit: Unit, run: Run, tally: Tally, watched: Callable[[Keyed], Keyed] | None = None
) -> Iterator[Batch]:
    name, first, last = unit.part
    shards = run.plan.destination.series[unit.series].file_count or 1
    paths, left_out = run.get(name, keep=True)
    records = sorted(record for path in paths for record in _read_cells(path, first, last))
    if len(left_out):
        keys = np.frombuffer(b"".join(each[:_KEY_BYTES] for each in records), ">u8")
        records = list(itertools.compress(records, ~np.isin(keys, left_out)))
    for _ in watched(unkeyed(records)) if watched else ():
        pass
    for shard, own in itertools.groupby(records, lambda each: _shard_of(each, shards)):
        for some in runs_of((each[_KEY_BYTES:] for each in own), len, _BATCH_BYTES):
            yield Batch(unit.series, shard, frame_records(some))
