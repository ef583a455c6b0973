"""Unattended runs get killed and fill disks. The last dataset must survive them."""

import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time

import pytest

from tests.helpers import (
    changed,
    coordinates_command,
    data_files,
    run_process,
    running_job,
    snapshot,
)

# Long enough that each stage is still at work when the one before has been reported.
LONG = "--per_partition=5e6"

KILL_WHILE_PUBLISHING = """
import itertools, os, signal, sys
from recordmill import storage
from recordmill.cli.main import main
link, links = storage.link, itertools.count()
def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)
def link_or_die(source, target):
    if next(links) == int(sys.argv[1]):
        if sys.argv[2] == "before":
            die()
        # Between making the link and giving it its name.
        os.replace = die
    link(source, target)
storage.link = link_or_die
main(sys.argv[3:])
"""


class Scene:
    """A folder with a finished dataset in it, and a temporary folder of its own."""

    def __init__(self, cli, folder, monkeypatch):
        self.cli, self.folder, self.temp = cli, folder, folder / "temp"
        self.temp.mkdir()
        monkeypatch.setenv("TMPDIR", str(self.temp))
        monkeypatch.setattr(tempfile, "tempdir", str(self.temp))
        cli(*self.command())
        self.before = self.published()

    def command(self, *more):
        return changed(*coordinates_command(self.folder, "--shards=2", *more))

    def published(self):
        everything = snapshot(self.folder / "out")
        return {name: data for name, data in everything.items() if ".staging" not in name}

    def leftovers(self):
        return [
            *(self.folder / "out/.recordmill").glob("*.staging"),
            *self.temp.glob("recordmill-*"),
        ]

    def assert_only_work_is_left(self):
        assert self.published() == self.before
        assert not list(self.temp.glob("recordmill-*"))
        assert {path.name for each in self.leftovers() for path in each.iterdir()} <= {"work"}

    def assert_next_run_succeeds(self):
        assert self.cli(*self.command("--shards=1", "--json")).json["status"] == "done"
        assert [file.name for file in data_files(self.folder / "out")] == [
            "coords-00000-of-00001.gz"
        ]
        assert not self.leftovers()
        assert not list((self.folder / "out").rglob(".partial-*"))


@pytest.fixture
def scene(cli, tmp_path, monkeypatch):
    return Scene(cli, tmp_path, monkeypatch)


def assert_gone(processes):
    deadline = time.monotonic() + 10
    while any(process.is_running() for process in processes):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_run_leaves_no_temporary_file(scene):
    assert not list(scene.temp.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["Counting", "Shuffling"])
def test_sigkill_of_the_driver(stage, scene):
    with running_job(scene.command(LONG), after=stage) as (driver, workers):
        time.sleep(0.3)
        driver.kill()
    assert_gone(workers)
    assert scene.published() == scene.before
    assert len(scene.leftovers()) == 2
    assert scene.cli(*scene.command("--json")).json["status"] == "up to date"
    assert not scene.leftovers()
    scene.assert_next_run_succeeds()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "victim"),
    [("Counting", "worker"), ("Shuffling", "worker"), ("Shuffling", "launcher")],
)
def test_sigkill_of_a_worker(stage, victim, scene):
    with running_job(scene.command(LONG), after=stage) as (driver, workers):
        (workers[1] if victim == "worker" else workers[1].parent()).kill()
        out, err = driver.communicate(timeout=30)
    assert driver.returncode == 1
    assert "A worker was killed" in json.loads(out)["error"]
    assert "Traceback" not in err
    assert_gone(workers)
    scene.assert_only_work_is_left()
    scene.assert_next_run_succeeds()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "stage"), [(signal.SIGINT, "Counting"), (signal.SIGTERM, "Shuffling")]
)
def test_an_interrupt(number, stage, scene):
    with running_job(scene.command(LONG), after=stage, start_new_session=True) as (driver, workers):
        # To the whole group and twice, as from an impatient user at a terminal.
        for _ in range(2):
            os.killpg(driver.pid, number)
        out, err = driver.communicate(timeout=30)
    assert (driver.returncode, json.loads(out)["status"]) == (130, "interrupted")
    assert "Traceback" not in err
    assert not any(worker.is_running() for worker in workers)
    scene.assert_only_work_is_left()
    scene.assert_next_run_succeeds()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("links", "moment"), [(0, "before"), (7, "before"), (12, "before"), (12, "within")]
)
def test_sigkill_while_joined_files_wait_or_are_published(links, moment, scene):
    script = [sys.executable, "-c", KILL_WHILE_PUBLISHING, links, moment]
    run_process(*scene.command("--shards=3"), command=script, expect=-signal.SIGKILL)
    if links == 0:
        assert scene.published() == scene.before
    else:
        assert ".recordmill/coords.gz.publishing.json" in scene.published()
        assert scene.cli(*scene.command("--shards=3", "--json")).json["status"] == "up to date"
        scene.cli("verify", scene.folder / "out")
    scene.assert_next_run_succeeds()


@pytest.mark.slow
def test_a_second_run_is_refused_while_the_first_lives(scene):
    with running_job(scene.command(LONG)) as (driver, _):
        driver.send_signal(signal.SIGSTOP)
        assert "Another run is writing" in scene.cli(*scene.command("--seed=9"), expect=1).err
        scene.cli(*coordinates_command(scene.folder, output="out/other.gz"))
        driver.send_signal(signal.SIGCONT)
        assert json.loads(driver.communicate(timeout=120)[0])["records"] == 20_000_000


@pytest.mark.slow
def test_a_write_that_the_system_refuses(scene):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    command = scene.command("--per_partition=1e6", "--direct_num_workers=2")
    error = run_process(*command, expect=1, preexec_fn=limit_file_size).stderr
    assert "File too large" in error
    scene.assert_only_work_is_left()
    scene.assert_next_run_succeeds()


@pytest.fixture
def small_disk(tmp_path):
    (out := tmp_path / "out").mkdir()
    with contextlib.suppress(FileNotFoundError):
        mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", out]
        if subprocess.run(mount, capture_output=True).returncode == 0:
            yield out
            subprocess.run(["umount", "--lazy", out], check=True)
            return
    pytest.skip("mounting a small disk needs root on Linux")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--direct_num_workers=2"], ["--direct_num_workers=1"]])
def test_a_full_disk(flags, small_disk, scene):
    command = scene.command("--per_partition=3e5", *flags)
    assert "Too little disk" in scene.cli(*command, expect=1).err
    error = scene.cli(*command, "--no-check_disk", expect=1).err
    assert f"{small_disk}/" in error
    assert "No space left on device. Free some space" in error
    scene.assert_only_work_is_left()
    scene.assert_next_run_succeeds()


def test_a_read_only_disk(small_disk, scene):
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    error = scene.cli(*scene.command("--seed=1"), expect=1).err
    assert "Read-only file system. Choose a path on a writable disk." in error
    assert scene.published() == scene.before
    subprocess.run(["mount", "-o", "remount,rw", small_disk], check=True)
    scene.assert_next_run_succeeds()


def test_an_output_under_a_file(cli, tmp_path):
    error = cli(*coordinates_command(tmp_path, output="volume.h5/c.gz"), expect=1).err
    assert f"{tmp_path}/volume.h5" in error
    assert "Not a directory" in error


@pytest.mark.slow
def test_a_run_that_was_killed_goes_on(scene):
    command = scene.command("--per_partition=1.5e6", "--json")
    with running_job(command, after="Writing") as (driver, workers):
        driver.kill()
    assert_gone(workers)
    resumed = scene.cli(*command).json
    fresh = scene.cli(*command, "--force").json
    assert (resumed["changes"]["reused"] > 10, fresh["changes"]["reused"]) == (True, 0)
    assert resumed["fingerprint"] == fresh["fingerprint"]
