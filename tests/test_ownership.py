"""An output owns exactly the files of its manifest, and every reader holds it to that."""

import gzip
import os
import shutil

import numpy as np
import pytest

import recordmill
from recordmill import RecordmillError, RecordReader, tfrecord2idx
from recordmill.formats.tfrecord.framing import frame_records
from recordmill.jobs.pyramids.demo import write_classes
from recordmill.loaders import GANSimDataset, TFRecordDataset
from tests.helpers import coordinates_command, flip, random_payloads, read_payloads, snapshot


@pytest.fixture
def work(demo, tmp_path):
    for name in ("pairs", "pyramid", "facies", "tiles", "proteins"):
        shutil.copytree(demo / name, tmp_path / name)
    return tmp_path


def test_a_second_pyramid_leaves_the_first(cli, tmp_path):
    write_classes(tmp_path / "in", 4, 8)
    command = ["pyramids", "--image_dir=in", "--output_dir=out", "--overwrite"]
    cli(*command, "--prefix=a")
    first = snapshot(tmp_path / "out")
    assert "another dataset's" in cli(*command, "--prefix=b").out
    assert first.items() <= snapshot(tmp_path / "out").items()
    cli("verify", "out")


def test_no_command_replaces_another_datasets_file(cli, tmp_path):
    cli(*coordinates_command(tmp_path, output="out/c@1"))
    before, shard = snapshot(tmp_path / "out"), "out/c-00000-of-00001"
    shutil.copy(shard, "copy.gz")
    for command in (
        coordinates_command(tmp_path, output=shard),
        ["salvage", "copy.gz", shard],
        ["report", "copy.gz", "--output", shard],
    ):
        assert "belongs to another" in cli(*command, "--overwrite", expect=1).err
    assert snapshot(tmp_path / "out") == before


def cut_after_a_record(path):
    os.truncate(path, len(read_payloads([path], "")[0]) + 16)


@pytest.mark.parametrize("harm", [os.remove, cut_after_a_record, "foreign", "journal"])
def test_readers_heed_the_manifest(harm, work, cli):
    shard = next(work.glob("pairs/val-*"))
    if harm == "foreign":
        shutil.copy(shard, work / "pairs/val-00007-of-00009")
    elif harm == "journal":
        journal = '{"format_version": 1, "run_id": "x", "names": []}'
        (work / "pairs/.recordmill/pairs.publishing.json").write_text(journal)
    else:
        harm(shard)
    with pytest.raises(RecordmillError, match="check_manifest=False"):
        RecordReader("pairs")
    assert len(RecordReader("pairs", check_manifest=False))
    for command in ("inspect", "index", "verify", "report"):
        cli(command, "pairs", expect=1)
    cli("inspect", "pairs", "--no-check_manifest")


def test_loaders_and_tile_readers_heed_it_too(work, cli):
    flip("pyramid/pyramid-rxx.labels", -1)
    with pytest.raises(RecordmillError, match="checksum"):
        TFRecordDataset("pyramid", max_label_size="full")
    assert TFRecordDataset("pyramid", max_label_size="full", check_manifest=False).label_size == 2
    os.remove("facies/TrainingData/TrainingData-3wellfacies.tfrecords")
    with pytest.raises(RecordmillError, match="missing"):
        GANSimDataset("facies/TrainingData")
    cut_after_a_record(slide := "tiles/slide1.tfrecords")
    with pytest.raises(RecordmillError, match="manifest says"):
        recordmill.tile_at(slide, 0, 0)
    with pytest.raises(tfrecord2idx.TFRecordsError, match="manifest says"):
        tfrecord2idx.get_tfrecord_length(slide)


@pytest.mark.parametrize("dataset", ["pairs", "pyramid", "tiles", "proteins"])
def test_verify_finds_damage_to_any_side_file(dataset, work, cli):
    cli("index", dataset)
    cli("verify", dataset)
    rng, missed = np.random.default_rng(0), []
    for name, data in snapshot(work / dataset).items():
        path = work / dataset / name
        if name.endswith((".json", ".npz", ".npy", ".labels")):
            for offset in rng.integers(0, len(data), 3):
                flip(path, offset)
                missed += [(name, offset)] * (not cli("verify", dataset, expect=None).status)
                path.write_bytes(data)
    assert not missed


def test_verify_finds_markers_and_two_generations(work, cli):
    (work / "tiles/slide1.unfinished").touch()
    assert "slide1.unfinished" in cli("verify", "tiles", expect=1).out
    (work / "old").mkdir()
    for name in ("a-00000-of-00001", "a-00000-of-00002", "a-00001-of-00002"):
        (work / "old" / name).write_bytes(frame_records([b"x"]).data)
    assert "two runs" in cli("verify", "old", expect=1).out


@pytest.mark.parametrize("kind", ["blocks", "members"])
def test_salvage_resumes_after_gzip_damage(kind, cli, tmp_path):
    payloads = random_payloads(3000, most=2000)
    if kind == "blocks":
        (tmp_path / "plain").write_bytes(frame_records(payloads).data)
        cli("salvage", "plain", "data.gz")
    else:
        data = frame_records(payloads).data
        members = (gzip.compress(data[at : at + 60_000]) for at in range(0, len(data), 60_000))
        (tmp_path / "data.gz").write_bytes(b"".join(members))
    with open("data.gz", "r+b") as file:
        file.seek(1_000_000)
        file.write(bytes(4096))
    cli("salvage", "data.gz", "saved.tfrecord")
    cli("salvage", "data.gz", "saved.gz")
    saved = read_payloads(["saved.tfrecord"], "")
    assert saved == read_payloads(["saved.gz"])
    assert set(saved) < set(payloads)
    assert (saved[:500], saved[-1500:]) == (payloads[:500], payloads[-1500:])
