"""NRRD, with Slicer's .seg.nrrd, and MetaImage: a header of text, and values in a row."""

import functools
import itertools
import math
import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from recordmill import storage
from recordmill.errors import InputError, import_extra
from recordmill.formats.arrays.array import Array
from recordmill.formats.arrays.planes import body_fields
from recordmill.formats.arrays.raw import SPAN_BYTES, Raw
from recordmill.formats.arrays.segments import Painting, Segmentation, segment_mask
from recordmill.formats.arrays.spacing import Spacing, unit_named
from recordmill.formats.arrays.stored import COPY_AGAIN, UNNAMED, Region, Stored
from recordmill.formats.files import stat_input
from recordmill.formats.images.picture import decoding
from recordmill.storage import FileInfo

HEADER_SUFFIXES = (".nhdr", ".mhd")
SUFFIXES = (".nrrd", ".seg.nrrd", ".mha", *HEADER_SUFFIXES)
NRRD = b"NRRD000"
_META_IMAGE = re.compile(rb"(\w+ *=[^\n]*\n)*(ObjectType|NDims) *=")
_MOST_HEADER_BYTES = 4 << 20
# What takes the coordinates of each space to RAS.
_SIGNS = {"ras": (1, 1, 1), "las": (-1, 1, 1), "lps": (-1, -1, 1)}
# The first word that a type's name has decides. NRRD's long is a long long.
_NRRD_TYPES = {
    "char": "i1",
    "short": "i2",
    "long": "i8",
    "float": "f4",
    "double": "f8",
    "int": "i4",
}
_META_TYPES = {"long_long": "i8", **_NRRD_TYPES, "long": "i4"}
_ZLIB_OR_GZIP = 32 + 15


@dataclass(kw_only=True, eq=False)
class Deflated(Raw):
    """The values are a zlib or gzip stream of their own, after the header."""

    stream_offset: int

    def inflate(self) -> Iterator[bytes]:
        inflater = isal_zlib.decompressobj(_ZLIB_OR_GZIP)
        with storage.open_file(self.path) as file, decoding(self.path):
            file.seek(self.stream_offset)
            while not inflater.eof:
                data = inflater.unconsumed_tail or file.read(SPAN_BYTES)
                piece = inflater.decompress(data, SPAN_BYTES)
                if not (data or piece):
                    raise InputError(self.path, "it is cut off.", COPY_AGAIN)
                yield piece


@dataclass(kw_only=True, eq=False)
class WholeNrrd(Stored):
    """One in a rare encoding, such as text or bzip2."""

    @functools.cached_property
    def _values(self) -> NDArray[Any]:
        nrrd = _import_nrrd()
        with storage.open_file(self.path) as file, decoding(self.path):
            return np.asarray(nrrd.read_data(nrrd.read_header(file), file), self.dtype)

    def read(self, region: Region) -> NDArray[Any]:
        return self._values[region].copy()


def _import_nrrd() -> Any:
    return import_extra("nrrd", "medical", "Reading NRRD")


def _dtype(name: str, types: Mapping[str, str], *, is_big_endian: bool) -> np.dtype[Any]:
    name = name.lower().removeprefix("met_").removesuffix("_t")
    code = name
    if not name[-1].isdigit():
        code = next(code for word, code in types.items() if word in name)
        code = code.replace("i", "u") if name.startswith("u") else code
    return np.dtype(code).newbyteorder(">" if is_big_endian else "<")


def _affine(steps: Any, origin: Any, signs: Sequence[int]) -> NDArray[np.float64] | None:
    """`steps` has a row for each of x, y and z."""
    affine = np.eye(4)
    affine[:3] = np.column_stack([*steps, origin]) * np.array(signs)[:, None]
    return affine if np.isfinite(affine).all() and np.linalg.det(affine) else None


def _values_file(header_path: str, stated: str) -> FileInfo:
    if stated.upper().split()[:1] == ["LIST"] or "%" in stated:
        reason = "its values lie in a list of files, which is not read."
        raise InputError(header_path, reason, "Save it as one file.")
    if "\0" in stated:
        raise InputError(header_path, "its header is damaged.", COPY_AGAIN)
    name = stated.replace("\\", "/")
    if name.startswith("/") or ".." in name.split("/") or ":" in name:
        # A header cannot lead out of its folder.
        name = posixpath.basename(name)
    file = storage.stat(storage.join(storage.split(header_path)[0], name.removeprefix("./")))
    if not file:
        reason = f"it is a header, and {name} with its values is missing."
        raise InputError(header_path, reason, "Put that beside it.")
    return file


def _open_values(
    file: FileInfo,
    offset: int,
    shape: Sequence[int],
    dtype: np.dtype[Any],
    is_deflated: bool,
    more: dict[str, Any],
) -> Raw:
    """An `offset` below 0 says that the values end the file."""
    more = more | {"is_x_first": True, "is_fortran": True}
    if is_deflated:
        more |= {"stream_offset": max(offset, 0), "is_read_whole": True}
        return Deflated.of(file.path, shape, dtype, offset=0, **more)
    if offset < 0:
        offset = max(file.size - math.prod(shape) * dtype.itemsize, 0)
    return Raw.of(file.path, shape, dtype, offset=offset, **more)


def _nrrd_axes(header: Mapping[str, Any]) -> str:
    """Axes without a direction, or of a kind that is no space, are channels or time."""
    count = int(header["dimension"])
    kinds = [kind.lower() for kind in header.get("kinds", ["domain"] * count)]
    is_spatial = [kind in ("domain", "space", "???", "none") for kind in kinds]
    if "space directions" in header:
        is_spatial = np.isfinite(np.array(header["space directions"], float)).all(axis=1).tolist()
    letters = itertools.chain("xyz", itertools.repeat(UNNAMED))
    return "".join(
        next(letters) if spatial else "t" if kind == "time" else "c"
        for spatial, kind in zip(is_spatial, kinds, strict=True)
    )


def _nrrd_geometry(header: Mapping[str, Any], axes: str) -> dict[str, Any]:
    space = str(header.get("space", "")).lower()
    signs = _SIGNS.get("".join(word[0] for word in space.split("-")) if "-" in space else space)
    units = header.get("space units") or header.get("units") or [""]
    unit = unit_named(units[-1]) or ("mm" if signs else "")
    sizes = header.get("spacings", [None] * len(axes))
    if "space directions" in header:
        steps = np.array(header["space directions"], float)
        sizes = np.linalg.norm(steps, axis=1)
        if signs and "z" in axes:
            origin = header.get("space origin", np.zeros(3))
            affine = _affine(steps[list(map(axes.index, "xyz"))], origin, signs)
            if affine is not None:
                return body_fields(affine, unit)
    stated = ((axis, size, unit) for axis, size in zip(axes, sizes, strict=True))
    return {"spacing": Spacing.of(stated)}


@dataclass(eq=False)
class SlicerSegments(Segmentation):
    layers: Array
    places: Sequence[tuple[int, int]]
    """Each segment's layer, and its value there."""

    def planes(self, z: int) -> Iterator[tuple[str, NDArray[np.bool_]]]:
        values = self.layers.read((z,), (z + 1,))[0]
        for name, (layer, value) in zip(self.names, self.places, strict=True):
            yield name, values[..., layer] == value


def _slicer_mask(stored: Stored, header: Mapping[str, Any], painting: Painting) -> Stored:
    """Before Slicer 4.11, each segment had a layer of its own."""
    layers, names, places = Array(stored, stored.axes), [], []
    for at in itertools.takewhile(lambda at: f"Segment{at}_Name" in header, itertools.count()):
        names.append(header[f"Segment{at}_Name"])
        layer = int(header.get(f"Segment{at}_Layer", at))
        places.append((layer, int(header.get(f"Segment{at}_LabelValue", 1))))
    segments = SlicerSegments(stored.path, names, layers, places)
    mask = segment_mask([segments], layers.shape[:3], stored, painting)
    mask.is_read_whole, mask.may_be_cropped = stored.is_read_whole, True
    return mask


def open_nrrd(path: str, painting: Painting | None) -> Stored:
    """With a `painting`, a segmentation of Slicer's gives its named segments."""
    nrrd = _import_nrrd()
    with decoding(path):
        start = storage.read_bytes(path, 0, _MOST_HEADER_BYTES)
        end = re.search(rb"\n\r?\n|\Z", start)
        assert end
        # pynrrd would drop the letters of a segment's name that are not ASCII.
        header = nrrd.read_header(start[: end.start()].decode(errors="replace").splitlines())
        for key in "data file", "byte skip", "line skip":
            header.setdefault(key, header.get(key.replace(" ", ""), 0))
        dtype = _dtype(header["type"], _NRRD_TYPES, is_big_endian=header.get("endian") == "big")
        shape, axes = tuple(header["sizes"].tolist()), _nrrd_axes(header)
        if len(shape) != len(axes):
            raise ValueError(f"its header has {len(shape)} sizes for {len(axes)} axes")
        more = {"axes": axes, **_nrrd_geometry(header, axes)}
        encoding, skipped = header["encoding"].lower(), header["byte skip"]
    is_deflated = encoding in ("gz", "gzip")
    stored: Stored
    if (encoding == "raw" or (is_deflated and not skipped)) and not header["line skip"]:
        file, offset = stat_input(path), end.end()
        if header["data file"]:
            file, offset, more["header_path"] = _values_file(path, header["data file"]), 0, path
        offset = -1 if skipped < 0 else offset + skipped
        stored = _open_values(file, offset, shape, dtype, is_deflated, more)
    elif header["data file"]:
        reason = f"its values lie in another file as {encoding}, or after lines to skip."
        raise InputError(path, reason, "Save it as one .nrrd file.")
    else:
        more |= {"is_x_first": True, "is_read_whole": True}
        dtype = dtype.newbyteorder("=")
        stored = WholeNrrd(path=path, shape=shape, chunks=shape, dtype=dtype, **more)
    if painting is not None and "Segment0_Name" in header:
        return _slicer_mask(stored, header, painting)
    return stored


def is_meta_image(start: bytes) -> bool:
    return bool(_META_IMAGE.match(start))


def _meta_geometry(header: Mapping[str, str], count: int) -> dict[str, Any]:
    def stated(names: str, default: Any) -> NDArray[np.float64]:
        text = next(filter(None, map(header.get, names.split())), "")
        return np.array(text.split() or default, np.float64)

    sizes = stated("elementspacing elementsize", np.ones(count))
    if count >= 3:
        directions = stated("transformmatrix rotation orientation", np.eye(count))
        steps = (directions.reshape(count, count) * sizes[:, None])[:3, :3]
        affine = _affine(steps, stated("offset position origin", np.zeros(3))[:3], _SIGNS["lps"])
        if affine is not None:
            return body_fields(affine)
    return {"spacing": Spacing.of(zip("xyz", sizes, itertools.repeat("mm"), strict=False))}


def open_meta_image(path: str) -> Raw:
    with decoding(path):
        start = storage.read_bytes(path, 0, _MOST_HEADER_BYTES)
        end = re.search(rb"^ElementDataFile *=[^\n]*\n?", start, re.MULTILINE)
        if not end:
            raise InputError(path, "its header is cut off.", COPY_AGAIN)
        lines = (line.partition("=") for line in os.fsdecode(start[: end.end()]).split("\n"))
        header = {key.strip().lower(): value.strip() for key, _, value in lines}
        true = {key for key, value in header.items() if value.lower() in ("true", "1")}
        is_big_endian = bool(true & {"binarydatabyteordermsb", "elementbyteordermsb"})
        dtype = _dtype(header["elementtype"], _META_TYPES, is_big_endian=is_big_endian)
        shape = tuple(map(int, header["dimsize"].split()))
        axes = "xyz".ljust(len(shape), UNNAMED)[: len(shape)]
        more = _meta_geometry(header, len(shape))
        channels = int(header.get("elementnumberofchannels", 1))
        skipped = int(header.get("headersize", 0))
    if header.get("binarydata", "true").lower() == "false":
        raise InputError(path, "its values are text.", "Save it with binary values.")
    if channels > 1:
        shape, axes = (channels, *shape), f"c{axes}"
    file, offset = stat_input(path), end.end()
    if header["elementdatafile"].upper() != "LOCAL":
        file, offset = _values_file(path, header["elementdatafile"]), skipped
        more["header_path"] = path
    return _open_values(file, offset, shape, dtype, "compresseddata" in true, more | {"axes": axes})
