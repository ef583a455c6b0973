"""Keeping a worker whose image holds another recordmill from converting anything.

It would write records by its own rules, and the manifest would claim the driver's.
"""

from typing import Any

from recordmill.engine.run import Run
from recordmill.errors import RecordmillError
from recordmill.runners.package import installed


def _run_if_same_code(expected: str, fields: dict[str, Any]) -> Run:
    found = installed()["recordmill"]
    if found != expected:
        raise RecordmillError(
            f"A worker has recordmill {found}, and the machine that submitted the job {expected}. "
            "Build the workers' image again, from the code that is installed on that machine.",
            code="unfit_worker",
        )
    return _CheckedRun(**fields)


class _CheckedRun(Run):
    def __reduce__(self) -> tuple[Any, ...]:
        return _run_if_same_code, (installed()["recordmill"], vars(self))


def for_the_same_code(run: Run) -> Run:
    """Returns `run` such that no other code can load it. Every step of a pipeline holds it."""
    return _CheckedRun(**vars(run))
