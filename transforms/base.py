"""What all transforms share: units flow down a pipeline, and tallies flow to its commit."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.coders.coder_impl import CallbackCoderImpl
from apache_beam.coders.coders import PickleCoder
from apache_beam.coders.typecoders import registry
from apache_beam.metrics.metric import Metrics
from apache_beam.pvalue import PCollection
from apache_beam.typehints.decorators import IOTypeHints

from recordmill.engine.books import Tally
from recordmill.engine.entries import Part
from recordmill.engine.packed import pack, unpack
from recordmill.engine.run import Run
from recordmill.engine.units import Unit
from recordmill.errors import RecordmillError
from recordmill.formats import storage
from recordmill.formats.files import OpenFiles

Units = PCollection[Unit]
Tallies = PCollection[Tally]


class _DeflatingCoder(PickleCoder):
    """Tallies name every input, and a runner holds several copies of all as it gathers them."""

    def _create_impl(self) -> Any:
        return CallbackCoderImpl(pack, unpack)


registry.register_coder(Unit, PickleCoder)
registry.register_coder(Part, PickleCoder)
registry.register_coder(Tally, _DeflatingCoder)


class Transform(beam.PTransform[Any, Any]):
    """A PTransform that can be a dataclass."""

    def __post_init__(self) -> None:
        super().__init__()

    def default_type_hints(self) -> Any:
        """The DoFns carry the types. Beam would misread the annotations of `expand`."""
        return IOTypeHints.empty()


def count(**amounts: int) -> None:
    """For the runner's dashboard. A repeated step may count twice, so nothing relies on these."""
    for name, amount in amounts.items():
        Metrics.counter("recordmill", name).inc(amount)


class RunFn(beam.DoFn):
    """Calls `work`, with the files that it reads kept open from one element to the next."""

    def __init__(self, run: Run, work: Callable[..., Any], stage: str = "") -> None:
        self.run, self.work, self.stage = run, work, stage

    def setup(self) -> None:
        self._files = OpenFiles()

    def teardown(self) -> None:
        self._files.close()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        try:
            with self._files.in_use():
                yield
        except RecordmillError as error:
            # A cluster tells the driver no more than a traceback.
            if not self.run.is_local and storage.stat(self.run.marker):
                self.run.put("failure", (str(error), error.rejects, error.code))
            raise

    @contextlib.contextmanager
    def tallying(self, unit: Unit) -> Iterator[Tally]:
        with self.working():
            yield (tally := Tally(unit.order))
        published = tally.published.values()
        count(
            inputs=tally.inputs + len(published),
            rejects=len(tally.rejects),
            records=sum(file.records for file in published),
            bytes=sum(file.bytes for file in published),
        )
        if self.stage:
            self.run.events.advance(self.stage, unit.size)
