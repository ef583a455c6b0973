"""Giving all workers some of the units that one has made."""

import uuid
from collections.abc import Iterable, Iterator

import apache_beam as beam
from apache_beam.pvalue import PCollection

from recordmill.engine.run import Run
from recordmill.engine.units import Unit
from recordmill.transforms.base import Units


class _Queue(beam.DoFn):
    """Leaves the units in a folder, and yields a ticket to it for each worker."""

    def __init__(self, run: Run, folder: str) -> None:
        self.run, self.folder = run, folder

    def start_bundle(self) -> None:
        self._tickets = iter(range(self.run.local_workers))

    def process(self, keyed: tuple[int, Unit]) -> Iterator[tuple[int, str]]:
        self.run.put(f"{self.folder}/{keyed[0]}", keyed[1])
        yield from ((ticket, self.folder) for ticket in self._tickets)


def _from_the_queue(group: tuple[int, Iterable[str]], run: Run) -> Iterator[Unit]:
    yield from run.take_each(next(iter(group[1])))


def _units(group: tuple[int, Iterable[Unit]]) -> Iterable[Unit]:
    return group[1]


def spread(units: PCollection[tuple[int, Unit]], run: Run) -> Units:
    """Each unit must have a key of its own.

    The local runner deals keys out beforehand, and a worker that finishes early would idle. So
    there each takes the next unit from a queue, whenever the steps that follow have done the last.
    """
    if run.local_workers > 1:
        tickets = units | "Queue" >> beam.ParDo(_Queue(run, uuid.uuid4().hex))
        take = beam.FlatMap(_from_the_queue, run)
    else:
        tickets, take = units, beam.FlatMap(_units)
    dealt: Units = tickets | "Spread" >> beam.GroupByKey() | "Units" >> take
    return dealt
