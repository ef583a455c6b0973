"""Files that hold many rows, by their suffixes. A format's library is imported when it is met."""

import functools
import importlib.metadata
import pkgutil
from typing import TYPE_CHECKING

from recordmill.errors import RecordmillError

if TYPE_CHECKING:
    from recordmill.formats.containers.base import Container

ENTRY_POINTS = "recordmill.containers"
STREAM_SUFFIX = "stream"

_SUFFIXES = {
    "arrow_files:Parquet": "parquet pq parq",
    "arrow_files:Arrow": "arrow arrows feather ipc",
    "arrow_files:Stream": STREAM_SUFFIX,
    "delimited:Delimited": "csv tsv tab csv.gz tsv.gz tab.gz",
    "json_lines:JsonLines": "jsonl ndjson json jsonl.gz ndjson.gz json.gz",
    "array_files:Hdf5": "h5 hdf5 hdf he5",
    "array_files:Npz": "npz",
    "array_files:Npy": "npy",
    "zarr_groups:Zarr": "zarr",
    "archives:Tar": "tar tgz tar.gz",
    "archives:Zip": "zip",
    "sequences:Fasta": "fasta fa fna faa fas fasta.gz fa.gz fna.gz faa.gz fas.gz",
    "sequences:Fastq": "fastq fq fastq.gz fq.gz",
}
READABLE = "Parquet, Arrow, CSV, TSV, JSON Lines, HDF5, NPZ, .npy, Zarr, tar, zip, FASTA and FASTQ"


@functools.cache
def _classes_by_suffix() -> dict[str, str]:
    """Another package cannot take one of our suffixes."""
    found = importlib.metadata.entry_points(group=ENTRY_POINTS)
    others = {each.name.lower().lstrip("."): each.value for each in found}
    ours = {
        suffix: f"{__name__}.{name}" for name, own in _SUFFIXES.items() for suffix in own.split()
    }
    return others | ours


def kind_of(path: str) -> str | None:
    """Returns the name of its class, by its longest known suffix."""
    parts = path.rstrip("/").rpartition("/")[2].lower().split(".")
    suffixes = (".".join(parts[start:]) for start in range(1, len(parts)))
    return next(filter(None, map(_classes_by_suffix().get, suffixes)), None)


def load_kind(kind: str) -> "type[Container]":
    try:
        loaded: type[Container] = pkgutil.resolve_name(kind)
    except (ImportError, AttributeError) as error:
        raise RecordmillError(
            f"The container {kind} cannot be loaded: {error}. Mend or uninstall its package."
        ) from error
    return loaded
