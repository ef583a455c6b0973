"""Writing pyramids beside the floor, and loading them beside a plain TensorFlow 2 loader."""

import argparse
import os
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measure import RECORDMILL, benchmark, measure, median_of
from recordmill.jobs.made_up_cells import make_cells

BASELINE = [sys.executable, "-m", "benchmarks.pyramids_baselines"]
DISTINCT = 20


def make_images(folder: Path, count: int, suffix: str) -> None:
    folder.mkdir()
    for number in range(count):
        path = folder / f"{number}.{suffix}"
        if number < DISTINCT:
            Image.fromarray(make_cells(1024, 1024, number)[0]).save(path, quality=90)
        else:
            os.link(folder / f"{number % DISTINCT}.{suffix}", path)


def writing(folder: Path, count: int, runs: int) -> None:
    """Start-up is taken as the time for two images, and subtracted."""
    out = folder / "out"
    for suffix in ("png", "jpg"):
        seconds = {}
        for name, images in (("few", 2), ("all", count)):
            make_images(inputs := folder / f"{name}-{suffix}", images, suffix)
            floor = median_of(runs, [*BASELINE, "floor", inputs, out], output=out)
            flags = [f"--image_dir={inputs}", f"--output_dir={out}", "--direct_num_workers=2"]
            ours = median_of(runs, [*RECORDMILL, "pyramids", *flags], output=out)
            seconds[name] = np.array([floor.seconds, ours.seconds])
        least, taken = seconds["all"] - seconds["few"]
        print(f"{count:,} images of 1024 px from {suffix}: the floor {floor}; recordmill {ours}")
        print(f"  less start-up, {least:.1f} s and {taken:.1f} s: {taken / least:.2f}x the time")


def loading(folder: Path, minibatch: int, images: int) -> None:
    plain = None
    for loader in ("plain_loader", "our_numpy", "our_dataset"):
        run = measure([*BASELINE, loader, folder, minibatch, images])
        plain = plain or run
        ratio = plain.seconds / run.seconds
        print(f"  {loader}: {run}, {ratio:.1f}x; once started, {float(run.stdout):,.0f} images/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1000)
    with benchmark(parser) as (arguments, folder):
        writing(folder, arguments.images, arguments.runs)
        print("loading 5,000 images of 1024 px, in batches of 8")
        loading(folder / "out", 8, 5000)
        np.save(
            folder / "small",
            np.random.default_rng(0).integers(0, 256, (200_000, 3, 32, 32), np.uint8),
        )
        measure(
            [*RECORDMILL, "pyramids", f"--stack={folder}/small.npy", f"--output_dir={folder}/32"]
        )
        print("loading 500,000 images of 32 px, in batches of 128")
        loading(folder / "32", 128, 500_000)


if __name__ == "__main__":
    main()
