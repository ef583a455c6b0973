"""Telling the folders that are one source each from those that only hold sources."""

import functools
import posixpath
from collections.abc import Iterator

from recordmill import storage
from recordmill.formats import arrays
from recordmill.formats.arrays.stores import DRIVERS, Node, node_at
from recordmill.formats.files import folder_info
from recordmill.inputs.listing import matches_glob
from recordmill.storage import FileInfo

Files = dict[str, FileInfo]


def folders_above(name: str) -> Iterator[str]:
    """Yields the outermost first."""
    return (name[:at] for at, char in enumerate(name) if char == "/")


def with_stores(root: str, files: Files, glob: str | None, *, opens_plates: bool = True) -> Files:
    """Puts one entry in the place of the files in a store, or in a folder that `glob` matches.

    An OME-Zarr plate gives an entry for each of its fields, unless `opens_plates` is false.
    """
    wanted = posixpath.normpath(glob.lower()).split("/") if glob else ["**"]
    wanted_depth = 0 if "**" in wanted else len(wanted)
    described = {posixpath.dirname(name) for name in files if posixpath.basename(name) in DRIVERS}

    @functools.cache
    def node_of(folder: str) -> Node | None:
        # The listing lacks Zarr 2's descriptions, which are hidden files.
        is_in_a_store = bool(folder) and is_in_a_plate(posixpath.dirname(folder))
        is_named_so = folder.lower().endswith(arrays.FOLDER_SUFFIXES)
        if not folder or folder in described or is_named_so or is_in_a_store:
            return node_at(storage.join(root, folder).rstrip("/"))
        return None

    @functools.cache
    def is_in_a_plate(folder: str) -> bool:
        node = node_of(folder)
        if node and node.is_plate_or_well:
            return opens_plates
        return bool(folder) and is_in_a_plate(posixpath.dirname(folder))

    @functools.cache
    def is_one_source(folder: str) -> bool:
        parts, node = folder.lower().split("/"), node_of(folder)
        if "**" not in wanted[-2:] and matches_glob(parts, wanted):
            return True
        if node and (node.is_array or node.levels):
            return True
        if is_in_a_plate(folder) or len(parts) < wanted_depth:
            return False
        return node is not None or folder.lower().endswith(arrays.FOLDER_SUFFIXES)

    entries = Files()
    for name, file in files.items():
        source = next(filter(is_one_source, folders_above(name)), None)
        if source is None:
            folder, own = posixpath.split(name)
            if own not in DRIVERS and not is_in_a_plate(folder):
                entries[name] = file
        elif source not in entries:
            entries[source] = folder_info(storage.join(root, source)) or file
    return entries
