"""`build --rows` on a large Parquet table, on that table grown by 1%, and on tars of JPEGs."""

import argparse
import io
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.measure import RECORDMILL, benchmark, measure, median_of
from benchmarks.rows_baselines import TFDS_ROWS

ROWS_PER_GROUP = 1 << 20
ROWS_PER_PATIENT = 500
RATIOS = ["--train_size=0.8", "--validation_size=0.1"]
BASELINES = ("loop", "hugging_face", "tfds_builder")


def made_up_rows(start: int, count: int, patients: int) -> pa.Table:
    """Ten scalar columns and a short list. Each patient's rows are all over the table."""
    rng = np.random.default_rng(start)
    lengths = rng.integers(1, 8, count)
    codes = rng.integers(0, 5000, lengths.sum())
    numbers = pa.array(rng.integers(0, patients, count)).cast(pa.string())
    return pa.table(
        {
            "visit": np.arange(start, start + count),
            "patient": pc.binary_join_element_wise("patient", numbers, "-"),
            "site": pa.array(["north", "south", "harbour"]).take(rng.integers(0, 3, count)),
            "age": rng.integers(18, 95, count, np.int32),
            "days": rng.integers(0, 4000, count),
            "smokes": rng.random(count) < 0.2,
            "weight": rng.normal(75, 12, count).astype(np.float32),
            "pulse": rng.normal(70, 9, count).astype(np.float32),
            "glucose": rng.normal(5, 1, count),
            "risk": rng.random(count),
            "codes": pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), codes),
        }
    )


def write_table(path: Path, rows: int, more: int = 0) -> None:
    patients = max(rows // ROWS_PER_PATIENT, 10)
    with pq.ParquetWriter(path, made_up_rows(0, 1, 1).schema) as writer:
        for start in range(0, rows, ROWS_PER_GROUP):
            writer.write_table(made_up_rows(start, min(ROWS_PER_GROUP, rows - start), patients))
        if more:
            writer.write_table(made_up_rows(rows, more, patients * 101 // 100))


def write_tars(folder: Path, size: int, shards: int = 8) -> int:
    """Returns the number of photos, of about 110 kB. A comment makes each one unique."""
    rng, photos, count = np.random.default_rng(0), [], 0
    for _ in range(16):
        coarse = Image.fromarray(rng.integers(0, 255, (96, 128, 3), np.uint8))
        coarse.resize((640, 480), Image.Resampling.BICUBIC).save(
            file := io.BytesIO(), "JPEG", quality=80
        )
        photos.append(file.getvalue())
    folder.mkdir()
    for shard in range(shards):
        with tarfile.open(folder / f"{shard:03}.tar", "w") as archive:
            while archive.offset < size / shards:
                photo = photos[count % len(photos)]
                members = {"jpg": photo[:2] + b"\xff\xfe\0\x0a%08d" % count + photo[2:]}
                for ending, data in (members | {"cls": b"%d" % (count % 10)}).items():
                    entry = tarfile.TarInfo(f"{count:08}.{ending}")
                    entry.size = len(data)
                    archive.addfile(entry, io.BytesIO(data))
                count += 1
    return count


def time_table(folder: Path, rows: int, baselines: list[str], runs: int) -> None:
    table, output = folder / "table.parquet", folder / "out"
    write_table(table, rows)
    command = [*RECORDMILL, "build", "--rows", f"--inputs={table}", f"--output_dir={output}"]
    command += ["--group_column=patient", *RATIOS]
    ours = median_of(runs, command, output=output)
    print(f"{rows:,} rows of Parquet: {ours}", flush=True)
    for name in baselines:
        script = [sys.executable, "-m", "benchmarks.rows_baselines", name, table, folder / name]
        theirs = measure(script)
        shutil.rmtree(folder / name)
        own_rows = min(rows, TFDS_ROWS) if name == "tfds_builder" else rows
        ratio = theirs.seconds / own_rows * rows / ours.seconds
        print(f"  {name}, {own_rows:,} rows: {theirs}; ours is {ratio:.1f}x as fast", flush=True)
    write_table(table, rows, rows // 100)
    update = measure(command)
    print(f"  1% more: {update}, {update.seconds / ours.seconds:.2f} of the build")
    print(f"  up to date: {measure(command)}", flush=True)
    shutil.rmtree(output)


def time_tars(folder: Path, size: int, runs: int) -> None:
    count, output = write_tars(folder / "tars", size), folder / "out"
    unpack = f'mkdir {output}; for each in {folder}/tars/*; do tar xf "$each" -C {output}; done'
    tar = median_of(runs, ["sh", "-c", unpack], output=output)
    synced = median_of(runs, ["sh", "-c", f"{unpack}; sync"], output=output)
    print(f"{count:,} JPEGs in tars. tar x: {tar}; with sync: {synced}")
    command = [*RECORDMILL, "build", "--rows", f"--inputs={folder}/tars", f"--output_dir={output}"]
    for name, flags in ("each image decoded", []), ("as bytes", ["--features=jpg=bytes"]):
        ours = median_of(runs, [*command, *RATIOS, *flags], output=output)
        ratios = f"{ours.seconds / tar.seconds:.1f}x and {ours.seconds / synced.seconds:.1f}x"
        print(f"  {name}: {ours}, {ratios} their time", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--tar_gb", type=float, default=2)
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=BASELINES)
    with benchmark(parser) as (arguments, folder):
        if arguments.rows:
            time_table(folder, arguments.rows, arguments.baselines, arguments.runs)
        if arguments.tar_gb:
            time_tars(folder, int(arguments.tar_gb * 1e9), arguments.runs)


if __name__ == "__main__":
    main()
