"""Each job at one size and at ten times that size: time should grow tenfold, and memory not."""

import argparse
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np

from benchmarks.build import make_arrays
from benchmarks.measure import RECORDMILL, benchmark, measure
from benchmarks.pairs import RATIOS, make_pairs
from benchmarks.patches import write_volume
from benchmarks.proteins import make_proteins
from benchmarks.pyramids import make_images
from benchmarks.repack import write_files
from recordmill.jobs.coordinates.frames import CoordinateFramer
from recordmill.jobs.facies.demo import make_channels
from recordmill.jobs.partitions.demo import make_segmentation
from recordmill.jobs.tiles.demo import write_slide

Case = tuple[str, list[object]]


def multiply(folder: Path, copies: int) -> None:
    """Adds hard links, under new names, to every file below a folder."""
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        for copy in range(1, copies):
            os.link(path, path.with_name(f"x{copy}{path.name}"))


def partitions(inputs: Path, out: Path, scale: int) -> Case:
    cells = make_segmentation(125, 8).repeat(2, 0).repeat(2, 1).repeat(2, 2)
    with h5py.File(inputs / "cells.h5", "w") as file:
        stack = file.create_dataset(
            "stack", (500 * scale, 500, 500), "u8", chunks=(50, 125, 125), compression="lzf"
        )
        for number, (z, y, x) in enumerate(np.ndindex(2 * scale, 2, 2)):
            stack[z * 250 : z * 250 + 250, y * 250 : y * 250 + 250, x * 250 : x * 250 + 250] = (
                cells * np.uint64(number + 1)
            )
    flags = [f"--input_volume={inputs}/cells.h5:stack", f"--output_volume={out}/af.h5:af"]
    return f"{125 * scale:,} million voxels", [
        *flags,
        "--lom_radius=24,24,24",
        "--thresholds=0.1,0.5",
    ]


def pairs(inputs: Path, out: Path, scale: int) -> Case:
    make_pairs(inputs / "pairs", 4000)
    multiply(inputs, scale)
    return f"{4000 * scale:,} pairs of 1280 x 960", [
        f"--image_dir={inputs}/pairs",
        f"--output_dir={out}",
        *RATIOS,
    ]


def proteins(inputs: Path, out: Path, scale: int) -> Case:
    make_proteins(inputs, 400 * scale)
    return f"{400 * scale:,} of 50 to 400 residues", [
        f"--data_dir={inputs}",
        f"--output_dir={out}",
    ]


def pyramids(inputs: Path, out: Path, scale: int) -> Case:
    make_images(inputs / "images", 500 * scale, "jpg")
    return f"{500 * scale:,} JPEGs of 1024 px", [
        f"--image_dir={inputs}/images",
        f"--output_dir={out}",
    ]


def facies(inputs: Path, out: Path, scale: int) -> Case:
    np.save(inputs / "models.npy", np.tile(make_channels(100)[0], (20 * scale, 1, 1)))
    return f"{2000 * scale:,} models of 64 x 64", [
        f"--models={inputs}/models.npy",
        f"--output_dir={out}",
    ]


def tiles(inputs: Path, out: Path, scale: int) -> Case:
    write_slide(inputs / "slide.tif", 40_960, 40_960)
    multiply(inputs, scale)
    return f"{scale} x 1.7 gigapixels", [
        "--slides",
        inputs,
        "--tile_px=299",
        "--tile_um=302",
        f"--output_dir={out}",
    ]


def index(inputs: Path, out: Path, scale: int) -> Case:
    centers = list(np.random.default_rng(0).integers(0, 1000, (3, 2_500_000)))
    (inputs / "a.tfrecords").write_bytes(
        CoordinateFramer(["volume"]).frame(centers, np.zeros(2_500_000, int)).data
    )
    multiply(inputs, 8 * scale)
    return f"{20 * scale} million records", [inputs, f"--output_dir={out}"]


def build(inputs: Path, out: Path, scale: int) -> Case:
    make_arrays(inputs, 1000 * scale, 1000)
    flags = [f"--inputs={inputs}/in", f"--convert={inputs}/mine.py:convert", f"--output_dir={out}"]
    return f"{scale} million records", [*flags, "--shuffle=records"]


def patches(inputs: Path, out: Path, scale: int) -> Case:
    write_volume(volume := inputs / "volume.zarr", 2 * scale)
    flags = [f"--image={volume}", "--patch_size=64,64,64", f"--output_dir={out}"]
    return f"{2 * scale} GiB of uint16", flags


def repack(inputs: Path, out: Path, scale: int) -> Case:
    write_files(inputs / "in", 2e9 * scale, 10_000)
    flags = [inputs / "in", f"--output={out}/train@16", "--shuffle", "--drop_duplicates"]
    return f"{2 * scale} GB of 10 kB records", flags


CASES: list[Callable[[Path, Path, int], Case]] = [
    partitions,
    pairs,
    proteins,
    pyramids,
    facies,
    tiles,
    index,
    build,
    patches,
    repack,
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", default=[case.__name__ for case in CASES])
    with benchmark(parser) as (arguments, folder):
        for case in (case for case in CASES if case.__name__ in arguments.jobs):
            for scale in (1, 10):
                (inputs := folder / "case/in").mkdir(parents=True)
                size, flags = case(inputs, folder / "case/out", scale)
                run = measure([*RECORDMILL, case.__name__, *flags, "--direct_num_workers=2"])
                print(f"{case.__name__}, {size}: {run}")
                shutil.rmtree(folder / "case")


if __name__ == "__main__":
    main()
