"""Making the partition volume's files: workers compress chunks, and for HDF5 one assembles them."""

import tempfile
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from recordmill.engine.books import StagedFile, Tally
from recordmill.engine.parts import read_part, stage_file, write_scratch
from recordmill.engine.pieces import read_pieces
from recordmill.engine.plan import Plan
from recordmill.engine.resume import resumable
from recordmill.engine.run import Run
from recordmill.engine.units import Unit
from recordmill.errors import RecordmillError
from recordmill.formats import storage
from recordmill.formats.boxes import Box
from recordmill.formats.byte_counts import count_values
from recordmill.formats.tfrecord.gzip_blocks import FINAL_BLOCK, deflate_block
from recordmill.formats.volumes import read_slabs
from recordmill.jobs.partitions import zarr_output
from recordmill.jobs.partitions.fractions import ignore_masked, ignore_spheres, partition_labels
from recordmill.jobs.partitions.plan import Task
from recordmill.jobs.partitions.segments import read_labels
from recordmill.schemas.partitions import IGNORE, PartitionsConfig

_ZLIB_HEADER = b"\x78\x5e"
_MAX_PLAIN_ATTRIBUTE_BYTES = 60_000


def compute_block(task: Task, box: Box, kept_ids: bytearray) -> NDArray[np.uint8]:
    """Returns the partitions of `box`, which lies in the interior."""
    padded = box.grow(task.radius)
    labels, extents, ignored = read_labels(
        task.segmentation, padded, kept_ids, task.config.ignore_ids
    )
    partitions = partition_labels(labels, extents, task.radius, task.config.thresholds)
    del labels
    if ignored is not None:
        partitions[ignored[box.slices(padded)]] = IGNORE
    ignore_spheres(partitions, box, task.config.exclusion_regions)
    if task.mask:
        masked = np.empty(padded.shape, bool)
        for slab, values in read_slabs(task.mask, padded, as_mask=True):
            masked[slab.slices(padded)] = values
        ignore_masked(partitions, masked, task.radius)
    return partitions


def _hdf5_chunks(task: Task, box: Box, partitions: NDArray[np.uint8]) -> Iterator[bytes]:
    for piece in box.blocks(task.chunks):
        chunk = np.full(task.chunks, IGNORE, np.uint8)
        chunk[piece.slices(piece.grid_cell(task.chunks))] = partitions[piece.slices(box)]
        adler32 = isal_zlib.adler32(data := chunk.tobytes()).to_bytes(4, "big")
        yield _ZLIB_HEADER + deflate_block(data) + FINAL_BLOCK + adler32


def _compress_block(unit: Unit, run: Run, tally: Tally) -> None:
    """Computes what a block has of the interior. Its part has the chunks as they are stored."""
    task = run.plan.context
    if not (box := task.block(unit.order).overlap(task.interior)).voxels:
        return
    partitions = compute_block(task, box, read_pieces(unit))
    if task.config.writes_zarr:
        chunks = [zarr_output.encode_shard(task, box, partitions)]
    else:
        chunks = list(_hdf5_chunks(task, box, partitions))
    counts = np.sum(
        [count_values(partitions[each.slices(box)]) for each in box.blocks(task.chunks)], 0
    )
    run.events.advance("Partitioning", box.voxels)
    tally.counts.update({value: count for value, count in enumerate(counts.tolist()) if count})
    tally.parts.append(write_scratch(unit.order, chunks, run))
    tally.findings[unit.order] = list(map(len, chunks))


def finish_block(unit: Unit, run: Run, tally: Tally) -> None:
    resumable(_compress_block)(unit, run, tally)
    if (task := run.plan.context).config.writes_zarr:
        parts = (part for part in tally.parts if part.stored.size)
        tally.files += (zarr_output.stage_shard(part, task, run) for part in parts)


def _attributes(books: Tally, task: Task) -> dict[str, NDArray[np.int64]]:
    boxes = np.array([(box.start[::-1], box.shape[::-1]) for box in task.bounding_boxes], np.int64)
    counts = np.array(sorted(books.counts.items()), np.int64).T
    return {"bounding_boxes": boxes.reshape(-1, 2, 3), "partition_counts": counts}


def _fill_dataset(file: Any, books: Tally, task: Task, run: Run) -> None:
    attributes = _attributes(books, task)
    dataset = file.create_dataset(
        task.config.output_volume.dataset,
        task.segmentation.shape,
        np.uint8,
        chunks=task.chunks,
        compression="gzip",
        fillvalue=IGNORE,
        track_times=False,
        # Only with this can an attribute pass 64 kB.
        track_order=attributes["bounding_boxes"].nbytes > _MAX_PLAIN_ATTRIBUTE_BYTES,
    )
    dataset.attrs.update(attributes)
    for part in books.parts:
        box = task.block(part.order).overlap(task.interior)
        stored, offset = b"".join(read_part(part)), 0
        for piece, size in zip(box.blocks(task.chunks), books.findings[part.order], strict=True):
            corner = piece.grid_cell(task.chunks).start
            dataset.id.write_direct_chunk(corner, stored[offset : offset + size])
            offset += size
        run.events.advance("Assembling", box.voxels)


def _stage_hdf5(books: Tally, task: Task, run: Run) -> StagedFile:
    """Holds one block's compressed chunks at a time."""
    # HDF5 seeks as it writes, which an object store does not allow.
    folder = None if storage.is_url(run.scratch) else run.scratch
    with tempfile.TemporaryFile(dir=folder) as draft:
        with h5py.File(draft, "w") as file:
            _fill_dataset(file, books, task, run)
        return stage_file(run.destination.name, "hdf5", draft, run)


def assemble(plan: Plan[PartitionsConfig], run: Run, books: Tally) -> None:
    task, counts = plan.context, books.counts
    if counts.total() != task.interior.voxels:
        raise RecordmillError(
            f"The books do not balance: {counts.total():,} of {task.interior.voxels:,} voxels were "
            "computed. Nothing was published. Please report this as a bug."
        )
    if plan.config.writes_zarr:
        books.files.append(zarr_output.stage_metadata(task, _attributes(books, task), run))
    else:
        books.files.append(_stage_hdf5(books, task, run))
    books.tables["partitions"] = [
        {"partition": value, "voxels": count} for value, count in sorted(counts.items())
    ]
    if counts.keys() <= {0, IGNORE}:
        causes = "--min_size and --id_whitelist" if plan.config.id_whitelist else "--min_size"
        books.notes.append(f"Every voxel is background or ignored. Check {causes}.")
