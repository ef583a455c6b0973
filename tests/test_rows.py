"""`build --rows`: each container as its own programs write it, read back by TensorFlow too."""

import datetime
import decimal
import gzip
import io
import json
import subprocess
import tarfile
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from PIL import Image

import recordmill
from recordmill.formats.containers import base
from tests.helpers import REAL_DATA, needs_real_data, save_image

RATIOS = "--train_size", "0.6", "--validation_size", "0.2"


@pytest.fixture
def build(cli):
    def run(inputs, *flags, out="out", expect=0):
        words = "build", "--rows", "--inputs", *str(inputs).split(), "--output_dir", out
        outcome = cli(*words, "--threads", 1, "--json", *flags, expect=expect)
        return outcome.json if not expect else outcome.out + outcome.err

    return run


@pytest.fixture
def small_ranges(monkeypatch):
    monkeypatch.setattr(base, "_LEAST_RANGE_BYTES", 64)


def records(folder="out", **options):
    with recordmill.RecordReader(folder, decode="schema", **options) as reader:
        return list(reader)


def plain(record):
    return {name: np.asarray(value, object).tolist() for name, value in record.items()}


def types_of(summary):
    return {row["feature"]: row["type"] for row in summary["details"]["tables"]["features"]}


def through_tensorflow(folder="out"):
    loaded = recordmill.load(folder, "all", shuffle=False)
    return list(loaded.as_numpy_iterator())


def png(seed):
    file = io.BytesIO()
    pixels = np.random.default_rng(seed).integers(0, 255, (6, 8, 3), np.uint8)
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue(), pixels


FRAME = pd.DataFrame(
    {
        "name": [f"r{at}" for at in range(40)],
        "count": np.arange(40) - 5,
        "score": np.random.default_rng(0).normal(size=40),
        "note": ['a, "b"\nc', "é", "007", "plain"] * 10,
        "ok": [True, False] * 20,
    }
)


def save_arrays(group):
    for name in FRAME:
        values = FRAME[name].to_numpy()
        if values.dtype == object:
            values = values if isinstance(group, h5py.Group) else values.astype("T")
        group[name] = values


def save_hdf5(path):
    with h5py.File(path, "w") as file:
        save_arrays(file)


def save_stream(path):
    table = pa.Table.from_pandas(FRAME)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=7)


SAVERS = {
    "t.parquet": lambda path: FRAME.to_parquet(path, row_group_size=7),
    "polars.parquet": lambda path: pl.from_pandas(FRAME).write_parquet(path),
    "t.feather": lambda path: FRAME.to_feather(path, chunksize=7),
    "polars.arrow": lambda path: pl.from_pandas(FRAME).write_ipc(path),
    "stream.arrow": save_stream,
    "t.csv": lambda path: FRAME.to_csv(path, index=False),
    "T.CSV": lambda path: FRAME.to_csv(
        path, index=False, sep=";", decimal=",", encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "t.tsv.gz": lambda path: FRAME.to_csv(path, index=False, sep="\t"),
    "polars.csv": lambda path: pl.from_pandas(FRAME).write_csv(path),
    "t.jsonl": lambda path: pl.from_pandas(FRAME).write_ndjson(path),
    "t.jsonl.gz": lambda path: Path(path).write_bytes(
        gzip.compress(pl.from_pandas(FRAME).write_ndjson().encode())
    ),
    "t.h5": save_hdf5,
    "t.npz": lambda path: np.savez_compressed(
        path, **{name: np.array(FRAME[name].tolist()) for name in FRAME}
    ),
    "t.zarr": lambda path: save_arrays(zarr.open_group(path, mode="w")),
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_table_gives_the_same_records(build, small_ranges, name):
    SAVERS[name](name)
    summary = build(name, "--no-shuffle")
    assert types_of(summary) == {
        "name": "text",
        "count": "int64",
        "score": "float64",
        "note": "text",
        "ok": "bool",
    }
    assert list(map(plain, records())) == FRAME.to_dict("records")
    assert (summary["inputs"], summary["records"]) == (40, 40)


def test_types_shapes_and_nulls_are_kept(build, cli):
    when = datetime.datetime(2024, 2, 29, 12, 0, 0, 5, datetime.UTC)
    tensors = np.arange(12, dtype=np.int16).reshape(2, 2, 3)
    table = pa.table(
        {
            "big": pa.array([2**64 - 1, 0], pa.uint64()),
            "gap": pa.array([2**62 + 1, None]),
            "half": pa.array(np.array([0.1, -0.0], np.float16)),
            "when": pa.array([when, None], pa.timestamp("us", "UTC")),
            "kind": pa.array(["b", "a"]).dictionary_encode(),
            "price": pa.array([decimal.Decimal("1.10"), decimal.Decimal("-2.00")]),
            "tokens": [[[1, 2], [3]], [[], [4, None]]],
            "boxes": pa.array([[[1, 2], [3, 4], [5, 6]], []], pa.list_(pa.list_(pa.float32()))),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors),
            "answers": [[{"text": "x", "at": 1}, {"text": "y", "at": 2}], []],
            "meta": [{"site": "A", "raw": b"\0\xff"}, None],
            "counts": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
        }
    )
    pq.write_table(table, "t.parquet")
    types = types_of(build("t.parquet", "--no-shuffle"))
    assert types["when"] == "int64 (timestamp[us, tz=UTC])"
    assert (types["boxes"], types["tensor"]) == ("float32[?,2]", "int16[2,3]")
    first, second = map(plain, records())
    assert first == {
        **{"big": 2**64 - 1, "gap": 2**62 + 1, "gap/is_null": False},
        **{"half": float(np.float16(0.1)), "when": 1709208000000005, "when/is_null": False},
        **{"kind": "b", "price": "1.10", "tokens": [1, 2, 3], "tokens/items/length": [2, 1]},
        "tokens/items/items/is_null": [False] * 3,
        **{"boxes": [[1, 2], [3, 4], [5, 6]], "tensor": tensors[0].tolist()},
        **{"answers/text": ["x", "y"], "answers/at": [1, 2], "meta/is_null": False},
        **{"meta/site": "A", "meta/site/is_null": False},
        **{"meta/raw": b"\0\xff", "meta/raw/is_null": False},
        **{"counts/key": ["a"], "counts/value": [1]},
    }
    assert (second["gap/is_null"], second["meta/is_null"], second["boxes"]) == (True, True, [])
    assert second["tokens/items/length"] == [0, 2]
    assert second["tokens/items/items/is_null"] == [False, True]
    for ours, theirs in zip(records(), through_tensorflow(), strict=True):
        for name in ("big", "gap", "half", "tokens", "boxes", "tensor", "counts/value"):
            np.testing.assert_array_equal(ours[name], theirs[name], strict=True)
    cli("verify", "out")
    cli("report", "out", "--output", "page.html")


@pytest.mark.slow
def test_hugging_faces_images_and_classes(build):
    import datasets

    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["cat", "dog"])}
    images = [{"bytes": png(at % 5)[0], "path": f"{at}.png"} for at in range(6)]
    columns = {"image": images, "label": [0, 1, 0, 1, 0, 0]}
    dataset = datasets.Dataset.from_dict(columns, datasets.Features(features))
    dataset.to_parquet("t.parquet")
    dataset.save_to_disk("saved")
    for inputs in ("t.parquet", "saved"):
        summary = build(inputs, *RATIOS, out=f"out-{inputs}")
        assert "identical content share a split" in " ".join(summary["details"]["notes"])
        for record in through_tensorflow(f"out-{inputs}"):
            assert np.array_equal(record["image"], png(int(record["image/path"][:1]) % 5)[1])
    manifest = json.loads(Path("out-saved/.recordmill/build.manifest.json").read_text())
    assert manifest["value_names"] == {"label": ["cat", "dog"]}


@pytest.mark.slow
def test_groups_and_arrays_of_a_file(build, small_ranges):
    waves = np.random.default_rng(0).normal(size=(30, 50)).astype(">f4")
    with h5py.File("w.h5", "w") as file:
        file.create_dataset("train/wave", data=waves[:20], chunks=(4, 50), compression="gzip")
        file["train/iq"], file["train/rate"] = np.arange(20) * np.complex64(1j), 500
        file["test/wave"], file["test/iq"] = waves[20:], np.zeros(10, np.complex64)
    message = build("w.h5", expect=1)
    assert "differ in length" in message
    assert "FILE:GROUP" in message
    summary = build("w.h5:train w.h5:test", "--no-shuffle")
    assert types_of(summary) == {"wave": "float32[50]", "iq": "complex64"}
    assert np.array_equal([each["wave"] for each in records(split="test")], waves[20:])
    assert [each["iq"] for each in records(split="train")] == list(np.arange(20) * 1j)
    assert types_of(build("w.h5:train/wave", out="one")) == {"wave": "float32[50]"}
    assert "Did you mean train/wave?" in build("w.h5:train/wav", expect=1)
    np.save("f.npy", np.asfortranarray(waves))
    build("f.npy", "--no-shuffle", out="f")
    assert np.array_equal([each["array"] for each in records("f")], waves)


@pytest.mark.parametrize("archive", ["a.tar", "a.tar.gz", "a.zip"])
def test_members_that_share_a_stem_are_one_row(build, small_ranges, archive):
    for at in range(6):
        stem = Path("in", ("cats", "dogs")[at % 2], f"{at}")
        save_image(f"{stem}.png", png(at)[1])
        Path(f"{stem}.cls").write_text(f"{at}\n")
        Path(f"{stem}.json").write_text(json.dumps({"patient": f"p{at // 2}"}))
        np.save(f"{stem}.depth.npy", np.full((2, at + 1), at, np.uint16))
    Path("in/cats/._0.png").write_bytes(b"of macOS")
    if archive.endswith("zip"):
        zipfile.main(["-c", archive, "in/cats", "in/dogs"])
    else:
        subprocess.run(["tar", "-caf", archive, "-C", "in", "."], check=True)
    flags = "--label_by", "folder", "--group_column", "json/patient", *RATIOS
    assert build(archive, *flags)["splits"]["val"] == {"inputs": 2, "records": 2}
    assert len(records()) == 6
    for record in records():
        at = record["cls"]
        assert (record["__key__"], record["label"]) == (f"{('cats', 'dogs')[at % 2]}/{at}", at % 2)
        assert np.array_equal(record["png"], png(at)[1])
        assert np.array_equal(record["depth.npy"], np.full((2, at + 1), at))


def save_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, data in members:
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))


def test_a_members_name_is_no_path_and_its_bytes_are_not_unpickled(build, tmp_path):
    np.save(file := io.BytesIO(), np.array([{}], object))
    members = [("../up.txt", b"a"), (f"{tmp_path}/abs.txt", b"b"), ("c.npy", file.getvalue())]
    save_tar("a.tar", [*members, ("d.png", png(0)[0][:-30])])
    summary = build("a.tar", "--max_rejects", 2, "--no-shuffle")
    assert [each["__key__"] for each in records()] == ["../up", f"{tmp_path}/abs"]
    assert [each["path"] for each in summary["rejects"]] == [
        f"{tmp_path}/a.tar, row {at}" for at in (2, 3)
    ]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tar", "out"]


def test_fasta_and_fastq(build, small_ranges):
    reads = [(f"s{at}", "acgT" * (at + 1)) for at in range(20)]
    Path("a.fa").write_text("".join(f">{n} a b\r\n{s[:5]}\r\n{s[5:]}\r\n\r\n" for n, s in reads))
    fastq = "".join(f"@{n}\n{s}\n+\n{'@' * len(s)}\n" for n, s in reads)
    Path("a.fq.gz").write_bytes(gzip.compress(fastq.encode()))
    for name in ("a.fa", "a.fq.gz"):
        build(name, "--no-shuffle", out=f"out-{name}")
        assert [(each["id"], each["sequence"]) for each in records(f"out-{name}")] == reads
    assert records("out-a.fa")[0]["description"] == "a b"
    assert records("out-a.fq.gz")[0]["quality"] == "@@@@"


@pytest.mark.slow
@needs_real_data
def test_the_real_orchids(build):
    path = REAL_DATA / "rows/ls_orchid.fasta"
    build(path, "--name_column", "id", *RATIOS)
    entries = [each.split("\n") for each in path.read_text().split(">")[1:]]
    expected = {title.split()[0]: "".join(lines) for title, *lines in entries}
    assert {each["id"]: each["sequence"] for each in records()} == expected
    assert len(expected) == 94


def test_cells_become_numbers_only_where_nothing_is_lost(build):
    Path("t.csv").write_text(
        "Exported by the lab\n\nzip,big,age,country,dose,price\n"
        '007,18446744073709551615,41,NA,1.5,"1,250"\n,,,,,\n'
        '120,1,NA,DE,2,"2,500"\n130,2,7,,n.d.,3\n'
    )
    summary = build("t.csv", "--no-shuffle")
    assert plain(records()[0]) == {
        **{"zip": "007", "big": 2**64 - 1, "age": 41, "age/is_null": False, "country": "NA"},
        **{"country/is_null": False, "dose": "1.5", "price": "1,250"},
    }
    assert [each["age/is_null"] for each in records()] == [False, True, False]
    assert "dose, for 'n.d.', price, for '1,250'" in " ".join(summary["details"]["notes"])
    message = build("t.csv", "--features", "dose=float32", out="typed", expect=1)
    assert "t.csv, row 2" in message
    assert "its dose is 'n.d.'" in message


def test_partitions_of_a_table_give_their_column(build):
    FRAME.to_parquet("parts", partition_cols=["count"])
    Path("parts/_SUCCESS").touch()
    build("parts")
    assert {each["name"]: each["count"] for each in records()} == dict(
        zip(FRAME["name"], FRAME["count"], strict=True)
    )


def test_a_bad_row_is_a_reject_that_names_it(build):
    rows = ['{"x": 1.5}', '{"x": "two"}', "{oops}", '{"x": 9007199254740993}', "", '{"x": 4}']
    Path("t.jsonl").write_text("\n".join(rows) + "\n")
    assert "3 of 5 inputs rejected" in build("t.jsonl", expect=1)
    summary = build("t.jsonl", "--max_rejects", 3, "--no-shuffle")
    assert [each["x"] for each in records()] == [1.5, 4]
    reasons = {each["path"].rpartition("/")[2]: each["reason"] for each in summary["rejects"]}
    assert reasons["t.jsonl, row 1"] == "its x is text, where most rows have a number."
    assert reasons["t.jsonl, row 2"].startswith("line 3 is not JSON")
    assert "9007199254740993" in reasons["t.jsonl, row 3"]
    Path("t.csv").write_bytes(b"a,b\n1,x\n2\n3,y,z\n4,\xe9\n5,w\n")
    summary = build("t.csv", "--max_rejects", 3, "--no-shuffle", out="csv")
    assert [each["a"] for each in records("csv")] == [1, 5]
    assert [each["reason"][:6] for each in summary["rejects"]] == ["line 3", "line 4", "line 5"]


@pytest.mark.parametrize(
    "name", ["t.parquet", "t.feather", "t.tsv.gz", "t.jsonl", "t.h5", "t.npz", "a.tar", "a.fq"]
)
def test_a_cut_off_container_is_an_error_whatever_is_allowed(build, name):
    save_tar("a.tar", [(f"{at}.txt", b"text") for at in range(20)])
    Path("a.fq").write_text("@a\nACGT\n+\nIIII\n" * 3)
    SAVERS.get(name, str)(name)
    data = Path(name).read_bytes()
    Path(name).write_bytes(data[: 4096 if name == "a.tar" else len(data) // 2 + 1])
    message = build(name, "--max_rejects", "all", expect=1)
    assert name in message
    assert "damaged" in message


@pytest.mark.slow
def test_limits_and_mistakes_are_named(build):
    with zipfile.ZipFile("bomb.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=9) as archive:
        for at in range(3):
            archive.writestr(f"{at}.bin", bytes(70 << 20))
    assert "--max_expansion" in build("bomb.zip", expect=1)
    Path("line.jsonl").write_text('{"x": "' + "a" * 3_000_000)
    assert "a line takes over 1 MB" in build("line.jsonl", "--max_row_mb", 1, expect=1)
    with h5py.File("vast.h5", "w") as file:
        file.create_dataset("x", (10**12,), "f4", chunks=(1000,))
    assert "--max_rows" in build("vast.h5", expect=1)
    np.savez("pickled.npz", x=np.array([{}], object))
    assert "unpickling" in build("pickled.npz", expect=1)
    FRAME.to_csv("t.csv", index=False)
    assert "A name is used twice" in build("t.csv", "--name_column", "ok", expect=1)
    assert "Did you mean score?" in build("t.csv", "--columns", "scor", expect=2)
    save_tar("twice.tar", [("a.txt", b"1"), ("a.txt", b"2")])
    assert "two members are named a.txt" in build("twice.tar", expect=1)


def test_a_function_gets_the_row(build):
    Path("mine.py").write_text(
        "def convert(row):\n"
        "    assert row.row['wave'].dtype == 'float32'\n"
        "    for value in row['wave'][: 3 // row['count']]:\n"
        "        yield {'value': value, 'name': row.name}\n"
    )
    waves = np.arange(12, dtype=np.float32).reshape(4, 3)
    np.savez("t.npz", wave=waves, count=[1, 0, 3, 4], site=list("abab"))
    flags = "--convert", "mine.py:convert", "--keep_columns", "site", "--no-shuffle"
    summary = build("t.npz", *flags, "--max_rejects", 1)
    assert [tuple(plain(each).values()) for each in records()] == [
        *((value, "t.npz#0", "a") for value in (0, 1, 2)),
        (6, "t.npz#2", "a"),
    ]
    assert "ZeroDivisionError" in summary["rejects"][0]["reason"]
    assert summary["rejects"][0]["path"].endswith("t.npz, row 1")


def test_a_function_gets_json_as_it_is(build):
    Path("mine.py").write_text("def convert(row):\n    return {'text': repr(dict(row))}\n")
    rows = [{"x": 1}, {"x": "a", "y": [1, "b"]}, {"x": 2.5}]
    Path("t.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    build("t.jsonl", "--convert", "mine.py:convert", "--no-shuffle")
    assert [each["text"] for each in records()] == list(map(repr, rows))


def test_another_package_adds_a_container(build, tmp_path, monkeypatch):
    from recordmill.formats import containers

    Path("smiles.py").write_text(
        "import recordmill\n"
        "class Smiles(recordmill.Container):\n"
        "    def read(self, row_range):\n"
        "        with open(self.path) as lines:\n"
        "            yield from ({'smiles': line.strip()} for line in lines)\n"
    )
    Path("smiles-1.dist-info").mkdir()
    Path("smiles-1.dist-info/METADATA").write_text("Name: smiles\nVersion: 1\n")
    entry_points = "[recordmill.containers]\nsmi = smiles:Smiles\n"
    Path("smiles-1.dist-info/entry_points.txt").write_text(entry_points)
    monkeypatch.syspath_prepend(tmp_path)
    containers._classes_by_suffix.cache_clear()
    Path("a.smi").write_text("CCO\nCCN\n")
    build("a.smi", "--no-shuffle")
    containers._classes_by_suffix.cache_clear()
    assert records() == [{"smiles": "CCO"}, {"smiles": "CCN"}]


def test_the_units_and_totals_of_a_sheet_are_no_rows(build):
    Path("a.csv").write_text("name,site,dose\r\n,,-\r\nTotal,x,1\r\nb,y,2\r\nTotal,,3\r\n,,\r\n")
    (reject,) = build("a.csv", "--max_rejects=1")["rejects"]
    assert reject["reason"].startswith("line 5 looks like a sheet's totals")
    assert sorted(each["dose"] for each in recordmill.RecordReader("out", decode="schema")) == [
        1,
        2,
    ]
