"""Finding input files, and judging them by their listing."""

import fnmatch
import glob
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import TypeVar

from recordmill import storage
from recordmill.dataset.checksums import checksum_file
from recordmill.errors import TRY_AGAIN, Reject, as_text, some_of
from recordmill.formats.files import OUT_OF_MEMORY
from recordmill.storage import FileInfo, Tree

T = TypeVar("T")
U = TypeVar("U")
TRIED_AGAIN = "The next run tries it again."


def link_notes(tree: Tree) -> list[str]:
    def listed(links: dict[str, str]) -> str:
        return some_of([f"{link} (as {other or './'})" for link, other in sorted(links.items())])

    notes = []
    if tree.folder_links:
        notes.append(
            f"Links not followed, since their folder is read already: {listed(tree.folder_links)}."
        )
    if tree.file_links:
        notes.append(
            f"Links to another file that is here too, so both count: {listed(tree.file_links)}."
        )
    return notes


def matches_glob(names: Sequence[str], wanted: Sequence[str]) -> bool:
    """Matches a path's parts against a glob's, in which `**` stands for any number of them."""
    if wanted and wanted[0] == "**":
        return any(matches_glob(names[skip:], wanted[1:]) for skip in range(len(names) + 1))
    if not names or not wanted:
        return not names and not wanted
    return fnmatch.fnmatchcase(names[0], wanted[0]) and matches_glob(names[1:], wanted[1:])


def matches_in_any_case(name: str, pattern: str) -> bool:
    """For `--image_glob`. Both are relative to the images' folder."""
    wanted = posixpath.normpath(unicodedata.normalize("NFC", pattern).lower())
    return matches_glob(unicodedata.normalize("NFC", name).lower().split("/"), wanted.split("/"))


def split_glob(pattern: str) -> tuple[str, list[str]]:
    """Returns the folder that a glob starts from, and its parts below that.

    A folder that exists is taken as it is, although its name may have brackets.
    """
    root, *parts = re.split(r"(?<!:)(?<!:/)/", pattern)
    while len(parts) > 1 and (not glob.has_magic(parts[0]) or os.path.isdir(f"{root}/{parts[0]}")):
        root += "/" + parts.pop(0)
    return root or "/", parts


def glob_files(pattern: str) -> Iterator[FileInfo]:
    root, wanted = split_glob(pattern)
    if storage.is_url(pattern) or "**" in wanted:
        files = storage.walk(root).files
        yield from (files[name] for name in files if matches_glob(name.split("/"), wanted))
        return
    for path in glob.iglob(os.path.join(glob.escape(root), *wanted)):
        if not os.path.isdir(path):
            # A link to nothing counts as an empty file, as in a folder.
            yield (os.path.exists(path) and storage.stat(path)) or FileInfo(path, 0, 0)


def name_reject(file: FileInfo) -> Reject | None:
    is_text = as_text(file.path) == file.path
    return None if is_text else Reject(file.path, "its name is not UTF-8.", "Rename it.")


def quick_reject(file: FileInfo, most_bytes: int | None = None) -> Reject | None:
    """Returns what is wrong with a file by its listing alone."""
    if not file.size:
        remedy = "Copy it again, or fetch it if git-annex or DataLad keeps it."
        return Reject(file.path, "it is empty, or a link to nothing.", remedy)
    if most_bytes and file.size > most_bytes:
        reason = f"it has {file.size:,} bytes, and a record cannot hold over {most_bytes:,}."
        return Reject(file.path, reason, "Cut it into smaller pieces.")
    return name_reject(file)


def may_have_passed(reject: Reject) -> bool:
    """Tells whether an earlier run's reject deserves another try although no listing changed."""
    if reject.remedy.endswith(TRIED_AGAIN):
        return True
    if reject.remedy != TRY_AGAIN:
        return reject.reason.endswith(OUT_OF_MEMORY)
    try:
        if storage.stat(reject.path):
            checksum_file(reject.path)
    except OSError:
        return False
    return True
