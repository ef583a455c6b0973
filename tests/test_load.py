"""`recordmill.load`: the reader's values, from TensorFlow's own ops."""

import json
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import recordmill
from recordmill.errors import RecordmillError
from recordmill.schemas.example import encode_example
from tests.helpers import (
    REAL_DATA,
    ROOT,
    flip,
    needs_real_data,
    read_payloads,
    run_process,
    save_image,
    write_records,
)

# A folder, a split, and the files that the reader needs for the same records.
DATASETS = [
    ("coords.gz", None, ""),
    ("pairs", "val", ""),
    ("proteins", None, ""),
    ("pyramid", None, "/*-r07.tfrecords"),
    ("facies", "test", "/TestData/*-1r06.tfrecords"),
    ("facies/TestData/TestData-2probimages.tfrecords", None, ""),
    ("tiles", None, ""),
    ("mixed", "train", ""),
    ("patches", "train", ""),
    ("spectra-records", "train", ""),
]


def plain(value):
    if isinstance(value, tf.RaggedTensor):
        return value.to_list()
    return (
        value.numpy().decode() if value.dtype == tf.string and value.shape == () else value.numpy()
    )


def assert_as_the_reader(dataset, reader, most=40):
    assert dataset.cardinality() == len(reader)
    for loaded, read in zip(dataset.take(most), reader[:most], strict=True):
        assert loaded.keys() == read.keys()
        for name, value in read.items():
            np.testing.assert_array_equal(plain(loaded[name]), value, name)
            if isinstance(value, np.ndarray) and value.dtype != object:
                assert np.can_cast(value.dtype, loaded[name].dtype.name)


def numbered(folder, counts, name="train", **columns):
    """Files whose records count up, written by TensorFlow."""
    edges = np.cumsum([0, *counts]).tolist()
    for at in range(len(counts)):
        records = [
            {"n": [n], **{key: of(n, at) for key, of in columns.items()}}
            for n in range(edges[at], edges[at + 1])
        ]
        path = folder / f"{name}-{at:05d}-of-{len(counts):05d}"
        write_records(path, map(encode_example, records), "GZIP" if at % 2 else None)
    return folder


def values(dataset, name="n"):
    return [each for batch in dataset.batch(999) for each in batch[name].numpy().tolist()]


@pytest.mark.parametrize(("path", "split", "files"), DATASETS)
def test_the_demos_datasets(path, split, files, demo):
    dataset = recordmill.load(demo / path, split, shuffle=False)
    reader = recordmill.RecordReader(f"{demo / path}{files}", decode="schema", split=split)
    assert_as_the_reader(dataset, reader)
    if path != "proteins":
        assert all(each.shape.is_fully_defined() for each in dataset.element_spec.values())
    # This refuses any op that holds Python or other state.
    policy = tf.data.experimental.ExternalStatePolicy.FAIL
    graph = recordmill.load(demo / path, split)._as_serialized_graph(external_state_policy=policy)
    assert b"PyFunc" not in graph.numpy()


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_what_releases_stored(version, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures" / version, tmp_path, dirs_exist_ok=True)
    patterns = ["pairs/train-*", "tiles", "build/train-*"]
    if version == "v1":
        patterns = ["coords", "pairs", "proteins", "tiles", "pyramid", "facies/*/*1r02*"]
    for pattern in patterns:
        reader = recordmill.RecordReader(tmp_path / pattern, decode="schema")
        assert_as_the_reader(recordmill.load(tmp_path / pattern, "all", shuffle=False), reader)


def write_odd_pairs(folder, kinds):
    rng = np.random.default_rng(0)
    for name in kinds:
        mode, _, suffix = name.partition(".")
        if mode == "deep":
            image = Image.fromarray(rng.integers(0, 1 << 16, (9, 12), np.uint16))
        else:
            image = Image.fromarray(rng.integers(0, 4, (9, 12, 4), np.uint8) * 80)
            image = (
                image.convert("RGB").convert(mode.removesuffix("t")) if mode != "RGBA" else image
            )
        clear = {"transparency": (0, 0, 0) if mode == "RGBt" else 0} if mode.endswith("t") else {}
        save_image(folder / f"images/{mode}{suffix}.{suffix}", image, **clear)
        save_image(folder / f"masks/{mode}{suffix}.png", rng.integers(0, 300, (9, 12), np.uint16))
    return [
        *("pairs", f"--image_dir={folder}/images", f"--mask_dir={folder}/masks", "--image_glob=*"),
        *("--mask_pattern={stem}.png", "--train_size=1", "--validation_size=0", "--shards=1"),
        f"--output_dir={folder}/out",
    ]


def build_odd_images(folder, kinds):
    """`build` takes images that `pairs` refuses to mix."""

    def convert(sample):
        yield {"image": recordmill.EncodedImage(Path(sample.path).read_bytes(), is_mask=False)}

    write_odd_pairs(folder, kinds)
    config = recordmill.BuildConfig(
        inputs=f"{folder}/images/*", convert=convert, output_dir=folder / "out", threads=1
    )
    recordmill.run(config)
    return folder / "out"


KINDS = "deep.png L.png LA.png RGBA.png P.png Pt.png RGBt.png Lt.png 1.png L.jpg RGB.jpg"


@pytest.mark.parametrize(
    ("kinds", "dtype", "channels"),
    [
        ("deep.png deep.tif", "uint16", 1),
        ("RGBA.png Pt.png RGBt.png", "uint8", 4),
        ("LA.png Lt.png", "uint8", 2),
        ("RGB.jpg P.png RGB.bmp P.gif", "uint8", 3),
    ],
)
def test_bits_and_channels_are_kept(kinds, dtype, channels, cli, tmp_path):
    cli(*write_odd_pairs(tmp_path, kinds.split()))
    dataset = recordmill.load("out", shuffle=False)
    assert dataset.element_spec["image"] == tf.TensorSpec((9, 12, channels), dtype)
    assert dataset.element_spec["mask"] == tf.TensorSpec((9, 12, 1), "uint16")
    assert_as_the_reader(dataset, recordmill.RecordReader("out", decode="schema"))


def test_images_of_every_kind_in_one_dataset(tmp_path):
    dataset = recordmill.load(build_odd_images(tmp_path, KINDS.split()), shuffle=False)
    assert dataset.element_spec["image"] == tf.TensorSpec((9, 12, None), "uint16")
    assert_as_the_reader(dataset, recordmill.RecordReader(tmp_path / "out", decode="schema"))


def test_datasets_of_two_depths_are_not_mixed(cli, tmp_path):
    for kind in ("deep", "L"):
        cli(*write_odd_pairs(tmp_path / kind, [f"{kind}.png"]))
    with pytest.raises(RecordmillError, match="'image' is uint16 in"):
        recordmill.load(["deep/out", "L/out"])


@pytest.mark.parametrize(("compression", "message"), [("ZLIB", "ZLIB"), (None, "first header")])
def test_no_file_of_records_is_passed_over(compression, message, tmp_path):
    write_records(tmp_path / "part-9", [b"a"])
    other = write_records(tmp_path / ("rest" if compression else "part-10"), [b"b"], compression)
    if not compression:
        flip(other, 0)
    with pytest.raises(RecordmillError, match=message):
        recordmill.load(tmp_path)


def test_the_forms_of_images_survive_an_update_and_need_no_scan(cli, tmp_path, monkeypatch):
    cli(*write_odd_pairs(tmp_path, ["L.jpg"]))
    assert cli(*write_odd_pairs(tmp_path / "more", ["L.png"]), "--json").json["records"] == 1
    for folder in ("images", "masks"):
        shutil.copytree(tmp_path / "more" / folder, tmp_path / folder, dirs_exist_ok=True)
    assert cli(*write_odd_pairs(tmp_path, []), "--json").json["changes"]["reused"] == 1
    monkeypatch.setattr("recordmill.reading.contents.image_form", None)
    dataset = recordmill.load("out", shuffle=False)
    assert dataset.element_spec["image"] == tf.TensorSpec((9, 12, 1), "uint8")
    assert_as_the_reader(dataset, recordmill.RecordReader("out", decode="schema"))


def test_what_cannot_be_loaded_says_why(demo, cli, tmp_path):
    cli(*write_odd_pairs(tmp_path, ["deep.tif"]), "--keep_bytes")
    write_records("empty/a.tfrecord", [])
    write_records("two/a.tfrecord", [encode_example({"a": b"x"}), encode_example({"a": [1]})])
    for path, options, message in [
        ("out", {}, "TIFF files, which TensorFlow cannot decode"),
        ("empty", {}, "holds no record"),
        ("two", {}, "different types"),
        (demo / "pairs", {}, "several splits: train, val, test"),
        (demo / "pairs", {"split": "tain"}, "has no split tain"),
        (demo / "proteins", {"batch_size": 2}, "cannot be stacked"),
        (demo / "tiles", {"balance": "image"}, "It has slide, loc_x, loc_y"),
        (demo / "proteins", {"worker_count": 999}, "cannot share"),
    ]:
        with pytest.raises(RecordmillError, match=message):
            recordmill.load(path, **options)
    shutil.copytree(demo / "mixed", "cut")
    (tmp_path / "cut/train-00001-of-00004").unlink()
    with pytest.raises(RecordmillError, match="missing"):
        recordmill.load("cut")
    kept = recordmill.load("cut", check_manifest=False)
    assert len(kept) == len(list(kept)) < len(recordmill.load(demo / "mixed"))


@pytest.mark.slow
def test_shuffling_and_batches(tmp_path):
    dataset = recordmill.load(numbered(tmp_path, [300, 0, 500, 201]), "train", seed=3)
    first, second = values(dataset), values(dataset)
    assert sorted(first) == sorted(second) == list(range(1001))
    assert first != second
    assert abs(np.corrcoef(first, range(1001))[0, 1]) < 0.15
    assert values(recordmill.load(tmp_path, seed=3)) == first != values(recordmill.load(tmp_path))
    batches = recordmill.load(tmp_path, seed=3, batch_size=100)
    assert (len(batches), values(batches.unbatch())) == (11, first)
    assert values(recordmill.load(tmp_path, seed=3, epochs=2))[:1001] == first
    assert recordmill.load(tmp_path, epochs=None).cardinality() == tf.data.INFINITE_CARDINALITY
    starts = {values(recordmill.load(tmp_path, seed=s, shuffle_mb=1e-6))[0] for s in range(12)}
    assert starts == {0, 300, 800}


def worker_steps(path, split, workers, **options):
    """Returns the numbers in each worker's steps."""
    datasets = [
        recordmill.load(path, split, worker_index=at, worker_count=workers, **options)
        for at in range(workers)
    ]
    steps = [[np.ravel(each["n"]).tolist() for each in dataset] for dataset in datasets]
    assert list(map(len, datasets)) == list(map(len, steps))
    return steps


def served(steps):
    return sorted(n for own in steps for step in own for n in step)


@pytest.mark.parametrize(
    ("counts", "workers", "options"),
    [
        ([9], 2, {"batch_size": 4}),
        ([7], 3, {"batch_size": 2, "epochs": 2, "shuffle": False}),
        ([5, 90, 1, 0, 7], 4, {"batch_size": 5}),
        ([5, 5], 3, {"batch_size": 8}),
        ([4, 5], 3, {}),
    ],
)
def test_workers_take_equal_steps_and_each_record_once(counts, workers, options, tmp_path):
    steps = worker_steps(numbered(tmp_path, counts, "test"), "test", workers, **options)
    assert len(set(map(len, steps))) == 1
    assert served(steps) == sorted([*range(sum(counts))] * options.get("epochs", 1))
    assert all(0 < len(step) <= options.get("batch_size", 1) for own in steps for step in own)


def test_equal_steps_of_records_that_are_parsed_singly(demo):
    total = len(recordmill.load(demo / "pairs", "train"))
    shares = [
        recordmill.load(
            demo / "pairs", "train", batch_size=2, worker_index=at, worker_count=workers
        )
        for workers in [(total - 1) // 2]
        for at in (0, workers - 1)
    ]
    assert [[len(each["image"]) for each in share] for share in shares] == [[1, 1], [2, 1]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"batch_size": 1, "shuffle": False}, {"balance": "file"}], ids=str
)
def test_single_records_are_filled_up_for_training(options, tmp_path):
    numbered(tmp_path, [4, 6], file=lambda n, file: [file])
    steps = worker_steps(tmp_path, "train", 3, **options)
    assert list(map(len, steps)) == [4, 4, 4]
    assert "balance" in options or set(served(steps)) == set(range(10))


def test_evaluation_repeats_no_record(tmp_path):
    numbered(tmp_path, [10], "val")
    with pytest.raises(RecordmillError, match="equal_steps=False"):
        recordmill.load(tmp_path, "val", worker_index=2, worker_count=3)
    assert served(worker_steps(tmp_path, "val", 3, equal_steps=False)) == list(range(10))


def test_a_strategy_shares_out_one_file(tmp_path):
    from tensorflow.python.distribute.input_ops import auto_shard_dataset

    numbered(tmp_path, [50])
    shares = [values(auto_shard_dataset(recordmill.load(tmp_path), 2, at)) for at in range(2)]
    assert sorted(shares[0] + shares[1]) == list(range(50))


def test_folds(tmp_path):
    for fold in range(3):
        numbered(tmp_path, [fold + 1], f"fold{fold}")
    assert len(recordmill.load(tmp_path, folds=[0, 2])) == 4
    assert len(recordmill.RecordReader(tmp_path, folds=[0, 2])) == 4
    assert len(recordmill.load(tmp_path, "all")) == len(
        recordmill.RecordReader(tmp_path, split="all")
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("counts", "label"),
    [
        ([3000, 100, 900], lambda n, file: [file]),
        ([2000, 2000], lambda n, file: b"rare" if n % 20 == 0 else b"usual"),
        ([400, 10] * 10, lambda n, file: b"slide %d" % file),
    ],
    ids=["files", "mixed", "many"],
)
def test_balance(counts, label, tmp_path):
    dataset = recordmill.load(numbered(tmp_path, counts, label=label), balance="label")
    drawn, numbers = values(dataset, "label"), set()
    assert len(drawn) == len(dataset) == sum(counts)
    for share, margin in (drawn, 0.15), (drawn[:1000], 0.5):
        seen = Counter(share)
        assert list(seen.values()) == pytest.approx(
            [len(share) / len(seen)] * len(seen), rel=margin
        )
    for _ in range(6):
        numbers.update(values(dataset))
    assert len(numbers) > 0.93 * sum(counts), "each epoch must draw anew from the large classes"


@pytest.mark.slow
def test_slides_are_balanced_without_a_scan(demo, cli, monkeypatch):
    cli(
        *("tiles", "--slides", demo / "cohort/slides", "--tile_px=32", "--tile_um=16"),
        *("--samples", demo / "cohort/patients.csv", "--keep_columns=patient", "--output_dir=out"),
    )
    monkeypatch.setattr("recordmill.reading.choice.weights._MOST_VALUES", 0)
    for name in ("slide", "patient"):
        dataset = recordmill.load("out", balance=name)
        seen = Counter(values(dataset, name))
        assert max(seen.values()) <= 1.1 * min(seen.values())
    assert_as_the_reader(
        recordmill.load("out", shuffle=False), recordmill.RecordReader("out", decode="schema")
    )


RESUME = """
import json, sys, recordmill, numpy as np, tensorflow as tf
found = []
for at, (path, options, count) in enumerate(json.loads(sys.argv[1])):
    iterator = iter(recordmill.load(path, **options).repeat())
    tf.train.Checkpoint(iterator=iterator).read(f"saved{at}").assert_consumed()
    batches = [next(iterator) for _ in range(count)]
    found.append([repr(tf.nest.map_structure(lambda t: np.array(t).tolist(), e)) for e in batches])
print(json.dumps(found))
"""


@pytest.mark.slow
def test_a_checkpoint_goes_on_in_a_new_process(demo, tmp_path):
    small = str(
        numbered(
            tmp_path / "small",
            [30, 7, 25],
            label=lambda n, file: [min(n % 7, 1)],
            file=lambda n, file: [file],
        )
    )
    runs = [
        (small, {"seed": 1}, 150),
        (small, {"batch_size": 8, "worker_index": 1, "worker_count": 2}, 12),
        (small, {"batch_size": 4, "worker_count": 3}, 9),
        (small, {"worker_count": 3}, 40),
        (small, {"balance": "label", "epochs": 2}, 150),
        (small, {"balance": "file", "epochs": None}, 150),
        (str(demo / "pairs"), {"split": "val"}, 9),
    ]
    expected = []
    for at, (path, options, count) in enumerate(runs):
        iterator = iter(recordmill.load(path, **options).repeat())
        for _ in range(count // 2 + 1):
            next(iterator)
        tf.train.Checkpoint(iterator=iterator).write(str(tmp_path / f"saved{at}"))
        later = (next(iterator) for _ in range(count))
        expected.append(
            [repr(tf.nest.map_structure(lambda t: np.asarray(t).tolist(), e)) for e in later]
        )
    result = run_process("-c", RESUME, json.dumps(runs), command=[sys.executable], cwd=tmp_path)
    assert json.loads(result.stdout) == expected


def test_records_of_any_tool(tmp_path):
    records = [{"one": [1], "some": [1, 2], "name": b"a"}, {"one": [2], "some": [3], "rare": [9]}]
    dataset = recordmill.load(
        write_records(tmp_path / "a", map(encode_example, records)), shuffle=False
    )
    assert [{key: e.numpy().tolist() for key, e in record.items()} for record in dataset] == [
        {"one": 1, "some": [1, 2], "name": [b"a"], "rare": []},
        {"one": 2, "some": [3], "name": [], "rare": [9]},
    ]


def foreign_files():
    expected = json.loads((REAL_DATA / "records/expected.json").read_text())
    return [REAL_DATA / "records" / name for name in expected]


def flat(value):
    if isinstance(value, list):
        return [each for item in value for each in flat(item)]
    if isinstance(value, tf.RaggedTensor):
        return flat(value.flat_values)
    return np.ravel(tf.reshape(value, [-1]).numpy() if tf.is_tensor(value) else value).tolist()


def present(record):
    return {key: flat(value) for key, value in record.items() if flat(value)}


@pytest.mark.slow
@needs_real_data
def test_the_real_foreign_files():
    for path in foreign_files():
        dataset = recordmill.load(path, shuffle=False)
        if "vcf" in path.name:
            assert [each["payload"].numpy() for each in dataset] == read_payloads([path], "")
            continue
        for loaded, read in zip(
            dataset, recordmill.RecordReader(path, decode="generic"), strict=True
        ):
            assert present(loaded) == present(read)


def test_a_missing_shard_of_another_tool_is_not_passed_over(cli):
    for name in ("train-00000-of-00003", "train-00001-of-00003", "test-00000-of-00001"):
        write_records(f"gap/{name}", [encode_example({"name": name.encode()})])
    for read in recordmill.load, recordmill.RecordReader:
        with pytest.raises(RecordmillError, match="train-00002-of-00003: this shard is missing"):
            read("gap", split="train")
    assert len(recordmill.RecordReader("gap/train-00000-of-00003")) == 1
    assert len(recordmill.load("gap", "test")) == len(recordmill.load("gap/train-00000-*")) == 1
    assert len(recordmill.load("gap", "train", check_manifest=False)) == 2
    for words in (["overlap", "gap"], ["export", "gap", "--to=croissant"]):
        assert cli(*words, expect=1).err.count("this shard is missing") == 1
    assert "this shard is missing" in cli("repack", "gap", "--output=re/x", expect=1).err
    assert "record twice" in cli("repack", "gap/test-*", "--output=gap/x").out


@pytest.mark.slow
def test_datasets_that_disagree_are_not_mixed(demo, cli, tmp_path):
    for name, classes in {"a": "dwarf,giant", "b": "giant,dwarf", "c": "dwarf,giant,nova"}.items():
        cli(
            *("build", f"--inputs={demo}/spectra", f"--convert={demo}/mine.py:convert"),
            *(f"--samples={demo}/stars.csv", "--stratify_column=type", "--keep_columns=type"),
            *(f"--classes={classes}", f"--output_dir={name}", "--max_rejects=all"),
        )
    assert len(recordmill.load(["a", "c"])) == 2 * len(recordmill.load("a"))
    mixes = {
        "stands for dwarf in one": ["a", "b"],
        "no one description": [demo / "pairs", demo / "patches"],
    }
    for reason, paths in mixes.items():
        with pytest.raises(RecordmillError, match=reason):
            recordmill.load(paths, "train")
        assert reason in cli("repack", *paths, "--output=re/x", expect=1).err
    assert "several kinds" in cli("repack", demo / "pyramid", "--output=re/x", expect=1).err
    cli("pyramids", f"--image_dir={demo}/stains", "--resolution=8", "--output_dir=small")
    with pytest.raises(RecordmillError, match="several kinds or sizes"):
        recordmill.load([demo / "pyramid", "small"])
    with pytest.raises(RecordmillError, match="stands for dwarf in one"):
        recordmill.RecordReader(["a", "b"], decode="schema")
    cli("repack", "a", "c", "--output=both/x")
    with pytest.raises(RecordmillError, match="records would come twice"):
        recordmill.load(["a", "both"])
    assert "nova" in (tmp_path / "both/.recordmill/x.manifest.json").read_text()


@pytest.mark.parametrize(("dataset", "split"), [("pyramid", "all"), ("facies", "train")])
def test_the_reader_takes_the_same_level(dataset, split, demo):
    reader = recordmill.RecordReader(demo / dataset, split=split)
    assert len(reader) == len(recordmill.load(demo / dataset, split))


def test_one_fold_or_an_array_of_them(tmp_path):
    for fold in range(3):
        write_records(tmp_path / f"fold{fold}.tfrecord", [encode_example({"fold": [fold]})])
    for folds, expected in (0, [0]), (np.array([0, 2]), [0, 2]):
        found = recordmill.load(tmp_path, folds=folds, shuffle=False)
        assert [int(each["fold"]) for each in found] == expected
    with pytest.raises(ValueError, match=r"^seed must"):
        recordmill.load(tmp_path, "all", seed=None)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"balance": "file"}, {"balance": "odd"}], ids=str)
def test_the_global_seed_has_no_say(options, tmp_path):
    numbered(tmp_path, [20, 5], file=lambda n, file: [file], odd=lambda n, file: [n % 2])
    orders = []
    try:
        for global_seed in (None, 0, 7):
            tf.random.set_seed(global_seed)
            dataset = recordmill.load(tmp_path, seed=1, **options)
            orders.append((values(dataset), values(dataset)))
    finally:
        tf.random.set_seed(None)
    assert orders[0] == orders[1] == orders[2]
    assert orders[0][0] != orders[0][1]


def test_sequences_are_padded_in_their_steps_and_their_values(tmp_path):
    with tf.io.TFRecordWriter(str(tmp_path / "steps.tfrecord")) as writer:
        for steps in [[1], [2, 3]], [[4]]:
            message = tf.train.SequenceExample()
            for step in steps:
                message.feature_lists.feature_list["n"].feature.add().int64_list.value.extend(step)
            writer.write(message.SerializeToString())
    (batch,) = recordmill.load(tmp_path, shuffle=False, batch_size=2, varying="padded")
    assert batch["n"].numpy().tolist() == [[[1, 0], [2, 3]], [[4, 0], [0, 0]]]
