"""The driver's handle on the process from which the local workers are forked.

Importing Beam takes a second and 130 MB. The launcher does it once for all workers, when it is
told to. The command starts it early, so that it has imported the job by then.
"""

import atexit
import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import NamedTuple

from recordmill.cores import usable_cores
from recordmill.registry import job_entry_points

KEPT_FREE_BYTES = 32 << 20
WORKER_VARIABLES = {
    # There is a worker for each core already.
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    # Arrow's own allocator keeps hundreds of MB that NumPy could use.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    # Else glibc returns NumPy's temporaries to the system and faults them in again.
    "MALLOC_TOP_PAD_": str(KEPT_FREE_BYTES),
    "MALLOC_MMAP_THRESHOLD_": str(KEPT_FREE_BYTES),
}
_GRACE_SECONDS = 2


class WorkerRequest(NamedTuple):
    control_address: str
    worker_id: str
    events_path: str | None
    beam_args: list[str]


class Launcher:
    """Ends as soon as any of its workers does, or the driver."""

    def __init__(self, job: str, *, verbose: bool) -> None:
        variables = {
            **WORKER_VARIABLES,
            **os.environ,
            # With -P, workers import from the driver's path, not from the current folder.
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
        }
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                f"{__package__}.worker",
                job,
                ("verbose" if verbose else ""),
            ],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if verbose else subprocess.DEVNULL,
            env=variables,
            # One group, to be killed together. Ctrl-C goes to the driver alone.
            start_new_session=True,
        )
        self._lock = threading.Lock()
        self._status: int | None = None
        self._has_workers = False
        self._stopped = False

    def import_beam(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            if self._process.stdin:
                self._process.stdin.write(b"\n")

    def start_worker(self, request: WorkerRequest) -> None:
        with self._lock, contextlib.suppress(BrokenPipeError):
            if self._process.stdin and not self._stopped:
                self._has_workers = True
                self._process.stdin.write(json.dumps(request).encode() + b"\n")

    def status(self) -> int | None:
        """Returns None while all is well, else the exit status of whichever process ended first."""
        if self._process.poll() is not None:
            self.stop()
        return self._status

    def stop(self) -> None:
        with self._lock:
            if not self._stopped:
                if self._has_workers and self._process.stdin:
                    # Left to itself it waits for its workers, so that none remains as a zombie.
                    self._process.stdin.close()
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        self._process.wait(_GRACE_SECONDS)
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                # The workers hold the pipe too, so the read ends when the last of them is gone.
                with self._process:
                    reported = self._process.stdout and self._process.stdout.read()
                self._status = int(reported or self._process.returncode)
                self._stopped = True


_waiting: dict[str, Launcher] = {}


def start_launcher_early(command: str, words: Sequence[str]) -> None:
    """Does nothing unless this command may come to run a job's pipeline."""
    only_looks = not {"--plan", "--help", "-h"}.isdisjoint(words)
    if only_looks or command in _waiting or not hasattr(os, "fork") or usable_cores() == 1:
        return
    if command in job_entry_points():
        _waiting[command] = Launcher(command, verbose="--verbose" in words)
        atexit.register(_waiting[command].stop)


def drop_launcher(job: str) -> None:
    launcher = _waiting.pop(job, None)
    if launcher:
        launcher.stop()


def take_launcher(job: str) -> Launcher:
    launcher = _waiting.pop(job, None) or Launcher(
        job, verbose=logging.getLogger().isEnabledFor(logging.INFO)
    )
    launcher.import_beam()
    return launcher
