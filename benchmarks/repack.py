"""Shuffling with `repack`, beside copying the files, and beside Beam's own transforms."""

import argparse
import shutil
import sys
from pathlib import Path

import numpy as np

from benchmarks.measure import RECORDMILL, benchmark, median_of
from recordmill.formats.tfrecord.framing import frame_records

FILES = 8


def write_files(folder: Path, size: float, record_bytes: int) -> int:
    """Returns the number of records. They differ in length, and each starts with its number."""
    rng, records = np.random.default_rng(0), 0
    noise = memoryview(rng.bytes(2 * record_bytes))
    folder.mkdir()
    for number in range(FILES):
        with open(folder / f"part-{number}.tfrecord", "wb") as file:
            while file.tell() < size / FILES:
                count = (4 << 20) // record_bytes + 1
                lengths = rng.integers(record_bytes // 2, record_bytes * 3 // 2, count).tolist()
                payloads = (
                    at.to_bytes(8) + noise[:each] for at, each in enumerate(lengths, records)
                )
                file.write(frame_records(payloads).data)
                records += count
    return records


def stock_beam(source: str, target: str) -> None:
    import apache_beam as beam
    from apache_beam.runners.portability.fn_api_runner.fn_runner import FnApiRunner

    with beam.Pipeline(FnApiRunner()) as pipeline:
        records = pipeline | beam.io.ReadFromTFRecord(f"{source}/*") | beam.Reshuffle()
        records | beam.io.WriteToTFRecord(f"{target}/train")


def compare(folder: Path, size: float, record_bytes: int, runs: int, *, with_beam: bool) -> None:
    source, target = folder / "in", folder / "out"
    records = write_files(source, size, record_bytes)
    print(f"{size / 1e9:g} GB in {records:,} records:")
    copy = median_of(runs, ["sh", "-c", 'cp -r "$0" "$1" && sync', source, target], output=target)
    print(f"  cp and sync: {copy.seconds:.1f} s")
    for flags in (["--shuffle"], []) if not with_beam else (["--shuffle"],):
        command = [*RECORDMILL, "repack", source, "--output", target / "train@16", *flags]
        ours = median_of(runs, command, output=target)
        assert f"{records:,} records in 16 files" in ours.stdout
        print(f"  repack {' '.join(flags)}: {ours}, {ours.seconds / copy.seconds:.1f}x the copy")
    if with_beam:
        beam = median_of(
            1, [sys.executable, "-m", __spec__.name, "--beam", source, target], output=target
        )
        print(
            f"  Beam's read, Reshuffle and write: {beam}, {beam.seconds / ours.seconds:.1f}x ours"
        )
    for each in (source, target):
        shutil.rmtree(each)


def main() -> None:
    if sys.argv[1:2] == ["--beam"]:
        return stock_beam(*sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=10)
    parser.add_argument("--record_bytes", type=int, nargs="+", default=[100_000, 1000])
    with benchmark(parser) as (arguments, folder):
        for record_bytes in arguments.record_bytes:
            for share in (1, 0.1):
                size = arguments.gigabytes * 1e9 * share
                compare(folder, size, record_bytes, arguments.runs, with_beam=share < 1)
    return None


if __name__ == "__main__":
    main()
