"""Beam transforms, each a thin wrapper around plain functions.

Beam is imported when the first is used, so that naming them in a job's steps costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recordmill.transforms.regroup import Regroup as Regroup
    from recordmill.transforms.steps import (
        Commit as Commit,
        Deal as Deal,
        ForEachUnit as ForEachUnit,
        PlanUnits as PlanUnits,
    )
    from recordmill.transforms.write import (
        MixRecords as MixRecords,
        MixShares as MixShares,
        WriteRecords as WriteRecords,
    )

_MODULES = {
    **dict.fromkeys(["PlanUnits", "Deal", "ForEachUnit", "Commit"], "steps"),
    **dict.fromkeys(["WriteRecords", "MixRecords", "MixShares"], "write"),
    "Regroup": "regroup",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
