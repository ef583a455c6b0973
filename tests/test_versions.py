"""Every run that changes something commits a version, which stays until it is pruned."""

import csv
import itertools
import json
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

from recordmill import storage
from recordmill.dataset import commit
from recordmill.dataset.layout import Destination
from recordmill.errors import RecordmillError
from recordmill.jobs.facies.demo import make_channels
from recordmill.jobs.tiles.demo import write_slide
from recordmill.schemas.example import Example
from tests.helpers import (
    ROOT,
    coordinates_command,
    read_levels,
    read_payloads,
    save_image,
    save_volume,
)

CONVERTER = """
def convert(sample):
    for word in sample.read_bytes().decode().split():
        yield {"word": word}
"""


def write(**texts):
    Path("in").mkdir(exist_ok=True)
    for name, text in texts.items():
        Path("in", name).write_text(text)


@pytest.fixture
def build(cli):
    Path("words.py").write_text(CONVERTER)
    write(a="a1 a2", b="b1 b2 b3", c="c1")

    def run(*flags, out="out", expect=0):
        words = "build", "--inputs=in", "--convert=words.py:convert", f"--output_dir={out}"
        return cli(*words, *flags, "--json", expect=expect).json

    return run


def words(folder="out", compression=""):
    """As TensorFlow reads them, by the documented names."""
    payloads = read_payloads(sorted(Path(folder).glob("*-of-*")), compression)
    features = (Example.FromString(each).features.feature for each in payloads)
    return " ".join(sorted(each["word"].bytes_list.value[0].decode() for each in features))


def numbers(cli, folder="out"):
    return [each["version"] for each in cli("versions", folder, "--json").json]


@pytest.mark.slow
def test_only_a_change_commits_a_version_and_its_id_is_its_contents(build, cli):
    first = build()
    assert (first["dataset_version"], first["history_bytes"]) == (1, 0)
    assert build()["dataset_version"] == build("--force")["dataset_version"] == 1
    write(d="d1")
    assert build()["history_bytes"] > 0
    os.remove("in/d")
    build("--compact")
    listed = cli("versions", "out", "--json").json
    assert [(each["version"], each["records"]) for each in listed] == [(1, 6), (2, 7), (3, 6)]
    assert listed[0]["id"] == listed[2]["id"] == first["dataset_id"] != listed[1]["id"]
    assert build(out="elsewhere")["dataset_id"] == first["dataset_id"]
    assert "1 gone" in cli("versions", "out").out


@pytest.mark.slow
def test_the_id_does_not_depend_on_how_the_runner_fills_the_files(build):
    first = build("--shards=auto")
    assert build("--shards=auto", "--seed=5", out="other")["dataset_id"] == first["dataset_id"]
    write(c="c2")
    assert build("--shards=auto")["dataset_id"] != first["dataset_id"]


@pytest.mark.slow
def test_diff(build, cli):
    build()
    write(a="a3", d="d1")
    os.remove("in/c")
    os.rename("in/b", "in/e")
    build("--compression=gzip")
    found = cli("diff", "out", 1, 2, "--json").json
    kinds = "added", "removed", "changed", "renamed", "moved"
    assert [found[kind] for kind in kinds] == [["d"], ["c"], ["a"], ["e"], []]
    assert found["settings"] == {"compression": ["none", "gzip"]}
    assert "renamed  b -> e" in cli("diff", "out", 1, 2).out
    build("--compression=gzip", "--train_size=0.5")
    assert len(cli("diff", "out", 2, 3, "--json").json["moved"]) == 1
    assert cli("diff", "out", 1, 9, "--json", expect=1).json["code"] == "no_such_version"


@pytest.mark.slow
@pytest.mark.parametrize("has_links", [True, False])
def test_checkout_and_prune(has_links, build, cli, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(1, "Operation not permitted")

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    build("--shards=2")
    write(c="c2")
    build("--shards=3")
    cli("checkout", "out", 2, "--to=second")
    assert cli("checkout", "out", 1, "--json").json["dataset_version"] == 3
    assert words() == "a1 a2 b1 b2 b3 c1"
    assert Path("second/train-00000-of-00003").exists()
    assert "is not empty" in cli("checkout", "out", 1, "--to=second", expect=1).err

    assert cli("prune", "out", "--keep=1", "--json").json["deleted"] == [1, 2]
    assert "Version 2 of the dataset" in cli("checkout", "out", 2, expect=1).err
    assert words("second") == "a1 a2 b1 b2 b3 c2"
    cli("verify", "out", "second")
    summary = build("--shards=3", "--keep_versions=1")
    assert (numbers(cli), summary["history_bytes"], words()) == ([4], 0, words("second"))


@pytest.mark.slow
def test_a_checkout_does_not_forget_the_splits_of_later_inputs(build, cli):
    build("--train_size=0.5")
    write(**{f"n{number}": f"n{number}" for number in range(8)})
    build("--train_size=0.5")
    before = {path.name.split("-")[0] for path in Path("out").glob("*-of-*")}
    test = sorted(read_payloads(sorted(Path("out").glob("test-*")), ""))
    assert before == {"train", "test"}

    cli("checkout", "out", 1)
    write(**{f"m{number}": f"m{number}" for number in range(8)})
    build("--train_size=0.5")
    now = read_payloads(sorted(Path("out").glob("test-*")), "")
    assert sorted(each for each in now if b"\x02m" not in each) == test


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [["--shards=2"], ["--compression=gzip"], ["--shards=auto"], ["--shuffle=records"]]
)
def test_an_input_is_taken_out_of_every_version(flags, build, cli):
    compression = "GZIP" if "--compression=gzip" in flags else ""
    build(*flags)
    write(d="d1")
    build(*flags)
    assert "has an input 'x'" in cli("prune", "out", "--input=x", expect=1).err
    withdrawn = cli("prune", "out", "--input=b", "--json").json["withdrawn"]
    assert withdrawn == [{"version": 1, "records": 3}, {"version": 2, "records": 3}]
    cli("checkout", "out", 1, "--to=first")
    assert (words("first", compression), words("out", compression)) == ("a1 a2 c1", "a1 a2 c1 d1")
    cli("verify", "out", "first")
    stored = (path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    assert not any(b"\x0a\x02b2" in content for content in stored)

    os.remove("in/b")
    write(e="e1")
    assert build(*flags)["changes"]["reused"] == 3
    assert words("out", compression) == "a1 a2 c1 d1 e1"


def test_a_pyramids_labels_lose_the_inputs_row_too(cli):
    for number, kind in enumerate("aab"):
        save_image(f"in/{kind}/{number}.png", np.full((8, 8), 50 * number, np.uint8))
    cli("pyramids", "--image_dir=in", "--folder_labels", "--no-shuffle", "--output_dir=out")
    cli("prune", "out", "--input=a/1.png")
    assert np.load("out/out-rxx.labels").tolist() == [[1, 0], [0, 1]]
    for level in Path("out").glob("*.tfrecords"):
        features = [
            Example.FromString(each).features.feature for each in read_payloads([level], "")
        ]
        assert [each["data"].bytes_list.value[0][0] for each in features] == [0, 100]


@pytest.mark.slow
def test_shards_are_read_only_and_no_more_readable_than_before(build):
    build()
    (shard,) = Path("out").glob("train-*")
    assert not shard.stat().st_mode & 0o222
    shard.chmod(0o640)
    write(d="d1")
    build()
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("out").glob("train-*")} == {0o440}


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_a_kill_at_each_step_of_a_commit_leaves_a_whole_version(build, cli, monkeypatch):
    build("--shards=2")
    write(d="d1")
    build("--shards=3")
    shutil.move("out", "start")
    destination = Destination(os.path.abspath("out"), "build", (), (), "")
    outcomes = set()
    for steps in itertools.count():
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("start", "out")
        left = iter(range(steps))

        def until_killed(act, left=left):
            def step(*arguments, **options):
                if next(left, None) is None:
                    raise Killed
                return act(*arguments, **options)

            return step

        with monkeypatch.context() as patch:
            for name in "link", "remove", "write_bytes", "create_if_absent":
                patch.setattr(storage, name, until_killed(getattr(storage, name)))
            try:
                cli("checkout", "out", 1)
                break
            except Killed:
                pass
        commit.finish_commit(destination)
        cli("verify", "out")
        outcomes.add((numbers(cli)[-1], words()))
    assert outcomes == {(2, "a1 a2 b1 b2 b3 c1 d1"), (3, "a1 a2 b1 b2 b3 c1")}


@pytest.mark.slow
def test_a_lost_version_file_is_restored_from_the_manifest(build, cli):
    build()
    write(d="d1")
    build()
    os.remove("out/.recordmill/build/versions/000002.json")
    cli("prune", "out", "--keep=2")
    assert (numbers(cli), words()) == ([1, 2], "a1 a2 b1 b2 b3 c1 d1")
    cli("verify", "out")


@pytest.mark.slow
def test_of_two_runs_only_one_commits_a_number(build, monkeypatch):
    build()
    destination = Destination(os.path.abspath("out"), "build", (), (), "")
    parent = commit.latest_version(destination)
    write(d="d1")
    build()
    monkeypatch.setattr(commit, "latest_version", lambda _: parent)
    rival = parent.model_copy(update={"run_id": "rival", "config": {}})
    sources = {
        path: destination.shard_path(e.shard) for path, e in destination.files_of(rival).items()
    }
    with pytest.raises(RecordmillError, match="Another run has committed version 2"):
        commit.commit_version(destination, rival, sources, [])
    assert words() == "a1 a2 b1 b2 b3 c1 d1"


@pytest.mark.parametrize("fixture", ["v1/pairs", "v2/pairs"])
def test_a_released_dataset_is_the_first_version_of_its_update(fixture, cli):
    shutil.copytree(ROOT / "tests/fixtures" / fixture, "out")
    released = {path.name: path.read_bytes() for path in Path("out").glob("*-of-*")}
    (first,) = cli("versions", "out", "--json").json
    for number in range(2):
        save_image(f"in/{number}.png", np.full((4, 4), number, np.uint8))
        save_image(f"in/{number}_mask.png", np.eye(4, dtype=np.uint8))
    flags = "--image_suffix=.png", "--mask_suffix=_mask.png", "--split_mode=exact", "--max_shrink=1"
    cli(
        "pairs",
        "--image_dir=in",
        "--output_dir=out",
        "--train_size=1",
        "--validation_size=0",
        *flags,
    )
    assert numbers(cli) == [1, 2]
    assert cli("checkout", "out", 1, "--json").json["dataset_id"] == first["id"]
    assert {path.name: path.read_bytes() for path in Path("out").glob("*-of-*")} == released
    cli("verify", "out")


def test_one_of_several_datasets_in_a_folder_is_named_by_a_file(build, cli):
    build()
    for name in "ab":
        cli("repack", "out", f"--output=both/{name}.tfrecord")
    assert "holds several datasets" in cli("versions", "both", expect=2).err
    assert json.loads(cli("versions", "both/a.tfrecord", "--json").out)[0]["records"] == 6


def test_a_stored_run_config_that_prunes_slides_still_opens(demo, cli):
    keys = f"slides: {demo}/slides\noutput_dir: out\ntile_px: 32\ntile_um: 64\nprune: true"
    Path("tiles.yaml").write_text(f"job: tiles\n{keys}\n")
    assert cli("run", "tiles.yaml", "--plan", "--json").json["records"]


def test_a_facies_model_keeps_its_set(cli):
    def test_set(models, *flags):
        np.save("m.npy", models)
        cli("facies", "--models=m.npy", "--output_dir=out", "--train_size=0.7", *flags)
        return set(read_payloads(["out/TestData/TestData-1r03.tfrecords"], ""))

    models = np.random.default_rng(0).integers(0, 3, (40, 8, 8), np.uint8)
    before = test_set(models[:20])
    after = test_set(models[::-1])
    assert (len(before), len(after)) == (6, 12)
    assert before < after
    assert test_set(models[:20], "--max_shrink=1") == before
    flags = "facies", "--models=m.npy", "--output_dir=out", "--train_size=0.5"
    assert "--split_mode exact" in cli(*flags, expect=2).err
    assert not before <= test_set(models[::-1], "--split_mode=exact")


def test_a_slide_is_taken_out_of_every_version_with_its_index_and_thumbnail(cli):
    os.mkdir("slides")
    flags = "tiles", "--slides=slides", "--tile_px=32", "--tile_um=40", "--output_dir=out"
    for seed, names in enumerate([("a", "a.1"), ("b",)]):
        for number, name in enumerate(names):
            write_slide(f"slides/{name}.tif", 300, 300, seed=2 * seed + number)
        cli(*flags)
    cli("prune", "out", "--input=a.tif")
    cli("checkout", "out", 1, "--to=first")
    for folder, left in ("first", ["a.1"]), ("out", ["a.1", "b"]):
        listed = json.loads(Path(folder, "manifest.json").read_text())
        assert sorted(listed) == [f"{name}.tfrecords" for name in left]
        assert not list(Path(folder).rglob("a.[it]*"))
        cli("verify", folder)
    os.remove("slides/a.tif")
    assert cli(*flags, "--json").json["changes"]["reused"] == 2


def test_the_id_does_not_depend_on_the_files_that_beams_sink_picks(cli, tmp_path):
    def id_of(name, *flags):
        flags = "--shards=auto", "--json", *flags
        summary = cli(*coordinates_command(tmp_path, *flags, output=f"{name}/c.gz")).json
        return summary["dataset_id"]

    # With all voxels drawn equally often, another seed gives the same records in another order.
    save_volume(tmp_path / "volume.h5", np.arange(512, dtype=np.uint8).reshape(8, 8, 8) % 4)
    assert id_of("a") == id_of("b", "--seed=1") != id_of("c", "--per_partition=256")


@pytest.mark.parametrize("kind", ["TrainingData", "TestData"])
def test_a_facies_model_goes_with_its_flip_and_its_labels(kind, cli):
    np.save("m.npy", make_channels(10)[0])
    cli("facies", "--models=m.npy", "--output_dir=out", "--train_size=0.7")

    def contents():
        return {
            (name, pixels.tobytes(), labels.tobytes())
            for name in ("TrainingData", "TestData")
            for pixels, labels in zip(
                read_levels(f"out/{name}/{name}-1r06.tfrecords"),
                np.load(f"out/{name}/{name}-4rxx.labels"),
                strict=True,
            )
        }

    before, rows = contents(), list(csv.DictReader(cli("inputs", "out").out.splitlines()))
    model = next(row["name"] for row in rows if row["split"] == kind).removesuffix(" flipped")
    cli("prune", "out", f"--input={model}")
    cli("verify", "out")
    assert contents() < before
    assert [each[0] for each in before - contents()] == [kind] * (2 if kind != "TestData" else 1)


def test_a_source_goes_with_all_its_regions(cli):
    for number in range(2):
        save_image(
            f"in/{number}.png", np.arange(256, dtype=np.uint8).reshape(32, 8) // (number + 1)
        )
    flags = "--image_dir=in", "--patch_size=8,8", "--split_axis=y", "--train_size=0.5"
    cli("patches", *flags, "--output_dir=out")
    assert cli("prune", "out", "--input=0.png", "--json").json["withdrawn"][0]["records"] == 4
    left = read_payloads(sorted(Path("out").glob("t*")), "")
    assert [b"1.png" in each for each in left] == [True] * 4
