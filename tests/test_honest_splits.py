"""With no flag given, nothing leaks between splits, and splits that were asked for exist."""

import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from recordmill import storage
from recordmill.dataset.layout import Destination
from recordmill.formats.files import stat_input
from recordmill.inputs import known_digests
from recordmill.inputs.input import Input
from recordmill.inputs.known_digests import KnownDigests
from recordmill.inputs.splits import twins
from recordmill.jobs.tiles.demo import write_slide
from tests.test_splits import RATIOS, Cohort, patients, write_table

BY_PATIENT = r"--group_by=p\d+"


@pytest.fixture(params=["pairs", "build"])
def cohort(request, cli):
    return Cohort(request.param, cli)


@pytest.fixture
def built(cli):
    """For what is the same in every job."""
    return Cohort("build", cli)


def copy_image(source, target):
    """The masks go on to differ."""
    shutil.copy(f"in/{source}.img", f"in/{target}.img")


def test_copies_share_a_split_and_the_ratios_hold(cohort):
    cohort.add(*(names := patients(range(10))))
    for source, target in zip(names[::2], names[1::2], strict=True):
        copy_image(source, target)
    cohort.run(*RATIOS)
    splits = cohort.splits()
    assert [splits[name] for name in names[::2]] == [splits[name] for name in names[1::2]]
    assert Counter(splits.values()) == {"train": 12, "val": 4, "test": 4}


def test_copies_and_links_join_their_groups(built):
    built.add(*patients(range(10)))
    built.run(*RATIOS, BY_PATIENT)
    one, other, third = {split: name for name, split in built.splits().items()}.values()
    copy_image(one, other)
    Path(f"in/{third}.img").unlink()
    os.symlink(Path(f"in/{one}.img").resolve(), f"in/{third}.img")
    refusal = built.run(*RATIOS, BY_PATIENT, expect=1)
    assert refusal["code"] == "split_conflict"
    assert all(name in refusal["error"] for name in (one, other, third, "--duplicates drop"))
    built.run(*RATIOS, BY_PATIENT, "--duplicates=drop")
    assert [split for name, split in built.splits().items() if name in (one, other, third)] == [
        "train"
    ]
    built.run(*RATIOS, BY_PATIENT, "--split_mode=exact")
    splits = built.splits()
    assert splits[one] == splits[other] == splits[third]
    assert len({(name.partition("/")[0], split) for name, split in splits.items()}) == 10


def test_given_splits_that_part_copies(cohort):
    cohort.add("train/a", "train/b", "val/c", "test/d", "test/e")
    copy_image("train/a", "test/d")
    for flags in [], ["--plan"], ["--folds=2"]:
        error = cohort.run("--split_by=^[^/]+", *flags, expect=1)["error"]
        assert all(text in error for text in ("train/a.img", "test/d.img", "--duplicates drop"))
    summary = cohort.run("--split_by=^[^/]+", "--duplicates=drop")
    assert (summary["inputs"], summary["rejects"]) == (4, [])
    assert sorted(cohort.splits()) == ["test/e", "train/a", "train/b", "val/c"]
    assert cohort.run("--split_by=^[^/]+", "--duplicates=drop")["status"] == "up to date"
    cohort.run("--split_by=^[^/]+", "--duplicates=ignore")
    assert cohort.splits()["test/d"] == "test"


def test_copies_of_a_slide(cli):
    for seed, name in enumerate(["train/a", "test/b"]):
        Path("in", name).parent.mkdir(parents=True)
        write_slide(Path(f"in/{name}.tif"), 300, 300, seed=seed)
    shutil.copy("in/train/a.tif", "in/test/c.tif")
    command = "tiles", "--slides=in", "--tile_px=32", "--tile_um=16", "--output_dir=out", "--json"
    command += ("--split_by=^[^/]+",)
    assert "a.tif in train and c.tif in test" in cli(*command, expect=1).json["error"]
    cli(*command, "--duplicates=drop")
    assert sorted(path.stem for path in Path("out").glob("*.tfrecords")) == ["a", "b"]
    Path("in/test/b.tif").write_bytes(b"no slide")
    for plan in ["--plan"], []:
        refusal = cli(*command, "--duplicates=drop", "--max_rejects=1", *plan, expect=1).json
        assert refusal["code"] == "one_split"


def test_a_blank_image_in_every_group(built):
    built.add(*(names := patients(range(10))))
    for name in names[2::2]:
        copy_image(names[0], name)
    assert "--duplicates drop" in built.run(*RATIOS, BY_PATIENT, expect=1)["error"]
    built.run(*RATIOS, BY_PATIENT, "--duplicates=drop")
    assert Counter(built.splits().values()) == {"train": 12, "val": 2, "test": 2}


@pytest.mark.parametrize("mode", ["keep", "stable"])
def test_a_new_copy_follows_the_old_input(mode, built):
    built.add(*(names := patients(range(6))))
    built.run(*RATIOS, f"--split_mode={mode}")
    before = built.splits()
    built.add(*(f"a/{name}" for name in names))
    for name in names:
        copy_image(name, f"a/{name}")
    built.run(*RATIOS, f"--split_mode={mode}")
    assert built.splits() == before | {f"a/{name}": split for name, split in before.items()}


def test_only_files_that_still_tie_are_read_whole(tmp_path, monkeypatch):
    data = np.random.default_rng(0).bytes(100_000)
    contents = {
        "one": data,
        "copy": data,
        "one byte off": data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
        "other": data[::-1],
        "longer": data + b"x",
        "empty": b"",
        "empty too": b"",
        "store/0": data[:9],
        "store copy/0": data[:9],
        "other store/0": data[9:18],
    }
    for name, content in contents.items():
        storage.write_bytes(str(tmp_path / name), content)
    names = [name.removesuffix("/0") for name in contents]
    inputs = [Input(name, (stat_input(str(tmp_path / name), or_folder=True),)) for name in names]
    read, sampled = set(), set()

    def watch(function, seen):
        real = getattr(storage, function)
        monkeypatch.setattr(storage, function, lambda path: seen.add(Path(path).name) or real(path))

    digest_of = known_digests.read_digest
    monkeypatch.setattr(
        known_digests, "read_digest", lambda file: read.add(Path(file.path).name) or digest_of(file)
    )
    watch("open_at_random", sampled)
    digests = KnownDigests(Destination(str(tmp_path), "job", (), (), ""), bytearray())
    sets = twins.find_twins(inputs, twins.own_files, digests)
    found = [{names[at] for at in each} for each in sets]
    assert found == [{"one", "copy"}, {"store", "store copy"}]
    assert {"other", "longer"}.isdisjoint(read)
    assert {"other", "longer"} & sampled == {"other"}


def test_one_split_compares_nothing(built, monkeypatch):
    monkeypatch.setattr(twins, "_ties", None)
    built.add("a", "b")
    copy_image("a", "b")
    built.run("--train_size=1")
    assert built.splits() == {"a": "train", "b": "train"}


def test_rows_that_all_name_one_file_are_not_copies(cli):
    Path("all.txt").write_text("abcd")
    Path("t.csv").write_text("id,file\n" + "".join(f"{at},all.txt\n" for at in range(4)))
    Path("mine.py").write_text("def convert(s):\n    yield {'id': s.name}\n")
    flags = "--samples=t.csv", "--name_column=id", "--convert=mine.py:convert", "--output_dir=out"
    splits = cli("build", *flags, "--train_size=0.5", "--plan", "--json").json["splits"]
    assert splits == {"train": {"inputs": 2}, "test": {"inputs": 2}}


@pytest.mark.parametrize(
    "spellings",
    [("P{}", "p{} "), ("{:03}", "{}"), ("{}", "{}.0"), ("case_{:02}", "Case {}")],
    ids=str,
)
def test_lookalike_groups_share_a_split(spellings, built):
    built.add(*(names := patients(range(20), 1)))
    write_table(names, Who=lambda at: spellings[at % 2].format(at // 2))
    built.run(*RATIOS, "--samples=t.csv", "--group_column=Who")
    splits = built.splits()
    assert [splits[name] for name in names[::2]] == [splits[name] for name in names[1::2]]


def test_given_splits_that_part_lookalike_groups(built):
    built.add(*(names := patients(range(2))))
    write_table(names, Who=["007", "7"].__getitem__, Set=["train", "test"].__getitem__)
    flags = "--samples=t.csv", "--group_column=Who", "--split_column=Set"
    assert "'007' in train, '7' in test" in built.run(*flags, expect=1)["error"]
    built.run(*flags, "--literal_cells=007")
    assert Counter(built.splits().values()) == {"train": 2, "test": 2}


def test_large_ids_are_groups_of_their_own(built):
    built.add(*(names := patients(range(2))))
    write_table(names, Who=lambda at: 2**53 + at)
    built.run("--train_size=0.5", "--samples=t.csv", "--group_column=Who")
    assert Counter(built.splits().values()) == {"train": 2, "test": 2}


def test_a_match_of_no_text_is_no_group(built):
    built.add("p1/a", "p2/b", "c", "d")
    rejects = built.run(*RATIOS, r"--group_by=^(p\d+)?", expect=1)["rejects"]
    assert [Path(each["path"]).stem for each in rejects] == ["c", "d"]


@pytest.mark.parametrize(
    ("names", "flags", "why"),
    [
        (["a"], RATIOS, "a.img is the only input"),
        (["a"], ["--folds=3"], "a.img is the only input"),
        (["p1/a", "p1/b", "p1/c"], [*RATIOS, BY_PATIENT], "all 3 inputs are in the group 'p1'"),
        (["train/a", "train/b"], ["--split_by=^[^/]+"], "--split_by puts no input elsewhere"),
        (["train/a", "test/b"], ["--split_by=^[^/]+", "--folds=2"], "only fold0 and test"),
        (["a", "b"], ["--train_size=0.99", "--validation_size=0", "--split_mode=stable"], "hash"),
    ],
)
def test_one_split_is_refused(names, flags, why, cohort):
    cohort.add(*names)
    for plan in [], ["--plan"]:
        refusal = cohort.run(*flags, *plan, expect=1)
        assert (refusal["code"], why in refusal["error"]) == ("one_split", True)
    assert not cohort.splits()


@pytest.mark.parametrize("flags", [[], ["--no-shuffle", BY_PATIENT]])
def test_rounding_leaves_an_input_for_a_second_split(flags, built):
    built.add(*patients(range(3), 1))
    built.run("--train_size=0.9", "--validation_size=0.1", *flags)
    assert Counter(built.splits().values()) == {"train": 2, "val": 1}


def test_rejects_that_leave_one_split(cli):
    cohort = Cohort("pairs", cli)
    cohort.add("train/a", "train/b", "test/c")
    Path("in/test/c.img").write_bytes(b"no image")
    refusal = cohort.run("--split_by=^[^/]+", "--max_rejects=1", expect=1)
    assert (refusal["code"], len(refusal["rejects"])) == ("one_split", 1)
    assert not cohort.splits()


@pytest.mark.parametrize(("in_test", "flags"), [("return", []), ("1 / 0", ["--plan"])])
def test_a_converter_that_leaves_one_split(in_test, flags, built):
    built.add("train/a", "train/b", "test/c")
    Path("mine.py").write_text(
        f"def convert(s):\n    if 'test/' in s.name:\n        {in_test}\n    yield {{'x': 1}}\n"
    )
    refusal = built.run("--split_by=^[^/]+", "--max_rejects=1", *flags, expect=1)
    assert refusal["code"] == "one_split"
