"""Sharing a worker's process between runs, each of which must find it as a local worker is.

A process has one current folder and one set of modules, so runs take turns. What a converter has
imported from folders of its own is forgotten before another run begins.
"""

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Iterator

from recordmill.engine.run import forget_handoffs


def _forget_modules_in(folders: set[str]) -> None:
    """A package with compiled parts stays, since it cannot be imported twice."""
    below = tuple(os.path.join(folder, "") for folder in folders)
    files = {
        name: str(getattr(module, "__dict__", {}).get("__file__") or "")
        for name, module in list(sys.modules.items())
    }
    # An environment may lie within the user's folder.
    entries = (os.path.join(str(entry), "") for entry in sys.path)
    installed = tuple(entry for entry in entries if entry.startswith(below))
    tops = {
        name.partition(".")[0]
        for name, file in files.items()
        if file.startswith(below) and not file.startswith(installed)
    }
    tops -= {name.partition(".")[0] for name, file in files.items() if file[-3:] not in ("", ".py")}
    for name in files:
        if name.partition(".")[0] in tops - {"__main__", "recordmill"}:
            del sys.modules[name]
    importlib.invalidate_caches()


class Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._run_id, self._tasks, self._own_folder = "", 0, ""
        self._own_path: list[str] = []
        self._added: dict[str, str] = {}
        """The last run's entries in `sys.path`, with the folders that they stood for."""

    def _forget(self) -> None:
        sys.path[:] = [entry for entry in sys.path if entry not in self._added]
        if self._added:
            _forget_modules_in(set(self._added.values()))
        forget_handoffs()
        self._added = {}

    @contextlib.contextmanager
    def of(self, run_id: str, folder: str, seconds: float | None = None) -> Iterator[None]:
        """Raises TimeoutError if another run keeps the process for `seconds`."""
        with self._changed:
            if not self._changed.wait_for(
                lambda: not self._tasks or self._run_id == run_id, seconds
            ):
                raise TimeoutError
            if not self._tasks:
                if self._run_id != run_id:
                    self._forget()
                self._run_id, self._own_folder, self._own_path = run_id, os.getcwd(), sys.path[:]
                # Without a shared disk there is no such folder, and no use for it.
                with contextlib.suppress(OSError):
                    os.chdir(folder)
            self._tasks += 1
        try:
            yield
        finally:
            with self._changed:
                self._tasks -= 1
                if not self._tasks:
                    added = (entry for entry in sys.path if entry not in self._own_path)
                    self._added |= {entry: os.path.abspath(entry) for entry in added}
                    os.chdir(self._own_folder)
                self._changed.notify_all()

    def end(self, run_id: str, seconds: float) -> None:
        """Waits for a run's cancelled tasks, and frees what the process holds of it."""
        with self._changed:
            self._changed.wait_for(lambda: not self._tasks or self._run_id != run_id, seconds)
            if not self._tasks and self._run_id == run_id:
                self._forget()
