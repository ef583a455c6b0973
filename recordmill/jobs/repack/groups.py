"""Which split a record goes to. Records with one key, or with the same bytes, stay together."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import RecordmillError
from recordmill.formats.tfrecord.framing import Frames
from recordmill.inputs.splits.assignment import by_shortage, by_sizes
from recordmill.jobs.repack.sources import Sources
from recordmill.reading.keys import key_of
from recordmill.schemas.reading import NamesAKey
from recordmill.schemas.repack import RepackConfig

# With more, chance alone comes within a fraction of a percent of the ratios.
MOST_GROUPS = 100_000
DRAW_ANEW = "To draw new splits, on which no earlier model may be tested, pass --split_mode exact."


def digests(items: Iterable[bytes], seed: int) -> NDArray[np.uint64]:
    """Returns 128 bits for each, as two numbers."""
    salted, found = hashlib.sha256(b"%d:" % seed), []
    for item in items:
        digest = salted.copy()
        digest.update(item)
        found.append(digest.digest())
    return np.frombuffer(b"".join(found), "<u8").reshape(-1, 4)[:, :2]


def group_numbers(
    frames: Frames, naming: NamesAKey, seed: int, path: str, first: int
) -> NDArray[np.uint64]:
    keys = (key_of(each, naming, path, at) for at, each in enumerate(frames.payloads(), first))
    return digests(map(str.encode, keys) if naming.key else frames.payloads(), seed)[:, 0]


def numbers_of(names: Iterable[str], seed: int) -> list[int]:
    return list(digests(map(str.encode, names), seed)[:, 0].tolist())


@dataclass
class Placement:
    """The series of every source that a dataset has ever had, in bounded memory.

    Sources are listed, by their numbers, while they are few. Once they are too many, the list
    stays as it is, and each other source is where its number puts it.
    """

    sources: dict[int, int] = field(default_factory=dict)
    groups: dict[int, int] = field(default_factory=dict)
    """For inputs that were built with groups, whose sources are always listed."""
    has_unlisted: bool = False


class Division(NamedTuple):
    """A placement as workers use it."""

    listed: NDArray[np.uint64]
    """The numbers of the listed sources, in ascending order."""
    series: NDArray[np.uint8]
    edges: NDArray[np.uint64]
    """The number at which each series but the first begins, for all others."""
    groups: list[int] | None = None
    """How many each series has, if they were counted."""

    @classmethod
    def of(cls, placement: Placement, config: RepackConfig) -> "Division":
        shares = [config.shares[split] for split in config.splits]
        edges = [int(each * 2**64) for each in itertools.accumulate(shares[:-1])]
        listed = sorted(placement.sources)
        series = [placement.sources[number] for number in listed]
        return cls(
            np.array(listed, np.uint64), np.array(series, np.uint8), np.array(edges, np.uint64)
        )

    def series_of(self, numbers: NDArray[np.uint64]) -> NDArray[np.uint8]:
        by_chance = self.edges.searchsorted(numbers, "right").astype(np.uint8)
        if not len(self.listed):
            return by_chance
        places = np.minimum(self.listed.searchsorted(numbers), len(self.listed) - 1)
        return np.where(self.listed[places] == numbers, self.series[places], by_chance)


def by_chance(numbers: Sequence[int], config: RepackConfig) -> list[int]:
    return list(Division.of(Placement(), config).series_of(np.array(numbers, np.uint64)).tolist())


def _sizes(counted: Iterable[Counter[int] | None]) -> Counter[int] | None:
    """Returns None if there are too many to count."""
    sizes = Counter[int]()
    for counts in counted:
        sizes.update(counts or ())
        if counts is None or len(sizes) > MOST_GROUPS:
            return None
    return sizes


def _placed(
    sizes: Mapping[int, int], kept: Mapping[int, int], config: RepackConfig
) -> dict[int, int]:
    """Returns the series of each group. New ones go where the ratios are met best."""
    new = sorted(sizes.keys() - kept.keys())
    placed = {number: kept[number] for number in sizes if number in kept}
    if len(sizes) > MOST_GROUPS:
        return placed | dict(zip(new, by_chance(new, config), strict=True))
    names, shares = list(config.shares), list(config.shares.values())
    if placed or config.folds:
        records = {name: Counter[str]() for name in names}
        splits = config.splits
        for number, series in placed.items():
            records[splits[series]][""] += sizes[number]
        chosen = by_shortage([{"": sizes[each]} for each in new], list(records.values()), shares)
    else:
        chosen = by_sizes([sizes[each] for each in new], shares)
    series_by_name = {name: series for series, name in enumerate(config.splits)}
    return placed | {
        number: series_by_name[names[at]] for number, at in zip(new, chosen, strict=True)
    }


def _place_groups(
    sizes: Counter[int] | None,
    groups: Mapping[str, str],
    placement: Placement,
    config: RepackConfig,
) -> dict[int, int]:
    """Gives each source the series of its group, and returns those of the groups."""
    group_numbers = numbers_of(groups.values(), config.seed)
    group_of = dict(zip(numbers_of(groups, config.seed), group_numbers, strict=True))
    if sizes is None:
        # Sources that are too many to count are taken to be of one size.
        sizes = Counter(group_of.keys())
        placement.has_unlisted = True
    elif placement.has_unlisted:
        # Such as those of a dataset without groups that was merged in.
        unlisted = list(sizes.keys() - group_of.keys() - placement.sources.keys())
        placement.sources.update(zip(unlisted, by_chance(unlisted, config), strict=True))
    group_sizes, kept = Counter[int](), dict[int, int]()
    for source, size in sizes.items():
        group = group_of.setdefault(source, source)
        group_sizes[group] += size
        series = placement.sources.get(source)
        if series is not None and kept.setdefault(group, series) != series:
            name = list(groups.values())[group_numbers.index(group)].replace("\0", ", ")
            raise RecordmillError(
                f"{config.output}: the group {name} now has records of both "
                f"{config.splits[kept[group]]} and {config.splits[series]}. {DRAW_ANEW}",
                code="split_conflict",
            )
    placed = _placed(group_sizes, placement.groups | kept, config)
    placement.groups.update(placed)
    placement.sources.update({source: placed[group_of[source]] for source in sizes})
    return placed


def divide(
    counted: Iterable[Counter[int] | None],
    sources: Sources,
    placement: Placement,
    config: RepackConfig,
) -> Division:
    """Adds the new sources to the last run's placement, and moves none of the others."""
    sizes = _sizes(counted)
    if sources.groups:
        if placement.has_unlisted and not placement.groups:
            raise RecordmillError(
                f"{config.output} was split without groups, and its inputs have groups now. "
                + DRAW_ANEW,
                code="split_conflict",
            )
        series = list(_place_groups(sizes, sources.groups, placement, config).values())
    elif sizes is None:
        placement.has_unlisted = True
        return Division.of(placement, config)
    elif placement.has_unlisted or len(placement.sources.keys() | sizes.keys()) > MOST_GROUPS:
        placement.has_unlisted = True
        series = Division.of(placement, config).series_of(np.array(list(sizes), np.uint64)).tolist()
    else:
        if config.drop_duplicates and not sources.key:
            sizes = Counter(sizes.keys())
        placed = _placed(sizes, placement.sources, config)
        placement.sources.update(placed)
        series = list(placed.values())
    counts = np.bincount(series, minlength=len(config.splits)).tolist()
    return Division.of(placement, config)._replace(groups=counts)
