"""The image files that a converter yields: upright, and as class ids or as colours."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.engine.result import Entry
from recordmill.errors import InputError, RecordmillError
from recordmill.formats.images import (
    Picture,
    encode_png,
    image_form,
    open_picture,
    png_values,
    turned,
)
from recordmill.formats.images.encoded import EncodedImage
from recordmill.formats.images.palettes import PaletteEntry, palette_conflict, palette_entries
from recordmill.formats.tfrecord.framing import Bytes
from recordmill.inputs.input import Input
from recordmill.jobs.build.values import Value, as_value
from recordmill.schemas.build import BuildConfig, DatasetConfig
from recordmill.schemas.description import NUMBERS

_CONVERTED = (
    "Images were stored as lossless PNG, since TensorFlow cannot decode them, or misreads them."
)
_TURNED = "Images with an EXIF turn were stored upright, as lossless PNG."
_AS_AN_ARRAY = "Yield its array instead."
_AS_IT_IS = "Yield its array from --convert, or store it as bytes with --features."
_ONE_PALETTE = "Save all masks with one palette, or work out the class ids and yield that array."

Colours = dict[str, list[PaletteEntry]]
"""By feature, the entries that its masks use."""


def _has_two_readings(picture: Picture) -> bool:
    """A viewer stretches greys of 2 or 4 bits, and masks are saved so too."""
    return picture.model == "palette" or (picture.model == "grey" and 1 < picture.bits < 8)


def _is_one_number(value: Value) -> bool:
    return value.dtype in NUMBERS and value.array.size == 1


class ImageStore:
    """Gives the bytes to store for each image in one input's records."""

    def __init__(self, source: Input, config: DatasetConfig, entry: Entry) -> None:
        self.colours: Colours = {}
        self._source, self._config, self._entry = source, config, entry
        self._has_code = not isinstance(config, BuildConfig) or bool(config.convert)
        self.record: Callable[[], Mapping[str, Any]] = dict
        """Returns the one that holds the next image. Whether that is turned depends on the rest."""

    def watching(self, records: Iterable[Any]) -> Iterator[Any]:
        """Passes the records on."""
        for record in records:
            self.record = functools.partial(dict, record)
            yield record

    def stored(self, name: str, image: EncodedImage) -> bytes:
        picture = self._opened(image)
        if image.is_mask is None and _has_two_readings(picture):
            what = "a palette" if picture.model == "palette" else f"{picture.bits} bits a pixel"
            remedy = "Give EncodedImage is_mask=True for the ids, or is_mask=False for the colours."
            if not self._has_code:
                remedy = f"Pass --mask_columns {name} for the ids, or --features {name}=image."
            reason = f"its {name} has {what}, so it may stand for class ids or for colours."
            raise InputError(picture.path, reason, remedy)
        turn = picture.orientation if self._is_to_be_turned(name, picture) else 1
        differs_as_mask = picture.model == "palette" or picture.bits < 8 or picture.is_white_at_zero
        if picture.suits_tensorflow and turn == 1 and not (image.is_mask and differs_as_mask):
            picture.check()
            data = picture.data
        else:
            pixels = self._class_ids(name, picture) if image.is_mask else picture.shown()
            remedy = _AS_AN_ARRAY if self._has_code else _AS_IT_IS
            values = png_values(picture, pixels, remedy, bool(image.is_mask))
            data = encode_png(turned(values, turn))
            self._entry.warn(_CONVERTED if turn == 1 else _TURNED, self._source.name)
        if picture.doubt:
            self._entry.warn(picture.doubt, self._source.name)
        self._entry.saw_images({name: image_form(data, picture)})
        return data

    def _opened(self, image: EncodedImage) -> Picture:
        path = self._source.path
        if not isinstance(image.data, Bytes):
            reason = f"EncodedImage was given a {type(image.data).__name__}."
            raise InputError(path, reason, "Give it a file's bytes, or yield the array itself.")
        return open_picture(path, bytes(image.data), self._config.max_pixels)

    def _class_ids(self, name: str, picture: Picture) -> NDArray[Any]:
        ids = picture.stored()
        if picture.model != "palette":
            return ids
        entries = palette_entries(picture.palette(), np.unique(ids[..., 0]).tolist())
        known = self.colours.get(name, [])
        conflict = palette_conflict([(f"one {name}", known), ("another", entries)])
        if conflict:
            raise InputError(picture.path, conflict, _ONE_PALETTE)
        self.colours[name] = sorted({*known, *entries})
        return ids[..., :1]

    def _is_to_be_turned(self, name: str, picture: Picture) -> bool:
        """Masks, boxes or points beside an image may have been made on either reading of it."""
        if picture.orientation == 1:
            return False
        if self._config.apply_exif is not None:
            return self._config.apply_exif
        others = {key: as_value(value) for key, value in self.record().items() if key != name}
        others = {key: value for key, value in others.items() if value.dtype != "text"}
        # One number can be a class or a score, but not a place.
        if not others or (len(others) == 1 and all(map(_is_one_number, others.values()))):
            return True
        sizes: set[tuple[int, ...]] = set()
        for dtype, array, _ in others.values():
            if dtype == "image":
                pictures = map(self._opened, array.flat)
                sizes |= {each.size for each in pictures if each.orientation == 1}
            else:
                sizes |= set(zip(array.shape[1:], array.shape, strict=False))
        fits_upright = picture.upright_size in sizes
        if fits_upright != (picture.size in sizes):
            return fits_upright
        raise InputError(
            picture.path,
            f"its {name} has an EXIF turn, and {', '.join(others)} may refer to the picture as "
            "viewers show it, or to the pixels as they are stored.",
            "Pass --apply_exif for the first, or --no-apply_exif for the second.",
        )


def check_palettes(inputs: Iterable[tuple[str, Colours]]) -> None:
    """Takes each input's path and colours. An index must be the same class in all of them."""
    # By feature and entry, the first mask that has it, which stands for the others.
    palettes: dict[str, dict[Any, str]] = defaultdict(dict)
    for path, colours in inputs:
        for name, entries in colours.items():
            for entry in entries:
                palettes[name].setdefault(tuple(entry), path)
    for name, first_paths in palettes.items():
        conflict = palette_conflict((path, [entry]) for entry, path in first_paths.items())
        if conflict:
            raise RecordmillError(f"{name}: {conflict} {_ONE_PALETTE} Nothing was written.")
