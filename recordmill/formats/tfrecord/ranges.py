"""Reading a range of a plain file's bytes, so that many workers can share one file."""

from collections.abc import Iterator
from typing import IO

import numpy as np

from recordmill.formats.tfrecord.framing import HEADER, Frames, header_length
from recordmill.formats.tfrecord.scan import Scanner
from recordmill.formats.tfrecord.small_frames import header_candidates

_SEARCH_BYTES = 1 << 16


def next_header(file: IO[bytes], start: int, stop: int) -> int:
    """Returns `stop` if none starts before it. What it finds may lie within a payload."""
    for offset in range(start, stop, _SEARCH_BYTES):
        file.seek(offset)
        window = file.read(_SEARCH_BYTES + HEADER.size - 1)
        for at in header_candidates(np.frombuffer(window, np.uint8), 4).tolist():
            if header_length(window[at : at + HEADER.size]) is not None:
                return min(offset + int(at), stop)
    return stop


def frames_before(scanner: Scanner, stop: int | None) -> Iterator[Frames]:
    """Yields the frames that start before `stop`. Their bytes are valid until the next come."""
    for offset, frames in scanner if stop is None or scanner.offset < stop else ():
        if stop is not None and offset + frames.ends[-1] >= stop:
            yield frames.between(0, int(frames.ends.searchsorted(stop - offset)) + 1)
            return
        yield frames
