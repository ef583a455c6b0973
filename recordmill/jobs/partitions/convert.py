"""Making the partition volume's file: workers compress finished chunks, and one assembles them."""

import tempfile
from typing import Any

import h5py
import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from recordmill.engine.books import Tally
from recordmill.engine.parts import read_part, stage_file, write_scratch
from recordmill.engine.pieces import read_pieces
from recordmill.engine.plan import Plan
from recordmill.engine.run import Run
from recordmill.engine.units import Unit
from recordmill.errors import RecordmillError
from recordmill.formats import storage
from recordmill.formats.boxes import Box
from recordmill.formats.hdf5 import read_slabs
from recordmill.formats.tfrecord.gzip_blocks import FINAL_BLOCK, deflate_block
from recordmill.jobs.coordinates.census import count_values
from recordmill.jobs.partitions.fractions import ignore_masked, ignore_spheres, partition_labels
from recordmill.jobs.partitions.plan import Task
from recordmill.jobs.partitions.segments import read_labels
from recordmill.schemas.partitions import IGNORE, PartitionsConfig

_ZLIB_HEADER = b"\x78\x5e"
_MAX_PLAIN_ATTRIBUTE_BYTES = 60_000


def compute_block(task: Task, box: Box, kept_ids: bytearray) -> NDArray[np.uint8]:
    """Returns the partitions of `box`, which lies in the interior."""
    padded = box.grow(task.radius)
    labels, extents = read_labels(task.segmentation, padded, kept_ids)
    partitions = partition_labels(labels, extents, task.radius, task.config.thresholds)
    del labels
    ignore_spheres(partitions, box, task.config.exclusion_regions)
    if task.mask:
        masked = np.empty(padded.shape, bool)
        for slab, values in read_slabs(task.mask, padded):
            masked[slab.slices(padded)] = values != 0
        ignore_masked(partitions, masked, task.radius)
    return partitions


def finish_block(unit: Unit, run: Run, tally: Tally) -> None:
    """Computes what a block has of the interior. Its part has the chunks as HDF5 stores them."""
    task = run.plan.context
    if not (box := task.block(unit.order).overlap(task.interior)).voxels:
        return
    partitions = compute_block(task, box, read_pieces(unit))
    chunks, counts = [], np.zeros(256, np.int64)
    for piece in box.blocks(task.chunks):
        chunk, values = np.full(task.chunks, IGNORE, np.uint8), partitions[piece.slices(box)]
        chunk[piece.slices(piece.grid_cell(task.chunks))] = values
        counts += count_values(values)
        adler32 = isal_zlib.adler32(data := chunk.tobytes()).to_bytes(4, "big")
        chunks.append(_ZLIB_HEADER + deflate_block(data) + FINAL_BLOCK + adler32)
    run.events.advance("Partitioning", box.voxels)
    tally.counts.update({value: count for value, count in enumerate(counts.tolist()) if count})
    tally.parts.append(write_scratch(unit.order, chunks, run))
    tally.findings[unit.order] = list(map(len, chunks))


def _fill_dataset(file: Any, books: Tally, task: Task, run: Run) -> None:
    boxes = np.array([(box.start[::-1], box.shape[::-1]) for box in task.bounding_boxes], np.int64)
    dataset = file.create_dataset(
        task.config.output_volume.dataset,
        task.segmentation.shape,
        np.uint8,
        chunks=task.chunks,
        compression="gzip",
        fillvalue=IGNORE,
        track_times=False,
        # Only with this can an attribute pass 64 kB.
        track_order=boxes.nbytes > _MAX_PLAIN_ATTRIBUTE_BYTES,
    )
    dataset.attrs["bounding_boxes"] = boxes.reshape(-1, 2, 3)
    dataset.attrs["partition_counts"] = np.array(sorted(books.counts.items()), np.int64).T
    for part in books.parts:
        box = task.block(part.order).overlap(task.interior)
        stored, offset = b"".join(read_part(part)), 0
        for piece, size in zip(box.blocks(task.chunks), books.findings[part.order], strict=True):
            corner = piece.grid_cell(task.chunks).start
            dataset.id.write_direct_chunk(corner, stored[offset : offset + size])
            offset += size
        run.events.advance("Assembling", box.voxels)


def assemble(plan: Plan[PartitionsConfig], run: Run, books: Tally) -> None:
    """Writes the staged HDF5 file, holding one block's compressed chunks at a time."""
    task, counts = plan.context, books.counts
    if counts.total() != task.interior.voxels:
        raise RecordmillError(
            f"The books do not balance: {counts.total():,} of {task.interior.voxels:,} voxels were "
            "computed. Nothing was published. Please report this as a bug."
        )
    # HDF5 seeks as it writes, which an object store does not allow.
    folder = None if storage.is_url(run.scratch) else run.scratch
    with tempfile.TemporaryFile(dir=folder) as draft:
        with h5py.File(draft, "w") as file:
            _fill_dataset(file, books, task, run)
        books.files.append(stage_file(run.destination.name, "hdf5", draft, run))
    books.tables["partitions"] = [
        {"partition": value, "voxels": count} for value, count in sorted(counts.items())
    ]
    if counts.keys() <= {0, IGNORE}:
        causes = "--min_size and --id_whitelist" if plan.config.id_whitelist else "--min_size"
        books.notes.append(f"Every voxel is background or ignored. Check {causes}.")
