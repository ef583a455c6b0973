"""Seeing which files a converter opens and which modules it imports.

Its hooks cannot be removed, so this is only for the converter's own process.
"""

import builtins
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from recordmill import storage
from recordmill.inputs.input import Input
from recordmill.jobs.build.dependencies import ABSENT, FILE, LISTING, Dependency, look_at
from recordmill.jobs.build.packages import dependencies_of
from recordmill.jobs.build.sources import library_folders
from recordmill.schemas.manifest import OWN_FOLDER

_KINDS = {"open": FILE, "sqlite3.connect": FILE, "os.listdir": LISTING, "os.scandir": LISTING}
_WRITES = os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_EXCL
# What lies there describes the machine or the user's logins, and not the data.
_NOT_DATA = ("/dev/fd/", "/proc/", "/sys/", "/etc/", "~/.aws/", "~/.config/gcloud/", "~/.netrc")
# They read code, which counts as a module.
_CODE_READERS = ("importlib", "_frozen_importlib", "zipimport", "linecache", "tokenize")
_AT_IMPORT = "import"
_LONGEST_PATH = 4096

Opened = dict[Dependency, Hashable]
"""Each with the place in the code that opened it."""


def _call_site() -> Hashable | None:
    """Returns the lines that led to this call, or None if it is none of the converter's doing."""
    frame: Any = sys._getframe()
    lines, modules = [], []
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith("recordmill."):
            lines.append((frame.f_code, frame.f_lineno))
        if module != __name__:
            modules.append(module)
        frame = frame.f_back
    if not modules or modules[0].startswith(_CODE_READERS):
        return None
    if any(module.startswith(("importlib.metadata", "linecache")) for module in modules):
        return None
    if any(module.startswith(("importlib._bootstrap", "_frozen_importlib")) for module in modules):
        return _AT_IMPORT
    return tuple(lines)


class Watcher:
    def __init__(self, inputs_folder: str) -> None:
        self._inputs_folder, self._start = inputs_folder, os.getcwd()
        ours = os.path.join(sys.modules["recordmill"].__path__[0], "")
        self._ignored = (*library_folders(), ours, *map(os.path.expanduser, _NOT_DATA))
        self._opened: Opened | None = None
        self._own: set[str] = set()
        self._own_folders: tuple[str, ...] = ()
        self._looking = threading.local()
        self._modules, self._imported = set(sys.modules), set[str]()
        self._counted: set[str] = set()
        sys.addaudithook(self._on_event)
        self._watch_imports()
        self._watch_missing_files()

    def _watch_imports(self) -> None:
        """No audit event tells of importing a module that recordmill has loaded already."""
        plain_import: Callable[..., Any] = builtins.__import__

        def watched_import(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            module = plain_import(name, globals, locals, fromlist, level)
            if self._opened is not None and not level and name not in self._counted:
                self._imported.add(name)
            return module

        builtins.__import__ = watched_import

    def _watch_missing_files(self) -> None:
        """Nor does one tell of `os.path.exists`, by which a converter finds an optional file."""
        plain_stat = os.stat

        def watched_stat(path: Any, **options: Any) -> os.stat_result:
            try:
                return plain_stat(path, **options)
            except FileNotFoundError:
                if options.get("dir_fd") is None:
                    self._note(FILE, path)
                raise

        for able in os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks:
            if plain_stat in able:
                able.add(watched_stat)
        os.stat = watched_stat

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _KINDS:
            is_written = event == "open" and bool(arguments[2] & _WRITES)
            self._note(_KINDS[event], "." if arguments[0] is None else arguments[0], is_written)

    def _note(self, kind: str, given: Any, is_written: bool = False) -> None:
        opened = self._opened
        if opened is None or isinstance(given, int) or getattr(self._looking, "now", False):
            return
        path = os.fsdecode(given)
        if path in self._own:
            return
        if is_written:
            self._own.add(path)
            return
        # Looking at the file opens it too.
        self._looking.now = True
        try:
            if self._counts(path):
                site = _call_site()
                if site is not None:
                    opened.setdefault(self._dependency(kind, path), site)
        finally:
            self._looking.now = False

    def _counts(self, path: str) -> bool:
        path = os.path.abspath(path)
        if path in self._own or f"/{OWN_FOLDER}/" in path:
            return False
        return not f"{path}/".startswith(self._ignored + self._own_folders)

    def _dependency(self, kind: str, path: str) -> Dependency:
        if not os.path.isabs(path) and os.getcwd() == self._start:
            return look_at(kind, path)
        found = look_at(kind, os.path.abspath(path))
        if not self._inputs_folder:
            return found
        return found._replace(from_inputs=os.path.relpath(found.name, self._inputs_folder))

    @contextlib.contextmanager
    def watching(self, each: Input | None = None, temp_folder: str = "") -> Iterator[Opened]:
        """Fills the dict with what the block reads, other than the input's own files."""
        self._own = {file.path for file in each.files} if each else set()
        folders = [each.path if each else "", temp_folder]
        self._own_folders = tuple(f"{folder}/" for folder in folders if folder)
        opened: Opened = {}
        self._opened = opened
        try:
            yield opened
        finally:
            self._opened = None
            for dependency in list(opened):
                # One that came or went meanwhile is the converter's own temporary file.
                if os.access(dependency.name, os.F_OK) != (dependency.state != ABSENT):
                    del opened[dependency]

    def named_in_row(self, each: Input, table_folder: str) -> list[Dependency]:
        """Returns the files that an input's cells name, which a C library would open unseen."""
        found = []
        for cell in (each.row or {}).values():
            may_be_a_path = isinstance(cell, str) and len(cell) < _LONGEST_PATH
            if not may_be_a_path or not ("." in cell or "/" in cell) or storage.is_url(cell):
                continue
            for path in {cell, os.path.join(table_folder, cell)}:
                if path not in self._own and os.path.isfile(path) and self._counts(path):
                    found.append(self._dependency(FILE, path))
        return found

    def new_imports(self) -> list[Dependency]:
        """Returns those since the last call."""
        if len(sys.modules) != len(self._modules):
            self._imported |= sys.modules.keys() - self._modules
        if not self._imported:
            return []
        names, self._imported = self._imported - self._counted, set()
        self._counted |= names
        found = [dependency for name in names for dependency in dependencies_of(name)]
        self.pass_over_imports()
        return found

    def pass_over_imports(self) -> None:
        """What is loaded by now counts only if the converter imports it itself."""
        self._modules = set(sys.modules)


def is_at_import(site: Hashable) -> bool:
    return site == _AT_IMPORT
