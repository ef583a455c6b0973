"""One thing to convert or reject."""

import hashlib
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from recordmill import storage
from recordmill.errors import InputError, Reject
from recordmill.packed import NameIndex
from recordmill.schemas.volumes import Volume
from recordmill.storage.base import FileInfo

_INPUTS_AHEAD = 4
_MOST_READ_AHEAD_BYTES = 8 << 20


def _without_paths(value: Any) -> Any:
    """A volume's file is among the input's own, so only the array's name in it is news."""
    if isinstance(value, list | tuple):
        return [_without_paths(each) for each in value]
    return ("volume", value.dataset) if isinstance(value, Volume) else value


class Input(NamedTuple):
    """One thing to convert or reject."""

    name: str
    files: tuple[FileInfo, ...] = ()
    """As they were listed."""
    number: int = 0
    """Its place among the job's sorted inputs."""
    split: str = ""
    row: Mapping[str, Any] | None = None
    """Its row of the samples table."""
    place: str = ""
    """What a reject names, if not the first of its files."""
    about: str = ""
    """How a reject's reason begins, where several inputs may share a file."""
    group: str = ""
    label: str = ""
    """Its class, where classes are balanced across the splits."""
    extra: bytes = b""
    """An Example with the features that each of its records gets from the samples table."""
    content: str = ""
    """The size and the digest of its files' bytes. Empty until those have been read."""
    part: str = ""
    """For a file of rows: the group or array that was named with it."""
    cells: tuple[str, ...] = ()
    """Its line of the samples table, under the log's `columns`, for the catalogue."""

    def fingerprint(self) -> str:
        """Changes with anything of its own that its records may depend on.

        Once its content is known, it does not depend on where its files lie or on their times.
        """
        files = self.content or [tuple(file) for file in self.files]
        names = [self._own_name(file) for file in self.files]
        cells = sorted(self.row.items()) if self.row else ()
        row = [(key, _without_paths(value)) for key, value in cells]
        text = ascii((self.name, files, names, row, self.extra))
        return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()

    def _own_name(self, file: FileInfo) -> str:
        if self.place and file.path.startswith(self.place + "/"):
            return file.path.removeprefix(self.place)
        return file.path.rpartition("/")[2]

    def reject_for(self, error: InputError) -> Reject:
        return replace(error.reject, reason=self.about + error.reject.reason)

    @property
    def path(self) -> str:
        return self.place or self.files[0].path

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def reading_ahead(inputs: Sequence[Input]) -> Iterator[Input]:
    """Yields them, while the system reads the small files of the next few.

    Of a large file, only a part may be wanted, and the system reads ahead by itself.
    """
    asked = 0
    for at, each in enumerate(inputs):
        for coming in inputs[asked : at + _INPUTS_AHEAD]:
            for file in coming.files:
                if 0 < file.size <= _MOST_READ_AHEAD_BYTES:
                    storage.start_reading(file)
        asked = at + _INPUTS_AHEAD
        yield each


def index_of(inputs: Sequence[Input]) -> NameIndex[Input]:
    return NameIndex(inputs, operator.attrgetter("name"))
