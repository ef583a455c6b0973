"""Rows have their own splits, and a container that changes costs only its changed rows."""

import csv
import io
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from recordmill import RecordmillError
from recordmill.dataset.history import find_dataset
from recordmill.dataset.withdrawal import withdraw
from recordmill.engine import kept_shards
from tests import test_rows
from tests.helpers import data_files, flip, run_process
from tests.test_rows import RATIOS, records

build = test_rows.build
SPLITS = "train", "val", "test"


def table(count, start=0):
    numbers = np.arange(start, start + count)
    return pd.DataFrame(
        {
            "uid": numbers,
            "patient": [f"p{at // 4}" for at in numbers],
            "kind": np.where(numbers // 4 % 5, "common", "rare"),
            "wave": [np.random.default_rng(at).random(10) for at in numbers],
        }
    )


def splits(folder="out", by="uid", **options):
    return {each[by]: split for split in SPLITS for each in records(folder, split=split, **options)}


def shards(folder):
    return {path.name: path.read_bytes() for path in data_files(folder)}


def changes(summary):
    return {name: count for name, count in summary["changes"].items() if count}


def test_the_containers_columns_group_and_stratify(build):
    table(200).to_parquet("t.parquet")
    flags = "--group_column", "patient", "--stratify_column", "kind", *RATIOS
    planned, summary = build("t.parquet", *flags, "--plan"), build("t.parquet", *flags)
    assert summary["details"]["tables"]["classes per split"] == [
        {"id": 0, "class": "common", "train": 96, "val": 32, "test": 32},
        {"id": 1, "class": "rare", "train": 24, "val": 8, "test": 8},
    ]
    assert planned["splits"]["val"]["inputs"] == 40
    assert len({(uid // 4, split) for uid, split in splits().items()}) == 50
    train = records(split="train")
    assert all(each["kind/id"] == (each["kind"] == "rare") for each in train)
    assert abs(np.corrcoef([each["uid"] for each in train], range(120))[0, 1]) < 0.3
    assert build("t.parquet", *flags)["status"] == "up to date"


def test_given_splits_folds_and_a_samples_table(build):
    table(24).to_parquet("t.parquet")
    lines = [f"{uid};{'Test' if uid < 6 else 'train'};s{uid % 2}\n" for uid in range(1, 24)]
    Path("s.csv").write_text("id;part;site\n" + "".join(lines))
    flags = "--samples", "s.csv", "--name_column", "uid", "--split_column", "part"
    summary = build("t.parquet", *flags, "--folds", 3, "--keep_columns", "site", "--max_rejects", 1)
    assert summary["rejects"][0]["reason"].endswith("s.csv has no row for it.")
    assert sorted(each["uid"] for each in records(split="test")) == [1, 2, 3, 4, 5]
    assert [len(records(folds=fold)) for fold in range(3)] == [6, 6, 6]
    assert all(each["site"] == f"s{each['uid'] % 2}" for each in records())


def test_files_named_for_splits_give_them(build):
    table(20).to_parquet("train-00000-of-00001.parquet")
    table(5, 20).to_parquet("test-00000-of-00001.parquet")
    build("*.parquet", "--train_size", 0.75, "--validation_size", 0.25)
    assert Counter(splits().values()) == {"train": 15, "val": 5, "test": 5}
    assert {splits()[uid] for uid in range(20, 25)} == {"test"}


def test_a_copy_joins_groups_and_a_coincidence_does_not(build):
    frame = table(80)
    frame["wave"] = [frame["wave"][at % 40] for at in range(80)]
    frame[["uid", "patient", "wave"]].to_parquet("t.parquet")
    build("t.parquet", "--name_column", "uid", "--group_column", "patient", *RATIOS)
    assert all(splits()[uid] == splits()[uid + 40] for uid in range(0, 40, 4))
    frame[["patient", "kind"]].to_parquet("few.parquet")
    summary = build("few.parquet", "--group_column", "patient", *RATIOS, out="few")
    assert summary["splits"]["val"]["inputs"] == 16


@pytest.mark.slow
@pytest.mark.parametrize("naming", [(), ("--name_column", "uid")])
def test_a_rewritten_file_costs_its_new_and_changed_rows(build, cli, monkeypatch, naming):
    monkeypatch.setattr(kept_shards, "SMALL_SHARD_BYTES", 0)
    table(100).to_parquet("t.parquet")
    build("t.parquet", *naming, *RATIOS)
    first, before = shards("out"), splits()

    pd.concat([table(10, 100), table(100)[::-1]], ignore_index=True).to_parquet("t.parquet")
    assert changes(build("t.parquet", *naming, *RATIOS)) == {"new": 10, "reused": 100}
    assert set(first.values()) < set(shards("out").values())
    assert splits().items() > before.items()
    assert len(cli("diff", "out", 1, 2, "--json").json["added"]) == 10
    listed = list(csv.DictReader(io.StringIO(cli("inputs", "out").out)))
    for row in listed[::9]:
        uid = records(f"out/{row['file']}")[int(row["first_record"])]["uid"]
        assert row["name"] == (
            str(uid) if naming else f"t.parquet#{uid - 100 if uid >= 100 else 109 - uid}"
        )

    frame, before = pd.read_parquet("t.parquet"), splits()
    frame.loc[20, "kind"] = "other"
    frame[:-2].to_parquet("t.parquet")
    summary = build("t.parquet", *naming, *RATIOS)
    assert changes(summary) == {"changed": 1, "gone": 2, "reused": 107}
    assert splits().items() < before.items()
    assert {each["uid"]: each["kind"] for each in records()} == dict(
        zip(frame["uid"][:-2], frame["kind"][:-2], strict=True)
    )
    difference = cli("diff", "out", 2, 3, "--json").json
    assert difference["changed"] == ["89" if naming else "t.parquet#20"]
    assert (len(difference["removed"]), difference["added"]) == (2, [])

    cli("checkout", "out", 1)
    frame.to_parquet("t.parquet")
    build("t.parquet", *naming, *RATIOS)
    assert splits() == before
    cli("verify", "out")


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [("--shards", 3), ("--shard_size", "10kB", "--compression", "gzip", "--compact")]
)
def test_an_update_and_two_workers_give_a_fresh_builds_bytes(build, layout):
    flags = *layout, "--split_mode", "stable", *RATIOS
    table(150).to_parquet("t.parquet")
    build("t.parquet", *flags)
    table(170).to_parquet("t.parquet", row_group_size=20)
    assert build("t.parquet", *flags)["changes"]["reused"] == 150
    words = "build", "--rows", "--inputs", "t.parquet", "--output_dir", "fresh", "--threads", 2
    run_process(*words, *flags)
    assert shards("out") == shards("fresh")


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", ["true", "records"])
def test_a_function_sees_only_new_rows_and_those_whose_name_it_used(build, cli, shuffle):
    Path("mine.py").write_text(
        "def convert(row):\n"
        "    name = row.name if row['uid'] == 3 else ''\n"
        "    return [{'uid': row['uid'], 'at': at, 'name': name} for at in range(row['uid'] % 4)]\n"
    )
    flags = "--convert", "mine.py:convert", "--shuffle", shuffle, "--shards", 2, *RATIOS
    table(40).to_parquet("t.parquet")
    build("t.parquet", *flags)
    pd.concat([table(4, 40), table(40)], ignore_index=True).to_parquet("t.parquet")
    assert changes(build("t.parquet", *flags)) == {"new": 4, "reused": 39}
    found = [(each["uid"], each["at"]) for each in records()]
    assert sorted(found) == [(uid, at) for uid in range(44) for at in range(uid % 4)]
    assert (found[found.index((7, 0)) :][:3] == [(7, 0), (7, 1), (7, 2)]) == (shuffle == "true")
    assert {each["name"] for each in records()} == {"", "t.parquet#7"}

    cli("prune", "out", "--input", "t.parquet#11")
    for version, count in (1, 40), (2, 44):
        uids = {each["uid"] for each in records(version=version)}
        assert uids == {uid for uid in range(count) if uid % 4} - {7}
    cli("verify", "out")


def test_the_guards_count_rows(build):
    flags = "--group_column", "patient", *RATIOS
    table(100).to_parquet("t.parquet")
    build("t.parquet", *flags)
    table(40).to_parquet("t.parquet")
    assert "60 of the dataset's 100 records" in build("t.parquet", *flags, expect=1)
    frame, uid = table(100), records(split="test")[0]["uid"]
    frame.loc[uid, "kind"] = "other"
    frame.to_parquet("t.parquet")
    message = build("t.parquet", *flags, "--freeze", "test", expect=1)
    assert f"t.parquet#{uid} in test has changed" in message
    table(140).to_parquet("t.parquet")
    assert build("t.parquet", *flags, "--freeze", "test")["splits"]["test"]["inputs"] == 20


def test_damaged_shards_are_made_again_and_a_lost_table_is_no_new_draw(build):
    table(50).to_parquet("t.parquet")
    build("t.parquet", *RATIOS)
    before, shard = splits(), Path("out/train-00000-of-00001")
    shard.chmod(0o644)
    flip(shard, 100)
    assert changes(build("t.parquet", *RATIOS)) == {"reused": 20}
    assert splits() == before
    lines = Path("out/.recordmill/val-00000-of-00001.rows.parquet")
    assert set(pd.read_parquet(lines)["row"]) == {uid for uid in before if before[uid] == "val"}
    lines.chmod(0o644)
    lines.write_bytes(b"")
    assert "splits cannot be kept" in build("t.parquet", *RATIOS, expect=1)


def test_a_column_of_numbers_stays_one(build):
    Path("t.csv").write_text("x\n1\n2\n3\n")
    build("t.csv")
    Path("t.csv").write_text("x\n1\n2\n3\n4 kg\n")
    assert "its x is '4 kg'" in build("t.csv", expect=1)


def test_a_failed_run_keeps_its_finished_tasks(build):
    Path("mine.py").write_text("def convert(row):\n    return {'y': 100 // row['x']}\n")
    pd.DataFrame({"x": range(12)}).to_csv("t.csv", index=False)
    assert "t.csv, row 0" in build("t.csv", "--convert", "mine.py:convert", expect=1)
    pd.DataFrame({"x": [50, *range(1, 12)]}).to_csv("t.csv", index=False)
    assert build("t.csv", "--convert", "mine.py:convert")["changes"]["reused"] == 11
    assert sorted(each["y"] for each in records()) == sorted([2, *(100 // x for x in range(1, 12))])


def test_repack_splits_rows_by_their_groups(build, cli):
    table(80).to_parquet("t.parquet")
    build("t.parquet", "--group_column", "patient")
    cli("repack", "out", "--output", "again/all", *RATIOS, "--direct_num_workers", 1)
    assert len({(uid // 4, split) for uid, split in splits("again").items()}) == 20


def test_a_row_that_takes_anothers_number_goes_with_its_own_group(build):
    flags, rows = ("--group_column", "patient", *RATIOS), table(80)
    rows.to_parquet("t.parquet")
    build("t.parquet", *flags)
    before = splits(by="patient")
    held_out = next(patient for patient, split in before.items() if split == "test")
    at = next(at for at in range(80) if before[rows.patient[at]] == "train")
    rows.loc[at, ["uid", "patient"]] = 1000, held_out
    rows.to_parquet("t.parquet")
    build("t.parquet", *flags)
    assert splits()[1000] == "test"
    assert splits(by="patient") == before


def test_withdrawal_does_not_guess_by_a_rows_number(build, cli):
    rows = table(8)
    rows.to_parquet("t.parquet")
    build("t.parquet")
    rows.loc[3, ["uid", "patient"]] = 1000, "another"
    rows.to_parquet("t.parquet")
    build("t.parquet")
    with pytest.raises(RecordmillError, match="only its number says"):
        withdraw(find_dataset("out"), "t.parquet#3", lambda *_: ())
    assert len(records(version=1)) == len(records(version=2)) == 8
