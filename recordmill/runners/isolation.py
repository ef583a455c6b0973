"""Processes for code that may crash, exit or hang without taking its worker along.

A worker cannot fork them itself, since it has threads and maybe a GPU. So a small server does,
which has imported one module and done nothing else. It kills a process as soon as its owner lets
go or dies.
"""

import atexit
import contextlib
import gc
import importlib
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

_DESCRIPTORS = 6
_MOST_INHERITED = 64
_IGNORE_ALL = ("ignore", None, Warning, None, 0)
# A socket refuses a timeout that the system's clock cannot hold.
_LONGEST_WAIT_SECONDS = 10**6


class Channel:
    """Python values, to and from the other process."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._reader = connection.makefile("rb", 1 << 16)

    def send(self, value: object) -> None:
        self._connection.settimeout(None)
        self._connection.sendall(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))

    def receive(self, seconds: float | None = None) -> Any:
        """Raises EOFError if the other has ended, and TimeoutError after `seconds`."""
        if seconds is not None and seconds <= 0:
            raise TimeoutError
        is_limited = seconds is not None and seconds < _LONGEST_WAIT_SECONDS
        self._connection.settimeout(seconds if is_limited else None)
        try:
            return pickle.load(self._reader)
        except (pickle.UnpicklingError, ConnectionError) as error:
            raise EOFError from error

    def close(self) -> None:
        self._reader.close()
        self._connection.close()


class _Surroundings(NamedTuple):
    """What the owner may have changed since the server started."""

    folder: str
    variables: dict[str, str]
    import_path: list[str]
    ignores_warnings: bool


def _forked_server(ours: socket.socket, theirs: socket.socket) -> Callable[[], object]:
    """Returns a function that waits for its end."""
    server = os.fork()
    if server == 0:
        try:
            os.setsid()
            ours.detach()
            with open(os.devnull, "r+b") as nowhere:
                os.dup2(nowhere.fileno(), 0)
                os.dup2(nowhere.fileno(), 1)
            # The owner's other pipes must close when the owner ends.
            os.closerange(3, theirs.fileno())
            os.closerange(theirs.fileno() + 1, theirs.fileno() + _MOST_INHERITED)
            gc.freeze()
            gc.enable()
            _serve(theirs)
        finally:
            os._exit(0)
    return lambda: os.waitpid(server, 0)


def _spawned_server(module: str, theirs: socket.socket) -> Callable[[], object]:
    import_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, module, str(theirs.fileno())],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=[theirs.fileno()],
        env=os.environ | {"PYTHONPATH": import_path},
        start_new_session=True,
    )
    return process.wait


class _Server:
    """It has a session of its own, to outlive a kill of its owner's group and end its forks."""

    def __init__(self, module: str) -> None:
        self.requests, theirs = socket.socketpair()
        with theirs:
            if module in _imported_alone:
                self._wait = _forked_server(self.requests, theirs)
            else:
                self._wait = _spawned_server(module, theirs)
        self._owner = os.getpid()

    def stop(self) -> None:
        """Does nothing in the local workers, which share their launcher's server."""
        if os.getpid() == self._owner:
            with contextlib.suppress(OSError):
                self.requests.shutdown(socket.SHUT_RDWR)
            self.requests.close()
            with contextlib.suppress(ChildProcessError):
                self._wait()


_servers: dict[str, _Server] = {}
_SERVERS_LOCK = threading.RLock()
_imported_alone: set[str] = set()


@contextlib.contextmanager
def having_imported_only(module: str) -> Iterator[None]:
    """For a process without threads. A server for that module is then a fork, which is quick."""
    _imported_alone.add(module)
    try:
        yield
    finally:
        _imported_alone.clear()


def start_server(module: str) -> None:
    """Returns at once. An early call hides the time that the server takes to import `module`."""
    with _SERVERS_LOCK:
        if module not in _servers:
            _servers[module] = _Server(module)


@atexit.register
def stop_servers() -> None:
    while _servers:
        _servers.popitem()[1].stop()


def _request_process(module: str, descriptors: list[int]) -> None:
    with _SERVERS_LOCK:
        start_server(module)
        try:
            socket.send_fds(_servers[module].requests, [b"+"], descriptors)
        except ConnectionError:
            _servers.pop(module).stop()
            start_server(module)
            socket.send_fds(_servers[module].requests, [b"+"], descriptors)


def _descriptor_of(stream: Any, otherwise: int) -> int:
    try:
        os.fstat(stream.fileno())
        return int(stream.fileno())
    except (AttributeError, OSError, ValueError):
        return otherwise


def _end(channel: Channel, control: socket.socket) -> int | None:
    with control, contextlib.closing(channel), contextlib.suppress(OSError, ValueError):
        control.shutdown(socket.SHUT_WR)
        return int(control.recv(16))
    return None


class IsolatedProcess:
    """Runs `main(channel)` in a new process, in which `module` is imported already."""

    def __init__(self, module: str, main: Callable[[Channel], None]) -> None:
        data, their_data = socket.socketpair()
        control, their_control = socket.socketpair()
        with their_data, their_control, open(os.devnull, "r+b") as nowhere:
            errors = _descriptor_of(sys.__stderr__, nowhere.fileno())
            streams = [
                _descriptor_of(sys.__stdin__, nowhere.fileno()),
                errors,
                _descriptor_of(sys.stdout, errors),
                _descriptor_of(sys.stderr, errors),
            ]
            _request_process(module, [their_control.fileno(), their_data.fileno(), *streams])
        self.channel = Channel(data)
        self._end = weakref.finalize(self, _end, self.channel, control)
        ignores_warnings = _IGNORE_ALL in warnings.filters
        self.send(_Surroundings(os.getcwd(), dict(os.environ), sys.path, ignores_warnings))
        self.send(main)

    def send(self, value: object) -> None:
        """If the process has ended, the next `receive` tells."""
        with contextlib.suppress(ConnectionError):
            self.channel.send(value)

    def end(self) -> int | None:
        """Kills it and all that it started. Returns its exit status, or minus its signal."""
        return self._end()


def _run_child(data: int, stdin: int, native_output: int, stdout: int, stderr: int) -> NoReturn:
    try:
        # Its own group can be killed whole, and a debugger can still read the terminal.
        os.setsid()
        for descriptor in data, stdin, native_output, stdout, stderr:
            os.set_inheritable(descriptor, False)
        os.dup2(stdin, 0)
        os.dup2(native_output, 1)
        os.dup2(native_output, 2)
        sys.stdout = os.fdopen(stdout, "w", 1, errors="backslashreplace")
        sys.stderr = os.fdopen(stderr, "w", 1, errors="backslashreplace")
        connection = socket.socket(fileno=data)
        # A fork that kept it open would hide this process's death.
        os.register_at_fork(after_in_child=lambda: _close_in_fork(connection))
        channel = Channel(connection)
        surroundings = channel.receive()
        os.chdir(surroundings.folder)
        os.environ.clear()
        os.environ.update(surroundings.variables)
        sys.path[:] = surroundings.import_path
        importlib.invalidate_caches()
        if surroundings.ignores_warnings:
            warnings.simplefilter("ignore")
        channel.receive()(channel)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _close_in_fork(connection: socket.socket) -> None:
    if connection.fileno() >= 0:
        os.close(connection.detach())


def _kill_and_report(child: int, control: int) -> None:
    for kill in os.kill, os.killpg:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with contextlib.suppress(OSError):
        os.write(control, b"%d" % status)
    os.close(control)


def _serve(requests: socket.socket) -> None:
    """Each child has a control socket, which becomes readable when its owner closes it."""
    children: dict[int, int] = {}
    try:
        while True:
            ready = select.select([requests.fileno(), *children], [], [])[0]
            for control in children.keys() & ready:
                _kill_and_report(children.pop(control), control)
            if requests.fileno() not in ready:
                continue
            descriptors = socket.recv_fds(requests, 1, _DESCRIPTORS)[1]
            if not descriptors:
                return
            control, *for_the_child = descriptors
            child = os.fork()
            if child == 0:
                for descriptor in requests.detach(), control, *children:
                    os.close(descriptor)
                _run_child(*for_the_child)
            children[control] = child
            for descriptor in for_the_child:
                os.close(descriptor)
    finally:
        for control, child in children.items():
            _kill_and_report(child, control)


if __name__ == "__main__":
    from recordmill.collector import lasting_imports

    with lasting_imports():
        importlib.import_module(sys.argv[1])
    _serve(socket.socket(fileno=int(sys.argv[2])))
    os._exit(0)
