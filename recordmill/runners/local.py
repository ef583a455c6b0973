"""The local runner: Beam's FnApiRunner, offline, with worker processes that we own.

Beam's own local modes fall short. DirectRunner downloads a binary. FnApiRunner starts workers
through an unquoted shell command and without options, waits for ever on a dead one, lets them
outlive the driver, and listens on all interfaces. This module and `worker`
build on Beam's internals; tests/test_local_runner.py holds a canary for each point.
"""

import contextlib
import os
import signal
import sys
import tempfile
import threading
import urllib.parse
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import apache_beam as beam
import grpc
from apache_beam.options.pipeline_options import DirectOptions
from apache_beam.runners.portability.fn_api_runner import worker_handlers
from apache_beam.runners.portability.fn_api_runner.fn_runner import FnApiRunner
from apache_beam.transforms import environments

from recordmill.engine.progress import Events, first_failure, last_inputs
from recordmill.errors import RecordmillError, some_of
from recordmill.runners.launcher import Launcher, WorkerRequest

_URN = "recordmill:env:process:v1"
_WATCH_SECONDS = 0.05
# A socket's whole path must fit in about a hundred bytes.
_LONGEST_SOCKET_FOLDER = 70
_POOLS: dict[bytes, "_WorkerPool"] = {}


class _WorkerPool:
    """Starts the workers of one run, and stops them all as soon as one ends."""

    def __init__(self, launcher: Launcher, events: Events, beam_args: Sequence[str]) -> None:
        self.launcher = launcher
        self.finishing = False
        self.failure: RecordmillError | None = None
        self._events = events
        self._beam_args = list(beam_args)
        self._handlers: list[Any] = []
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="recordmill-watchdog", daemon=True).start()

    def start(self, handler: "_Handler") -> None:
        self._handlers.append(handler)
        request = WorkerRequest(
            handler.control_address, handler.worker_id, self._events.path, self._beam_args
        )
        self.launcher.start_worker(request)

    def close(self) -> None:
        self.finishing = True
        self._closed.set()
        self.launcher.stop()

    def _watch(self) -> None:
        while not self._closed.wait(_WATCH_SECONDS):
            status = self.launcher.status()
            if status is not None and not self.failure and not self.finishing:
                self.failure = first_failure(self._events) or _describe_death(status, self._events)
            # Every round, since the runner may have sent a request after the last one.
            for handler in self._handlers if self.failure else ():
                with contextlib.suppress(RuntimeError):
                    handler.control_conn.abort(self.failure)
                # The runner waits for data without looking at an aborted request, and a worker
                # that died before it opened its data channel leaves no broken stream to notice.
                handler.data_conn._closed = True


def _describe_death(status: int, events: Events) -> RecordmillError:
    cause = f"signal {-status}" if status < 0 else f"exit status {status}"
    message = f"A worker died with {cause}. Run with --verbose to see its output."
    if status == -signal.SIGKILL:
        message = (
            "A worker was killed (SIGKILL), as the system does when memory runs out. "
            "Run fewer workers with --direct_num_workers, or free some memory."
        )
    inputs = some_of(last_inputs(events), 16)
    return RecordmillError(
        message + (f" The workers' last inputs: {inputs}." if inputs else ""), code="worker_died"
    )


class _Environment(environments.Environment):
    def __init__(self, pool_key: bytes) -> None:
        super().__init__(capabilities=environments.python_sdk_capabilities())
        self._pool_key = pool_key

    def to_runner_api_parameter(self, context: Any) -> tuple[str, bytes]:
        return _URN, self._pool_key


class _Handler(worker_handlers.GrpcWorkerHandler):
    def __init__(self, pool_key: bytes, state: Any, provision_info: Any, server: Any) -> None:
        super().__init__(state, provision_info, server)
        self._pool = _POOLS[pool_key]

    def port_from_worker(self, port: Any) -> str:
        return str(port)

    def start_worker(self) -> None:
        self._pool.start(self)

    def close(self) -> None:
        self._pool.finishing = True
        if sys.exception() is not None:
            self._pool.launcher.stop()
        super().close()

    def stop_worker(self) -> None:
        """The pool does it."""


class _PrivateGrpc:
    """Stands in for the grpc module where Beam makes its servers, which take any caller.

    They get Unix sockets in a folder that only this user may enter, and an address for a port.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def __getattr__(self, name: str) -> Any:
        return getattr(grpc, name)

    def server(self, *arguments: Any, **options: Any) -> Any:
        server = grpc.server(*arguments, **options)
        path = os.path.join(self._folder, uuid.uuid4().hex[:8])
        address = f"unix:{urllib.parse.quote(os.fsencode(path))}"
        server.add_insecure_port(address)
        server.add_insecure_port = lambda _: address
        return server


environments.Environment.register_urn(_URN, bytes, lambda key, *_: _Environment(key))
worker_handlers.WorkerHandler.register_environment(_URN, bytes)(_Handler)


@contextlib.contextmanager
def _patched_for_our_workers(temp_folder: str) -> Iterator[None]:
    report = threading.excepthook

    def ignore_lost_connection(thread: threading.ExceptHookArgs) -> None:
        if not isinstance(thread.exc_value, grpc.RpcError):
            report(thread)

    threading.excepthook = ignore_lost_connection
    is_short = len(os.fsencode(temp_folder)) <= _LONGEST_SOCKET_FOLDER
    try:
        with tempfile.TemporaryDirectory(dir=temp_folder if is_short else "/tmp") as folder:
            vars(worker_handlers)["grpc"] = _PrivateGrpc(folder)
            yield
    finally:
        threading.excepthook = report
        vars(worker_handlers)["grpc"] = grpc


def run_locally(
    pipeline: beam.Pipeline,
    launcher: Launcher | None,
    workers: int,
    events: Events,
    beam_args: Sequence[str],
    temp_folder: str,
) -> None:
    """Runs `pipeline` to its end: in the launcher's workers, or without one in this process."""
    direct = pipeline.options.view_as(DirectOptions)
    direct.direct_num_workers = workers
    # Each of Beam's modes would replace our environment, or warn about it.
    direct.direct_running_mode = None
    if launcher is None:
        FnApiRunner().run_pipeline(pipeline, pipeline.options)
        return
    key = os.urandom(8)
    pool = _POOLS[key] = _WorkerPool(launcher, events, beam_args)
    with _patched_for_our_workers(temp_folder):
        try:
            FnApiRunner(_Environment(key)).run_pipeline(pipeline, pipeline.options)
        except Exception as error:
            raise pool.failure or first_failure(events) or error from None
        finally:
            pool.close()
            del _POOLS[key]
