"""Keeping other runs off an output, from this machine and from any other that mounts its disk."""

import contextlib
import errno
import fcntl
import logging
import os
import socket
import time
from collections.abc import Iterator

import filelock

from recordmill.engine.layout import Destination
from recordmill.errors import RecordmillError
from recordmill.formats import storage
from recordmill.schemas.manifest import OWN_FOLDER

_LOG = logging.getLogger(__name__)
# Every release must use the same, since filelock refuses a lease of another length.
LEASE_SECONDS = 30.0
_HEARTBEAT_SECONDS = 1
_POLL_SECONDS = 0.2
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)


def _holder(lease: filelock.SoftFileLease) -> tuple[str, str]:
    """Returns the holder's machine, and the words for it."""
    if not (owner := lease.owner):
        return "", "its process"
    machine = owner.hostname.partition("?pidns")[0]
    return owner.hostname, f"process {owner.pid} on {machine}"


def _taken(destination: Destination, lease: filelock.SoftFileLease) -> RecordmillError:
    return RecordmillError(
        f"Another run is writing {destination.path(destination.name)}: {_holder(lease)[1]} is "
        "alive. Wait for it to end, or choose another output.",
        code="locked",
    )


def _last_heartbeat(path: str) -> int | None:
    # NFS answers a plain stat from its cache, but asks the server when a file is opened.
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        return os.fstat(file.fileno()).st_mtime_ns
    return None


def _take(lease: filelock.SoftFileLease, destination: Destination) -> None:
    """A dead holder on this machine is known by its process, and on another by its silence.

    No two clocks are compared.
    """
    (machine, holder), first = _holder(lease), _last_heartbeat(lease.lock_file)
    started, has_warned = time.monotonic(), False
    while True:
        with contextlib.suppress(filelock.Timeout):
            lease.acquire(timeout=_POLL_SECONDS)
            break
        beats = _last_heartbeat(lease.lock_file) not in (first, None)
        waited = time.monotonic() - started
        if beats or machine == socket.gethostname() or waited > 2 * LEASE_SECONDS:
            raise _taken(destination, lease)
        if waited > 3 * _HEARTBEAT_SECONDS and not has_warned:
            message = "The output is locked, but %s is silent. Waiting up to %d s for it."
            _LOG.warning(message, holder, LEASE_SECONDS)
            has_warned = True
    if has_warned:
        _LOG.warning("The run that held the output, %s, is dead. Taking over.", holder)


@contextlib.contextmanager
def locked(destination: Destination) -> Iterator[None]:
    """Takes flock, which older versions heed, and a lease, as flock may hold on one node only."""
    if storage.is_url(destination.folder):
        yield
        return
    os.makedirs(destination.path(OWN_FOLDER), exist_ok=True)
    lease = filelock.SoftFileLease(
        destination.own_path(".lease.lock"),
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=_HEARTBEAT_SECONDS,
    )
    with open(destination.own_path(".lock"), "ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _taken(destination, lease) from None
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
        _take(lease, destination)
        try:
            yield
        finally:
            lease.release()
