"""Marks for no value, lookalike classes and large integers, in the tables of every job."""

from pathlib import Path

import numpy as np
import pytest

from recordmill.errors import InputError
from recordmill.formats.float_labels import as_float32
from recordmill.formats.marks import marks_in
from recordmill.formats.text import parse_numbers
from recordmill.jobs.proteins.demo import write_protein
from tests.helpers import read_payloads, save_image
from tests.test_splits import RATIOS, Cohort, patients, write_table

PYRAMIDS = "pyramids", "--image_dir=in", "--output_dir=out", "--no-shuffle", "--json"


def stored(feature):
    """Returns it from each record, as TensorFlow parses them."""
    import tensorflow as tf

    values = []
    for payload in read_payloads(sorted(Path("out").glob("*-of-*")), ""):
        found = tf.train.Example.FromString(payload).features.feature[feature]
        values.append(getattr(found, found.WhichOneof("kind")).value[0])
    return values


def test_what_counts_as_a_mark():
    marks = {"", "NA", "n/a", "<NA>", "#N/A N/A", "#NA", "NULL", "-nan", "1.#QNAN", "-1.#IND"}
    marks |= {"NONE", "NaT", "\\N", "n.a.", ".", "-", "?", "Err:502", "#DIV/0!"}
    marks |= {"#NV", "#N/D", "#Н/Д", "#¡VALOR!", "#NAME?", "#SAKNAS!"}  # noqa: RUF001
    values = {"0", "-1", "#3", "#FF0000", "nano", "no", "N", "unknown", "A-"}
    assert marks_in(marks | values, "x", ()) == marks
    assert marks_in({"-", "2+", "NA"}, "x", ()) == {"", "NA"}
    assert marks_in({"NA", "Na", "None"}, "x", ["X=Na", "y=NA", "None"]) == {"", "NA"}


@pytest.mark.parametrize("job", ["pairs", "build"])
@pytest.mark.parametrize("role", ["--group_column", "--stratify_column"])
def test_a_mark_is_no_group_and_no_class(role, job, cli):
    cohort = Cohort(job, cli)
    cohort.add(*(names := patients(range(6), 1)))
    write_table(names, Land=["DE", "FR", "#N/A", "", "NA", "null"].__getitem__)
    flags = *RATIOS, "--samples=t.csv", f"{role}=Land", "--plan"
    rejects = cohort.run(*flags, expect=1)["rejects"]
    assert [each["reason"].endswith("has no Land.") for each in rejects] == [True] * 4
    assert "--literal_cells 'Land=NA'" in rejects[2]["remedy"]
    assert len(cohort.run(*flags, "--literal_cells=Land=NA", expect=1)["rejects"]) == 3


def test_kept_columns_rows_and_splits(cli):
    cohort = Cohort("build", cli)
    cohort.add(*(names := patients(range(4), 1)))
    Path("mine.py").write_text("def convert(s):\n    yield {'seen': s.row['Na']}\n")
    write_table(
        names,
        Na=["NaN", "Na", "None", "x"].__getitem__,
        Strand=["+", "-", ".", "-"].__getitem__,
        Set=["train", "train", "train", "N/A"].__getitem__,
    )
    flags = "--samples=t.csv", "--keep_columns=Na,Strand", "--split_column=Set", "--no-shuffle"
    cohort.run(*flags, "--train_size=0.5", "--literal_cells=Na")
    assert stored("seen") == stored("Na") == [b"x", b"", b"Na", b""]
    assert stored("Strand") == [b"-", b"+", b"-", b""]


def test_fold_numbers_as_pandas_writes_them(cli):
    cohort = Cohort("build", cli)
    cohort.add(*(names := patients(range(4), 1)))
    write_table(names, Fold=["1.0", "0.0", "NaN", "-1"].__getitem__)
    summary = cohort.run("--samples=t.csv", "--split_column=Fold", "--folds=3", "--max_rejects=1")
    assert "is '-1'" in summary["rejects"][0]["reason"]
    assert [cohort.splits()[name] for name in names[:3]] == ["fold1", "fold0", "fold2"]


def test_a_mark_is_no_cluster(cli, tmp_path):
    for seed, name in enumerate(["a", "b", "c", "NA"]):
        write_protein(tmp_path / "in", name, 30, seed)
    Path("clusters.tsv").write_text("a\ta\n#N/A\tb\nNA\tc\nNA\tNA\n")
    flags = "--data_dir=in", "--output_dir=out", "--clusters=clusters.tsv", "--train_size=0.6"
    (reject,) = cli("proteins", *flags, "--plan", "--json", expect=1).json["rejects"]
    assert reject["reason"] == "protein b: it is in no cluster."


def test_a_table_alone_as_r_writes_it(cli):
    for name in "abm":
        Path(f"{name}.txt").write_text(name)
    Path("t.csv").write_text('"image","mask"\n"a.txt","m.txt"\n"b.txt",NA\nNA,NA\n')
    Path("mine.py").write_text("def convert(s):\n    yield {'mask': s.row['mask']}\n")
    cli("build", "--samples=t.csv", "--convert=mine.py:convert", "--output_dir=out", "--no-shuffle")
    assert stored("mask") == [b"m.txt", b""]


def test_an_input_named_like_a_mark_finds_its_row(cli):
    cohort = Cohort("build", cli)
    cohort.add("HA", "NA")
    Path("t.csv").write_text("gene,kind\nHA,None\nNA,x\n")
    flags = "--samples=t.csv", "--keep_columns=gene,kind", "--stratify_column=kind", "--no-shuffle"
    cohort.run(*flags, "--classes=x,None")
    assert (stored("gene"), stored("kind/id")) == ([b"HA", b"NA"], [1, 0])


def test_lookalike_classes_get_no_ids_unasked(cli):
    cohort = Cohort("build", cli)
    cohort.add(*(names := patients(range(3), 1)))
    write_table(names, Kind=["AA", "Aa", "b"].__getitem__)
    flags = "--samples=t.csv", "--keep_columns=Kind", "--stratify_column=Kind", "--no-shuffle"
    assert "'AA' and 'Aa'" in cohort.run(*flags, expect=1)["error"]
    cohort.run(*flags, "--literal_cells=Kind=*")
    assert stored("Kind/id") == [0, 1, 2]


def labelled_images(*cells, headings="kind"):
    for number in range(len(cells)):
        save_image(Path(f"in/s{number}.png"), np.full((4, 4), 99, np.uint8))
    rows = "".join(f"s{number}.png,{cell}\n" for number, cell in enumerate(cells))
    Path("t.csv").write_text(f"file,{headings}\n{rows}")


@pytest.mark.parametrize(
    ("cells", "flags", "expected"),
    [
        (["a", "None", "b"], ["--label_type=classes", "--max_rejects=1"], [[1, 0], [0, 1]]),
        (["EU", "NA"], ["--literal_cells=NA"], [[1, 0], [0, 1]]),
        (["EU", "NA"], ["--classes=NA,EU"], [[0, 1], [1, 0]]),
        (["EU", "NA"], [], "--literal_cells 'kind=NA'"),
        (["cat", "Cat"], [], "'Cat' and 'cat'"),
        (["1", "1.0"], [], "'1' and '1.0'"),
        (["AA", "Aa"], ["--classes=Aa,AA"], [[0, 1], [1, 0]]),
        ([2**53 + 1, 2**53], ["--label_type=classes"], [[0, 1], [1, 0]]),
        ([2**53 + 1, 1], ["--label_type=values"], str(2**53 + 1)),
        (["16777217.0", 1], ["--label_type=values"], "16777217"),
        ([16777217, 1], [], "--label_type"),
        ([2**30, "2.3e10"], ["--label_type=values"], [[2**30], [np.float32(2.3e10)]]),
    ],
)
def test_a_pyramids_label_table(cells, flags, expected, cli):
    labelled_images(*cells)
    if isinstance(expected, str):
        assert expected in str(cli(*PYRAMIDS, "--label_file=t.csv", *flags, expect=1).out)
    else:
        cli(*PYRAMIDS, "--label_file=t.csv", *flags)
        assert np.load("out/out-rxx.labels").tolist() == expected


def test_a_pyramids_array_of_large_ids(cli):
    labelled_images("", "")
    np.save("ids.npy", np.array([2**53 + 1, 2**53]))
    command = *PYRAMIDS, "--label_file=ids.npy"
    assert str(2**53 + 1) in cli(*command, "--label_type=values", expect=1).json["error"]
    rows = cli(*command, "--label_type=classes").json["details"]["tables"]["labels"]
    meanings = [rows[at]["meaning"] for at in np.load("out/out-rxx.labels").argmax(axis=1)]
    assert meanings == [str(2**53 + 1), str(2**53)]


def test_the_limit_on_labels_holds_for_all_columns_together(cli):
    labelled_images("99999,99999", "0,0", headings="a,b")
    flags = "--label_file=t.csv", "--label_type=classes", "--max_label_mb=1"
    assert "200,000 labels" in cli(*PYRAMIDS, *flags, expect=1).json["error"]


@pytest.mark.parametrize("column", [np.int32([2**24 + 1]), [2.0**24 + 1], [2.0**53], [1e39]])
def test_float32_labels_round_no_integer(column):
    with pytest.raises(InputError, match="column 1"):
        as_float32(np.array(column)[:, None], "x")
    assert as_float32(np.array([[2**24 + 0.5, 2e30, 2**30]]), "x")[0, 2] == 2**30


@pytest.mark.parametrize(
    ("mark", "cause"), [("#N/A", "'#N/A'"), ("NA", "'NA'"), ("", "different columns")]
)
def test_a_gap_among_numbers_shifts_nothing(mark, cause):
    with pytest.raises(InputError, match=cause):
        parse_numbers([f"{mark},1", f"2,{mark}"], "x")
    assert parse_numbers(["-- 1 --", "#NAME", ",1,,2 #why?", ",3,,4"], "x").tolist() == [
        [1, 2],
        [3, 4],
    ]
