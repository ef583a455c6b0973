"""Finding an array, and what is said about it, in a Zarr, N5 or precomputed folder."""

import contextlib
import json
import posixpath
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from recordmill import storage
from recordmill.errors import InputError
from recordmill.formats.arrays.stored import COPY_AGAIN, chosen
from recordmill.formats.files import folder_info
from recordmill.storage import FileInfo

DRIVERS = {
    "zarr.json": "zarr3",
    ".zarray": "zarr",
    ".zgroup": "zarr",
    "attributes.json": "n5",
    "info": "neuroglancer_precomputed",
}
_MOST_BYTES = 64 << 20
_MOST_PARENTS = 3


class Node(NamedTuple):
    """An array or a group."""

    path: str
    driver: str
    metadata: Mapping[str, Any]
    attributes: Mapping[str, Any]

    @property
    def is_array(self) -> bool:
        """An N5 group may have `scales` too, which list its levels."""
        keys = {"n5": "dimensions", "neuroglancer_precomputed": "scales"}
        return keys.get(self.driver, "shape") in self.metadata

    @property
    def is_plate_or_well(self) -> bool:
        return bool(self.ome.keys() & {"plate", "well"})

    @property
    def ome(self) -> Mapping[str, Any]:
        return dict(self.attributes.get("ome", self.attributes))

    @property
    def levels(self) -> list[Mapping[str, Any]]:
        """The finest first."""
        return list((self.ome.get("multiscales") or [{}])[0].get("datasets", ()))


def _document(path: str) -> dict[str, Any] | None:
    if not storage.stat(path):
        return None
    try:
        return dict(json.loads(storage.read_bytes(path, 0, _MOST_BYTES)))
    except (ValueError, TypeError, RecursionError) as error:
        if storage.split(path)[1] == "info":
            return None
        raise InputError(path, f"it is not valid JSON ({error}).", COPY_AGAIN) from error


def node_at(path: str) -> Node | None:
    for name, driver in DRIVERS.items():
        metadata = _document(storage.join(path, name))
        if metadata is not None:
            if driver == "zarr":
                return Node(path, driver, metadata, _document(storage.join(path, ".zattrs")) or {})
            attributes = metadata.get("attributes", {}) if driver == "zarr3" else metadata
            return Node(path, driver, metadata, attributes)
    return None


def arrays_below(folder: str) -> list[str]:
    """Returns their paths in the folder. An image of several levels counts as one."""
    paths = (file.path for file in storage.list_files(folder, recursive=True))
    nodes = {storage.split(path)[0] for path in paths if storage.split(path)[1] in DRIVERS}
    held = list[str]()
    for path in sorted(nodes - {folder}):
        name = path.removeprefix(storage.join(folder, ""))
        is_inside = any(name.startswith(f"{each}/") for each in held)
        if not is_inside and (node := node_at(path)) and (node.is_array or node.levels):
            held.append(name)
    # N5 names its levels so.
    return [
        name
        for name in held
        if not re.fullmatch(r"s[1-9]\d*", posixpath.basename(name))
        or posixpath.join(posixpath.dirname(name), "s0") not in held
    ]


def find_array(path: str, name: str) -> Node:
    levels = root.levels if name.isdecimal() and (root := node_at(path)) else []
    if levels and int(name) < len(levels) and not node_at(storage.join(path, name)):
        name = str(levels[int(name)]["path"])
    place = storage.join(path, name).rstrip("/")
    node = node_at(place)
    if node and node.is_array:
        return node
    if node and node.levels:
        level = str(node.levels[0]["path"])
        finest = node_at(storage.join(place, level))
        if not finest or not finest.is_array:
            raise InputError(place, f"its level {level} is missing.", COPY_AGAIN)
        return finest
    if not name or len(arrays_below(place)) != 1:
        return find_array(path, chosen(path, name, arrays_below(path)))
    return find_array(place, "")


def image_of(node: Node) -> tuple[Node, Mapping[str, Any]] | None:
    """Returns the OME image of which an array is a level, with that level's description."""
    folder = node.path
    with contextlib.suppress(storage.AccessDenied, PermissionError):
        for _ in range(_MOST_PARENTS):
            folder = storage.split(folder)[0]
            parent = node_at(folder)
            for level in parent.levels if parent else ():
                if parent and storage.join(folder, str(level["path"])) == node.path:
                    return parent, level
    return None


def group_of_level(node: Node) -> Node | None:
    """Returns the group of an array that is named as N5 names levels."""
    folder, name = storage.split(node.path)
    if not re.fullmatch(r"s\d+", name):
        return None
    with contextlib.suppress(storage.AccessDenied, PermissionError):
        return node_at(folder)
    return None


def store_files(folder: str) -> list[FileInfo]:
    """The axes and the spacing of an image in several levels lie beside those."""
    parent, node = folder, node_at(folder)
    if node:
        image = image_of(node)
        parent = (image[0] if image else group_of_level(node) or node).path
    names = "zarr.json", ".zattrs", "attributes.json"
    beside = (storage.stat(storage.join(parent, name)) for name in names)
    return list(filter(None, [folder_info(folder), *beside]))
