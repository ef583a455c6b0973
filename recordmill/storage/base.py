"""What recordmill needs from a place that holds files."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple, Protocol

# Requests to an object store mostly wait.
PARALLEL_REQUESTS = 16

ReadAt = Callable[[int, int], bytes]
"""Takes a size and an offset. Returns fewer bytes only at the end of the file."""


class FileInfo(NamedTuple):
    path: str
    size: int
    modified_ns: int
    stamp: int = 0
    """Changes with the bytes, even if the time is put back: ctime and inode, or an object's tag."""


@dataclass
class Tree:
    """The visible files in a folder and below, by relative path with forward slashes."""

    files: dict[str, FileInfo] = field(default_factory=dict)
    folder_links: dict[str, str] = field(default_factory=dict)
    """Links that were not followed, since the folder is listed under the other name."""
    file_links: dict[str, str] = field(default_factory=dict)
    """Listed files that are links to another listed file."""


def is_hidden(name: str, but: str = "") -> bool:
    return name != but and (name.startswith(".") or name == "__MACOSX")


class Store(Protocol):
    def stat(self, path: str) -> FileInfo | None:
        """Returns None if there is no such file."""

    def list(self, folder: str, *, recursive: bool) -> Iterator[FileInfo]:
        """Yields the files in a folder, hidden ones too, in any order. A missing one has none."""

    def walk(self, folder: str, also: str) -> Tree:
        """Enters each folder once, and no hidden one but those named `also`."""

    def sync(self, path: str) -> None:
        """Waits until a file's bytes, or a folder's names, would survive a power cut."""

    def open(self, path: str) -> IO[bytes]:
        """Opens a file for reading and seeking. Raises FileNotFoundError."""

    def open_at_random(self, path: str) -> ReadAt:
        """Opens a file for threads and forks to share. It closes when the result is dropped."""

    def key_value_spec(self, folder: str) -> dict[str, Any]:
        """Tells TensorStore, which has clients of its own, how to reach a folder."""

    def create(self, path: str, *, durable: bool) -> AbstractContextManager[IO[bytes]]:
        """Opens a file that appears, whole, only if the block ends without an exception."""

    def create_if_absent(self, path: str, data: bytes) -> bool:
        """Writes a small, durable file, and returns True, unless one is there."""

    def link(self, source: str, target: str) -> None:
        """Replaces `target` at once by a hard link, or by a copy where there are none."""

    def move(self, source: str, target: str) -> None:
        """Replaces `target` at once. Raises FileNotFoundError if `source` is gone."""

    def remove(self, path: str) -> None:
        """Removes a file if it exists."""

    def remove_tree(self, folder: str) -> None:
        """Removes a folder and all in it, if it exists."""
