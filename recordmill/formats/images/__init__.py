"""The one image reader. A file gives every value that it holds, or is refused as what it is."""

import functools
import io
from typing import IO, Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from recordmill.errors import InputError
from recordmill.formats.files import opened_input
from recordmill.formats.foreign import HEAD_BYTES, is_dicom, refuse_foreign
from recordmill.formats.images.jpeg import Jpeg
from recordmill.formats.images.others import OtherPicture
from recordmill.formats.images.picture import Picture, decoding, strips_of, turned
from recordmill.formats.images.png import Png, encode_sparse_png
from recordmill.formats.images.tiff import Tiff
from recordmill.schemas.description import ImageForm

__all__ = [
    "SUFFIXES",
    "Picture",
    "decode_pixels",
    "encode_png",
    "encode_sparse_png",
    "image_form",
    "open_picture",
    "peek_picture",
    "png_values",
    "strips_of",
    "turned",
]

SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".bmp", ".gif", ".webp"),
    *(".ppm", ".pgm", ".pbm"),
)
_MOST_PNG_CHANNELS = 4
_START_BYTES = 32
_IN_A_RECORD = "a record's image"
_BANDS_PER_PIXEL = 4


def _read_header(path: str, data: bytes, file: IO[bytes], max_pixels: int) -> Picture:
    if data.startswith(b"version https://git-lfs"):
        raise InputError(path, "it is a Git LFS pointer, not the image.", "Run 'git lfs pull'.")
    kind = next((each for each in (Jpeg, Png, Tiff) if data.startswith(each.starts)), OtherPicture)
    if kind is Tiff and path != _IN_A_RECORD:
        head = file.read(HEAD_BYTES)
        file.seek(0)
        if is_dicom(path, head):
            refuse_foreign(path, head)
    with decoding(path):
        picture = kind(path, data, file)
        if min(picture.size) < 1:
            raise ValueError("it has no pixels")
    if picture.decoded_pixels * -(-picture.bands // _BANDS_PER_PIXEL) > max_pixels:
        bands = f" in {picture.bands:,} channels" if picture.bands > _BANDS_PER_PIXEL else ""
        reason = "it is {}x{}{}, and takes over {:,} pixels to decode.".format(
            *picture.size, bands, max_pixels
        )
        raise InputError(path, reason, "If you trust the file, raise --max_pixels.")
    return picture


def open_picture(path: str, data: bytes, max_pixels: int) -> Picture:
    return _read_header(path, data, io.BytesIO(data), max_pixels)


def peek_picture(path: str, max_pixels: int) -> Picture:
    """Reads only the header, so the result has no pixels."""
    with opened_input(path) as file:
        start = file.read(_START_BYTES)
        file.seek(0)
        return _read_header(path, start, file, max_pixels)


def decode_pixels(data: bytes, *, as_labels: bool = False) -> NDArray[Any]:
    """Returns a record's image as (H, W, C), at its own depth, and as TensorFlow would."""
    if data.startswith(Png.starts):
        return np.atleast_3d(imagecodecs.png_decode(data))
    if data.startswith(Tiff.starts):
        picture = open_picture(_IN_A_RECORD, data, 1 << 31)
        return picture.stored() if as_labels else picture.shown()
    image = Image.open(io.BytesIO(data))
    return np.atleast_3d(np.array(image.convert("RGB") if image.mode in ("P", "CMYK") else image))


@functools.lru_cache(maxsize=1024)
def _form(
    kind: str, dtype: str, shape: tuple[int, ...], has_clear_colour: bool = False
) -> ImageForm:
    return ImageForm(
        formats=(kind,), dtypes=(dtype,), shape=shape, has_clear_colour=has_clear_colour
    )


def image_form(data: bytes, opened: Picture | None = None) -> ImageForm:
    """Tells what `decode_pixels` gives. `opened` saves the work, if it is this very file."""
    picture = (
        opened if opened and opened.data is data else open_picture(_IN_A_RECORD, data, 1 << 31)
    )
    if not isinstance(picture, Png | Jpeg):
        pixels = decode_pixels(data)
        return _form(picture.format, pixels.dtype.name, pixels.shape)
    bands = picture.decoded_bands if isinstance(picture, Png) else min(picture.bands, 3)
    dtype = "uint16" if picture.bits > 8 else "uint8"
    return _form(
        picture.format,
        dtype,
        (*picture.size[::-1], bands),
        picture.model != "palette" and bands > picture.bands,
    )


def png_values(picture: Picture, pixels: NDArray[Any], remedy: str, is_mask: bool) -> NDArray[Any]:
    """Returns the same values as uint8 or uint16, or refuses them if a PNG cannot hold them."""
    narrow, fault = pixels, ""
    if pixels.dtype not in (np.uint8, np.uint16):
        with np.errstate(invalid="ignore"):
            narrow = pixels.astype(np.uint8 if pixels.itemsize == 1 else np.uint16)
    if picture.model in ("cmyk", "lab") and (picture.format == "TIFF" or is_mask):
        fault = f"its {picture.bands} channels are {picture.model.upper()}"
    elif picture.bands > _MOST_PNG_CHANNELS:
        fault = f"it has {picture.bands:,} channels"
    elif narrow is not pixels and not np.array_equal(narrow, pixels):
        fault = f"it has {pixels.dtype} values from {pixels.min():.6g} to {pixels.max():.6g}"
    if fault:
        reason = f"{fault}, and PNG holds up to 4 channels of whole numbers from 0 to 65,535."
        raise InputError(picture.path, reason, remedy)
    return narrow


def encode_png(pixels: NDArray[Any]) -> bytes:
    # The encoder refuses the stride of 0 that a last axis of one may have.
    rows = pixels.ravel().reshape(pixels.shape)
    # Level 3 is several times as fast as zlib's default, and within a tenth of its size.
    return bytes(imagecodecs.png_encode(rows, level=3))
