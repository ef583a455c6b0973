"""An update writes only what it must, and has a fresh build's records all the same."""

import csv
import io
import os
from pathlib import Path

import numpy as np
import pytest

from recordmill.engine import kept_shards
from tests.cases import build, proteins
from tests.helpers import data_files, flip, read_payloads, save_image
from tests.lab import Lab


def inodes(folder="out"):
    return {path.stat().st_ino for path in data_files(folder)}


def payloads(path):
    return read_payloads([str(path)], "GZIP" if path.suffix == ".gz" else "")


def records_by_split(folder):
    return sorted(
        (path.name.partition("-")[0], payload)
        for path in data_files(folder)
        for payload in payloads(path)
    )


def assert_inputs_are_placed(cli):
    """The catalogue names the right input for the first and the last record of each file."""
    for path in data_files("out"):
        records = payloads(path)
        for number in {0, len(records) - 1} if records else ():
            (row,) = csv.DictReader(io.StringIO(cli("inputs", path, f"--record={number}").out))
            assert row["name"].encode() in records[number]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--shards=auto", "--compression=gzip"],
        ["--shard_size=150kB", "--compression=gzip"],
        ["--shuffle=records"],
        ["--shuffle=records", "--shard_size=150kB", "--compression=gzip"],
    ],
    ids=" ".join,
)
def test_updates_keep_the_shards_in_which_nothing_changed(flags, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(kept_shards, "SMALL_SHARD_BYTES", 1)
    monkeypatch.setattr(kept_shards, "_SMALL_SHARE_OF_SHARD_SIZE", 0)
    lab = Lab("build", cli, tmp_path, count=12)

    def run(*more, out="out"):
        return cli(*build(lab.folder, out, "--split_mode=keep", *flags, *more, "--json")).json

    run()
    first = inodes()
    lab.add(), lab.add(), lab.add()
    run()
    assert first < inodes()

    # Only the second version's shards hold these two.
    lab.change(lab.names[-1]), lab.remove(lab.names[-2])
    assert run()["changes"]["reused"] == 13
    assert first < inodes()
    assert_inputs_are_placed(cli)

    # The first version's records are found under their shards' new numbers.
    lab.remove(lab.names[0])
    assert run()["changes"]["reused"] == 13
    assert first & inodes()
    assert first - inodes()
    assert_inputs_are_placed(cli)
    cli("verify", "out")

    updated = records_by_split("out")
    compacted = run("--compact")
    assert compacted["changes"]["reused"] == 13
    assert records_by_split("out") == updated
    converted_again = run("--force")
    assert records_by_split("out") == updated
    if "--shards=auto" not in flags:
        assert compacted["fingerprint"] == converted_again["fingerprint"]


@pytest.mark.slow
def test_identical_shards_each_keep_their_own_input(cli):
    Path("in").mkdir()
    Path("convert.py").write_text("def convert(sample):\n    yield {'data': bytes(9000)}\n")
    command = ["build", "--inputs=in/*", "--convert=convert.py:convert", "--output_dir=out"]
    for change in ("a", "b", "c", "-a", "d"):
        if change.startswith("-"):
            Path("in", change[1:]).unlink()
        else:
            Path("in", change).write_text(change)
        cli(*command, "--shard_size=10kB")
    rows = list(csv.DictReader(io.StringIO(cli("inputs", "out").out)))
    placed = {row["file"]: row["name"] for row in rows if row["file"]}
    assert sorted(placed) == [path.name for path in data_files("out")]
    assert sorted(placed.values()) == ["b", "c", "d"]


def test_nightly_updates_grow_the_last_shard_while_it_is_small(cli, tmp_path, monkeypatch):
    lab = Lab("proteins-auto", cli, tmp_path)
    lab.run()
    (first,) = data_files("out/records")
    inode, size = first.stat().st_ino, first.stat().st_size
    monkeypatch.setattr(kept_shards, "SMALL_SHARD_BYTES", size)
    for _ in range(3):
        lab.add()
        updated = lab.run()
    assert [len(payloads(path)) for path in data_files("out/records")] == [8, 3]
    assert first.stat().st_ino == inode
    fresh = cli(*proteins(lab.folder, "fresh", "--json")).json
    assert updated["dataset_id"] == fresh["dataset_id"]


def test_a_kept_shard_is_not_read_until_verify_finds_it_damaged(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(kept_shards, "SMALL_SHARD_BYTES", 1)
    lab = Lab("build", cli, tmp_path)
    command = build(lab.folder, "out", "--split_mode=keep", "--json")
    cli(*command)
    train = Path("out/train-00000-of-00001")
    os.chmod(train, 0o644)
    flip(train, train.stat().st_size // 2)
    lab.add()
    assert cli(*command).json["changes"]["reused"] == 8
    cli("verify", "out", expect=1)
    cli(*command)
    cli("verify", "out")


@pytest.mark.slow
@pytest.mark.parametrize("side", [8, 160], ids=["spilled", "placed"])
def test_the_statistics_of_patches_cover_the_kept_shards(side, cli, monkeypatch):
    monkeypatch.setattr(kept_shards, "SMALL_SHARD_BYTES", 1)
    rng = np.random.default_rng(0)
    images = [rng.integers(0, 50 * (at + 1), (2 * side, 2 * side), np.uint8) for at in range(5)]
    command = ["patches", "--image_dir=in", f"--patch_size={side},{side}", "--output_dir=out"]

    def run(count, *more):
        for at, image in enumerate(images[:count]):
            if not Path(f"in/n{at}.png").exists():
                save_image(f"in/n{at}.png", image)
        return cli(*command, *more, "--json").json

    run(3)
    first = inodes()
    updated = run(5)
    assert first < inodes()
    assert [len(payloads(path)) for path in data_files("out")] == [12, 8]
    (channel,) = updated["details"]["tables"]["channels"]
    assert (channel["mean"], channel["std"]) == pytest.approx((np.mean(images), np.std(images)))
    assert_inputs_are_placed(cli)
    records = records_by_split("out")
    assert run(5, "--force")["details"]["tables"] == updated["details"]["tables"]
    assert records_by_split("out") == records
