"""Canaries for the local runner, which builds on Beam's internals."""

import os
import sys
import tempfile

import psutil
import pytest

from recordmill import RecordReader
from recordmill.cores import usable_cores
from tests.helpers import (
    coordinates_command,
    data_files,
    read_payloads,
    run_process,
    running_job,
)

WATCHED = """
import sys
def watch(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "urllib.Request"):
        print("NETWORK", event, arguments, file=open({log!r}, "a"))
        raise PermissionError("this test allows no connection")
sys.addaudithook(watch)
import atexit
atexit.register(lambda: "tensorflow" in sys.modules and print("TF", file=open({log!r}, "a")))
print("started", file=open({log!r}, "a"))
"""


@pytest.mark.slow
@pytest.mark.parametrize("shards", [3, "auto"])
def test_any_number_of_workers_gives_the_same_output(shards, cli, tmp_path):
    for workers in (1, 3):
        flags = ["--per_partition", 40_000, "--shards", shards, "--direct_num_workers", workers]
        cli(*coordinates_command(tmp_path, *flags, output=f"{workers}/c.gz"))
    one, three = data_files(tmp_path / "1"), data_files(tmp_path / "3")
    if shards == "auto":
        assert len(three) > 1
        assert sorted(read_payloads(one)) == sorted(read_payloads(three))
    else:
        assert [file.read_bytes() for file in one] == [file.read_bytes() for file in three]


@pytest.mark.slow
@pytest.mark.parametrize("runner", [[], ["--runner=DirectRunner"]])
def test_no_download_no_tensorflow_and_no_proxy(runner, tmp_path):
    log = tmp_path / "log"
    (tmp_path / "sitecustomize.py").write_text(WATCHED.format(log=str(log)))
    # Nothing listens on port 9, so workers that used the proxy would fail.
    variables = {"PYTHONPATH": str(tmp_path), "http_proxy": "http://127.0.0.1:9", "no_proxy": ""}
    command = coordinates_command(tmp_path, *runner, "--direct_num_workers=2")
    run_process(*command, env=os.environ | variables)
    assert set(log.read_text().splitlines()) == {"started"}


@pytest.mark.slow
@pytest.mark.parametrize("temp", ["a%20b?c", "long" * 30])
def test_no_port_is_open_and_the_sockets_are_private(temp, tmp_path):
    with tempfile.TemporaryDirectory(temp) as folder:
        command = coordinates_command(tmp_path, "--per_partition=5e7")
        with running_job(command, env=os.environ | {"TMPDIR": folder}) as (driver, workers):
            processes = [psutil.Process(driver.pid), *workers]
            assert not [each for p in processes for each in p.net_connections("inet")]
            paths = {each.laddr for each in processes[0].net_connections("unix") if each.laddr}
            assert len(paths) == 4
            assert {os.stat(os.path.dirname(path)).st_mode & 0o777 for path in paths} == {0o700}
            driver.terminate()
            assert driver.wait() == 130
        assert not any(map(os.path.exists, paths))


@pytest.mark.slow
def test_a_workers_error_arrives_as_it_was_raised(tmp_path):
    flags = ["--per_partition=9", "--max_records=1", "--direct_num_workers=2"]
    last_line = run_process(*coordinates_command(tmp_path, *flags), expect=1).stderr.splitlines()[
        -1
    ]
    assert last_line.startswith("recordmill: 4 partitions of 9 records make 36")
    assert last_line.endswith("raise --max_records.")


@pytest.mark.slow
def test_an_interpreter_path_with_a_space(tmp_path):
    (tmp_path / "my env").symlink_to(sys.prefix)
    python = [tmp_path / "my env/bin/python", "-m", "recordmill"]
    run_process(*coordinates_command(tmp_path, "--direct_num_workers=2"), command=python)
    assert read_payloads([tmp_path / "out/coords.gz"])


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_a_containers_quota_limits_the_cores(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize(("allocated", "cores"), [("3", 3), ("64", 8), ("", 8)])
def test_a_slurm_jobs_share_limits_the_cores(allocated, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", allocated)
    assert usable_cores(tmp_path) == cores


SLOW_FIRST = """
import glob, os, time

def convert(sample):
    # The trials come before the plan.
    if not glob.glob(os.path.dirname(sample.path) + "/../out/.recordmill/*.staging/*/planned"):
        yield {"seen": -1}
        return
    others = os.path.join(os.path.dirname(sample.path), "../done")
    deadline = time.monotonic() + 20
    while sample.name == "00" and len(os.listdir(others)) < 9 and time.monotonic() < deadline:
        time.sleep(0.01)
    seen = len(os.listdir(others))
    open(os.path.join(others, sample.name), "w").close()
    yield {"seen": seen}
"""


@pytest.mark.slow
def test_a_free_worker_takes_the_tasks_that_a_slow_one_would_have_had(cli, tmp_path):
    for name in ("in", "done"):
        (tmp_path / name).mkdir()
    for number in range(10):
        (tmp_path / f"in/{number:02}").write_text("x")
    (tmp_path / "slow.py").write_text(SLOW_FIRST)
    flags = ["--no-shuffle", "--features=seen=int64", "--direct_num_workers=2"]
    cli("build", "--inputs=in", "--convert=slow.py:convert", "--output_dir=out", *flags)
    assert RecordReader("out", decode="schema")[0]["seen"] == 9
