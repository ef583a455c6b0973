"""Keeping the wanted number of batch jobs in the queue, each with a worker for each of its cores.

dask-jobqueue writes them, and but for SLURM submits and cancels them. Its clusters do not replace
a job that has ended.
"""

import asyncio
import contextlib
import itertools
import os
import shlex
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask_jobqueue

from recordmill.errors import RecordmillError
from recordmill.runners.dask import slurm, slurm_request
from recordmill.runners.dask.credentials import CERTIFICATE, KEY
from recordmill.runners.dask.settings import DaskSettings

_NAMES = {"moab": "Moab", "htcondor": "HTCondor"}
# dask-jobqueue would take the first number that is printed, which may be in a site's banner.
_ID_ON_ITS_OWN_LINE = r"(?m)^\s*(Request |Moab\.)?(?P<job_id>\d+)(\.\S+)?(\s*$| was )"
_JOB_ID_PATTERNS = {
    "pbs": _ID_ON_ITS_OWN_LINE,
    "moab": _ID_ON_ITS_OWN_LINE,
    "lsf": r"Job <(?P<job_id>\d+)>",
    "sge": r"(?m)(Your job |^(?=\d+$))(?P<job_id>\d+)",
}
_JOB_NAME = "recordmill"
_CORES = 4
_GB_PER_CORE = 2
_MOST_FAILURES_IN_A_ROW = 3
_LOG_LINES = 10
_POLL_SECONDS = 0.5
# The queue is asked only about jobs without workers, and less often the longer those wait.
_SECONDS_BETWEEN_LOOKS = 2, 30
_SECONDS_BETWEEN_NOTES = 60
_SECONDS_OF_REFUSALS = 600
_SECONDS_TO_LEAVE_THE_QUEUE = 15
# Where we cannot ask the queue, a job counts as ended when its workers stay away this long.
_SECONDS_UNTIL_LOST = 30
# A job that starts after its scheduler has gone ends after this long.
_DEATH_TIMEOUT_SECONDS = 60


@dataclass
class _Submitted:
    job: Any
    last_seen: float | None = None
    """When it last had a worker."""


def _job_options(
    settings: DaskSettings, folder: str, variables: Mapping[str, str]
) -> dict[str, Any]:
    """dask-jobqueue quotes nothing."""
    cores, certificate = settings.cores or _CORES, os.path.join(folder, CERTIFICATE)
    arguments = [
        *("--protocol", "tls", "--tls-ca-file", certificate, "--tls-cert", certificate),
        *("--tls-key", os.path.join(folder, KEY)),
        *("--no-dashboard", "--dashboard-address", "127.0.0.1:0"),
    ]
    account = "project" if settings.cluster in ("lsf", "sge", "oar") else "account"
    header = {"queue": settings.queue, account: settings.account, "walltime": settings.walltime}
    if settings.cluster == "htcondor" and any(header.values()):
        raise RecordmillError("HTCondor has no queue, account or wall time. Use --dask_directives.")
    directives: Any = list(settings.directives)
    if settings.cluster == "htcondor":
        directives = {
            key.strip(): value.strip()
            for key, _, value in (line.partition("=") for line in directives)
        }
    return {name: value for name, value in header.items() if value} | {
        "job_name": _JOB_NAME,
        "cores": cores,
        "processes": cores,
        "memory": settings.memory or f"{_GB_PER_CORE * cores}GiB",
        "python": f"{shlex.quote(sys.executable)} -P",
        "worker_extra_args": list(map(shlex.quote, arguments)),
        "death_timeout": _DEATH_TIMEOUT_SECONDS,
        # Jobs are submitted from the private folder, whose path a header could not hold safely.
        "log_directory": ".",
        "job_extra_directives": directives or None,
        "job_script_prologue": [
            f"cd {shlex.quote(os.getcwd())}",
            *(f"export {name}={shlex.quote(value)}" for name, value in variables.items()),
            *settings.prologue,
        ],
    }


def job_maker(
    settings: DaskSettings, address: str, folder: str, variables: Mapping[str, str]
) -> Callable[[str], Any]:
    """Returns a function that makes a job from its workers' name."""
    system, options = str(settings.cluster), _job_options(settings, folder, variables)
    kind = getattr(dask_jobqueue, f"{_NAMES.get(system, system.upper())}Cluster").job_cls
    if system == "slurm":
        options |= slurm_request.memory_options(settings, options["cores"])

    def make_job(name: str) -> Any:
        job = kind(address, name, **options)
        job.job_id_regexp = _JOB_ID_PATTERNS.get(system, job.job_id_regexp)
        return slurm.SlurmJob(job) if system == "slurm" else job

    return make_job


def _own_words(error: Exception) -> str:
    """dask-jobqueue wraps them in the command and its exit code."""
    words = str(error).partition("stdout:\n")[2].replace("stderr:\n", "")
    return words.strip() or str(error)


class BatchJobs:
    def __init__(
        self,
        settings: DaskSettings,
        scheduler: Any,
        folder: str,
        variables: Mapping[str, str],
        note: Callable[[str], None],
    ) -> None:
        self._settings, self._scheduler, self._note = settings, scheduler, note
        self._system = str(settings.cluster).upper()
        self._make_job = job_maker(settings, scheduler.address, folder, variables)
        os.chdir(folder)
        if settings.cluster == "slurm":
            slurm_request.set_variables(settings, os.path.join(folder, _JOB_NAME))
        self._names = (f"job{number}" for number in itertools.count())
        self._jobs: dict[str, _Submitted] = {}
        self._failures = 0
        self._has_been_refused = False
        self._next_note = self._patient_until = 0.0

    async def keep(self, ended: asyncio.Event) -> None:
        """Returns when `ended` is set, and never halfway through a submission."""
        await self._fill(ended)
        calm_since = looked = time.monotonic()
        while not ended.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), _POLL_SECONDS)
            now, absent = time.monotonic(), self._without_workers()
            least, most = _SECONDS_BETWEEN_LOOKS
            if not absent and len(self._jobs) == self._settings.jobs:
                calm_since = now
            elif now - looked > min(max(least, (now - calm_since) / 10), most):
                looked = now
                await self._review(absent)
                await self._fill(ended)

    def _without_workers(self) -> list[str]:
        workers = self._scheduler.workers.values()
        present = {str(worker.name).partition("-")[0] for worker in workers}
        for name in present & self._jobs.keys():
            self._jobs[name].last_seen, self._failures = time.monotonic(), 0
        return [name for name in self._jobs if name not in present]

    async def _fill(self, ended: asyncio.Event) -> None:
        while len(self._jobs) < self._settings.jobs and not ended.is_set():
            try:
                name = next(self._names)
                job = self._make_job(name)
                await job.start()
            except FileNotFoundError as error:
                raise RecordmillError(
                    f"There is no command {error.filename} here. Run this where {self._system} "
                    "jobs are submitted, such as on a login node."
                ) from error
            except RuntimeError as error:
                refusal = f"{self._system} refused a batch job:\n{_own_words(error)}"
                if not self._jobs and time.monotonic() > self._patient_until:
                    raise RecordmillError(refusal) from error
                if not self._has_been_refused:
                    self._note(f"{refusal}\nGoing on with {len(self._jobs)}, and trying again.")
                self._has_been_refused = True
                return
            self._jobs[name] = _Submitted(job)

    async def _queue(self) -> Mapping[Any, str] | None:
        """Returns the state of each of our jobs, or None if that cannot be learnt now."""
        if self._settings.cluster != "slurm":
            return None
        return await slurm.states_of([each.job for each in self._jobs.values()])

    async def _review(self, absent: list[str]) -> None:
        states, now = await self._queue(), time.monotonic()
        for name in absent:
            each = self._jobs[name]
            if states is not None:
                has_ended = states.get(each.job, "completing").startswith("completing")
            else:
                is_lost = now - (each.last_seen or now) > _SECONDS_UNTIL_LOST
                has_ended = is_lost and self._settings.cluster != "slurm"
            if has_ended:
                await self._drop(name)
        if self._jobs and not self._scheduler.workers and now > self._next_note:
            jobs = (each.job for each in self._jobs.values())
            counts = Counter((states or {}).get(job, "submitted") for job in jobs)
            listed = ", ".join(f"{count} {state}" for state, count in sorted(counts.items()))
            self._note(f"Waiting for workers. Batch jobs in {self._system}'s queue: {listed}.")
            self._next_note = now + _SECONDS_BETWEEN_NOTES

    async def _drop(self, name: str) -> None:
        each = self._jobs.pop(name)
        self._patient_until = time.monotonic() + _SECONDS_OF_REFUSALS
        await each.job.close()
        self._failures += each.last_seen is None
        if self._failures >= _MOST_FAILURES_IN_A_ROW:
            logs = (path.read_text(errors="replace") for path in self._logs(each.job.job_id))
            last_lines = "\n".join("".join(logs).splitlines()[-_LOG_LINES:])
            raise RecordmillError(
                f"{self._failures} batch jobs in a row ended before a worker of theirs had joined. "
                f"The nodes must see {sys.executable} and {os.getcwd()} (--dask_shared_dir), and "
                f"reach {self._scheduler.address} (--dask_interface). Job {each.job.job_id} "
                + (f"ended with:\n{last_lines}" if last_lines else "left no log.")
            )
        self._note(f"Batch job {each.job.job_id} has ended. Submitting another.")

    def _logs(self, job_id: str = "") -> list[Path]:
        pattern = f"*-{job_id}.*" if job_id else "*"
        return sorted(path for path in Path().glob(pattern) if path.suffix != ".pem")

    async def cancel_all(self) -> None:
        for each in self._jobs.values():
            await each.job.close()
        deadline = time.monotonic() + _SECONDS_TO_LEAVE_THE_QUEUE
        while self._jobs and time.monotonic() < deadline and await self._queue():
            await asyncio.sleep(_POLL_SECONDS)
        folder = self._settings.log_dir
        if folder:
            for path in self._logs():
                shutil.copy(path, folder)
