"""How many cores this process may really use."""

import contextlib
import math
import os
from pathlib import Path


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Heeds CPU affinity, a container's quota and a SLURM job's share, unlike `os.cpu_count`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    # Not every site binds a job to its cores, and with --mem-per-cpu it has memory only for those.
    allocated = os.environ.get("SLURM_CPUS_ON_NODE", "")
    if allocated.isdecimal() and int(allocated) > 0:
        limits.append(int(allocated))
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        # No quota reads as "max" in cgroup v2, and as -1 in v1.
        with contextlib.suppress(OSError, ValueError):
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            if int(quota) > 0:
                limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)
