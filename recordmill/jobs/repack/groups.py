"""Which split a record goes to. Records with one key, or with the same bytes, stay together."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.engine.assignment import by_sizes
from recordmill.formats.tfrecord.framing import Frames
from recordmill.jobs.repack.sources import Sources
from recordmill.reading.keys import key_of
from recordmill.schemas.reading import NamesAKey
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
    frames: Frames, naming: NamesAKey, seed: int, path: str, first: int
) -> NDArray[np.uint64]:
    keys = (key_of(each, naming, path, at) for at, each in enumerate(frames.payloads(), first))
    return digests(map(str.encode, keys) if naming.key else frames.payloads(), seed)[:, 0]


class Division(NamedTuple):
    """Groups from each edge on are in one series."""

    edges: NDArray[np.uint64]
    series: NDArray[np.uint8]
    groups: list[int] | None = None
    """How many each series has, if they were counted."""

    def series_of(self, numbers: NDArray[np.uint64]) -> NDArray[np.uint8]:
        return self.series[self.edges.searchsorted(numbers, "right") - 1]


def _sizes(censuses: Iterable[Counter[int] | None]) -> Counter[int] | None:
    """Returns None if there are too many to count."""
    sizes = Counter[int]()
    for census in censuses:
        sizes.update(census or ())
        if census is None or len(sizes) > MOST_GROUPS:
            return None
    return sizes


def _by_chance(config: RepackConfig) -> Division:
    shares = [config.shares[split] for split in config.splits]
    edges = [int(each * 2**64) for each in itertools.accumulate([0, *shares[:-1]])]
    return Division(np.array(edges, np.uint64), np.arange(len(edges), dtype=np.uint8))


def _by_size(sizes: Mapping[int, int], config: RepackConfig) -> Division:
    numbers, names = sorted(sizes), list(config.shares)
    chosen = by_sizes([sizes[each] for each in numbers], list(config.shares.values()))
    series = np.array([config.splits.index(names[each]) for each in chosen], np.uint8)
    groups = np.bincount(series, minlength=len(config.splits)).tolist()
    return Division(np.array(numbers, np.uint64), series, groups)


def _of_groups(
    sizes: Counter[int] | None, groups: Mapping[str, str], config: RepackConfig
) -> Division:
    """Divides the groups, and gives each source the series of its group."""

    def numbered(names: Iterable[str]) -> list[int]:
        return list(digests(map(str.encode, names), config.seed)[:, 0].tolist())

    group_of = dict(zip(numbered(groups), numbered(groups.values()), strict=True))
    # Sources that are too many to count are taken to be of one size.
    sizes = sizes or Counter(group_of.keys())
    group_sizes = Counter[int]()
    for source, size in sizes.items():
        group_sizes[group_of.setdefault(source, source)] += size
    is_few = len(group_sizes) <= MOST_GROUPS
    division = _by_size(group_sizes, config) if is_few else _by_chance(config)
    sources = sorted(sizes)
    series = division.series_of(np.array([group_of[each] for each in sources], np.uint64))
    return Division(np.array(sources, np.uint64), series, division.groups)


def divide(
    censuses: Iterable[Counter[int] | None], sources: Sources, config: RepackConfig
) -> Division:
    sizes = _sizes(censuses)
    if sources.groups:
        return _of_groups(sizes, sources.groups, config)
    if sizes is None:
        return _by_chance(config)
    if config.drop_duplicates and not sources.key:
        return _by_size(dict.fromkeys(sizes, 1), config)
    return _by_size(sizes, config)
