"""What every job promises about its output: commit, manifest, rejects, and others' files."""

import json
import os

import numpy as np
import pytest

import recordmill
from recordmill import storage
from recordmill.engine import chunks
from recordmill.engine.shuffle import Group
from tests.helpers import (
    changed,
    coordinates_command,
    data_files,
    published,
    read_payloads,
    save_volume,
    snapshot,
)


def names(folder):
    return [file.name for file in data_files(folder)]


def test_a_rerun_is_up_to_date_until_something_changes(cli, tmp_path):
    command = coordinates_command(tmp_path, "--json")
    assert cli(*command).json["status"] == "done"
    before = snapshot(tmp_path)
    assert (
        cli(*command, "--max_rejects", 3, "--direct_num_workers", 2).json["status"] == "up to date"
    )
    assert "up to date" in cli(*command[:-1]).out
    assert snapshot(tmp_path) == before

    os.utime(tmp_path / "volume.h5", (1, 1))
    assert cli(*command).json["status"] == "up to date"
    assert cli(*command, "--force").json["status"] == "done"
    for change in (
        lambda: os.truncate(tmp_path / "out/coords.gz", 10),
        lambda: os.remove(tmp_path / "out/coords.gz"),
        lambda: command.append("--seed=1"),
    ):
        change()
        assert [cli(*command).json["status"] for _ in range(2)] == ["done", "up to date"]


def test_another_shard_count_leaves_nothing_stale(cli, tmp_path):
    cli(*coordinates_command(tmp_path, output="out/coords_val.gz"))
    for flags in ([], ["--shards", 3], ["--shards", "auto"], ["--shards", 2]):
        cli(*coordinates_command(tmp_path, *flags))
    shards = ["coords-00000-of-00002.gz", "coords-00001-of-00002.gz", "coords_val.gz"]
    own = [f"{name}.blocks.npy" for name in shards]
    own += [
        f"coords{end}.gz.{kind}"
        for end in ("", "_val")
        for kind in ("manifest.json", "catalogue.jsonl.gz", "digests")
    ]
    assert set(published(tmp_path / "out")) == {*shards, *(f".recordmill/{name}" for name in own)}


@pytest.mark.parametrize("foreign", ["coords-00000-of-00002.gz", "coords-00004-of-00009.gz"])
def test_foreign_files_need_overwrite(foreign, cli, tmp_path):
    (tmp_path / "out").mkdir()
    for name in (foreign, "notes.txt"):
        (tmp_path / "out" / name).write_text("mine")
    command = coordinates_command(tmp_path, "--shards", 2)
    for mode in ([], ["--plan"]):
        error = cli(*command, *mode, expect=1).err
        assert foreign in error
        assert "--overwrite" in error
    assert (tmp_path / "out" / foreign).read_text() == "mine"
    cli(*command, "--overwrite")
    assert names(tmp_path / "out") == [
        "coords-00000-of-00002.gz",
        "coords-00001-of-00002.gz",
        "notes.txt",
    ]


def test_a_foreign_shard_that_arrives_later_is_not_up_to_date(cli, tmp_path):
    command = coordinates_command(tmp_path, "--shards", 2)
    cli(*command)
    (tmp_path / "out/coords-00004-of-00009.gz").write_text("mine")
    assert "--overwrite" in cli(*command, expect=1).err
    cli(*command, "--overwrite")
    assert len(names(tmp_path / "out")) == 2


def test_an_input_is_never_the_output(cli, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    command = coordinates_command(tmp_path, "--overwrite", output="link/volume.h5")
    assert "is an input" in cli(*command, expect=2).err


def test_a_folder_in_the_outputs_place(cli, tmp_path):
    (tmp_path / "out").mkdir()
    assert "is a folder" in cli(*coordinates_command(tmp_path, output="out"), expect=1).err
    assert not snapshot(tmp_path / ".recordmill")


def test_rejects_fail_together_or_are_listed(cli, tmp_path):
    good = save_volume("a.h5", np.zeros((2, 2, 2), np.uint8))
    raw = save_volume("raw.h5", np.full((2, 2, 2), 999))
    command = [
        *("coordinates", "--partition_volumes", f"a:{good},b:gone.h5:af,c:a.h5:x,d:{raw}"),
        *("--coordinate_output", "c.gz", "--margin", "0,0,0", "--json"),
    ]
    cheap = cli(*command, expect=1).json
    assert (cheap["status"], [reject["path"][0] for reject in cheap["rejects"]]) == (
        "failed",
        ["b", "c"],
    )
    assert len(cli(*command, "--max_rejects", 2, expect=1).json["rejects"]) == 3
    assert not (tmp_path / "c.gz").exists()

    summary = cli(*command, "--max_rejects", "all").json
    with open(summary["rejects_file"]) as file:
        listed = [json.loads(line) for line in file]
    assert listed == summary["rejects"]
    assert [set(reject) for reject in listed] == [{"path", "reason", "remedy"}] * 3
    assert len(read_payloads(["c.gz"])) == 8
    assert len(cli(*command, "--max_rejects", 2, expect=1).json["rejects"]) == 3

    cli(*changed(*command, "--partition_volumes", f"a:{good}"))
    assert not os.path.exists(summary["rejects_file"])


def test_no_usable_input_fails_whatever_is_allowed(cli):
    command = ["coordinates", "--partition_volumes", "a:gone.h5:af", "--coordinate_output", "c"]
    assert (
        "No input is usable" in cli(*command, "--margin=0,0,0", "--max_rejects=all", expect=1).err
    )


@pytest.fixture
def earlier_dataset(cli, tmp_path):
    cli(*coordinates_command(tmp_path, "--shards", 3))
    return published(tmp_path / "out")


@pytest.mark.parametrize("shards", [2, "auto"])
def test_a_lost_record_stops_the_commit(shards, earlier_dataset, cli, tmp_path, monkeypatch):
    read = Group.read
    monkeypatch.setattr(Group, "read", lambda group, run: read(group, run)[:-4])
    error = cli(*coordinates_command(tmp_path, "--shards", shards), expect=1).err
    assert "The counts do not agree" in error
    assert published(tmp_path / "out") == earlier_dataset
    assert not list(tmp_path.rglob("*.staging"))


def test_a_chunk_that_rots_stops_the_run(earlier_dataset, cli, tmp_path, monkeypatch):
    def write_and_flip(*arguments):
        written = chunks.write_chunks(*arguments)
        with open(written[0].path, "r+b") as file:
            file.write(b"\xff")
        return written

    monkeypatch.setattr("recordmill.engine.convert.write_chunks", write_and_flip)
    assert "changed after it was written" in cli(*coordinates_command(tmp_path), expect=1).err
    assert published(tmp_path / "out") == earlier_dataset


@pytest.mark.parametrize("links", [0, 3, 5, 6, 9])
def test_a_publishing_cut_short_is_mended(links, earlier_dataset, cli, tmp_path, monkeypatch):
    link, allowed = storage.link, iter(range(links))

    def link_until_stopped(source, target):
        if next(allowed, None) is None:
            raise OSError(5, "Input/output error")
        link(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "link", link_until_stopped)
        cli(*coordinates_command(tmp_path, "--shards", 2), expect=1)
    journal = tmp_path / "out/.recordmill/coords.gz.publishing.json"
    assert journal.exists() or published(tmp_path / "out") == earlier_dataset

    cli(*coordinates_command(tmp_path, "--shards", 3))
    mended = published(tmp_path / "out")
    assert mended.keys() == earlier_dataset.keys()
    assert all(
        mended[name] == data for name, data in earlier_dataset.items() if "manifest" not in name
    )


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:40], "is damaged"),
        (
            lambda text: text.replace('"format_version": 3', '"format_version": 99'),
            "newer recordmill",
        ),
        (lambda text: text.replace("coords-00000-of-00003.gz", "../volume.h5"), "is damaged"),
    ],
)
def test_an_unreadable_manifest_is_not_trusted(edit, message, earlier_dataset, cli, tmp_path):
    manifest = tmp_path / "out/.recordmill/coords.gz.manifest.json"
    manifest.write_text(edit(manifest.read_text()))
    assert message in cli(*coordinates_command(tmp_path), expect=1).err
    assert (tmp_path / "volume.h5").exists()


def test_the_python_api(tmp_path):
    volume = save_volume(tmp_path / "v.h5", np.zeros((2, 3, 4), np.uint8))
    config = recordmill.CoordinatesConfig(
        partition_volumes=[f"v:{volume}"], coordinate_output=tmp_path / "c.gz", margin=(0, 0, 0)
    )
    reports = []
    assert recordmill.plan(config).records == 24
    assert recordmill.run(config, progress=lambda *report: reports.append(report)).records == 24
    assert ("Writing", 24, 24, "records") in reports
    with pytest.raises(recordmill.UsageError, match="Did you mean --runner"):
        recordmill.run(config, ["--runer=DirectRunner"])
    assert all(getattr(recordmill, name) for name in recordmill.__all__)
