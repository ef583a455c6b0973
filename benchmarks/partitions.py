"""The partitions job beside one summed-volume pass over the whole volume per segment.

The baseline would take many minutes, so it is timed on a few segments and scaled to all.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable

import h5py
import numpy as np

from benchmarks.measure import RECORDMILL, benchmark, median_of
from recordmill.jobs.partitions.demo import make_segmentation

RADIUS = 24
SIDE = 2 * RADIUS + 1
MIN_SIZE = 10_000
THRESHOLDS = [0.025, 0.05, 0.075, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
TIMED_SEGMENTS = 5


def plain_box_sums(mask: np.ndarray) -> np.ndarray:
    """A summed-volume table and its eight corners, as textbooks and FFN's script have it."""
    table = np.pad(mask.cumsum(0).cumsum(1).cumsum(2), [(1, 0)] * 3)
    ends = {1: slice(SIDE, None), -1: slice(None, -SIDE)}
    sums = np.zeros([extent - SIDE for extent in table.shape], table.dtype)
    for z, y, x in itertools.product(ends, repeat=3):
        (np.add if z * y * x > 0 else np.subtract)(sums, table[ends[z], ends[y], ends[x]], out=sums)
    return sums


def tuned_box_sums(mask: np.ndarray) -> np.ndarray:
    """The same in place, in 32 bits, with one difference per axis."""
    sums = np.pad(mask, [(1, 0)] * 3).astype(np.int32)
    for axis in range(3):
        np.cumsum(sums, axis, out=sums)
    sums = sums[SIDE:] - sums[:-SIDE]
    sums = sums[:, SIDE:] - sums[:, :-SIDE]
    return sums[:, :, SIDE:] - sums[:, :, :-SIDE]


def time_one_pass(box_sums: Callable, mask: np.ndarray, expected: np.ndarray) -> float:
    started = time.perf_counter()
    own = mask[(slice(RADIUS, -RADIUS),) * 3]
    partitions = 1 + np.searchsorted(THRESHOLDS, box_sums(mask)[own] / SIDE**3, side="right")
    seconds = time.perf_counter() - started
    if not np.array_equal(expected[own], partitions):
        raise SystemExit("recordmill and the baseline disagree")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=500)
    parser.add_argument("--segments", type=int, default=500)
    with benchmark(parser) as (arguments, folder):
        volume = make_segmentation(arguments.side, arguments.segments)
        with h5py.File(folder / "cells.h5", "w") as file:
            file.create_dataset("stack", data=volume, chunks=(64, 64, 64), compression="gzip")
        command = [
            *(*RECORDMILL, "partitions", "--input_volume", f"{folder}/cells.h5:stack", "--force"),
            *("--output_volume", f"{folder}/af.h5:af", "--min_size", MIN_SIZE),
            *("--lom_radius", f"{RADIUS},{RADIUS},{RADIUS}"),
            *("--thresholds", ",".join(map(str, THRESHOLDS))),
        ]
        result = median_of(arguments.runs, command)
        with h5py.File(folder / "af.h5") as file:
            interior = file["af"][(slice(RADIUS, -RADIUS),) * 3]

        ids, sizes = np.unique(volume, return_counts=True)
        segments = ids[(sizes >= MIN_SIZE) & (ids != 0)]
        print(f"{arguments.side}^3 uint64 voxels, {len(segments)} segments: {result}")
        for box_sums in (plain_box_sums, tuned_box_sums):
            per_segment = statistics.median(
                time_one_pass(box_sums, volume == segment, interior)
                for segment in segments[:TIMED_SEGMENTS]
            )
            baseline = per_segment * len(segments)
            print(f"{box_sums.__name__}: {per_segment:.2f} s a segment, scaled to {baseline:.0f} s")
            print(f"  {baseline / result.seconds:.0f}x the speed")


if __name__ == "__main__":
    main()
