import subprocess

import psutil
import pytest

from recordmill.engine.runners import cluster
from recordmill.engine.runners.options import check_beam_args, pipeline_options
from tests.cases import comparable, coordinates, make_inputs
from tests.helpers import RECORDMILL, snapshot
from tests.runners.servers import wait_until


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


def test_the_embedded_master_gets_its_settings(tmp_path):
    flags = ["--runner=FlinkRunner", "--number-of-execution-retries=2"]
    options = pipeline_options(check_beam_args(flags, ()))
    cluster.prepare(options, ["/data"], str(tmp_path))
    settings = options.get_all_options(drop_default=True, retain_unknown_options=True)
    assert "--add-opens=java.base/java.nio=ALL-UNNAMED" in settings["job_server_jvm_properties"]
    assert settings["parallelism"] == cluster.usable_cores()
    assert settings["number_of_execution_retries"] == "2"
    assert "extra_packages" not in settings
