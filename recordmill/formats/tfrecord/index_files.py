"""Index files: their formats, their names, and finding the one that fits a data file."""

import contextlib
import functools
import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill import storage
from recordmill.errors import InputError
from recordmill.formats.files import NPY_ERRORS
from recordmill.formats.tfrecord.framing import OVERHEAD
from recordmill.formats.tfrecord.index import Index, matches
from recordmill.schemas.manifest import OWN_FOLDER
from recordmill.schemas.reading import IndexFormat
from recordmill.storage import FileInfo

FORMAT_VERSION = 1
INDEX_SUFFIX = ".index.npz"
_RECORDS_SUFFIX = re.compile(r"(?<=.)\.tfrecords?$")
_ROWS_PER_BATCH = 1 << 16
# Ours are stored, and rows that deflate further than this are not offsets.
_MOST_ZIP_EXPANSION = 100

Stat = Callable[[str], FileInfo | None]


def index_path(data_path: str, index_format: IndexFormat, output_dir: str | None = None) -> str:
    """Beside `train-00000-of-00004`, an index would match the trainer's `train-*`."""
    folder, name = storage.split(data_path)
    stem = _RECORDS_SUFFIX.sub("", name)
    names = {"slideflow": stem + INDEX_SUFFIX, "npy": f"{stem}.index.npy", "dali": f"{name}.idx"}
    default = folder if stem != name else storage.join(folder, OWN_FOLDER)
    return storage.join(output_dir or default, names[index_format])


def format_of(path: str) -> IndexFormat | None:
    """Returns None for an index file in a format that we only read."""
    if path.endswith((".npz", ".npy")):
        return "slideflow" if path.endswith(".npz") else "npy"
    return "dali" if storage.read_bytes(path, 0, 2) in (b"0 ", b"") else None


def _candidates(data_path: str, index_dir: str | None) -> Iterator[str]:
    folder, name = storage.split(data_path)
    # Slideflow drops any last suffix, so its index of one shard may be named for all of them.
    stems = dict.fromkeys([_RECORDS_SUFFIX.sub("", name), name.rpartition(".")[0] or name])
    suffixes = (INDEX_SUFFIX, ".index.npy", ".index", ".tfindex", ".idx")
    names = dict.fromkeys([*(stem + end for stem in stems for end in suffixes), f"{name}.idx"])
    places = [*filter(None, [index_dir]), folder, storage.join(folder, OWN_FOLDER)]
    return (storage.join(place, each) for each in names for place in places)


def encode_index(index: Index, index_format: IndexFormat) -> memoryview:
    buffer = io.BytesIO()
    if index_format == "dali":
        for start in range(0, len(index), _ROWS_PER_BATCH):
            rows = index.rows(start, start + _ROWS_PER_BATCH)
            buffer.write(b"%d %d\n" * len(rows) % tuple(rows.ravel().tolist()))
    elif index_format == "npy":
        np.save(buffer, index.rows())
    else:
        stamp = index.stamp and np.array([FORMAT_VERSION, *index.stamp], np.int64)
        extras = {"locations": index.locations, "members": index.members, "recordmill": stamp}
        arrays: dict[str, Any] = {key: each for key, each in extras.items() if each is not None}
        np.savez(buffer, index.rows(), **arrays)
    return buffer.getbuffer()


def _pairs(values: Any) -> NDArray[np.int64]:
    pairs = np.asarray(values)
    if pairs.size and (pairs.dtype.kind not in "iu" or pairs.shape[-1:] != (2,)):
        raise ValueError("expected two whole numbers per record")
    return pairs.astype(np.int64, copy=False).reshape(-1, 2)


def index_from_rows(rows: Any, **extras: Any) -> Index:
    pairs = _pairs(rows)
    edges = np.append(pairs[:, 0], pairs[-1].sum() if len(pairs) else 0)
    if edges[0] or (np.diff(edges) != pairs[:, 1]).any() or (pairs[:, 1] < OVERHEAD).any():
        raise ValueError("its frames do not follow one another from offset 0")
    return Index(edges, **extras)


def _decode_npz(data: bytes) -> Index:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(each.file_size for each in archive.infolist()) > _MOST_ZIP_EXPANSION * len(data):
            raise ValueError("it inflates far more than an index can")
    with np.load(io.BytesIO(data)) as arrays:
        rows, locations = _pairs(arrays["arr_0"]), arrays.get("locations")
        # Slideflow stores the key without locations, and with fewer of them than records.
        aligned = locations is not None and len(rows) and locations.shape == rows.shape
        stamp = arrays["recordmill"].tolist() if "recordmill" in arrays else None
        return index_from_rows(
            rows,
            locations=_pairs(locations) if aligned else None,
            members=_pairs(arrays["members"]) if stamp and "members" in arrays else None,
            stamp=stamp and (stamp[1], stamp[2]),
        )


def _decode(data: bytes) -> Index:
    if data.startswith(b"PK\x03\x04"):
        return _decode_npz(data)
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        return index_from_rows(np.load(io.BytesIO(data)))
    # tfr-reader's: a count, and then each frame's start, end and payload size.
    if len(data) == 8 + 24 * int.from_bytes(data[:8], "little"):
        starts, ends, _ = np.frombuffer(data, "<i8", offset=8).reshape(-1, 3).T
        return index_from_rows(np.column_stack([starts, ends - starts]))
    with warnings.catch_warnings(action="ignore"):
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig")
        return index_from_rows(np.loadtxt(text, np.int64, ndmin=2))


def read_index(path: str) -> Index:
    """Reads any of the formats, judging by content. Nothing in the file is unpickled."""
    data = storage.read_bytes(path)
    try:
        return _decode(data)
    except (*NPY_ERRORS, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        remedy = "Rebuild it with 'recordmill index --overwrite'."
        raise InputError(path, f"it is not a readable index: {error}.", remedy) from error


def existing_indexes(
    data_path: str, index_dir: str | None = None, stat: Stat = storage.stat
) -> list[str]:
    return [path for path in _candidates(data_path, index_dir) if stat(path)]


def matching_index(paths: list[str], data: FileInfo) -> tuple[str, Index] | None:
    """Returns the first of these index files that describes `data` as it is now."""
    for path in paths:
        with contextlib.suppress(InputError):
            index = read_index(path)
            if matches(index, data):
                return path, index
    return None


def stat_by_listing() -> Stat:
    """Returns a `stat` that lists each remote folder once, in place of a request per name."""

    @functools.cache
    def listing(folder: str) -> dict[str, FileInfo]:
        return {file.path: file for file in storage.list_files(folder)}

    def stat(path: str) -> FileInfo | None:
        return (
            listing(storage.split(path)[0]).get(path)
            if storage.is_url(path)
            else storage.stat(path)
        )

    return stat
