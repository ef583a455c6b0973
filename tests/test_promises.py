"""What a release promises: its API keeps working, and what it stored keeps opening.

Each folder in tests/fixtures was written once, in its format version. Never write one again;
add one for each later version.
"""

import importlib.resources
import json
import re
import shutil

import numpy as np
import pytest

import recordmill
from recordmill.cli.flags import job_parser, names_of, positional_fields
from recordmill.loaders import GANSimDataset, TFRecordDataset
from recordmill.version import VERSION
from tests.helpers import JOBS, ROOT
from tests.public_api import PINNED, public_api

V1 = ROOT / "tests/fixtures/v1"


def test_the_public_api_is_pinned():
    pinned, present = set(PINNED.read_text().splitlines()), set(public_api())
    assert not pinned - present, "a released name, argument, flag or key must keep working"
    assert not present - pinned, "if this is meant to be public, run: python -m tests.public_api"
    assert importlib.resources.files("recordmill").joinpath("py.typed").is_file()
    assert set(dir(recordmill)) == set(recordmill.__all__)


def test_the_changelog_begins_with_this_version():
    headings = re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)
    assert headings[0] == VERSION


@pytest.mark.parametrize("job", JOBS)
def test_every_key_is_a_flag(job):
    config = JOBS[job]
    for name in config.model_fields.keys() - positional_fields(config).keys():
        for alias in names_of(name, config.model_fields[name]):
            for flag in (alias, alias.replace("_", "-")):
                assert getattr(job_parser(config, job).parse_args([f"--{flag}=1"]), name) in (
                    "1",
                    ["1"],
                )


@pytest.fixture
def v1(tmp_path):
    shutil.copytree(V1, tmp_path, dirs_exist_ok=True)
    return tmp_path


def test_version_1_is_whole_and_can_be_shown(v1, cli):
    verdict = cli("verify", v1, "--json").json
    assert verdict["files"] == verdict["files_in_manifests"] == 16
    cli("report", v1)
    assert "lost.jpg" in (v1 / "report.html").read_text()


def test_version_1_reads_by_its_own_indexes_and_schemas(v1, monkeypatch):
    monkeypatch.setattr("recordmill.reading.access.build_index", None)
    for pattern, expected in json.loads((v1 / "last_records.json").read_text()).items():
        record = recordmill.RecordReader(v1 / pattern, decode="schema")[-1]
        assert {
            key: value if isinstance(value, str) else float(np.sum(value))
            for key, value in record.items()
        } == pytest.approx(expected)
    assert recordmill.tile_at(v1 / "tiles/s.tfrecords", 100, 100).slide == "s"
    assert TFRecordDataset(v1 / "pyramid", max_label_size="full").get_minibatch_np(2)[1].sum() == 2
    assert len(GANSimDataset(v1 / "facies/TrainingData", labeltypes=[1]).get_minibatch_np(2)) == 4


def test_version_1s_run_config_replaces_its_own_output(v1, cli):
    assert cli("run", "coordinates.yaml", "--json").json["records"] == 12
    cli("verify", "coords")


def test_version_2_reads_without_its_converter(cli, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/v2", tmp_path, dirs_exist_ok=True)
    verdict = cli("verify", tmp_path, "--json").json
    assert verdict["files"] == verdict["files_in_manifests"] > 0
    cli("report", tmp_path)
    record = recordmill.RecordReader(tmp_path / "build/train-*", decode="schema")[0]
    assert (record["grid"].tolist(), record["grid"].dtype) == ([[0, 1, 2], [3, 4, 5]], "uint16")
    assert (record["name"], record["tenth"], record["count"]) == ("a", 0.1, 7)


def test_version_2s_patches_copies_and_exports(tmp_path):
    import tensorflow_datasets as tfds

    shutil.copytree(ROOT / "tests/fixtures/v2", tmp_path, dirs_exist_ok=True)
    volume = np.arange(64).reshape(4, 4, 4, 1) * 1000
    datasets = [recordmill.load(tmp_path / name, shuffle=False) for name in ("patches", "repack")]
    datasets.append(tfds.builder_from_directory(tmp_path / "tfds").as_dataset("train"))
    for dataset in datasets:
        (batch,) = dataset.batch(2).as_numpy_iterator()
        assert np.array_equal(np.concatenate(batch["image"]), volume)
        assert np.array_equal(np.concatenate(batch["mask"]), volume > 30000)
    assert recordmill.open_array(tmp_path / "partitions/af.zarr").read().shape[:3] == (4, 4, 4)


def test_version_2s_cohort_and_loader_state():
    folder = ROOT / "tests/fixtures/v2"
    slides = [
        {
            each["slide"]
            for each in recordmill.RecordReader(folder / "cohort", split=split, decode="schema")
        }
        for split in ("train", "test")
    ]
    assert sorted(map(sorted, slides)) == [["case0"], ["case1"]]
    saved = json.loads((folder / "loader_state.json").read_text())
    loader = TFRecordDataset(V1 / "pyramid", max_label_size="full", seed=3)
    loader.set_state(saved["state"])
    assert loader.get_minibatch_np(3)[0].sum(axis=(1, 2, 3)).tolist() == saved["next"]


@pytest.fixture
def v3(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/v3", tmp_path, dirs_exist_ok=True)
    return tmp_path


def test_version_3s_history_table_and_sampler_state(v3, cli):
    verdict = cli("verify", v3, "--json").json
    assert verdict["files"] == verdict["files_in_manifests"] > 0
    assert cli("diff", "build", 1, 2, "--json").json["added"] == ["d.txt"]
    for version, names in (1, ["b.txt"]), (2, ["b.txt", "d.txt"]):
        options = {"version": version, "where": {"site": "y"}, "decode": "schema"}
        assert sorted(e["name"] for e in recordmill.RecordReader("build", **options)) == names
    saved = json.loads((v3 / "sampler_state.json").read_text())
    sampler = recordmill.Sampler(recordmill.RecordReader("build"), 1, seed=3)
    sampler.load_state_dict(saved["state"])
    assert list(sampler) == saved["next"]


def test_version_3s_rows_objects_and_scans(v3, cli):
    rows = recordmill.RecordReader("rows", where={"patient": "2"}, decode="schema")
    assert sorted((each["id"], each["n"]) for each in rows) == [("r", 2), ("s", 3)]
    (photo,) = recordmill.RecordReader("objects", decode="schema")
    assert photo["boxes"].tolist() == [[0.25, 0.25, 0.75, 0.75]]
    assert photo["image/object/mask"].sum() == 16
    patches = recordmill.RecordReader("patches", decode="schema")
    ((_, volume),) = recordmill.stitch(patches, (each["image"] for each in patches))
    assert np.array_equal(volume[..., 0].T, np.arange(64).reshape(4, 4, 4))
