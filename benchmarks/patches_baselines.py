"""What the patches job is timed against. Each is a process of its own."""

import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def loop(volume: str, out: Path, side: str) -> None:
    """Slices the volume in order into one file. It neither shuffles, counts nor syncs."""
    import tensorflow as tf
    import zarr

    array, size, count = zarr.open_array(volume, mode="r"), int(side), 0
    starts = ([*range(0, extent - size, size), extent - size] for extent in array.shape)
    with tf.io.TFRecordWriter(str(out / "train.tfrecord")) as writer:
        for origin in itertools.product(*starts):
            patch = array[tuple(slice(at, at + size) for at in origin)]
            features = {
                "image": tf.train.Feature(bytes_list=tf.train.BytesList(value=[patch.tobytes()])),
                "origin": tf.train.Feature(int64_list=tf.train.Int64List(value=origin)),
            }
            example = tf.train.Example(features=tf.train.Features(feature=features))
            writer.write(example.SerializeToString())
            count += 1
    print(count)


def floor(volume: str, out: Path) -> None:
    """On every core, inflates each chunk once and writes its bytes once, to the disk."""
    import imagecodecs

    def copy(layer: Path) -> None:
        with open(out / layer.name, "wb") as file:
            for chunk in layer.glob("*/*"):
                file.write(imagecodecs.zstd_decode(chunk.read_bytes()))
            file.flush()
            os.fsync(file.fileno())

    # Twice as many threads, so that the cores stay busy while some wait for the disk.
    with ThreadPoolExecutor(2 * (os.cpu_count() or 1)) as pool:
        list(pool.map(copy, Path(volume, "c").iterdir()))


if __name__ == "__main__":
    name, source, folder, *more = sys.argv[1:]
    os.makedirs(folder)
    {"loop": loop, "floor": floor}[name](source, Path(folder), *more)
