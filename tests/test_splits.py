"""Splits that users control: kept, frozen, from a table or the path, stratified, and in folds."""

import csv
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import recordmill
from recordmill.inputs.splits.assignment import by_shortage
from tests.helpers import ROOT, flip, read_payloads, save_image, snapshot

RATIOS = "--train_size=0.6", "--validation_size=0.2"
EXACT = "--split_mode=exact"
CONVERT = "def convert(sample):\n    yield {'name': sample.name}\n"


class Cohort:
    """Inputs named pPATIENT/NUMBER, for either job."""

    def __init__(self, job, cli):
        self.job, self.cli = job, cli
        Path("mine.py").write_text(CONVERT)

    def add(self, *names):
        for name in names:
            pixels = np.random.default_rng(list(name.encode())).integers(0, 256, (4, 4), np.uint8)
            for end in (".png", "_mask.png"):
                save_image(Path(f"in/{name}{end}"), pixels)
            Path(f"in/{name}.png").rename(f"in/{name}.img")

    def run(self, *flags, expect=0):
        own = {
            "pairs": ["--image_dir=in", "--image_suffix=.img", "--mask_suffix=_mask.png"],
            "build": ["--inputs=in/**/*.img", "--convert=mine.py:convert"],
        }
        flags = *own[self.job], "--output_dir=out", "--shards=1", "--threads=1", *flags, "--json"
        return self.cli(self.job, *flags, expect=expect).json

    def splits(self):
        """From the records themselves."""
        return {
            (record.get("name") or record["image_filename"]).removesuffix(
                ".img"
            ): file.name.partition("-")[0]
            for file in Path("out").glob("*-of-*")
            for record in recordmill.RecordReader(file, decode="schema")
        }


@pytest.fixture(params=["pairs", "build"])
def cohort(request, cli):
    return Cohort(request.param, cli)


def patients(numbers, each=2):
    return [f"p{number}/{number}_{at}" for number in numbers for at in range(each)]


def write_table(names, delimiter=",", **columns):
    with open("t.csv", "w", newline="", encoding="utf-8-sig") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerows([["The cohort"], [], ["File", *columns]])
        for name in names:
            writer.writerow(
                [
                    name.partition("/")[2],
                    *(cell(int(name[1:].partition("/")[0])) for cell in columns.values()),
                ]
            )


@pytest.mark.slow
def test_keep_moves_nothing_and_fills_what_is_short(cohort):
    cohort.add(*patients(range(10)))
    flags = *RATIOS, r"--group_by=p\d+"
    cohort.run(*flags)
    before = cohort.splits()
    cohort.add(*patients(range(10, 20)), "p3/late")
    planned = cohort.run(*flags, "--plan", EXACT)
    assert planned["changes"]["moved"]
    summary = cohort.run(*flags)
    after = cohort.splits()
    assert (summary["changes"]["moved"], after["p3/late"]) == (0, before["p3/3_0"])
    assert before.items() <= after.items()
    assert [row["groups"] for row in summary["details"]["tables"]["splits"]] == [12, 4, 4]
    # Those that were away come back to where they were.
    away = [name.partition("/")[0] for name in patients(range(20), 1) if after[name] == "test"]
    for folder in away:
        Path("in", folder).rename(folder)
    cohort.run(*flags)
    cohort.add(*patients(range(20, 26)))
    cohort.run(*flags)
    for folder in away:
        Path(folder).rename(f"in/{folder}")
    cohort.run(*flags)
    assert after.items() <= cohort.splits().items()


def test_other_ways_to_split_are_refused_once_there_are_splits(cli):
    built = Cohort("build", cli)
    built.add(*patients(range(10)))
    built.run("--train_size=1")
    built.run(*RATIOS, "--freeze=test")
    before = built.splits()
    assert Counter(before.values()) == {"train": 12, "val": 4, "test": 4}
    for flags in (
        ["--train_size=1"],
        ["--train_size=0.7", "--validation_size=0.2"],
        [*RATIOS, "--seed=1"],
        [*RATIOS, "--folds=2"],
        [*RATIOS, r"--group_by=p\d+"],
    ):
        assert "--split_mode exact" in built.run(*flags, expect=2)["error"]
    assert built.splits() == before
    assert built.run(*RATIOS, "--seed=1", EXACT)["changes"]["moved"]
    assert built.run(*RATIOS, "--seed=1")["status"] == "up to date"


def test_renamed_inputs_keep_their_splits(cohort):
    cohort.add(*(names := patients(range(10), 1)))
    cohort.run(*RATIOS)
    before = cohort.splits()
    # Each takes the name of the next, and the last a new one.
    new_names = dict(zip(names, [*names[1:], "p0/last"], strict=True))
    for name in reversed(names):
        for end in ".img", "_mask.png":
            Path(f"in/{name}{end}").rename(f"in/{new_names[name]}{end}")
    cohort.run(*RATIOS)
    assert cohort.splits() == {new_names[name]: split for name, split in before.items()}
    Path("in").rename("all")
    Path("in").mkdir()
    Path("all").rename("in/all")
    cohort.run(*RATIOS)
    assert cohort.splits() == {f"all/{new_names[name]}": split for name, split in before.items()}


@pytest.mark.parametrize("shuffle", ["--shuffle=true", "--shuffle=records"])
def test_a_frozen_split_guards_its_records_against_the_converter(shuffle, cli):
    built = Cohort("build", cli)
    built.add(*patients(range(5)))
    flags = *RATIOS, "--freeze=test", shuffle
    built.run(*flags)
    Path("mine.py").write_text(CONVERT.replace("sample.name", "str(sample.name)"))
    assert built.run(*flags)["status"] == "done"
    Path("mine.py").write_text(CONVERT.replace("sample.name", "sample.name.upper()"))
    assert built.run(*flags, expect=1)["code"] == "frozen_split"


def test_a_frozen_split(cohort):
    cohort.add(*patients(range(10)))
    flags = *RATIOS, r"--group_by=p\d+", "--freeze=test"
    cohort.run(*flags)
    test = sorted(name for name, split in cohort.splits().items() if split == "test")
    cohort.add(*patients(range(10, 20)), late := test[0] + "late")
    assert "which is frozen" in cohort.run(*flags, expect=1)["rejects"][0]["reason"]
    Path(f"in/{late}.img").unlink()
    cohort.run(*flags)
    assert sorted(name for name, split in cohort.splits().items() if split == "test") == test
    Path(f"in/{test[0]}.img").touch()
    assert cohort.run(*flags)["status"] == "up to date"
    before = snapshot("out")
    for harm in (lambda path: path.write_bytes(path.read_bytes() + b"0"), Path.unlink):
        harm(Path(f"in/{test[0]}.img"))
        failure = cohort.run(*flags, expect=1)
        assert (failure["code"], test[0] in failure["error"]) == ("frozen_split", True)
    assert snapshot("out") == before


def remove_with_its_shard(path):
    for shard in path.parent.glob("*/shards/*"):
        if shard.samefile(path):
            shard.unlink()
    path.unlink()


@pytest.mark.slow
@pytest.mark.parametrize(
    "harm",
    [lambda path: flip(path, 200), remove_with_its_shard, lambda path: shutil.copy("other", path)],
)
def test_a_damaged_catalogue_moves_nothing_in_silence(harm, cohort):
    cohort.add(*patients(range(10)))
    catalogue = Path(f"out/.recordmill/{cohort.job}.catalogue.jsonl.gz")
    cohort.run(*RATIOS, "--seed=1")
    shutil.copy(catalogue, "other")
    cohort.run(*RATIOS, EXACT)
    before = cohort.splits()
    harm(catalogue)
    cohort.add(*patients(range(10, 14)))
    if cohort.job == "build":
        assert cohort.run(*RATIOS, "--freeze=test", expect=1)["code"] == "damaged_output"
    else:
        assert cohort.run(*RATIOS, "--freeze=test")["changes"]["reused"] == 0
    assert before.items() <= cohort.splits().items()
    cohort.run(*RATIOS, EXACT)
    cohort.cli("verify", "out")


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_an_older_format_updates_without_moving_a_split(version, cli):
    shutil.copytree(ROOT / "tests/fixtures" / version / "pairs", "out")

    def splits():
        found = (
            (file.name[:3], recordmill.RecordReader(file, decode="schema"))
            for file in Path("out").glob("*-of-*")
        )
        return {record["image_filename"]: split for split, records in found for record in records}

    before = splits()
    for shade, name in enumerate([*before, *(f"{number}.jpg" for number in range(9))]):
        for path in (name, name.replace(".jpg", "_mask.jpg")):
            save_image(Path("in", path), np.full((4, 4), 20 * shade, np.uint8))
    command = (
        "pairs",
        "--image_dir=in",
        "--output_dir=out",
        "--train_size=0.5",
        "--validation_size=0.5",
    )
    assert cli(*command, "--json").json["changes"]["new"] == 9
    assert before.items() <= splits().items()


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_groups_classes_and_columns_from_a_table(delimiter, cohort):
    import tensorflow as tf

    cohort.add(*(names := patients(range(20))))
    write_table(
        [*names, "p99/absent"],
        delimiter,
        Patient="{:03}".format,
        Grade=lambda at: "high" if at < 5 else "low",
    )
    flags = *RATIOS, "--samples=t.csv", "--group_column=patient", "--stratify_column=Grade"
    details = cohort.run(*flags, "--keep_columns=Patient,Grade")["details"]
    assert details["tables"]["classes per split"] == [
        {"id": 0, "class": "high", "train": 6, "val": 2, "test": 2},
        {"id": 1, "class": "low", "train": 18, "val": 6, "test": 6},
    ]
    assert any("'absent' on line 44" in note for note in details["notes"])
    splits = cohort.splits()
    assert len({(name.partition("/")[0], split) for name, split in splits.items()}) == 20
    record = recordmill.RecordReader("out", split="test", decode="schema")[0]
    number = int(record["Patient"])
    assert (record["Patient"], record["Grade/id"]) == (f"{number:03}", int(number >= 5))
    key = "name" if cohort.job == "build" else "image_filename"
    spec = {name: tf.io.FixedLenFeature([], tf.string) for name in (key, "Patient")}
    parsed = tf.io.parse_example(read_payloads(["out/test-00000-of-00001"], ""), spec)
    assert parsed[key][0].numpy().startswith(b"p%d/" % int(parsed["Patient"][0].numpy()))
    cohort.cli("report", "out")
    assert "high" in Path("report.html").read_text()


@pytest.mark.slow
def test_class_numbers_stay_and_a_changed_cell_is_a_changed_input(cohort):
    def ids(*flags):
        summary = cohort.run(
            *RATIOS, "--samples=t.csv", "--stratify_column=Kind", "--keep_columns=Kind", *flags
        )
        found = {
            each["Kind"]: each["Kind/id"]
            for each in recordmill.RecordReader("out", decode="schema")
        }
        return found, summary["changes"]["changed"], " ".join(summary["details"]["notes"])

    cohort.add(*(names := patients(range(10))))
    write_table(names, Kind=lambda at: "bc"[at % 2])
    assert ids()[0] == {"b": 0, "c": 1}
    write_table(names, Kind=lambda at: "bc"[at % 2] if at else "a")
    found, changed, notes = ids()
    assert (found, changed) == ({"b": 0, "c": 1, "a": 2}, 2)
    assert "Classes are missing from splits: a from" in notes
    found, _, notes = ids("--classes=c,a", "--max_rejects=all")
    assert (found, "c was 1 and is 0" in notes) == ({"c": 0, "a": 1}, True)


def test_a_pyramids_class_numbers_stay(cli):
    def meanings(*flags):
        summary = cli(
            "pyramids",
            "--image_dir=in",
            "--folder_labels",
            "--no-shuffle",
            "--output_dir=out",
            *flags,
            "--json",
        ).json
        names = [row["meaning"] for row in summary["details"]["tables"]["labels"]]
        assert [names[at] for at in np.load("out/out-rxx.labels").argmax(1)] == sorted(
            each.name for each in Path("in").iterdir()
        )
        return names

    for folders, expected in ("bd", "bd"), ("abd", "bda"), ("acd", "bdac"):
        shutil.rmtree("in", ignore_errors=True)
        for folder in folders:
            save_image(Path(f"in/{folder}/x.png"), np.full((4, 4), 99, np.uint8))
        assert meanings() == list(expected)
    assert meanings("--classes=d,c,a,z") == list("dcaz")


def test_a_table_dictates_splits_and_what_is_amiss_is_named(cohort):
    cohort.add(*(names := patients(range(10))))
    flags = "--samples=t.csv", "--split_column=Set"
    write_table(
        names[1:],
        Set=lambda at: ["Test", "VALIDATION", "exam", "", "train"][min(at, 4)],
        Site=lambda at: at % 2,
    )
    reasons = " ".join(each["reason"] for each in cohort.run(*flags, expect=1)["rejects"])
    assert all(text in reasons for text in ("has no row for it", "is 'exam'", "is ''"))
    cohort.run(*flags, *RATIOS, "--max_rejects=3")
    splits = cohort.splits()
    assert (splits["p0/0_1"], splits["p1/1_0"], splits["p9/9_0"]) == ("test", "val", "train")
    assert {splits["p3/3_0"], splits["p3/3_1"]} <= {"val", "test"}
    failure = cohort.run(*flags, "--group_column=Site", EXACT, "--max_rejects=all", expect=1)
    assert (failure["code"], "'0' has p" in failure["error"]) == ("split_conflict", True)
    assert "Did you mean" in cohort.run("--samples=t.csv", "--split_column=Sets", expect=1)["error"]


def test_the_split_from_the_path(cohort):
    cohort.add("Training/a", "valid/b", "test/c", "test/d")
    cohort.run("--split_by=^[^/]+")
    assert cohort.splits() == {
        "Training/a": "train",
        "valid/b": "val",
        "test/c": "test",
        "test/d": "test",
    }
    cohort.run("--split_by=^[^/]+", "--folds=2", EXACT)
    assert sorted(cohort.splits().values()) == ["fold0", "fold1", "test", "test"]


def test_folds(cohort):
    cohort.add(*(names := patients(range(20))))
    write_table(names, Patient=str, Grade=lambda at: at % 2)
    flags = "--samples=t.csv", "--group_column=Patient", "--stratify_column=Grade"
    tables = cohort.run(*flags, "--folds=4", "--train_size=0.8")["details"]["tables"]
    assert [list(row.values())[2:] for row in tables["classes per split"]] == [[4] * 5] * 2
    assert sorted(cohort.splits()) == sorted(names)
    assert len(recordmill.RecordReader("out", folds=[0, 2, 3])) == 24
    with pytest.raises(recordmill.RecordmillError, match="has no split fold4"):
        recordmill.RecordReader("out", folds=[4])
    assert "--folds" in cohort.run(*flags, "--folds=3", expect=2)["error"]
    cohort.run(*flags, "--folds=2", EXACT)
    assert Counter(cohort.splits().values()) == {"fold0": 20, "fold1": 20}


def test_build_from_a_table_alone(cli):
    Path("lab").mkdir()
    Path("mine.py").write_text(
        "def convert(s):\n    yield dict(name=s.name, dose=s.row['dose'], data=s.read_bytes())\n"
    )
    Path("lab/t.csv").write_text("dose;file\n1,5;a.txt\n007;b.txt\n3;gone.txt\n")
    for name in "ab":
        Path(f"lab/{name}.txt").write_text(name)
    command = (
        "build",
        "--samples=lab/t.csv",
        "--convert=mine.py:convert",
        "--output_dir=out",
        "--no-shuffle",
        "--threads=1",
        "--json",
    )
    (reject,) = cli(*command, "--max_rejects=1").json["rejects"]
    assert (reject["path"].endswith("line 4"), "gone.txt" in reject["reason"]) == (True, True)
    assert list(recordmill.RecordReader("out", decode="schema")) == [
        {"name": "a.txt", "dose": "1,5", "data": b"a"},
        {"name": "b.txt", "dose": "007", "data": b"b"},
    ]
    Path("mine.py").write_text("def convert(s):\n    yield {'x': float(s.row['x'])}\n")
    for last in (2, 3):
        Path("lab/t.csv").write_text(f"id,x\nfirst,1\nsecond,{last}\n")
        changes = cli(*command).json["changes"]
    assert (changes["changed"], changes["reused"]) == (1, 1)
    assert [each["x"] for each in recordmill.RecordReader("out", decode="schema")] == [1, 3]


@pytest.mark.parametrize("seed", range(20))
def test_classes_and_sizes_come_near_their_shares(seed):
    chance, shares = random.Random(seed), [[0.8, 0.1, 0.1], [0.2] * 5][seed % 2]
    largest, classes = chance.choice([1, 6]), chance.choice([2, 5, 100])
    groups = [{str(chance.randrange(classes)): chance.randint(1, largest)} for _ in range(300)]
    have = [Counter() for _ in shares]
    for group, split in zip(
        groups, by_shortage(groups, [Counter() for _ in shares], shares), strict=True
    ):
        have[split].update(group)
    total = sum(have, Counter())
    for found, share in zip(have, shares, strict=True):
        assert abs(found.total() - share * total.total()) <= 3 * largest
        assert all(abs(found[name] - share * total[name]) <= 2 * largest for name in total)
