"""Records and tables from a user's program, as batches of rows in files that workers can read."""

import dataclasses
import io
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from recordmill import storage
from recordmill.errors import RecordmillError, UsageError
from recordmill.formats.columns.arrow import plain
from recordmill.formats.columns.rows import Rows
from recordmill.formats.columns.values import Unstorable, column_of, column_of_array, rows_of_dicts
from recordmill.formats.containers import STREAM_SUFFIX
from recordmill.formats.containers.arrow_files import Stream, in_batches
from recordmill.formats.containers.base import BATCH_BYTES, BATCH_ROWS
from recordmill.formats.images.encoded import EncodedImage
from recordmill.inputs.splits.given import split_named
from recordmill.jobs.build.columns import whole_array
from recordmill.schemas.build import BuildConfig
from recordmill.schemas.config import PathLike, absolute_path
from recordmill.schemas.manifest import OWN_FOLDER
from recordmill.schemas.validation import make_config

RECORDS = "records"
"""What a stream's rows are numbered after."""

_FILE_BYTES = 16 << 20
_BYTES_PER_VALUE = 40
_UNCHANGING = (int, float, bool, type(None))
_HUGGING_FACE_ROWS = 256


class RecordBatcher:
    """Copies each record when it comes, since a generator may fill the same array for the next."""

    def __init__(self) -> None:
        self._records: list[Any] = []
        self._size = 0

    def copy_of(self, value: Any) -> Any:
        self._size += _BYTES_PER_VALUE
        if type(value) in _UNCHANGING or isinstance(value, np.generic):
            return value
        if isinstance(value, str | bytes | EncodedImage):
            self._size += len(value.data if isinstance(value, EncodedImage) else value)
            return value
        if hasattr(value, "_asdict"):
            value = value._asdict()
        elif dataclasses.is_dataclass(value):
            value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        if isinstance(value, Mapping):
            return {name: self.copy_of(each) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.copy_of, value))
        if isinstance(value, bytearray | memoryview):
            return self.copy_of(bytes(value))
        if isinstance(value, Image.Image) and value.mode in ("1", "L", "LA", "P", "RGB", "RGBA"):
            value.save(file := io.BytesIO(), "PNG", compress_level=1)
            return self.copy_of(EncodedImage(file.getvalue()))
        if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
            array = value if isinstance(value, np.ndarray) else whole_array(value)
            if array is None:
                return [self.copy_of(each) for each in pa.array(value).to_pylist()]
            self._size += array.nbytes
            return array.copy()[()]
        return value

    def add(self, record: Any) -> Iterator[Rows]:
        copy = self.copy_of(record)
        is_a_dict = isinstance(copy, dict)
        self._records.append(copy if is_a_dict else f"it is a {type(record).__name__}, not a dict.")
        if self._size >= BATCH_BYTES or len(self._records) >= BATCH_ROWS:
            yield from self.flush()

    def flush(self) -> Iterator[Rows]:
        records, self._records, self._size = self._records, [], 0
        if records:
            yield rows_of_dicts(records)


def _from_pandas(frame: Any) -> Iterator[Rows]:
    """An index is a column if it has a name, or is not just the rows' numbers."""
    if any(frame.index.names) or frame.index.dtype.kind != "i":
        frame = frame.reset_index()
    if frame.columns.has_duplicates:
        raise UsageError("Two of the table's columns have one name. Rename one.")
    start, step = 0, 64
    while start < len(frame):
        some, start = frame.iloc[start : start + step], start + step
        rows = Rows({}, len(some))
        for label, series in some.items():
            name, faults = str(label), dict[int, str]()
            if series.dtype == object:
                # There NaN stands for a missing text or list.
                values = series.where(series.notna(), None).tolist()
                rows.columns[name], faults = column_of(
                    RecordBatcher().copy_of(values), name, rows.meanings
                )
            elif isinstance(series.dtype, np.dtype):
                rows.columns[name], faults = column_of_array(series.to_numpy(), name, rows.meanings)
            else:
                rows.columns[name] = plain(pa.array(series))
            rows.faults |= faults
        size = sum(column.nbytes for column in rows.columns.values()) + 1
        step = max(min(BATCH_BYTES * rows.count // size, BATCH_ROWS), 1)
        yield rows


def _from_hugging_face(dataset: Any) -> Iterator[Rows]:
    """One that was made from a folder holds only its images' paths, so those are read here."""
    from datasets.table import embed_table_storage

    for table in dataset.with_format("arrow").iter(_HUGGING_FACE_ROWS):
        if dataset.features:
            table = table.replace_schema_metadata(dataset.features.arrow_schema.metadata)
            table = embed_table_storage(table)
        yield from in_batches(table)


def _is_of(value: Any, module: str, *classes: str) -> bool:
    # Whoever made one of its objects has imported it.
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in classes)


def batches_of(data: Any) -> Iterator[Rows]:
    if _is_of(data, "pandas", "DataFrame"):
        yield from _from_pandas(data)
    elif _is_of(data, "datasets", "Dataset", "IterableDataset"):
        yield from _from_hugging_face(data)
    elif hasattr(data, "__arrow_c_stream__"):
        for batch in pa.RecordBatchReader.from_stream(data):
            yield from in_batches(batch)
    elif isinstance(data, str | bytes | os.PathLike) or not isinstance(data, Iterable):
        raise UsageError("write takes dicts or a table. For files, use 'recordmill build --rows'.")
    else:
        batcher = RecordBatcher()
        for record in _rows_of_columns(data) if isinstance(data, Mapping) else data:
            yield from batcher.add(record)
        yield from batcher.flush()


def _rows_of_columns(columns: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    lengths = {
        len(each) if isinstance(each, Sized) and not isinstance(each, str) else -1
        for each in columns.values()
    }
    if len(lengths) != 1 or -1 in lengths:
        raise UsageError("The dict's values are not columns of one length. Give a list of dicts.")
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def streams_in(data: Any) -> dict[str, Any]:
    """Returns them by what their rows are numbered after. A dict of splits has one for each."""
    if not isinstance(data, Mapping) or not any(split_named(str(name)) for name in data):
        return {RECORDS: data}
    odd = [name for name in data if not split_named(str(name))]
    if odd:
        raise UsageError(f"'{odd[0]}' is none of the splits train, val and test. Leave it out.")
    return {f"{name}/{RECORDS}": each for name, each in data.items()}


class Spool:
    """Writes batches into files of a folder. Each file is a range, which one worker reads."""

    def __init__(self, folder: str, prefix: str = "") -> None:
        self.paths: list[str] = []
        self._start, self._size = storage.join(folder, prefix), 0
        self._waiting: list[Any] = []

    def add(self, batches: Iterable[Rows]) -> None:
        try:
            for rows in batches:
                self._waiting.append(Stream.encode(rows))
                self._size += len(self._waiting[-1])
                if self._size >= _FILE_BYTES:
                    self.flush()
        except Unstorable as error:
            message = f"The records' column {error}. Nothing was written. Give it another form."
            raise RecordmillError(message, code="bad_input") from error

    def flush(self) -> None:
        if self._waiting:
            self.paths.append(f"{self._start}{len(self.paths):08}.{STREAM_SUFFIX}")
            with storage.create(self.paths[-1]) as file:
                file.writelines(self._waiting)
        self._waiting, self._size = [], 0


def stream_config(
    output_dir: PathLike, folder_suffix: str, flags: Mapping[str, Any]
) -> BuildConfig:
    """Its one input is the folder in which the rows wait."""
    if flags.keys() & {"inputs", "rows", "output_dir"}:
        raise UsageError("The records are the inputs. Leave out inputs, rows and output_dir.")
    output = str(absolute_path(output_dir))
    folder = storage.join(output, OWN_FOLDER, BuildConfig.job + folder_suffix)
    return make_config(
        BuildConfig, {**flags, "inputs": folder, "output_dir": output, "rows": True}, {}
    )
