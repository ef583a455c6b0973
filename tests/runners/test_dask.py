"""Every job on a Dask scheduler and two workers, each on a host of its own."""

import json
import os
import signal
import sys
import time

import pytest

from tests.cases import CASES, SPOILERS, comparable, make_inputs
from tests.helpers import ROOT, run_process, snapshot
from tests.runners.held import INPUTS, HeldJob
from tests.runners.hosts import Dask, own_network

pytestmark = pytest.mark.xdist_group("dask")

FROM_PYTHON = """
import json, sys
import distributed, recordmill

def convert(sample):
    yield {"size": len(sample.read_bytes()), "note": open("note.txt").read()}

with distributed.Client(sys.argv[1]) as client:
    config = recordmill.BuildConfig(inputs="in/spectra/*.npy", convert=convert, output_dir="out")
    progress = {}
    summary = recordmill.run(
        config, client=client, progress=lambda stage, *rest: progress.update({stage: rest})
    )
    tasks = client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
    folders = set(client.run(lambda: __import__("os").getcwd()).values())
    print(json.dumps([summary.records, progress["Converting"], tasks, list(folders)]))
"""


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    with own_network(tmp_path_factory.mktemp("network")) as hosts:
        (cluster := Dask(hosts)).start_workers("node1", "node2", threads=2)
        yield cluster


@pytest.mark.parametrize("case", CASES)
def test_conformance(case, dask, expected, tmp_path):
    result = dask.login.recordmill(*CASES[case]("in", "out"), *dask.flags, folder=tmp_path)
    assert comparable(case, snapshot(tmp_path / "out")) == expected
    assert all(" of " in line for line in result.stderr.splitlines())
    assert not list((tmp_path / "out/.recordmill").glob("*.staging"))


def test_rows_through_a_converter(dask, cli, tmp_path):
    make_inputs(tmp_path / "in", is_small=True)
    (tmp_path / "mine.py").write_text("def convert(row):\n    yield {'y': row['x'] * 2}")
    cli(*CASES["build-rows"]("in", "local"), "--convert=mine.py:convert")
    command = *CASES["build-rows"]("in", "out"), "--convert=mine.py:convert"
    dask.login.recordmill(*command, *dask.flags, folder=tmp_path)
    found, wanted = (comparable("build", snapshot(tmp_path / out)) for out in ("out", "local"))
    assert found == wanted


def test_rejects_progress_and_json_are_those_of_a_local_run(dask, tmp_path):
    make_inputs(tmp_path / "in")
    SPOILERS["pairs"](tmp_path / "in")
    for flags, status in (([], 1), (["--max_rejects=1"], 0)):
        local, remote = (
            dask.login.recordmill(
                *CASES["pairs"]("in", out), *flags, *more, "--json", folder=tmp_path, expect=status
            )
            for out, more in (("local", []), ("out", dask.flags))
        )
        assert remote.stderr == local.stderr
        keys = "status", "code", "error", "rejects", "records", "changes", "fingerprint"
        found, wanted = ([*map(json.loads(each.stdout).get, keys)] for each in (remote, local))
        assert found == wanted
    assert json.loads(remote.stdout)["changes"]["reused"] == 23


def test_a_client_and_a_function_from_python(dask, tmp_path):
    make_inputs(tmp_path / "in")
    (tmp_path / "note.txt").write_text("beside the driver")
    result = dask.login.run(sys.executable, "-c", FROM_PYTHON, dask.address, folder=tmp_path)
    assert json.loads(result.stdout) == [24, [24, 24, "inputs"], 0, ["/"]]
    assert (tmp_path / "out/train-00000-of-00001").read_bytes().count(b"beside the driver") == 24


def test_the_profile_and_a_scheduler_file(dask, tmp_path):
    make_inputs(tmp_path / "in", is_small=True)
    (tmp_path / "job.yaml").write_text("job: index\npaths: in/records\nforce: true")
    (tmp_path / "dask.json").write_text(json.dumps({"address": dask.address}))
    profile, variables = ROOT / "run_configs/runners/dask.yaml", {"folder": tmp_path}
    for flags in ([profile], ["--runner=DaskRunner", "--dask_scheduler_file=dask.json"]):
        variables["DASK_SCHEDULER_ADDRESS"] = dask.address
        result = dask.login.recordmill("run", "job.yaml", *flags, "--verbose", **variables)
        assert "index: done: 100 records" in result.stdout
        assert "groups in" in result.stderr


def test_ctrl_c_cancels_the_work_and_the_next_run_goes_on(dask, cli, tmp_path):
    job = HeldJob(tmp_path, cli)
    with dask.login.driver(*job.command, *dask.flags, folder=tmp_path) as driver:
        job.wait_until_held()
        (tmp_path / "slow").touch()
        job.release()
        os.killpg(driver.pid, signal.SIGINT)
        assert json.loads(driver.communicate(timeout=30)[0])["status"] == "interrupted"
        assert driver.returncode == 130
    calls = len(job.calls())
    time.sleep(1)
    assert len(job.calls()) == calls < INPUTS / 2
    (tmp_path / "slow").unlink()
    result = dask.login.recordmill(*job.command, *dask.flags, "--json", folder=tmp_path)
    assert json.loads(result.stdout)["changes"]["reused"] >= 8
    job.assert_as_local()
    assert {host for host, _ in job.calls()} == {"node1", "node2"}


@pytest.mark.parametrize("case", ["pairs"])
def test_without_an_address_a_cluster_is_started_here(case, expected, tmp_path):
    run_process(*CASES[case](tmp_path / "in", tmp_path / "out"), "--runner=DaskRunner")
    assert comparable(case, snapshot(tmp_path / "out")) == expected


def test_a_worker_forgets_the_modules_of_an_earlier_run(dask, tmp_path):
    converter = "import sys\nsys.path.insert(0, 'lib')\nimport utils\n"
    converter += "def convert(sample):\n    yield {'value': utils.VALUE}"
    for project, value in [("a", "first"), ("a", "edited since"), ("b", "another project's")]:
        ((folder := tmp_path / project) / "lib").mkdir(parents=True, exist_ok=True)
        (folder / "lib/utils.py").write_text(f"VALUE = {value!r}")
        (folder / "mine.py").write_text(converter)
        for number in range(8):
            (folder / f"{number}.txt").write_text("1")
        flags = "--inputs=*.txt", "--convert=mine.py:convert", "--output_dir=out", "--force"
        dask.login.recordmill("build", *flags, *dask.flags, folder=folder)
        assert (folder / "out/train-00000-of-00001").read_bytes().count(value.encode()) == 8
