"""The output lock, on disks where flock is missing or holds on one node only."""

import contextlib
import errno
import fcntl
import signal
import subprocess
import sys
import time

import pytest

from recordmill import RecordmillError
from recordmill.engine import locking
from recordmill.engine.layout import Destination

LEASE_SECONDS = 5.0
# Its flock is not seen from here, as on a disk that is mounted with localflock or nolock.
HOLDER = f"""
import fcntl, socket, sys
from recordmill.engine import locking
from recordmill.engine.layout import Destination

fcntl.flock = lambda *_: None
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


@contextlib.contextmanager
def holder(folder, host=""):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, folder, host], **pipes) as process:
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


def test_a_holder_on_another_node_alive_and_then_dead(lock, tmp_path, caplog):
    with holder(tmp_path, "node7") as process:
        assert f"process {process.pid} on node7 is alive" in refused(lock)
    started = time.monotonic()
    with lock():
        assert time.monotonic() - started >= LEASE_SECONDS
    assert f"process {process.pid} on node7, is dead" in caplog.text


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_holder_on_this_node_without_flock(number, lock, tmp_path, monkeypatch, caplog):
    def flock(*_):
        raise OSError(number, "no flock")

    monkeypatch.setattr(fcntl, "flock", flock)
    with holder(tmp_path) as process:
        process.send_signal(signal.SIGSTOP)
        assert f"process {process.pid} on" in refused(lock)
    with lock():
        assert "silent" not in caplog.text
    assert [path.name for path in (tmp_path / ".recordmill").iterdir()] == ["set.lock"]


def test_a_run_of_release_1_holds_flock_alone(lock, tmp_path):
    (tmp_path / ".recordmill").mkdir()
    with open(tmp_path / ".recordmill/set.lock", "w") as file:
        with lock(), pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "Another run is writing" in refused(lock)
