"""Bulk data that is regrouped by key through scratch files.

Each source may have a piece for each key, so even a list of the pieces grows with the square of
the units. It is kept in the files too: a source ends in a list for each of a few shares of the
keys, and a worker turns one share's lists into a table for each key.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.engine.books import Tally
from recordmill.engine.parts import write_scratch
from recordmill.engine.run import Run
from recordmill.engine.units import Unit
from recordmill.formats import storage
from recordmill.formats.files import map_inputs

_SHARES = 16
_PIECE = np.dtype([("key", "<i8"), ("source", "<i4"), ("size", "<u4"), ("offset", "<i8")])

ByteRange = tuple[str, int, int]
"""A path, an offset and a size."""


class Table(NamedTuple):
    """Where one key's pieces are listed."""

    sources: ByteRange
    rows: ByteRange


def spill_pieces(order: int, pieces: Iterable[tuple[int, bytes]], run: Run, tally: Tally) -> None:
    """Writes one source's file. Its findings are, by share, the offset and size of a list."""

    def contents() -> Iterator[bytes]:
        rows, offset = [], 0
        for key, data in pieces:
            rows.append((key, 0, len(data), offset))
            offset += len(data)
            yield data
        listed = np.array(rows, _PIECE)
        shares = (listed["key"] ^ listed["key"] >> 32) % _SHARES
        for share in np.unique(shares).tolist():
            yield (own := listed[shares == share].tobytes())
            tally.findings[share] = offset, len(own)
            offset += len(own)

    tally.parts.append(write_scratch(order, contents(), run))


def _read_all(ranges: Sequence[ByteRange]) -> list[bytes]:
    is_remote = bool(ranges) and storage.is_url(ranges[0][0])
    return map_inputs(lambda each: storage.read_bytes(*each), ranges, is_remote=is_remote)


def make_tables(lists: Sequence[ByteRange], run: Run) -> Iterator[Unit]:
    """From one share's lists, in the order of their sources, yields a unit for each key."""
    rows = np.frombuffer(bytearray().join(_read_all(lists)), _PIECE)
    rows["source"] = np.repeat(
        np.arange(len(lists)), [each[2] // _PIECE.itemsize for each in lists]
    )
    rows = rows[rows["key"].argsort(kind="stable")]
    names = json.dumps([storage.split(each[0])[1] for each in lists]).encode()
    path = write_scratch(0, [names, rows.tobytes()], run).path
    keys, counts = np.unique(rows["key"], return_counts=True)
    offset = len(names)
    for key, size in zip(keys.tolist(), (counts * _PIECE.itemsize).tolist(), strict=True):
        yield Unit(part=Table((path, 0, len(names)), (path, offset, size)), order=key)
        offset += size


def read_pieces(unit: Unit) -> bytearray:
    """Returns the data that `Regroup` sent to a unit, in the order of its sources."""
    if not isinstance(table := unit.part, Table):
        return bytearray().join(unit.part)
    folder = storage.split(table.rows[0])[0]
    names = json.loads(storage.read_bytes(*table.sources))
    rows = np.frombuffer(storage.read_bytes(*table.rows), _PIECE).tolist()
    ranges = [
        (storage.join(folder, names[source]), offset, size) for _, source, size, offset in rows
    ]
    joined, step = bytearray(), 4 * storage.PARALLEL_REQUESTS if storage.is_url(folder) else 1
    for start in range(0, len(ranges), step):
        joined += b"".join(_read_all(ranges[start : start + step]))
    return joined


def pieces_by_key(keys: NDArray[Any], rows: NDArray[Any]) -> Iterator[tuple[int, bytes]]:
    """Yields each key with its rows, in their order, as a scatter does."""
    order = keys.argsort(kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    for key, own in zip(distinct.tolist(), np.split(rows[order], starts[1:]), strict=False):
        yield key, own.tobytes()
