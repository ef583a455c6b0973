"""The balance is exact and the shuffle uniform, however the work is cut."""

import itertools
from collections import Counter, defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from recordmill import Coordinate, CoordinatesConfig
from recordmill.engine.result import Result
from recordmill.engine.task import Task
from recordmill.formats.boxes import Box, block_shape
from recordmill.jobs.coordinates import counting, permuting, shuffle
from recordmill.jobs.coordinates.balance import Balance, plan_selections, split_sample
from tests.helpers import assert_balanced, random_partitions, save_volume


def prepare(tmp_path, monkeypatch, volumes, block_voxels, **settings):
    """Returns a function from a seed to the records of each shard, with no Beam in between."""
    monkeypatch.setattr(counting, "BLOCK_VOXELS", block_voxels)
    specs = [f"{name}:{save_volume(tmp_path / 'v.h5', v, name)}" for name, v in volumes.items()]
    config = CoordinatesConfig(partition_volumes=specs, coordinate_output="unused", **settings)
    sources = [counting.check_volume(volume, config)[0] for volume in config.partition_volumes]
    monkeypatch.setattr(
        counting, "read_box", lambda info, box: volumes[info.volume.dataset][box.slices()]
    )
    plan, counts = SimpleNamespace(context=[shuffle.Volumes(sources)]), Result()
    for task in counting.list_blocks(plan):
        counting.count_block(task, plan, counts)
    (blocks,), _ = counting.settle_counts(counts.stats, [sources])
    balance, run = Balance.of(blocks, config), SimpleNamespace(plan=plan)

    def records(seed, shards, size):
        plan.config = SimpleNamespace(seed=seed)
        buckets, by_shard = defaultdict(list), [[] for _ in range(shards)]
        for order, selection in enumerate(plan_selections(blocks, balance, shards, seed, size)):
            for bucket, data in shuffle.distribute_selection(
                Task(part=selection, order=order), run
            ):
                buckets[bucket].append(data)
        for bucket, pieces in sorted(buckets.items()):
            group = SimpleNamespace(key=bucket, read=lambda _, own=pieces: b"".join(own))
            for batch in shuffle.frame_bucket(Task(part=group), run, Result()):
                by_shard[batch.shard] += map(Coordinate.decode, batch.frames.payloads())
        return by_shard

    return records, balance


@pytest.mark.parametrize("seed", range(12))
def test_exact_balance_for_any_cut(seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    volumes = {
        name: random_partitions(rng.integers(5, 12, 3), seed) for name in "abc"[: seed % 3 + 1]
    }
    margin = tuple(rng.integers(0, 2, 3).tolist())
    wanted = ["max", "min", 3, 1500][seed % 4]
    records, balance = prepare(
        tmp_path,
        monkeypatch,
        volumes,
        int(rng.integers(4, 200)),
        margin=margin,
        per_partition=wanted,
    )
    shards = records(seed, shards=int(rng.integers(1, 6)), size=int(rng.integers(10, 300)))

    assert max(map(len, shards)) - min(map(len, shards)) <= 1
    everything = [record for shard in shards for record in shard]
    centers = np.array([record.center_xyz for record in everything])
    names = np.array([record.volume_name.encode() for record in everything], object)
    assert_balanced(centers, names, volumes, margin, balance.per_partition)


def test_every_order_is_equally_likely(tmp_path, monkeypatch):
    volumes = {name: np.zeros((1, 1, 2), np.uint8) for name in "ab"}
    records, _ = prepare(tmp_path, monkeypatch, volumes, 2, margin=(0, 0, 0))
    orders = Counter(tuple(records(seed, shards=1, size=2)[0]) for seed in range(1200))
    assert len(orders) == 24
    assert stats.chisquare(list(orders.values())).pvalue > 0.001


def test_every_choice_of_extra_voxels_is_equally_likely(tmp_path, monkeypatch):
    volumes = {"a": np.zeros((1, 1, 4), np.uint8), "b": np.zeros((1, 1, 1), np.uint8)}
    records, _ = prepare(tmp_path, monkeypatch, volumes, 3, margin=(0, 0, 0), per_partition=2)
    choices = Counter(frozenset(records(seed, shards=1, size=9)[0]) for seed in range(600))
    assert len(choices) == 10
    assert stats.chisquare(list(choices.values())).pvalue > 0.001


def test_split_sample_is_hypergeometric():
    rng = np.random.default_rng(0)
    seen = Counter(split_sample(np.array([4, 0, 7, 2]), 5, rng)[0] for _ in range(4000))
    expected = stats.hypergeom(13, 4, 5).pmf(range(5)) * 4000
    assert stats.chisquare([seen[share] for share in range(5)], expected).pvalue > 0.001


@pytest.mark.parametrize("count", [0, 1, 10**11, 3 * 10**11 + 4, 3 * 10**11 + 5])
def test_split_sample_is_exact_past_numpys_limit(count):
    sizes = np.array([10**11, 5, 2 * 10**11])
    shares = split_sample(sizes, count, np.random.default_rng(0))
    assert shares.sum() == count
    assert ((shares >= 0) & (shares <= sizes)).all()


@pytest.mark.parametrize("seed", range(20))
def test_blocks_cover_a_box_once(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(5, 30, 3).tolist())
    box = Box.whole(shape).shrink(tuple(rng.integers(0, 3, 3).tolist()))
    limit = int(rng.integers(1, 3000))
    cover = np.zeros(shape, int)
    for block in box.blocks(block_shape(shape, tuple(rng.integers(1, 40, 3).tolist()), limit)):
        assert 0 < block.voxels <= limit
        cover[block.slices()] += 1
    assert (cover[box.slices()] == 1).all()
    assert cover.sum() == box.voxels


@pytest.mark.parametrize("dtype", ["u4", "i8"])
def test_values_that_draw_the_same_key_take_any_order(dtype, monkeypatch):
    monkeypatch.setattr(permuting, "_KEY", np.uint64(1 << 63))
    rng, values = np.random.default_rng(0), np.array([5, 7, 2**32 - 1, 0], dtype)
    orders = Counter(tuple(permuting.shuffled(values, rng).tolist()) for _ in range(2400))
    assert set(orders) == set(itertools.permutations(values.tolist()))
    assert stats.chisquare(list(orders.values())).pvalue > 0.001
