"""Grouping bulk data by key in flat memory."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import apache_beam as beam

from recordmill.engine.books import Tally
from recordmill.engine.parts import write_scratch
from recordmill.engine.resume import resumable
from recordmill.engine.run import Run
from recordmill.engine.units import Unit
from recordmill.transforms.base import RunFn, Transform, Units

# Flink sorts whole elements in a fixed buffer, which elements of 10 MB have overflowed.
MAX_ELEMENT_BYTES = 1 << 20

# The source's order, the piece's number there, and the data or its file, offset and size.
_Piece = tuple[int, int, Any]


class _SendData(RunFn):
    def process(self, unit: Unit) -> Iterator[tuple[int, _Piece]]:
        numbers = itertools.count()
        with self.tallying(unit):
            for key, data in self.work(unit, self.run):
                for start in range(0, max(len(data), 1), MAX_ELEMENT_BYTES):
                    yield key, (unit.order, next(numbers), data[start : start + MAX_ELEMENT_BYTES])


class _SendReferences(RunFn):
    def _spill(self, unit: Unit, run: Run, tally: Tally) -> None:
        def pieces() -> Iterator[bytes]:
            for number, (key, data) in enumerate(self.work(unit, run)):
                tally.findings[number] = key, len(data)
                yield data

        tally.parts.append(write_scratch(unit.order, pieces(), run))

    def process(self, unit: Unit) -> Iterator[tuple[int, _Piece]]:
        with self.tallying(unit) as tally:
            resumable(self._spill, self.work.__name__)(unit, self.run, tally)
        offset = 0
        for number, (key, size) in tally.findings.items():
            yield key, (unit.order, number, (tally.parts[0].path, offset, size))
            offset += size


def _as_unit(group: tuple[int, Iterable[_Piece]]) -> Unit:
    return Unit(part=sorted(group[1], key=lambda piece: piece[:2]), order=group[0])


@dataclass
class Regroup(Transform):
    """Units in. Out, a unit for each key that `scatter` yields data for; see `read_pieces`.

    On a cluster the data crosses the runner's own GroupByKey. The local runner would hold it all in
    memory, several times over, so there it waits in scratch files and only references are grouped.
    """

    run: Run
    scatter: Callable[[Unit, Run], Iterable[tuple[int, bytes]]]
    stage: str = ""

    def expand(self, units: Units) -> Units:
        send = _SendReferences if self.run.is_local else _SendData
        regrouped: Units = (
            units
            | "Scatter" >> beam.ParDo(send(self.run, self.scatter, self.stage))
            | beam.GroupByKey()
            | "Units" >> beam.Map(_as_unit)
        )
        return regrouped
