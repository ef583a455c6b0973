"""The coordinates job beside a record-at-a-time TensorFlow loop, on one volume and on ten."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.measure import REAL_DATA, RECORDMILL, benchmark, measure, median_of


def coordinates_command(volume: str, copies: int, margin: int, output: Path) -> list[object]:
    volumes = ",".join(f"v{number}:{volume}" for number in range(copies))
    return [
        *(*RECORDMILL, "coordinates", "--partition_volumes", volumes, "--force", "--json"),
        *("--margin", f"{margin},{margin},{margin}", "--coordinate_output", output),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--volume", default=f"{REAL_DATA}/volumes/fib25_partitions.h5:af")
    parser.add_argument("--margin", type=int, default=24)
    parser.add_argument("--copies", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--no_baseline", action="store_true", help="skip its three minutes")
    parser.add_argument("--script", help="FFN's build_coordinates.py, as the baseline")
    with benchmark(parser) as (arguments, folder):
        output, plain, baseline = folder / "out/coords.gz", folder / "baseline.gz", None
        volume, margin = arguments.volume, arguments.margin
        if arguments.script:
            flags = f"--partition_volumes=v0:{volume}", f"--margin={margin},{margin},{margin}"
            script = [sys.executable, arguments.script, *flags, f"--coordinate_output={plain}"]
            baseline = measure(script)
        elif not arguments.no_baseline:
            script = [sys.executable, "-m", "benchmarks.coordinates_baseline"]
            baseline = measure([*script, *volume.rsplit(":", 1), margin, plain])
        print(f"baseline: {baseline}")
        for copies in arguments.copies:
            command = coordinates_command(volume, copies, margin, output)
            ours = median_of(arguments.runs, command, output=output.parent)
            records, size = json.loads(ours.stdout)["records"], output.stat().st_size
            rate = records / ours.seconds
            print(
                f"{records:,} records: {ours}, {rate:,.0f} records/s, {size / records:.2f} B each"
            )
            if baseline:
                speed = copies * baseline.seconds / ours.seconds
                share = size / copies / plain.stat().st_size
                print(f"  {speed:.1f}x the speed, {share:.3f}x the size")


if __name__ == "__main__":
    main()
