"""The process that holds a cluster of our own: its scheduler, and its workers or batch jobs.

The end of its input means that the driver has finished, or died. It prints a JSON pair per line:
the scheduler's `address`, a `note` for the user, or an `error`.
"""

import asyncio
import contextlib
import functools
import ipaddress
import json
import logging
import os
import shutil
import signal
import socket
import sys
from typing import Any

import dask
import distributed

from recordmill.cores import usable_cores
from recordmill.errors import explain
from recordmill.runners.dask.batch import BatchJobs
from recordmill.runners.dask.credentials import security_of, write_credentials
from recordmill.runners.dask.settings import DaskSettings
from recordmill.runners.launcher import WORKER_VARIABLES

_LOOPBACK = "127.0.0.1"
# Dask always serves HTTP, without authentication. These leave it no page, and no way in from afar.
_NO_DASHBOARD = {"dashboard": False, "dashboard_address": f"{_LOOPBACK}:0"}
_VARIABLES = WORKER_VARIABLES | {
    "DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES": "[]",
    "DASK_DISTRIBUTED__WORKER__HTTP__ROUTES": "[]",
    # A worker holds no results that it could spill, so one that paused would never go on.
    "DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE": "False",
}


def _tell(pipe: int, kind: str, text: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(pipe, json.dumps([kind, text]).encode() + b"\n")


def _place(settings: DaskSettings) -> dict[str, str | None]:
    if not settings.cluster:
        return {"host": _LOOPBACK}
    if settings.host or settings.interface:
        return {"host": settings.host, "interface": settings.interface}
    # Dask's own choice is the interface towards the internet, which nodes often cannot reach.
    with contextlib.suppress(OSError):
        address = socket.gethostbyname(socket.gethostname())
        if not ipaddress.ip_address(address).is_loopback:
            return {"host": address}
    return {}


async def _keep_local_workers(
    settings: DaskSettings, scheduler: Any, folder: str, ended: asyncio.Event
) -> None:
    cores = settings.cores or usable_cores()
    memory = dask.utils.parse_bytes(settings.memory) // cores if settings.memory else None
    options = {"security": scheduler.security, "host": _LOOPBACK, "local_directory": folder}
    nannies = [
        distributed.Nanny(
            scheduler.address, nthreads=1, memory_limit=memory, **options, **_NO_DASHBOARD
        )
        for _ in range(cores)
    ]
    try:
        await asyncio.gather(*nannies)
        await ended.wait()
    finally:
        await asyncio.gather(*(nanny.close() for nanny in nannies))


async def _serve(settings: DaskSettings, folder: str, pipe: int) -> None:
    ended, loop, tell = asyncio.Event(), asyncio.get_running_loop(), functools.partial(_tell, pipe)

    def end() -> None:
        loop.remove_reader(sys.stdin)
        ended.set()

    loop.add_reader(sys.stdin, end)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        loop.add_signal_handler(number, end)
    write_credentials(folder)
    options = {"security": security_of(folder), "protocol": "tls", "port": 0}
    async with distributed.Scheduler(**options, **_place(settings), **_NO_DASHBOARD) as scheduler:
        tell("address", scheduler.address)
        if not settings.cluster:
            await _keep_local_workers(settings, scheduler, folder, ended)
            return
        jobs = BatchJobs(settings, scheduler, folder, _VARIABLES, functools.partial(tell, "note"))
        try:
            await jobs.keep(ended)
        except Exception as error:
            # Before the scheduler closes, which would be all that the driver learns.
            tell("error", str(explain(error)))
        finally:
            await jobs.cancel_all()


def main(request: str) -> None:
    values, folder, verbose = json.loads(request)
    # Only our own lines may reach the driver's pipe, whatever a library prints.
    pipe = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    logging.basicConfig(level=logging.INFO if verbose else logging.ERROR)
    os.environ.update(_VARIABLES | dict(os.environ))
    dask.config.refresh()
    try:
        asyncio.run(_serve(DaskSettings(*values), folder, pipe))
    except Exception as error:
        logging.exception("The cluster failed")
        _tell(pipe, "error", f"The Dask cluster could not be started: {error}")
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
