"""Which split a record goes to. Records with one key, or with the same bytes, stay together."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.engine.assignment import by_sizes
from recordmill.formats.tfrecord.framing import Frames
from recordmill.reading.keys import key_of
from recordmill.schemas.repack import RepackConfig

# With more, chance alone comes within a fraction of a percent of the ratios.
MOST_GROUPS = 100_000


def digests(items: Iterable[bytes], seed: int) -> NDArray[np.uint64]:
    """Returns 128 bits for each, as two numbers."""
    salted, found = hashlib.sha256(b"%d:" % seed), []
    for item in items:
        (digest := salted.copy()).update(item)
        found.append(digest.digest())
    return np.frombuffer(b"".join(found), "<u8").reshape(-1, 4)[:, :2]


def group_numbers(
    frames: Frames, config: RepackConfig, path: str, first: int
) -> NDArray[np.uint64]:
    keys = (key_of(each, config, path, at) for at, each in enumerate(frames.payloads(), first))
    return digests(map(str.encode, keys) if config.key else frames.payloads(), config.seed)[:, 0]


class Division(NamedTuple):
    """Groups from each edge on are in one series."""

    edges: NDArray[np.uint64]
    series: NDArray[np.uint8]
    groups: list[int] | None = None
    """How many each series has, if they were counted."""

    def series_of(self, numbers: NDArray[np.uint64]) -> NDArray[np.uint8]:
        return self.series[self.edges.searchsorted(numbers, "right") - 1]


def divide(censuses: Iterable[Counter[int] | None], config: RepackConfig) -> Division:
    sizes = Counter[int]()
    for census in censuses:
        sizes.update(census or ())
        if census is None or len(sizes) > MOST_GROUPS:
            shares = [config.shares[split] for split in config.splits]
            edges = [int(each * 2**64) for each in itertools.accumulate([0, *shares[:-1]])]
            return Division(np.array(edges, np.uint64), np.arange(len(edges), dtype=np.uint8))
    numbers, names = sorted(sizes), list(config.shares)
    counts = [1 if config.drop_duplicates and not config.key else sizes[each] for each in numbers]
    chosen = by_sizes(counts, list(config.shares.values()))
    series = np.array([config.splits.index(names[each]) for each in chosen], np.uint8)
    groups = np.bincount(series, minlength=len(config.splits)).tolist()
    return Division(np.array(numbers, np.uint64), series, groups)
