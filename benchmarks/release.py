"""Each job beside the same job of an earlier commit, in turns, on the same inputs."""

import argparse
import compileall
import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median

from benchmarks import scale
from benchmarks.measure import REAL_DATA, benchmark, measure, median_of
from benchmarks.pyramids import make_images
from benchmarks.small_files import build_flags, make_files

ROOT = Path(__file__).parents[1]
Flags = list[object]


def small_files(inputs: Path, out: Path) -> Flags:
    make_files(inputs, range(30_000))
    return build_flags(inputs, out)


def build(inputs: Path, out: Path) -> Flags:
    flags = scale.build(inputs, out, 1)[1]
    return ["build", *(flag for flag in flags if flag != "--shuffle=records")]


def coordinates(_: Path, out: Path) -> Flags:
    volumes = f"--partition_volumes=v:{REAL_DATA}/volumes/fib25_partitions.h5:af"
    return ["coordinates", volumes, "--margin=24,24,24", f"--coordinate_output={out}/coords.gz"]


def pyramids(inputs: Path, out: Path) -> Flags:
    make_images(inputs / "images", 1000, "jpg")
    return ["pyramids", f"--image_dir={inputs}/images", f"--output_dir={out}"]


def repack(inputs: Path, out: Path) -> Flags:
    return ["repack", *scale.repack(inputs, out, 1)[1][:2]]


def as_in_scale(job: str) -> Callable[[Path, Path], Flags]:
    return lambda inputs, out: [job, *getattr(scale, job)(inputs, out, 1)[1]]


# Each with the further flags of its variants.
CASES = {
    "build": (build, ["", "--shuffle=records", "--shards=auto"]),
    "small_files": (small_files, [""]),
    "coordinates": (coordinates, [""]),
    "partitions": (as_in_scale("partitions"), [""]),
    "pairs": (as_in_scale("pairs"), ["", "--shards=8"]),
    "proteins": (as_in_scale("proteins"), [""]),
    "pyramids": (pyramids, [""]),
    "facies": (as_in_scale("facies"), [""]),
    "tiles": (as_in_scale("tiles"), [""]),
    "index": (as_in_scale("index"), [""]),
    "patches": (as_in_scale("patches"), [""]),
    "repack": (repack, ["", "--shuffle"]),
}


def command_of(source: Path) -> Flags:
    """Returns one that runs the recordmill in this folder, with its bytecode compiled."""
    for package in ("recordmill", "pipelines", "transforms", "schemas"):
        compileall.compile_dir(source / package, quiet=1)
    python = ["env", f"PYTHONPATH={source}", sys.executable, "-P"]
    where = measure([*python, "-c", "import recordmill.pipelines as p; print(p.__file__)"]).stdout
    if not Path(where).is_relative_to(source):
        raise SystemExit(f"{source} is not what Python imports, but {where}")
    return [*python, "-m", "recordmill"]


def compare(name: str, commands: list[Flags], out: Path, runs: int) -> None:
    fresh, again = [[], []], [[], []]
    for _ in range(runs):
        for side, command in enumerate(commands):
            fresh[side].append(median_of(1, command, output=out))
            again[side].append(median_of(3, command))
    records = [json.loads(side[0].stdout)["records"] for side in fresh]
    if records[0] != records[1]:
        name += f" ({records[0]:,} and {records[1]:,} records)"
    for what, sides in (name, fresh), ("  up to date", again):
        earlier, now = (median(run.seconds for run in side) for side in sides)
        memory = " and ".join(f"{max(run.peak_bytes for run in side) / 1e9:.2f}" for side in sides)
        print(f"{what}: {earlier:.2f} s and {now:.2f} s, {now / earlier:.2f}x; {memory} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="the earlier one, such as the last release")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    with benchmark(parser) as (arguments, folder):
        archive = folder / "earlier.tar"
        subprocess.run(["git", "archive", "-o", archive, arguments.commit], cwd=ROOT, check=True)
        shutil.unpack_archive(archive, folder / "earlier")
        sides = command_of(folder / "earlier"), command_of(ROOT)
        inputs, out = folder / "in", folder / "out"
        for name in arguments.cases:
            make_case, variants = CASES[name]
            inputs.mkdir()
            flags = make_case(inputs, out)
            for variant in variants:
                commands = [[*side, *flags, *variant.split(), "--json"] for side in sides]
                compare(f"{name} {variant}".strip(), commands, out, arguments.runs)
            shutil.rmtree(inputs)


if __name__ == "__main__":
    main()
