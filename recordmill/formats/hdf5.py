"""Reading HDF5 volumes, with errors that say what is wrong with the file."""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from recordmill.errors import TRY_AGAIN, InputError, RecordmillError, did_you_mean, import_extra
from recordmill.formats import storage
from recordmill.formats.boxes import Box, Zyx, zyx
from recordmill.formats.files import kept_open, stat_input
from recordmill.formats.storage import FileInfo
from recordmill.schemas.volumes import Volume, VolumeJobConfig

_DAMAGE: Any = (OSError, KeyError, RuntimeError, ValueError, TypeError, isal_zlib.error)
_SLAB_VOXELS = 1 << 21
_MOST_NESTING = 8
_SMALLEST_DIRECT_CHUNK_BYTES = 1 << 16


@dataclass(frozen=True)
class VolumeInfo:
    volume: Volume
    shape: Zyx
    chunks: Zyx
    """For a dataset without chunks, one row."""
    linked: tuple[FileInfo, ...] = ()
    """Other files in which it keeps its values."""

    @property
    def box(self) -> Box:
        return Box.whole(self.shape)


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
    except IsADirectoryError as error:
        raise InputError(path, "it is a folder.", "Give the path of an HDF5 file.") from error
    except PermissionError as error:
        raise InputError(path, "it may not be read.", TRY_AGAIN) from error
    except _DAMAGE as error:
        if "file signature not found" in str(error):
            raise InputError(path, "it is not an HDF5 file.", "Save the volume as HDF5.") from error
        raise InputError(
            path, f"the HDF5 file is damaged: {error}.", "Copy or export it again."
        ) from error


def list_datasets(file: Any) -> list[str]:
    names: list[str] = []
    file.visititems(lambda name, item: names.append(name) if hasattr(item, "shape") else None)
    return names


def _filters(dataset: Any) -> list[int]:
    layout = dataset.id.get_create_plist()
    return [layout.get_filter(number)[0] for number in range(layout.get_nfilters())]


@contextlib.contextmanager
def open_dataset(volume: Volume) -> Iterator[Any]:
    with open_hdf5(volume.path) as file:
        dataset = file.get(volume.dataset)
        if not isinstance(dataset, h5py.Dataset):
            names = list_datasets(file)
            listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
            raise InputError(
                str(volume),
                f"there is no dataset '{volume.dataset}'. The file has: {listed or 'none'}.",
                did_you_mean(volume.dataset, names).strip() or "Name one of them.",
            )
        if not all(map(h5py.h5z.filter_avail, _filters(dataset))):
            import_extra("hdf5plugin", "hdf5", f"The compression of {volume}")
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
        raise InputError(
            str(volume),
            f"each of its chunks takes {chunk_mb:,.0f} MB; the limit is {max_block_mb:,}.",
            "Save it with smaller chunks, or raise --max_block_mb.",
        )
    own = volume.path if storage.is_url(volume.path) else os.path.abspath(dataset.file.filename)
    files = [] if own == volume.path else [stat_input(own)]
    left = dataset.nbytes if dataset.external else 0
    for name, offset, size in dataset.external or ():
        files.append(file := _linked_file(name, dataset, volume))
        if file.size < offset + min(size, left):
            raise InputError(str(volume), f"its values in {name} are cut off.", "Copy that again.")
        left -= min(size, left)
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        if source.file_name != ".":
            files.append(_linked_file(source.file_name, dataset, volume))
        path = own if source.file_name == "." else files[-1].path
        files += _check_source(volume, source, path, max_block_mb, depth)
    return files


def inspect_volume(
    volume: Volume, config: VolumeJobConfig, *, any_numbers: bool = False
) -> VolumeInfo:
    """Checks, from its header alone, that a dataset is a 3-D volume of integers."""
    with open_dataset(volume) as dataset:
        linked = check_storage(volume, dataset, config.max_block_mb)
        shape, dtype, chunks = list(dataset.shape or ()), dataset.dtype, dataset.chunks
    if len(shape) != 3:
        raise InputError(
            str(volume),
            f"it has shape {tuple(shape)}, but a volume must be 3-D.",
            "Save it with the axes z, y, x and no others.",
        )
    if dtype.kind not in ("biuf" if any_numbers else "iu"):
        raise InputError(
            str(volume), f"it holds {dtype}, not integers.", "Save it with an integer type."
        )
    chunks = zyx(chunks or (1, 1, shape[2]))
    return VolumeInfo(volume, zyx(shape), chunks, tuple(linked))


def check_voxel_limit(voxels: int, config: VolumeJobConfig) -> None:
    if voxels > config.max_voxels:
        raise RecordmillError(
            f"The input has {voxels:,} voxels, over the limit of {config.max_voxels:,}. "
            "Check the datasets' shapes, or raise --max_voxels."
        )


def stat_volumes(*volumes: Volume) -> list[FileInfo]:
    paths = dict.fromkeys(volume.path for volume in volumes)
    return [file for path in paths if (file := storage.stat(path))]


def _inflate_chunk(dataset: Any, chunk: Box) -> NDArray[Any] | None:
    """Returns None for a chunk that was never written or was stored without compression."""
    try:
        skipped_filters, stored = dataset.id.read_direct_chunk(chunk.start)
    except (OSError, RuntimeError):
        return None
    if skipped_filters:
        return None
    inflater = isal_zlib.decompressobj()
    data = inflater.decompress(stored, chunk.voxels * dataset.dtype.itemsize + 1)
    if not inflater.eof:
        raise ValueError(f"the chunk at {chunk.start} does not end where it should")
    return np.frombuffer(data, dataset.dtype).reshape(chunk.shape)


def _read(dataset: Any, box: Box) -> NDArray[Any]:
    """Returns `box` in the machine's byte order."""
    values = np.empty(box.shape, dataset.dtype.newbyteorder("="))
    chunks = dataset.chunks
    # ISA-L inflates several times faster than HDF5's zlib, which repays a Python loop over chunks.
    if (
        _filters(dataset) != [h5py.h5z.FILTER_DEFLATE]
        or math.prod(chunks) * values.itemsize < _SMALLEST_DIRECT_CHUNK_BYTES
        or dataset.id.get_type() != h5py.h5t.py_create(dataset.dtype)
    ):
        dataset.read_direct(values, box.slices())
        return values
    for piece in box.blocks(chunks):
        chunk = piece.grid_cell(chunks)
        whole = _inflate_chunk(dataset, chunk)
        found = dataset[piece.slices()] if whole is None else whole[piece.slices(chunk)]
        values[piece.slices(box)] = found
    return values


def read_slabs(info: VolumeInfo, box: Box) -> Iterator[tuple[Box, NDArray[Any]]]:
    """Reads `box` in whole layers of chunks, so that wide ids need little memory."""
    _, height, width = box.shape
    depth = info.chunks[0] * max(1, _SLAB_VOXELS // (info.chunks[0] * height * width))
    with kept_open(open_dataset, info.volume) as dataset:
        for slab in box.blocks((depth, *info.shape[1:])):
            yield slab, _read(dataset, slab)


def read_box(info: VolumeInfo, box: Box) -> NDArray[Any]:
    with kept_open(open_dataset, info.volume) as dataset:
        return _read(dataset, box)
