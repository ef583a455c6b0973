"""An index: where each frame of one file lies. Building one, and telling whether one is stale."""

import array
import hashlib
from dataclasses import dataclass
from typing import IO

import numpy as np
from numpy.typing import NDArray

from recordmill import storage
from recordmill.formats.tfrecord.framing import HEADER, OVERHEAD, header_length
from recordmill.formats.tfrecord.locations import tile_locations
from recordmill.formats.tfrecord.scan import Scanner
from recordmill.formats.tfrecord.streams import SNIFF_BYTES, detect_compression
from recordmill.schemas.reading import ReadLimits
from recordmill.storage import FileInfo

_FINGERPRINT_BYTES = 4096
_SPOT_CHECKS = 8


@dataclass(frozen=True, eq=False)
class Index:
    edges: NDArray[np.int64]
    """Each frame's offset, and then the end of the last. In gzip, those of the inflated stream."""
    locations: NDArray[np.int64] | None = None
    """One x, y per record."""
    members: NDArray[np.int64] | None = None
    """In gzip, the file offset and the inflated offset of places where inflating can start."""
    stamp: tuple[int, int] | None = None
    """The data file's size and fingerprint. Only our own .npz files keep it."""

    def __len__(self) -> int:
        return len(self.edges) - 1

    def agrees_with(self, other: "Index") -> bool:
        """Compares all that both have."""
        pairs = (
            (self.edges, other.edges),
            (self.locations, other.locations),
            (self.stamp, other.stamp),
        )
        return all(
            np.array_equal(ours, its) for ours, its in pairs if ours is not None and its is not None
        )

    def rows(self, start: int = 0, stop: int | None = None) -> NDArray[np.int64]:
        """Returns each frame's offset and length, as index files have them."""
        edges = self.edges[start : None if stop is None else stop + 1]
        rows = np.empty((len(edges) - 1, 2), np.int64)
        rows[:, 0] = edges[:-1]
        np.subtract(edges[1:], edges[:-1], out=rows[:, 1])
        return rows


def _stamp(file: IO[bytes], size: int) -> tuple[int, int]:
    """Leaves out the modification time, so that an index stays valid when a dataset is copied."""
    digest = hashlib.sha256()
    for offset in (0, max(size - _FINGERPRINT_BYTES, 0)):
        file.seek(offset)
        digest.update(file.read(_FINGERPRINT_BYTES))
    return size, int.from_bytes(digest.digest()[:7], "little")


def build_index(path: str, limits: ReadLimits, *, with_locations: bool = False) -> Index:
    """Reads the whole file. Raises InputError at its first damage."""
    edges = array.array("q", [0])
    locations = array.array("q") if with_locations else None
    with storage.open_file(path) as file:
        scanner = Scanner(path, file, limits, keep_large=with_locations)
        for offset, frames in scanner:
            edges.frombytes((frames.ends + offset).data.cast("B"))
            if locations is not None and (found := tile_locations(frames)):
                locations.fromlist(found)
            else:
                locations, scanner.keep_large = None, False
        return Index(
            np.frombuffer(edges, np.int64),
            np.frombuffer(locations, np.int64).reshape(-1, 2) if locations else None,
            np.array(scanner.inflater.members, np.int64) if scanner.inflater else None,
            _stamp(file, file.tell()),
        )


def matches(index: Index, data: FileInfo) -> bool:
    """Tells, from a few small reads, whether `index` describes the file as it is now."""
    with storage.open_file(data.path) as file:
        if index.stamp:
            return index.stamp == _stamp(file, data.size)
        if detect_compression(data.path, file.read(SNIFF_BYTES)):
            # The trailer has the inflated size of the last member, so this fits one member only.
            file.seek(data.size - 4)
            return int.from_bytes(file.read(4), "little") == int(index.edges[-1]) % 2**32
        if index.edges[-1] != data.size:
            return False
        for record in np.linspace(0, len(index) - 1, min(len(index), _SPOT_CHECKS), dtype=int):
            start, end = index.edges[record : record + 2].tolist()
            file.seek(start)
            if header_length(file.read(HEADER.size)) != end - start - OVERHEAD:
                return False
    return True
