"""`recordmill export`, read back by TensorFlow Datasets and by Croissant's validator."""

import datetime
import hashlib
import json
import os
import re
import shutil
from pathlib import Path

import mlcroissant
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds

import recordmill
from recordmill.schemas.description import NUMBERS
from tests.helpers import ROOT, needs_real_data, read_payloads, snapshot, write_records
from tests.test_load import build_odd_images, foreign_files, present

# TFDS has the stored keys.
KEYS = {
    "tiles": {"image": "image_raw"},
    "mixed": {"image": "image_raw"},
    "pyramid": {"pixels": "data"},
    "facies": {"pixels": "data"},
    "proteins": {
        "name": "image/img_id",
        "image": "image/encoded",
        "boxes": "label/gt_boxes",
        "masks": "label/gt_masks",
    },
}
LINKED = ["pairs", "tiles", "mixed", "patches", "spectra-records"]


def opened(cli, path, *flags):
    done = cli("export", path, "--to=tfds", "--output_dir=tfds", *flags, "--json").json
    return done, tfds.builder_from_directory("tfds")


def in_order(builder, split):
    config = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    return builder.as_dataset(split=split, read_config=config)


def validated(cli, path, *flags):
    done = cli("export", path, "--to=croissant", "--output_dir=about", *flags, "--json").json
    return done, mlcroissant.Dataset(done["output"])


@pytest.mark.slow
@pytest.mark.parametrize("dataset", [*LINKED, "coords.gz", "proteins", "pyramid", "facies"])
def test_the_demos_datasets(dataset, demo, cli):
    done, builder = opened(cli, demo / dataset)
    assert bool(done["linked"]) == (dataset in LINKED) != bool(done["written"])
    assert {name: each.num_examples for name, each in builder.info.splits.items()} == done["splits"]
    for split, count in done["splits"].items():
        ours = recordmill.load(
            demo / dataset, split if len(done["splits"]) > 1 else None, shuffle=False
        )
        assert len(ours) == count
        start = round(count * 0.1)
        pairs = zip(
            in_order(builder, f"{split}[10%:]").take(5), ours.skip(start).take(5), strict=True
        )
        for its, record in pairs:
            for name, value in record.items():
                found = its[KEYS.get(dataset, {}).get(name, name)]
                assert (found.dtype, found.shape) == (value.dtype, value.shape)
                if name == "image" and "JPEG" in str(done["notes"]):
                    assert abs(found.numpy() - value.numpy().astype(int)).mean() < 2
                else:
                    np.testing.assert_array_equal(found, value)
    cli("verify", "tfds")

    described, croissant = validated(cli, demo / dataset, "--license=CC0-1.0")
    assert {e["splits/name"]: e["splits/records"] for e in croissant.records("splits")} == done[
        "splits"
    ]
    for file in croissant.metadata.file_objects:
        assert (
            hashlib.sha256(Path("about", file.content_url).read_bytes()).hexdigest() == file.sha256
        )
    assert (described["splits"], croissant.metadata.issues.errors) == (done["splits"], set())


def test_croissants_required_properties_are_given_or_named(demo, cli):
    done, croissant = validated(cli, demo / "tiles", "--license=CC0-1.0")
    assert re.findall(r"(\w+) \(--", done["notes"][0]) == ["url", "creator", "datePublished"]
    assert (croissant.metadata.url, croissant.metadata.date_published) == (None, None)
    assert "slide" in croissant.metadata.description

    done, croissant = validated(
        cli,
        *(demo / "tiles", "--license=https://spdx.org/licenses/CC0-1.0", "--url=https://a.test/x"),
        *("--creator", "One, A.", "Two, B.", "--creator_organization=A Lab"),
        "--date_published=2025-03-31",
    )
    about = croissant.metadata
    assert (done["notes"], about.url) == ([], "https://a.test/x")
    assert about.date_published == datetime.datetime(2025, 3, 31)
    assert {each.name for each in about.creators} == {"One, A.", "Two, B.", "A Lab"}
    for flag in ("--url=a.test", "--date_published=31/03/2025"):
        error = cli("export", demo / "tiles", "--to=croissant", flag, expect=2).err
        assert flag.partition("=")[0] in error


def clip(**lists):
    """Takes for each feature list its kind and its steps."""
    record = tf.train.SequenceExample()
    record.context.feature["n"].int64_list.value.append(1)
    for name, (kind, steps) in lists.items():
        features = record.feature_lists.feature_list[name].feature
        for step in steps:
            feature = features.add()
            if step:
                getattr(feature, kind).value.extend(step)
    return record


def test_steps_that_differ_in_length(cli):
    clips = {
        "float_list": [[[0.5], [0.25, 0.75]], [[], [1.0]], [], [[]]],
        "int64_list": [[[2**62 + 1, -3], []], [], [[7]], [[1, 2, 3]]],
        "bytes_list": [[], [[b"a\0", b""], [b"\xff"]], [[], []], [[b"c"]]],
    }
    records = [clip(**{kind: (kind, own[at]) for kind, own in clips.items()}) for at in range(4)]
    records[1].MergeFrom(clip(rare=("int64_list", [[1, 2], [3, 4]])))
    write_records("in/train.tfrecord", [each.SerializeToString() for each in records])
    read = list(in_order(opened(cli, "in")[1], "train"))
    assert {kind: [each[kind].to_list() for each in read] for kind in clips} == clips
    assert [each["rare"].to_list() for each in read] == [[], [[1, 2], [3, 4]], [], []]


@pytest.mark.slow
def test_steps_of_raw_numbers(cli, tmp_path):
    steps = {"float64": [[0.1, 0.2], [], [0.3]], "uint32": [[2**32 - 1], [1, 2]]}

    def convert(sample):
        as_bytes = {key: [[np.array(e, key).tobytes()] for e in own] for key, own in steps.items()}
        yield clip(**{key: ("bytes_list", own) for key, own in as_bytes.items()})

    (tmp_path / "1.in").write_text("x")
    features = "n=int64,float64=sequence of float64[?],uint32=sequence of uint32[?]"
    recordmill.run(
        recordmill.BuildConfig(
            inputs="*.in", convert=convert, features=features, output_dir="out", threads=1
        )
    )
    (record,) = in_order(opened(cli, "out")[1], "train")
    assert {key: record[key].to_list() for key in steps} == steps
    (record,) = recordmill.load("out")
    assert {key: record[key].to_list() for key in steps} == steps


def test_the_validator_can_refuse(demo, cli):
    path = Path(validated(cli, demo / "tiles")[0]["output"])
    path.write_text(path.read_text().replace('"@id": "train-files"', '"@id": "lost"', 1))
    with pytest.raises(mlcroissant.ValidationError):
        mlcroissant.Dataset(path)


def test_class_names(demo, cli, tmp_path):
    _, builder = opened(cli, demo / "pyramid")
    labels = np.load(demo / "pyramid/pyramid-rxx.labels").argmax(axis=1).tolist()
    assert builder.info.features["label"].names == sorted(os.listdir(demo / "stains"))
    assert [int(each["label"]) for each in in_order(builder, "train")] == labels

    images = sorted((demo / "micrographs").rglob("*.jpg"))
    rows = [
        f"{e.relative_to(demo / 'micrographs')},{['sick', 'well'][n % 2]}"
        for n, e in enumerate(images)
    ]
    (tmp_path / "t.csv").write_text("\n".join(["file,state", *rows]))
    cli(
        *(
            "pairs",
            "--image_dir",
            demo / "micrographs",
            "--mask_suffix=_mask.png",
            "--output_dir=p",
        ),
        *("--train_size=0.8", "--validation_size=0", "--class_ids=0=0,127=1,254=3"),
        *("--class_names=glass,cell,3=nucleus", "--samples=t.csv", "--keep_columns=state"),
        "--stratify_column=state",
    )
    cli("repack", "p/train-*", "--output=re/train@2")
    for path in ("p", "re"):
        features = (builder := opened(cli, path)[1]).info.features
        assert features["mask"].names == ["glass", "cell", "unnamed 2", "nucleus"]
        for each in builder.as_dataset(split="train[:5]"):
            assert features["state/id"].int2str(int(each["state/id"])) == each["state"]
    rows = validated(cli, "p")[1].records("state%2Fid-classes")
    assert [list(each.values()) for each in rows] == [[0, "sick"], [1, "well"]]


def test_every_type_and_shape(cli, tmp_path):
    def convert(sample):
        rng = np.random.default_rng(size := int(sample.name[0]))
        shapes = {
            "one": (),
            "fixed": (2, 3),
            "rows": (size, 2),
            "wide": (2, size),
            "any": (size, size),
        }
        record = {"words": ["a", "é"][:size], "ranks": np.ones((2,) * size, "i2")}
        for dtype in NUMBERS:
            for name, shape in shapes.items():
                data = rng.integers(
                    0, 2 if dtype == "bool" else 120, (*shape, np.dtype(dtype).itemsize), "u1"
                )
                record[f"{dtype} {name}"] = (data + 130 * np.uint8("int" in dtype)).view(dtype)[
                    ..., 0
                ]
        yield record

    for name in "12":
        (tmp_path / f"{name}.in").write_text("x")
    recordmill.run(
        recordmill.BuildConfig(inputs="*.in", convert=convert, output_dir="out", threads=1)
    )
    done, builder = opened(cli, "out")
    flattened = {"ranks", "uint32 any"}
    assert {note.split("'")[1] for note in done["notes"]} == flattened
    loaded = recordmill.load("out", shuffle=False)
    reader = recordmill.RecordReader("out", decode="schema")
    for its, ours, record in zip(in_order(builder, "train"), loaded, reader, strict=True):
        assert [each.decode() for each in its["words"].numpy()] == list(record.pop("words"))
        for name, value in record.items():
            found = np.asarray(its[name])
            found = found.reshape(its[f"{name}/shape"]) if name in flattened else found
            np.testing.assert_array_equal(found, value, name, strict=True)
            np.testing.assert_array_equal(np.asarray(ours[name]), value, name, strict=True)


@pytest.mark.parametrize("kinds", ["deep.png", "LA.png", "RGBA.png L.png", "deep.png L.png"])
def test_images_are_decoded_rightly_or_left_encoded(kinds, cli, tmp_path):
    done, builder = opened(cli, build_odd_images(tmp_path, kinds.split()))
    is_encoded = kinds == "deep.png L.png"
    reader = recordmill.RecordReader("out", decode="generic" if is_encoded else "schema")
    for its, record in zip(in_order(builder, "train"), reader, strict=True):
        if is_encoded:
            assert "stays encoded" in done["notes"][0]
            assert its["image"] == record["image"][0]
        else:
            np.testing.assert_array_equal(its["image"], record["image"], strict=True)


def test_an_export_replaces_only_its_own_files(demo, cli, tmp_path):
    shutil.copytree(demo / "pairs", "pairs")
    before = snapshot("pairs")
    opened(cli, "pairs", "--name=Old Cells")
    (tmp_path / "tfds/notes.txt").write_text("mine")
    assert opened(cli, "pairs")[1].name == "pairs"
    assert not list(tmp_path.glob("tfds/old_cells*"))
    assert (tmp_path / "tfds/notes.txt").exists()
    write_records("other/x-train.tfrecord-00000-of-00001", [b"x"])
    command = ["export", "pairs", "--to=tfds", "--output_dir"]
    assert "--overwrite" in cli(*command, "other", expect=1).err
    assert "twice" in cli(*command, "pairs/tfds", expect=2).err
    assert snapshot("pairs") == before

    (tmp_path / "pairs/croissant.json").write_text("{}")
    assert "--overwrite" in cli("export", "pairs", "--to=croissant", expect=1).err
    for flags in (["--overwrite"], []):
        cli("export", "pairs", "--to=croissant", *flags)
    assert json.loads((tmp_path / "pairs/croissant.json").read_text())["name"] == "pairs"
    cli("verify", "pairs")


def test_what_version_1_stored(cli, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/v1", "v1")
    for dataset in ("pairs", "coords", "facies", "tiles", "pyramid", "proteins"):
        done, builder = opened(cli, f"v1/{dataset}")
        assert len(list(builder.as_dataset(split="all"))) == sum(done["splits"].values()) > 0


@pytest.mark.slow
@needs_real_data
def test_the_real_foreign_files(cli):
    for path in foreign_files():
        done, builder = opened(cli, path)
        records = in_order(builder, *done["splits"])
        if "vcf" in path.name:
            assert [each["payload"].numpy() for each in records] == read_payloads([path], "")
        else:
            for its, read in zip(
                records, recordmill.RecordReader(path, decode="generic"), strict=True
            ):
                assert present(its) == present(read)
        validated(cli, path)


@pytest.mark.parametrize("kind", ["tfrecord", "array_record"])
def test_tfds_finds_an_export_by_its_name(kind, demo, cli):
    flags = "--to=tfds", "--output_dir=data", "--name=smears", f"--file_format={kind}"
    for _ in range(2):
        cli("export", demo / "objects", *flags)
    cli("verify", "data")
    if kind == "tfrecord":
        theirs = tfds.as_numpy(tfds.load("smears", split="val", data_dir="data"))
    else:
        theirs = tfds.data_source("smears", split="val", data_dir="data")
    ours = recordmill.RecordReader(demo / "objects", split="val", decode="schema")
    for one, other in zip(ours, theirs, strict=True):
        for key in "image/object/bbox/xmin", "image/object/class/label":
            assert np.array_equal(one[key], other[key])
