"""The launcher process, and the local workers that it forks.

It reads one `WorkerRequest` per line. When a worker ends it prints that worker's exit status and
ends them all. The end of its input means that the driver has finished, or died.
"""

import contextlib
import importlib
import json
import logging
import os
import select
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from recordmill.collector import lasting_imports
from recordmill.engine.job import load_job
from recordmill.engine.progress import Events
from recordmill.errors import explain
from recordmill.registry import job_entry_points
from recordmill.runners import quick_beam
from recordmill.runners.isolation import having_imported_only, stop_servers
from recordmill.runners.launcher import WorkerRequest

_POLL_SECONDS = 0.05


def _work(request: WorkerRequest) -> NoReturn:
    from apache_beam.io.filesystems import FileSystems
    from apache_beam.options.pipeline_options import PipelineOptions
    from apache_beam.runners.worker.sdk_worker import SdkHarness

    def or_exit(task: Callable[[], Any]) -> Any:
        try:
            return task()
        except BaseException as error:
            Events(request.events_path).fail(explain(error))
            traceback.print_exc()
            os._exit(1)

    class Harness(SdkHarness):
        def _execute(self, task: Callable[[], Any], instruction: Any) -> None:
            super()._execute(lambda: or_exit(task), instruction)

    def serve() -> None:
        FileSystems.set_options(PipelineOptions(request.beam_args))
        Harness(request.control_address, worker_id=request.worker_id).run()

    or_exit(serve)
    # An exit would count as a death while others still work. The driver ends us all.
    while True:
        signal.pause()


def _launch_until_one_ends(requests: int, report: int, workers: set[int]) -> None:
    pending = b""
    while True:
        if select.select([requests], [], [], _POLL_SECONDS)[0]:
            received = os.read(requests, 1 << 16)
            if not received:
                return
            *lines, pending = (pending + received).split(b"\n")
            for line in lines:
                worker = os.fork()
                if worker == 0:
                    _work(WorkerRequest(*json.loads(line)))
                workers.add(worker)
        with contextlib.suppress(ChildProcessError):
            ended, status = os.waitpid(-1, os.WNOHANG)
            if ended:
                workers.discard(ended)
                os.write(report, b"%d" % os.waitstatus_to_exitcode(status))
                return


def main(job: str, verbose: str) -> None:
    # Only the exit status may reach the driver's pipe, whatever a library prints.
    report = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    logging.basicConfig(level=logging.INFO if verbose else logging.ERROR)
    with lasting_imports():
        before_workers = load_job(job).before_workers
        if not os.read(sys.stdin.fileno(), 1):
            return
        if before_workers:
            with having_imported_only(job_entry_points()[job].module):
                before_workers()
        quick_beam.allow_for(job)
        quick_beam.import_beam()
        importlib.import_module("apache_beam.runners.worker.sdk_worker")
        for module in ("steps", "shuffle", "write"):
            importlib.import_module(f"recordmill.transforms.{module}")
    workers: set[int] = set()
    try:
        _launch_until_one_ends(sys.stdin.fileno(), report, workers)
    finally:
        for worker in workers:
            os.kill(worker, signal.SIGKILL)
        for worker in workers:
            os.waitpid(worker, 0)
        stop_servers()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
