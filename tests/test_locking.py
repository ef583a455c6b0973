"""The output lock, which holds between nodes and needs no flock."""

import contextlib
import errno
import os
import signal
import subprocess
import sys
import time

import pytest
from filelock._filesystem import _exchange

from recordmill import RecordmillError
from recordmill.dataset import locking
from recordmill.dataset.layout import Destination

LEASE_SECONDS = 4.0
HOLDER = f"""
import socket, sys
from recordmill.dataset import locking
from recordmill.dataset.layout import Destination

locking.LEASE_SECONDS = {LEASE_SECONDS}
if sys.argv[2]:
    socket.gethostname = lambda: sys.argv[2]
with locking.locked(Destination(sys.argv[1], "set", (), (), "")):
    print("held", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def lock(tmp_path, monkeypatch):
    monkeypatch.setattr(locking, "LEASE_SECONDS", LEASE_SECONDS)
    return lambda: locking.locked(Destination(str(tmp_path), "set", (), (), ""))


@pytest.fixture(params=["local disk", "network disk"])
def disk(request, monkeypatch):
    """NFS answers renameat2 with EINVAL, whatever the flag."""
    if request.param == "network disk":
        monkeypatch.setattr(_exchange, "_rename_call", lambda: (lambda *_: errno.EINVAL, 2))


@contextlib.contextmanager
def holder(folder, host=""):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", HOLDER, folder, host]
    with subprocess.Popen(command, **pipes) as process:
        try:
            assert process.stdout.readline() == b"held\n"
            yield process
        finally:
            process.kill()


def refused(lock):
    with pytest.raises(RecordmillError) as caught, lock():
        pass
    assert caught.value.code == "locked"
    return str(caught.value)


@pytest.mark.slow
def test_a_holder_on_another_node_alive_and_then_dead(lock, disk, tmp_path, caplog):
    with holder(tmp_path, "node7") as process:
        assert f"process {process.pid} on node7 is alive" in refused(lock)
    started = time.monotonic()
    with lock():
        assert time.monotonic() - started >= LEASE_SECONDS
    assert f"process {process.pid} on node7, is dead" in caplog.text


def test_a_suspended_holder_on_this_node(lock, tmp_path, caplog):
    with holder(tmp_path) as process:
        process.send_signal(signal.SIGSTOP)
        assert f"process {process.pid} on" in refused(lock)
    with lock():
        assert "silent" not in caplog.text
    assert [path.name for path in (tmp_path / ".recordmill").iterdir()] == []


@pytest.mark.parametrize("is_zombie", [False, True])
def test_a_dead_holder_on_this_node(is_zombie, lock, disk, tmp_path):
    with holder(tmp_path) as process:
        process.kill()
        if is_zombie:
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        else:
            process.wait()
        started = time.monotonic()
        with lock():
            assert time.monotonic() - started < LEASE_SECONDS
    assert os.listdir(tmp_path / ".recordmill") == []


def test_a_run_that_died_before_it_had_written_its_lease(lock, tmp_path, monkeypatch):
    monkeypatch.setattr(locking, "LEASE_SECONDS", 1.1)
    (tmp_path / ".recordmill").mkdir()
    lease = tmp_path / ".recordmill/set.lease.lock"
    lease.touch()
    with lock():
        assert str(os.getpid()) in lease.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [-600, 600])
def test_a_holder_whose_clock_is_minutes_away(seconds, lock, tmp_path):
    with holder(tmp_path, "node7"):
        its_time = time.time() + seconds
        os.utime(tmp_path / ".recordmill/set.lease.lock", (its_time, its_time))
        assert "on node7 is alive" in refused(lock)
