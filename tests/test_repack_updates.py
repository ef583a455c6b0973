"""An update of a repacked dataset moves nothing between splits."""

from collections import Counter
from pathlib import Path

import pytest

import recordmill
from recordmill.jobs.repack import counting, groups
from recordmill.schemas.example import Example, encode_example
from tests.helpers import read_payloads, write_records
from tests.older_formats import as_format_2
from tests.test_repack_splits import NEW_SPLITS, make_pairs, splits_by

COMMAND = "repack", "in.tfrecord", "--output=re/x", "--train_size=0.6", "--validation_size=0.2"


def split_patients(cli, patients, *flags):
    write_records("in.tfrecord", [encode_example({"patient": [each]}) for each in patients])
    cli(*COMMAND, *flags)
    return {
        Example.FromString(payload).features.feature["patient"].int64_list.value[0]: split
        for split in ("train", "val", "test")
        for payload in read_payloads([f"re/{split}-x"], "")
    }


@pytest.mark.slow
@pytest.mark.parametrize(("key", "most_groups"), [("patient", 1000), ("none", 45)])
def test_a_key_keeps_its_split_even_while_it_is_gone(key, most_groups, cli, monkeypatch):
    monkeypatch.setattr(groups, "MOST_GROUPS", most_groups)
    known = {}
    for patients in (range(40), range(20, 70), range(10, 50), range(100)):
        splits = split_patients(cli, patients, f"--key={key}")
        assert splits == {each: known.get(each, splits[each]) for each in patients}
        known |= splits
    if most_groups > len(known):
        assert list(known.values()).count("train") == 60


@pytest.mark.parametrize("most_groups", [1000, 10])
def test_the_records_tell_where_no_catalogue_does(most_groups, cli, monkeypatch):
    monkeypatch.setattr(groups, "MOST_GROUPS", most_groups)
    before = split_patients(cli, range(40))
    as_format_2("re", "x")
    assert split_patients(cli, range(47)).items() >= before.items()


def test_a_checkout_forgets_no_later_key(cli):
    split_patients(cli, range(10))
    later = split_patients(cli, range(30))
    cli("checkout", "re", 1)
    assert split_patients(cli, range(60)).items() >= later.items()


def test_other_splits_must_be_asked_for(cli):
    before = split_patients(cli, range(40))
    for flag in ("--seed=1", "--key=none", "--key=patient --key_pattern=.$"):
        assert "--split_mode exact" in cli(*COMMAND, *flag.split(), expect=2).err
    for ratios in ([], ["--train_size=0.5"]):
        assert "--split_mode exact" in cli(*COMMAND[:3], *ratios, expect=2).err
    assert split_patients(cli, range(40), "--seed=1", "--split_mode=exact") != before


def test_a_group_keeps_its_split_and_is_never_parted(cli):
    def splits():
        return splits_by(lambda each: each["image_filename"][:2])

    make_pairs(cli, "a", r"--group_by=p\d")
    cli("repack", "a", *NEW_SPLITS)
    before = splits()
    make_pairs(cli, "b", r"--group_by=p\d")
    cli("repack", "a", "b", *NEW_SPLITS)
    assert splits() == before
    make_pairs(cli, "c", r"--group_by=_(?=[0246]).*(.)png|(_)", images="a")
    assert "now has records of both" in cli("repack", "c", *NEW_SPLITS, expect=1).err


def test_an_update_of_its_input_does_not_disturb_it(cli, monkeypatch):
    write_records("in.tfrecord", [b"a", b"b", b"c"])
    cli("repack", "in.tfrecord", "--output=ours/x@2")
    scanned = counting._scanned

    def scan_after_an_update(*arguments):
        for path in Path("ours").glob("x-*"):
            path.unlink()
            write_records(path, [b"other"])
        return scanned(*arguments)

    monkeypatch.setattr(counting, "_scanned", scan_after_an_update)
    cli("repack", "ours", "--output=copy/x")
    assert read_payloads(["copy/x"], "") == [b"a", b"b", b"c"]


def test_a_key_keeps_its_fold(cli):
    def folds(patients, *flags, expect=0):
        write_records("in.tfrecord", [encode_example({"patient": [e]}) for e in [*patients] * 2])
        outcome = cli("repack", "in.tfrecord", "--output=re/x", *flags, expect=expect)
        found = [
            (Example.FromString(payload).features.feature["patient"].int64_list.value[0], path.name)
            for path in Path("re").glob("*-x")
            for payload in read_payloads([path], "")
        ]
        assert len(set(found)) == len(dict(found))
        return outcome.err if expect else dict(found)

    before = folds(range(30), "--folds=3")
    assert Counter(before.values()) == {"fold0-x": 10, "fold1-x": 10, "fold2-x": 10}
    assert len(recordmill.RecordReader("re", split="fold1")) == 20
    assert folds(range(45), "--folds=3").items() >= before.items()
    assert "--folds 3, and this run has 4" in folds(range(45), "--folds=4", expect=2)
    assert "--split_mode exact" in folds(range(45), expect=2)
    with_test = folds(range(50), "--folds=2", "--train_size=0.8", "--split_mode=exact")
    assert Counter(with_test.values()) == {"fold0-x": 20, "fold1-x": 20, "test-x": 10}
