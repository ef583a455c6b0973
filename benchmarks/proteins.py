"""The proteins job's CPU time, beside the floor: parsing the matrices and writing as many bytes."""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np

from benchmarks.measure import RECORDMILL, benchmark, measure, median_of
from recordmill.formats.tfrecord.framing import frame_records
from recordmill.jobs.proteins.demo import write_protein

DISTINCT = 100


def floor(folder: str, record_bytes: str) -> None:
    payload = bytes(int(record_bytes))
    with open(f"{folder}/floor", "wb") as output:
        for path in Path(folder, "ccmpred").iterdir():
            np.loadtxt(path)
            np.loadtxt(Path(folder, "ss3", f"{path.stem}.ss3"))
            output.write(frame_records([payload]).data)


def make_proteins(folder: Path, count: int) -> None:
    for number, length in enumerate(np.linspace(50, 400, DISTINCT, dtype=int).tolist()):
        write_protein(folder, f"p{number}_A", length, seed=number)
    for number in range(DISTINCT, count):
        for kind in ("fasta", "ccmpred", "ss3", "pdb"):
            os.link(*(folder / kind / f"p{n}_A.{kind}" for n in (number % DISTINCT, number)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--proteins", type=int, default=2000)
    with benchmark(parser) as (arguments, folder):
        make_proteins(folder, arguments.proteins)
        flags = [f"--data_dir={folder}", f"--output_dir={folder}/out", "--force", "--json"]
        ours = median_of(arguments.runs, [*RECORDMILL, "proteins", *flags])
        summary = json.loads(ours.stdout)
        shutil.rmtree(folder / "out")
        size = summary["bytes"] // summary["records"]
        least = measure([sys.executable, "-m", "benchmarks.proteins", "floor", folder, size])
        print(f"{summary['records']:,} proteins, {summary['bytes'] / 1e9:.1f} GB")
        print(f"  the floor: {least}, {least.cpu_seconds:.1f} CPU s")
        ratio = ours.cpu_seconds / least.cpu_seconds
        print(f"  recordmill: {ours}, {ours.cpu_seconds:.1f} CPU s, {ratio:.1f}x the floor")


if __name__ == "__main__":
    if sys.argv[1:2] == ["floor"]:
        floor(*sys.argv[2:])
    else:
        main()
