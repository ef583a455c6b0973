"""A made-up segmentation."""

import os
from collections.abc import Iterator

import h5py
import numpy as np
from numpy.typing import NDArray


def make_segmentation(side: int, segments: int, seed: int = 0) -> NDArray[np.uint64]:
    """Returns a cube packed with winding cells of many sizes, under sparse ids."""
    from scipy import spatial

    rng = np.random.default_rng(seed)
    # Each cell grows from a random walk, so that it is long and bent, as a neurite is.
    lengths = rng.integers(2, 16, segments)
    walks = [
        rng.uniform(0, side, 3)
        + rng.normal(rng.normal(0, 0.6, 3), 0.6, (length, 3)).cumsum(0) * side / 40
        for length in lengths
    ]
    tree = spatial.KDTree(np.concatenate(walks))
    ids = rng.integers(1, 2**62, segments, dtype=np.uint64).repeat(lengths)
    volume = np.empty((side, side, side), np.uint64)
    points = np.indices((1, side, side), np.float32).reshape(3, -1).T
    for z, plane in enumerate(volume):
        points[:, 0] = z
        plane[...] = ids[tree.query(points, workers=-1)[1]].reshape(side, side)
        # A membrane of background between neighbours.
        plane[1:, 1:][plane[1:, 1:] != plane[:-1, :-1]] = 0
    return volume


def partition_commands(folder: str) -> Iterator[list[str]]:
    segmentation, partitions = os.path.join(folder, "cells.h5"), os.path.join(folder, "af.h5")
    if not os.path.exists(segmentation):
        cells = make_segmentation(side=96, segments=60)
        with h5py.File(segmentation, "w") as file:
            file.create_dataset("stack", data=cells, compression="gzip")
    yield [
        *("partitions", "--input_volume", f"{segmentation}:stack"),
        *("--lom_radius", "8,8,8", "--min_size", "1000"),
        *("--thresholds", "0.1,0.2,0.3,0.5,0.7,0.9", "--output_volume", f"{partitions}:af"),
    ]
