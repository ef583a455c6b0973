"""Readers stay with the version that they opened."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import recordmill
from recordmill import storage
from recordmill.dataset.manifests import encode_stored
from recordmill.errors import RecordmillError
from recordmill.loaders import SingleFileDataset, TFRecordDataset
from recordmill.schemas.manifest import Journal

# The brackets are wildcards to TensorFlow.
OUT = "out[1]"


@pytest.fixture
def grow(cli):
    """Builds a dataset of the numbers below `count`."""
    Path("x").mkdir()
    Path("convert.py").write_text("def convert(s):\n    yield {'n': int(s.name[:2])}")

    def build(count, *flags):
        for number in range(count):
            Path(f"x/{number:02}.txt").write_text(str(number))
        inputs = "--inputs", "x/*.txt", "--convert", "convert.py:convert"
        cli("build", *inputs, "--output_dir", OUT, "--threads", 1, *flags)

    return build


def numbers(records):
    return sorted(int(each["n"]) for each in records)


@pytest.mark.slow
def test_readers_keep_their_version_until_it_is_pruned(cli, grow):
    grow(6, "--shards", 2, "--compression", "gzip")
    reader, dataset = recordmill.RecordReader(OUT, decode="schema"), recordmill.load(OUT)
    names = sorted(map(str, Path(OUT).absolute().glob("train-*")))
    stream = iter(dataset)
    next(stream)
    saved = tf.train.Checkpoint(stream=stream).save("saved/step")
    rest = [int(each["n"]) for each in stream]

    grow(9, "--shards", 3)
    assert (reader.version, dataset.version, reader.paths) == (1, 1, names)
    assert numbers(reader[:]) == numbers(reader) == numbers(dataset) == list(range(6))
    for path in (OUT, f"{OUT}/train-*-of-00002*", names):
        assert repr(recordmill.RecordReader(path, version=1)) == repr(reader)
    assert recordmill.RecordReader(OUT).version == 2
    with pytest.raises(tf.errors.OpError, match="Pass version=1"):
        tf.train.Checkpoint(stream=iter(recordmill.load(OUT))).restore(saved)

    shutil.copytree(OUT, "moved")
    assert repr(recordmill.RecordReader("moved", version=1)) == repr(reader)
    cli("prune", OUT, "--keep", 1)
    stream = iter(recordmill.load("moved", version=1))
    tf.train.Checkpoint(stream=stream).restore(saved)
    assert [int(each["n"]) for each in stream] == rest

    closed = pickle.loads(pickle.dumps(reader))
    for read in (lambda: closed[0], lambda: list(closed), lambda: recordmill.load(OUT, version=1)):
        with pytest.raises(RecordmillError, match=r"Version 1 .* was pruned"):
            read()
    with pytest.raises(tf.errors.OpError, match=r"Version 1 .* was pruned"):
        list(dataset)


def test_a_dataset_without_a_store_is_followed_into_its_first(cli, grow):
    grow(4, "--shards", 1)
    cli("checkout", OUT, 1, "--to", "plain")
    shutil.rmtree(OUT)
    os.rename("plain", OUT)
    reader, dataset = recordmill.RecordReader(OUT, decode="schema"), recordmill.load(OUT)
    assert numbers(dataset) == list(range(4))
    grow(7, "--shards", 1)
    assert numbers(reader[:]) == list(range(4))
    with pytest.raises(tf.errors.OpError, match="version=1"):
        list(dataset)

    shutil.copytree(OUT, "names", ignore=shutil.ignore_patterns(".recordmill"))
    assert recordmill.RecordReader("names").version is None
    with pytest.raises(RecordmillError, match="has no versions"):
        recordmill.RecordReader("names", version=1)


def test_half_linked_names_read_as_the_committed_version(cli, grow):
    grow(4, "--shards", 1)
    old = next(Path(OUT).glob("train-*"))
    manifest = Path(OUT, ".recordmill/build.manifest.json")
    before, old_bytes = manifest.read_bytes(), old.read_bytes()
    grow(7, "--shards", 2)
    new = sorted(Path(OUT).glob("train-*"))
    run_id = json.loads(manifest.read_text())["run_id"]
    names = [each.name for each in (old, *new)]
    journal = Journal(run_id=run_id, names=names, dataset_version=2)
    Path(OUT, ".recordmill/build.publishing.json").write_bytes(encode_stored(journal))
    storage.write_bytes(str(manifest), before)
    old.write_bytes(old_bytes)
    new[1].unlink()

    reader = recordmill.RecordReader(OUT, decode="schema")
    assert (reader.version, numbers(reader)) == (2, list(range(7)))
    (problem,) = cli("verify", OUT, "--json", expect=1).json["problems"]
    assert "stopped while it was publishing" in problem["reason"]


def test_verify_reads_the_shards_and_the_next_run_mends_them(cli, grow):
    grow(4, "--shards", 1)
    grow(5, "--shards", 1)
    name = next(Path(OUT).glob("train-*"))
    sound, store = name.read_bytes(), Path(OUT, ".recordmill/build/shards")
    shard = next(each for each in store.iterdir() if each.samefile(name))
    shard.unlink()
    shard.write_bytes(sound[:20] + bytes([sound[20] ^ 1]) + sound[21:])
    assert shard.name in cli("verify", OUT, expect=1).out
    grow(5, "--shards", 1)
    cli("verify", OUT)
    assert numbers(recordmill.RecordReader(OUT, decode="schema")) == list(range(5))

    cli("report", OUT)
    page = Path("report.html").read_text()
    assert all(row["id"] in page for row in cli("versions", OUT, "--json").json)
    assert ", version 2 (" in page

    Path(OUT, ".recordmill/build/versions/000002.json").unlink()
    assert "current version is missing" in cli("verify", OUT, expect=1).out


def test_a_loader_and_its_state_keep_their_version(cli):
    def build(shade):
        for number, kind in enumerate("aabb" if shade == 10 else "abbb"):
            Path(f"images/{kind}").mkdir(parents=True, exist_ok=True)
            pixels = np.full((4, 4), shade + number, np.uint8)
            Image.fromarray(pixels).save(f"images/{kind}/{number}.png")
        cli("pyramids", "--image_dir", "images", "--output_dir", "p", "--folder_labels")
        shutil.rmtree("images")

    def pairs(loader):
        images, labels = loader.get_minibatch_np(4)
        return sorted(zip(images[:, 0, 0, 0].tolist(), labels.argmax(1).tolist(), strict=True))

    build(10)
    loader = TFRecordDataset("p", max_label_size="full")
    state = json.loads(json.dumps(loader.get_state()))
    build(20)
    first = [(10, 0), (11, 0), (12, 1), (13, 1)]
    assert (loader.version, pairs(loader)) == (1, first)
    with pytest.raises(ValueError, match="Pass version=1"):
        TFRecordDataset("p", max_label_size="full").set_state(state)
    again = TFRecordDataset("p", max_label_size="full", version=1)
    again.set_state(state)
    assert pairs(again) == first
    assert pairs(SingleFileDataset("p/p-r02.tfrecords", 4, "p/p-rxx.labels", 2, version=1)) == first
