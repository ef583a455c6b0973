"""The build job: inputs, rejects, features, splits and the shuffle."""

import io
import json
import textwrap
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import stats

import recordmill
from recordmill.engine import convert, shuffle
from recordmill.inputs.splits.assignment import draw
from tests.helpers import data_files, read_payloads, snapshot

BY_HASH = sorted(range(10), key=lambda number: draw(0, f"{number}.txt"))


@pytest.fixture
def build(cli, tmp_path):
    """Runs a converter's body over in/0.txt to in/9.txt, each of which holds its number, `n`."""
    (tmp_path / "in").mkdir()
    for number in range(10):
        (tmp_path / f"in/{number}.txt").write_text(str(number))

    def run(body, *flags, inputs="in", expect=0):
        head = "import numpy as np\ndef convert(sample):\n    n = int(sample.read_bytes())\n"
        Path("mine.py").write_text(head + textwrap.indent(textwrap.dedent(body).strip(), "    "))
        command = ["build", "--inputs", *inputs.split(), "--convert=mine.py:convert", "--threads=1"]
        return cli(*command, "--output_dir=out", *flags, "--json", expect=expect).json

    return run


def records(path="out"):
    return list(recordmill.RecordReader(path, decode="schema"))


def test_an_inputs_records_stay_together_in_one_split(build):
    body = "for at in range(n): yield {'n': n, 'at': at}"
    summary = build(body, "--train_size=0.6", "--validation_size=0.2", "--shards=2")
    assert summary["records"] == 45
    assert "This concerns 0.txt." in summary["details"]["notes"][0]
    assert [file.name for file in data_files("out")] == [
        f"{split}-0000{shard}-of-00002" for split in ("test", "train", "val") for shard in (0, 1)
    ]
    seen = []
    for row in summary["details"]["tables"]["splits"]:
        found = [(each["n"], each["at"]) for each in records(f"out/{row['split']}-*")]
        seen += (own := list(dict(found)))
        assert found == [(n, at) for n in own for at in range(n)]
        assert len(found) == row["records"]
    assert sorted(seen) == list(range(1, 10))


def test_groups_share_a_split(build):
    for number in range(10):
        Path(f"in/{number}.txt").rename(f"in/{'ab'[number % 2]}_{number}.txt")
    build("yield {'n': n}", "--train_size=0.5", "--group_by=^[ab]")
    assert [len({each["n"] % 2 for each in records(path)}) for path in data_files("out")] == [1, 1]


@pytest.mark.parametrize("failure", ["1 / (n - 7)", "n == 7 and __import__('sys').exit(3)"])
def test_an_exception_is_a_reject_with_the_users_line(failure, build, monkeypatch):
    monkeypatch.setattr(convert, "_BATCH_BYTES", 50)
    monkeypatch.setattr(convert, "_MOST_HELD_BYTES", 200)
    body = f"yield from ({{'n': n, 'at': at}} for at in range(30))\n{failure}"
    (reject,) = build(body, expect=1)["rejects"]
    assert reject["path"].endswith("in/7.txt")
    assert f"mine.py, line 5: `{failure}`" in reject["reason"]
    assert not data_files("out")
    assert build(body, "--max_rejects=1", "--no-shuffle")["rejects"] == [reject]
    expected = [{"n": n, "at": at} for n in range(10) if n != 7 for at in range(30)]
    assert records() == expected


@pytest.mark.parametrize("odd", [BY_HASH[0], BY_HASH[-1]])
@pytest.mark.parametrize(
    ("record", "shown"),
    [
        ("{'x': np.zeros(3, 'f8')}", "x=float64[3], where the dataset has x=float32[?]"),
        ("{'x': np.zeros((3, 1), 'f4')}", "x=float32[3,1], where the dataset has x=float32[?]"),
        ("{'y': 1}", "no x, y=int64, where the dataset has x=float32[?], no y"),
        ("{'x': [0.1]}", "x=float64[1], where"),
        ("{'x': None}", "'x' is None"),
        ("{'x': [[1], [1, 2]]}", "differ in shape"),
        ("{'x': np.ma.masked_equal(np.zeros(3, 'f4'), 0)}", "masked"),
        ("{'x': {'y': 1}}", "is a dict"),
        ("b'\\xff'", "not an Example"),
        ("np.zeros(3)", "ndarray for a record"),
    ],
)
def test_a_record_that_disagrees_is_its_inputs_reject(record, shown, odd, build):
    """One odd input is among those that the features are inferred from, and the other not."""
    summary = build(
        f"yield {record} if n == {odd} else {{'x': np.zeros(n, 'f4')}}", "--max_rejects=1"
    )
    assert shown in summary["rejects"][0]["reason"]
    assert summary["records"] == 9


def test_declared_features_are_strict_and_convert_only_what_is_exact(build):
    body = "yield {'x': np.zeros((n // 9 + 2, 3), 'u2'), 'half': n / 2, 'small': n, 'none': []}"
    declared = "--features=x=uint16[2,?], half=float32; small: uint8,none=text[?]"
    (reject,) = build(body, declared, "--max_rejects=1", "--no-shuffle")["rejects"]
    assert "x=uint16[3,3], where the dataset has x=uint16[2,?]" in reject["reason"]
    last = records()[-1]
    assert (last["half"], last["half"].dtype, last["small"].dtype) == (4, "f4", "u1")
    features = json.loads(Path("out/.recordmill/build.manifest.json").read_text())["features"]
    assert features["x"]["shape"] == [2, 3]
    assert len(build("yield {'x': n / 5}", "--features=x=float32", expect=1)["rejects"]) == 8
    assert "float33" in build(body, "--features=x=float33", expect=2)["error"]


def test_whole_numbers_among_floats_and_varying_axes_are_inferred(build):
    build("yield {'score': n % 4 and n / 10, 'any': np.ones((2,) * (n % 3), 'i2')}", "--no-shuffle")
    assert [(each["score"], each["any"].ndim) for each in records()] == [
        (n % 4 and n / 10, n % 3) for n in range(10)
    ]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return", "gave no record for any input"),
        ("yield {'x': np.eye(2), 'x/shape': 2}", "that is where the shape of x is stored"),
    ],
)
def test_a_converter_that_cannot_work_fails_the_plan_too(body, message, build):
    for flags in ([], ["--plan"]):
        assert message in build(body, *flags, expect=1)["error"]


def test_records_from_none_of_the_tried_inputs(build):
    assert build(f"return dict(n=n) if n == {BY_HASH[-1]} else None")["records"] == 1


def test_what_a_converter_prints_stays_out_of_the_result(build):
    assert build("print('chatter')\nreturn [{'n': n}]")["records"] == 10


@pytest.mark.slow
def test_files_folders_and_globs(cli, tmp_path):
    for name in (
        "a/1/x.txt",
        "a/1/y.txt",
        "a/2/x.txt",
        "b/v.zarr/.zarray",
        "b/v.zarr/0",
        "b/.DS_Store",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("x")

    def names(*inputs, output="out"):
        config = recordmill.BuildConfig(
            inputs=inputs,
            convert=lambda sample: {"name": sample.name + "/" * Path(sample.path).is_dir()},
            output_dir=output,
            shuffle=False,
            threads=1,
        )
        return recordmill.run(config).status, [each["name"] for each in records(output)]

    assert names("a")[1] == names("a/**/*")[1] == ["1/x.txt", "1/y.txt", "2/x.txt"]
    assert names("a/*")[1] == ["1/", "2/"]
    assert names("a/1/x.txt", "a/2/x.txt")[1] == names("a/*/x.txt")[1] == ["1/x.txt", "2/x.txt"]
    assert names("b")[1] == names("b/v.zarr")[1] == names("b/*.zarr")[1] == ["v.zarr/"]
    (tmp_path / "b/v.zarr/.zarray").write_text("changed")
    assert names("b/*.zarr")[0] == "done"
    assert names("a", output="a/out")[0] == "done"
    assert names("a", output="a/out")[0] == "up to date"
    with pytest.raises(recordmill.RecordmillError) as caught:
        names("a", "b/*.npy")
    assert "no file is there" in caught.value.rejects[0].reason


def test_encoded_images_are_checked_and_decode_to_their_pixels(cli, tmp_path):
    import tensorflow as tf

    (tmp_path / "in").mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (9, 7, 3), np.uint8)
    Image.fromarray(pixels).save("in/a.png")
    tifffile.imwrite("in/b.tif", pixels)
    Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG")
    Path("in/c.jpg").write_bytes(jpeg.getvalue()[:-20])
    summary = recordmill.run(
        recordmill.BuildConfig(
            inputs="in",
            convert=lambda sample: {"image": recordmill.EncodedImage(sample.read_bytes())},
            **{"output_dir": "out", "threads": 1, "max_rejects": 1},
        )
    )
    assert [Path(each.path).name for each in summary.rejects] == ["c.jpg"]
    assert "lossless PNG" in summary.details.notes[0]
    parsed = tf.data.TFRecordDataset(data_files("out")).map(recordmill.record_parser("out"))
    found = [each["image"] for each in [*parsed, *records()]]
    np.testing.assert_array_equal(found, [pixels] * 4)
    assert Path("in/a.png").read_bytes() in data_files("out")[0].read_bytes()


def test_the_tools_need_only_the_description(build, cli):
    build("yield dict(wave=np.arange(n + 2) * 1j, map=np.eye(3, dtype='f2'), tag=f'<b>{n}', n=n)")
    Path("mine.py").unlink()
    assert cli("verify", "out", "--json").json["records"] == 10
    found = cli("inspect", "out", "--record=0", "--json").json
    assert found["described"] == {
        "wave": "complex128[?]",
        "map": "float16[3,3]",
        "tag": "text",
        "n": "int64",
    }
    assert found["record"]["features"]["map"] == np.eye(3).tolist()
    assert "float16[3,3]" in cli("inspect", "out", "--record=0").out
    cli("report", "out")
    page = Path("report.html").read_text()
    assert page.count("data:image/") == 12
    assert "&lt;b&gt;3" in page


def test_mixed_records_are_uniform_and_do_not_depend_on_the_buckets(build, monkeypatch):
    def mixed(*flags):
        build(
            "for at in range(400): yield {'n': n * 400 + at}",
            "--shuffle=records",
            "--shards=3",
            *flags,
        )
        return [each["n"] for each in records()]

    order, files = mixed(), snapshot("out")
    assert sorted(order) == list(range(4000))
    assert all(abs(len(read_payloads([file], "")) - 1333) < 120 for file in data_files("out"))
    for place in (lambda n: n // 400, lambda n: n % 400 // 40):
        cells = Counter((at // 400, place(n)) for at, n in enumerate(order))
        assert stats.chisquare(list(cells.values())).pvalue > 1e-3
    monkeypatch.setattr(shuffle, "HELD_BYTES", 30_000)
    assert mixed("--force") == order
    for name, data in snapshot("out").items():
        if "manifest" not in name and "/versions/" not in name:
            assert data == files[name], name
    assert mixed("--seed=1") != order


def test_a_typo_is_not_taken_for_a_few_bad_inputs(build):
    assert "failed on all 5 inputs that it was tried on" in build("yield nq", expect=1)["error"]
