"""From a prediction for each patch back to a volume for each source."""

import functools
import itertools
import math
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import UsageError, some_of
from recordmill.formats.arrays.nifti import write_nifti
from recordmill.formats.arrays.resampled import block_of
from recordmill.formats.arrays.resampling import LINEAR
from recordmill.formats.boxes import Box, Zyx, zyx
from recordmill.jobs.patches.grids import Grid, stored_grids
from recordmill.reading.opening import open_files
from recordmill.reading.reader import RecordReader
from recordmill.schemas.example import Example

_MOST_HELD_BYTES = 256 << 20
# A patch's weights fall off from its middle as a Gaussian, whose deviation is this share of a side.
_DEVIATION = 1 / 8
_LEAST_WEIGHT = 1e-2
_ABSENT = object()


class _Sources(NamedTuple):
    patch_size: Sequence[int]
    grids: dict[str, Grid]
    """By input. That is a source, or with `--split_axis` a region of one."""
    counts: dict[str, int]


@functools.lru_cache(maxsize=2)
def _sources_of(reader: RecordReader) -> _Sources:
    opened = open_files(reader.paths, check_manifest=True, is_a_list=True, version=reader.version)
    outputs = {each.destination.manifest_path: each for each in opened.listed_files.owners.values()}
    found = [each for output in outputs.values() for each in stored_grids(output)]
    if len(outputs) != 1 or not found:
        raise UsageError(
            f"{reader.paths[0]}: stitch needs one dataset as 'recordmill patches' writes it today, "
            "with its .recordmill folder. Run that job again, or read what it wrote."
        )
    (output,) = outputs.values()
    assert output.manifest
    return _Sources(
        output.manifest.config["patch_size"],
        {row.name: grid for row, grid in found},
        {row.name: row.records or 0 for row, _ in found},
    )


def _zeros(shape: Sequence[int], dtype: Any) -> NDArray[Any]:
    """A large array lies in a file without a name."""
    if math.prod(shape) * np.dtype(dtype).itemsize <= _MOST_HELD_BYTES:
        return np.zeros(shape, dtype)
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=tuple(shape)))


def _weights(size: Zyx) -> NDArray[np.float32]:
    """A network knows least at the edges of a patch."""
    z, y, x = (
        np.exp(-0.5 * ((np.arange(side) - (side - 1) / 2) / (side * _DEVIATION)) ** 2)
        for side in size
    )
    z, y, x = np.ix_(*(each.clip(_LEAST_WEIGHT) for each in (z, y, x)))
    return np.asarray((z * y * x)[..., None], np.float32)


class _Spool:
    """The predictions wait here, since a shuffled reader gives each source's far apart."""

    def __init__(self, file: IO[bytes], first: NDArray[Any], patch_size: Sequence[int]) -> None:
        self._file, self._form = file, (first.shape, first.dtype)
        self.size = zyx((1, *patch_size)[-3:])
        sides = self.size[self.size[0] == 1 :]
        if first.shape[: len(sides)] != sides or first.ndim > len(sides) + 1:
            raise UsageError(
                f"A prediction has the shape {first.shape}, where a patch has {sides} and then its "
                "channels. Give one for each record, not for each batch, with its channels last."
            )
        if first.dtype.kind not in "biuf":
            raise UsageError(f"A prediction holds {first.dtype}. Give floats, or class ids.")
        self.has_channels = first.ndim > len(sides)
        self.channels = first.shape[-1] if self.has_channels else 1
        self.dtype = first.dtype

    def put(self, prediction: NDArray[Any]) -> int:
        if (prediction.shape, prediction.dtype) != self._form:
            raise UsageError(
                f"A prediction is {prediction.dtype} of shape {prediction.shape}, but the first "
                f"was {self.dtype} of shape {self._form[0]}."
            )
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(prediction.tobytes())
        return offset

    def get(self, offset: int) -> NDArray[Any]:
        self._file.seek(offset)
        data = self._file.read(math.prod(self._form[0]) * self.dtype.itemsize)
        return np.frombuffer(data, self.dtype).reshape(*self.size, self.channels)


def _blended(patches: Sequence[tuple[Zyx, int]], grid: Grid, spool: _Spool) -> NDArray[Any]:
    """Floats get their weighted mean, and class ids the one that has most of the weight."""
    region, are_floats = Box(*grid.region), spool.dtype.kind == "f"
    shape = (*region.shape, spool.channels)
    values = _zeros(shape, np.result_type(spool.dtype, np.float32) if are_floats else spool.dtype)
    totals = _zeros((*region.shape, 1) if are_floats else shape, np.float32)
    is_covered, all_weights = _zeros(region.shape, bool), _weights(spool.size)
    for origin, offset in sorted(patches):
        box = Box(origin, zyx(np.add(origin, spool.size))).overlap(region)
        place, unpadded = box.slices(region), box.slices(box)
        patch, weights = spool.get(offset)[unpadded], all_weights[unpadded]
        known, total = values[place], totals[place]
        is_covered[place] = True
        if are_floats:
            total += weights
            # A running mean, so that patches that agree give exactly their value.
            known += (patch - known) * (weights / total)
        else:
            # Boyer and Moore's vote: `total` is the lead of the class that is ahead.
            total += np.where(known == patch, weights, -weights)
            np.copyto(known, patch, where=total < 0)
            np.abs(total, out=total)
    if not is_covered.all():
        raise UsageError(
            f"The patches of {grid.name} do not cover it, as those of train need not. Cut it again "
            "with --settings_from this dataset, which gives a whole grid."
        )
    return values


def _on_its_own_grid(values: NDArray[Any], grid: Grid) -> NDArray[Any]:
    if grid.shape == grid.own_shape:
        return values
    region, own_region, way_back = Box(*grid.region), Box(*grid.own_region), grid.way_back
    own = _zeros((*own_region.shape, values.shape[3]), values.dtype)

    def read(box: Box) -> NDArray[Any]:
        return values[box.slices(region)]

    sides = block_of(way_back, (1, *grid.shape[1:]), values.shape[3])
    for block in own_region.blocks(sides):
        if values.dtype.kind == "f":
            own[block.slices(own_region)] = way_back.image(read, block, LINEAR)
        else:
            own[block.slices(own_region)] = way_back.labels(read, block)
    return own


def _places(reader: RecordReader, sources: _Sources) -> Iterator[tuple[str, Zyx]]:
    """Yields each record's input and origin."""
    inputs = defaultdict(list)
    for name, grid in sources.grids.items():
        inputs[grid.name].append(name)
    for payload in reader.payloads():
        features = Example.FromString(payload).features.feature
        origin = zyx((0, *features["origin"].int64_list.value)[-3:])
        voxel = Box(origin, zyx(np.add(origin, 1)))
        for name in inputs[features["name"].bytes_list.value[0].decode()]:
            if voxel.overlap(Box(*sources.grids[name].region)).voxels:
                yield name, origin


def stitch(reader: RecordReader, predictions: Iterable[Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yields each source's name and volume, from one prediction for each of the reader's records.

        for name, volume in stitch(reader, (model(each["image"]) for each in reader)):
            save_nifti(volume.argmax(-1), "prediction.nii.gz", reader, name)

    A prediction has the shape of a patch, with any number of channels last or with none. Floats
    are blended and resampled linearly, and whole numbers count as class ids. A volume has the
    shape and the axes that `open_array` gives its source.

    The predictions wait in a temporary file, and so does a volume of over 256 MB.
    """
    sources, spool = _sources_of(reader), None
    waiting: dict[str, list[tuple[Zyx, int]]] = defaultdict(list)
    given = itertools.chain(predictions, itertools.repeat(_ABSENT))
    with tempfile.TemporaryFile() as file:
        for number, (name, origin) in enumerate(_places(reader, sources), 1):
            prediction = next(given)
            if prediction is _ABSENT:
                raise UsageError(
                    f"There are {number - 1:,} predictions for {len(reader):,} records."
                )
            prediction = np.asarray(prediction)
            spool = spool or _Spool(file, prediction, sources.patch_size)
            if number == len(reader) and next(given) is not _ABSENT:
                raise UsageError(f"There are more predictions than the {len(reader):,} records.")
            waiting[name].append((origin, spool.put(prediction)))
            if len(waiting[name]) == sources.counts[name]:
                grid = sources.grids[name]
                volume = grid.unturned(
                    _on_its_own_grid(_blended(waiting.pop(name), grid, spool), grid)
                )
                volume = volume[0] if len(sources.patch_size) == 2 else volume
                yield name, volume if spool.has_channels else volume[..., 0]
    if waiting:
        raise UsageError(
            f"The reader has only some of the patches of {some_of(sorted(waiting))}. Give it whole "
            "splits, and not single files."
        )


def save_nifti(volume: Any, path: str | os.PathLike[str], reader: RecordReader, name: str) -> None:
    """Saves a volume of `stitch`, or classes made from one, so that it lies on its source.

    A NIfTI source lends its header's geometry, and no text of it.
    """
    sources = _sources_of(reader)
    if name not in sources.grids:
        raise UsageError(f"There is no source '{name}'. There are {some_of(list(sources.grids))}.")
    grid, values = sources.grids[name], np.asarray(volume)
    region = grid.stored_region
    values = values[None] if len(sources.patch_size) == 2 else values
    if values.shape[:3] != region.shape or values.ndim > 4:
        raise UsageError(f"The volume has the shape {values.shape}, and {name} has {region.shape}.")
    sizes = [size or 1 for size in reversed(grid.spacing)]
    affine = np.array(grid.affine) if grid.affine else np.diag([*sizes, 1.0])
    affine[:3, 3] += affine[:3, :3] @ region.start[::-1]
    geometry = {} if any(region.start) else grid.nifti_geometry
    write_nifti(os.fspath(path), values, affine, geometry)
