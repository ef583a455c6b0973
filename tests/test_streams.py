"""`recordmill.write`, `WriteDataset` and `ReadRecords`, and `build` on folders without code."""

import datetime
import json
from collections import Counter
from pathlib import Path

import apache_beam as beam
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tifffile
from apache_beam.runners.portability.fn_api_runner.fn_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to
from PIL import Image

import recordmill
from recordmill.jobs.build.rows import streams
from tests.helpers import save_image
from tests.test_row_updates import shards, splits
from tests.test_rows import FRAME, plain, png, records, through_tensorflow, types_of

RATIOS = {"train_size": 0.6, "validation_size": 0.2}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def simulate(count):
    wave = np.zeros(20, np.float32)
    for step in range(count):
        wave[:] = step
        yield {"uid": step, "patient": f"p{step // 5}", "wave": wave}


def test_a_generator_becomes_a_version_like_any_other(cli, monkeypatch):
    monkeypatch.setattr(streams, "BATCH_ROWS", 16)
    monkeypatch.setattr(streams, "_FILE_BYTES", 5000)
    flags = {"group_column": "patient", **RATIOS}
    summary = recordmill.write(simulate(100), "out", **flags)
    assert summary.splits["val"] == {"inputs": 20, "records": 20}
    assert all((each["wave"] == each["uid"]).all() for each in through_tensorflow())
    before = splits()
    assert len({(uid // 5, split) for uid, split in before.items()}) == 20
    assert recordmill.write(simulate(100), "out", **flags).status == "up to date"

    def failing():
        yield from simulate(200)
        raise KeyError("the simulator's own")

    with pytest.raises(KeyError, match="simulator's own"):
        recordmill.write(failing(), "out", **flags)
    assert splits() == before
    summary = recordmill.write(simulate(110), "out", **flags)
    assert (summary.dataset_version, summary.changes.new, summary.changes.reused) == (2, 10, 100)
    assert splits().items() > before.items()
    assert not list(Path("out").rglob("*.stream"))
    cli("index", "out")
    cli("verify", "out")
    cli("report", "out", "--output", "page.html")


@pytest.mark.parametrize("kind", ["pandas", "polars", "arrow", "hugging face", "columns"])
def test_tables(kind):
    import datasets

    make = {
        "pandas": lambda frame: frame.set_index("name"),
        "polars": pl.from_pandas,
        "arrow": pa.Table.from_pandas,
        "hugging face": lambda frame: datasets.Dataset.from_pandas(
            frame[::-1].reset_index(drop=True)
        ).select(range(39, -1, -1)),
        "columns": lambda frame: frame.to_dict("list"),
    }
    recordmill.write(make[kind](FRAME), "out", shuffle=False)
    assert list(map(plain, records())) == FRAME.to_dict("records")


def test_a_hugging_face_dataset_of_paths_keeps_its_splits():
    import datasets

    for at in range(4):
        save_image(f"{at}.png", png(at)[1])
    whole = datasets.Dataset.from_dict({"image": [f"{at}.png" for at in range(4)]})
    whole = whole.cast_column("image", datasets.Image())
    recordmill.write({"train": whole.select([0, 1, 2]), "validation": whole.select([3])}, "out")
    (record,) = records(split="val")
    assert np.array_equal(record["image"], png(3)[1])


def test_values_are_exact_or_their_row_is_a_reject():
    def row(at, **others):
        values = {"n": 2**53 + at, "day": datetime.date(1970, 1, 2 + at), "z": np.uint8(at)}
        return values | {"image": Image.fromarray(png(at)[1]), "maybe": at or None} | others

    rows = [row(0), row(1), row(2, n=2**70), row(3, z={1}), 7, row(5, maybe="five")]
    summary = recordmill.write(rows, "out", max_rejects=4, shuffle=False)
    assert [each.path for each in summary.rejects] == [f"records, row {at}" for at in range(2, 6)]
    assert [(e["n"], e["day"], e["maybe/is_null"]) for e in records()] == [
        (2**53, 1, True),
        (2**53 + 1, 2, False),
    ]
    assert np.array_equal(records()[1]["image"], png(1)[1])
    frame = pd.DataFrame({"n": pd.array([2**53 + 1, None], "Int64"), "x": [np.nan, 1]})
    recordmill.write(frame, "frame", shuffle=False)
    assert records("frame")[0].keys() == {"n", "n/is_null", "x"}
    assert records("frame")[0]["n"] == 2**53 + 1
    with pytest.raises(recordmill.UsageError, match="Did you mean --train_size"):
        recordmill.write(rows, "out", train_sise=0.5)
    with pytest.raises(recordmill.RecordmillError, match="no records"):
        recordmill.write([], "out")


def test_a_pipeline_of_ones_own_writes_and_reads():
    def write(folder, elements, attempts=1):
        with beam.Pipeline(FnApiRunner(bundle_repeat=attempts - 1)) as pipeline:
            rows = pipeline | beam.Create(elements) | beam.Map(lambda n: beam.Row(uid=n, x=n / 2))
            summaries = rows | recordmill.transforms.WriteDataset(folder, **RATIOS)
            assert_that(summaries | beam.Map(lambda e: e.records), equal_to([len(elements)]))

    write("out", range(50))
    write("other", range(49, -1, -1), attempts=2)
    assert shards("out") == shards("other")
    before = splits()
    write("out", range(60))
    assert splits().items() > before.items()
    assert not list(Path("out").rglob("*.stream"))
    with beam.Pipeline(FnApiRunner()) as pipeline:
        read = recordmill.transforms.ReadRecords("out", split="val", version=1, decode="schema")
        uids = pipeline | read | beam.Map(lambda record: int(record["uid"]))
        assert_that(uids, equal_to([uid for uid in before if before[uid] == "val"]))


@pytest.fixture
def store(cli):
    def run(inputs, *flags, out="out", expect=0):
        words = "build", "--inputs", inputs, "--output_dir", out, "--threads", 1, "--json"
        outcome = cli(*words, *flags, expect=expect)
        return outcome.json if not expect else outcome.out + outcome.err

    return run


def test_folders_give_classes_and_splits(store):
    for at in range(20):
        folder = f"pets/{'train' if at < 16 else 'Test'}/{('dogs', 'fish')[at % 2]}"
        save_image(f"{folder}/{at}.png", png(at)[1])
    Path("pets/train/dogs/Thumbs.db").write_bytes(b"of Windows")
    flags = "--label_by", "folder", "--train_size", 0.75, "--validation_size", 0.25
    store("pets", *flags)
    by_name = splits(by="name")
    assert Counter(by_name.values()) == {"train": 12, "val": 4, "test": 4}
    assert all((split == "test") == name.startswith("Test") for name, split in by_name.items())
    assert Counter(each["label"] for each in records(split="val")) == {0: 2, 1: 2}
    for record in through_tensorflow():
        at = int(Path(record["name"].decode()).stem)
        assert np.array_equal(record["image"], png(at)[1])
        assert record["label"] == at % 2

    save_image("pets/train/cats/20.png", png(20)[1])
    assert store("pets", *flags)["changes"]["reused"] == 20
    manifest = json.loads(Path("out/.recordmill/build.manifest.json").read_text())
    assert manifest["value_names"] == {"label": ["dogs", "fish", "cats"]}
    Path("pets/train/cats/notes.txt").write_text("a note")
    assert "it is text, and most inputs are an image each" in store("pets", *flags, expect=1)
    summary = store("pets/*/*/*.png", "--no-split_folders", "--label_by", r"(\d)\.png", out="all")
    assert list(summary["splits"]) == ["train"]
    assert len(summary["details"]["tables"]["classes per split"]) == 10


def test_arrays_text_and_other_files(store):
    values = np.random.default_rng(0).random((2, 3, 5, 6), np.float32)
    for name in ("npy", "tif", "txt", "bin"):
        Path("in", name).mkdir(parents=True)
    for at, own in enumerate(values):
        np.save(f"in/npy/{at}.npy", own)
        tifffile.imwrite(f"in/tif/{at}.tif", own, photometric="minisblack")
        Path(f"in/txt/{at}.txt").write_bytes(f"é{at}\r\n".encode())
        Path(f"in/bin/{at}.xyz").write_bytes(own.tobytes())
    for name in ("npy", "tif"):
        assert types_of(store(f"in/{name}", "--no-shuffle", out=name))["array"] == "float32[3,5,6]"
        assert np.array_equal([each["array"] for each in records(name)], values)
    store("in/txt", "--no-shuffle", out="txt")
    assert [each["text"] for each in records("txt")] == ["é0\r\n", "é1\r\n"]
    store("in", out="all")
    assert all(each["bytes"] == Path("in", each["name"]).read_bytes() for each in records("all"))
    assert len(records("all")) == 8
