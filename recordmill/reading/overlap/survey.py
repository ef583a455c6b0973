"""One pass over a dataset or split, which keeps what tells its records apart."""

import array
import hashlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.batches import runs_of
from recordmill.errors import InputError, RecordmillError
from recordmill.reading.contents import Contents
from recordmill.reading.described import described_features
from recordmill.reading.keys import key_of
from recordmill.reading.overlap.likeness import OUTLINE_LENGTH, sketched, thumbnail
from recordmill.reading.overlap.pictures import pictures_in
from recordmill.schemas.description import Features
from recordmill.schemas.features import parse_whole
from recordmill.schemas.reading import OverlapConfig

DIGEST = np.dtype("S16")
_BATCH_BYTES = 1 << 20
_BYTES_PER_RECORD = 2000
_AHEAD = 8


class _Sketches(NamedTuple):
    places: NDArray[np.int64]
    sketches: NDArray[Any]
    outlines: NDArray[np.int8]
    blank: int


@dataclass
class Survey:
    name: str
    contents: Contents
    firsts: list[int] = field(default_factory=lambda: [0])
    """The number of each file's first record, and then their count."""
    digests: bytearray = field(default_factory=bytearray)
    keys: dict[str, int] = field(default_factory=dict)
    """The records of each."""
    places: "array.array[int]" = field(default_factory=lambda: array.array("q"))
    """For each sketch, its record's number and its picture's within that."""
    outlines: bytearray = field(default_factory=bytearray)
    blank: int = 0

    @property
    def described(self) -> Features | None:
        return described_features(self.contents.outputs)

    @property
    def pictures(self) -> int:
        return len(self.outlines) // OUTLINE_LENGTH + self.blank


def _digest(payload: bytes) -> bytes:
    """Writers put a record's features in any order."""
    try:
        payload = parse_whole(payload).SerializeToString(deterministic=True)
    except ValueError:
        payload = b"\0" + payload
    return hashlib.sha256(payload).digest()[: DIGEST.itemsize]


def _sketch(
    records: list[tuple[int, bytes]],
    first: int,
    path: str,
    described: Features | None,
    config: OverlapConfig,
) -> _Sketches:
    places, thumbnails, sizes = [], [], []
    for record, payload in records:
        try:
            for at, found in enumerate(pictures_in(payload, described, path, config)):
                pixels = found.pixels()
                thumbnails.append(thumbnail(pixels))
                sizes.append(pixels.shape[:2])
                places.append((first + record, at))
        except InputError as error:
            reason = f"an image in record {record:,}: {error.reject.reason}"
            raise InputError(path, reason, error.reject.remedy) from error
    has_detail, sketches, outlines = sketched(thumbnails, sizes)
    kept = np.array(places, np.int64).reshape(-1, 2)[has_detail]
    return _Sketches(kept, sketches, outlines, len(places) - len(kept))


def _batches(survey: Survey, config: OverlapConfig) -> Iterator[tuple[Any, ...]]:
    for file in survey.contents.files:
        numbered, first = enumerate(file.payloads(config)), survey.firsts[-1]
        for records in runs_of(numbered, lambda e: len(e[1]) + _BYTES_PER_RECORD, _BATCH_BYTES):
            survey.digests += b"".join([_digest(payload) for _, payload in records])
            for record, payload in records if config.key else ():
                key = key_of(payload, config, file.path, record)
                survey.keys[key] = survey.keys.get(key, 0) + 1
            yield records, first, file.path
        survey.firsts.append(len(survey.digests) // DIGEST.itemsize)


def take_survey(
    name: str, contents: Contents, config: OverlapConfig, pool: Executor, spool: IO[bytes]
) -> Survey:
    """Appends its pictures' sketches to `spool`."""
    survey, pending = Survey(name, contents), deque[Future[_Sketches]]()
    described = survey.described

    def enter(most_left: int) -> None:
        while len(pending) > most_left:
            found = pending.popleft().result()
            survey.places.frombytes(found.places.tobytes())
            survey.outlines += found.outlines.tobytes()
            survey.blank += found.blank
            spool.write(found.sketches.tobytes())

    for records, first, path in _batches(survey, config):
        if config.images:
            pending.append(pool.submit(_sketch, records, first, path, described, config))
            enter(_AHEAD)
    enter(0)
    if config.images and survey.firsts[-1] and not survey.pictures:
        where = (
            f"'{config.image_feature}'" if config.image_feature else "any feature but its labels"
        )
        raise RecordmillError(
            f"{name} has no picture in {where}. 'recordmill inspect' lists its features. Name one "
            "with --image_feature, or leave out --images."
        )
    return survey
