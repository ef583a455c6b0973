"""All the files of a folder that is one input."""

import os

from recordmill.formats import storage
from recordmill.formats.storage import FileInfo


def files_below(folder: str) -> list[FileInfo]:
    """Returns them sorted, with hidden files and those below linked folders."""
    if storage.is_url(folder):
        return sorted(storage.list_files(folder, recursive=True))
    files: list[FileInfo] = []
    entered: set[str] = set()
    for parent, subfolders, _ in os.walk(folder, followlinks=True):
        real = os.path.join(os.path.realpath(parent), "")
        # A link to a folder above would list files from outside, and never end.
        if real in entered or _leads_upwards(parent, real):
            subfolders.clear()
            continue
        entered.add(real)
        subfolders.sort()
        files += storage.list_files(parent)
    return sorted(files)


def _leads_upwards(path: str, real: str) -> bool:
    if not os.path.islink(path):
        return False
    return os.path.join(os.path.realpath(os.path.dirname(path)), "").startswith(real)
