"""Submitting, following and cancelling SLURM's batch jobs.

dask-jobqueue takes the first number that sbatch prints for the job's id, but sites wrap sbatch in
scripts that print more. The job would be left running, and another one cancelled in its place.
"""

import asyncio
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from recordmill.errors import RecordmillError

# What --parsable prints, and what sbatch prints if a wrapper has not passed that on.
_ID_LINE = re.compile(
    r"(?:(?:sbatch: )?Submitted batch job )?(?P<id>\d+)(?:(?:;| on cluster )(?P<cluster>\S+))?"
)


class _Answer(NamedTuple):
    has_failed: bool
    lines: list[str]
    errors: str


async def _ask(*command: str) -> _Answer:
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe)
    out, errors = (data.decode(errors="replace") for data in await process.communicate())
    return _Answer(process.returncode != 0, [line.strip() for line in out.splitlines()], errors)


async def _lines_of(*command: str) -> list[str] | None:
    """Returns None if the command fails."""
    try:
        answer = await _ask(*command)
    except OSError:
        return None
    return None if answer.has_failed else answer.lines


async def _flags_for(cluster: str | None) -> tuple[str, ...]:
    """Ids count within one cluster. Ours is not named, since that needs SLURM's database."""
    if not cluster:
        return ()
    configuration = await _lines_of("scontrol", "show", "config") or []
    if ["ClusterName", "=", cluster] in (line.split() for line in configuration):
        return ()
    return (f"--clusters={cluster}",)


async def _newest_job_from_here() -> str | None:
    """The current folder is this run's own, so no other job was submitted from it."""
    selection = "--all", "--states=all", f"--user={os.getuid()}"
    lines = await _lines_of("squeue", *selection, "--noheader", "--format=%i %Z") or []
    rows = (line.partition(" ") for line in lines)
    ids = [job_id for job_id, _, folder in rows if folder == os.getcwd()]
    return max(ids, key=int, default=None)


class SlurmJob:
    """Takes the place of dask-jobqueue's job, which only writes the script."""

    def __init__(self, script_writer: Any) -> None:
        self._script_writer = script_writer
        self.job_id = ""
        self.cluster_flags: tuple[str, ...] = ()

    def job_script(self) -> str:
        return str(self._script_writer.job_script())

    async def start(self) -> None:
        """Raises RuntimeError with SLURM's own words if it refuses the job."""
        with self._script_writer.job_file() as path:
            answer = await _ask("sbatch", "--parsable", path)
        printed = "\n".join([*answer.lines, answer.errors]).strip()
        if answer.has_failed:
            raise RuntimeError(printed)
        matches = filter(None, map(_ID_LINE.fullmatch, answer.lines))
        clusters = {match["id"]: match["cluster"] for match in matches}
        job_id = next(iter(clusters)) if len(clusters) == 1 else await _newest_job_from_here()
        if job_id is None:
            raise RecordmillError(
                "sbatch did not say which job it submitted, and squeue shows none. If one is "
                "there, cancel it. Check --dask_directives, or put SLURM's own sbatch first on "
                f"the PATH. It printed:\n{printed}"
            )
        self.job_id = job_id
        self.cluster_flags = await _flags_for(clusters.get(job_id))

    async def close(self) -> None:
        await _lines_of("scancel", *self.cluster_flags, self.job_id)


async def states_of(jobs: Sequence[SlurmJob]) -> dict[SlurmJob, str] | None:
    """Returns the state of each job that is in the queue, or None if that cannot be learnt now."""
    states = {}
    for flags in {job.cluster_flags for job in jobs}:
        by_id = {job.job_id: job for job in jobs if job.cluster_flags == flags}
        ids = ",".join(by_id)
        # Naming one twice makes it a list, in which a forgotten job is no error.
        selection = "--all", *flags, f"--jobs={ids},{ids}"
        lines = await _lines_of("squeue", *selection, "--noheader", "--format=%i %T %r")
        if lines is None:
            return None
        for row in (line.split(" ", 2) for line in lines):
            if len(row) == 3 and row[0] in by_id:
                job_id, state, reason = row
                because = "" if reason == "None" else f" ({reason})"
                states[by_id[job_id]] = state.lower() + because
    return states
