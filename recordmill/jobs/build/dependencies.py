"""What a converter used beside its input, and whether that has changed since."""

import functools
import hashlib
import importlib.metadata
import json
import os
import stat
from collections.abc import Iterable
from typing import NamedTuple

from recordmill import storage
from recordmill.formats.digests import read_digest

FILE, LISTING, PACKAGE = "file", "listing", "package"
ABSENT = ""
# A converter may read a small part of a huge file. Such a file is known by its stamp.
_MOST_HASHED_BYTES = 256 << 20
_MOST_CACHED = 4096


class Dependency(NamedTuple):
    kind: str
    name: str
    """A distribution's name, or a path as it was opened. A relative one stays so."""
    state: str
    """A version, a digest, or ABSENT."""
    stamp: str = ""
    """While a file has this one, it need not be read again."""
    from_inputs: str = ""
    """An absolute path's way from the inputs' folder, along with which it may have moved."""


def encode(dependencies: Iterable[Dependency]) -> str:
    """One text takes less memory than lists, and there may be one for each of a million inputs."""
    return json.dumps(sorted(set(dependencies)), separators=(",", ":"))


def decode(text: str) -> list[Dependency]:
    return [Dependency(*row) for row in json.loads(text)]


@functools.lru_cache(_MOST_CACHED)
def _digest(kind: str, path: str, stamp: str) -> str:
    """The stamp is there for the cache."""
    if kind == LISTING:
        names = os.fsencode("/".join(sorted(os.listdir(path))))
        return hashlib.sha256(names).hexdigest()[:24]
    file = storage.stat(os.path.abspath(path))
    digest = read_digest(file) if file else None
    return digest.hex() if digest else ABSENT


def look_at(kind: str, path: str, earlier: Dependency | None = None) -> Dependency:
    """Returns a file, or the names in a folder, as they are now."""
    try:
        found = os.stat(path)
        if kind == FILE and not stat.S_ISREG(found.st_mode):
            # Reading a pipe would take its data away.
            return Dependency(kind, path, "no regular file")
        stamp = f"{found.st_size}:{found.st_mtime_ns}:{found.st_ctime_ns}:{found.st_ino}"
        if earlier and earlier.stamp == stamp:
            return earlier
        is_huge = found.st_size > _MOST_HASHED_BYTES
        return Dependency(kind, path, stamp if is_huge else _digest(kind, path, stamp), stamp)
    except (OSError, ValueError):
        return Dependency(kind, path, ABSENT)


def _has_another_version(package: Dependency) -> bool:
    try:
        return importlib.metadata.version(package.name) != package.state
    except importlib.metadata.PackageNotFoundError:
        # A cluster's workers may have what this machine lacks.
        return False


def has_changed(dependency: Dependency, inputs_folder: str) -> bool:
    if dependency.kind == PACKAGE:
        return _has_another_version(dependency)
    # If the inputs have moved, nothing tells whether the converter would open the old path or the
    # one beside them. So whichever exists must agree.
    paths = {dependency.name}
    if dependency.from_inputs and inputs_folder:
        paths.add(os.path.normpath(os.path.join(inputs_folder, dependency.from_inputs)))
    states = {look_at(dependency.kind, path, dependency).state for path in paths}
    return states - {ABSENT} != {dependency.state} - {ABSENT}


class Checker:
    """Answers for one run, and remembers its latest answers."""

    def __init__(self, inputs_folder: str) -> None:
        self._inputs_folder = inputs_folder
        self.any_changed = functools.lru_cache(_MOST_CACHED)(self._any_changed)

    def __reduce__(self) -> tuple[object, ...]:
        return Checker, (self._inputs_folder,)

    def _any_changed(self, encoded: str) -> bool:
        return any(has_changed(each, self._inputs_folder) for each in decode(encoded))
