"""Having a user's converter run in a process of its own, so that its death is only a reject."""

import signal
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from recordmill.engine.chunks import Batch
from recordmill.engine.convert import one_by_one
from recordmill.engine.plan import Plan
from recordmill.engine.result import Entry, Result
from recordmill.engine.run import Run
from recordmill.engine.task import Task
from recordmill.errors import InputError, RecordmillError
from recordmill.inputs.input import Input
from recordmill.inputs.listing import TRIED_AGAIN
from recordmill.jobs.build.child import RESTART_THE_CLOCK, Done, Load, Request, serve
from recordmill.jobs.build.dependencies import Checker, Dependency, encode
from recordmill.jobs.build.functions import FunctionCode
from recordmill.jobs.build.samples import Sample
from recordmill.jobs.build.sources import SourceCode
from recordmill.jobs.build.trials import Trial
from recordmill.runners import isolation

# With all that `make_job` needs, so that none of it counts as the converter's imports.
_PRELOADED = "recordmill.pipelines.build"
_MOST_SHARED_CHARACTERS = 16_000
_LEAST_SECONDS_TO_LOAD = 600

Convert = Callable[[Sample, Any], Any]
Code = SourceCode | FunctionCode | Convert


class _Stopped(Exception):
    """The converter's process is gone. It holds what happened, and a remedy."""


def _death(status: int | None) -> _Stopped:
    if status == -signal.SIGKILL:
        return _Stopped(
            "was killed (SIGKILL), as the system does when memory runs out",
            "Run fewer workers with --direct_num_workers, or free some memory.",
        )
    remedy = "Mend the input or the converter; --verbose shows its output."
    if status is None:
        return _Stopped("lost its process", remedy)
    if status < 0:
        return _Stopped(f"crashed with signal {-status} ({signal.strsignal(-status)})", remedy)
    return _Stopped(f"ended its process with exit status {status}", remedy)


class _Process:
    """Has the converter loaded, and converts for one thread at a time."""

    def __init__(self, plan: Plan[Any]) -> None:
        converter, config = plan.context, plan.config
        self._process = isolation.IsolatedProcess(_PRELOADED, serve)
        self._limit = config.max_seconds
        self._seconds_left = max(self._limit, _LEAST_SECONDS_TO_LOAD)
        self.shared: set[Dependency] = set()
        self.shared_text: str | None = encode([])
        """For each entry. None if it is too long for that."""
        self.send(Load(cloudpickle.dumps((converter.code, config)), converter.inputs_folder))
        name = getattr(config, "convert", None) or f"of the {config.job} job"
        try:
            problem = self.receive().result
        except _Stopped as stopped:
            what, remedy = stopped.args
            message = f"The converter {name} {what} while it was loaded. {remedy}"
            raise RecordmillError(message) from None
        if problem:
            self.end()
            raise RecordmillError(
                f"The converter {name} cannot be used: {problem}. It must take one argument, the "
                "sample, and every worker needs what it imports."
            )

    def send(self, request: Load | Request) -> None:
        self._process.send(request)

    def receive(self) -> Any:
        """Returns payloads or a `Done`. Only the time that is spent waiting here counts."""
        started = time.monotonic()
        try:
            message = self._process.channel.receive(self._seconds_left)
        except EOFError:
            raise _death(self._process.end()) from None
        except TimeoutError:
            self.end()
            what = f"was stopped after {self._limit:,g} seconds"
            raise _Stopped(what, "Raise --max_seconds if it needs longer.") from None
        self._seconds_left -= time.monotonic() - started
        if isinstance(message, Done):
            self._seconds_left = self._limit
            self._add_shared(message.shared)
        elif message == RESTART_THE_CLOCK:
            self._seconds_left = self._limit
            return []
        return message

    def _add_shared(self, dependencies: Sequence[Dependency]) -> None:
        self.shared.update(dependencies)
        if dependencies and self.shared_text is not None:
            text = encode(self.shared)
            self.shared_text = text if len(text) <= _MOST_SHARED_CHARACTERS else None

    def end(self) -> None:
        self._process.end()


class _Idle(list[_Process]):
    """The processes that wait for work. They end when no plan of their run is held any more."""


_idle_by_run = weakref.WeakValueDictionary[str, _Idle]()
_IDLE_LOCK = threading.Lock()


@dataclass
class Converter:
    """A plan's context."""

    code: Code
    inputs_folder: str
    """Empty if it is in an object store."""
    checker: Checker
    last_shared_changed: bool
    """Whether what all inputs of the last dataset depend on has changed, or is unknown."""
    run_key: str = field(default_factory=lambda: uuid.uuid4().hex)
    _idle: _Idle | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": None}

    def _idle_processes(self) -> _Idle:
        """A worker has several copies of a run's plan, and loads the converter once for all."""
        self._idle = _idle_by_run.setdefault(self.run_key, _Idle())
        return self._idle

    def take_process(self, plan: Plan[Any]) -> _Process:
        with _IDLE_LOCK:
            if self._idle_processes():
                return self._idle_processes().pop()
        return _Process(plan)

    def give_back(self, process: _Process) -> None:
        with _IDLE_LOCK:
            self._idle_processes().append(process)


def _interned(stats: dict[str, Any]) -> dict[str, Any]:
    """Unpickled keys would be new texts in each of a million entries."""
    return {
        sys.intern(key): _interned(value) if isinstance(value, dict) else value
        for key, value in stats.items()
    }


class Answers:
    """Sends all of a request's inputs ahead, since asking for each would slow small ones down."""

    def __init__(self, request: Request, plan: Plan[Any]) -> None:
        self._request, self._plan = request, plan
        self._places = {each.name: place for place, each in enumerate(request.inputs)}
        self._process: _Process | None = None
        self._next_place: int | None = None
        """None while an input is being received."""
        self.shared: set[Dependency] = set()

    def messages(self, each: Input) -> Iterator[Any]:
        """Yields an input's lists of payloads, and last its `Done`."""
        place = self._places[each.name]
        if self._process is None or place != self._next_place:
            self.close()
            self._process = self._plan.context.take_process(self._plan)
            self._process.send(self._request._replace(inputs=self._request.inputs[place:]))
        self._next_place = None
        try:
            message = self._process.receive()
            while not isinstance(message, Done):
                yield message
                message = self._process.receive()
        except _Stopped as stopped:
            what, remedy = stopped.args
            raise InputError(
                each.path, f"the converter {what}.", f"{remedy} {TRIED_AGAIN}"
            ) from None
        self._next_place = place + 1
        if isinstance(message.result, RecordmillError):
            raise message.result
        yield message

    def payloads(self, each: Input, _: Plan[Any], entry: Entry) -> Iterator[bytes]:
        for message in self.messages(each):
            yield from message.payloads if isinstance(message, Done) else message
        assert self._process
        entry.warnings, entry.stats, images = message.result
        entry.images = sys.intern(images)
        entry.stats = _interned(entry.stats)
        entry.stats["shared"] = self._process.shared_text

    def enter_shared(self, result: Result) -> None:
        """The result's stats get, as their keys, what all of these inputs may depend on."""
        result.stats |= dict.fromkeys(encode([each]) for each in self.shared)

    def close(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        self.shared |= process.shared
        if self._next_place == len(self._request.inputs):
            self._plan.context.give_back(process)
        else:
            process.end()


def prepare_processes() -> None:
    isolation.start_server(_PRELOADED)


def load_converter(plan: Plan[Any]) -> None:
    plan.context.give_back(plan.context.take_process(plan))


def try_on(each: Input, plan: Plan[Any]) -> Trial:
    results = Answers(Request([each], None, None), plan)
    try:
        *_, done = results.messages(each)
    finally:
        results.close()
    trial: Trial = done.result
    return trial


def convert_samples(task: Task, run: Run, result: Result) -> Iterator[Batch]:
    results = Answers(Request(task.inputs, run.plan.features or {}, run.temp_folder), run.plan)
    try:
        yield from one_by_one(results.payloads)(task, run, result)
    finally:
        results.close()
    results.enter_shared(result)
