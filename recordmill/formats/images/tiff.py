"""TIFF, with samples from tifffile. Pillow drops bands, swaps bytes and turns the picture."""

import contextlib
import itertools
import math
import struct
from typing import IO, Any

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from recordmill.errors import InputError
from recordmill.formats.images.picture import Model, Picture, several_images

_MODELS: dict[int, tuple[Model, int]] = {
    PHOTOMETRIC.MINISWHITE: ("grey", 1),
    PHOTOMETRIC.MINISBLACK: ("grey", 1),
    PHOTOMETRIC.MASK: ("grey", 1),
    PHOTOMETRIC.RGB: ("rgb", 3),
    PHOTOMETRIC.YCBCR: ("rgb", 3),
    PHOTOMETRIC.PALETTE: ("palette", 1),
    PHOTOMETRIC.SEPARATED: ("cmyk", 4),
    PHOTOMETRIC.CIELAB: ("lab", 3),
}
_ALPHAS = ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
_MOST_PAGES_COUNTED = 10_000
_PLAIN_TIFF = "Export it as grey or RGB, without compression or with LZW or Deflate."


def _opened(file: IO[bytes]) -> Any:
    # An OME description may name other files, which are not this input.
    return tifffile.TiffFile(file, name="image.tif", is_ome=False)


def _name(code: Any) -> str:
    return str(getattr(code, "name", code))


def is_smaller_copy(page: Any, main: Any) -> bool:
    is_level = main.is_tiled and page.is_tiled and page.dtype == main.dtype
    return bool((page.is_reduced or is_level) and page.imagewidth < main.imagewidth)


def check_pages_end(tiff: Any) -> None:
    """Each page names the next. tifffile would follow a loop among them for ever."""
    form, file, seen = tiff.tiff, tiff.filehandle, set[int]()
    offset = tiff.pages.first.offset
    with contextlib.suppress(struct.error):
        while 0 < offset < file.size:
            if offset in seen:
                raise ValueError(f"its page {len(seen):,} leads back to an earlier one")
            seen.add(offset)
            file.seek(offset)
            (tags,) = struct.unpack(form.tagnoformat, file.read(form.tagnosize))
            file.seek(min(offset + form.tagnosize + tags * form.tagsize, file.size))
            (offset,) = struct.unpack(form.offsetformat, file.read(form.offsetsize))


def announces_another_page(tiff: Any) -> bool:
    """tifffile takes a file that is cut off between two pages for a shorter one."""
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    return any(tiff.filehandle.read(tiff.tiff.offsetsize))


class Tiff(Picture):
    starts = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
    format = "TIFF"

    def _main_page(self, tiff: Any) -> Any:
        """Passes over thumbnails and a pyramid's smaller levels, which repeat the picture."""
        check_pages_end(tiff)
        pages = [page.aspage() for page in itertools.islice(tiff.pages, _MOST_PAGES_COUNTED)]
        main = max(pages, key=lambda page: page.imagewidth * page.imagelength)
        own = [each for each in pages if each is main or not is_smaller_copy(each, main)]
        described = (tiff.shaped_metadata or [{}])[0].get("shape", ())
        planes = max(
            len(own),
            main.imagedepth,
            math.prod(described) // max(main.size, 1),
            int((tiff.imagej_metadata or {}).get("images", 1)),
            int((tiff.stk_metadata or {}).get("NumberPlanes", 1)),
        )
        if planes > 1:
            raise several_images(self.path, planes, "pages, planes or channels")
        if announces_another_page(tiff):
            raise ValueError("it announces a page that is not there")
        return main

    def _read_header(self, file: IO[bytes]) -> None:
        self._describe(self._main_page(_opened(file)))

    def _describe(self, page: Any) -> None:
        self._page = page
        self.size, self.bands = (page.imagewidth, page.imagelength), page.samplesperpixel
        # Of RGB in 5, 6 and 5 bits, tifffile makes bytes.
        self.bits = page.bitspersample if isinstance(page.bitspersample, int) else 8
        if page.dtype is None or page.dtype.kind not in "biuf":
            reason = f"its samples are {_name(page.sampleformat)} of {page.bitspersample} bits."
            raise InputError(self.path, reason, "Export it as whole or floating-point numbers.")
        photometric = page.photometric if "PhotometricInterpretation" in page.tags else 1
        if photometric not in _MODELS:
            raise InputError(self.path, f"its colours are {_name(photometric)}.", _PLAIN_TIFF)
        self.model, colours = _MODELS[photometric]
        is_unsigned = page.dtype.kind in "bu"
        self.number_kind = "u" if is_unsigned else page.dtype.kind
        self.has_alpha = self.bands == colours + 1 and tuple(page.extrasamples) in _ALPHAS
        if self.bands != colours + self.has_alpha:
            self.model = "bands" if self.bands > 1 else "grey"
        if (self.model in ("palette", "cmyk") and not is_unsigned) or (
            self.model == "lab" and (self.bits, self.bands) != (8, 3)
        ):
            reason = f"it is {self.model} with {self.bands} channels of {page.dtype}."
            raise InputError(self.path, reason, _PLAIN_TIFF)
        self.is_white_at_zero = photometric == PHOTOMETRIC.MINISWHITE and is_unsigned
        self.is_lossy = "JPEG" in _name(page.compression) and "2000" not in _name(page.compression)
        orientation = page.tags.valueof("Orientation")
        self.orientation = int(orientation) if orientation in range(2, 9) else 1
        self.needs_libtiff = page.compression not in tifffile.TIFF.DECOMPRESSORS or (
            photometric == PHOTOMETRIC.YCBCR and page.compression != COMPRESSION.JPEG
        )

    @property
    def decoded_pixels(self) -> int:
        return max(super().decoded_pixels, int(self._page.tilewidth * self._page.tilelength))

    def _by_libtiff(self) -> NDArray[Any]:
        page = self._page
        try:
            pixels: NDArray[Any] = imagecodecs.tiff_decode(self.data, index=page.index)
        except imagecodecs.TiffError as error:
            reason = f"its compression, {_name(page.compression)}, cannot be decoded ({error})."
            raise InputError(self.path, reason, _PLAIN_TIFF) from error
        if page.photometric != PHOTOMETRIC.YCBCR:
            return np.moveaxis(pixels, 0, -1) if page.shaped[0] > 1 else pixels
        if self.orientation > 1:
            raise InputError(self.path, "it is YCbCr, and is stored turned.", _PLAIN_TIFF)
        return pixels[..., : self.bands]

    def _samples(self) -> NDArray[Any]:
        page = self._page
        # tifffile takes a strip that is not listed for zeros, and a codec may fill up a cut one.
        ends = (sum(each) for each in zip(page.dataoffsets, page.databytecounts, strict=False))
        if min(len(page.dataoffsets), len(page.databytecounts)) < math.prod(page.chunked) or (
            page.compression != COMPRESSION.NONE and max(ends) > len(self.data)
        ):
            raise ValueError("some of its strips or tiles are missing")
        if self.needs_libtiff:
            pixels = self._by_libtiff()
        else:
            planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
            pixels = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
        dtype = np.uint8 if pixels.dtype == bool else pixels.dtype.newbyteorder("=")
        return pixels.astype(dtype, copy=False)

    def palette(self) -> NDArray[np.uint8]:
        colours = np.zeros((max(2**self.bits, 256), 3), np.uint8)
        stated = self._page.colormap.T[: len(colours)]
        # Some writers put bytes where 16 bits belong.
        colours[: len(stated)] = stated >> 8 if stated.max() > 255 else stated
        return colours

    def shown(self) -> NDArray[Any]:
        pixels = super().shown()
        if not self.has_alpha or self._page.extrasamples[0] != EXTRASAMPLE.ASSOCALPHA:
            return pixels
        opaque = 1 if pixels.dtype.kind == "f" else 2 ** max(self.bits, 8) - 1
        alpha = pixels[..., -1:]
        colours = pixels[..., :-1] * (opaque / np.where(alpha, alpha, opaque))
        colours = colours if opaque == 1 else np.rint(colours).clip(max=opaque)
        return np.dstack([colours.astype(pixels.dtype), alpha])


class TiffPage(Tiff):
    """The header of one page of an open file."""

    def __init__(self, path: str, page: Any) -> None:
        self.path = path
        self._describe(page)
