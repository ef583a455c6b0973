"""What all transforms share: tasks flow down a pipeline, and results flow to its commit."""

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

from recordmill.engine.result import Result
from recordmill.engine.run import FAILURE, Run
from recordmill.engine.shards import Written
from recordmill.engine.task import Part, Task
from recordmill.errors import RecordmillError
from recordmill.formats.files import OpenFiles
from recordmill.packed import pack, unpack

Tasks = PCollection[Task[Part]]
Results = PCollection[Result]


class _DeflatingCoder(PickleCoder):
    """Tasks name every input, and a runner holds several copies of them all."""

    def _create_impl(self) -> Any:
        return CallbackCoderImpl(pack, unpack)


registry.register_coder(Task, _DeflatingCoder)
registry.register_coder(Written, PickleCoder)
registry.register_coder(Result, PickleCoder)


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
            if not self.run.is_local and self.run.is_current:
                self.run.save(FAILURE, (str(error), error.rejects, error.code))
            raise

    def advance(self, task: Task) -> None:
        if self.stage:
            self.run.events.advance(self.stage, task.size)
