"""Keeping other runs off an output, from this machine and from any other that mounts its disk.

A run holds a lease: a file that names its process, and that it touches every second. A dead holder
on this machine is known by its process, and on another by its silence. No two clocks are compared.
"""

import contextlib
import enum
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from typing import NamedTuple

import filelock

from recordmill import storage
from recordmill.dataset.layout import Destination
from recordmill.errors import RecordmillError
from recordmill.schemas.manifest import OWN_FOLDER

_LOG = logging.getLogger(__name__)
# Every release must use the same, since filelock refuses a lease of another length.
LEASE_SECONDS = 30.0
_HEARTBEAT_SECONDS = 1
_SECONDS_UNTIL_SILENT = 3 * _HEARTBEAT_SECONDS
_POLL_SECONDS = 0.2


class _State(enum.Enum):
    ALIVE = enum.auto()
    DEAD = enum.auto()
    UNKNOWN = enum.auto()


class _Holder(NamedTuple):
    """What was seen of the lease at one moment."""

    name: str
    state: _State
    heartbeat: int | None
    """None if there was no lease."""


def _last_heartbeat(path: str) -> int | None:
    # NFS answers a plain stat from its cache, but asks the server when a file is opened.
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        return os.fstat(file.fileno()).st_mtime_ns
    return None


def _this_machine() -> str | None:
    """Returns filelock's name for it, which tells apart containers that share a host name."""
    with (
        tempfile.TemporaryDirectory() as folder,
        filelock.SoftFileLease(os.path.join(folder, "lease")) as lease,
    ):
        owner = lease.owner
        return owner.hostname if owner else None


def _state_of_process(pid: int, lease_path: str) -> _State:
    # Here, since only a run that finds a lease needs it.
    import psutil

    # Not psutil.pid_exists, which misses other users' processes where /proc hides them.
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return _State.DEAD
    except PermissionError:
        pass
    with contextlib.suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        # It has ended, but keeps its number until its parent asks for its exit status.
        if process.status() == psutil.STATUS_ZOMBIE:
            return _State.DEAD
        if os.path.realpath(lease_path) in (file.path for file in process.open_files()):
            return _State.ALIVE
    # The number may have passed to another program.
    return _State.UNKNOWN


def _holder(lease: filelock.SoftFileLease) -> _Holder:
    # The heartbeat first: if the lease changes hands in between, it cannot pass for a dead one.
    heartbeat = _last_heartbeat(lease.lock_file)
    owner = lease.owner
    if owner is None:
        return _Holder("its process", _State.UNKNOWN, heartbeat)
    state = _State.UNKNOWN
    if owner.hostname == _this_machine():
        state = _state_of_process(owner.pid, lease.lock_file)
    machine = owner.hostname.partition("?pidns")[0]
    return _Holder(f"process {owner.pid} on {machine}", state, heartbeat)


def _refuse_if_alive(
    holder: _Holder, lease: filelock.SoftFileLease, destination: Destination
) -> None:
    has_beaten = _last_heartbeat(lease.lock_file) not in (holder.heartbeat, None)
    if holder.state is _State.ALIVE or has_beaten:
        raise _taken(destination, _holder(lease))


def _taken(destination: Destination, holder: _Holder) -> RecordmillError:
    return RecordmillError(
        f"Another run is writing {destination.path(destination.name)}: {holder.name} is "
        "alive. Wait for it to end, or choose another output.",
        code="locked",
    )


def _left_behind(destination: Destination, holder: _Holder, path: str) -> RecordmillError:
    condition = "has ended" if holder.state is _State.DEAD else "is silent"
    return RecordmillError(
        f"{destination.path(destination.name)} is still locked, although {holder.name} "
        f"{condition}. If that run is not just suspended, and none of its processes is left, "
        f"remove {path} and run again.",
        code="locked",
    )


def _remove_dead_lease(lease: filelock.SoftFileLease, holder: _Holder) -> None:
    """filelock replaces one only by exchanging two names, which NFS and others cannot do."""
    # Only one run at a time may look and remove, or it could remove another's new lease.
    turn = f"{lease.lock_file}.{holder.heartbeat}"
    try:
        os.mkdir(turn)
    except FileExistsError:
        return
    try:
        if _last_heartbeat(lease.lock_file) == holder.heartbeat:
            lease.force_break()
    finally:
        os.rmdir(turn)


def _take_lease(lease: filelock.SoftFileLease, destination: Destination) -> None:
    holder = _holder(lease)
    started, has_warned = time.monotonic(), False
    while True:
        with contextlib.suppress(filelock.Timeout):
            lease.acquire(timeout=_POLL_SECONDS)
            break
        _refuse_if_alive(holder, lease, destination)
        waited = time.monotonic() - started
        if waited > 2 * LEASE_SECONDS:
            raise _left_behind(destination, holder, lease.lock_file)
        if holder.state is _State.DEAD or waited > LEASE_SECONDS:
            _remove_dead_lease(lease, holder)
        elif waited > _SECONDS_UNTIL_SILENT and not has_warned:
            message = "The output is locked, but %s is silent. Waiting up to %d s for it."
            _LOG.warning(message, holder.name, LEASE_SECONDS)
            has_warned = True
    if has_warned:
        _LOG.warning("The run that held the output, %s, is dead. Taking over.", holder.name)


@contextlib.contextmanager
def locked(destination: Destination) -> Iterator[None]:
    """Takes a lease, and not flock, which many disks lack or keep to one node."""
    if storage.is_url(destination.folder):
        yield
        return
    os.makedirs(destination.path(OWN_FOLDER), exist_ok=True)
    lease = filelock.SoftFileLease(
        destination.own_path(".lease.lock"),
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=_HEARTBEAT_SECONDS,
    )
    _take_lease(lease, destination)
    try:
        yield
    finally:
        lease.release()
