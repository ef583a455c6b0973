"""TIFF stacks, plain, ImageJ, OME or BigTIFF, read strip by strip or tile by tile."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import tifffile
from numpy.typing import NDArray

from recordmill import storage
from recordmill.errors import InputError
from recordmill.formats.arrays.pictures import WholePicture
from recordmill.formats.arrays.raw import Raw, read_region
from recordmill.formats.arrays.spacing import Spacing
from recordmill.formats.arrays.stored import (
    COPY_AGAIN,
    UNNAMED,
    Limits,
    Region,
    Stored,
    axis_letters,
    chosen,
    chunks_in,
    region_shape,
)
from recordmill.formats.files import stat_input
from recordmill.formats.images.picture import decoding
from recordmill.formats.images.tiff import (
    TiffPage,
    announces_another_page,
    check_pages_end,
    is_smaller_copy,
)
from recordmill.storage import FileInfo

_INDICES = "TIFF files with a colour table were taken as their stored values, not as its colours."


class _Series(NamedTuple):
    pages: Sequence[Any]
    shape: tuple[int, ...]
    axes: str
    """In tifffile's letters."""
    offset: int | None = None
    """Where its values lie in a row, if they do."""
    number: int = 0


def _other_files(path: str, tiff: Any) -> list[str]:
    """Returns those in which an OME image keeps some of its planes."""
    if not tiff.is_ome:
        return []
    root, (folder, own) = ElementTree.fromstring(tiff.ome_metadata), storage.split(path)
    elsewhere = root.find("{*}BinaryOnly")
    if elsewhere is not None:
        reason = f"it is part of an image that {elsewhere.get('MetadataFile')} describes."
        raise InputError(path, reason, "Give that file if it is a TIFF, or export one OME-TIFF.")
    files = {
        each.text: each.get("FileName", own) for each in root.iterfind(".//{*}TiffData/{*}UUID")
    }
    names = list(dict.fromkeys(files.values()))
    if len(names) < 2:
        return []
    reason = f"it is one of the {len(names):,} files of an image, whose first is {names[0]}."
    if storage.is_url(path) or any(name != os.path.basename(name) for name in names):
        raise InputError(path, reason, "Put them in one folder on a disk, or export one OME-TIFF.")
    # Else each would be a source with the whole image, and those might go to different splits.
    if own != names[0]:
        raise InputError(path, reason, "Give that one alone, as with --image_glob.")
    return [stat_input(storage.join(folder, name)).path for name in names[1:]]


@contextlib.contextmanager
def _opened(path: str, is_slice: bool) -> Iterator[tuple[Any, list[str]]]:
    """A slice is read by itself, whatever its description says of the others."""
    flags: dict[str, Any] = {"is_ome": False, "is_mmstack": False} if is_slice else {}
    name = storage.split(path)[1]
    with storage.open_file(path) as file, decoding(path):
        with tifffile.TiffFile(file, name=name, _multifile=False, **flags) as tiff:
            check_pages_end(tiff)
            others = _other_files(path, tiff)
            if not others:
                yield tiff, others
                return
        with tifffile.TiffFile(path, is_mmstack=False) as tiff:
            if tiff.series[0].kind != "ome":
                raise ValueError("its description does not fit its files")
            yield tiff, others


def _as_slices(path: str, pages: Sequence[Any]) -> _Series:
    """For a file that says nothing of how its pages belong together."""
    main = max(pages, key=lambda page: page.size)
    first, *others = [page for page in pages if not is_smaller_copy(page, main)]
    for page in others:
        if page.shape != first.shape or page.dtype != first.dtype:
            reason = (
                f"its page {page.index + 1:,} is {page.dtype} of shape {page.shape}, but page "
                f"{first.index + 1} is {first.dtype} of shape {first.shape}."
            )
            raise InputError(path, reason, "Export the stack again with even pages.")
    return _Series([first, *others], (1 + len(others), *first.shape), f"I{first.axes}")


def _series(path: str, tiff: Any, name: str) -> _Series:
    found = tiff.series
    if announces_another_page(tiff):
        raise ValueError(f"page {len(tiff.pages) + 1:,} is announced, but is not there")
    is_described = found[0].kind not in ("generic", "uniform", "shaped")
    are_planes = len(found) > 1 and all(each.shape == each.keyframe.shape for each in found)
    if not name and not is_described and (are_planes or found[0].kind == "generic"):
        series = _as_slices(path, [page.aspage() for page in tiff.pages])
    else:
        extras = {"Thumbnail", "Label", "Macro", "Overview"}
        held = [str(at) for at, each in enumerate(found) if each.name not in extras]
        number = int(chosen(path, name, held, "image"))
        one = found[number]
        series = _Series(one.pages, one.shape, one.axes, one.dataoffset, number)
    planes = math.prod(series.shape) // next(filter(None, series.pages)).size
    stated = int((tiff.imagej_metadata or {}).get("images", 0))
    if planes < stated:
        raise ValueError(f"it has {planes:,} of the {stated:,} images that it announces")
    return series


def _calibration(tiff: Any, series: _Series) -> tuple[Spacing, list[str]]:
    """Other files state the resolution of a printer, if any."""
    if tiff.is_ome and tiff.series[0].kind == "ome":
        images = ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image/{*}Pixels")
        pixels = images[series.number]
        keys = ((axis, f"PhysicalSize{axis.upper()}") for axis in "zyx")
        spacing = Spacing.of(
            (at, pixels.get(key), pixels.get(f"{key}Unit", "um")) for at, key in keys
        )
        return spacing, [each.get("Name", "") for each in pixels.findall("{*}Channel")]
    stated = tiff.imagej_metadata or {}
    unit = stated.get("unit", "pixel")
    if unit.startswith("pixel") and "spacing" not in stated:
        return Spacing(), []
    sizes = [("z", stated.get("spacing", 1 if "Z" in series.axes else None))]
    for axis in "yx":
        pixels, length = tiff.pages.first.tags.valueof(f"{axis.upper()}Resolution", (0, 0))
        sizes.append((axis, float(f"{length / pixels:.6g}") if pixels else None))
    return Spacing.of((axis, size, stated.get(f"{axis}unit", unit)) for axis, size in sizes), []


class _Page(NamedTuple):
    path: str
    keyframe: Any
    offsets: NDArray[np.int64]
    sizes: NDArray[np.int64]
    tables: bytes | None


def _page_chunks(page: Any) -> tuple[int, ...]:
    """Of its planes of samples, depth, rows, columns and interleaved samples."""
    if page.is_tiled:
        return 1, page.tiledepth, page.tilelength, page.tilewidth, page.shaped[4]
    return 1, 1, min(page.rowsperstrip or page.imagelength, page.imagelength), *page.shaped[3:]


@dataclass(kw_only=True, eq=False)
class Pages(Stored):
    layout: tuple[int, ...]
    """The axes across its pages, and then the five within one. Only axes of length 1 differ."""
    is_slice: bool
    others: Sequence[str]

    def files(self) -> list[FileInfo]:
        return list(map(stat_input, [self.path, *self.others]))

    @functools.cached_property
    def _pages(self) -> list[_Page]:
        with _opened(self.path, self.is_slice) as (tiff, others):
            return _checked_pages(
                self.path, _series(self.path, tiff, self.name), self.layout, others
            )

    def _read_page(self, number: int, region: Region, into: Any) -> None:
        path, keyframe, offsets, sizes, tables = self._pages[number]
        read_at = storage.open_at_random(path)
        shape, chunks = self.layout[-5:], _page_chunks(keyframe)
        if keyframe.is_final and (offsets[1:] == (offsets + sizes)[:-1]).all():
            dtype = keyframe.dtype.newbyteorder(keyframe.parent.byteorder)
            into[...] = read_region(read_at, path, int(offsets[0]), shape, dtype, region)
            return
        grid = [-(-extent // side) for extent, side in zip(shape, chunks, strict=True)]
        for corner, in_chunk, in_region in chunks_in(region, chunks):
            at = int(np.ravel_multi_index(tuple(np.floor_divide(corner, chunks)), grid))
            # A tile without bytes is one that a sparse file leaves empty.
            data = read_at(int(sizes[at]), int(offsets[at])) if sizes[at] else None
            try:
                values = keyframe.decode(data, at, jpegtables=tables)[0]
                into[in_region] = (keyframe.nodata or 0) if values is None else values[in_chunk[1:]]
            except (ValueError, RuntimeError) as error:
                kind = "tile" if keyframe.is_tiled else "strip"
                reason = f"{kind} {at + 1:,} of its page {number + 1:,} is damaged ({error})."
                raise InputError(str(self), reason, COPY_AGAIN) from error

    def read(self, region: Region) -> NDArray[Any]:
        long_axes = (each for each, size in zip(region, self.shape, strict=True) if size > 1)
        whole = tuple(next(long_axes) if size > 1 else slice(0, 1) for size in self.layout)
        values = np.empty(region_shape(whole), self.dtype)
        for place in np.ndindex(values.shape[:-5]):
            index = [each.start + at for each, at in zip(whole, place, strict=False)]
            number = int(np.ravel_multi_index(index, self.layout[:-5]))
            self._read_page(number, whole[-5:], values[place])
        return values.reshape(region_shape(region))


def _checked_pages(
    path: str, series: _Series, layout: tuple[int, ...], others: Sequence[str]
) -> list[_Page]:
    """tifffile would read whatever is missing as zeros."""
    pages, count = [], math.prod(layout[:-5])
    for number in range(count):
        if number >= len(series.pages) or not (page := series.pages[number]):
            reason = f"its plane {number + 1:,} of {count:,} is missing, or is in another file."
            raise InputError(
                path, reason, "Export the stack as one file, or as a folder of slices."
            )
        offsets, sizes = (
            np.array(page.dataoffsets, np.int64),
            np.array(page.databytecounts, np.int64),
        )
        is_short = min(len(offsets), len(sizes)) < math.prod(page.keyframe.chunked)
        if is_short or (offsets + sizes).max() > page.parent.filehandle.size or not sizes.any():
            raise InputError(path, f"its page {number + 1:,} is cut off.", COPY_AGAIN)
        pages.append(
            _Page(
                page.parent.filehandle.path if others else path,
                page.keyframe,
                offsets,
                sizes,
                page.jpegtables,
            )
        )
    return pages


def _layout(series: _Series, page: Any) -> tuple[int, ...]:
    across = list(series.shape)
    while across and math.prod(across) > math.prod(series.shape) // page.size:
        across.pop()
    layout = 1, *across, *page.shaped
    if [size for size in layout if size > 1] != [size for size in series.shape if size > 1]:
        raise ValueError(f"pages of shape {page.shape} do not make its shape {series.shape}")
    return layout


def _letters(series: _Series) -> str:
    has_channels = "C" in series.axes and series.shape[series.axes.index("C")] > 1
    return axis_letters(series.axes.replace("S", UNNAMED if has_channels else "C"))


def _axis_names(series: _Series) -> list[str]:
    """tifffile has I and Q for pages of which the file says nothing."""
    return ["" if axis in "IQ" else tifffile.TIFF.AXES_NAMES.get(axis, "") for axis in series.axes]


def _has_guessed_colours(tiff: Any, series: _Series) -> bool:
    """Unless it is told otherwise, tifffile saves a stack of three or four planes as RGB."""
    if series.axes != "SYX" or not tiff.is_shaped:
        return False
    return not any("axes" in each for each in tiff.shaped_metadata)


def _plane_labels(tiff: Any, series: _Series) -> list[str]:
    """Returns ImageJ's labels of the channels, if each has its own and has it in every slice."""
    labels = (tiff.imagej_metadata or {}).get("Labels")
    if not isinstance(labels, list) or "C" not in series.axes:
        return []
    count = series.shape[series.axes.index("C")]
    names = [str(label) for label in labels[:count]]
    is_repeated = labels == names * (len(labels) // count)
    return names if is_repeated and len(set(names)) == count else []


def _has_several_palettes(series: _Series) -> bool:
    palettes = (page.aspage().colormap for page in series.pages if page)
    return len({palette.tobytes() for palette in palettes if palette is not None}) > 1


def open_tiff(path: str, name: str, limits: Limits, as_labels: bool, is_slice: bool) -> Stored:
    with _opened(path, is_slice) as (tiff, others):
        series = _series(path, tiff, name)
        page = next(filter(None, series.pages)).keyframe
        look = TiffPage(path, page)
        if look.needs_libtiff:
            return WholePicture.open(path, limits.max_pixels, as_labels)
        spacing, names = _calibration(tiff, series)
        labels = [] if names else _plane_labels(tiff, series)
        is_palette_mask = look.model == "palette" and as_labels
        header: dict[str, Any] = {
            "name": name,
            "axes": _letters(series),
            "spacing": spacing,
            "channel_names": names or labels,
            "has_plane_labels": bool(labels),
            "has_several_palettes": is_palette_mask and _has_several_palettes(series),
            "exif_turn": look.orientation,
            "axis_names": _axis_names(series),
            "may_have_planes_as_colours": _has_guessed_colours(tiff, series),
            "colouring": look.colouring(),
            "warnings": ([_INDICES] if look.model == "palette" and not as_labels else []),
        }
        if series.offset is not None and page.is_final and not others:
            on_disk = page.dtype.newbyteorder(tiff.byteorder)
            return Raw.of(path, series.shape, on_disk, offset=series.offset, **header)
        layout = _layout(series, page)
        within = list(_page_chunks(page))
        within[2] = 1 if page.is_final else within[2]
        sides = zip([1] * len(layout[:-5]) + within, layout, strict=True)
        long_axes = (min(side, size) for side, size in sides if size > 1)
        chunks = tuple(next(long_axes) if size > 1 else 1 for size in series.shape)
        dtype = np.dtype(np.uint8) if page.dtype == bool else page.dtype.newbyteorder("=")
        stack = Pages(
            path=path,
            shape=series.shape,
            dtype=dtype,
            chunks=chunks,
            layout=layout,
            is_slice=is_slice,
            others=others,
            **header,
        )
        stack._pages = _checked_pages(path, series, layout, others)
        return stack
