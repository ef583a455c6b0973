"""A small run of every job, for the tests that each job must pass on every runner and store."""

import functools
import gzip
import re
import shutil
import struct
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr

from benchmarks.made_up import make_tiles
from recordmill.formats.tfrecord.framing import frame_records
from recordmill.jobs.build.demo import write_spectra
from recordmill.jobs.facies.demo import make_channels
from recordmill.jobs.objects.demo import write_outlined
from recordmill.jobs.pairs.demo import write_pairs
from recordmill.jobs.patches.demo import write_stacks
from recordmill.jobs.proteins.demo import write_protein
from recordmill.jobs.pyramids.demo import write_classes
from recordmill.jobs.tiles.demo import write_cohort, write_slide
from tests.helpers import random_partitions, save_volume, without_the_store

WINDOWS = """
import numpy as np

def convert(sample):
    for start, window in enumerate(np.load(sample.path).reshape(8, -1)):
        yield {"window": window, "name": sample.name, "start": start}
"""
# These hold paths and times.
PER_RUN = (".manifest.json", ".receipt.json", ".catalogue.jsonl.gz", ".digests")


def make_inputs(folder, *, is_small=False):
    shutil.copytree(
        _originals(is_small).name, folder, copy_function=shutil.copy, dirs_exist_ok=True
    )
    folder.chmod(0o755)


@functools.cache
def _originals(is_small):
    """Python removes the folder when it exits."""
    _write_inputs(Path((folder := tempfile.TemporaryDirectory()).name), is_small)
    return folder


def _write_inputs(folder, is_small):
    for name in ("records", "slides"):
        (folder / name).mkdir(parents=True)
    rng = np.random.default_rng(0)
    segments = (
        rng.integers(0, 60, (3, 3, 9 if is_small else 70), np.uint64)
        .repeat(8, 0)
        .repeat(8, 1)
        .repeat(8, 2)
    )
    save_volume(folder / "cells.h5", segments << 40, "stack", compression="gzip")
    save_volume(
        folder / "a.h5",
        random_partitions((12, 12, 12) if is_small else (70, 130, 130)),
        compression="gzip",
    )
    save_volume(folder / "b.h5", random_partitions((20, 20, 20), seed=1))
    write_outlined(folder / "outlined", 8, 48, 32)
    write_pairs(folder / "pairs", 10 if is_small else 24, 48, 32)
    for number in range(3 if is_small else 5):
        write_protein(folder / "chains", f"p{number}_A", 50 + 9 * number, number)
    write_stacks(folder / "stacks", 4, (10, 40, 40))
    zarr.create_array(
        folder / "cells.zarr", data=segments, chunks=(8, 24, 100), shards=(24, 24, 200)
    )
    write_classes(folder / "stains", 20, 32)
    write_spectra(folder, 10 if is_small else 24)
    (folder / "windows.py").write_text(WINDOWS)
    (folder / "tables").mkdir()
    for name in ("a", "b"):
        table = pa.table({"patient": rng.integers(0, 20, 90), "x": rng.random(90)})
        pq.write_table(table, folder / f"tables/{name}.parquet", row_group_size=30)
    np.save(folder / "models.npy", make_channels(12, 32)[0])
    for name in ("slide", "other"):
        write_slide(folder / f"slides/{name}.tif", *((600, 500) if is_small else (1500, 1100)))
    write_cohort(folder / "cohort", 4, 400, 300)
    tiles = frame_records(make_tiles("slide", 50, 3000)).data
    (folder / "records/slide.tfrecords").write_bytes(tiles)
    (folder / "records/train-00000-of-00001.gz").write_bytes(gzip.compress(tiles))


def coordinates(inputs, out, *more):
    return [
        *("coordinates", "--partition_volumes", f"a:{inputs}/a.h5:af,b:{inputs}/b.h5:af"),
        *("--margin=1,2,3", f"--coordinate_output={out}/coords.gz", *more),
    ]


def objects(inputs, out, *more):
    return [
        *("objects", f"--image_dir={inputs}/outlined", f"--annotations={inputs}/outlined"),
        *("--train_size=0.6", f"--output_dir={out}", *more),
    ]


def pairs(inputs, out, *more):
    return [
        *("pairs", f"--image_dir={inputs}/pairs", "--mask_suffix=_mask.png"),
        *("--train_size=0.6", "--validation_size=0.2", f"--output_dir={out}", *more),
    ]


def proteins(inputs, out, *more):
    return ["proteins", f"--data_dir={inputs}/chains", f"--output_dir={out}", *more]


def build(inputs, out, *more):
    return [
        *("build", f"--inputs={inputs}/spectra/*.npy", f"--convert={inputs}/windows.py:convert"),
        *("--train_size=0.6", "--validation_size=0.2", "--threads=1", f"--output_dir={out}", *more),
    ]


def patches(inputs, out, *more):
    return [
        *("patches", f"--image_dir={inputs}/stacks", "--mask_suffix=_mask.tif", "--train_size=0.5"),
        *("--patch_size=8,32,32", f"--output_dir={out}", *more),
    ]


# Each gives the command for a folder of inputs and an output folder, which may be URLs.
CASES = {
    "partitions": lambda inputs, out: [
        *("partitions", f"--input_volume={inputs}/cells.h5:stack", "--min_size=5000"),
        *(f"--output_volume={out}/af.h5:af", "--lom_radius=3,3,3", "--thresholds=0.3,0.6"),
    ],
    "partitions-zarr": lambda inputs, out: [
        *("partitions", f"--input_volume={inputs}/cells.zarr", "--min_size=5000"),
        *(f"--output_volume={out}/af.zarr", "--lom_radius=3,3,3", "--thresholds=0.3,0.6"),
    ],
    "coordinates": lambda inputs, out: coordinates(inputs, out, "--shards=3"),
    "coordinates-auto": lambda inputs, out: coordinates(
        inputs, out, "--shards=auto", "--per_partition=900"
    ),
    "objects": lambda inputs, out: objects(inputs, out, "--shards=2", "--masks"),
    "objects-auto": lambda inputs, out: objects(inputs, out, "--shards=auto", "--tile_size=32"),
    "pairs": lambda inputs, out: pairs(inputs, out, "--shards=2", "--class_ids=0=0,1-255=1"),
    "pairs-auto": pairs,
    "patches": lambda inputs, out: patches(inputs, out, "--shards=2"),
    "patches-auto": lambda inputs, out: patches(
        inputs, out, "--shards=auto", "--patches_per_source=9", "--balance_classes"
    ),
    "proteins": lambda inputs, out: proteins(inputs, out, "--shards=2", "--compression=gzip"),
    "proteins-auto": proteins,
    "proteins-split": lambda inputs, out: proteins(inputs, out, "--shards=1", "--train_size=0.6"),
    "pyramids": lambda inputs, out: [
        *("pyramids", f"--image_dir={inputs}/stains", "--folder_labels", "--prefix=stains"),
        f"--output_dir={out}",
    ],
    "facies": lambda inputs, out: [
        "facies",
        f"--models={inputs}/models.npy",
        f"--output_dir={out}",
    ],
    "tiles": lambda inputs, out: [
        *("tiles", f"--slides={inputs}/slides", "--tile_px=32", "--tile_um=40"),
        f"--output_dir={out}",
    ],
    "tiles-cohort": lambda inputs, out: [
        *("tiles", f"--slides={inputs}/cohort/slides", "--tile_px=32", "--tile_um=16"),
        *(f"--roi_dir={inputs}/cohort/regions", "--roi_label", "--qc=otsu", "--train_size=0.5"),
        *(f"--samples={inputs}/cohort/patients.csv", "--group_column=patient"),
        f"--output_dir={out}",
    ],
    "build": lambda inputs, out: build(
        inputs, out, "--shards=2", "--shuffle=records", "--compression=gzip"
    ),
    "build-auto": lambda inputs, out: build(inputs, out, "--shards=auto"),
    "build-sized": lambda inputs, out: build(inputs, out, "--shard_size=10kB", "--shuffle=records"),
    "build-rows": lambda inputs, out: [
        *("build", f"--inputs={inputs}/tables", "--rows", "--group_column=patient"),
        *("--train_size=0.6", "--shards=2", f"--output_dir={out}"),
    ],
    "repack": lambda inputs, out: [
        *("repack", f"{inputs}/records", f"--output={out}/all@2.gz", "--shuffle"),
        *("--train_size=0.6", "--key=loc_x"),
    ],
    "repack-auto": lambda inputs, out: [
        *("repack", f"{inputs}/records", f"--output={out}/all", "--shards=auto"),
    ],
    "index": lambda inputs, out: ["index", f"{inputs}/records", f"--output_dir={out}"],
}


def _cut(name):
    def spoil(inputs):
        (inputs / name).write_bytes((inputs / name).read_bytes()[:30])
        return inputs / name

    return spoil


def _with_a_wrong_code(inputs):
    models = np.load(path := inputs / "models.npy")
    models[3, 0, 0] = 9
    np.save(path, models)
    return path


# Each makes one of a job's inputs unusable, and returns its file.
SPOILERS = {
    "partitions": _cut("cells.h5"),
    "coordinates": _cut("b.h5"),
    "objects": _cut("outlined/field02.jpg"),
    "pairs": _cut("pairs/patient00/1.jpg"),
    "patches": _cut("stacks/well1.tif"),
    "partitions-zarr": lambda inputs: _cut("cells.zarr/c/0/0/0")(inputs).parents[3],
    "proteins": _cut("chains/ss3/p1_A.ss3"),
    "proteins-split": _cut("chains/ss3/p1_A.ss3"),
    "pyramids": _cut("stains/dark/1.png"),
    "facies": _with_a_wrong_code,
    "tiles": _cut("slides/other.tif"),
    "tiles-cohort": _cut("cohort/regions/case1.geojson"),
    "build": _cut("spectra/star01_1.npy"),
    "build-sized": _cut("spectra/star01_1.npy"),
    "build-rows": _cut("tables/b.parquet"),
    "repack": _cut("records/slide.tfrecords"),
    "index": _cut("records/slide.tfrecords"),
}


def _payloads(data):
    offset = 0
    while offset < len(data):
        (size,) = struct.unpack_from("<Q", data, offset)
        yield data[offset + 12 : offset + 12 + size]
        offset += size + 16


def comparable(case, files):
    """From a snapshot, what must be the same everywhere: the bytes, or with auto the records."""
    named = without_the_store(files)
    files = {name: data for name, data in named.items() if not name.endswith(PER_RUN)}
    assert files
    if not case.endswith("auto"):
        return files
    records = {name: [data] for name, data in files.items() if name.endswith((".json", ".jsonl"))}
    for name, data in files.items():
        if ".recordmill" in name:
            continue
        frames = gzip.decompress(data) if name.endswith(".gz") else data
        records.setdefault(re.split("[-_]", Path(name).name)[0], []).extend(_payloads(frames))
    return {series: sorted(payloads) for series, payloads in records.items()}
