"""A side channel from the workers to the driver.

Beam reports metrics only when a run has succeeded, and one worker's error only when the others
have finished. So local workers append JSON lines to a file, which the driver follows, and on Dask
each task listens to its own.
"""

import contextlib
import dataclasses
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from recordmill.errors import RecordmillError, Reject, UsageError

ProgressCallback = Callable[[str, int, int, str], None]
"""Called with a stage's name, the amount done, the total, and the unit of both."""

Event = dict[str, Any]

_LOG = logging.getLogger(__name__)
_POLL_SECONDS = 0.1
_listener = ContextVar[Callable[[Event], None] | None]("listener", default=None)


@contextlib.contextmanager
def sent_to(listener: Callable[[Event], None]) -> Iterator[None]:
    """Passes on this thread's events."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextlib.contextmanager
def timed(step: str) -> Iterator[None]:
    """Logs how long one of the driver's own steps takes."""
    started = time.monotonic()
    yield
    _LOG.info("%s took the driver %.3f s", step, time.monotonic() - started)


def of_failure(error: RecordmillError) -> Event:
    rejects = [dataclasses.astuple(reject) for reject in error.rejects]
    return {"error": str(error), "rejects": rejects, "code": error.code}


def failure_of(event: Event) -> RecordmillError:
    kind = UsageError if event["code"] == UsageError.code else RecordmillError
    return kind(event["error"], [Reject(*row) for row in event["rejects"]], event["code"])


@dataclass(frozen=True)
class Events:
    """The workers' end. Without a path or a listener, as on Flink, events are dropped."""

    path: str | None = None

    def expect(self, stage: str, total: int, unit: str) -> None:
        self._send({"stage": stage, "total": total, "unit": unit})

    def advance(self, stage: str, amount: int) -> None:
        self._send({"stage": stage, "amount": amount})

    def working_on(self, path: str) -> None:
        self._send({"worker": os.getpid(), "input": path})

    def fail(self, error: RecordmillError) -> None:
        self._send(of_failure(error))

    def _send(self, event: Event) -> None:
        listener = _listener.get()
        if listener:
            listener(event)
        elif self.path:
            # One unbuffered append, so that lines of different workers do not mix.
            with contextlib.suppress(OSError), open(self.path, "ab", buffering=0) as file:
                file.write(json.dumps(event).encode() + b"\n")


def _read_from(path: str, offset: int) -> tuple[list[Event], int]:
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            lines = file.read().split(b"\n")[:-1]
    except FileNotFoundError:
        return [], offset
    events = []
    for line in lines:
        # A full disk cuts lines short.
        with contextlib.suppress(ValueError):
            events.append(json.loads(line))
    return events, offset + sum(len(line) + 1 for line in lines)


def last_inputs(events: Events) -> list[str]:
    news = _read_from(events.path, 0)[0] if events.path else ()
    return sorted({each["worker"]: each["input"] for each in news if "input" in each}.values())


def first_failure(events: Events) -> RecordmillError | None:
    for event in _read_from(events.path, 0)[0] if events.path else ():
        if "error" in event:
            return failure_of(event)
    return None


class Meter:
    """Adds up each stage's progress."""

    def __init__(self, callback: ProgressCallback) -> None:
        self._callback = callback
        self._expected: dict[str, tuple[int, str]] = {}
        self._done: dict[str, int] = {}

    def take(self, event: Event) -> None:
        stage = event.get("stage", "")
        if "total" in event:
            self._expected[stage] = event["total"], event["unit"]
        elif stage in self._expected:
            self._done[stage] = self._done.get(stage, 0) + event["amount"]
            self._callback(stage, self._done[stage], *self._expected[stage])


@contextlib.contextmanager
def following(events: Events, callback: ProgressCallback | None) -> Iterator[None]:
    """Passes the workers' progress to `callback`, from another thread, while the block runs."""
    if callback is None or (path := events.path) is None:
        yield
        return
    finished = threading.Event()

    def follow() -> None:
        meter, offset, last_round = Meter(callback), 0, False
        while not last_round:
            last_round = finished.wait(_POLL_SECONDS)
            news, offset = _read_from(path, offset)
            for event in news:
                meter.take(event)

    thread = threading.Thread(target=follow, name="recordmill-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
