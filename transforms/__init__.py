"""Beam transforms, each a thin wrapper around plain functions.

Beam is imported when the first is used, so that naming them in a job's steps costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recordmill.transforms.base import Results as Results, Tasks as Tasks
    from recordmill.transforms.datasets import WriteDataset as WriteDataset
    from recordmill.transforms.rows import BuildFromRows as BuildFromRows
    from recordmill.transforms.shuffle import (
        ConvertAndShuffle as ConvertAndShuffle,
        Regroup as Regroup,
        ShuffleRecords as ShuffleRecords,
        SortRecords as SortRecords,
    )
    from recordmill.transforms.sources import ReadRecords as ReadRecords
    from recordmill.transforms.steps import (
        Commit as Commit,
        Inspect as Inspect,
        MakePlan as MakePlan,
    )
    from recordmill.transforms.tasks import (
        Distribute as Distribute,
        Finish as Finish,
        ForEachTask as ForEachTask,
    )
    from recordmill.transforms.write import Convert as Convert, WriteShards as WriteShards

_NAMES_BY_MODULE = {
    "datasets": ("WriteDataset",),
    "rows": ("BuildFromRows",),
    "sources": ("ReadRecords",),
    "shuffle": ("ConvertAndShuffle", "Regroup", "ShuffleRecords", "SortRecords"),
    "steps": ("Commit", "Inspect", "MakePlan"),
    "tasks": ("Distribute", "Finish", "ForEachTask"),
    "write": ("Convert", "WriteShards"),
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
