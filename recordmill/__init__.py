"""Turn scientific data into TFRecord training sets.

The names in `__all__` are the public API. Each is imported when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from recordmill.version import VERSION as __version__

if TYPE_CHECKING:
    from recordmill.engine.execution import plan, run
    from recordmill.errors import RecordmillError, Reject, UsageError
    from recordmill.jobs.build.samples import Sample
    from recordmill.jobs.build.values import EncodedImage
    from recordmill.jobs.proteins.labels import ProteinLabels, protein_labels
    from recordmill.jobs.tiles.locate import tile_at
    from recordmill.pipelines.build import make_job
    from recordmill.reading.reader import RecordReader
    from recordmill.reading.tensors import record_parser
    from recordmill.schemas.build import BuildConfig, DatasetConfig
    from recordmill.schemas.coordinates import Coordinate, CoordinatesConfig
    from recordmill.schemas.facies import FaciesConfig
    from recordmill.schemas.pairs import Pair, PairsConfig
    from recordmill.schemas.partitions import PartitionsConfig
    from recordmill.schemas.proteins import Protein, ProteinsConfig
    from recordmill.schemas.pyramids import Level, PyramidsConfig
    from recordmill.schemas.reading import IndexConfig
    from recordmill.schemas.summary import Summary
    from recordmill.schemas.tiles import Tile, TilesConfig

__all__ = [
    "BuildConfig",
    "Coordinate",
    "CoordinatesConfig",
    "DatasetConfig",
    "EncodedImage",
    "FaciesConfig",
    "IndexConfig",
    "Level",
    "Pair",
    "PairsConfig",
    "PartitionsConfig",
    "Protein",
    "ProteinLabels",
    "ProteinsConfig",
    "PyramidsConfig",
    "RecordReader",
    "RecordmillError",
    "Reject",
    "Sample",
    "Summary",
    "Tile",
    "TilesConfig",
    "UsageError",
    "__version__",
    "make_job",
    "plan",
    "protein_labels",
    "record_parser",
    "run",
    "tile_at",
]

_MODULES = {
    "reading.tensors": ("record_parser",),
    "pipelines.build": ("make_job",),
    "jobs.build.samples": ("Sample",),
    "jobs.build.values": ("EncodedImage",),
    "schemas.build": ("BuildConfig", "DatasetConfig"),
    "errors": ("RecordmillError", "Reject", "UsageError"),
    "engine.execution": ("plan", "run"),
    "reading.reader": ("RecordReader",),
    "schemas.coordinates": ("Coordinate", "CoordinatesConfig"),
    "schemas.pairs": ("Pair", "PairsConfig"),
    "schemas.partitions": ("PartitionsConfig",),
    "jobs.proteins.labels": ("ProteinLabels", "protein_labels"),
    "schemas.proteins": ("Protein", "ProteinsConfig"),
    "schemas.pyramids": ("Level", "PyramidsConfig"),
    "schemas.facies": ("FaciesConfig",),
    "schemas.tiles": ("Tile", "TilesConfig"),
    "jobs.tiles.locate": ("tile_at",),
    "schemas.reading": ("IndexConfig",),
    "schemas.summary": ("Summary",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
