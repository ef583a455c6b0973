import gc
import json
import logging
import os
import signal
import warnings
from dataclasses import dataclass

import filelock
import pytest

from recordmill.cores import usable_cores
from recordmill.runners.launcher import WORKER_VARIABLES
from tests.helpers import run_process
from tests.quick_beam import remember_what_beam_asks_again

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# For pytest's own workers, which would else lose time as a job's do.
os.environ.update(WORKER_VARIABLES)
remember_what_beam_asks_again()
# With TensorFlow and Beam imported, each full scan takes half a second.
gc.set_threshold(50_000, 20, 100)


def pytest_xdist_auto_num_workers():
    """One more than the cores, since tests wait for disks and for other processes."""
    return usable_cores() + 1


def pytest_sessionfinish():
    """pytest's last collections of garbage would take a quarter of a minute."""
    gc.freeze()


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, from an empty folder."""
    from recordmill.cli import jobs
    from recordmill.cli.main import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jobs, "start_launcher_early", lambda *_: None)
    monkeypatch.setattr(logging, "basicConfig", lambda **options: None)
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)

    def run(*words, expect=0):
        capsys.readouterr()
        with warnings.catch_warnings():
            status = main([str(word) for word in words])
        outcome = Outcome(status, *capsys.readouterr())
        assert expect in (status, None), outcome.err
        return outcome

    return run


@pytest.fixture
def patches(cli):
    def run(*flags, out="out", expect=0):
        return cli("patches", *flags, f"--output_dir={out}", "--json", expect=expect).json

    return run


@pytest.fixture
def objects(cli):
    def run(annotations, *flags, images="images", out="out", expect=0):
        places = f"--image_dir={images}", f"--annotations={annotations}", f"--output_dir={out}"
        return cli("objects", *places, *flags, "--json", expect=expect).json

    return run


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The demo's folder, made once for all test processes. Copy it before changing it."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base) / "demo"
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / "reports/tiles.html").exists():
            run_process("demo", "--output_dir", folder)
    return folder


@pytest.fixture
def runner(monkeypatch):
    """Runs the cluster's version of a pipeline in this process."""

    from apache_beam.runners.portability.fn_api_runner.fn_runner import FnApiRunner

    from recordmill.runners import cluster

    def use(attempts=1, restarts=0):
        def run(pipeline):
            for _ in range(restarts + 1):
                FnApiRunner(bundle_repeat=attempts - 1).run_pipeline(pipeline, pipeline.options)

        monkeypatch.setattr(cluster, "run_on_cluster", run)

    return use
