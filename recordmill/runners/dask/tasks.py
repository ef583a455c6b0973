"""What runs on a worker: some groups of elements, through one stage."""

import ctypes
import functools
import pickle
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import distributed
from apache_beam.runners.common import DoFnRunner, Receiver
from apache_beam.transforms.core import Windowing
from apache_beam.transforms.sideinputs import SideInputMap
from apache_beam.transforms.window import GlobalWindows

from recordmill import storage
from recordmill.engine import progress
from recordmill.engine.progress import Event
from recordmill.errors import explain
from recordmill.runners.dask.checks import Terms, problem_with
from recordmill.runners.dask.elements import Packer, Packet, Packets, unpack
from recordmill.runners.dask.stages import Stage, Step, Store
from recordmill.runners.dask.turns import Turns
from recordmill.runners.launcher import KEPT_FREE_BYTES

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3

_TURNS = Turns()
_SECONDS_TO_WAIT_FOR_A_TURN = 5

BUSY = "is still busy with a task of another run. If that task hangs, restart the worker."
Group = tuple[Any, list[Packet]]


class Bundle(NamedTuple):
    number: int
    terms: Terms
    stage: bytes
    groups: list[Group]
    sides: dict[Store, list[Packet]]
    seconds: float
    """After this long it begins no further group."""


class Outcome(NamedTuple):
    groups: int = 0
    """How many of the task's were done."""
    seconds: float = 0
    packed: Packets = []  # noqa: RUF012
    news: list[Event] = []  # noqa: RUF012
    problem: str | None = None
    """Why this worker is unfit."""
    failure: Event | None = None
    traceback: str = ""


class _Cancelled(BaseException):
    """No `Exception`, which would count as an input's reject."""


class _Reporter:
    """Sends a task's progress so far now and then, and ends a task that nobody waits for."""

    def __init__(self, bundle: Bundle) -> None:
        self._task, self._worker = bundle, distributed.get_worker()
        self._state = self._worker.state.tasks[self._worker.get_current_task()]
        self._totals: list[Event] = []
        self._amounts: Counter[str] = Counter()
        self._due = time.monotonic() + bundle.seconds / 4

    def __call__(self, event: Event) -> None:
        self.heed_cancellation()
        if "total" in event:
            self._totals.append(event)
        elif "amount" in event:
            self._amounts[event["stage"]] += event["amount"]
        if time.monotonic() > self._due:
            self._worker.log_event(self._task.terms.run.id, [self._task.number, self.news()])
            self._due = time.monotonic() + self._task.seconds / 4

    def heed_cancellation(self) -> None:
        if self._state.state == "cancelled":
            raise _Cancelled

    def news(self) -> list[Event]:
        amounts = [{"stage": stage, "amount": amount} for stage, amount in self._amounts.items()]
        return self._totals + amounts


class _Readers(Receiver):
    def __init__(self, calls: Sequence[Callable[[Any], object]] = ()) -> None:
        self._calls = calls

    def receive(self, element: Any) -> None:
        for call in self._calls:
            call(element)


def _wired(
    readers: Sequence[Step | Store], bundle: Bundle, packer: Packer, runners: list[DoFnRunner]
) -> _Readers:
    """Adds to `runners` the later steps first."""

    def call_of(reader: Step | Store) -> Callable[[Any], object]:
        if isinstance(reader, Store):
            return lambda element: packer.add(reader, element.value)
        outputs = {tag: _wired(own, bundle, packer, runners) for tag, own in reader.readers.items()}
        sides = [
            SideInputMap(view.kind, view.options, _windowed(unpack(bundle.sides[view.store])))
            for view in reader.views
        ]
        windowing, by_tag = Windowing(GlobalWindows()), defaultdict(_Readers, outputs)
        runners.append(DoFnRunner(reader.fn, reader.args, reader.kwargs, sides, windowing, by_tag))
        return runners[-1].process

    return _Readers(list(map(call_of, readers)))


def _windowed(values: Sequence[Any]) -> list[Any]:
    return list(map(GlobalWindows.windowed_value, values))


def _run_bundle(bundle: Bundle, reporter: _Reporter) -> Outcome:
    stage: Stage = pickle.loads(bundle.stage)
    started, done, runners = time.monotonic(), 0, list[DoFnRunner]()
    with Packer(storage.join(bundle.terms.run.handoffs, "elements")) as packer:
        first = _wired(stage.readers, bundle, packer, runners)
        for runner in runners:
            runner.setup()
            packer.callback(runner.teardown)
            runner.start()
        for key, packets in bundle.groups:
            reporter.heed_cancellation()
            values = [b""] if stage.is_impulse else unpack(packets)
            for element in _windowed([(key, values)] if stage.source.is_keyed else values):
                first.receive(element)
            done += 1
            if time.monotonic() - started > bundle.seconds:
                break
        for runner in reversed(runners):
            runner.finish()
        packed = packer.packed()
    return Outcome(done, time.monotonic() - started, packed, reporter.news())


@functools.cache
def _keep_freed_memory() -> None:
    """Dask's nanny makes glibc map and unmap each array, which doubles the time of NumPy's work."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        for parameter in (_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD):
            mallopt(parameter, KEPT_FREE_BYTES)


def check(terms: Terms) -> str | None:
    try:
        with _TURNS.of(terms.run.id, terms.folder, _SECONDS_TO_WAIT_FOR_A_TURN):
            return problem_with(terms)
    except TimeoutError:
        return BUSY


def run_bundle(bundle: Bundle) -> Outcome:
    """An error comes back as data, since not every exception can be pickled."""
    _keep_freed_memory()
    try:
        with (
            _TURNS.of(bundle.terms.run.id, bundle.terms.folder),
            progress.sent_to(reporter := _Reporter(bundle)),
        ):
            problem = problem_with(bundle.terms)
            if problem:
                return Outcome(problem=problem)
            return _run_bundle(bundle, reporter)
    except _Cancelled:
        # Dask discards it.
        return Outcome()
    except Exception as error:
        return Outcome(
            failure=progress.of_failure(explain(error)), traceback=traceback.format_exc()
        )


def wind_down(run_id: str, seconds: float) -> None:
    _TURNS.end(run_id, seconds)
