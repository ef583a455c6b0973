"""A whole slide, read at any scale."""

import contextlib
import functools
import math
import os
import posixpath
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from PIL import Image

from recordmill.errors import InputError, import_extra
from recordmill.formats import storage
from recordmill.formats.images import peek_picture

# Not .dcm: a DICOM slide is a file per level, and each of them opens the whole slide.
SUFFIXES = (
    ".svs",
    ".ndpi",
    ".tif",
    ".tiff",
    ".mrxs",
    ".scn",
    ".bif",
    ".vms",
    ".vmu",
    ".svslide",
    ".czi",
)
# A level whose stated downsample is 4.003 serves a reduction of 4.
_DOWNSAMPLE_TOLERANCE = 0.1
# Coarser than any microscope.
MOST_MPP = 50
# What scanners and image editors write when they know no scale.
_DEFAULT_DPI = (600, 720, 800, 1200, 2400, 3200, 4800, 6400, 9600)
_MICRONS_PER_INCH = 25_400
_MOST_ANISOTROPY = 0.02
_SERIES_TAG = 0x0020000E
_WHOLE_SLIDE_CLASS = "1.2.840.10008.5.1.4.1.1.77.1.6"
_CACHE_BYTES = 64 << 20
_BLOCK_PIXELS = 2048


def import_openslide() -> Any:
    return import_extra("openslide", "slides", "Reading whole slides")


def dicom_series(path: str) -> str | None:
    """Returns what all files of one DICOM slide share, or None for any other DICOM file."""
    reader = import_extra("pydicom.filereader", "slides", "Finding DICOM slides")
    try:
        with open(path, "rb") as file:
            head = reader.read_partial(file, lambda tag, *_: tag > _SERIES_TAG)
        return str(head.SeriesInstanceUID) if head.SOPClassUID == _WHOLE_SLIDE_CLASS else None
    except Exception as error:
        raise InputError(path, "it is not DICOM, or is damaged.", "Copy it again.") from error


def slide_stem(path: str) -> str:
    name = storage.split(path)[1]
    return re.sub(r"(?i)\.ome$", "", posixpath.splitext(name)[0])


@functools.cache
def _shared_cache() -> Any:
    """Else each open slide would keep decoded tiles of its own."""
    return import_openslide().OpenSlideCache(_CACHE_BYTES)


def _doubt(across: float, down: float, is_generic: bool) -> str | None:
    """Says what is wrong with the microns per pixel that a slide states."""
    dpi = _MICRONS_PER_INCH / across
    is_default = is_generic and any(math.isclose(dpi, each, rel_tol=1e-3) for each in _DEFAULT_DPI)
    if is_default or not 0 < across < MOST_MPP:
        return f"its scale is {dpi:,.0f} dots per inch, which is a scanner's or an editor's default"
    if not math.isclose(across, down, rel_tol=_MOST_ANISOTROPY):
        return f"its pixels are {across:.4g} microns across but {down:.4g} down"
    return None


def _check_samples(path: str, local_path: str) -> None:
    """OpenSlide makes 8-bit RGB of any tiled TIFF, and drops the other bits, bands and pages."""
    try:
        picture = peek_picture(local_path, sys.maxsize)
    except InputError as error:
        raise InputError(path, error.reject.reason, "Export one plane as 8-bit RGB.") from error
    if picture.bits > 8 or picture.model == "bands":
        reason = (
            f"it has {picture.bands} channels of {picture.bits} bits ({picture.model}), and tiles "
            "are 8-bit RGB."
        )
        raise InputError(path, reason, "Export it as 8-bit RGB, with the contrast that you want.")


class Slide:
    """Positions and spans are in full-size pixels. Threads may share one."""

    def __init__(
        self, path: str, local_path: str | None = None, background: str | None = None
    ) -> None:
        self.path, self._openslide = path, import_openslide()
        try:
            self._slide = self._openslide.OpenSlide(local_path or path)
        except self._openslide.OpenSlideError as error:
            remedy = "Copy it again, or convert it to a tiled, pyramidal TIFF."
            raise InputError(path, f"OpenSlide cannot open it: {error}.", remedy) from error
        self._slide.set_cache(_shared_cache())
        self.width, self.height = map(int, self._slide.dimensions)
        self.downsamples: tuple[float, ...] = self._slide.level_downsamples
        properties = self._slide.properties
        is_generic = properties.get("openslide.vendor") == "generic-tiff"
        self.mpp = float(properties.get("openslide.mpp-x", 0)) or None
        self.doubt = self.mpp and _doubt(
            self.mpp, float(properties.get("openslide.mpp-y", self.mpp)), is_generic
        )
        if is_generic:
            _check_samples(path, local_path or path)
        self.origin = tuple(int(properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
        """The corner of the scanned area, in formats whose canvas is the whole glass."""
        self._background = background or "#" + properties.get(
            "openslide.background-color", "ffffff"
        )

    def close(self) -> None:
        self._slide.close()

    def level_for(self, reduction: float) -> int:
        """Returns the coarsest level that has the detail for this reduction."""
        fitting = (
            at
            for at, each in enumerate(self.downsamples)
            if each <= reduction + _DOWNSAMPLE_TOLERANCE
        )
        return max(fitting, default=0)

    def check_span(self, span: float, side: int, max_pixels: int) -> None:
        needed = math.ceil(span / self.downsamples[self.level_for(span / side)])
        if needed**2 > max_pixels:
            reason = f"one tile would mean reading {needed:,} x {needed:,} pixels, over the limit."
            raise InputError(
                self.path, reason, "Give the slide smaller levels, or raise --max_pixels."
            )

    def read_level(self, x: int, y: int, level: int, size: tuple[int, int]) -> Image.Image:
        """Returns RGB. What lies outside the scanned area has the background's colour."""
        try:
            region: Image.Image = self._slide.read_region((x, y), level, size)
        except self._openslide.OpenSlideError as error:
            reason = f"it is damaged near x {x:,}, y {y:,}: {error}."
            raise InputError(self.path, reason, "Copy or scan it again.") from error
        if region.getchannel("A").getextrema() != (255, 255):
            region = Image.alpha_composite(Image.new("RGBA", size, self._background), region)
        return region.convert("RGB")

    def read(self, x: int, y: int, span: tuple[float, float], size: tuple[int, int]) -> Image.Image:
        """Returns exactly this span, resized by Lanczos unless a level has it at this size."""
        level = self.level_for(span[0] / size[0])
        width, height = (each / self.downsamples[level] for each in span)
        if max(abs(width - size[0]), abs(height - size[1])) < 1:
            return self.read_level(x, y, level, size)
        region = self.read_level(x, y, level, (math.ceil(width), math.ceil(height)))
        return region.resize(size, Image.Resampling.LANCZOS, box=(0, 0, width, height))

    def thumbnail(self, longest: int) -> Image.Image:
        """Goes block by block, since a slide may lack a small level."""
        scale = max(self.width / longest, self.height / longest, 1)
        width, height = max(round(self.width / scale), 1), max(round(self.height / scale), 1)
        across, down = self.width / width, self.height / height
        step = max(int(_BLOCK_PIXELS * self.downsamples[self.level_for(scale)] / scale), 1)
        whole = Image.new("RGB", (width, height))
        for top in range(0, height, step):
            for left in range(0, width, step):
                size = min(step, width - left), min(step, height - top)
                span = size[0] * across, size[1] * down
                whole.paste(self.read(int(left * across), int(top * down), span, size), (left, top))
        return whole


@contextlib.contextmanager
def open_slide(path: str, temp_folder: str | None = None) -> Iterator[Slide]:
    """Copies a remote slide to this machine's disk, which OpenSlide needs."""
    with contextlib.ExitStack() as stack:
        local_path = path
        if storage.is_url(path):
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=temp_folder))
            local_path = os.path.join(folder, "slide" + posixpath.splitext(path)[1])
            with storage.open_file(path) as remote, open(local_path, "wb") as copy:
                shutil.copyfileobj(remote, copy, 16 << 20)
        yield stack.enter_context(contextlib.closing(Slide(path, local_path)))
