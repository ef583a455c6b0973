"""Reading a container's rows, with errors that name it."""

import contextlib
import gzip
import itertools
import tarfile
import urllib.parse
import zipfile
import zlib
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import pyarrow as pa
from isal import isal_zlib

from recordmill.batches import runs_of
from recordmill.errors import InputError
from recordmill.formats.columns.arrow import repeated
from recordmill.formats.columns.rows import CELLS, NAME, Rows
from recordmill.formats.columns.values import Unstorable
from recordmill.formats.containers import STREAM_SUFFIX, kind_of, load_kind
from recordmill.formats.containers.arrow_files import in_batches
from recordmill.formats.containers.base import Container, Reading
from recordmill.formats.files import blaming
from recordmill.inputs.input import Input
from recordmill.schemas.rows import RowsConfig

_DAMAGE: Any = (
    *(EOFError, ValueError, gzip.BadGzipFile, zlib.error, isal_zlib.error),
    *(tarfile.TarError, zipfile.BadZipFile, pa.ArrowInvalid),
)
_DICTS_PER_BATCH = 1024
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def reading_of(config: RowsConfig) -> Reading:
    has_a_function = bool(getattr(config, "convert", None))
    declared = {} if has_a_function else getattr(config, "features", None) or {}
    columns = (*config.columns, *config.named_columns) if config.columns else ()
    limits = config.max_row_mb, config.max_expansion, config.max_rows
    return Reading(columns, declared, has_a_function, *limits)


def name_of_rows(each: Input) -> str:
    """Returns what a container's rows are numbered after. The files of a stream share one name."""
    return each.name.rpartition("/")[0] if each.name.endswith(f".{STREAM_SUFFIX}") else each.name


def place_of_row(each: Input, number: int) -> str:
    """Returns what a reject names."""
    file = name_of_rows(each) if each.name.endswith(f".{STREAM_SUFFIX}") else each.path
    return f"{file}:{each.part}, row {number}" if each.part else f"{file}, row {number}"


@contextlib.contextmanager
def opened(each: Input, reading: Reading) -> Iterator[Container]:
    """Keep the block to reading: what it raises is blamed on the container."""
    container = load_kind(kind_of(each.path) or "")(each.files[0], each.part, reading)
    with blaming(each.path, each.files):
        try:
            yield container
        except Unstorable as error:
            remedy = "Leave it out with --columns, or save it in another form."
            raise InputError(each.path, f"its column {error}.", remedy) from error
        except OSError as error:
            if error.errno:
                raise
            raise container.damaged(error) from error
        except _DAMAGE as error:
            raise container.damaged(error) from error


def _batches(container: Container, row_range: Any) -> Iterator[Rows]:
    """Another package's container may yield dicts, or Arrow's tables."""
    read = container.read(row_range)
    for are_dicts, items in itertools.groupby(read, lambda each: isinstance(each, Mapping | str)):
        if are_dicts:
            yield from map(container.rows_of, runs_of(items, lambda _: 1, _DICTS_PER_BATCH))
            continue
        for item in items:
            yield from [item] if isinstance(item, Rows) else in_batches(item)


def _partition_cells(name: str) -> dict[str, str]:
    """Spark, pandas and Arrow take a column out of the files, and name folders such as site=A."""
    pairs = (folder.partition("=") for folder in name.split("/")[:-1] if "=" in folder[1:])
    return {column: urllib.parse.unquote(cell) for column, _, cell in pairs}


def read_rows(each: Input, row_range: Any, reading: Reading) -> Generator[Rows, None, None]:
    """Yields batches that are not empty, with the columns that the run needs."""
    with opened(each, reading) as container:
        for rows in _batches(container, row_range):
            for name, cell in _partition_cells(each.name).items():
                if name not in rows.columns and not rows.originals:
                    cells = repeated(cell, rows.count)
                    rows.columns[name] = (
                        pa.nulls(rows.count, cells.type) if cell == _HIVE_NULL else cells
                    )
                    rows.meanings[name] = CELLS
            needed = (
                name
                for name in rows.columns
                if container.wants(name) or rows.meanings.get(name) == NAME
            )
            if rows.count:
                yield rows.only(needed)
