"""Reading tiles: one by its place on the slide, and any as arrays."""

import functools
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError
from recordmill.formats.files import stat_input
from recordmill.formats.images import decode_pixels
from recordmill.formats.tfrecord.index import build_index
from recordmill.formats.tfrecord.index_files import existing_indexes, matching_index
from recordmill.reading.access import Access, access_file
from recordmill.reading.listed_files import heed_manifest
from recordmill.schemas.config import absolute_path
from recordmill.schemas.features import single_values
from recordmill.schemas.reading import ReadLimits
from recordmill.schemas.tiles import Tile
from recordmill.storage import FileInfo


@functools.lru_cache(maxsize=16)
def _located(file: FileInfo, check_manifest: bool) -> tuple[Access, NDArray[np.int64]]:
    """Kept by the file's size and time too, so a changed file is looked at again."""
    if check_manifest:
        heed_manifest(file.path)
    found = matching_index(existing_indexes(file.path), file)
    locations = found[1].locations if found else None
    if locations is None:
        locations = build_index(file.path, ReadLimits(), with_locations=True).locations
    if locations is None:
        raise InputError(file.path, "its records have no loc_x and loc_y.", "Give a file of tiles.")
    return access_file(file, ReadLimits()), locations


def tile_at(path: str | os.PathLike[str], x: int, y: int, *, check_manifest: bool = True) -> Tile:
    """Returns the tile of one slide's file that has this centre. Raises KeyError if none has."""
    access, locations = _located(stat_input(str(absolute_path(path))), check_manifest)
    nearest = int(np.argmin(abs(locations - (x, y)).sum(axis=1)))
    centre = tuple(locations[nearest].tolist())
    if centre != (x, y):
        raise KeyError(f"{path} has no tile centred at {(x, y)}. The nearest is at {centre}.")
    return Tile.decode(access.open()(nearest))


def decode_tile(payload: bytes) -> dict[str, Any]:
    record = Tile.decode(payload)._asdict()
    return (
        {"image": decode_pixels(record.pop("image_raw"))}
        | record
        | single_values(payload, Tile._fields)
    )
