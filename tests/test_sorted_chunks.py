"""The external sort gives any range of keys whole and in order, or fails."""

from types import SimpleNamespace

import numpy as np
import pytest

from recordmill import RecordmillError
from recordmill.engine import shuffle
from recordmill.engine.sorted_chunks import LAST_KEY, SortedChunk, framed, read_sorted, write_sorted
from tests.helpers import flip


@pytest.fixture
def run(tmp_path):
    numbers = iter(range(1000))
    return SimpleNamespace(new_scratch_path=lambda: str(tmp_path / str(next(numbers))))


def random_records(rng):
    """Keys are spread evenly, or are few and repeat, or crowd at the top."""
    count = int(rng.integers(1, 400))
    least, most = [(0, LAST_KEY), (0, 6), (LAST_KEY - 50, LAST_KEY)][rng.integers(3)]
    keys = rng.integers(least, most, count, np.uint64, endpoint=True).tolist()
    return [(key, rng.bytes(rng.integers(30))) for key in keys]


def by_key(records):
    return sorted(records, key=lambda record: record[0])


def read(chunk, first, last):
    keys, frames = read_sorted(SortedChunk.of(chunk), first, last)
    return list(zip(keys.tolist(), frames.payloads(), strict=True))


@pytest.mark.parametrize("seed", range(20))
def test_any_range_of_keys(seed, run):
    rng = np.random.default_rng(seed)
    records = random_records(rng)
    chunk = write_sorted(list(framed(records)), 0, 0, run)
    edges = [0, LAST_KEY, *(key for key, _ in records), *(max(key - 1, 0) for key, _ in records)]
    for _ in range(30):
        first, last = sorted(edges[at] for at in rng.integers(len(edges), size=2))
        wanted = [record for record in by_key(records) if first <= record[0] <= last]
        assert read(chunk, first, last) == wanted


@pytest.mark.parametrize("seed", range(10))
def test_chunks_merge_as_a_stable_sort_would(seed, run, monkeypatch):
    monkeypatch.setattr(shuffle, "HELD_BYTES", 3000)
    rng = np.random.default_rng(seed)
    sources = [random_records(rng) for _ in range(4)]
    chunks = [write_sorted(list(framed(records)), 0, 0, run) for records in sources]
    merged = [each for frames in shuffle.read_in_order(chunks) for each in frames.payloads()]
    assert merged == [payload for _, payload in by_key(r for own in sources for r in own)]


def test_no_changed_byte_gives_other_records(run):
    records = [(key * 2**58 + 5, b"%d" % key) for key in range(40)]
    chunk = write_sorted(list(framed(records)), 0, 0, run)
    refusals = 0
    for offset in range(chunk.stored.size):
        flip(chunk.path, offset)
        try:
            assert read(chunk, records[10][0], records[29][0]) == records[10:30]
        except RecordmillError:
            refusals += 1
        flip(chunk.path, offset)
    assert refusals > 20 * 16
