"""The patches job on one large compressed Zarr volume, beside a plain loop and the floor."""

import argparse
import itertools
import json
import sys

import numpy as np
import zarr
from scipy import ndimage

from benchmarks.measure import RECORDMILL, benchmark, median_of

CHUNK = 64
SIDE = 1024


def write_volume(path, gigabytes: float) -> None:
    """Smooth structure under a camera's noise, in 16 bits, with zarr's default compression."""
    depth = round(gigabytes * 2**30 / (2 * SIDE**2 * CHUNK)) * CHUNK
    array = zarr.create_array(path, shape=(depth, SIDE, SIDE), dtype="u2", chunks=(CHUNK,) * 3)
    rng = np.random.default_rng(0)
    glow = ndimage.zoom(rng.gamma(1, 60, (5, 33, 33)), (CHUNK / 5, SIDE / 33, SIDE / 33), order=1)
    layer = rng.poisson(glow + 20).astype(np.uint16)
    for z, shift in zip(range(0, depth, CHUNK), itertools.count(0, 13), strict=False):
        array[z : z + CHUNK] = np.roll(layer, shift, axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=8)
    with benchmark(parser) as (arguments, folder):
        write_volume(volume := folder / "volume.zarr", arguments.gigabytes)
        stored = sum(each.stat().st_size for each in volume.rglob("*") if each.is_file())
        print(
            f"{arguments.gigabytes:g} GiB of uint16 in chunks of {CHUNK}^3: {stored / 1e9:.1f} GB"
        )
        out, baselines = folder / "out", [sys.executable, "-m", "benchmarks.patches_baselines"]
        floor = median_of(arguments.runs, [*baselines, "floor", volume, out], output=out)
        print(f"floor: {floor}")
        for side in (CHUNK, 96):
            loop = median_of(1, [*baselines, "loop", volume, out, side], output=out)
            command = [*RECORDMILL, "patches", "--image", volume, "--output_dir", out, "--json"]
            command += ["--patch_size", f"{side},{side},{side}"]
            ours = median_of(arguments.runs, command, output=out)
            if json.loads(ours.stdout)["records"] != int(loop.stdout):
                raise SystemExit("recordmill and the loop cut different numbers of patches")
            print(f"patches of {side}^3: loop {loop}; recordmill {ours}")
            print(
                f"  {loop.seconds / ours.seconds:.1f}x the loop's speed, "
                f"{ours.seconds / floor.seconds:.2f}x the floor's time"
            )


if __name__ == "__main__":
    main()
