import hashlib
import json
import os
import shutil
import sys

import numpy as np
import pytest

from benchmarks.made_up import make_tiles
from recordmill import RecordReader
from tests.helpers import (
    REAL_DATA,
    flip,
    needs_real_data,
    random_payloads,
    run_process,
    snapshot,
    write_records,
)


def test_slideflows_format_with_locations(cli, tmp_path):
    tiles = list(make_tiles("s", 150, 2000))
    write_records(tmp_path / "d/a.b.tfrecords", tiles)
    write_records(tmp_path / "d/mixed.tfrecord", [*tiles[:3], b"no tile"])
    write_records(tmp_path / "d/empty.tfrecords", [])
    assert cli("index", "d", "--json").json["records"] == 154
    index, sizes = np.load(tmp_path / "d/a.b.index.npz"), [len(tile) + 16 for tile in tiles]
    assert index["arr_0"].tolist() == [[sum(sizes[:n]), size] for n, size in enumerate(sizes)]
    assert index["locations"][[0, 101]].tolist() == [[151, 151], [453, 453]]
    assert "locations" not in np.load(tmp_path / "d/mixed.index.npz")
    empty = np.load(tmp_path / "d/empty.index.npz")["arr_0"]
    assert (empty.shape, empty.dtype) == ((0, 2), np.int64)


def test_the_tfrecord_package_agrees_both_ways(cli, tmp_path, caplog):
    path = str(write_records(tmp_path / "a.tfrecord", payloads := random_payloads(40)))
    # Its protobuf classes clash with TensorFlow's, so it gets processes of its own.
    python = [sys.executable]
    run_process("-m", "tfrecord.tools.tfrecord2idx", path, tmp_path / "a.tfindex", command=python)
    assert RecordReader(path)[:] == payloads
    assert not caplog.text
    cli("index", path, "--format=DALI")
    assert (tmp_path / "a.tfrecord.idx").read_bytes() == (tmp_path / "a.tfindex").read_bytes()
    code = (
        "import sys, tfrecord.reader as peer;"
        "print([bytes(each) for each in peer.tfrecord_iterator(*sys.argv[1:], shard=(1, 2))])"
    )
    second_half = run_process("-c", code, path, f"{path}.idx", command=python).stdout
    assert second_half == f"{payloads[20:]}\n"


@pytest.mark.parametrize("index_format", ["slideflow", "npy", "dali"])
def test_indexes_stay_clear_of_the_trainers_glob(index_format, cli, tmp_path, monkeypatch):
    names = [f"x.tfrecord-0000{shard}-of-00002" for shard in (0, 1)]
    for seed, name in enumerate(names):
        write_records(tmp_path / "d" / name, random_payloads(5, seed=seed))
    cli("index", "d/x*", "--format", index_format)
    assert sorted(path.name for path in (tmp_path / "d").glob("x*")) == names
    monkeypatch.setattr("recordmill.reading.access.build_index", None)
    assert RecordReader(tmp_path / "d")[5] == random_payloads(5, seed=1)[0]


def test_a_rerun_touches_only_what_changed(cli, tmp_path):
    for name in "ab":
        write_records(tmp_path / f"d/{name}.tfrecords", random_payloads(12))
    cli("index", "d")
    everything = sorted((tmp_path / "d").glob("[!.]*"))
    assert cli("index", *everything, "--json").json["status"] == "up to date"
    before = os.stat(tmp_path / "d/a.index.npz")
    write_records(tmp_path / "d/b.tfrecords", random_payloads(24))
    assert len(RecordReader(tmp_path / "d/b.tfrecords")) == 24
    assert cli("index", "d", "--json").json["records"] == 36
    assert os.stat(tmp_path / "d/a.index.npz").st_ino == before.st_ino
    assert len(np.load(tmp_path / "d/b.index.npz")["arr_0"]) == 24


def test_a_reject_does_not_hold_back_the_others(cli, tmp_path):
    write_records(tmp_path / "d/good.tfrecords", [b"abcd"] * 3)
    flip(write_records(tmp_path / "d/bad.tfrecords", [b"abcd"] * 3), 53)
    (reject,) = cli("index", "d", "--json", expect=1).json["rejects"]
    assert reject["reason"].startswith("record 2 at offset 40")
    assert [path.name for path in (tmp_path / "d").glob("*.npz")] == ["good.index.npz"]
    summary = cli("index", "d", "--max_rejects=1", "--json").json
    with open(summary["rejects_file"]) as file:
        assert json.load(file) == reject


def test_a_stale_index_of_another_tool_needs_overwrite(cli, tmp_path):
    write_records(tmp_path / "a.tfrecords", random_payloads(9))
    np.savez(tmp_path / "a.index.npz", [[0, 20]])
    assert "--overwrite" in cli("index", "a.tfrecords", expect=1).err
    cli("index", "a.tfrecords", "--overwrite")
    assert len(np.load(tmp_path / "a.index.npz")["arr_0"]) == 9


def test_collisions_and_plans_write_nothing(cli, tmp_path):
    for folder in "ab":
        write_records(tmp_path / folder / "x.tfrecords", random_payloads(9))
    before = snapshot(tmp_path)
    assert "share the index" in cli("index", "a", "b", "--output_dir=o", expect=1).err
    assert cli("index", "a", "b", "--plan", "--json").json["records"] == 18
    assert "nothing to index" in cli("index", "nowhere", expect=1).err
    assert snapshot(tmp_path) == before


@pytest.mark.slow
@needs_real_data
def test_files_of_seven_other_tools(cli, tmp_path, caplog):
    folder = shutil.copytree(REAL_DATA / "records", tmp_path / "records")
    expected = json.loads((folder / "expected.json").read_text())
    cli("index", folder, "--output_dir=indexes")
    for name, facts in expected.items():
        for index_dir in (None, tmp_path / "indexes"):
            reader = RecordReader(folder / name, index_dir=index_dir)
            backwards = [reader[number] for number in reversed(range(facts["count"]))]
            assert list(reader) == backwards[::-1]
            assert hashlib.sha256(b"".join(reader)).hexdigest() == facts["sha256"]
    ours, theirs = (np.load(each / "demo.v1.index.npz") for each in (tmp_path / "indexes", folder))
    assert all(np.array_equal(ours[key], theirs[key]) for key in theirs)
    assert "does not fit" not in caplog.text
