"""What is remembered of each converted input, so that it need not be converted again."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from recordmill.dataset.checksums import Checksum
from recordmill.schemas.description import ImageForm, ImageForms, merged_forms

_FORMS = TypeAdapter(ImageForms)


@functools.lru_cache(maxsize=1024)
def _with_forms(known: str, forms: tuple[tuple[str, ImageForm], ...]) -> str:
    merged = merged_forms([_FORMS.validate_json(known or "{}"), dict(forms)])
    return _FORMS.dump_json(merged).decode()


def image_forms(entries: Iterable["Entry"]) -> ImageForms:
    """Returns none unless those of every input with records are known."""
    texts = {each.images for each in entries if each.records}
    return {} if "" in texts else merged_forms(map(_FORMS.validate_json, texts))


class Source(NamedTuple):
    """A file to copy records from."""

    path: str
    is_gzip: bool = False
    start: int = 0
    """Where in the file offset 0 lies, for a part that was joined to others."""
    blocks: tuple[tuple[int, ...], ...] = ()
    """As a part's."""
    block_table: str = ""
    """The path of a published gzip file's table of blocks, if it has one."""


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
    images: str = ""
    """The forms of its image files, as JSON. Many inputs share one such text."""
    is_kept: bool = False
    """Whether its records stay where they are, in shards of the parent version."""
    mix: int = 0
    """Where records are shuffled singly: the mix whose files hold them."""

    def saw_images(self, forms: ImageForms) -> None:
        self.images = _with_forms(self.images, tuple(forms.items()))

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
    """Where it lies if not at `path`: within a file of several parts."""

    @property
    def source(self) -> Source:
        path, start = self.joined or (self.path, 0)
        return Source(path, bool(self.blocks), start, self.blocks)
