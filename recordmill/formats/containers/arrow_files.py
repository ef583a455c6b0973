"""Parquet, Arrow's own files, and the files in which a stream of records waits."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from recordmill import storage
from recordmill.batches import runs_of
from recordmill.formats.columns.rows import Rows
from recordmill.formats.containers.base import BATCH_BYTES, BATCH_ROWS, Container, range_bytes
from recordmill.formats.files import kept_open

_FILE_MAGIC = b"ARROW1"
_BUFFER_BYTES = 1 << 20
# Encoded numbers may be far smaller than their values.
_LEAST_VALUE_BYTES = 4


@contextlib.contextmanager
def open_for_arrow(path: str) -> Iterator[Any]:
    with storage.open_file(path) if storage.is_url(path) else pa.OSFile(path) as file:
        yield file


@contextlib.contextmanager
def _open_parquet(path: str) -> Iterator[Any]:
    with open_for_arrow(path) as file:
        yield pyarrow.parquet.ParquetFile(
            file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )


def in_batches(table: Any) -> Iterator[Rows]:
    step = max(min(BATCH_BYTES * table.num_rows // (table.nbytes + 1), BATCH_ROWS), 1)
    for start in range(0, table.num_rows, step):
        yield Rows.of_arrow(table.slice(start, step))


class Parquet(Container):
    """A range is some row groups."""

    def _bytes_of(self, group: Any) -> int:
        columns = map(group.column, range(group.num_columns))
        return sum(
            max(each.total_uncompressed_size, each.num_values * _LEAST_VALUE_BYTES)
            for each in columns
            if self.wants(each.path_in_schema.partition(".")[0]) or "." in each.path_in_schema
        )

    def ranges(self) -> Iterator[list[int]]:
        with kept_open(_open_parquet, self.path) as file:
            self.check_row_count(file.metadata.num_rows)
            groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
        sizes = list(map(self._bytes_of, groups))
        for group, size in zip(groups, sizes, strict=True):
            self.check_row_bytes(size // max(group.num_rows, 1), "a row")
        yield from runs_of(range(len(groups)), sizes.__getitem__, range_bytes(sum(sizes)))

    def read(self, row_range: list[int]) -> Iterator[Rows]:
        with kept_open(_open_parquet, self.path) as file:
            groups = list(map(file.metadata.row_group, row_range))
            rows, size = sum(each.num_rows for each in groups), sum(map(self._bytes_of, groups))
            step = max(min(BATCH_BYTES * rows // (size + 1), BATCH_ROWS), 1)
            names = list(filter(self.wants, file.schema_arrow.names))
            columns = names if self.reading.columns else None
            for batch in file.iter_batches(step, row_range, columns, use_threads=False):
                yield Rows.of_arrow(batch.replace_schema_metadata(file.schema_arrow.metadata))


class Arrow(Container):
    """Arrow's file format, which Feather is too, or its stream format, as Hugging Face saves.

    A range is some record batches. A stream has no index, so it is read from its start.
    """

    def _is_a_stream(self) -> bool:
        return storage.read_bytes(self.path, 0, len(_FILE_MAGIC)) != _FILE_MAGIC

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        """A batch that is passed over in a mapped file is not read."""
        is_remote = storage.is_url(self.path)
        with storage.open_file(self.path) if is_remote else pa.memory_map(self.path) as file:
            yield pa.ipc.open_stream(file) if self._is_a_stream() else pa.ipc.open_file(file)

    def ranges(self) -> Iterator[range]:
        with self._opened() as reader:
            count = sum(1 for _ in reader) if self._is_a_stream() else reader.num_record_batches
        step = max(range_bytes(self.size) * count // self.size, 1)
        yield from (range(start, min(start + step, count)) for start in range(0, count, step))

    def read(self, row_range: range) -> Iterator[Rows]:
        with self._opened() as reader:
            if self._is_a_stream():
                numbered = zip(range(row_range.stop), reader, strict=False)
                batches = (batch for number, batch in numbered if number in row_range)
            else:
                batches = (reader.get_batch(number) for number in row_range)
            for batch in batches:
                # Offsets that lead outside of their buffers would crash the process.
                batch.validate(full=True)
                self.check_row_bytes(batch.nbytes // max(batch.num_rows, 1), "a row")
                yield from in_batches(batch)


class Stream(Container):
    """Arrow streams end to end, since each batch of a user's records has types of its own."""

    @staticmethod
    def encode(rows: Rows) -> Any:
        table, sink = rows.to_arrow(), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return sink.getvalue()

    def read(self, row_range: None) -> Iterator[Rows]:
        with open_for_arrow(self.path) as file:
            while file.tell() < self.size:
                yield Rows.of_arrow(pa.ipc.open_stream(file).read_all())
