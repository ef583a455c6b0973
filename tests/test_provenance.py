"""`recordmill inputs` tells which input gave each record."""

import csv
import io

import numpy as np
import pytest

import recordmill
from tests.cases import pairs
from tests.helpers import changed, data_files
from tests.lab import Lab, write_pair


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["pairs", "pairs-auto", "build", "build-ordered", "build-gzip-auto"]
)
def test_each_record_is_traced_to_its_input(case, cli, tmp_path):
    lab = Lab(case, cli, tmp_path, count=6)
    lab.run()
    lab.add(), lab.spoil(lab.names[0])
    lab.run("--max_rejects=1")
    rows = list(csv.DictReader(io.StringIO(cli("inputs", "out").out)))
    assert sorted(row["status"] for row in rows) == ["converted"] * 6 + ["rejected"]
    for file in data_files("out"):
        records = recordmill.RecordReader(file, decode="schema")
        names = [each.get("name") or each["image_filename"] for each in records]
        listed = [row for row in rows if row["file"] == file.name]
        spans = {
            at: row["name"]
            for row in listed
            for at in range(int(row["first_record"]), int(row["last_record"]) + 1)
        }
        assert spans == dict(enumerate(names)) or case == "build"
        for at in range(0, len(names), 3):
            (found,) = cli("inputs", file, f"--record={at}", "--json").json["inputs"]
            assert (found["name"], found["split"]) == (names[at], file.name.partition("-")[0])


def test_names_stay_text_in_a_spreadsheet(cli, tmp_path):
    write_pair(tmp_path / "in", "=1+1", np.random.default_rng(0))
    one_split = "--train_size", "1", "--validation_size", "0"
    summary = cli(*changed(*pairs("in", "out", "--json"), *one_split)).json
    assert (
        cli("inputs", "out").out.splitlines()[1]
        == '"\'=1+1.jpg","","train","converted","train-00000-of-00001",0,0'
    )
    assert summary["splits"] == {"train": {"inputs": 1, "records": 1}}
    assert summary["started"] <= summary["ended"]
    assert summary["version"] == recordmill.__version__
