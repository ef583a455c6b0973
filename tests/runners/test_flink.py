import os
import subprocess
import types
from pathlib import Path

import psutil
import pytest
import yaml
from apache_beam.options.pipeline_options import StandardOptions
from apache_beam.runners.portability.flink_runner import FlinkRunner

from recordmill import UsageError
from recordmill.cores import usable_cores
from recordmill.runners import cluster
from recordmill.runners.options import check_beam_args, pipeline_options
from tests.cases import CASES, comparable, coordinates, make_inputs
from tests.helpers import RECORDMILL, snapshot
from tests.runners.servers import wait_until

REMOTE = "--flink_master=127.0.0.1:1"


@pytest.mark.xdist_group("flink")
def test_a_python_worker_killed_mid_job(flink, cli, tmp_path):
    make_inputs(tmp_path / "in")
    local, remote = (
        coordinates(tmp_path / "in", tmp_path / out, "--per_partition=5e6")
        for out in ("local", "out")
    )
    cli(*local)
    with subprocess.Popen([*RECORDMILL, *remote, *flink]) as driver:
        # Only a part of the output is this large.
        staging = tmp_path / "out/.recordmill"
        wait_until(lambda: any(file.stat().st_size > 1e6 for file in staging.rglob("*")), 200)
        children = psutil.Process(driver.pid).children(recursive=True)
        next(child for child in children if "SdkHarness" in " ".join(child.cmdline())).kill()
        assert driver.wait() == 0
    found, expected = (comparable("", snapshot(tmp_path / out)) for out in ("out", "local"))
    assert found == expected


def prepared(folder, *flags):
    options = pipeline_options(check_beam_args(["--runner=FlinkRunner", *flags], ()))
    cluster.prepare(options, ["gs://bucket/data"], str(folder))
    return options.get_all_options(retain_unknown_options=True)


def test_the_embedded_master_gets_its_settings(tmp_path):
    settings = prepared(tmp_path, "--number-of-execution-retries=2")
    assert "--add-opens=java.base/java.nio=ALL-UNNAMED" in settings["job_server_jvm_properties"]
    assert settings["parallelism"] == usable_cores()
    assert settings["number_of_execution_retries"] == "2"
    assert not settings["extra_packages"]


@pytest.mark.parametrize(
    ("flags", "processes"),
    [
        (["--parallelism=7"], 7),
        (["--parallelism=7", "--sdk_worker_parallelism=1"], 1),
        (["--parallelism=70", REMOTE, "--environment_type=EXTERNAL"], 0),
    ],
)
def test_slots_do_not_share_one_python_process(flags, processes, tmp_path):
    assert int(prepared(tmp_path, *flags)["sdk_worker_parallelism"]) == processes


@pytest.mark.parametrize("way", ["--flink_submit_uber_jar", "--artifacts_dir=gs://b/a"])
def test_a_wheel_must_be_able_to_reach_the_cluster(way, tmp_path):
    with pytest.raises(UsageError, match=way.partition("=")[0]):
        prepared(tmp_path, REMOTE)
    assert prepared(tmp_path, REMOTE, way)["extra_packages"]


@pytest.fixture
def submissions(monkeypatch):
    """Collects the configuration that a job server would start with. The user then interrupts."""
    seen = []

    def interrupt():
        raise KeyboardInterrupt

    def submit(runner, pipeline, options):
        folder = os.environ.get("FLINK_CONF_DIR")
        seen.append(folder and yaml.safe_load(Path(folder, "config.yaml").read_text()))
        options.view_as(StandardOptions).runner = None
        return types.SimpleNamespace(wait_until_finish=interrupt, cancel=lambda: None)

    monkeypatch.delenv("FLINK_CONF_DIR", raising=False)
    monkeypatch.setattr(FlinkRunner, "run_pipeline", submit)
    return seen


def test_embedded_network_buffers_follow_the_graph(submissions, cli, tmp_path):
    make_inputs(tmp_path / "in", is_small=True)
    (tmp_path / "config.yaml").write_text("mine: 1")
    for case, flag in [
        ("pairs", "--parallelism=2"),
        ("pairs", "--parallelism=32"),
        ("pairs-auto", "--parallelism=32"),
        ("pairs", f"--flink_conf_dir={tmp_path}"),
    ]:
        cli(*CASES[case]("in", "out"), "--runner=FlinkRunner", flag, expect=1)
    small, wide, long = (
        int(each["taskmanager.memory.network.min"][:-1]) for each in submissions[:3]
    )
    # An edge needs p * (p + 2) buffers of 32 KiB, 34 MiB here. There are three or more.
    assert small == 64
    assert 3 * 34 < wide < long
    assert submissions[3] == {"mine": 1}
    assert "FLINK_CONF_DIR" not in os.environ


def test_ctrl_c_says_that_a_remote_job_goes_on(submissions, cli, tmp_path, caplog):
    make_inputs(tmp_path / "in", is_small=True)
    flags = ["--runner=FlinkRunner", REMOTE, "--environment_type=LOOPBACK"]
    cli(*CASES["pairs"]("in", "out"), *flags, expect=1)
    assert submissions == [None]
    assert "flink cancel" in caplog.text
