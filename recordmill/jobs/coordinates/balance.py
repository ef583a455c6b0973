"""Planning an exactly balanced, uniformly shuffled set of coordinates from counts alone.

The records are cut into *selections*, by where their voxels lie, and the output into *buckets* of
fixed size. How many records each selection gives each bucket is drawn as it would fall out of one
shuffle of all records. Shuffling each selection before it is cut, and each bucket after it is
gathered, then makes every order of the whole output equally likely.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import RecordmillError
from recordmill.jobs.coordinates.counting import BlockCounts
from recordmill.schemas.coordinates import CoordinatesConfig
from recordmill.schemas.manifest import Row

# A bucket's key is its shard, and below that its number there.
_BUCKET_BITS = 32


class Stream(IntEnum):
    """What a random generator is for. No two uses share one."""

    PLAN = 0
    EXTRAS = 1
    SELECTION = 2
    BUCKET = 3


def generator(seed: int, stream: Stream, *key: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(stream), *key)))


def split_sample(
    sizes: NDArray[np.int64], count: int, rng: np.random.Generator
) -> NDArray[np.int64]:
    """Draws `count` items without replacement from groups of `sizes`; returns each group's share.

    NumPy's hypergeometric samplers stop at 10^9 items. Here items are marked, or unmarked, at
    random until `count` are marked. No step favours an item, so every subset is equally likely.
    """
    marked, total = np.zeros_like(sizes), int(sizes.sum())
    while missing := count - int(marked.sum()):
        if missing > 0:
            marked += rng.binomial(sizes - marked, missing / (total - count + missing))
        else:
            marked -= rng.binomial(marked, -missing / (count - missing))
    return marked


@dataclass(frozen=True)
class Balance:
    voxels: dict[int, int]
    """By partition, over all volumes."""
    per_partition: int

    @classmethod
    def of(cls, blocks: Sequence[BlockCounts], config: CoordinatesConfig) -> "Balance":
        pools: Counter[int] = Counter()
        for block in blocks:
            pools.update(block.voxels)
        wanted = config.per_partition
        if isinstance(wanted, str):
            wanted = {"max": max, "min": min}[wanted](pools.values())
        balance = cls(dict(sorted(pools.items())), wanted)
        if balance.records > config.max_records:
            raise RecordmillError(
                f"{len(pools)} partitions of {wanted:,} records make {balance.records:,}, over the "
                f"limit of {config.max_records:,}. Lower --per_partition, or raise --max_records."
            )
        return balance

    @property
    def records(self) -> int:
        return self.per_partition * len(self.voxels)

    def rows(self, heading: str) -> list[Row]:
        return [
            {
                heading: partition,
                "voxels": voxels,
                "records": self.per_partition,
                "repeats": self.per_partition / voxels,
            }
            for partition, voxels in self.voxels.items()
        ]


@dataclass(frozen=True)
class Draw:
    """Records `start` to `stop` of one block.

    The block's records run partition by partition: all its voxels as often as the pool repeats
    whole, then `extras` of them once more.
    """

    number: int
    block: BlockCounts
    extras: dict[int, int]
    start: int
    stop: int


@dataclass(frozen=True)
class Selection:
    """The records that one worker shuffles at a time, and how many go to which bucket."""

    number: int
    """Its place among those of its series."""
    balance: Balance
    draws: list[Draw]
    buckets: NDArray[np.int64]
    shares: NDArray[np.int64]


def place_of(bucket: int) -> tuple[int, int]:
    """Returns a bucket's shard, and its number in that."""
    return divmod(bucket, 1 << _BUCKET_BITS)


def task_size(records: int) -> int:
    """Returns the records per selection and per bucket.

    Small ones shuffle faster, but each selection sends each bucket a piece. With this size the
    pieces number the square root of the records, until shuffling one would take over 300 MB.
    """
    return min(max(math.isqrt(records * math.isqrt(records)), 1 << 17), 10_000_000)


def _even_shares(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def _buckets(records: int, shards: int, size: int) -> dict[int, int]:
    return {
        shard << _BUCKET_BITS | number: share
        for shard, in_shard in enumerate(_even_shares(records, shards))
        for number, share in enumerate(_even_shares(in_shard, -(-in_shard // size)))
    }


def _draws(
    blocks: Sequence[BlockCounts], balance: Balance, size: int, rng: np.random.Generator
) -> Iterator[Draw]:
    extras = {}
    for partition, pool in balance.voxels.items():
        in_blocks = np.array([block.voxels.get(partition, 0) for block in blocks], np.int64)
        extras[partition] = split_sample(in_blocks, balance.per_partition % pool, rng)
    for number, block in enumerate(blocks):
        own_extras = {partition: int(extras[partition][number]) for partition in block.voxels}
        records = sum(own_extras.values()) + sum(
            balance.per_partition // balance.voxels[partition] * voxels
            for partition, voxels in block.voxels.items()
        )
        # Each draw reads its block again, so a block is cut only where memory calls for it.
        start = 0
        for share in _even_shares(records, -(-records // max(size, 2 * block.box.voxels))):
            yield Draw(number, block, own_extras, start, start + share)
            start += share


def _bundle(draws: Iterator[Draw], size: int) -> Iterator[list[Draw]]:
    bundle: list[Draw] = []
    cost = 0
    for draw in draws:
        # Reading a voxel costs about a quarter of what shuffling a record does.
        own_cost = draw.stop - draw.start + draw.block.box.voxels // 4
        if bundle and cost + own_cost > size:
            yield bundle
            bundle, cost = [], 0
        bundle.append(draw)
        cost += own_cost
    yield bundle


def plan_selections(
    blocks: Sequence[BlockCounts], balance: Balance, shards: int, seed: int, size: int
) -> Iterator[Selection]:
    """Yields selections that together fill `shards` shards, whose sizes differ by one at most."""
    rng = generator(seed, Stream.PLAN)
    bucket_sizes = _buckets(balance.records, shards, size)
    buckets = np.array(list(bucket_sizes), np.int64)
    room = np.array(list(bucket_sizes.values()), np.int64)
    for number, draws in enumerate(_bundle(_draws(blocks, balance, size, rng), size)):
        shares = split_sample(room, sum(draw.stop - draw.start for draw in draws), rng)
        room -= shares
        yield Selection(number, balance, draws, buckets[shares > 0], shares[shares > 0])
