"""Making the partition volume's files: workers compress chunks, and for HDF5 one assembles them."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from recordmill import storage
from recordmill.dataset.staging import StagedFile
from recordmill.engine.chunks import read_chunk, write_chunk
from recordmill.engine.plan import Plan
from recordmill.engine.result import Result
from recordmill.engine.resume import resume, save_result
from recordmill.engine.run import Run
from recordmill.engine.shards import stage_file
from recordmill.engine.shuffle import Group
from recordmill.engine.task import Task
from recordmill.errors import RecordmillError
from recordmill.formats.boxes import Box
from recordmill.formats.byte_counts import count_values
from recordmill.formats.tfrecord.gzip_blocks import FINAL_BLOCK, deflate_block
from recordmill.formats.volumes import read_slabs
from recordmill.jobs.partitions import zarr_output
from recordmill.jobs.partitions.fractions import ignore_masked, ignore_spheres, partition_labels
from recordmill.jobs.partitions.plan import Partitioning
from recordmill.jobs.partitions.segments import read_labels
from recordmill.schemas.partitions import IGNORE, PartitionsConfig

_ZLIB_HEADER = b"\x78\x5e"
_MAX_PLAIN_ATTRIBUTE_BYTES = 60_000


def compute_block(partitioning: Partitioning, box: Box, kept_ids: bytearray) -> NDArray[np.uint8]:
    """Returns the partitions of `box`, which lies in the interior."""
    padded = box.grow(partitioning.radius)
    labels, extents, ignored = read_labels(
        partitioning.segmentation, padded, kept_ids, partitioning.config.ignore_ids
    )
    partitions = partition_labels(
        labels, extents, partitioning.radius, partitioning.config.thresholds
    )
    del labels
    if ignored is not None:
        partitions[ignored[box.slices(padded)]] = IGNORE
    ignore_spheres(partitions, box, partitioning.config.exclusion_regions)
    if partitioning.mask:
        masked = np.empty(padded.shape, bool)
        for slab, values in read_slabs(partitioning.mask, padded, as_mask=True):
            masked[slab.slices(padded)] = values
        ignore_masked(partitions, masked, partitioning.radius)
    return partitions


def _hdf5_chunks(
    partitioning: Partitioning, box: Box, partitions: NDArray[np.uint8]
) -> Iterator[bytes]:
    for piece in box.blocks(partitioning.chunks):
        chunk = np.full(partitioning.chunks, IGNORE, np.uint8)
        chunk[piece.slices(piece.grid_cell(partitioning.chunks))] = partitions[piece.slices(box)]
        data = chunk.tobytes()
        adler32 = isal_zlib.adler32(data).to_bytes(4, "big")
        yield _ZLIB_HEADER + deflate_block(data) + FINAL_BLOCK + adler32


def _compress_block(task: Task[Group], run: Run, result: Result) -> None:
    """Computes what a block has of the interior. Its chunk has the array's as they are stored."""
    partitioning, number = run.plan.context, task.part.key
    box = partitioning.block(number).overlap(partitioning.interior)
    if not box.voxels:
        return
    partitions = compute_block(partitioning, box, task.part.read(run))
    if partitioning.config.writes_zarr:
        stored = [zarr_output.encode_shard(partitioning, box, partitions)]
    else:
        stored = list(_hdf5_chunks(partitioning, box, partitions))
    pieces = (partitions[each.slices(box)] for each in box.blocks(partitioning.chunks))
    counts = np.sum([count_values(piece) for piece in pieces], axis=0).tolist()
    run.events.advance("Partitioning", box.voxels)
    result.chunks.append(write_chunk(number, stored, run))
    result.stats[number] = {
        "voxels": [(value, count) for value, count in enumerate(counts) if count],
        "sizes": list(map(len, stored)),
    }


def finish_block(task: Task[Group], run: Run, result: Result) -> None:
    if not resume("partition", task, run, result):
        _compress_block(task, run, result)
        save_result("partition", task, run, result)
    partitioning = run.plan.context
    if partitioning.config.writes_zarr:
        chunks = (chunk for chunk in result.chunks if chunk.stored.size)
        result.files += (zarr_output.stage_shard(chunk, partitioning, run) for chunk in chunks)


def _voxels_by_partition(total: Result) -> Counter[int]:
    counts = Counter[int]()
    for block in total.stats.values():
        counts.update(dict(block["voxels"]))
    return counts


def _attributes(total: Result, partitioning: Partitioning) -> dict[str, NDArray[np.int64]]:
    boxes = np.array(
        [(box.start[::-1], box.shape[::-1]) for box in partitioning.bounding_boxes], np.int64
    )
    counts = np.array(sorted(_voxels_by_partition(total).items()), np.int64).T
    return {"bounding_boxes": boxes.reshape(-1, 2, 3), "partition_counts": counts}


def _fill_dataset(file: Any, total: Result, partitioning: Partitioning, run: Run) -> None:
    attributes = _attributes(total, partitioning)
    dataset = file.create_dataset(
        partitioning.config.output_volume.dataset,
        partitioning.segmentation.shape,
        np.uint8,
        chunks=partitioning.chunks,
        compression="gzip",
        fillvalue=IGNORE,
        track_times=False,
        # Only with this can an attribute pass 64 kB.
        track_order=attributes["bounding_boxes"].nbytes > _MAX_PLAIN_ATTRIBUTE_BYTES,
    )
    dataset.attrs.update(attributes)
    for chunk in total.chunks:
        box = partitioning.block(chunk.order).overlap(partitioning.interior)
        stored, offset = b"".join(read_chunk(chunk)), 0
        for piece, size in zip(
            box.blocks(partitioning.chunks), total.stats[chunk.order]["sizes"], strict=True
        ):
            corner = piece.grid_cell(partitioning.chunks).start
            dataset.id.write_direct_chunk(corner, stored[offset : offset + size])
            offset += size
        run.events.advance("Assembling", box.voxels)


def _stage_hdf5(total: Result, partitioning: Partitioning, run: Run) -> StagedFile:
    """Holds one block's compressed chunks at a time."""
    # HDF5 seeks as it writes, which an object store does not allow.
    folder = None if storage.is_url(run.scratch) else run.scratch
    with tempfile.TemporaryFile(dir=folder) as draft:
        with h5py.File(draft, "w") as file:
            _fill_dataset(file, total, partitioning, run)
        return stage_file(run.destination.name, "hdf5", draft, run)


def assemble(plan: Plan[PartitionsConfig], run: Run, total: Result) -> None:
    partitioning, counts = plan.context, _voxels_by_partition(total)
    if counts.total() != partitioning.interior.voxels:
        raise RecordmillError(
            f"The counts do not agree: {counts.total():,} of {partitioning.interior.voxels:,} "
            "voxels were computed. Nothing was published. Please report this as a bug."
        )
    if plan.config.writes_zarr:
        total.files.append(
            zarr_output.stage_metadata(partitioning, _attributes(total, partitioning), run)
        )
    else:
        total.files.append(_stage_hdf5(total, partitioning, run))
    total.tables["partitions"] = [
        {"partition": value, "voxels": count} for value, count in sorted(counts.items())
    ]
    if counts.keys() <= {0, IGNORE}:
        causes = "--min_size and --id_whitelist" if plan.config.id_whitelist else "--min_size"
        total.notes.append(f"Every voxel is background or ignored. Check {causes}.")
