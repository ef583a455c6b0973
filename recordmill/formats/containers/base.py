"""What every kind of container offers: ranges of rows that workers read on their own."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

from isal import igzip

from recordmill import storage
from recordmill.errors import InputError
from recordmill.formats.columns.rows import Rows
from recordmill.formats.columns.values import rows_for_a_function, rows_of_dicts
from recordmill.storage import FileInfo

RANGE_BYTES = 32 << 20
BATCH_BYTES = 8 << 20
BATCH_ROWS = 1 << 15
_LEAST_RANGE_BYTES = 1 << 20
_FEWEST_RANGES = 16
_GZIP_MAGIC = b"\x1f\x8b"


class Reading(NamedTuple):
    """What the flags say of how containers are read."""

    columns: tuple[str, ...] = ()
    """The paths that are needed. None are given if all are."""
    declared: Mapping[str, str] = {}
    """By column, the type that the user has given it."""
    is_for_a_function: bool = False
    max_row_mb: int = 256
    max_expansion: int = 250
    max_rows: int = 200_000_000


@functools.lru_cache(maxsize=4096)
def is_among(column: str, paths: tuple[str, ...]) -> bool:
    """A path stands for all that it holds, and for the column that holds it."""
    own, others = f"{column.casefold()}/", (f"{path.casefold()}/" for path in paths)
    return any(own.startswith(other) or other.startswith(own) for other in others)


def range_bytes(total: int) -> int:
    """Returns a size that keeps the cores busy, and each one's memory small."""
    return max(min(total // _FEWEST_RANGES, RANGE_BYTES), _LEAST_RANGE_BYTES)


@contextlib.contextmanager
def inflated(path: str) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """Opens a file that may be gzip. Yields its content, and the file as it is stored."""
    with storage.open_file(path) as stored:
        is_gzip = stored.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
        stored.seek(0)
        with igzip.open(stored) if is_gzip else contextlib.nullcontext(stored) as content:
            yield content, stored


class Container:
    """A file of rows.

    To add a format, subclass it, and name the class under the files' suffix in the
    `recordmill.containers` entry points.
    """

    has_parts = False
    """Whether FILE:NAME can choose among its content."""

    def __init__(self, file: FileInfo, part: str, reading: Reading) -> None:
        self.path, self.size, self.part, self.reading = file.path, file.size, part, reading
        self.notes: list[str] = []
        """Sentences for the summary, which `ranges` may add."""

    def ranges(self) -> Iterable[Any]:
        """Yields a small value, which pickle can hold, for each run of rows to read at once."""
        yield None

    def read(self, row_range: Any) -> Iterable[Any]:
        """Yields a range's rows, always in the same order: as dicts, or as Arrow's tables."""
        raise NotImplementedError

    def linked_files(self) -> list[FileInfo]:
        """Returns any other files that hold its values."""
        return []

    def wants(self, column: str) -> bool:
        """Tells whether the run needs this column. Others may be yielded too."""
        return not self.reading.columns or is_among(column, self.reading.columns)

    def rows_of(self, records: Sequence[Mapping[str, Any] | str]) -> Rows:
        """In the place of a row that could not be read, `records` has the reason."""
        return (rows_for_a_function if self.reading.is_for_a_function else rows_of_dicts)(records)

    def check_row_bytes(self, size: int, what: str) -> None:
        if size > self.reading.max_row_mb * 10**6:
            reason = f"{what} takes over {self.reading.max_row_mb:,} MB."
            raise InputError(self.path, reason, "If you trust the file, raise --max_row_mb.")

    def check_row_count(self, count: int) -> None:
        if count > self.reading.max_rows:
            reason = f"it has {count:,} rows, which is over {self.reading.max_rows:,}."
            raise InputError(self.path, reason, "If there is memory for them, raise --max_rows.")

    def damaged(self, cause: object) -> InputError:
        reason = f"it is cut off or damaged ({str(cause)[:300].rstrip('.')})."
        return InputError(self.path, reason, "Copy or export it again.")
