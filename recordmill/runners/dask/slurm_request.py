"""What a batch job asks SLURM for, where the user's directives and variables have a say too."""

import itertools
import os
import re
import shlex
from collections.abc import Sequence
from typing import Any

import dask

from recordmill.runners.dask.settings import DaskSettings

# sbatch takes only one of these.
_MEMORY_OPTIONS = ("--mem", "--mem-per-cpu", "--mem-per-gpu")
_UNITS = {"K": 2**10, "": 2**20, "M": 2**20, "G": 2**30, "T": 2**40}
# A user's defaults for SLURM's commands, which would override our script or hide our jobs.
_CONFLICTING_DEFAULTS = ("SBATCH_ARRAY_INX", "SBATCH_MEM_PER_", "SQUEUE_", "SCANCEL_")
# These describe the job that the driver itself runs in. sbatch would pass them on to the workers'
# jobs, where they clash with those of that job: srun refuses two kinds of SLURM_MEM_PER_.
_OF_THE_DRIVERS_JOB = (
    "SBATCH_MEM_BIND_",
    "SLURM_ARRAY_",
    "SLURM_CPU",
    "SLURM_DIST",
    "SLURM_EXPORT_ENV",
    "SLURM_GPU",
    "SLURM_HET_",
    "SLURM_JOB",
    "SLURM_MEM_",
    "SLURM_NPROCS",
    "SLURM_NTASKS",
    "SLURM_STEP",
    "SLURM_THREADS_PER_CORE",
    "SLURM_TRES_",
)


def _option_values(directives: Sequence[str]) -> dict[str, str]:
    """Returns what follows each option. As for sbatch, the last of a name counts."""
    words: list[str] = []
    for line in directives:
        try:
            words += shlex.split(line, comments=True)
        except ValueError:
            # sbatch will say what is wrong with it.
            continue
    values = {}
    for word, following in itertools.pairwise([*words, ""]):
        if word.startswith("--"):
            name, _, value = word.partition("=")
            values[name] = value or following
        elif word.startswith("-c"):
            values["--cpus-per-task"] = word.removeprefix("-c") or following
    return values


def _bytes_of(size: str) -> int:
    match = re.fullmatch(r"(\d+)([KMGT]?)B?", size.upper())
    return int(match[1]) * _UNITS[match[2]] if match else 0


def _job_bytes(values: dict[str, str], cores: int) -> int:
    """Returns 0 where only the node can tell, as with --mem=0 or --mem-per-gpu."""
    if "--mem-per-cpu" in values:
        cpus = values.get("--cpus-per-task", "")
        return _bytes_of(values["--mem-per-cpu"]) * (int(cpus) if cpus.isdecimal() else cores)
    return _bytes_of(values.get("--mem", ""))


def memory_options(settings: DaskSettings, cores: int) -> dict[str, Any]:
    """Returns the options for dask-jobqueue that leave the memory to a directive that names it."""
    directives = settings.directives or dask.config.get("jobqueue.slurm.job-extra-directives")
    values = _option_values(directives or ())
    if not any(name in values for name in _MEMORY_OPTIONS):
        return {}
    limits = [_job_bytes(values, cores), dask.utils.parse_bytes(settings.memory or 0)]
    skipped = dask.config.get("jobqueue.slurm.job-directives-skip") or ()
    return {
        "job_directives_skip": [*skipped, "--mem="],
        # For the line that is skipped, which dask-jobqueue cannot write from a memory of 0.
        "job_mem": "0",
        # It is then only the workers' own limit, and to Dask 0 is none.
        "memory": min(filter(None, limits), default=0),
    }


def set_variables(settings: DaskSettings, log_prefix: str) -> None:
    """Prepares this process's environment for SLURM's commands."""
    keys = {
        "SBATCH_PARTITION": settings.queue,
        "SBATCH_ACCOUNT": settings.account,
        "SBATCH_TIMELIMIT": settings.walltime,
    }
    for name in list(os.environ):
        is_in_the_way = name.startswith(_CONFLICTING_DEFAULTS + _OF_THE_DRIVERS_JOB)
        if is_in_the_way or keys.get(name) or name == "SBATCH_WAIT":
            del os.environ[name]
    # SLURM would read a % in the folder's name as a pattern.
    logs = log_prefix.replace("%", "%%") + "-%j"
    os.environ.update(SBATCH_OUTPUT=f"{logs}.out", SBATCH_ERROR=f"{logs}.err")
