"""What users would do without `build --rows`: python -m benchmarks.rows_baselines NAME IN OUT."""

import itertools
import os
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet as pq

SPLITS = ["train"] * 8 + ["val", "test"]
# It takes a quarter of a millisecond for each row.
TFDS_ROWS = 100_000


def split_of(patient: str) -> str:
    return SPLITS[zlib.crc32(patient.encode()) % len(SPLITS)]


def rows_of(table: Path) -> Iterator[dict]:
    for batch in pq.ParquetFile(table).iter_batches():
        yield from batch.to_pylist()


def loop(table: Path, output: Path) -> None:
    """It neither shuffles nor syncs, and rounds floats to 32 bits."""
    import tensorflow as tf

    def feature(value: object) -> tf.train.Feature:
        if isinstance(value, str):
            return tf.train.Feature(bytes_list=tf.train.BytesList(value=[value.encode()]))
        if isinstance(value, float):
            return tf.train.Feature(float_list=tf.train.FloatList(value=[value]))
        values = value if isinstance(value, list) else [int(value)]
        return tf.train.Feature(int64_list=tf.train.Int64List(value=values))

    output.mkdir()
    writers = {split: tf.io.TFRecordWriter(str(output / split)) for split in set(SPLITS)}
    for row in rows_of(table):
        features = tf.train.Features(feature={name: feature(each) for name, each in row.items()})
        payload = tf.train.Example(features=features).SerializeToString()
        writers[split_of(row["patient"])].write(payload)
    for writer in writers.values():
        writer.close()


def hugging_face(table: Path, output: Path) -> None:
    """Writes Arrow files, which need no encoding. They are shuffled and split by group."""
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(output / "cache")}
    import datasets
    import numpy as np

    whole = datasets.Dataset.from_parquet(str(table))
    patients = whole.data["patient"].combine_chunks().dictionary_encode()
    splits = np.array(list(map(split_of, patients.dictionary.to_pylist())))
    order = np.random.default_rng(0).permutation(len(whole))
    codes = patients.indices.to_numpy()[order]
    parts = {split: whole.select(order[(splits == split)[codes]]) for split in set(SPLITS)}
    datasets.DatasetDict(parts).save_to_disk(output / "saved", num_proc=os.cpu_count())


def tfds_builder(table: Path, output: Path) -> None:
    """Takes only the first rows."""
    import numpy as np
    import tensorflow_datasets as tfds

    rows = list(itertools.islice(rows_of(table), TFDS_ROWS))
    kinds = {str: tfds.features.Text(), float: np.float32, int: np.int64, bool: np.bool_}
    kinds[list] = tfds.features.Sequence(np.int64)

    class Table(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {name: kinds[type(value)] for name, value in rows[0].items()}
            features = tfds.features.FeaturesDict(features)
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, _):
            return {split: self._generate_examples(split) for split in set(SPLITS)}

        def _generate_examples(self, split):
            return ((at, row) for at, row in enumerate(rows) if split_of(row["patient"]) == split)

    # Else it asks Google's bucket whether it has this dataset.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    offline = tfds.download.DownloadConfig(try_download_gcs=False)
    Table(data_dir=output).download_and_prepare(download_config=offline)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
