"""Turn scientific data into TFRecord training sets.

The names in `__all__` are the public API. Each is imported when it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from recordmill.version import VERSION as __version__

if TYPE_CHECKING:
    from recordmill.errors import (
        RecordmillError as RecordmillError,
        Reject as Reject,
        UsageError as UsageError,
    )
    from recordmill.execution import plan as plan, run as run
    from recordmill.formats.arrays import Array as Array, open_array as open_array
    from recordmill.formats.containers.base import Container as Container
    from recordmill.formats.images.encoded import EncodedImage as EncodedImage
    from recordmill.jobs.build.samples import Sample as Sample
    from recordmill.jobs.patches.stitching import save_nifti as save_nifti, stitch as stitch
    from recordmill.jobs.proteins.labels import (
        ProteinLabels as ProteinLabels,
        protein_labels as protein_labels,
    )
    from recordmill.jobs.tiles.locate import tile_at as tile_at
    from recordmill.pipelines.build import make_job as make_job
    from recordmill.pipelines.streams import write as write
    from recordmill.reading.collating import collate as collate
    from recordmill.reading.loading import load as load
    from recordmill.reading.reader import RecordReader as RecordReader
    from recordmill.reading.sampler import Sampler as Sampler
    from recordmill.reading.tensors import record_parser as record_parser
    from recordmill.schemas.build import BuildConfig as BuildConfig, DatasetConfig as DatasetConfig
    from recordmill.schemas.coordinates import (
        Coordinate as Coordinate,
        CoordinatesConfig as CoordinatesConfig,
    )
    from recordmill.schemas.facies import FaciesConfig as FaciesConfig
    from recordmill.schemas.objects import ObjectsConfig as ObjectsConfig
    from recordmill.schemas.pairs import Pair as Pair, PairsConfig as PairsConfig
    from recordmill.schemas.partitions import PartitionsConfig as PartitionsConfig
    from recordmill.schemas.patches import PatchesConfig as PatchesConfig
    from recordmill.schemas.proteins import Protein as Protein, ProteinsConfig as ProteinsConfig
    from recordmill.schemas.pyramids import Level as Level, PyramidsConfig as PyramidsConfig
    from recordmill.schemas.reading import IndexConfig as IndexConfig
    from recordmill.schemas.repack import RepackConfig as RepackConfig
    from recordmill.schemas.summary import Summary as Summary
    from recordmill.schemas.tiles import Tile as Tile, TilesConfig as TilesConfig


_MODULES = {
    "reading.loading": ("load",),
    "schemas.repack": ("RepackConfig",),
    "reading.tensors": ("record_parser",),
    "formats.arrays": ("Array", "open_array"),
    "schemas.patches": ("PatchesConfig",),
    "jobs.patches.stitching": ("save_nifti", "stitch"),
    "pipelines.build": ("make_job",),
    "pipelines.streams": ("write",),
    "formats.containers.base": ("Container",),
    "jobs.build.samples": ("Sample",),
    "formats.images.encoded": ("EncodedImage",),
    "schemas.build": ("BuildConfig", "DatasetConfig"),
    "errors": ("RecordmillError", "Reject", "UsageError"),
    "execution": ("plan", "run"),
    "reading.collating": ("collate",),
    "reading.sampler": ("Sampler",),
    "reading.reader": ("RecordReader",),
    "schemas.coordinates": ("Coordinate", "CoordinatesConfig"),
    "schemas.objects": ("ObjectsConfig",),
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
__all__ = ["__version__", *(name for names in _MODULES.values() for name in names)]


def __getattr__(name: str) -> Any:
    if name == "transforms":
        return importlib.import_module(f"{__name__}.{name}")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
