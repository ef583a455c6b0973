"""GIF, BMP, WebP and PNM, by Pillow."""

import re
import struct
from collections.abc import Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from recordmill.errors import InputError
from recordmill.formats.foreign import describe_foreign
from recordmill.formats.images.picture import (
    COPY_AGAIN,
    Picture,
    exif_orientation,
    rare_kind,
    several_images,
    unlimited,
)

# Not all that Pillow knows: it would hand an EPS file to Ghostscript, which runs it.
_FORMATS = ("GIF", "BMP", "WEBP", "PPM")
_ARRAYS = {b"\x93NUMPY": "a NumPy", b"\x89HDF": "an HDF5"}
_STARTS = re.compile(rb"GIF8[79]a|BM|RIFF.{4}WEBP|P[1-6]\s", re.DOTALL)
_START_BYTES = 4096
_INDICES = {1: "P;1", 4: "P;4", 8: "P"}


def _unreadable(path: str, start: bytes) -> InputError:
    readable = "Readable are JPEG, PNG, TIFF, GIF, BMP, WebP and PNM."
    for magic, name in _ARRAYS.items():
        if start.startswith(magic):
            return InputError(path, f"it is {name} file. {readable}", "Save it as PNG or TIFF.")
    foreign = describe_foreign(start)
    if foreign:
        return InputError(path, *foreign)
    if _STARTS.match(start):
        reason = "its header is cut off or damaged, or is of a rare kind."
        return InputError(path, reason, f"{COPY_AGAIN} If viewers show it, save it as PNG.")
    remedy = "If a viewer shows it, save it as PNG or TIFF. If not, copy or export it again."
    return InputError(path, f"it is not an image of a known format. {readable}", remedy)


class OtherPicture(Picture):
    def _read_header(self, file: IO[bytes]) -> None:
        start, size = file.read(_START_BYTES), file.seek(0, 2)
        file.seek(0)
        try:
            with unlimited():
                image: Any = Image.open(file, formats=_FORMATS)
        except UnidentifiedImageError as error:
            raise _unreadable(self.path, start) from error
        except OSError as error:
            if str(error).startswith("Unsupported BMP"):
                raise rare_kind(
                    self.path, "BMP", str(error).removeprefix("Unsupported ")
                ) from error
            raise
        self._greys: Sequence[int] = ()
        self._image, self.format, self.size = image, image.format, image.size
        if getattr(image, "is_animated", False):
            raise several_images(self.path, image.n_frames, "frames")
        self.bands, self.has_alpha = len(image.getbands()), "A" in image.mode
        self.model = "palette" if image.mode == "P" else "rgb" if self.bands > 2 else "grey"
        self.bits = {"1": 1, "I": 16, "F": 32}.get(image.mode, 8)
        self.number_kind = "f" if image.mode == "F" else "u"
        self.is_lossy = self.format == "WEBP" and b"VP8L" not in start
        self.orientation = exif_orientation(lambda: image)
        if self.format == "BMP":
            self._inspect_bmp(start, size)
        elif self.format == "GIF":
            is_whole = tuple(image.tile[0][1]) == (0, 0, *self.size)
            # TensorFlow gives three channels even for a grey one.
            self.suits_tensorflow = is_whole and not self.shows_alpha and self.model != "grey"
        elif self.format == "PPM":
            self._inspect_pnm()

    def _inspect_bmp(self, start: bytes, size: int) -> None:
        """TensorFlow knows only raw rows of whole bytes that end the file, and no palette."""
        image = self._image
        offset, header, bits, compression = struct.unpack_from("<II10xHI", start.ljust(34), 10)
        bits = bits if header > 12 else start[24]
        if image.mode in ("1", "L") and bits != self.bits:
            # Pillow takes a palette of greys for no palette, and then unpacks the wrong depth.
            codec, extents, at, (_, *layout) = image.tile[0]
            self._greys = (0, 255) if image.mode == "1" else range(2**bits)
            image._mode, self.model, self.bits = "P", "palette", 8
            image.tile = [image.tile[0]._make([codec, extents, at, (_INDICES[bits], *layout)])]
        row_bytes = (bits * self.size[0] + 31) // 32 * 4
        is_raw = header >= 40 and compression == 0 and size == offset + row_bytes * self.size[1]
        self.suits_tensorflow = is_raw and self.model != "palette" and bits == 8 * self.bands

    def _inspect_pnm(self) -> None:
        """Pillow stretches the values to fill 8 bits, or 16 if they are grey."""
        codec, _, _, arguments = self._image.tile[0]
        most = arguments[-1] if codec != "raw" and isinstance(arguments, tuple) else None
        if most not in (None, 2**self.bits - 1):
            reason = f"its maximum is {most}, so reading it would rescale its values."
            raise InputError(self.path, reason, "Save it as PNG.")

    @property
    def shows_alpha(self) -> bool:
        return self.has_alpha or self._image.info.get("transparency") is not None

    def _samples(self) -> NDArray[Any]:
        with unlimited():
            pixels = np.asarray(self._image)
        if self.format == "GIF" and not self.data.rstrip(b"\0").endswith(b"\0;"):
            self.suits_tensorflow = False
        if self.bits == 1:
            # Pillow's true has all eight bits set.
            return np.minimum(pixels.view(np.uint8), 1)
        return pixels.astype(np.uint16) if self.bits == 16 else pixels

    def palette(self) -> NDArray[np.uint8]:
        greys = [grey for grey in self._greys for _ in "rgb"]
        stated = bytes(greys or self._image.getpalette() or ()).ljust(768, b"\0")
        colours = np.frombuffer(stated, np.uint8).reshape(256, 3)
        clear = self._image.info.get("transparency")
        if clear is None:
            return colours
        return np.column_stack(
            [colours, np.where(np.arange(256) == clear, 0, 255).astype(np.uint8)]
        )

    def shown(self) -> NDArray[Any]:
        pixels = super().shown()
        if self.model == "grey" and (clear := self._image.info.get("transparency")) is not None:
            return np.dstack([pixels, np.where(pixels == clear, 0, 255).astype(np.uint8)])
        return pixels
