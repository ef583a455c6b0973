"""Copies of a dataset's files that lack some of their records."""

import io
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
from numpy.typing import NDArray

from recordmill import storage
from recordmill.dataset.checksums import TRUSTED, Checksum
from recordmill.formats.tfrecord.framing import Frames
from recordmill.formats.tfrecord.gzip_blocks import (
    GZIP_HEADER,
    BlockCutter,
    deflate_block,
    gzip_trailer,
)
from recordmill.formats.tfrecord.scan import Scanner

Numbers = NDArray[np.int64]


def _frames_without(path: str, dropped: Numbers) -> Iterator[Frames]:
    first = 0
    with storage.open_file(path) as file:
        for _, frames in Scanner(path, file, TRUSTED):
            numbers = np.arange(first, first + len(frames.ends))
            first += len(numbers)
            is_kept = ~np.isin(numbers, dropped)
            if is_kept.any():
                yield frames.picked(is_kept)


def _write_gzip(batches: Iterable[Frames], file: IO[bytes]) -> Numbers:
    """Returns the block table."""
    cutter, inflated, rows = BlockCutter(), Checksum(), [(len(GZIP_HEADER), 0, 0)]

    def write(blocks: Iterable[tuple[bytearray, int]]) -> None:
        for block, records in blocks:
            deflated = deflate_block(block)
            file.write(deflated)
            inflated.update(block)
            rows.append((len(deflated), len(block), records))

    file.write(GZIP_HEADER)
    for frames in batches:
        write(cutter.add(frames))
    write(cutter.flush())
    file.write(gzip_trailer(inflated.crc32, inflated.size))
    return np.array(rows, "<i8").cumsum(axis=0)


def write_array(path: str, values: NDArray[np.generic]) -> None:
    buffer = io.BytesIO()
    np.save(buffer, values)
    storage.write_bytes(path, buffer.getbuffer(), durable=True)


def copy_records_without(source: str, target: str, dropped: Numbers, gzip: bool) -> Numbers | None:
    """Returns the block table of a gzip file."""
    with storage.create(target, durable=True) as file:
        if gzip:
            return _write_gzip(_frames_without(source, dropped), file)
        for frames in _frames_without(source, dropped):
            file.write(frames.data)
    return None


def copy_rows_without(source: str, target: str, dropped: Numbers) -> None:
    """For an array with a row for each record, such as a pyramid's labels."""
    values = np.load(io.BytesIO(storage.read_bytes(source)))
    write_array(target, np.delete(values, dropped, axis=0))
