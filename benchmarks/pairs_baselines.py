"""The processes that benchmarks/pairs.py times. Arguments: a function's name, then two folders."""

import hashlib
import multiprocessing
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path


def _pairs(folder: Path) -> Iterator[tuple[Path, Path]]:
    return ((e, e.with_name(f"{e.stem}_mask.png")) for e in sorted(folder.glob("*.jpg")))


def copy(inputs: Path, output: Path) -> None:
    shutil.copytree(inputs, output)
    os.sync()


def _decode(image: Path) -> None:
    import simplejpeg

    simplejpeg.decode_jpeg(image.read_bytes(), colorspace="GRAY", min_height=1, min_width=1)


def decode_only(inputs: Path, output: Path) -> None:
    """Finds damaged JPEGs on all cores, each at its smallest size. It reads no mask."""
    with multiprocessing.Pool() as pool:
        pool.map(_decode, [image for image, _ in _pairs(inputs)])


def tfds_builder(inputs: Path, output: Path) -> None:
    """As TFDS's guide has it. It decodes nothing, and does not sync its files."""
    import tensorflow_datasets as tfds

    class Cells(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(shape=(None, None, 3)),
                "mask": tfds.features.Image(shape=(None, None, 1)),
                "image_filename": tfds.features.Text(),
                "mask_filename": tfds.features.Text(),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, _):
            pairs = list(_pairs(inputs))
            train, val = round(len(pairs) * 0.8), round(len(pairs) * 0.9)
            splits = {"train": pairs[:train], "val": pairs[train:val], "test": pairs[val:]}
            return {name: self._generate_examples(own) for name, own in splits.items()}

        def _generate_examples(self, pairs):
            for image, mask in pairs:
                names = {"image_filename": image.name, "mask_filename": mask.name}
                yield image.name, {"image": image, "mask": mask} | names

    # So that it does not look for the dataset in Google's bucket.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    offline = tfds.download.DownloadConfig(try_download_gcs=False)
    Cells(data_dir=output).download_and_prepare(download_config=offline)


def tensorflow_loop(inputs: Path, output: Path) -> None:
    """Decodes both files, compares their sizes and hashes the image, as the job does."""
    import tensorflow as tf

    output.mkdir()
    with tf.io.TFRecordWriter(str(output / "all")) as writer:
        for image, mask in _pairs(inputs):
            values = {"image": image.read_bytes(), "mask": mask.read_bytes()}
            if len({tuple(tf.io.decode_image(data).shape[:2]) for data in values.values()}) > 1:
                raise SystemExit(f"{image}: the sizes differ")
            hashlib.sha256(values["image"]).digest()
            values |= {"image_filename": image.name.encode(), "mask_filename": mask.name.encode()}
            example = tf.train.Example()
            for name, value in values.items():
                example.features.feature[name].bytes_list.value.append(value)
            writer.write(example.SerializeToString())


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(Path, sys.argv[2:]))
