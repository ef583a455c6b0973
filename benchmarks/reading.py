"""Indexing and random reads, with checksums on, beside the `tfrecord` package and bare loops."""

import argparse
import os
import shutil
import sys
from pathlib import Path

import numpy as np

from benchmarks.made_up import make_tiles
from benchmarks.measure import RECORDMILL, benchmark, measure, median_of
from recordmill.formats.tfrecord.framing import frame_records
from recordmill.jobs.coordinates.frames import CoordinateFramer

BASELINE = [sys.executable, "-m", "benchmarks.reading_baselines"]


def linked_copies(folder: Path, data: bytes, count: int) -> list[Path]:
    """Hard links, so that every run reads from the page cache."""
    folder.mkdir()
    paths = [folder / f"{number}.tfrecords" for number in range(count)]
    paths[0].write_bytes(data)
    for path in paths[1:]:
        os.link(paths[0], path)
    return paths


def small_records(folder: Path, records: int, runs: int) -> Path:
    centers = list(np.random.default_rng(0).integers(0, 1000, (3, records // 8)))
    frames = CoordinateFramer(["volume"]).frame(centers, np.zeros(records // 8, int))
    paths = linked_copies(folder, frames.data, 8)
    peer = measure([*BASELINE, "peer_indexer", *paths])
    print(f"{records:,} small records in 8 files; tfrecord's indexer: {peer}")
    for index_format in ("slideflow", "dali"):
        ours = median_of(runs, [*RECORDMILL, "index", *paths, "--force", "--format", index_format])
        print(
            f"  index --format {index_format}: {ours}, {peer.seconds / ours.seconds:.1f}x the speed"
        )
    if Path(f"{paths[0]}.idx").read_bytes() != Path(f"{paths[0]}.tfindex").read_bytes():
        raise SystemExit("recordmill and tfrecord disagree")
    return paths[0]


def tiles(folder: Path, files: int, runs: int) -> Path:
    paths = linked_copies(folder, frame_records(make_tiles("slide", 10_000, 30_000)).data, files)
    whole = median_of(runs, [*BASELINE, "parse_whole_tiles", *paths])
    print(f"{files * 10_000:,} tiles of 30 KB on one core; parsing each whole: {whole}")
    commands = {
        "create_index": [*BASELINE, "index_on_one_core", *paths],
        "the index job": [*RECORDMILL, "index", *paths, "--force", "--direct_num_workers=1"],
    }
    for name, command in commands.items():
        ours = median_of(runs, command)
        print(f"  {name}: {ours}, {whole.seconds / ours.seconds:.1f}x the speed")
    expected, found = np.load(f"{paths[0]}.baseline.npz"), np.load(folder / "0.index.npz")
    if not all(np.array_equal(expected[key], found[key]) for key in expected):
        raise SystemExit("recordmill and the baseline disagree")
    return paths[0]


def many_files(folder: Path, count: int) -> None:
    """The memory for each file is the growth from a fifth of the files to all."""
    data, peaks = frame_records([b"x"] * 10).data, []
    for files in (count // 5, count):
        folder.mkdir()
        for number in range(files):
            (folder / f"{number}.tfrecords").write_bytes(data)
        runs = [measure([*RECORDMILL, "index", folder]) for _ in range(2)]
        shutil.rmtree(folder)
        print(f"{files:,} small files: {runs[0]}; up to date: {runs[1]}")
        peaks.append(np.array([each.peak_bytes for each in runs]))
    print(
        "  {:,.0f} and {:,.0f} bytes a file".format(*(peaks[1] - peaks[0]) / (count - count // 5))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=20_000_000)
    parser.add_argument("--tile_files", type=int, default=50)
    parser.add_argument("--small_files", type=int, default=50_000)
    with benchmark(parser) as (arguments, folder):
        many_files(folder / "many", arguments.small_files)
        files = {
            "small records": small_records(folder / "small", arguments.records, arguments.runs),
            "tiles": tiles(folder / "tiles", arguments.tile_files, arguments.runs),
        }
        for name, path in files.items():
            bare, ours = (
                median_of(arguments.runs, [*BASELINE, reads, path])
                for reads in ("bare_reads", "reader_reads")
            )
            print(f"a million random {name}: bare {bare}; RecordReader {ours}")
            print(f"  {ours.seconds / bare.seconds:.2f}x the time")


if __name__ == "__main__":
    main()
