"""What two datasets, or the splits of one, have in common."""

import itertools
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import RecordmillError
from recordmill.reading.contents import Contents
from recordmill.reading.overlap.likeness import OUTLINE_LENGTH, SKETCH, Likeness, compare, nearest
from recordmill.reading.overlap.naming import Record, fetch
from recordmill.reading.overlap.survey import DIGEST, Survey, take_survey
from recordmill.schemas.reading import OverlapConfig

IDENTICAL, SAME_PICTURE, ALIKE = "identical", "same picture", "alike"
_COMPARED_AT_ONCE = 1024


class Place(NamedTuple):
    side: int
    record: int
    picture: int = 0


class Match(NamedTuple):
    """The copy is in the later of two sides."""

    kind: str
    copy: Place
    original: Place


@dataclass
class Overlap:
    sides: list[Survey]
    copies: list[Match]
    lookalikes: list[Match]
    """Pictures that differ a little in places, as neighbouring slices do."""
    shared_keys: dict[str, dict[str, int]]
    """For each value, its records by side."""
    records: dict[tuple[int, int], Record]

    def record(self, place: Place) -> Record:
        return self.records[place[:2]]

    @property
    def is_found(self) -> bool:
        return bool(self.copies or self.shared_keys)


def _sides(config: OverlapConfig) -> list[tuple[str, Contents]]:
    sides = [(path, Contents.of([path], config)) for path in config.paths]
    if len(sides) == 2:
        if sides[0][1].files == sides[1][1].files:
            raise RecordmillError(
                f"{sides[1][0]} is given twice. Name it once to compare its splits."
            )
        return sides
    ((path, contents),) = sides
    splits = contents.splits
    if len(splits) < 2:
        raise RecordmillError(
            f"{path} has no splits to compare: its files' names and folders do not say train, val "
            "or test. Give two paths, with quotes around a glob."
        )
    return [
        (split or "no split", contents.only(each for each in contents.files if each.split == split))
        for split in splits
    ]


def _places(numbers: NDArray[Any], counts: Sequence[int]) -> list[tuple[int, int]]:
    """From numbers that run across the sides, returns each one's side and number there."""
    edges = np.cumsum([0, *counts])
    sides = edges.searchsorted(numbers, "right") - 1
    return list(zip(sides.tolist(), (numbers - edges[sides]).tolist(), strict=True))


def _identical(sides: Sequence[Survey]) -> Iterator[Match]:
    digests = np.concatenate([np.frombuffer(each.digests, DIGEST) for each in sides])
    counts = [each.firsts[-1] for each in sides]
    _, firsts, inverse = np.unique(digests, return_index=True, return_inverse=True)
    side_of = np.repeat(np.arange(len(sides)), counts)
    originals = firsts[inverse]
    copies = np.flatnonzero(side_of[originals] != side_of)
    for copy, original in zip(
        _places(copies, counts), _places(originals[copies], counts), strict=True
    ):
        yield Match(IDENTICAL, Place(*copy), Place(*original))


def _same_pictures(sides: Sequence[Survey], spool: IO[bytes]) -> Iterator[Match]:
    def sketches(numbers: NDArray[Any]) -> NDArray[Any]:
        size, file = SKETCH.itemsize, spool.fileno()
        return np.frombuffer(
            b"".join(os.pread(file, size, at * size) for at in numbers.tolist()), SKETCH
        )

    def places(numbers: NDArray[Any]) -> Iterator[Place]:
        for side, at in _places(numbers, counts):
            yield Place(side, *sides[side].places[2 * at : 2 * at + 2])

    spool.flush()
    counts = [len(each.places) // 2 for each in sides]
    outlines = np.frombuffer(b"".join(each.outlines for each in sides), np.int8)
    outlines = outlines.reshape(-1, OUTLINE_LENGTH)
    for start, stop in itertools.pairwise(itertools.accumulate(counts)):
        found = nearest(outlines[:start], outlines[start:stop])
        candidates = np.flatnonzero(found >= 0)
        for at in range(0, len(candidates), _COMPARED_AT_ONCE):
            some = candidates[at : at + _COMPARED_AT_ONCE]
            verdicts = compare(sketches(some + start), sketches(found[some]))
            for kind, verdict in (SAME_PICTURE, Likeness.SAME), (ALIKE, Likeness.ALIKE):
                own = some[verdicts == verdict]
                pairs = zip(places(own + start), places(found[own]), strict=True)
                yield from (Match(kind, *pair) for pair in pairs)


def _shared_keys(sides: Sequence[Survey]) -> dict[str, dict[str, int]]:
    shared = set[str]()
    for one, other in itertools.combinations(sides, 2):
        shared |= one.keys.keys() & other.keys.keys()
    return {
        key: {each.name: each.keys[key] for each in sides if key in each.keys}
        for key in sorted(shared)
    }


def find_overlap(config: OverlapConfig, threads: int) -> Overlap:
    with ThreadPoolExecutor(threads) as pool, tempfile.TemporaryFile() as spool:
        sides = [take_survey(*each, config, pool, spool) for each in _sides(config)]
        if len(sides) == 2 and (empty := [each.name for each in sides if not each.firsts[-1]]):
            raise RecordmillError(f"{empty[0]} holds no record, so there is nothing to compare.")
        matches = [*_identical(sides), *_same_pictures(sides, spool)]
    # A record is named once, for its strongest match.
    firsts: dict[tuple[int, int], Match] = {}
    for match in sorted(matches, key=lambda each: each.kind == ALIKE):
        firsts.setdefault(match.copy[:2], match)
    matches, wanted = [firsts[key] for key in sorted(firsts)], defaultdict(set)
    for side, record, _ in (place for match in matches for place in match[1:]):
        wanted[side].add(record)
    records = {
        (side, number): record
        for side, numbers in wanted.items()
        for number, record, _ in fetch(sides[side], numbers, config)
    }
    return Overlap(
        sides,
        [each for each in matches if each.kind != ALIKE],
        [each for each in matches if each.kind == ALIKE],
        _shared_keys(sides),
        records,
    )
