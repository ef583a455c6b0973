"""Dask clusters that lose workers, links and drivers, or whose workers lack something."""

import json
import os
import shutil
import signal
import sys

import pytest

from recordmill.version import VERSION
from tests.cases import CASES, comparable, coordinates, make_inputs
from tests.helpers import ROOT, snapshot
from tests.runners.conftest import GUARD
from tests.runners.held import HeldJob
from tests.runners.hosts import Dask
from tests.runners.servers import wait_until

S3 = """
import pathlib, sys
import boto3

client, folder = boto3.client("s3"), pathlib.Path(sys.argv[2])
if sys.argv[1] == "put":
    client.create_bucket(Bucket="lab")
    for path in filter(pathlib.Path.is_file, folder.rglob("*")):
        client.upload_file(path, "lab", str(path))
else:
    for entry in client.list_objects_v2(Bucket="lab", Prefix=f"{folder}/")["Contents"]:
        pathlib.Path(entry["Key"]).parent.mkdir(parents=True, exist_ok=True)
        client.download_file("lab", entry["Key"], entry["Key"])
"""


def finished(driver):
    out, err = driver.communicate(timeout=200)
    assert driver.returncode == 0, err
    return json.loads(out)


def test_a_killed_driver_and_then_a_killed_worker_in_a_shuffle(network, cli, tmp_path):
    make_inputs(tmp_path / "in")
    local, remote = (coordinates("in", out, "--per_partition=9e6") for out in ("local", "out"))
    cli(*local)
    _, second = (dask := Dask(network)).start_workers("node1", "node2")

    def finished_tasks():
        return len(list((tmp_path / "out").glob(".recordmill/*.staging/work/*.finished")))

    with dask.login.driver(*remote, *dask.flags, folder=tmp_path) as driver:
        wait_until(lambda: finished_tasks() >= 20)
        assert driver.poll() is None
    with dask.login.driver(*remote, *dask.flags, "--verbose", folder=tmp_path) as driver:
        assert any("Stage Shuffle/Distribute/Gather" in line for line in driver.stderr)
        before = finished_tasks()
        wait_until(lambda: finished_tasks() > before + 3)
        os.killpg(second.pid, signal.SIGKILL)
        assert driver.poll() is None
        out, _ = driver.communicate(timeout=200)
    assert json.loads(out)["changes"]["reused"] >= 20
    assert "Remove worker" in dask.log.read_text()
    found, expected = (comparable("", snapshot(tmp_path / out)) for out in ("out", "local"))
    assert found == expected


def test_all_workers_are_killed_and_another_joins(network, cli, tmp_path):
    job, dask = HeldJob(tmp_path, cli), Dask(network)
    (first,) = dask.start_workers("node1")
    with dask.login.driver(*job.command, *dask.flags, folder=tmp_path) as driver:
        job.wait_until_held(1)
        os.killpg(first.pid, signal.SIGKILL)
        assert any("Waiting for a worker" in line for line in driver.stderr)
        job.release()
        dask.start_workers("node2")
        assert finished(driver)["records"] == 120
    job.assert_as_local()
    # Nothing is repeated but the task that was running.
    assert sum(host == "node2" for host, _ in job.calls()) <= 116


@pytest.mark.parametrize("is_given_up", [False, True])
def test_a_link_is_cut_and_restored(is_given_up, network, cli, tmp_path):
    job = HeldJob(tmp_path, cli)
    patience = {"DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL": "8s"} if is_given_up else {}
    (dask := Dask(network, **patience)).start_workers("node1", "node2")
    with dask.login.driver(*job.command, *dask.flags, folder=tmp_path) as driver:
        job.wait_until_held()
        network["node2"].set_link("down")
        if is_given_up:
            wait_until(lambda: "Remove worker" in dask.log.read_text())
        # The worker behind the cut goes on writing to the shared disk.
        job.release()
        wait_until(lambda: len(job.calls()) > 60)
        network["node2"].set_link("up")
        assert finished(driver)["records"] == 120
    job.assert_as_local()


def test_no_shared_disk(network, cli, tmp_path):
    make_inputs(tmp_path / "in")
    login = network["login"]
    for host in network.values():
        host.variables["AWS_ENDPOINT_URL"] = f"http://{login.address}:9000"
        if host is not login:
            host.hide(tmp_path)
    moto = sys.executable, "-m", "moto.server", "--host", login.address, "--port", 9000
    _, log = login.start("s3", *moto)
    (dask := Dask(network)).start_workers("node1", "node2", threads=2)
    wait_until(lambda: "Running on" in log.read_text())
    login.run(sys.executable, "-c", S3, "put", "in", folder=tmp_path)
    for case in ("coordinates", "build", "pairs-auto"):
        cli(*CASES[case]("in", f"local/{case}"), "--direct_num_workers=1")
        words = CASES[case]("s3://lab/in", f"s3://lab/out/{case}")
        # The converter's file is on the driver's disk alone.
        words = [word.replace("--convert=s3://lab/", "--convert=") for word in words]
        login.recordmill(*words, *dask.flags, folder=tmp_path)
    login.run(sys.executable, "-c", S3, "get", "out", folder=tmp_path)
    for case in ("coordinates", "build", "pairs-auto"):
        found, expected = (snapshot(tmp_path / out / case) for out in ("out", "local"))
        assert comparable(case, found) == comparable(case, expected)


def test_unfit_workers_are_named_before_any_work(network, tmp_path):
    make_inputs(tmp_path / "in", is_small=True)
    for name in ("none", "bare", "private", "numpy/numpy-1.0.dist-info"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "none/recordmill.py").write_text("raise ImportError")
    shutil.copytree(ROOT / "recordmill", tmp_path / "other/recordmill")
    (tmp_path / "other/recordmill/engine/more.py").touch()
    (tmp_path / "bare/gemmi.py").write_text("raise ImportError")
    (tmp_path / "numpy/numpy-1.0.dist-info/METADATA").write_text("Name: numpy\nVersion: 1.0\n")
    (dask := Dask(network)).start_workers("node1")

    def refusal(case, out="out"):
        command = [*CASES[case]("in", out), *dask.flags, "--json"]
        failure = json.loads(dask.login.recordmill(*command, folder=tmp_path, expect=1).stdout)
        assert failure["code"] == "unfit_worker"
        assert not list((tmp_path / out).glob(".recordmill/*.staging"))
        assert "node1" not in failure["error"]
        return failure["error"]

    network["node2"].hide(tmp_path / "private")
    network["node2"].hide(tmp_path / "in/pairs")
    (worker,) = dask.start_workers("node2", PYTHONPATH=f"{GUARD}:{tmp_path}/bare")
    assert "on node2 does not see the output folder" in refusal("facies", "private/out")
    assert f"on node2 does not see the input {tmp_path}/in/pairs/" in refusal("pairs")
    assert 'pip install ".[proteins]"' in refusal("proteins")
    for folder, words in {
        "none": "has no recordmill",
        "other": f"has recordmill {VERSION} (code",
        "numpy": "has numpy 1.0, and",
    }.items():
        os.killpg(worker.pid, signal.SIGKILL)
        (worker,) = dask.start_workers("node2", PYTHONPATH=f"{GUARD}:{tmp_path / folder}")
        assert f"on node2 {words}" in refusal("facies")


def test_an_unfit_worker_that_joins_late_and_a_lost_scheduler(network, cli, tmp_path):
    job, dask = HeldJob(tmp_path, cli), Dask(network)
    network["node2"].hide(tmp_path / "in")
    with dask.login.driver(*job.command, *dask.flags, folder=tmp_path) as driver:
        assert any("Waiting for a worker" in line for line in driver.stderr)
        (worker,) = dask.start_workers("node2")
        assert "on node2 does not see the input" in json.loads(driver.communicate()[0])["error"]
    os.killpg(worker.pid, signal.SIGKILL)
    dask.start_workers("node1")
    flags = [*dask.flags, "--dask_connection_timeout=3"]
    with dask.login.driver(*job.command, *flags, folder=tmp_path) as driver:
        job.wait_until_held(1)
        dask.scheduler.kill()
        failure = json.loads(driver.communicate(timeout=60)[0])
    assert (driver.returncode, failure["code"]) == (1, "cluster")
    assert f"{dask.address} was lost" in failure["error"]
    again = dask.login.recordmill(*job.command, *flags, folder=tmp_path, expect=1)
    assert "Cannot connect to the Dask scheduler" in again.stderr


# The converter's parent is the server that forked it, and that one's is the worker.
KILLS_ITS_WORKER = """
import psutil, time
def convert(sample):
    psutil.Process().parent().parent().kill()
    time.sleep(60)
"""


def test_an_input_that_kills_every_worker_is_named(network, tmp_path):
    (tmp_path / "bomb.txt").write_text("1")
    (tmp_path / "mine.py").write_text(KILLS_ITS_WORKER)
    dask = Dask(network, DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES=1)
    dask.start_workers("node1", "node2")
    command = ["build", "--inputs=*.txt", "--convert=mine.py:convert", "--output_dir=out", "--json"]
    result = dask.login.recordmill(*command, *dask.flags, folder=tmp_path, expect=1)
    assert json.loads(result.stdout)["code"] == "worker_died"
    assert "2 workers died on the same task" in result.stderr
    assert f"{tmp_path}/bomb.txt" in result.stderr


def test_a_worker_that_hangs_in_an_earlier_run_is_named(network, cli, tmp_path):
    job, dask = HeldJob(tmp_path, cli), Dask(network)
    dask.start_workers("node1")
    with dask.login.driver(*job.command, *dask.flags, folder=tmp_path):
        job.wait_until_held(1)
    with dask.login.driver(*job.command, *dask.flags, folder=tmp_path) as driver:
        assert "on node1, which is still busy" in driver.stderr.readline()
        job.release()
        assert finished(driver)["records"] == 120
    job.assert_as_local()


def test_a_worker_that_dask_has_paused_is_named(network, tmp_path):
    make_inputs(tmp_path / "in", is_small=True)
    # An idle worker is under 5% of its 2 GB, and one that has imported Beam is over.
    (dask := Dask(network)).start_workers("node1", DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE=0.05)
    command = [*CASES["pairs"]("in", "out"), *dask.flags]
    result = dask.login.recordmill(*command, folder=tmp_path, expect=1)
    assert f"Dask has paused the worker tcp://{network['node1'].address}" in result.stderr
