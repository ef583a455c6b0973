"""`recordmill.load` beside a `tf.data` pipeline that is tuned by hand for each dataset."""

import argparse
import io
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import recordmill
from benchmarks.measure import benchmark, in_turns

# Each gives a number of inputs, of records for each, and the batch size.
SIZES = {"points": (16, 125_000, 512), "volumes": (16, 250, 8), "photos": (16, 500, 32)}


def points(sample):
    for at, row in enumerate(np.random.default_rng(0).random((SIZES["points"][1], 16), "f4")):
        yield {"x": row, "label": at % 10}


def volumes(sample):
    voxels = np.random.default_rng(0).integers(0, 4000, (64, 64, 64), np.uint16)
    for at in range(SIZES["volumes"][1]):
        yield {"x": voxels, "label": at % 10}


def photos(sample):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (75, 75, 3), np.uint8))
    noise.resize((299, 299)).save(file := io.BytesIO(), "JPEG", quality=95)
    for at in range(SIZES["photos"][1]):
        yield {"x": recordmill.EncodedImage(file.getvalue()), "label": at % 10}


def by_hand(kind: str, folder: str, batch_size: int):
    import tensorflow as tf

    auto, files = tf.data.AUTOTUNE, tf.data.Dataset.list_files(f"{folder}/train-*", seed=1)
    x = tf.io.FixedLenFeature(*(([16], tf.float32) if kind == "points" else ([], tf.string)))
    spec = {"x": x, "label": tf.io.FixedLenFeature([], tf.int64)}
    threads = None if kind == "points" else auto
    payloads = files.interleave(tf.data.TFRecordDataset, 16, num_parallel_calls=threads)
    # As many as `load` holds by default.
    payloads = payloads.shuffle({"points": 100_000, "volumes": 488, "photos": 4000}[kind], 1)

    def parse(payload):
        record = tf.io.parse_example(payload, spec)
        if kind == "volumes":
            record["x"] = tf.reshape(tf.io.decode_raw(record["x"], tf.uint16), (-1, 64, 64, 64))
        if kind == "photos":
            record["x"] = tf.io.decode_jpeg(record["x"], 3, dct_method="INTEGER_ACCURATE")
        return record

    if kind == "photos":
        return payloads.map(parse, auto).batch(batch_size).prefetch(auto)
    return payloads.batch(batch_size).map(parse, auto).prefetch(auto)


def read(way: str, kind: str, folder: str) -> None:
    batch_size = SIZES[kind][2]
    batches = {
        "hand": lambda: by_hand(kind, folder, batch_size),
        "load": lambda: recordmill.load(folder, batch_size=batch_size),
        "later": lambda: recordmill.load(folder).batch(batch_size),
    }[way]()
    print(sum(len(batch["label"]) for _ in range(2) for batch in batches))


def compare(kind: str, folder: Path, runs: int) -> None:
    (inputs := folder / f"{kind}-inputs").mkdir()
    for number in range(SIZES[kind][0]):
        (inputs / str(number)).write_text("x")
    config = recordmill.BuildConfig(
        inputs=inputs, convert=f"{__file__}:{kind}", output_dir=folder / kind, shards=16
    )
    summary = recordmill.run(config)
    command = [sys.executable, "-m", __spec__.name, "--read"]
    hand, *ours = in_turns(
        runs, [[*command, way, kind, folder / kind] for way in ("hand", "load", "later")]
    )
    assert {int(each.stdout) for each in (hand, *ours)} == {2 * summary.records}
    print(f"{summary.records:,} {kind}, {summary.bytes / 1e9:.1f} GB, twice: by hand {hand}")
    for name, each in zip(("batch_size=", ".batch() afterwards"), ours, strict=True):
        print(f"  load with {name}: {each}, {hand.seconds / each.seconds:.2f}x the speed")


def main() -> None:
    if sys.argv[1:2] == ["--read"]:
        return read(*sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", default=list(SIZES))
    with benchmark(parser) as (arguments, folder):
        for kind in arguments.kinds:
            compare(kind, folder, arguments.runs)
    return None


if __name__ == "__main__":
    main()
