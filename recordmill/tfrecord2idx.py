"""A replacement for `slideflow.util.tfrecord2idx`, with the same functions and kinds of error.

Checksums are checked, any payload can be indexed, gzip is found by content, and a stale index is
not used. docs/reading.md lists the differences.
"""

import contextlib
import functools
import io
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill import storage
from recordmill.errors import InputError, RecordmillError
from recordmill.formats.tfrecord import index_files
from recordmill.formats.tfrecord.index import Index, build_index
from recordmill.formats.tfrecord.scan import Scanner
from recordmill.formats.tfrecord.streams import is_gzip_file
from recordmill.reading.access import Access, GzipAccess, access_file, checked_payload
from recordmill.reading.listed_files import heed_manifest
from recordmill.schemas.config import absolute_path
from recordmill.schemas.example import Example
from recordmill.schemas.features import feature_values
from recordmill.schemas.reading import IndexFormat, ReadLimits
from recordmill.storage import FileInfo

__all__ = [
    "FEATURE_DESCRIPTION",
    "TYPENAME_MAPPING",
    "EmptyTFRecordsError",
    "InvalidTFRecordIndex",
    "TFRecordsError",
    "TFRecordsIndexError",
    "create_index",
    "find_index",
    "get_locations_from_index",
    "get_tfrecord_by_index",
    "get_tfrecord_length",
    "index_has_locations",
    "load_index",
    "main",
    "process_record",
    "process_record_from_bytes",
    "read_tfrecord_length",
    "save_index",
]

TYPENAME_MAPPING = {"byte": "bytes_list", "float": "float_list", "int": "int64_list"}
FEATURE_DESCRIPTION = {"image_raw": "byte", "slide": "byte", "loc_x": "int", "loc_y": "int"}
_LIMITS = ReadLimits()


class TFRecordsError(Exception):
    """The file is damaged, or its record is not a tile."""


class TFRecordsIndexError(Exception):
    """The index lacks what was asked for, or is stale."""


class EmptyTFRecordsError(Exception):
    """The file has no records."""


class InvalidTFRecordIndex(IndexError):
    """There is no record of this number."""


class _DamagedFile(TFRecordsError, RuntimeError, OverflowError):
    """Slideflow raises one of these three, depending on where the damage lies."""


class _StaleIndex(TFRecordsIndexError, OSError):
    """To Slideflow's callers, an OSError means that the index must be built."""


@contextlib.contextmanager
def _damage_as_slideflows() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise _DamagedFile(str(error)) from error


def _data(tfrecord: str) -> FileInfo:
    file = storage.stat(os.fspath(tfrecord))
    if file:
        return file
    raise FileNotFoundError(f"There is no TFRecord file {tfrecord}")


@functools.lru_cache(maxsize=4096)
def _heeded(data: FileInfo) -> FileInfo:
    try:
        heed_manifest(str(absolute_path(data.path)), "use RecordReader with check_manifest=False")
    except RecordmillError as error:
        raise _DamagedFile(str(error)) from error
    return data


def _format_and_path(index_file: str) -> tuple[IndexFormat, str]:
    path = os.fspath(index_file)
    if not path.endswith((".npz", ".npy")):
        path += ".npy" if os.environ.get("SF_ALLOW_ZIP") == "0" else ".npz"
    return "npy" if path.endswith(".npy") else "slideflow", path


def create_index(tfrecord_file: str, index_file: str | None = None) -> str:
    """Checks every record and writes an index. Returns the path written."""
    data = _data(tfrecord_file)
    default = index_files.index_path(data.path, "npy").removesuffix(".npy")
    index_format, path = _format_and_path(index_file or default)
    if os.path.exists(path) and os.path.exists(data.path) and os.path.samefile(path, data.path):
        raise ValueError(f"{path} is the data file itself. Give the index another name.")
    with _damage_as_slideflows():
        index = build_index(data.path, _LIMITS, with_locations=index_format == "slideflow")
    storage.write_bytes(path, index_files.encode_index(index, index_format))
    return path


def save_index(
    index_array: NDArray[Any], index_file: str, locations: NDArray[Any] | None = None
) -> str:
    """Writes rows of offset and length, and their locations if each has one. Returns the path."""
    index_format, path = _format_and_path(index_file)
    rows, buffer = np.asarray(index_array, np.int64).reshape(-1, 2), io.BytesIO()
    if index_format == "npy":
        np.save(buffer, rows)
    elif locations is not None and len(rows) and np.shape(locations) == rows.shape:
        np.savez(buffer, rows, locations=np.asarray(locations, np.int64))
    else:
        np.savez(buffer, rows)
    storage.write_bytes(path, buffer.getbuffer())
    return path


def _matching(tfrecord: str) -> tuple[str, Index] | None:
    data = storage.stat(os.fspath(tfrecord))
    return data and index_files.matching_index(index_files.existing_indexes(data.path), data)


def _no_index(tfrecord: str) -> OSError:
    stale = index_files.existing_indexes(os.fspath(tfrecord))
    if stale:
        return _StaleIndex(f"{stale[0]} does not fit {tfrecord}. Call create_index again.")
    return FileNotFoundError(f"{tfrecord} has no index. Call create_index.")


def find_index(tfrecord: str) -> str | None:
    """Returns the path of an index that fits the file as it is now, or None."""
    found = _matching(tfrecord)
    return found[0] if found else None


def load_index(tfrecord: str) -> NDArray[np.int64] | None:
    """Returns the (N, 2) offsets and lengths, or None for an index file of no bytes."""
    found = _matching(tfrecord)
    if not found:
        raise _no_index(tfrecord)
    return found[1].rows() if _data(found[0]).size else None


def _locations(index: str) -> NDArray[np.int64] | None:
    try:
        return index_files.read_index(os.fspath(index)).locations
    except InputError as error:
        raise ValueError(str(error)) from error


def index_has_locations(index: str) -> bool:
    """Tells whether this index file has one location for each record."""
    return _locations(index) is not None


def get_locations_from_index(index: str) -> list[tuple[int, int]]:
    locations = _locations(index)
    if locations is None:
        raise TFRecordsIndexError(f"{index} has no locations. Only an .npz index of tiles does.")
    return [(x, y) for x, y in locations.tolist()]


def get_tfrecord_length(tfrecord: str) -> int:
    """Counts the records by the index, or by scanning if none fits."""
    found = _matching(_heeded(_data(tfrecord)).path)
    return len(found[1]) if found else read_tfrecord_length(tfrecord)


def read_tfrecord_length(tfrecord: str) -> int:
    """Counts the records by scanning. A damaged file is an error, not 0."""
    with _damage_as_slideflows():
        return len(build_index(_heeded(_data(tfrecord)).path, _LIMITS))


@functools.lru_cache(maxsize=256)
def _indexed(data: FileInfo) -> Access:
    """Kept by the file's size and time too, so an index is loaded once and not used when stale."""
    if not _matching(data.path):
        raise _no_index(data.path)
    return access_file(data, _LIMITS)


def _number(index: int, count: int, tfrecord: str) -> int:
    if not count:
        raise EmptyTFRecordsError(f"{tfrecord} has no records.")
    if not -count <= index < count:
        raise InvalidTFRecordIndex(f"Record {index} is out of range: {tfrecord} has {count}.")
    return int(index) % count


def _payload(data: FileInfo, index: int, index_array: NDArray[Any] | None) -> bytes:
    if index == 0 or not data.size:
        with storage.open_file(data.path) as file:
            for _, frames in Scanner(data.path, file, _LIMITS):
                return next(frames.payloads())
        raise EmptyTFRecordsError(f"{data.path} has no records.")
    if index_array is None:
        access = _indexed(data)
        return access.open()(_number(index, len(access), data.path))
    rows = np.asarray(index_array).reshape(-1, 2)
    number = _number(index, len(rows), data.path)
    offset, size = map(int, rows[number])
    if is_gzip_file(data.path):
        return GzipAccess(data, Index(np.array([offset, offset + size]))).open()(0)
    frame = storage.read_bytes(data.path, offset, min(size, data.size))
    return checked_payload(frame, size, data.path, number, offset)


def get_tfrecord_by_index(
    tfrecord: str,
    index: int,
    *,
    compression_type: str | None = None,
    index_array: NDArray[Any] | None = None,
) -> dict[str, Any]:
    """Returns one tile, as `process_record_from_bytes` does. Record 0 needs no index."""
    if compression_type not in ("gzip", None):
        raise ValueError(f"compression_type must be 'gzip' or None, not {compression_type!r}")
    with _damage_as_slideflows():
        payload = _payload(_heeded(_data(tfrecord)), index, index_array)
    try:
        return process_record_from_bytes(payload)
    except TFRecordsError as error:
        raise TFRecordsError(f"{tfrecord}, record {index}: {error}") from None


def process_record_from_bytes(bytes_view: bytes | bytearray | memoryview) -> dict[str, Any]:
    """Returns `slide` as text, `image_raw` as bytes, and `loc_x` and `loc_y` if it has both."""
    features = Example.FromString(bytes(bytes_view)).features.feature
    slide, image = (features[name].bytes_list.value for name in ("slide", "image_raw"))
    x, y = (features[name].int64_list.value for name in ("loc_x", "loc_y"))
    if not slide or not image:
        raise TFRecordsError("The record is not a tile: it lacks 'slide' or 'image_raw'.")
    tile = {"image_raw": image[0], "slide": slide[0].decode()}
    return tile | ({"loc_x": np.int64(x[0]), "loc_y": np.int64(y[0])} if x and y else {})


def process_record(
    record: bytes | bytearray | memoryview, description: Mapping[str, str] | None = None
) -> dict[str, NDArray[Any]]:
    """Returns an array for each described feature. Bytes come as uint8."""
    features = Example.FromString(bytes(record)).features.feature
    wanted = FEATURE_DESCRIPTION if description is None else description
    arrays = {}
    for name in wanted:
        if name not in features:
            raise KeyError(f"The record has no feature '{name}'. It has {sorted(features)}.")
        kind = features[name].WhichOneof("kind")
        typename = wanted[name] if isinstance(wanted, Mapping) else None
        if typename and kind != TYPENAME_MAPPING[typename]:
            raise TypeError(f"The feature '{name}' is a {kind}, not of type '{typename}'.")
        values = feature_values(features[name])
        is_bytes = values.dtype == object
        arrays[name] = np.frombuffer(b"".join(values[:1]), np.uint8) if is_bytes else values
    return arrays


def main() -> None:
    """The command line: the data file's path, then the index's."""
    if len(sys.argv) != 3:
        print("usage: python -m recordmill.tfrecord2idx TFRECORD INDEX", file=sys.stderr)
        sys.exit(2)
    try:
        create_index(*sys.argv[1:])
    except (TFRecordsError, OSError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
