"""What the engine does for every job: metrics, open files, its shuffles, and what needs no Beam."""

import contextlib
import json
import os
import shutil
import sys
from collections import Counter

import pytest
from apache_beam.runners.portability.fn_api_runner.fn_runner import FnApiRunner

from recordmill import storage
from recordmill.formats.files import OpenFiles, kept_open
from recordmill.jobs.tiles import cutting
from recordmill.runners import cluster
from tests.cases import CASES, SPOILERS, make_inputs
from tests.helpers import CLUSTER, run_process

UP_TO_DATE = """
import json, sys
from recordmill.cli.main import main
for command in json.loads(sys.argv[1]):
    assert main([*command, "--direct_num_workers", "0", "--runner=DirectRunner"]) == 0
assert not {"apache_beam", "tensorflow"} & sys.modules.keys()
"""
# Each step in which one worker makes tasks for all has two, and the commit has one.
SHUFFLES = {"pairs": 6, "proteins": 6, "facies": 4, "tiles": 4, "index": 2, "partitions": 6}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    make_inputs(folder := tmp_path_factory.mktemp("engine") / "in", is_small=True)
    return folder


@pytest.fixture
def results(monkeypatch):
    ran = []

    def run(pipeline):
        ran.append(
            (pipeline.to_runner_api(), FnApiRunner().run_pipeline(pipeline, pipeline.options))
        )

    monkeypatch.setattr(cluster, "run_on_cluster", run)
    return ran


@pytest.mark.slow
def test_up_to_date_is_decided_without_beam(inputs, cli, tmp_path):
    commands = [CASES[case](inputs, tmp_path / case) for case in CASES if "auto" not in case]
    for command in commands:
        cli(*command)
    shown = run_process("-c", UP_TO_DATE, json.dumps(commands), command=[sys.executable]).stdout
    assert shown.count("up to date") == len(commands)


@pytest.mark.parametrize("case", CASES)
def test_the_metrics_agree_with_the_summary(case, inputs, results, cli, tmp_path):
    shutil.copytree(inputs, tmp_path / "in")
    if not case.startswith(("partitions", "build-rows")):
        SPOILERS[case.removesuffix("-auto")](tmp_path / "in")
    summary = cli(*CASES[case]("in", "out"), *CLUSTER, "--max_rejects=1", "--json").json
    (graph, result), counted = results[0], Counter()
    for counter in result.metrics().query()["counters"]:
        if counter.key.metric.namespace == "recordmill":
            counted[counter.key.metric.name] += counter.committed
    rejects = len(summary["rejects"])
    assert (counted["inputs"], counted["rejects"]) == (summary["inputs"] - rejects, rejects)
    assert counted["records"] == summary["records"]
    assert counted["bytes"] > summary["bytes"] / 2 or not summary["records"]
    steps = [step.spec.urn for step in graph.components.transforms.values()]
    assert (
        steps.count("beam:transform:group_by_key:v1") == SHUFFLES.get(case) or case not in SHUFFLES
    )


def test_a_worker_keeps_its_latest_files_open():
    log = []

    @contextlib.contextmanager
    def opener(name):
        log.append(f"+{name}")
        try:
            yield name
        finally:
            log.append(f"-{name}")

    with (files := OpenFiles()).in_use():
        for name in "abac":
            with kept_open(opener, name) as opened:
                assert opened == name
        with contextlib.suppress(KeyError), kept_open(opener, "c"):
            raise KeyError
    with kept_open(opener, "d"):
        files.close()
    assert " ".join(log) == "+a +b +c -b -c +d -a -d"


def test_a_finished_slide_outlives_a_failed_run(inputs, cli, tmp_path, monkeypatch):
    def cut_or_fail(grid, *arguments, tiles_of_part=cutting.tiles_of_part):
        if grid.slide.path.endswith("/slide.tif"):
            raise OSError(28, "No space left on device")
        return tiles_of_part(grid, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(cutting, "tiles_of_part", cut_or_fail)
        cli(*CASES["tiles"](inputs, "out"), expect=1)
    assert not list(tmp_path.glob("out/*.tfrecords"))
    # The splits change no tile.
    flags = "--folds=2", "--duplicates=ignore", "--json"
    assert cli(*CASES["tiles"](inputs, "out"), *flags).json["changes"]["reused"] == 1


def test_a_clusters_rejects_reach_the_driver(inputs, runner, cli, tmp_path):
    shutil.copytree(inputs, tmp_path / "in")
    spoilt = SPOILERS["pyramids"](tmp_path / "in")
    runner()
    failure = cli(*CASES["pyramids"]("in", "out"), *CLUSTER, "--json", expect=1).json
    assert [reject["path"] for reject in failure["rejects"]] == [str(spoilt)]


def test_a_scratch_file_that_someone_else_wrote_is_not_unpickled(inputs, cli, monkeypatch):
    def forged(path, data, write_bytes=storage.write_bytes, **options):
        # Loading this would make a folder.
        pickled = b"cos\nmkdir\n(Vforged\ntR."
        write_bytes(path, data[:32] + pickled if path.endswith("/listed") else data, **options)

    monkeypatch.setattr(storage, "write_bytes", forged)
    assert "changed after it was written" in cli(*CASES["pairs"](inputs, "out"), expect=1).err
    assert not os.path.exists("forged")


def test_a_file_that_is_kept_open_for_many_uses_closes(tmp_path):
    files = OpenFiles()
    with files.in_use():
        for _ in range(3000):
            with kept_open(open, tmp_path / "log", "a") as opened:
                opened.write("x")
    files.close()
    assert (tmp_path / "log").stat().st_size == 3000
