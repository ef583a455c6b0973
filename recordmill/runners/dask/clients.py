"""The driver's connection to a cluster: the user's own, or one that is started for the run."""

import contextlib
import importlib.util
import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import Any

import distributed

from recordmill import storage
from recordmill.engine.run import Run
from recordmill.errors import RecordmillError, UsageError, import_extra
from recordmill.runners.dask.credentials import security_of
from recordmill.runners.dask.settings import DaskSettings

_LOG = logging.getLogger(__name__)
_SECONDS_BETWEEN_COUNTS = 1
_SECONDS_BETWEEN_NOTES = 60
_SECONDS_PER_WORKER = 0.003
_SECONDS_UNTIL_STUCK = 20
_DISCONNECTING_SECONDS = 5
_SHORT_TRY_SECONDS = 1, 2, 2, 4
_CLOSING_SECONDS = 60


def _failure(message: str) -> RecordmillError:
    return RecordmillError(message, code="cluster")


class _Host:
    """The process that holds our own cluster. It ends the cluster when its input closes."""

    def __init__(self, settings: DaskSettings, folder: str) -> None:
        verbose = logging.getLogger().isEnabledFor(logging.INFO)
        request = json.dumps([settings, folder, verbose])
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.host", request],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if verbose else subprocess.DEVNULL,
            # It must outlive whatever kills the driver's group, to cancel the batch jobs.
            start_new_session=True,
        )
        self.told: dict[str, str] = {}
        self._has_answered = threading.Event()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        for kind, text in map(json.loads, self._process.stdout or ()):
            if kind == "note":
                _LOG.warning("%s", text)
            else:
                self.told.setdefault(kind, text)
                self._has_answered.set()
        self.told.setdefault("error", "The Dask cluster ended. Run with --verbose to see why.")
        self._has_answered.set()

    def check(self, seconds: float = 0) -> None:
        """Waits that long for the last words of a host that may be ending."""
        self._listener.join(seconds)
        if "error" in self.told:
            raise _failure(self.told["error"])

    def address(self) -> str:
        self._has_answered.wait()
        self.check()
        return self.told["address"]

    def close(self) -> None:
        if self._process.stdin:
            self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSING_SECONDS)
        self._listener.join(1)


class Cluster:
    def __init__(self, client: Any, host: _Host | None = None) -> None:
        self.client, self._host = client, host
        self._address = client.scheduler.address
        self._threads, self._next_count = 0, 0.0
        self._next_note = time.monotonic() + _SECONDS_BETWEEN_COUNTS
        self._stuck_since: dict[str, float] = {}

    def is_connected(self) -> bool:
        return bool(self.client.status == "running") and not self._host_error()

    def _host_error(self) -> str | None:
        return self._host.told.get("error") if self._host else None

    def lost(self) -> RecordmillError:
        return _failure(
            self._host_error()
            or f"The Dask scheduler at {self._address} was lost, or it cancelled the run. "
            "The same command goes on from the finished work."
        )

    def _heed_pauses(self, workers: dict[str, Any], now: float) -> None:
        """Dask pauses a worker that is nearly full. If it is running nothing, it stays so."""
        counts = {name: each["metrics"].get("task_counts", {}) for name, each in workers.items()}
        idle = [
            name
            for name, each in workers.items()
            if each["status"] == "paused" and not counts[name].get("executing")
        ]
        in_the_way = (
            name for name in idle if counts[name].get("ready") or len(idle) == len(workers)
        )
        self._stuck_since = {name: self._stuck_since.get(name, now) for name in in_the_way}
        for name, since in self._stuck_since.items():
            if now - since > _SECONDS_UNTIL_STUCK:
                raise RecordmillError(
                    f"Dask has paused the worker {name}, since its memory is nearly full. Restart "
                    "it with a higher --memory-limit, or with "
                    "DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE=False.",
                    code="memory",
                )

    def threads(self) -> int:
        """Returns how many tasks the workers can run at once. Fails if the cluster is gone."""
        if self._host_error() or self.client.status == "closed":
            raise self.lost()
        now = time.monotonic()
        if now > self._next_count or not self._threads:
            workers = self.client.scheduler_info(n_workers=-1)["workers"]
            self._heed_pauses(workers, now)
            self._threads = sum(each["nthreads"] for each in workers.values())
            self._next_count = now + max(
                _SECONDS_BETWEEN_COUNTS, len(workers) * _SECONDS_PER_WORKER
            )
        # Our own host says what it is waiting for.
        if not self._threads and not self._host and now > self._next_note:
            _LOG.warning("Waiting for a worker to join the scheduler at %s.", self._address)
            self._next_note = now + _SECONDS_BETWEEN_NOTES
        return self._threads


def _client(settings: DaskSettings, security: Any = None) -> Any:
    path, seconds = settings.scheduler_file, settings.connection_timeout
    deadline = time.monotonic() + seconds
    # A scheduler that is just starting has not written it yet, but Dask would wait for ever.
    while path and not os.path.isfile(path):
        if time.monotonic() > deadline:
            raise _failure(f"There is no {path}. Start 'dask scheduler' with --scheduler-file.")
        time.sleep(0.1)
    try:
        return distributed.Client(
            settings.client_address,
            scheduler_file=path,
            timeout=seconds,
            name=settings.client_name,
            security=security,
            set_as_default=False,
        )
    except (OSError, ValueError, TypeError, KeyError, RuntimeError) as error:
        raise _failure(
            f"Cannot connect to the Dask scheduler of {settings.client_address or path}: "
            f"{str(error).rstrip('.')}. Check that it runs, its address, and for tls:// the "
            "credentials in Dask's own configuration."
        ) from error


def _client_of(host: _Host, settings: DaskSettings, security: Any) -> Any:
    """A host that fails at once, as without sbatch, would be waited for until the timeout."""
    for seconds in _SHORT_TRY_SECONDS:
        try:
            return _client(settings._replace(connection_timeout=seconds), security)
        except RecordmillError:
            host.check(seconds=0.5)
    return _client(settings, security)


def _private_folder(settings: DaskSettings, run: Run) -> str:
    """Makes one for the credentials and the logs, which batch jobs must see too."""
    parent = settings.shared_dir
    if parent and not os.path.isdir(parent):
        raise UsageError(f"--dask_shared_dir: there is no folder {parent}.")
    if settings.log_dir:
        os.makedirs(settings.log_dir, exist_ok=True)
    if settings.cluster and not parent:
        parent = os.getcwd() if storage.is_url(run.handoffs) else run.handoffs
    folder = tempfile.mkdtemp(prefix=".recordmill-", dir=parent)
    if os.stat(folder).st_mode & 0o77:
        os.rmdir(folder)
        raise _failure(
            f"{parent} cannot keep the cluster's key from other users. Give --dask_shared_dir a "
            "folder that can, and that the workers see, such as your home."
        )
    return folder


@contextlib.contextmanager
def connected(settings: DaskSettings, client: Any, run: Run) -> Iterator[Cluster]:
    """A client that is given stays open."""
    with contextlib.ExitStack() as stack:
        host = None
        if client is None and settings.is_running:
            client = _client(settings)
            stack.callback(client.close, timeout=_DISCONNECTING_SECONDS)
        elif client is None:
            for module in ("cryptography", "dask_jobqueue"):
                # Importing dask_jobqueue would make Ctrl-C end this process with status 0.
                if not importlib.util.find_spec(module):
                    import_extra(module, "dask", "Starting a Dask cluster")
            folder = _private_folder(settings, run)
            host = _Host(settings, folder)
            stack.callback(host.close)
            own = settings._replace(client_address=host.address())
            try:
                client = _client_of(host, own, security_of(folder))
                stack.callback(client.close)
            finally:
                host.check()
        elif client.status != "running" or client.asynchronous:
            raise _failure("The Dask client must be open, and not asynchronous.")
        yield Cluster(client, host)
