"""Runs under Debian's SLURM, with a controller and two nodes on hosts of their own."""

import json
import os
import re
import shlex
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from tests.helpers import RECORDMILL, ROOT
from tests.runners.held import HeldJob
from tests.runners.hosts import own_network, start_slurm
from tests.runners.servers import wait_until

pytestmark = pytest.mark.xdist_group("slurm")

FLAGS = ["--runner=DaskRunner", "--dask_cluster=slurm", "--dask_cores=1"]
# It has credentials, but not the cluster's.
STRANGER = """
import sys, distributed
security = distributed.Security.temporary()
for address, security in ((sys.argv[1], security), (sys.argv[1].replace("tls", "tcp"), None)):
    try:
        distributed.Client(address, security=security, timeout=2)
    except Exception:
        print("refused")
"""
# A site's wrapper. One of its numbers is the id of another job of the same user.
SBATCH = """#!/bin/sh
echo "Project {other} has 5000 core hours left."
id=$({sbatch} "$@") || exit
{lines}
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    # A socket's path must be short.
    with (
        own_network(tmp_path_factory.mktemp("network")) as hosts,
        tempfile.TemporaryDirectory() as own,
    ):
        yield hosts["login"], start_slurm(hosts, Path(own))


@pytest.fixture
def job(cli, tmp_path, monkeypatch):
    """In a folder whose name would be a command, if it were not kept as text."""
    (folder := tmp_path / "my 'lab' $(touch ran) 100%j").mkdir()
    monkeypatch.chdir(folder)
    yield HeldJob(folder, cli)
    assert not list(tmp_path.rglob("ran"))


def test_the_manuals_command_with_a_batch_job_cancelled(slurm, job):
    login, queue = slurm
    page = (ROOT / "docs/slurm.md").read_text()
    words = shlex.split(re.search(r"^recordmill (run .*)", page, re.M)[1])
    (job.folder / "run_configs").symlink_to(ROOT / "run_configs")
    keys = [word.lstrip("-").replace("=", ": ") for word in job.command[1:]]
    (job.folder / "job.yaml").write_text("\n".join(["job: build", *keys]))
    more = ["--dask_log_dir=logs", "--dask_directives=#SBATCH --comment='a b'"]
    habits = {
        "SBATCH_PARTITION": "other",
        "SQUEUE_PARTITION": "other",
        "SCANCEL_PARTITION": "other",
    }
    with login.driver(*words, *more, folder=job.folder, CORES=1, QUEUE="short", **habits) as driver:
        job.wait_until_held()
        assert queue("--format=%k") == ["a", "b"] * 2
        (key,) = job.folder.rglob("key.pem")
        assert (key.stat().st_mode & 0o777, key.parent.stat().st_mode & 0o777) == (0o600, 0o700)
        script = login.run("scontrol", "write", "batch_script", queue()[0], "-").stdout
        address = re.search(r"tls://\S+", script)[0]
        assert login.run(sys.executable, "-c", STRANGER, address).stdout.split() == ["refused"] * 2
        first = set(queue())
        login.run("scancel", cancelled := job.calls()[-1][1])
        wait_until(lambda: job.calls()[-1][1] not in first)
        job.release()
        out, err = driver.communicate(timeout=120)
    assert json.loads(out)["records"] == 120, err
    assert f"Batch job {cancelled} has ended. Submitting another." in err
    job.assert_as_local()
    assert not queue()
    assert len(list(job.folder.glob("logs/*.err"))) == 3
    assert not list(job.folder.rglob("*.pem"))


@pytest.mark.parametrize(
    ("drivers", "workers", "variable", "limit"),
    [
        ("--mem-per-cpu=3G", "--comment=none", "SLURM_MEM_PER_NODE=2048", "2.00GiB"),
        ("--mem=3G", "--mem-per-cpu=1536", "SLURM_MEM_PER_CPU=1536", "1.50GiB"),
    ],
)
def test_a_driver_that_is_itself_a_batch_job(drivers, workers, variable, limit, slurm, job):
    login, queue = slurm
    # A converter or a prologue may call srun, which refuses two kinds of memory.
    prologue = "--dask_prologue=env | grep ^SLURM_MEM_PER_ > memory; srun true || exit"
    words = [*RECORDMILL, *job.command, *FLAGS, f"--dask_directives={workers}", prologue]
    script = f"SBATCH_MEM_PER_CPU=1G {shlex.join(map(str, words))} > driver.log 2>&1"
    login.run("sbatch", drivers, "--output=/dev/null", f"--wrap={script}", folder=job.folder)
    job.wait_until_held(1)
    (worker,) = queue("--name=recordmill")
    script = login.run("scontrol", "write", "batch_script", worker, "-").stdout
    assert f"--memory-limit {limit}" in script
    assert (job.folder / "memory").read_text().split() == [variable]
    job.release()
    wait_until(lambda: not queue())
    job.assert_as_local()


@pytest.mark.parametrize("lines", ['echo "$id;test"', "echo {other}; echo $id; echo 2026"])
def test_an_sbatch_that_prints_more_than_the_id(lines, slurm, job, tmp_path):
    login, queue = slurm
    other = login.run("sbatch", "--parsable", "--hold", "--wrap=true").stdout.strip()
    text = SBATCH.format(
        other=other, sbatch=shutil.which("sbatch"), lines=lines.format(other=other)
    )
    (tmp_path / "sbatch").write_text(text)
    (tmp_path / "sbatch").chmod(0o755)
    command = [*job.command, *FLAGS, "--dask_jobs=2", "--dask_directives=--begin=now+3600"]
    path = f"{tmp_path}:{os.environ['PATH']}"
    try:
        with login.driver(*command, folder=job.folder, PATH=path) as driver:
            assert "SLURM's queue: 2 pending (BeginTime)" in driver.stderr.readline()
            os.killpg(driver.pid, signal.SIGINT)
            driver.communicate(timeout=30)
        assert queue() == [other]
    finally:
        login.run("scancel", other)


def test_a_killed_driver_leaves_no_job_running_or_waiting(slurm, job):
    login, queue = slurm
    with login.driver(
        *job.command, *FLAGS, "--dask_jobs=4", "--dask_directives=--exclusive", folder=job.folder
    ) as driver:
        job.wait_until_held(1)
        assert len(queue("--states=PENDING")) >= 2
        os.killpg(driver.pid, signal.SIGKILL)
    wait_until(lambda: not queue(), 30)
    wait_until(lambda: not list(job.folder.rglob("*.pem")), 30)


def test_a_replacement_that_is_refused_at_first(slurm, job):
    login, queue = slurm
    with login.driver(*job.command, *FLAGS, folder=job.folder) as driver:
        job.wait_until_held(1)
        login.run("scontrol", "update", "PartitionName=short", "State=DRAIN")
        try:
            login.run("scancel", *queue())
            assert any("and trying again" in line for line in driver.stderr)
        finally:
            login.run("scontrol", "update", "PartitionName=short", "State=UP")
        job.release()
        assert json.loads(driver.communicate(timeout=120)[0])["records"] == 120
    job.assert_as_local()


def test_it_says_that_it_waits_and_ctrl_c_ends_the_wait(slurm, job):
    login, queue = slurm
    with login.driver(
        *job.command, *FLAGS, "--dask_directives=--hold", folder=job.folder
    ) as driver:
        assert "SLURM's queue: 1 pending (JobHeld" in driver.stderr.readline()
        os.killpg(driver.pid, signal.SIGINT)
        out, err = driver.communicate(timeout=30)
        assert driver.returncode == 130, out + err
    assert not queue()


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--dask_queue=nowhere", "sbatch: error: invalid partition specified: nowhere"),
        ("--dask_prologue=echo No module >&2; exit 1", "ended with:\nNo module"),
    ],
)
def test_jobs_that_cannot_start(flag, words, slurm, job):
    login, queue = slurm
    command = [*job.command, *FLAGS, "--dask_jobs=3", flag, "--json"]
    failure = json.loads(login.recordmill(*command, folder=job.folder, expect=1).stdout)
    assert failure["code"] == "cluster"
    assert words in failure["error"]
    assert not queue()
