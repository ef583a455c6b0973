import contextlib
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest
from PIL import Image

from recordmill.engine.job import load_job
from recordmill.registry import job_names

JOBS = {name: load_job(name).config for name in job_names()}
ROOT = Path(__file__).parents[1]
REAL_DATA = Path(os.environ.get("RECORDMILL_DATA", ROOT.parent / "shared" / "data"))
needs_real_data = pytest.mark.skipif(
    not REAL_DATA.is_dir(),
    reason="the real datasets are absent; RECORDMILL_DATA names their folder",
)
RECORDMILL = [sys.executable, "-m", "recordmill"]
CLUSTER = ["--runner=PortableRunner", "--environment_type=LOOPBACK"]


def changed(*words):
    """Returns a command without the flags that a later one repeats."""
    flags = {}
    for word in map(str, words):
        if word.startswith("--") or not flags:
            flags[name := word.partition("=")[0]] = []
        flags[name].append(word)
    return [word for each in flags.values() for word in each]


def run_process(*words, command=RECORDMILL, expect=0, **options):
    result = subprocess.run(
        [*map(str, command), *map(str, words)], capture_output=True, text=True, **options
    )
    assert result.returncode == expect, result.stdout + result.stderr
    return result


@contextlib.contextmanager
def running_job(command, after="Counting", **options):
    """Yields a job's driver and its two workers, once it has reported the stage `after`."""
    words = [*RECORDMILL, *map(str, command), "--direct_num_workers=2", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, **pipes, **options) as driver:
        try:
            assert any(line.startswith(after) for line in driver.stderr)
            (launcher,) = psutil.Process(driver.pid).children()
            yield driver, launcher.children()
        finally:
            driver.kill()


def save_volume(path, values, dataset="af", **options):
    with h5py.File(path, "a") as file:
        file.create_dataset(dataset, data=values, **options)
    return f"{path}:{dataset}"


def load_volume(spec):
    path, dataset = str(spec).rsplit(":", 1)
    with h5py.File(path) as file:
        return file[dataset][...], dict(file[dataset].attrs)


def random_partitions(shape, seed=0):
    """Four partitions of very different sizes, and some ignored voxels."""
    values = np.array([0, 1, 2, 7, 255], np.uint8)
    return np.random.default_rng(seed).choice(values, shape, p=[0.5, 0.3, 0.09, 0.01, 0.1])


def coordinates_command(folder, *more, side=12, output="out/coords.gz"):
    volume = Path(folder) / "volume.h5"
    if not volume.exists():
        save_volume(volume, random_partitions((side,) * 3))
    output = output if "://" in output else Path(folder) / output
    return [
        *("coordinates", "--partition_volumes", f"v:{volume}:af", "--margin", "0,0,0"),
        *("--coordinate_output", output, *more),
    ]


def payload_batches(paths, compression):
    import tensorflow as tf

    # Tuning takes a third of the time for small records.
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_optimization.apply_default_optimizations = False
    dataset = tf.data.TFRecordDataset([str(path) for path in paths], compression)
    return dataset.batch(1 << 16).with_options(options)


def read_payloads(paths, compression="GZIP"):
    return [payload for batch in payload_batches(paths, compression) for payload in batch.numpy()]


def write_records(path, payloads, compression=None):
    """Writes with TensorFlow."""
    import tensorflow as tf

    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for payload in payloads:
            writer.write(payload)
    return Path(path)


def save_image(path, pixels, orientation=None, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][274] = orientation
    image.save(path, **options)


def read_levels(path, dtype="uint8"):
    from recordmill import Level

    return np.array([Level.parse(each, dtype=dtype) for each in read_payloads([path], "")])


def random_payloads(count, most=100, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.bytes(size) for size in rng.integers(0, most, count)]


def flip(path, offset):
    data = bytearray(Path(path).read_bytes())
    data[offset] ^= 0x10
    Path(path).write_bytes(data)


def capped(megabytes):
    """Options for `run_process` that cap the address space."""
    limit = (megabytes << 20,) * 2
    return {
        "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_AS, limit),
        "env": os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        "timeout": 60,
    }


def read_coordinates(paths):
    """Parses as FFN's trainer does. Returns the x, y, z centres and the volumes' names."""
    import tensorflow as tf

    spec = {
        "center": tf.io.FixedLenFeature([1, 3], tf.int64),
        "label_volume_name": tf.io.FixedLenFeature([1], tf.string),
    }
    centers, names = [], []
    for batch in payload_batches(paths, "GZIP"):
        parsed = tf.io.parse_example(batch, spec)
        distinct, numbers = tf.unique(parsed["label_volume_name"][:, 0])
        centers.append(parsed["center"].numpy()[:, 0])
        names.append(distinct.numpy()[numbers.numpy()])
    return np.concatenate(centers), np.concatenate(names)


def assert_balanced(centers, names, volumes, margin, per_partition):
    """Each partition has its records, and within one no voxel is drawn twice more than another."""
    assert set(names) <= {name.encode() for name in volumes}
    draws_by_partition = {}
    for name, volume in volumes.items():
        x, y, z = centers[names == name.encode()].T
        flat = np.ravel_multi_index((z, y, x), volume.shape)
        draws = np.bincount(flat, minlength=volume.size).reshape(volume.shape)
        usable = np.zeros(volume.shape, bool)
        usable[tuple(slice(m, n - m) for m, n in zip(margin, volume.shape, strict=True))] = True
        usable &= volume != 255
        assert not draws[~usable].any()
        for partition in np.unique(volume[usable]):
            draws_by_partition.setdefault(partition, []).append(
                draws[usable & (volume == partition)]
            )
    for draws in map(np.concatenate, draws_by_partition.values()):
        assert draws.sum() == per_partition
        assert draws.max() - draws.min() <= 1


def snapshot(folder):
    """Every file under a folder but the lock, with its bytes."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def data_files(folder):
    return sorted(path for path in Path(folder).iterdir() if path.is_file())


def without_the_store(files):
    """From a snapshot, the files under their documented names."""
    store = re.compile(r"\.recordmill/[^/]+/(shards|versions)/")
    return {name: data for name, data in files.items() if not store.search(name)}


def published(folder):
    """The current version."""
    files = without_the_store(snapshot(folder))
    return {
        name: data for name, data in files.items() if not re.search(r"\.staging|\.partial-", name)
    }
