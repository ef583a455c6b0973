"""The sampler's order and state, and the cache of shards."""

import errno
import itertools
import json
import multiprocessing
import os
import sys
import tracemalloc
import types
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import recordmill
from recordmill import RecordmillError, RecordReader, Sampler
from recordmill.reading.cache import ShardCache
from recordmill.reading.order import key_of, permuted
from tests.helpers import flip


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampled") / "out"
    records = ({"n": at, "label": int(at % 10 == 0), "data": bytes(1000)} for at in range(600))
    recordmill.write(records, folder, shards=12, shuffle=False)
    return folder


def global_batches(data, size, ranks, epoch=0, state=None, **options):
    samplers = [
        Sampler(data, size // ranks, rank=at, world_size=ranks, **options) for at in range(ranks)
    ]
    for each in samplers:
        if state:
            each.load_state_dict(state)
        each.set_epoch(epoch)
    steps = list(zip(*samplers, strict=True))
    assert all(all(batches) for batches in steps)
    return [sorted(itertools.chain(*batches)) for batches in steps]


@pytest.mark.parametrize("seed", range(20))
def test_any_count_on_any_ranks(seed):
    rng = np.random.default_rng(seed)
    size = 12 * int(rng.integers(1, 4))
    data = range(int(rng.integers(12, 200)))
    padded = global_batches(data, size, 1, seed=seed)
    assert all(global_batches(data, size, ranks, seed=seed) == padded for ranks in (2, 3, 12))
    before, last = list(itertools.chain(*padded[:-1])), padded[-1]
    assert len(set(before)) == len(before)
    assert {*before, *last} == set(data)
    assert len(before) + len(last) - len(data) == Sampler(data, size).padding < size
    if len(data) >= size:
        assert global_batches(data, size, 2, seed=seed, last="drop") == padded[: len(data) // size]
    for ranks in 1, 3, 6:
        exact = global_batches(data, size, ranks, last="exact")
        assert sorted(itertools.chain(*exact)) == list(data)


@pytest.mark.slow
def test_the_order_is_pinned_and_even():
    sampler = Sampler(range(10), 10, seed=3)
    assert list(sampler) == list(sampler) == [[5, 4, 9, 1, 2, 3, 8, 7, 6, 0]]
    sampler.set_epoch(1)
    assert list(sampler) != [[5, 4, 9, 1, 2, 3, 8, 7, 6, 0]]
    orders = Counter(tuple(permuted(np.arange(4), 4, key_of(at))) for at in range(1200))
    assert len(orders) == 24
    assert max(orders.values()) < 80


def test_evaluation_sees_each_record_once(demo):
    reader = RecordReader(demo / "pairs", split="val")
    assert sorted(itertools.chain(*Sampler(reader, 5))) == list(range(len(reader)))
    assert list(Sampler(range(5), 2, shuffle=False)) == [[0, 1], [2, 3], [4]]
    with pytest.raises(RecordmillError, match="larger batch_size"):
        Sampler(range(5), 1, rank=0, world_size=2, last="exact")


@pytest.mark.parametrize("options", [{}, {"balance": "label"}, {"live_shards": 3}], ids=str)
def test_a_state_goes_on_with_other_ranks(folder, options):
    reader = RecordReader(folder)
    whole = global_batches(reader, 24, 2, epoch=5, **options)
    sampler = Sampler(reader, 12, rank=1, world_size=2, **options)
    sampler.set_epoch(5)
    list(itertools.islice(sampler, 9))
    assert sampler.state_dict() == sampler.state_dict(step=9)
    text = json.dumps(sampler.state_dict(step=7))
    assert len(text) < 400
    state = json.loads(text)
    assert global_batches(reader, 24, 3, 5, state, **options) == whole[7:]
    assert global_batches(reader, 24, 1, 6, state, **options) == global_batches(
        reader, 24, 1, 6, **options
    )
    with pytest.raises(RecordmillError, match="global_batch 24"):
        Sampler(reader, 12, **options).load_state_dict(state)


def test_a_state_refuses_another_version(tmp_path):
    recordmill.write(({"n": at} for at in range(9)), tmp_path)
    state = Sampler(RecordReader(tmp_path)).state_dict()
    recordmill.write(({"n": at + 1} for at in range(9)), tmp_path)
    with pytest.raises(RecordmillError, match="Pass version=1"):
        Sampler(RecordReader(tmp_path)).load_state_dict(state)
    Sampler(RecordReader(tmp_path, version=1)).load_state_dict(state)


@pytest.mark.parametrize("live_shards", [None, 2])
def test_balancing_repeats_only_the_rare(folder, live_shards):
    reader = RecordReader(folder, decode="schema")
    (drawn,) = Sampler(reader, 600, balance="label", live_shards=live_shards)
    counts = Counter(each["n"] for each in reader.read(drawn))
    assert {counts[at] for at in range(0, 600, 10)} == {5}
    assert {count for at, count in counts.items() if at % 10} == {1}


def test_ranks_come_from_the_framework(monkeypatch):
    distributed = types.SimpleNamespace(is_initialized=lambda: True)
    jax = types.SimpleNamespace(
        distributed=distributed, process_index=lambda: 2, process_count=lambda: 4
    )
    monkeypatch.setitem(sys.modules, "jax", jax)
    assert list(Sampler(range(8), shuffle=False)) == [[2], [6]]
    assert len(Sampler(range(8), world_size=1)) == 8
    with pytest.raises(ValueError, match="give rank"):
        Sampler(range(8), world_size=8)


def test_a_billion_records_take_no_memory():
    tracemalloc.start()
    sampler = Sampler(range(10**9), 32)
    sampler.load_state_dict(sampler.state_dict(step=len(sampler) - 2))
    assert sum(1 for _ in sampler) == 2
    assert tracemalloc.get_traced_memory()[1] < 10**6
    tracemalloc.stop()


def copies(cache):
    return sorted(Path(cache).glob("*/*.shard"))


@pytest.fixture
def downloads(monkeypatch, tmp_path):
    """Returns the files that any process has fetched."""
    log, download = tmp_path / "downloads", ShardCache._download

    def logged(self, file, partial):
        with open(log, "a") as opened:
            print(file.named.path, file=opened)
        download(self, file, partial)

    monkeypatch.setattr(ShardCache, "_download", logged)
    return lambda: log.read_text().split() if log.exists() else []


def test_processes_share_one_copy_of_each_shard(folder, tmp_path, downloads):
    reader = RecordReader(folder, cache_dir=tmp_path)
    assert not downloads()
    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=reader.read, args=[range(600)]) for _ in range(3)]
    for each in workers:
        each.start()
    assert list(reader) == list(RecordReader(folder))
    for each in workers:
        each.join()
    assert [each.exitcode for each in workers] == [0] * 3
    assert sorted(downloads()) == reader.paths


def test_a_small_cache_serves_an_epoch_with_one_download_each(folder, tmp_path, downloads):
    limit = 6.5 * os.path.getsize(RecordReader(folder).paths[0])
    reader = RecordReader(folder, cache_dir=tmp_path, cache_gb=limit / 1e9, decode="schema")
    seen = []
    for batch in Sampler(reader, 10):
        seen += [each["n"] for each in reader.read(batch)]
        assert len(copies(tmp_path)) <= 6
        assert len(seen) > 10 or len(downloads()) <= 3
    assert sorted(seen) == list(range(600)) != seen
    assert sorted(downloads()) == reader.paths


def test_a_full_disk_a_kill_and_damage_do_no_harm(folder, tmp_path, monkeypatch, caplog):
    expected, download = list(RecordReader(folder)), ShardCache._download

    def full(self, file, partial):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(ShardCache, "_download", full)
    assert list(RecordReader(folder, cache_dir=tmp_path)) == expected
    assert "without the cache" in caplog.text
    monkeypatch.setattr(ShardCache, "_download", lambda *_: os._exit(9))
    killed = multiprocessing.get_context("fork").Process(
        target=RecordReader(folder, cache_dir=tmp_path).read, args=[[599]]
    )
    killed.start()
    killed.join()
    assert len(list(tmp_path.glob("*/*.partial"))) == 1

    monkeypatch.setattr(ShardCache, "_download", download)
    reader = RecordReader(folder, cache_dir=tmp_path)
    assert reader[0] == expected[0]
    assert not list(tmp_path.glob("*/*.partial"))
    assert list(reader) == expected
    for each in copies(tmp_path)[:6]:
        flip(each, 100)
    assert list(reader) == expected
    for each in copies(tmp_path):
        flip(each, 100)
    assert list(RecordReader(folder, cache_dir=tmp_path)) == expected
