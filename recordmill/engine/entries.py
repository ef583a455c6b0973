"""What is remembered of each converted input, so that it need not be converted again."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from recordmill.engine.checksums import Checksum


class Source(NamedTuple):
    """A file to copy records from."""

    path: str
    is_gzip: bool = False
    start: int = 0
    """Where in the file offset 0 lies, for a part that was joined to others."""
    blocks: tuple[tuple[int, ...], ...] = ()
    """As a part's. Without them, a gzip file may have a block table beside it."""


class Span(NamedTuple):
    """Records in a row. Offsets are into the inflated stream."""

    file: Any
    """Its number in a catalogue; a `Source` to copy from; or a key of `Tally.places`."""
    first: int
    records: int
    offset: int
    size: int
    crc32: int


@dataclass(slots=True)
class Entry:
    """One input's result. A converter adds its remarks and facts, and the engine all else."""

    records: int = 0
    remarks: list[tuple[str, str]] = field(default_factory=list)
    facts: Any = None
    """For the job's review. JSON must be able to hold them, and will turn tuples into lists."""
    spans: Sequence[Span] = ()
    """One for each series that it has records in. Empty if their place is not known."""
    fingerprint: str = ""
    is_reused: bool = False

    def remark(self, text: str, name: str) -> None:
        if (text, name) not in self.remarks:
            self.remarks.append((text, name))

    @property
    def can_be_copied(self) -> bool:
        return sum(span.records for span in self.spans) == self.records


@dataclass(frozen=True)
class Part:
    """A unit's result in a scratch file, such as a stretch of one shard."""

    order: int
    path: str
    stored: Checksum
    records: int = 0
    series: int = 0
    shard: int = 0
    inflated: Checksum = field(default_factory=Checksum)
    blocks: tuple[tuple[int, ...], ...] = ()
    """For gzip, each block's stored size, inflated size and number of records."""
    joined: tuple[str, int] | None = None
    """Where it lies if not at `path`: within a file that an earlier run joined."""

    @property
    def source(self) -> Source:
        path, start = self.joined or (self.path, 0)
        return Source(path, bool(self.blocks), start, self.blocks)
