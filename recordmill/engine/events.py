"""A side channel from the workers of a local run to its driver.

Beam reports metrics only when a run has succeeded, and one worker's error only when the others
have finished. So workers append JSON lines to a file, which the driver follows.
"""

import contextlib
import dataclasses
import json
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from recordmill.errors import RecordmillError, Reject

ProgressCallback = Callable[[str, int, int, str], None]
"""Called with a stage's name, the amount done, the total, and the unit of both."""

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Events:
    """The workers' end. Without a path, as on a cluster, events are dropped."""

    path: str | None = None

    def expect(self, stage: str, total: int, unit: str) -> None:
        self._send({"stage": stage, "total": total, "unit": unit})

    def advance(self, stage: str, amount: int) -> None:
        self._send({"stage": stage, "amount": amount})

    def working_on(self, path: str) -> None:
        self._send({"worker": os.getpid(), "input": path})

    def fail(self, error: RecordmillError) -> None:
        rejects = [dataclasses.astuple(reject) for reject in error.rejects]
        self._send({"error": str(error), "rejects": rejects, "code": error.code})

    def _send(self, event: dict[str, Any]) -> None:
        if self.path:
            # One unbuffered append, so that lines of different workers do not mix.
            with contextlib.suppress(OSError), open(self.path, "ab", buffering=0) as file:
                file.write(json.dumps(event).encode() + b"\n")


def _read_from(path: str, offset: int) -> tuple[list[dict[str, Any]], int]:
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
            rejects = [Reject(*row) for row in event["rejects"]]
            return RecordmillError(event["error"], rejects, event["code"])
    return None


@contextlib.contextmanager
def following(events: Events, callback: ProgressCallback | None) -> Iterator[None]:
    """Passes the workers' progress to `callback`, from another thread, while the block runs."""
    if callback is None or (path := events.path) is None:
        yield
        return
    finished = threading.Event()

    def follow() -> None:
        expected: dict[str, tuple[int, str]] = {}
        done: dict[str, int] = {}
        offset, last_round = 0, False
        while not last_round:
            last_round = finished.wait(_POLL_SECONDS)
            news, offset = _read_from(path, offset)
            for event in news:
                stage = event.get("stage", "")
                if "total" in event:
                    expected[stage] = event["total"], event["unit"]
                elif stage in expected:
                    done[stage] = done.get(stage, 0) + event["amount"]
                    callback(stage, done[stage], *expected[stage])

    thread = threading.Thread(target=follow, name="recordmill-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
