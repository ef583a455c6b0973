"""Each job's records as arrays."""

from collections.abc import Callable
from typing import Any

from recordmill.schemas.coordinates import decode_coordinate
from recordmill.schemas.pairs import Pair
from recordmill.schemas.proteins import decode_protein
from recordmill.schemas.pyramids import decode_level
from recordmill.schemas.tiles import Tile

Decoder = Callable[[bytes], Any]


def decode_pair(payload: bytes) -> dict[str, Any]:
    from recordmill.images import decode_pixels

    pair = Pair.decode(payload)
    pixels = {"image": decode_pixels(pair.image), "mask": decode_pixels(pair.mask, as_labels=True)}
    return pair._asdict() | pixels


def decode_tile(payload: bytes) -> dict[str, Any]:
    from recordmill.images import decode_pixels

    record = Tile.decode(payload)._asdict()
    return {"image": decode_pixels(record.pop("image_raw"))} | record


SCHEMAS: dict[str, Decoder] = {
    "coordinates": decode_coordinate,
    "pairs": decode_pair,
    "proteins": decode_protein,
    "pyramids": decode_level,
    "facies": decode_level,
    "tiles": decode_tile,
}
