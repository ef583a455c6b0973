"""A whole slide, read at any scale."""

import contextlib
import functools
import itertools
import math
import os
import posixpath
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from recordmill import storage
from recordmill.errors import InputError, import_extra
from recordmill.formats.files import opened_input
from recordmill.formats.foreign import HEAD_BYTES, describe_foreign
from recordmill.formats.images.tiff import Tiff
from recordmill.formats.slide_tiffs import KEEP_CHANNELS, TO_PYRAMID, DeepSlide, SlideTiff
from recordmill.formats.value_ranges import Bounds, on_byte_scale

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
    ".qptiff",
    ".btf",
    ".tf2",
    ".tf8",
    ".avs",
)
# Scanners' formats that OpenSlide does not read. Such a slide is refused, and not passed over.
FOREIGN_SUFFIXES = (".vsi", ".isyntax", ".i2syntax", ".kfb", ".sdpc", ".nd2", ".lif", ".ims")
# A level whose stated downsample is 4.003 serves a reduction of 4.
_DOWNSAMPLE_TOLERANCE = 0.1
# Coarser than any microscope.
MOST_MPP = 50
# Scanners and image editors that know no scale write round dots per inch, up to this many.
_MOST_DEFAULT_DPI = 9600
_DEFAULT_DPI_STEPS = (72, 96, 100)
_MICRONS_PER_INCH = 25_400
_MOST_ANISOTROPY = 0.02
_SERIES_TAG = 0x0020000E
_WHOLE_SLIDE_CLASS = "1.2.840.10008.5.1.4.1.1.77.1.6"
_CACHE_BYTES = 64 << 20
_BLOCK_PIXELS = 2048
# OpenSlide's names for plain TIFF, whose samples it does not check, and None for no format.
_PLAIN_VENDORS = (None, "generic-tiff", "aperio")
# A slide is dark if most of a grid of small samples is dark, and next to none of it is glass.
_SAMPLES_ACROSS = 8
_SAMPLE_SIDE = 16
_DARK, _GLASS = 60, 180
_MOST_GLASS = 0.02
_IF_FLUORESCENCE = "For fluorescence, make that OME-TIFF and use 'recordmill patches'."


def import_openslide() -> Any:
    return import_extra("openslide", "slides", "Reading whole slides")


def dicom_series(path: str) -> str | None:
    """Returns what all files of one DICOM slide share, or None for any other DICOM file."""
    reader = import_extra("pydicom.filereader", "slides", "Finding DICOM slides")
    with open(path, "rb") as file:
        try:
            # Many files lack the preamble that marks them as DICOM.
            head = reader.read_partial(file, lambda tag, *_: tag > _SERIES_TAG, force=True)
            kind = head.get("SOPClassUID") or head.file_meta.MediaStorageSOPClassUID
            return str(head.SeriesInstanceUID) if kind == _WHOLE_SLIDE_CLASS else None
        except Exception as error:
            raise InputError(path, "it is not DICOM, or is damaged.", "Copy it again.") from error


def slide_stem(path: str) -> str:
    name = storage.split(path)[1]
    return re.sub(r"(?i)\.ome$", "", posixpath.splitext(name)[0])


@functools.cache
def _shared_cache() -> Any:
    """Else each open slide would keep decoded tiles of its own."""
    return import_openslide().OpenSlideCache(_CACHE_BYTES)


def _is_default_dpi(dpi: float) -> bool:
    is_round = any(abs(math.remainder(dpi, step)) < 1 for step in _DEFAULT_DPI_STEPS)
    return is_round and dpi < _MOST_DEFAULT_DPI + 1


def _doubt(across: float, down: float, is_generic: bool) -> str | None:
    """Says what is wrong with the microns per pixel that a slide states."""
    dpi = _MICRONS_PER_INCH / across
    is_default = is_generic and _is_default_dpi(dpi)
    if is_default or not 0 < across < MOST_MPP:
        return f"its scale is {dpi:,.0f} dots per inch, which is a scanner's or an editor's default"
    if not math.isclose(across, down, rel_tol=_MOST_ANISOTROPY):
        return f"its pixels are {across:.4g} microns across but {down:.4g} down"
    return None


def _cannot_open(path: str, local_path: str, error: Exception) -> InputError:
    with open(local_path, "rb") as file:
        foreign = describe_foreign(file.read(HEAD_BYTES))
    suffix = posixpath.splitext(path)[1].lower()
    # OpenSlide reads some CZI and DICOM, and its own error says why not this one.
    if suffix in FOREIGN_SUFFIXES or (foreign and suffix not in (".czi", ".dcm")):
        reason = foreign[0] if foreign else f"OpenSlide does not read {suffix} files."
        return InputError(path, reason, f"{TO_PYRAMID} {_IF_FLUORESCENCE}")
    remedy = (
        "If a viewer shows it, convert it to a tiled, pyramidal TIFF, and if not, copy it again. "
        + _IF_FLUORESCENCE
    )
    return InputError(path, f"OpenSlide cannot open it: {error}.", remedy)


def _check_scanner_channels(path: str, properties: Mapping[str, str]) -> None:
    """Of these, OpenSlide would show the first three channels or the high byte, without a word."""
    zeiss = "zeiss.Information.Image."
    bits = int(properties.get(f"{zeiss}ComponentBitCount", 16))
    if properties.get("mirax.GENERAL.SLIDE_TYPE") == "SLIDE_TYPE_FLUORESCENCE":
        held = "fluorescence channels"
    elif int(properties.get(f"{zeiss}SizeC", 1)) > 1:
        held = f"{properties[f'{zeiss}SizeC']} channels"
    elif properties.get(f"{zeiss}PixelType") == "Bgr48" and bits < 16:
        held = f"{bits} bits in 16"
    else:
        return
    remedy = f"Convert it to OME-TIFF. Then {KEEP_CHANNELS} An RGB one takes --value_range."
    raise InputError(path, f"it has {held}, and tiles are 8-bit RGB.", remedy)


def _check_plain_tiff(file: SlideTiff) -> None:
    if not file.page.is_tiled:
        raise InputError(file.path, "it is a TIFF in strips, and a slide is tiled.", TO_PYRAMID)


class Slide:
    """Positions and spans are in full-size pixels. Threads may share one.

    The values of `value_range` become 0 and 255. A slide of over 8 bits is refused without it.
    """

    def __init__(
        self,
        path: str,
        local_path: str | None = None,
        background: str | None = None,
        value_range: Bounds | None = None,
    ) -> None:
        self.path, self._openslide = path, import_openslide()
        self.is_grey = False
        self._stated_microns: Mapping[str, float] = {}
        self._byte_table: list[int] | None = None
        self._slide = self._open(local_path or path, value_range)
        self.width, self.height = map(int, self._slide.dimensions)
        self.downsamples: tuple[float, ...] = self._slide.level_downsamples
        properties = self._slide.properties
        microns = self._stated_microns or {
            axis: float(properties.get(f"openslide.mpp-{axis}", 0)) for axis in "xy"
        }
        self.mpp = microns.get("x") or None
        is_generic = properties.get("openslide.vendor", "generic-tiff") == "generic-tiff"
        self.doubt = self.mpp and _doubt(self.mpp, microns.get("y") or self.mpp, is_generic)
        self.origin = tuple(int(properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
        """The corner of the scanned area, in formats whose canvas is the whole glass."""
        self._background = background or "#" + properties.get(
            "openslide.background-color", "ffffff"
        )

    def _open(self, local_path: str, value_range: Bounds | None) -> Any:
        with opened_input(local_path) as start:
            is_tiff = start.read(4).startswith(Tiff.starts)
        if is_tiff and self._openslide.OpenSlide.detect_format(local_path) in _PLAIN_VENDORS:
            with contextlib.ExitStack() as stack:
                file = stack.enter_context(contextlib.closing(SlideTiff(self.path, local_path)))
                self.is_grey, self._stated_microns = file.look.model == "grey", file.ome_microns
                if file.is_deep:
                    deep = DeepSlide(file, value_range)
                    stack.pop_all()
                    return deep
                _check_plain_tiff(file)
        try:
            slide = self._openslide.OpenSlide(local_path)
        except self._openslide.OpenSlideError as error:
            raise _cannot_open(self.path, local_path, error) from error
        slide.set_cache(_shared_cache())
        _check_scanner_channels(self.path, slide.properties)
        # Any other range is meant for the deeper slides of the cohort.
        if value_range and value_range[0] >= 0 and 1 < value_range[1] <= 255:
            scaled = on_byte_scale(np.arange(256, dtype=np.uint8), value_range)
            self._byte_table = np.rint(scaled).astype(int).tolist()
        return slide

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
        if self._byte_table:
            region = region.point([*self._byte_table * 3, *range(256)])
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

    @functools.cached_property
    def is_dark(self) -> bool:
        """Whether its background is dark, as in fluorescence, and not bright glass."""
        level = len(self.downsamples) - 1
        reach = _SAMPLE_SIDE * self.downsamples[level]
        xs, ys = (
            np.linspace(0, max(length - reach, 0), _SAMPLES_ACROSS).astype(int).tolist()
            for length in (self.width, self.height)
        )
        samples = []
        for x, y in itertools.product(xs, ys):
            # Damage where no tile lies is no reason to reject the slide.
            with contextlib.suppress(self._openslide.OpenSlideError, InputError):
                samples.append(self._slide.read_region((x, y), level, (_SAMPLE_SIDE,) * 2))
        pixels = np.array(samples, np.uint8).reshape(-1, 4)
        scanned = pixels[pixels[:, 3] > 0, :3]
        if not len(scanned):
            return False
        dark, glass = scanned.mean(axis=1) < _DARK, scanned.min(axis=1) > _GLASS
        return bool(dark.mean() > 0.5 and (self.is_grey or glass.mean() < _MOST_GLASS))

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
def open_slide(
    path: str, temp_folder: str | None = None, value_range: Bounds | None = None
) -> Iterator[Slide]:
    """Copies a remote slide to this machine's disk, which OpenSlide needs."""
    with contextlib.ExitStack() as stack:
        local_path = path
        if storage.is_url(path):
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=temp_folder))
            local_path = os.path.join(folder, "slide" + posixpath.splitext(path)[1])
            with storage.open_file(path) as remote, open(local_path, "wb") as copy:
                shutil.copyfileobj(remote, copy, 16 << 20)
        yield stack.enter_context(
            contextlib.closing(Slide(path, local_path, value_range=value_range))
        )
