"""HDF5 datasets, with errors that say what is wrong with the file."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from recordmill import storage
from recordmill.errors import TRY_AGAIN, InputError, import_extra
from recordmill.formats.arrays.spacing import Spacing
from recordmill.formats.arrays.stored import (
    COPY_AGAIN,
    Limits,
    Region,
    Stored,
    axis_letters,
    chosen,
    chunks_in,
    large_chunks,
    region_shape,
)
from recordmill.formats.files import kept_open, stat_input
from recordmill.schemas.volumes import Volume
from recordmill.storage import FileInfo

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_DAMAGE: Any = (OSError, KeyError, RuntimeError, ValueError, TypeError, isal_zlib.error)
_MOST_NESTING = 8
_SMALLEST_DIRECT_CHUNK_BYTES = 1 << 16
# An image, its mask, and a few files of channels.
_MOST_OPEN = 4


def has_signature(path: str) -> bool:
    """It may follow a block of the user's own, as in MATLAB's files."""
    read_at = storage.open_at_random(path)
    return any(read_at(len(SIGNATURE), 512 << shift) == SIGNATURE for shift in range(8))


@contextlib.contextmanager
def open_hdf5(path: str) -> Iterator[Any]:
    """Opens a file to read. Keep the block to reading: its errors are blamed on the file."""
    try:
        if storage.is_url(path):
            with storage.open_file(path) as remote, h5py.File(remote, "r") as file:
                yield file
        else:
            # Without HDF5's own lock, which fails on many network disks.
            with h5py.File(path, "r", locking=False) as file:
                yield file
    except FileNotFoundError as error:
        raise InputError(path, "there is no such file.", "Check the path.") from error
    except PermissionError as error:
        raise InputError(path, "it may not be read.", TRY_AGAIN) from error
    except _DAMAGE as error:
        if "file signature not found" in str(error):
            raise InputError(path, "it is not an HDF5 file.", "Save the volume as HDF5.") from error
        raise InputError(path, f"the HDF5 file is damaged: {error}.", COPY_AGAIN) from error


def list_datasets(file: Any) -> list[str]:
    names: list[str] = []
    file.visititems(lambda name, item: names.append(name) if hasattr(item, "shape") else None)
    return names


def _filters(dataset: Any) -> list[int]:
    layout = dataset.id.get_create_plist()
    return [layout.get_filter(number)[0] for number in range(layout.get_nfilters())]


def require_filters(dataset: Any, name: str) -> None:
    if not all(map(h5py.h5z.filter_avail, _filters(dataset))):
        import_extra("hdf5plugin", "hdf5", f"The compression of {name}")


@contextlib.contextmanager
def open_dataset(volume: Volume) -> Iterator[Any]:
    with open_hdf5(volume.path) as file:
        dataset = file.get(volume.dataset or "/")
        if not isinstance(dataset, h5py.Dataset):
            dataset = file[chosen(volume.path, volume.dataset, list_datasets(file), "dataset")]
        require_filters(dataset, str(volume))
        try:
            yield dataset
        finally:
            # HDF5 crashes at exit if a traceback has kept a virtual dataset's properties alive.
            vars(dataset).pop("_dcpl", None)


def _linked_file(name: str, dataset: Any, volume: Volume) -> FileInfo:
    """Looks where HDF5 does."""
    folder = os.path.dirname(dataset.file.filename)
    places = os.path.join(folder, name), name, os.path.join(folder, os.path.basename(name))
    found = (
        None if storage.is_url(volume.path) else next(filter(None, map(storage.stat, places)), None)
    )
    if not found:
        raise InputError(
            str(volume),
            f"it keeps values in another file, {name}, which cannot be reached.",
            "Put that beside it on a local disk, or save the volume as one file.",
        )
    return found._replace(path=os.path.abspath(found.path))


def _check_source(
    volume: Volume, source: Any, path: str, max_block_mb: int, depth: int
) -> list[FileInfo]:
    inner = Volume(path=path, dataset=source.dset_name)
    try:
        if depth > _MOST_NESTING:
            raise InputError(path, "its virtual datasets lead in a circle.", "")
        with open_dataset(inner) as dataset:
            space, shape = source.src_space, dataset.shape or ()
            if space.get_select_type() == h5py.h5s.SEL_HYPERSLABS:
                last = space.get_select_bounds()[1]
                is_short = any(
                    size <= at < h5py.h5s.UNLIMITED - 1
                    for at, size in zip(last, shape, strict=False)
                )
            else:
                is_short = math.prod(shape) < source.vspace.get_select_npoints()
            if is_short:
                raise InputError(path, f"its shape {shape} is less than what is taken from it.", "")
            return check_storage(inner, dataset, max_block_mb, depth + 1)
    except InputError as error:
        if depth:
            raise
        reason = (
            f"it is a virtual dataset, and its source {error.reject.path} is unusable: "
            f"{error.reject.reason}"
        )
        raise InputError(
            str(volume), reason, "Mend the source, or save the volume as one file."
        ) from error


def check_storage(
    volume: Volume, dataset: Any, max_block_mb: int, depth: int = 0
) -> list[FileInfo]:
    """Checks the chunks' size, and returns the other files that hold the dataset's values.

    HDF5 reads whatever is missing from those as the fill value, and says nothing.
    """
    chunk_mb = math.prod(dataset.chunks or ()) * dataset.dtype.itemsize / 1e6
    if chunk_mb > max_block_mb:
        raise large_chunks(str(volume), chunk_mb, max_block_mb)
    own = volume.path if storage.is_url(volume.path) else os.path.abspath(dataset.file.filename)
    files = [] if own == volume.path else [stat_input(own)]
    left = dataset.nbytes if dataset.external else 0
    for name, offset, size in dataset.external or ():
        file = _linked_file(name, dataset, volume)
        files.append(file)
        if file.size < offset + min(size, left):
            raise InputError(str(volume), f"its values in {name} are cut off.", "Copy that again.")
        left -= min(size, left)
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        if source.file_name != ".":
            files.append(_linked_file(source.file_name, dataset, volume))
        path = own if source.file_name == "." else files[-1].path
        files += _check_source(volume, source, path, max_block_mb, depth)
    return files


def _inflate_chunk(dataset: Any, corner: tuple[int, ...], chunks: Any) -> NDArray[Any] | None:
    """Returns None for a chunk that was never written or was stored without compression."""
    try:
        skipped_filters, stored = dataset.id.read_direct_chunk(corner)
    except (OSError, RuntimeError):
        return None
    if skipped_filters:
        return None
    inflater = isal_zlib.decompressobj()
    data = inflater.decompress(stored, math.prod(chunks) * dataset.dtype.itemsize + 1)
    if not inflater.eof:
        raise ValueError("it does not end where it should")
    return np.frombuffer(data, dataset.dtype).reshape(chunks)


def _read(dataset: Any, region: Region) -> NDArray[Any]:
    values = np.empty(region_shape(region), dataset.dtype.newbyteorder("="))
    chunks = dataset.chunks
    # ISA-L inflates several times faster than HDF5's zlib, which repays a Python loop over chunks.
    is_ours = (
        _filters(dataset) == [h5py.h5z.FILTER_DEFLATE]
        and math.prod(chunks) * values.itemsize >= _SMALLEST_DIRECT_CHUNK_BYTES
        and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
    )
    if not is_ours:
        try:
            dataset.read_direct(values, region)
            return values
        except OSError:
            # HDF5 does not say which chunk, so they are tried one by one.
            if not chunks:
                raise
    for corner, in_chunk, in_region in chunks_in(region, chunks):
        try:
            if is_ours and (whole := _inflate_chunk(dataset, corner, chunks)) is not None:
                values[in_region] = whole[in_chunk]
            else:
                own = zip(corner, in_chunk, strict=True)
                values[in_region] = dataset[
                    tuple(slice(at + a.start, at + a.stop) for at, a in own)
                ]
        except _DAMAGE as error:
            raise ValueError(f"the chunk at {corner} cannot be read ({error})") from error
    return values


def _by_axis(stated: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Is empty unless the attribute has a number for each of z, y and x, or of the last ones."""
    with contextlib.suppress(*_DAMAGE):
        values = np.asarray(stated[key])
        if values.ndim == 1 and values.dtype.kind in "iuf":
            return dict(zip("zyx"[-len(values) :], values, strict=True))
    return {}


def _spacing(stated: Mapping[str, Any]) -> Spacing:
    """An offset counts in the unit of the resolution, or in voxels where there is none."""
    resolution = _by_axis(stated, "resolution") or _by_axis(stated, "voxel_size")
    origin = _by_axis(stated, "offset") or dict.fromkeys(resolution, 0)
    plain = Spacing.of(((axis, size, "") for axis, size in resolution.items()), origin or None)
    in_um = _by_axis(stated, "element_size_um")
    if not in_um:
        return plain
    spacing = Spacing.of((axis, size, "um") for axis, size in in_um.items())
    origin_in_um = {
        axis: position / plain.sizes.get(axis, 1) * spacing.sizes[axis]
        for axis, position in (plain.origin or {}).items()
        if axis in spacing.sizes
    }
    return spacing._replace(origin=origin_in_um or None)


def _described(dataset: Any) -> dict[str, Any]:
    """Takes HDF5's own labels or ilastik's, Fiji's spacing, and CREMI's spacing and offset."""
    stated, names = dataset.attrs, list[str]()
    with contextlib.suppress(*_DAMAGE):
        names = [each.label for each in dataset.dims] if dataset.shape else []
        if not any(names):
            names = [each["key"] for each in json.loads(stated["axistags"])["axes"]]
    described: dict[str, Any] = {}
    if len(names) == dataset.ndim:
        described |= {"axes": axis_letters(names), "axis_names": names}
    return described | {"spacing": _spacing(stated)}


@dataclass(kw_only=True, eq=False)
class Hdf5(Stored):
    volume: Volume
    linked: list[FileInfo]
    """Other files in which it keeps its values."""

    @classmethod
    def open(cls, path: str, name: str, limits: Limits) -> "Hdf5":
        volume = Volume(path=path, dataset=name)
        with open_dataset(volume) as dataset:
            shape = tuple(dataset.shape or ())
            return cls(
                path=path,
                name=name,
                shape=shape,
                dtype=dataset.dtype.newbyteorder("="),
                chunks=dataset.chunks or (*[1] * len(shape[1:]), *shape[-1:]),
                volume=volume,
                linked=check_storage(volume, dataset, limits.max_block_mb),
                **_described(dataset),
            )

    def read(self, region: Region) -> NDArray[Any]:
        with kept_open(open_dataset, self.volume, most=_MOST_OPEN) as dataset:
            return _read(dataset, region)

    def files(self) -> list[FileInfo]:
        return [*super().files(), *self.linked]

    def attributes(self, prefix: str) -> Mapping[str, Any]:
        with open_dataset(self.volume) as dataset:
            return {name: dataset.attrs[name] for name in dataset.attrs if name.startswith(prefix)}
