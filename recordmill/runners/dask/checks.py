"""What a worker must have, and see, before it is given any work."""

import functools
import importlib
import os
import socket
import threading
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from recordmill import storage
from recordmill.batches import spaced
from recordmill.engine.job import load_job
from recordmill.engine.plan import Plan
from recordmill.engine.run import Run
from recordmill.errors import InputError, RecordmillError, explain
from recordmill.formats.files import check_unchanged
from recordmill.storage import FileInfo

_SAMPLED_FILES = 16
_MOUNT = "Mount it there under the same path, or use an object store."
_CHECKING = threading.Lock()
_passed: set[str] = set()


class Terms(NamedTuple):
    run: Run
    job: str
    revision: int
    files: list[FileInfo]
    folder: str
    """The driver's, from which a converter's relative paths start."""

    @classmethod
    def of(cls, found: Plan[Any], run: Run) -> "Terms":
        files = spaced(found.files, _SAMPLED_FILES)
        # What this machine cannot see either is a reject, and no worker's fault.
        files = [file for file in files if storage.stat(file.path)]
        return cls(run, found.config.job, found.job.revision, files, os.getcwd())


def unfit(worker: str, problem: str) -> RecordmillError:
    return RecordmillError(f"The worker {worker} {problem}", code="unfit_worker")


def _place_problem(terms: Terms) -> str | None:
    run = terms.run
    if not storage.stat(run.marker):
        return f"does not see the output folder {run.destination.folder}. {_MOUNT}"
    storage.write_bytes(storage.join(run.handoffs, "workers", uuid.uuid4().hex), b"1")
    for file in terms.files:
        try:
            check_unchanged([file])
        except InputError:
            if not storage.stat(file.path):
                return f"does not see the input {file.path}. {_MOUNT}"
            return (
                f"sees another size or time for the input {file.path}. If the file has just "
                f"changed, run again. Otherwise the worker has a copy of its own. {_MOUNT}"
            )
    return None


def _job_problem(terms: Terms) -> str | None:
    if load_job(terms.job).revision != terms.revision:
        return f"has another revision of the job '{terms.job}'. Install its package there again."
    importlib.import_module("recordmill.transforms.write")
    listing = terms.run.listing
    if listing.job.load_on_worker:
        listing.job.load_on_worker(listing)
    return None


def problem_with(terms: Terms) -> str | None:
    """Returns the rest of a sentence about this worker. Looks once in each run."""
    with _CHECKING:
        if terms.run.id in _passed:
            return None
        try:
            problem = _place_problem(terms) or _job_problem(terms)
        except (RecordmillError, OSError) as error:
            problem = f"cannot run the job. {explain(error)}"
        if not problem:
            _passed.add(terms.run.id)
        return problem


@functools.cache
def gates() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Returns a function, and the same as a coroutine, through which every call to a worker goes.

    They are nested so that they travel as code: the scheduler needs no recordmill, and a worker
    that lacks it or has another can say so. They give the worker's name, what it has installed or
    why that is unknown, and the call's pickled result if it has what is `expected`.
    """

    def enter(expected: Any, call: bytes, dask_worker: Any = None) -> tuple[str, Any, bytes]:
        import pickle

        import distributed

        name = f"{(dask_worker or distributed.get_worker()).address} on {socket.gethostname()}"
        try:
            from recordmill.runners.package import installed

            found = installed()
            if found != expected:
                return name, found, b""
        except ImportError as error:
            return name, str(error), b""
        return name, found, pickle.dumps(pickle.loads(call)())

    async def enter_aside(expected: Any, call: bytes, dask_worker: Any) -> Any:
        import asyncio

        return await asyncio.to_thread(enter, expected, call, dask_worker)

    return enter, enter_aside


def installation_problem(found: dict[str, str] | str, expected: dict[str, str]) -> str:
    remedy = "Install the same there as here, and restart the worker."
    if isinstance(found, str):
        return f"has no recordmill, or an earlier one ({found}). {remedy}"
    name = next(name for name in expected if found.get(name) != expected[name])
    return f"has {name} {found.get(name)}, and this machine {expected[name]}. {remedy}"
