"""All the files of a folder that is one input."""

import os
from collections.abc import Iterator

from recordmill import storage
from recordmill.storage import FileInfo


def files_below(folder: str) -> list[FileInfo]:
    return sorted(each_file_below(folder))


def each_file_below(folder: str) -> Iterator[FileInfo]:
    """Yields them in any order, with hidden files and those below linked folders."""
    if storage.is_url(folder):
        return storage.list_files(folder, recursive=True)
    return _local_files(folder, ())


def _local_files(folder: str, way: tuple[str, ...]) -> Iterator[FileInfo]:
    """`way` has the real paths of the folders that led here."""
    real = os.path.join(os.path.realpath(folder), "")
    # A link to one of those, or above one, would list files from outside and never end.
    if not os.path.isdir(folder) or any(earlier.startswith(real) for earlier in way):
        return
    yield from storage.list_files(folder)
    with os.scandir(folder) as entries:
        subfolders = [entry.path for entry in entries if _is_a_folder(entry)]
    for subfolder in subfolders:
        yield from _local_files(subfolder, (*way, real))


def _is_a_folder(entry: os.DirEntry[str]) -> bool:
    # Unlike the entry's own method, isdir takes a loop of links for no folder.
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
