"""Grouping bulk data by key in flat memory."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import apache_beam as beam

from recordmill.engine.books import Tally
from recordmill.engine.pieces import ByteRange, make_tables, spill_pieces
from recordmill.engine.resume import resumable
from recordmill.engine.run import Run
from recordmill.engine.units import Unit
from recordmill.transforms.base import RunFn, Transform, Units
from recordmill.transforms.spreading import spread

# Flink sorts whole elements in a fixed buffer, which elements of 10 MB have overflowed.
MAX_ELEMENT_BYTES = 1 << 20

# The source's order, the piece's number there, and the data.
_Piece = tuple[int, int, bytes]


class _SendData(RunFn):
    def process(self, unit: Unit) -> Iterator[tuple[int, _Piece]]:
        numbers = itertools.count()
        with self.tallying(unit):
            for key, data in self.work(unit, self.run):
                for start in range(0, max(len(data), 1), MAX_ELEMENT_BYTES):
                    yield key, (unit.order, next(numbers), data[start : start + MAX_ELEMENT_BYTES])


def _as_unit(group: tuple[int, Iterable[_Piece]]) -> Unit:
    return Unit(part=[data for _, _, data in sorted(group[1])], order=group[0])


class _SendLists(RunFn):
    def _spill(self, unit: Unit, run: Run, tally: Tally) -> None:
        spill_pieces(unit.order, self.work(unit, run), run, tally)

    def process(self, unit: Unit) -> Iterator[tuple[int, tuple[int, ByteRange]]]:
        with self.tallying(unit) as tally:
            resumable(self._spill, self.work.__name__)(unit, self.run, tally)
        for share, (offset, size) in tally.findings.items():
            yield share, (unit.order, (tally.parts[0].path, offset, size))


class _MakeTables(RunFn):
    def process(
        self, group: tuple[int, Iterable[tuple[int, ByteRange]]]
    ) -> Iterator[tuple[int, Unit]]:
        with self.working():
            units = list(self.work([listed for _, listed in sorted(group[1])], self.run))
        yield from ((unit.order, unit) for unit in units)


@dataclass
class Regroup(Transform):
    """Units in. Out, a unit for each key that `scatter` yields data for; see `read_pieces`.

    On Flink and Dataflow the data crosses the runner's own GroupByKey. Elsewhere the driver would
    hold it all in memory, so it waits in scratch files and only references are grouped.
    """

    run: Run
    scatter: Callable[[Unit, Run], Iterable[tuple[int, bytes]]]
    stage: str = ""

    def expand(self, units: Units) -> Units:
        send = _SendLists if self.run.shuffles_in_memory else _SendData
        sent = units | "Scatter" >> beam.ParDo(send(self.run, self.scatter, self.stage))
        groups = sent | beam.GroupByKey()
        regrouped: Units = (
            spread(groups | "Tables" >> beam.ParDo(_MakeTables(self.run, make_tables)), self.run)
            if self.run.shuffles_in_memory
            else groups | "Units" >> beam.Map(_as_unit)
        )
        return regrouped
