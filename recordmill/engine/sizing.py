"""Shards of a given size. Workers write small parts, and whole parts then fill each file."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from recordmill.dataset.layout import Series, check_count
from recordmill.engine.entries import Part
from recordmill.engine.parts import Batch
from recordmill.formats.tfrecord.framing import Frames
from recordmill.formats.tfrecord.gzip_blocks import GZIP_HEADER, gzip_trailer

_PARTS_PER_SHARD = 16


def _cut(frames: Frames, most: int) -> Iterator[Frames]:
    lasts = np.flatnonzero(np.diff(frames.ends // most)) + 1
    for first, last in itertools.pairwise([0, *lasts.tolist(), len(frames.ends)]):
        yield frames.between(first, last)


def in_small_parts(batches: Iterable[Batch], series: Sequence[Series]) -> Iterator[Batch]:
    """Numbers a unit's parts in place of its shards. An input's records stay together."""
    numbers, held, names = Counter[int](), Counter[int](), None
    for batch in batches:
        most = (series[at := batch.series].size or 0) // _PARTS_PER_SHARD
        for frames in [batch.frames] if batch.names else _cut(batch.frames, most):
            # An input's batches differ when it is copied, but its first record does not.
            coming = int(frames.ends[0 if batch.names else -1])
            if held[at] and held[at] + coming > most and batch.names != names:
                numbers[at], held[at] = numbers[at] + 1, 0
            held[at] += len(frames.data)
            names = batch.names or None
            yield Batch(at, numbers[at], frames, batch.names)


def fill_shards(parts: Iterable[Part], series: Series) -> list[list[Part]]:
    """Only a part that is larger than the size makes a shard that is."""
    room = (series.size or 0) - len(GZIP_HEADER + gzip_trailer(0, 0)) * series.gzip
    shards, held = list[list[Part]](), 0
    for part in sorted(parts, key=lambda each: (each.order, each.shard)):
        if not shards or held + part.stored.size > room:
            shards.append([])
            held = 0
        shards[-1].append(part)
        held += part.stored.size
    check_count(len(shards))
    return shards
