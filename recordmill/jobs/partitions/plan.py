"""What the partitions job checks and decides before it reads a voxel."""

import glob
import math
from dataclasses import dataclass

import numpy as np

from recordmill import storage
from recordmill.dataset.layout import Destination, Series
from recordmill.engine.job import Stats
from recordmill.engine.plan import Estimate, Plan
from recordmill.engine.task import Task
from recordmill.errors import InputError, RecordmillError, UsageError
from recordmill.formats.arrays.chunked import import_tensorstore
from recordmill.formats.arrays.hdf5 import list_datasets, open_hdf5
from recordmill.formats.axis_notes import in_words, swap_notes
from recordmill.formats.boxes import Box, Zyx, zyx
from recordmill.formats.files import blaming
from recordmill.formats.volumes import VolumeInfo, check_voxel_limit, inspect_volume, laid_on
from recordmill.inputs.input import Input
from recordmill.schemas.manifest import Details
from recordmill.schemas.partitions import PartitionsConfig
from recordmill.schemas.volumes import Volume

OUTPUT_CHUNK = 64
_BLOCK_SIDE = 4 * OUTPUT_CHUNK
# A segment that fills the block needs its labels, its mask and two arrays of sums at once.
_BYTES_PER_PADDED_VOXEL = 12
# The FIB-25 sample takes 0.07; finer segmentations take more.
_OUTPUT_BYTES_PER_VOXEL = 0.1


@dataclass(frozen=True)
class Partitioning:
    """A checked config: everything that a worker needs to know."""

    config: PartitionsConfig
    segmentation: VolumeInfo
    mask: VolumeInfo | None
    bounding_boxes: list[Box]
    """The output's: the input's boxes, shrunk by the radius."""
    block_shape: Zyx
    chunks: Zyx
    """The output's. A block is made of whole ones."""

    @property
    def radius(self) -> Zyx:
        return zyx(self.config.lom_radius[::-1])

    @property
    def interior(self) -> Box:
        return self.segmentation.box.shrink(self.radius)

    @property
    def _grid(self) -> Zyx:
        sides = zip(self.segmentation.shape, self.block_shape, strict=True)
        return zyx(-(-extent // side) for extent, side in sides)

    @property
    def block_count(self) -> int:
        return math.prod(self._grid)

    def block(self, number: int) -> Box:
        start = np.array(np.unravel_index(number, self._grid)) * self.block_shape
        return Box(zyx(start), zyx(start + self.block_shape)).overlap(self.segmentation.box)


def _block_shape(info: VolumeInfo) -> Zyx:
    """Cubes, unless the input's chunks are wider: every block would then inflate them again."""
    block = [max(_BLOCK_SIDE, -(-side // OUTPUT_CHUNK) * OUTPUT_CHUNK) for side in info.chunks]
    while math.prod(map(min, block, info.shape)) > _BLOCK_SIDE**3:
        spare = [axis for axis in range(3) if block[axis] > max(OUTPUT_CHUNK, info.chunks[axis])]
        block[max(spare or range(3), key=lambda axis: block[axis])] -= OUTPUT_CHUNK
    return zyx(block)


def _bounding_boxes(info: VolumeInfo) -> list[Box]:
    boxes = []
    for name, value in info.array.stored.attributes("bounding_boxes").items():
        pairs = np.asarray(value)
        if pairs.size and (pairs.dtype.kind not in "iuf" or pairs.shape[-2:] != (2, 3)):
            raise InputError(
                str(info.volume),
                f"its attribute {name} is not a list of (start, size) pairs in x, y, z.",
                "Correct or delete the attribute.",
            )
        for start, size in pairs.astype(np.int64).reshape(-1, 2, 3)[..., ::-1]:
            boxes.append(Box(zyx(start), zyx(start + size)))
    return boxes or [info.box]


def _checked_partitioning(config: PartitionsConfig) -> Partitioning:
    segmentation = inspect_volume(config.input_volume, config, config.axes)
    check_voxel_limit(segmentation.box.voxels, config)
    radius = zyx(config.lom_radius[::-1])
    if not segmentation.box.shrink(radius).voxels:
        raise InputError(
            str(config.input_volume),
            f"no box of radius x, y, z = {config.lom_radius} fits in its shape "
            f"z, y, x = {segmentation.shape}.",
            "Use a smaller --lom_radius.",
        )
    mask = None
    if config.mask_volume:
        mask = inspect_volume(config.mask_volume, config, config.axes, any_numbers=True)
        if config.align_masks:
            mask = laid_on(mask, segmentation)
    if mask and mask.shape != segmentation.shape:
        raise InputError(
            str(mask.volume),
            f"the mask has shape {mask.shape}, but the segmentation has {segmentation.shape}.",
            "Export the mask at the segmentation's shape.",
        )
    block_shape = _block_shape(segmentation)
    padded = map(min, Box.whole(block_shape).grow(radius).shape, segmentation.shape)
    block_mb = math.prod(padded) * _BYTES_PER_PADDED_VOXEL / 1e6
    if block_mb > config.max_block_mb:
        raise RecordmillError(
            f"With a radius of {config.lom_radius}, one block and its halo can take "
            f"{block_mb:,.0f} MB per worker, over the limit of {config.max_block_mb:,}. "
            "Use a smaller --lom_radius, or raise --max_block_mb."
        )
    shrunk = (box.shrink(radius) for box in _bounding_boxes(segmentation))
    boxes = [box for box in shrunk if box.voxels]
    chunks = zyx(min(OUTPUT_CHUNK, side) for side in segmentation.shape)
    return Partitioning(config, segmentation, mask, boxes, block_shape, chunks)


def _refuse_to_erase_datasets(output: Volume) -> None:
    try:
        with open_hdf5(output.path) as file:
            others = [name for name in list_datasets(file) if name != output.dataset.strip("/")]
    except InputError:
        # Missing, or not HDF5: the usual rule for files that are not ours decides.
        return
    if others:
        raise RecordmillError(
            f"{output.path} holds other datasets ({', '.join(others[:5])}), which writing it anew "
            "would erase. Choose a new file for --output_volume."
        )


def _zarr_destination(config: PartitionsConfig) -> Destination:
    output, (folder, name) = config.output_volume, storage.split(config.output_volume.path)
    if output.dataset or glob.has_magic(name):
        raise UsageError("--output_volume: give Zarr as NAME.zarr, without a colon, *, ? or [.")
    import_tensorstore()
    inside = storage.join(output.path, "")
    for volume in filter(None, [config.input_volume, config.mask_volume]):
        theirs = storage.join(volume.path, volume.dataset, "")
        if theirs.startswith(inside) or (inside.startswith(theirs) and not volume.dataset):
            raise UsageError(
                f"{volume} is an input, and overlaps the output. Choose another output."
            )
    for file in storage.list_files(output.path, recursive=True):
        if "/" in file.path.removeprefix(inside):
            raise RecordmillError(
                f"{output.path} holds other arrays or chunks, such as {file.path}. Choose a new "
                "folder for --output_volume.",
                code="output_taken",
            )
    return Destination(folder, name, (), (f"{name}/*",), name)


def _hdf5_destination(output: Volume) -> Destination:
    if not output.dataset.strip("/."):
        raise UsageError("--output_volume: expected PATH:DATASET, such as af.h5:af, or NAME.zarr.")
    _refuse_to_erase_datasets(output)
    folder, name = storage.split(output.path)
    pattern = f"{name}:{output.dataset}"
    return Destination(folder, name, (Series(name),), (glob.escape(name),), pattern)


def find_volume(config: PartitionsConfig) -> Plan[PartitionsConfig]:
    try:
        with blaming(str(config.input_volume)):
            partitioning = _checked_partitioning(config)
    except InputError as error:
        raise RecordmillError("The input is not usable.", [error.reject]) from error
    destination = (
        _zarr_destination(config) if config.writes_zarr else _hdf5_destination(config.output_volume)
    )
    workers = min(partitioning.block_count, partitioning.segmentation.box.voxels // _BLOCK_SIDE**3)
    volumes = list(filter(None, [partitioning.segmentation, partitioning.mask]))
    files = list(dict.fromkeys(file for each in volumes for file in each.files))
    inputs = [Input(str(config.input_volume), tuple(files))]
    plan = Plan(config, destination, files, inputs, 1, context=partitioning, workers=workers)
    plan.shared_files = files
    plan.result.notes += (note for each in volumes for note in each.notes)
    plan.result.notes += swap_notes(
        "--lom_radius", config.lom_radius, "xyz", partitioning.segmentation
    )
    return plan


def arrange_blocks(plan: Plan[PartitionsConfig], _: Stats) -> None:
    partitioning, plan.result.inputs = plan.context, 1
    boxes = map(partitioning.block, range(partitioning.block_count))
    plan.tasks = (Task(part=box, size=box.voxels) for box in boxes)
    plan.stages = {"Measuring": (partitioning.segmentation.box.voxels, "voxels")}
    stages = ["Partitioning"] + (["Assembling"] if not plan.config.writes_zarr else [])
    plan.stages |= dict.fromkeys(stages, (partitioning.interior.voxels, "voxels"))
    size = round(partitioning.interior.voxels * _OUTPUT_BYTES_PER_VOXEL)
    note = (
        f"Of the shape z, y, x = {partitioning.segmentation.shape}, the interior "
        f"{partitioning.interior.shape} gets partitions. Blocks: {partitioning.block_count:,}. "
        "The size depends on the segments."
    )
    radius = f"--lom_radius reaches, to either side, {in_words(plan.config.lom_radius, 'xyz')}."
    plan.estimate = Estimate(0, size, size, details=Details(notes=[radius, note]))
    if plan.config.writes_zarr:
        plan.estimate = plan.estimate._replace(files=partitioning.block_count + 1)
