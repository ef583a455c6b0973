"""`repack` keeps splits and class tables, and parts no source when it draws new splits."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import recordmill
from recordmill.jobs.repack import choosing, counting, groups
from recordmill.reading.contents import Contents
from recordmill.schemas.example import encode_example
from recordmill.schemas.reading import HeedsManifests
from tests.helpers import data_files, read_payloads, save_image, write_records

NEW_SPLITS = ("--train_size=0.5", "--output=new/x")


def contents(path):
    return Contents.of([str(Path(path).absolute())], HeedsManifests())


def by_split(path):
    splits = contents(path).splits
    return {each: list(recordmill.RecordReader(path, split=each)) for each in splits}


def names(folder):
    return [each.name for each in data_files(folder)]


def splits_by(value_of, folder="new"):
    """Returns the splits that the records of each value lie in."""
    found = defaultdict(set)
    for split in ("train", "test"):
        for record in recordmill.RecordReader(folder, split=split, decode="generic"):
            found[value_of({key: values[0] for key, values in record.items()})].add(split)
    return found


def assert_whole(found):
    assert set(map(frozenset, found.values())) == {frozenset(["train"]), frozenset(["test"])}


@pytest.mark.parametrize(
    "files",
    [
        {"train": "trainset.tfrecord", "test": "testset.tfrecord"},
        {"train": "mnistTrain.tfrecord", "test": "mnistTest.tfrecord"},
        {"fold0": "fold_0.tfrecord", "fold1": "fold_1.tfrecord"},
        {"train": "blood_test_train.tfrecord", "test": "blood_test_test.tfrecord"},
        {"train": "train2017/a.tfrecord", "val": "val2017/a.tfrecord"},
    ],
)
def test_splits_are_found_as_other_tools_spell_them(files, tmp_path):
    for split, name in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_records(tmp_path / name, [split.encode()])
    assert by_split(tmp_path) == {split: [split.encode()] for split in files}


def make_pairs(cli, name, *flags, images=None):
    rng = np.random.default_rng(list((images or name).encode()))
    folder = Path(f"{images or name}-images")
    for number in range(0 if folder.exists() else 8):
        stem = f"p{number // 2}{images or name}_{number}"
        save_image(folder / f"{stem}.png", rng.integers(0, 256, (8, 8), np.uint8))
        save_image(folder / f"{stem}_mask.png", rng.choice(np.uint8([0, 100, 200]), (8, 8)))
    given = {flag.partition("=")[0] for flag in flags}
    defaults = ["--train_size=0.5", "--validation_size=0", "--shards=1"]
    cli(
        *("pairs", f"--image_dir={folder}", "--image_suffix=.png", "--mask_suffix=_mask.png"),
        *(f"--output_dir={name}", *flags),
        *(each for each in defaults if each.partition("=")[0] not in given),
    )
    return name


@pytest.mark.parametrize(
    ("dataset", "flags"),
    [
        ("pairs", ["--output=re/data@2"]),
        ("patches", ["--output=re/x.tfrecord.gz", "--shuffle"]),
        ("spectra-records", ["--output=re/train", "--shards=auto"]),
        ("facies/*/*-1r06.tfrecords", ["--output=re/x", "--shard_size=1MB"]),
    ],
)
def test_our_splits_are_kept(dataset, flags, demo, cli):
    cli("repack", demo / dataset, *flags)
    before, after = by_split(demo / dataset), by_split("re")
    assert len(before) > 1
    assert {k: sorted(e) for k, e in after.items()} == {k: sorted(e) for k, e in before.items()}
    assert len(recordmill.load("re", "test")) == len(before["test"])
    cli("verify", "re")


def test_a_cohorts_splits_are_kept(demo, cli):
    cli(
        *("tiles", "--slides", demo / "cohort/slides", "--tile_px=32", "--tile_um=32"),
        *("--samples", demo / "cohort/patients.csv", "--group_column=patient"),
        *("--folds=2", "--output_dir=tiles"),
    )
    cli("repack", "tiles", "--output=re/train@2")
    assert by_split("re") == by_split("tiles")
    assert names("re")[::2] == ["fold0-00000-of-00002", "fold1-00000-of-00002"]

    cli("repack", "re", *NEW_SPLITS)
    patients = {
        Path(row["file"]).stem: row["group"]
        for row in cli("inputs", "tiles", "--json").json["inputs"]
    }
    assert_whole(splits_by(lambda each: patients[each["slide"].decode()]))


@pytest.mark.parametrize(
    "files",
    [
        {"a_train.tfrecord": "train", "b.VAL.tfrecord": "val", "c-validation.tfrecord": "val"},
        {"test/cats/0.tfrecord": "test", "training_data/dogs/0.tfrecord": "training"},
        {"split=train/part-0.tfrecord": "train", "split=test/part-0.tfrecord": "test"},
        {f"my_eval-{e}.tfrecord-00000-of-00001": e for e in ("train", "test")},
        {
            **{f"d-{e}.tfrecord-00000-of-00001": e for e in ("train", "extra", "test2015")},
            "dataset_info.json": None,
        },
    ],
)
def test_other_tools_splits_are_kept(files, cli, monkeypatch):
    monkeypatch.setattr(counting, "RANGE_BYTES", 500)
    expected = defaultdict(list)
    for name, split in files.items():
        payloads = [f"{name} {number}".encode() for number in range(31)] if split else []
        write_records(f"in/{name}", payloads)
        if split:
            expected[split] += payloads
    cli("repack", "in", "--output=re/x@3")
    assert by_split("re") == expected
    for split, payloads in expected.items():
        assert read_payloads(sorted(Path("re").glob(f"{split}-x-*")), "") == payloads


def test_one_split_keeps_its_name_or_takes_the_outputs(cli):
    write_records("in/fold0.tfrecord", [b"a"])
    write_records("in/fold1.tfrecord", [b"b"])
    write_records("in/more.tfrecord", [b"c"])
    cli("repack", "in/fold0*", "--output=one/x")
    cli("repack", "in/fold0*", "--output=renamed/val.gz")
    cli("repack", "in", "--output=merged/train", "--merge_splits")
    cli("repack", "in", "--output=some/x")
    assert (names("one"), by_split("one")) == (["x"], {"fold0": [b"a"]})
    assert by_split("renamed") == {"val": [b"a"]}
    assert by_split("merged") == {"train": [b"a", b"b", b"c"]}
    assert names("some") == ["fold0-x", "fold1-x", "x"]
    assert contents("some").splits == ["fold0", "fold1", ""]


def test_folders_that_contradict_their_files_are_refused(cli):
    for fold in ("fold0", "fold1"):
        write_records(f"in/{fold}/train.tfrecord", [fold.encode()])
    assert "--merge_splits" in cli("repack", "in", "--output=re/x", expect=1).err


def test_a_duplicate_leaves_train_and_stays_in_test(cli, monkeypatch):
    monkeypatch.setattr(choosing, "BLOCK_RECORDS", 4)
    write_records("in/train.tfrecord", [b"a", b"b", b"c", b"a", b"d", b"e"])
    write_records("in/val.tfrecord", [b"c", b"e", b"f"])
    write_records("in/test.tfrecord", [b"b", b"c", b"g"])
    cli("repack", "in", "--output=re/x", "--drop_duplicates")
    assert by_split("re") == {
        "train": [b"a", b"d"],
        "val": [b"e", b"f"],
        "test": [b"b", b"c", b"g"],
    }


@pytest.mark.slow
def test_merged_datasets_keep_splits_and_classes(cli):
    ids = "--class_ids=0=0,100=1,200=2"
    make_pairs(cli, "a", ids, "--class_names=glass,cell")
    make_pairs(cli, "b", ids, "--class_names=glass,2=nucleus")
    cli("repack", "a", "b", "--output=re/x@2")
    assert by_split("re") == {key: own + by_split("b")[key] for key, own in by_split("a").items()}
    manifest = json.loads(Path("re/.recordmill/x.manifest.json").read_text())
    assert manifest["value_names"] == {"mask": ["glass", "cell", "nucleus"]}

    make_pairs(cli, "c", ids, "--class_names=glass,nucleus")
    make_pairs(cli, "unnamed", ids)
    make_pairs(cli, "swapped", "--class_ids=0=0,100=2,200=1")
    make_pairs(cli, "again", ids, "--class_names=glass,cell", "--seed=5", images="a")
    cli("repack", "unnamed", "--output=copy/x")
    for paths, message in [
        (["re", "c"], "1 stands for cell in one dataset"),
        (["b", "c"], "nucleus is 'mask' 2"),
        (["a", "unnamed"], "only one of"),
        (["copy", "swapped"], "different --class_ids"),
        (["a", "again"], "would leak"),
    ]:
        assert message in " ".join(cli("repack", *paths, "--output=no/x", expect=1).err.split())
    assert not list(Path().glob("no/*x"))


def test_label_tables_must_agree_and_stay_in_step(cli):
    for name, classes in {"a": ("cat", "dog"), "b": ("dog", "eel")}.items():
        for at, each in enumerate(classes):
            save_image(Path(f"{name}-in/{each}/1.png"), np.full((4, 4), at, np.uint8))
        cli(
            "pyramids",
            f"--image_dir={name}-in",
            f"--output_dir=both/{name}",
            "--folder_labels",
        )
    for words in (["repack", "both", "--output=re/x"], ["export", "both", "--to=croissant"]):
        assert "class 0 stands for cat" in cli(*words, expect=1).err
    for name in "ab":
        cli("export", f"both/{name}", "--to=tfds", f"--output_dir=tfds/{name}")
    assert "0 stands for cat" in cli("repack", "tfds", "--output=re/x", expect=1).err
    cli("repack", "tfds/a", "--output=labelled/x", "--shuffle")
    assert contents("labelled").value_names == {"label": ["cat", "dog"]}
    assert "by their order" in cli("repack", "both/a", "--output=re/x", "--shuffle", expect=1).err


@pytest.mark.parametrize("most_groups", [1000, 4])
def test_new_splits_keep_a_group_together(most_groups, cli, monkeypatch):
    monkeypatch.setattr(groups, "MOST_GROUPS", most_groups)
    make_pairs(cli, "a", r"--group_by=p\d")
    cli("repack", "a", *NEW_SPLITS)
    found = splits_by(lambda each: each["image_filename"][:2])
    assert [len(each) for each in found.values()] == [1] * 4


def test_new_splits_keep_one_picture_together(cli):
    for number in range(8):
        save_image(Path(f"in/{number}.png"), np.full((4, 4), number % 2, np.uint8))
        save_image(Path(f"in/{number}_mask.png"), np.zeros((4, 4), np.uint8))
    cli(
        *("pairs", "--image_dir=in", "--image_suffix=.png", "--mask_suffix=_mask.png"),
        *("--train_size=1", "--validation_size=0", "--output_dir=a"),
    )
    cli("repack", "a", *NEW_SPLITS)
    assert_whole(splits_by(lambda each: each["image"]))


@pytest.mark.slow
def test_new_splits_keep_a_source_together(demo, cli):
    cli("repack", demo / "tiles", *NEW_SPLITS)
    assert_whole(splits_by(lambda each: each["slide"]))

    make_pairs(cli, "a")
    patches = [
        *("patches", "--image_dir=a-images", "--image_suffix=.png", "--mask_suffix=_mask.png"),
        "--patch_size=4,4",
    ]
    cli(*patches, "--output_dir=grid")
    cli("repack", "grid", *NEW_SPLITS, "--split_mode=exact")
    assert_whole(splits_by(lambda each: each["name"]))
    cli(*patches, "--output_dir=drawn", "--patches_per_source=2", "--foreground_share=1")
    cli("repack", "drawn", "--output=copy/x")
    assert "--foreground_share" in cli("repack", "copy", *NEW_SPLITS, expect=1).err


def test_new_splits_keep_a_patient_of_another_tool_together(cli):
    records = [{"image/patient_id": [n % 4], "n": [n]} for n in range(40)]
    write_records("in/a.tfrecord", map(encode_example, records))
    cli("repack", "in", *NEW_SPLITS)
    assert_whole(splits_by(lambda each: each["image/patient_id"]))

    write_records("in/a.tfrecord", map(encode_example, records[::4]))
    error = cli("repack", "in", *NEW_SPLITS, "--json", expect=1).out
    assert "one_split" in error
    assert "image/patient_id" in error
    cli("repack", "in", *NEW_SPLITS, "--key=none", "--split_mode=exact")
    assert list(map(len, by_split("new").values())) == [5, 5]


def test_sources_that_no_feature_names_need_a_key(cli, tmp_path):
    def convert(sample):
        return ({"n": number, "of": ord(sample.name[0])} for number in range(3))

    for name in "abcd":
        (tmp_path / f"{name}.in").write_text(name)
    recordmill.run(
        recordmill.BuildConfig(inputs="*.in", convert=convert, output_dir="out", threads=1)
    )
    assert "--key" in cli("repack", "out", *NEW_SPLITS, expect=1).err
    cli("repack", "out", *NEW_SPLITS, "--key=of")
    assert_whole(splits_by(lambda each: each["of"]))
