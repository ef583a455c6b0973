"""The registry of jobs: the `recordmill.jobs` entry points. Listing them loads none."""

import functools
import importlib.metadata

from recordmill.errors import RecordmillError

ENTRY_POINTS = "recordmill.jobs"


@functools.cache
def job_entry_points() -> dict[str, importlib.metadata.EntryPoint]:
    """Another package cannot take the name of one of ours."""
    found = importlib.metadata.entry_points(group=ENTRY_POINTS)
    ordered = sorted(found, key=lambda each: (each.name, each.module.startswith("recordmill.")))
    return {each.name: each for each in ordered}


def job_names() -> list[str]:
    if not job_entry_points():
        raise RecordmillError("No job is registered. Install recordmill again, with pip.")
    return list(job_entry_points())
