"""What a slide in TIFF holds, and a reader for those of over 8 bits.

OpenSlide makes 8-bit RGB of the first page of any tiled TIFF. It drops the low bits, further bands
and all other pages, so the file is looked at here first.
"""

import contextlib
import functools
import math
import re
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image

from recordmill.errors import InputError
from recordmill.formats.arrays.spacing import Spacing, converted
from recordmill.formats.arrays.stored import chunks_in
from recordmill.formats.images.picture import decoding
from recordmill.formats.images.tiff import TiffPage, check_pages_end, is_smaller_copy
from recordmill.formats.value_ranges import (
    Bounds,
    FoundRange,
    is_translucent,
    on_byte_scale,
    opaque_value,
)

TO_PYRAMID = "Convert it to a tiled, pyramidal TIFF."
KEEP_CHANNELS = "'recordmill patches' cuts it with all its channels and bits."
_ASSOCIATED = re.compile("thumbnail|label|macro|overview", re.IGNORECASE)
_ACROSS_PAGES = {"C": "channels", "Z": "focal planes", "T": "time points"}
_CACHE_BYTES = 64 << 20
_MOST_CHUNK_PIXELS = 1 << 26
_SURVEYED_PIXELS = 1 << 25
_ALPHA_PIXELS = 1 << 20


def _is_associated(series: Any, main: Any) -> bool:
    """Tells a label, a mask or a smaller copy from a second scan."""
    page = series.keyframe
    is_label = not page.is_tiled or bool(_ASSOCIATED.search(series.name or ""))
    is_beside_the_scan = page.shape != main.shape and (main.is_tiled or page.size < main.size)
    return (is_label and is_beside_the_scan) or page.is_mask or is_smaller_copy(page, main)


def _check_one_picture(path: str, tiff: Any) -> None:
    main, (first, *others) = tiff.pages.first, tiff.series
    across_pages = [
        f"{size:,} {_ACROSS_PAGES.get(axis, 'planes or channels')}"
        for axis, size in zip(first.axes, first.shape, strict=True)
        if size > 1 and axis not in "YXS"
    ]
    scans = 1 + sum(not _is_associated(each, main) for each in others)
    look = TiffPage(path, main)
    if first.size > main.size:
        held = " and ".join(across_pages) or "several planes or channels"
    elif look.model == "bands" or main.imagedepth > 1:
        held = " and ".join(across_pages) or f"{look.bands:,} channels that are not RGB"
    elif scans > 1:
        reason = f"it holds {scans:,} images or channels, and a slide is one RGB picture."
        raise InputError(path, reason, f"Export each as a slide of its own. {KEEP_CHANNELS}")
    else:
        return
    remedy = f"{KEEP_CHANNELS} Or export the one picture that you want as RGB."
    raise InputError(path, f"it has {held}, and tiles are 8-bit RGB.", remedy)


def _ome_microns(tiff: Any) -> dict[str, float]:
    if not tiff.is_ome:
        return {}
    pixels = ElementTree.fromstring(tiff.ome_metadata).find("{*}Image/{*}Pixels")
    stated = {} if pixels is None else pixels.attrib
    spacing = Spacing.of(
        (axis, stated.get(key), stated.get(f"{key}Unit", "um"))
        for axis, key in (("x", "PhysicalSizeX"), ("y", "PhysicalSizeY"))
    )
    if not spacing.unit:
        return {}
    return {axis: converted(size, spacing.unit, "um") for axis, size in spacing.sizes.items()}


def _resolution_microns(page: Any) -> dict[str, float]:
    microns_per_unit = {tifffile.RESUNIT.INCH: 25_400, tifffile.RESUNIT.CENTIMETER: 10_000}
    microns = {}
    for axis in "xy":
        pixels, length = page.tags.valueof(f"{axis.upper()}Resolution", (0, 0))
        if pixels and length and page.resolutionunit in microns_per_unit:
            microns[axis] = microns_per_unit[page.resolutionunit] * length / pixels
    return microns


class SlideTiff:
    """An open TIFF that holds one grey or colour picture. Any other is refused."""

    def __init__(self, path: str, local_path: str) -> None:
        self.path = path
        with contextlib.ExitStack() as stack, decoding(path):
            # An OME description may name other files, which are not this input.
            self.tiff: Any = stack.enter_context(tifffile.TiffFile(local_path, _multifile=False))
            check_pages_end(self.tiff)
            _check_one_picture(path, self.tiff)
            self.page: Any = self.tiff.pages.first
            self.look = TiffPage(path, self.page)
            if self.look.orientation > 1:
                # OpenSlide would flip each tile in its place, and so scramble the picture.
                reason = f"it is stored turned (orientation {self.look.orientation})."
                raise InputError(path, reason, "Save it upright, as 'vips autorot' does.")
            self.ome_microns = _ome_microns(self.tiff)
            """Per pixel, by axis."""
            self.tiff.filehandle.set_lock(True)
            if self.look.has_alpha:
                self._check_alpha()
            stack.pop_all()

    @property
    def is_deep(self) -> bool:
        return self.look.bits > 8 or self.page.dtype.kind not in "bu"

    def chunk(self, page: Any, row: int, column: int) -> NDArray[Any] | None:
        """Returns (H, W, bands), or None for a tile that a sparse file leaves out."""
        handle = self.tiff.filehandle
        (height, width), (rows, columns) = _chunk_size(page), _chunk_grid(page)
        planes = []
        with decoding(self.path):
            for plane in range(page.shaped[0]):
                number = (plane * rows + row) * columns + column
                if not page.databytecounts[number]:
                    return None
                with handle.lock:
                    handle.seek(page.dataoffsets[number])
                    data = handle.read(page.databytecounts[number])
                if len(data) < page.databytecounts[number]:
                    raise ValueError(f"its tile or strip {number + 1:,} ends early")
                planes.append(page.decode(data, number, jpegtables=page.jpegtables)[0][0])
        # Tiles at the edge are padded.
        inside = page.imagelength - row * height, page.imagewidth - column * width
        return np.concatenate(planes, axis=2)[: inside[0], : inside[1]]

    def sample(self, most_pixels: int) -> Iterator[NDArray[Any]]:
        """Yields a small slide whole, and a large one at places that are always the same."""
        rows, columns = _chunk_grid(self.page)
        count = min(rows * columns, max(most_pixels // math.prod(_chunk_size(self.page)), 1))
        numbers = np.sort(np.random.default_rng(0).choice(rows * columns, count, replace=False))
        for number in numbers.tolist():
            chunk = self.chunk(self.page, *divmod(number, columns))
            if chunk is not None:
                yield chunk

    def check_chunks(self, page: Any) -> None:
        pixels = math.prod(_chunk_size(page))
        if pixels > _MOST_CHUNK_PIXELS:
            reason = f"it is stored in pieces of {pixels:,} pixels."
            raise InputError(self.path, reason, TO_PYRAMID)

    def _check_alpha(self) -> None:
        """Writers mark the last of two or four channels as transparency without being asked."""
        self.check_chunks(self.page)
        opaque = opaque_value(self.page.dtype, self.look.bits)
        if any(is_translucent(each[..., -1], opaque) for each in self.sample(_ALPHA_PIXELS)):
            reason = f"it has {self.look.bands} channels, of which the last is no transparency."
            raise InputError(self.path, reason, f"{KEEP_CHANNELS} Or export three as RGB.")

    def close(self) -> None:
        self.tiff.close()


class DeepSlide:
    """Stands in for OpenSlide, and scales the values within `bounds` to 8 bits."""

    def __init__(self, file: SlideTiff, bounds: Bounds | None) -> None:
        self._file, self._bounds = file, bounds
        path, main = file.path, file.page
        if file.look.model not in ("grey", "rgb") or file.look.is_white_at_zero:
            reason = f"its {file.look.bits} bits are not plain grey or RGB."
            raise InputError(path, reason, f"Export it as RGB. {KEEP_CHANNELS}")
        with decoding(path):
            copies = [level.keyframe for series in file.tiff.series for level in series.levels]
            self._levels = [main, *filter(self._is_level, copies)]
            microns = _resolution_microns(main)
        self._levels.sort(key=lambda page: -page.imagewidth)
        chunk_pixels = max(math.prod(_chunk_size(page)) for page in self._levels)
        for page in self._levels:
            file.check_chunks(page)
        self.dimensions = main.imagewidth, main.imagelength
        self.level_downsamples = tuple(
            (main.imagewidth / page.imagewidth + main.imagelength / page.imagelength) / 2
            for page in self._levels
        )
        self.properties = {f"openslide.mpp-{axis}": size for axis, size in microns.items()}
        self.properties |= _aperio_microns(main)
        kept_chunks = max(_CACHE_BYTES // (4 * chunk_pixels), 1)
        self._scaled_chunk = functools.lru_cache(kept_chunks)(self._scale_chunk)
        if bounds is None:
            raise self._without_range()

    def _is_level(self, page: Any) -> bool:
        main = self._file.page
        # A label may be tiled too, but does not have the slide's proportions.
        height = main.imagelength * page.imagewidth / main.imagewidth
        is_alike = (page.dtype, page.samplesperpixel) == (main.dtype, main.samplesperpixel)
        has_proportions = abs(page.imagelength - height) <= 1 + main.imagelength / main.imagewidth
        return is_alike and has_proportions and page.imagewidth < main.imagewidth

    def _colours(self, chunk: NDArray[Any]) -> tuple[NDArray[Any], FoundRange]:
        colours = chunk[..., : self._file.look.colours]
        found = FoundRange.of(colours)
        if not found.is_finite:
            reason = "it has NaN or infinite values."
            raise InputError(self._file.path, reason, "Replace them with numbers.")
        return colours, found

    def _scale_chunk(self, level: int, row: int, column: int) -> NDArray[np.uint8] | None:
        """Returns RGBA."""
        chunk = self._file.chunk(self._levels[level], row, column)
        if chunk is None or self._bounds is None:
            return None
        pixels = np.full((*chunk.shape[:2], 4), 255, np.uint8)
        pixels[..., :3] = np.rint(on_byte_scale(self._colours(chunk)[0], self._bounds))
        if self._file.look.has_alpha:
            opaque = opaque_value(chunk.dtype, self._file.look.bits)
            pixels[..., 3] = np.rint(on_byte_scale(chunk[..., -1], (0, opaque)))
        return pixels

    def _without_range(self) -> InputError:
        page, look = self._file.page, self._file.look
        ranges = [self._colours(chunk)[1] for chunk in self._file.sample(_SURVEYED_PIXELS)]
        found = FoundRange.over(ranges or [FoundRange(0, 0)])
        is_whole = math.prod(_chunk_grid(page) + _chunk_size(page)) <= _SURVEYED_PIXELS
        where = "" if is_whole else " in a sample"
        reason = (
            f"it has {'one channel' if look.colours == 1 else '3 channels'} of {look.bits} bits, "
            f"with values from {found}{where}, and tiles are 8-bit RGB."
        )
        return InputError(self._file.path, reason, f"{found.remedy()} Or {KEEP_CHANNELS}")

    def read_region(
        self, corner: tuple[int, int], level: int, size: tuple[int, int]
    ) -> Image.Image:
        """Returns RGBA, which is clear beyond the slide. `corner` is in full-size pixels."""
        page = self._levels[level]
        left, top = (round(each / self.level_downsamples[level]) for each in corner)
        bottom, right = min(top + size[1], page.imagelength), min(left + size[0], page.imagewidth)
        pixels = np.zeros((size[1], size[0], 4), np.uint8)
        for row, column, in_chunk, in_region in _chunks_at(page, top, bottom, left, right):
            chunk = self._scaled_chunk(level, row, column)
            if chunk is not None:
                pixels[in_region] = chunk[in_chunk]
        return Image.fromarray(pixels)

    def close(self) -> None:
        self._scaled_chunk.cache_clear()
        self._file.close()


def _aperio_microns(page: Any) -> dict[str, float]:
    stated = re.search(r"^Aperio.*\|\s*MPP = (\d*\.?\d+)", page.description, re.DOTALL)
    return {f"openslide.mpp-{axis}": float(stated[1]) for axis in "xy"} if stated else {}


def _chunk_size(page: Any) -> tuple[int, int]:
    if page.is_tiled:
        return page.tilelength, page.tilewidth
    return min(page.rowsperstrip or page.imagelength, page.imagelength), page.imagewidth


def _chunk_grid(page: Any) -> tuple[int, int]:
    height, width = _chunk_size(page)
    return -(-page.imagelength // height), -(-page.imagewidth // width)


def _chunks_at(
    page: Any, top: int, bottom: int, left: int, right: int
) -> Iterator[tuple[int, int, tuple[slice, ...], tuple[slice, ...]]]:
    if top < bottom and left < right:
        height, width = _chunk_size(page)
        region = slice(top, bottom), slice(left, right)
        for (y, x), in_chunk, in_region in chunks_in(region, (height, width)):
            yield y // height, x // width, in_chunk, in_region
