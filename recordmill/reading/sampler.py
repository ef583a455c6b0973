"""Which records each rank reads at each step."""

import functools
import hashlib
import itertools
import operator
import os
import sys
import threading
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from typing import Any, Literal

import numpy as np

from recordmill.errors import RecordmillError, check_arguments
from recordmill.reading.choice.weights import Weights, draws_for
from recordmill.reading.conflicts import refuse_conflicts
from recordmill.reading.order import EpochOrder, key_of
from recordmill.reading.reader import RecordReader, Source
from recordmill.reading.splits import is_held_out
from recordmill.reading.stored import way_back
from recordmill.reading.workers import Epoch

_LIVE_SHARDS = 4
_PLACES_AT_ONCE = 1 << 14
_MOST_ADVICE = 300


def _rank_and_world_size() -> tuple[int, int]:
    """Returns the rank and the world size. It imports no framework that the program has not."""
    torch, jax = sys.modules.get("torch.distributed"), sys.modules.get("jax")
    if torch and torch.is_available() and torch.is_initialized():
        return torch.get_rank(), torch.get_world_size()
    if jax and jax.distributed.is_initialized():
        return jax.process_index(), jax.process_count()
    # torchrun sets these before the program has made its process group.
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def _checked_splits(source: Source) -> list[str]:
    """Returns those of the records. Refuses what `load` would not train on either."""
    if not source.contents:
        return []
    files = zip(source.contents.files, source.numbers, strict=True)
    contents = source.contents.only(file for file, numbers in files if numbers)
    if not source.names_its_splits:
        contents.require_one_split()
    if len(contents.datasets()) > 1:
        refuse_conflicts(contents)
    return contents.splits


class Sampler:
    """Yields one rank's batches as lists of record numbers, as a `batch_sampler` does.

        sampler = Sampler(reader, batch_size=32)
        loader = DataLoader(reader, batch_sampler=sampler, collate_fn=recordmill.collate)

    The records of all ranks at one step depend only on `seed`, the epoch and
    `batch_size * world_size`. Call `set_epoch` before each pass. `rank` and `world_size` are those
    of `torch.distributed` or JAX by default.

    `last` says what becomes of a last step that is not full. "pad" fills it with the epoch's first
    records, as many as `padding` says, and "drop" leaves it out. "exact" gives each record once, in
    shorter batches, and is the default for val, test, a single fold, and without `shuffle`.

    `balance` and `weights` are as in `load`. `live_shards` mixes only so many files at a time, and
    is 4 by default if the reader has a cache. `data` may also be anything else with a length.
    """

    def __init__(
        self,
        data: RecordReader | Sized,
        batch_size: int = 1,
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        shuffle: bool = True,
        last: Literal["pad", "drop", "exact"] | None = None,
        balance: str | None = None,
        weights: Weights | None = None,
        live_shards: int | None = None,
    ) -> None:
        own_rank, own_size = _rank_and_world_size()
        self.world_size = own_size if world_size is None else operator.index(world_size)
        self.rank = operator.index(own_rank if self.world_size > 1 else 0) if rank is None else rank
        gives_both = rank is not None or self.world_size in (1, own_size)
        check_arguments(
            {
                "batch_size must be at least 1": batch_size >= 1,
                "rank must be from 0 to world_size - 1": 0 <= self.rank < self.world_size,
                "with a world_size of your own, give rank too": gives_both,
                "last must be 'pad', 'drop' or 'exact'": last in (None, "pad", "drop", "exact"),
                "balance and weights need shuffle": shuffle or (not balance and weights is None),
                "live_shards must be at least 1": live_shards is None or live_shards >= 1,
            }
        )
        self.batch_size, self.seed = operator.index(batch_size), operator.index(seed)
        self._records, self._shuffles = len(data), shuffle
        if isinstance(data, RecordReader):
            source = data.source()
        else:
            source = Source(f"{len(data)} records", (), [range(len(data))])
        self._source, splits = source, _checked_splits(source)
        self._draws = draws_for(source.contents, source.picked, len(data), balance, weights)
        is_one_fold = len(splits) == 1 and splits[0].startswith("fold")
        is_for_evaluation = is_one_fold or (splits and all(map(is_held_out, splits)))
        self.last = last or ("exact" if is_for_evaluation or not shuffle else "pad")
        self._live_shards = live_shards or self._fitting_shards(_LIVE_SHARDS) or None
        self._check_steps()
        self.epoch = 0
        self.step = 0
        """The steps of this epoch that have been handed out, or that a loaded state had done."""
        self._resumes = False

    def _fitting_shards(self, most: int) -> int:
        """Returns how many of them the cache holds, with room for as many again. 0 without one."""
        if not self._source.cache:
            return 0
        largest = max(each.named.size for each in self._source.files)
        return min(max(self._source.cache.most_bytes // max(2 * largest, 1), 1), most)

    @property
    def _global_batch(self) -> int:
        return self.batch_size * self.world_size

    def _check_steps(self) -> None:
        records, ranks = self._records, self.world_size
        if not len(self):
            raise RecordmillError(f"{records:,} records fill no step of {self._global_batch:,}.")
        if self.last == "exact" and records // ranks < len(self):
            raise RecordmillError(
                f"{ranks:,} ranks cannot take equally many steps through {records:,} records, and "
                "see each once. Give a larger batch_size, or evaluate with world_size=1."
            )

    def __len__(self) -> int:
        """The steps of a whole epoch, which are the same for every rank."""
        steps, rest = divmod(self._records, self._global_batch)
        return steps + (rest > 0 and self.last != "drop")

    @property
    def padding(self) -> int:
        """How many records of the last step, over all ranks, have come before in the epoch."""
        return -self._records % self._global_batch if self.last == "pad" else 0

    def set_epoch(self, epoch: int) -> None:
        """A loaded state still holds if it is of this epoch."""
        if epoch != self.epoch or not self._resumes:
            self.epoch, self.step, self._resumes = operator.index(epoch), 0, False

    def _edges(self) -> Iterator[int]:
        """Yields where each step from the present one starts in this rank's share, and the end."""
        share = len(range(self.rank, self._records, self.world_size))
        own = Epoch.of(share, self._records, self.world_size, self.batch_size)
        for step in range(self.step, len(self) + 1):
            edge = step * self.batch_size
            if self.last == "exact":
                # A rank that would have nothing left keeps one record for its last step.
                edge = min(edge, share - (own.holds_one_back and step < len(self)))
            yield edge

    def _fetch_ahead(self, files: list[int]) -> None:
        for file in files:
            # The reader meets any fault again, and reports it.
            with suppress(RecordmillError):
                if self._source.cache:
                    self._source.cache.copy_of(self._source.files[file])

    def _batches(self) -> Iterator[tuple[list[int], list[int]]]:
        """Yields each with the files that will be wanted next."""
        key = key_of(self.seed, self.epoch)
        order = EpochOrder(self._source.numbers, self._live_shards, self._draws, key)
        steps = itertools.pairwise(self._edges())
        while some := list(itertools.islice(steps, _PLACES_AT_ONCE // self.batch_size + 1)):
            first = some[0][0]
            places = (np.arange(first, some[-1][1]) * self.world_size + self.rank) % self._records
            numbers = (order.at(places) if self._shuffles else places).tolist()
            for start, stop in some:
                coming: list[int] = []
                if self._source.cache and self._shuffles:
                    coming = order.coming_files(int(places[start - first]))
                yield numbers[start - first : stop - first], coming

    def __iter__(self) -> Iterator[list[int]]:
        if not self._resumes:
            self.step = 0
        self._resumes, fetched = False, list[int]()
        for batch, coming in self._batches():
            if coming and coming != fetched and self._fitting_shards(len(coming)) == len(coming):
                threading.Thread(target=self._fetch_ahead, args=[coming], daemon=True).start()
                fetched = coming
            self.step += 1
            yield batch

    def _settings(self) -> dict[str, Any]:
        """What decides the order, beside the data and the epoch."""
        weights = hashlib.blake2b(digest_size=8)
        if self._draws:
            weights.update(self._draws.codes.data)
            weights.update(self._draws.copies.astype(np.float32).data)
        return {
            "seed": self.seed,
            "global_batch": self._global_batch,
            "shuffle": self._shuffles,
            "last": self.last,
            "weights": weights.hexdigest() if self._draws else None,
        }

    @functools.cached_property
    def _fixed_state(self) -> dict[str, Any]:
        """A loader may ask for the state at every step."""
        data = hashlib.blake2b(self._source.identity.encode(), digest_size=8).hexdigest()
        advice = way_back(self._source.files)[:_MOST_ADVICE]
        return self._settings() | {"data": data, "advice": advice}

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """Returns a few plain values, which are the same on every rank.

        A `DataLoader` takes batches ahead of the training, so give the number of steps that this
        epoch has finished. torchdata's `StatefulDataLoader` needs none.
        """
        done = self.step if step is None else operator.index(step)
        if not 0 <= done <= len(self):
            raise ValueError(f"step must count this epoch's steps, from 0 to {len(self):,}")
        place = {"epoch": self.epoch, "step": done, "live_shards": self._live_shards}
        return place | self._fixed_state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass starts at the state's next step. The world size may differ."""
        if state["data"] != self._fixed_state["data"]:
            raise RecordmillError(
                f"The state is of another version, split or choice of records. {state['advice']}"
            )
        for name in "seed", "global_batch", "shuffle", "last", "weights":
            if state[name] != self._fixed_state[name]:
                raise RecordmillError(
                    f"The state has {name} {state[name]!r}, and this sampler "
                    f"{self._fixed_state[name]!r}. Make it as the first was. The global batch is "
                    "batch_size * world_size."
                )
        self._live_shards = state["live_shards"]
        # StatefulDataLoader passes a state on late, when the loop may have set the next epoch.
        is_over = state["step"] == len(self) and self.epoch == state["epoch"] + 1 and not self.step
        if not is_over:
            self.epoch, self.step, self._resumes = state["epoch"], state["step"], True
