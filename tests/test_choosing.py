"""`where`, `features`, `transform` and `collate`, in `RecordReader` and in `load`."""

import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import recordmill
from recordmill import RecordmillError, RecordReader, Sampler, collate
from recordmill.dataset import history
from recordmill.reading import decoders
from recordmill.reading.choice.where import cell_matches

CONVERTER = """
import numpy as np

def convert(sample):
    number = int(sample.name[:2])
    for part in range(1 + number % 3):
        yield {"number": number, "part": part, "signal": np.arange(1 + part, dtype="f4")}
"""
TABLE = pd.DataFrame(
    {
        "Site": ["A", "B", "C", "A"] * 6,
        "age": range(30, 54),
        "patient": [f"p{at // 2}" for at in range(24)],
        "diagnosis": ["rare"] * 4 + ["common"] * 20,
    }
)
FLAGS = "--samples=samples.csv", "--group_column=patient", "--stratify_column=diagnosis"


def build(cli, *flags):
    Path("in").mkdir(exist_ok=True)
    for at in range(24):
        Path(f"in/{at:02}.txt").write_text(str(at))
    TABLE.assign(file=[f"{at:02}.txt" for at in range(24)]).to_csv("samples.csv", index=False)
    Path("convert.py").write_text(CONVERTER)
    cli("build", "--inputs=in", "--convert=convert.py:convert", *FLAGS, "--output_dir=out", *flags)


def build_rows(cli, *flags):
    names = [f"r{at}" for at in range(24)]
    pd.DataFrame({"id": names, "number": range(24)}).to_parquet("rows.parquet")
    TABLE.assign(id=names).to_csv("samples.csv", index=False)
    cli(
        "build",
        "--inputs=rows.parquet",
        "--rows",
        "--name_column=id",
        *FLAGS,
        "--output_dir=out",
        *flags,
    )


def numbers(records):
    return [int(each["number"]) for each in records]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "flags"),
    [
        (build, ["--shards=2"]),
        (build, ["--shards=auto"]),
        (build, ["--shards=3", "--shuffle=records", "--compression=gzip"]),
        (build_rows, ["--shards=2"]),
    ],
)
def test_where_picks_the_same_in_both_readers(cli, make, flags):
    make(cli, "--folds=2", *flags)
    everything = numbers(RecordReader("out", decode="schema"))
    choices = [
        ({"site": ["A", "B"]}, TABLE.Site != "C"),
        ({"Site": "A", "age": range(40)}, (TABLE.Site == "A") & (TABLE.age < 40)),
        ({"class": "rare"}, TABLE.diagnosis == "rare"),
        ({"group": {"p3", "p7"}}, TABLE.patient.isin(["p3", "p7"])),
        (lambda row: int(row["age"]) % 5 == 0, TABLE.age % 5 == 0),
    ]
    for where, is_wanted in choices:
        expected = [each for each in everything if is_wanted[each]]
        reader = pickle.loads(pickle.dumps(RecordReader("out", where=where, features=["number"])))
        assert numbers(reader) == numbers(reader[:]) == expected
        assert (len(reader), reader[-1]) == (len(expected), {"number": expected[-1]})
        loaded = recordmill.load("out", "all", where=where, features="number", shuffle=False)
        assert (numbers(loaded), list(loaded.element_spec)) == (expected, ["number"])
    in_fold = RecordReader("out", where={"fold": 1}, decode="schema")
    assert numbers(in_fold) == numbers(RecordReader("out", folds=1, decode="schema"))
    shares = [
        numbers(
            recordmill.load(
                "out", "all", where=where, worker_index=at, worker_count=2, equal_steps=False
            )
        )
        for at in range(2)
    ]
    assert sorted(shares[0] + shares[1]) == sorted(expected)


@pytest.mark.slow
def test_where_reads_no_shard_and_follows_its_version(cli, monkeypatch, tmp_path):
    build(cli, "--train_size=1", "--validation_size=0", "--folds=2")
    table = Path("samples.csv")
    table.write_text(table.read_text().replace("\nC,", "\nD,"))
    cli(
        "build",
        "--inputs=in",
        "--convert=convert.py:convert",
        *FLAGS,
        "--output_dir=out",
        "--folds=2",
    )
    monkeypatch.setattr("recordmill.reading.access.build_index", None)
    monkeypatch.setattr("recordmill.reading.contents.Scanner", None)
    lazy = {"cache_dir": tmp_path / "cache"}
    now, then = (
        RecordReader("out", where={"site": "D"}, **lazy),
        RecordReader("out", version=1, where={"site": "C"}, **lazy),
    )
    assert len(now) == len(then) == 12
    assert repr(now) != repr(RecordReader("out", where={"site": "B"}, **lazy))
    with pytest.raises(RecordmillError, match="Site has 'A', 'B', 'D'"):
        RecordReader("out", where={"site": "C"}, **lazy)
    for where in {"sight": "A"}, lambda row: row["sight"]:
        with pytest.raises(RecordmillError, match=r"no column 'sight'.* Site, age"):
            RecordReader("out", where=where, **lazy)


def test_where_on_the_demos_jobs(demo):
    for folder, feature in ("pairs", "image_filename"), ("patches", "name"), ("tiles", "slide"):
        everything = [each[feature] for each in RecordReader(demo / folder, features=[feature])]
        name = everything[-1]
        chosen = RecordReader(
            demo / folder,
            where={"name": lambda e, name=name: e.startswith(name)},
            features=[feature],
        )
        assert [each[feature] for each in chosen] == [name] * everything.count(name)
    with pytest.raises(RecordmillError, match="no table says"):
        RecordReader(demo / "coords.gz", where={"name": "a"})


def test_features_are_the_only_ones_decoded(demo, monkeypatch):
    whole = RecordReader(demo / "pairs", decode="schema")[0]
    assert all(each.flags.writeable for each in (whole["image"], whole["mask"]))
    assert np.array_equal(RecordReader(demo / "pairs", features=["mask"])[0]["mask"], whole["mask"])
    monkeypatch.setattr("recordmill.reading.described.decode_pixels", None)
    names = RecordReader(demo / "pairs", features=["image_filename"], transform=str)
    assert names[0] == str({"image_filename": whole["image_filename"]})
    assert list(RecordReader(demo / "objects", features=["boxes"])[0]) == ["boxes"]
    with pytest.raises(RecordmillError, match="Did you mean mask"):
        RecordReader(demo / "pairs", features=["masks"])


@pytest.mark.parametrize("seed", range(4))
def test_a_batch_by_column_equals_its_records(seed, tmp_path):
    rng = np.random.default_rng(seed)
    kinds = ["bool", "int8", "uint16", "int64", "uint64", "float16", "float32", "float64"]
    shapes = [(), (1,), (rng.integers(2, 300) if seed else 5000,), (2, 3)]
    written = [
        {"text": "\u00e9" * at, "raw": bytes(at)}
        | {f"{e}{s}": rng.integers(-99, 99, s).astype(e)[()] for e in kinds for s in shapes}
        for at in range(7)
    ]
    recordmill.write(written, tmp_path / "out", shuffle=False)
    reader = RecordReader(tmp_path / "out", decode="schema")
    asked = [5, 0, -1, 5]
    batch, singles = reader.__getitems__(asked), [reader[at] for at in asked]
    assert isinstance(batch, decoders.Records) == bool(seed), "large records are not joined"
    quick, slow = collate(batch), collate(singles)
    assert quick.keys() == slow.keys()
    for name, values in slow.items():
        assert type(values) is type(quick[name])
        assert np.array_equal(values, quick[name])
        if isinstance(values, np.ndarray):
            assert (values.dtype, quick[name].flags.writeable) == (quick[name].dtype, True)
    batch[0]["text"] = "changed"
    assert collate(batch)["text"][0] == "changed"


def test_collate_takes_text_and_varying_lengths():
    records = [
        {"name": "a", "mask": np.ones((at, 2), "u1"), "words": np.array(["x"] * at, object)}
        for at in (1, 3)
    ]
    ragged = collate(records)
    assert (ragged["name"], ragged["words"]) == (["a", "a"], [["x"], ["x"] * 3])
    assert [each.shape for each in ragged["mask"]] == [(1, 2), (3, 2)]
    padded = collate(records, varying="padded", fill={"mask": 255})["mask"]
    assert padded[..., 0].tolist() == [[1, 255, 255], [1, 1, 1]]
    images, labels = collate([(np.zeros(2), 1), (np.ones(2), 0)])
    assert (images.shape, labels.tolist()) == ((2, 2), [1, 0])


@pytest.mark.slow
def test_both_readers_balance_and_weigh_alike(cli):
    build(cli, "--folds=2", "--shards=2")
    reader = RecordReader("out", split="all", where={"site": ["A", "B"]}, features=["number"])
    by_record = [3.0 if each < 4 else 0.0 for each in numbers(reader)]
    for options, share in (
        ({"balance": "class"}, 0.5),
        ({"balance": "diagnosis", "weights": {"rare": 3}}, 0.75),
        ({"weights": by_record}, 1),
    ):
        sampler, sampled = Sampler(reader, **options), []
        for epoch in range(20):
            sampler.set_epoch(epoch)
            sampled += numbers(reader.read(batch[0] for batch in sampler))
        loaded = recordmill.load("out", "all", where={"site": ["A", "B"]}, epochs=20, **options)
        for drawn in sampled, numbers(loaded.as_numpy_iterator()):
            assert len(drawn) == 20 * len(reader)
            assert np.mean(np.less(drawn, 4)) == pytest.approx(share, abs=0.06)
            assert "C" not in Counter(TABLE.Site[drawn])
    with pytest.raises(RecordmillError, match="It has 'common', 'rare'"):
        Sampler(reader, balance="class", weights={"Rare": 2})


def test_the_tables_own_split_and_fold_do_not_stand_for_the_datasets(cli, monkeypatch):
    monkeypatch.setitem(globals(), "TABLE", TABLE.assign(Fold=0, split="train"))
    build(cli, "--folds=2")
    for where, own in ({"fold": 1}, {"folds": 1}), ({"split": "fold0"}, {"folds": 0}):
        picked = RecordReader("out", where=where, decode="schema")
        assert numbers(picked) == numbers(RecordReader("out", decode="schema", **own))


def test_a_sampler_does_not_mix_splits_unasked(cli):
    build(cli, "--folds=2")
    for where in None, {"site": "A"}:
        with pytest.raises(RecordmillError, match="several splits: fold0, fold1"):
            Sampler(RecordReader("out", where=where), 4)
    assert Sampler(RecordReader("out", split="all"), 4).last == "pad"
    assert Sampler(RecordReader("out", folds=[0, 1]), 4).last == "pad"
    assert Sampler(RecordReader("out", where={"fold": 1}), 4).last == "exact"
    with pytest.raises(ValueError, match="Give folds alone"):
        RecordReader("out", split="all", folds=0)


@pytest.mark.parametrize(
    ("cell", "wanted", "matches"),
    [("007", 7, True), ("0.10", 0.1, True), ("1_2", 12, False), (str(2**53 + 1), 2**53, False)],
)
def test_a_number_matches_only_its_own_spellings(cell, wanted, matches):
    assert cell_matches(cell, wanted) == matches


def test_a_fill_for_no_feature_is_an_error():
    with pytest.raises(ValueError, match="no 'lable'"):
        collate(
            [{"label": np.ones(2)}, {"label": np.ones(1)}], varying="padded", fill={"lable": -1}
        )


@pytest.mark.slow
def test_diff_shows_a_changed_cell(cli, monkeypatch):
    build(cli, "--folds=2")
    monkeypatch.setitem(globals(), "TABLE", TABLE.assign(age=[99, *range(31, 54)]))
    build(cli, "--folds=2")
    assert history.compare_versions(history.find_dataset("out"), 1, 2).changed == ["00.txt"]


@pytest.mark.slow
def test_withdrawal_follows_a_renamed_file_and_spares_a_copy(cli):
    Path("in").mkdir()
    for name, text in ("old", "private"), ("copy", "private"), ("other", "public"):
        Path(f"in/{name}.txt").write_text(text)
    cli("build", "--inputs=in", "--output_dir=out")
    Path("in/old.txt").rename("in/new.txt")
    cli("build", "--inputs=in", "--output_dir=out")
    cli("prune", "out", "--input=new.txt")
    for version in 1, 2:
        payloads = list(RecordReader("out", version=version))
        assert (len(payloads), sum(b"private" in each for each in payloads)) == (2, 1)
