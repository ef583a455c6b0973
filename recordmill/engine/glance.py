"""Telling at a glance that a dataset of very many files is up to date.

Listing, pairing and splitting them takes ten times as long as looking at their sizes and times. So
a run leaves a digest of those, which it took before it listed anything. `.recordmill/NAME.glance`
is a cache: where it is absent or differs, the run takes its usual course.
"""

import contextlib
import hashlib
import itertools
import marshal
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from recordmill import storage
from recordmill.dataset.damage import is_marked_as_damaged
from recordmill.dataset.layout import Destination
from recordmill.dataset.manifests import read_manifest
from recordmill.dataset.parent import Parent
from recordmill.dataset.place import Place
from recordmill.dataset.staging import claimed, clear_work
from recordmill.engine import summaries
from recordmill.engine.course import with_history
from recordmill.engine.job import Job
from recordmill.engine.plan import Plan
from recordmill.engine.split_outputs import split_destination
from recordmill.errors import RecordmillError
from recordmill.schemas.manifest import Manifest
from recordmill.schemas.summary import Summary
from recordmill.version import VERSION

LEAST_FILES = 10_000
_ENTRIES_AT_ONCE = 256
# Later ones write an object in another way if something else refers to it too.
_MARSHAL_VERSION = 2


def _facts_below(folder: str) -> Iterator[list[Any]]:
    """Yields them some files at a time. Raises IsADirectoryError at a link to a folder."""
    subfolders, descriptor = [], os.open(folder, os.O_RDONLY)
    try:
        # By a descriptor, so that the system does not walk each file's whole path.
        with os.scandir(descriptor) as entries:
            while some := list(itertools.islice(entries, _ENTRIES_AT_ONCE)):
                facts: list[Any] = [folder]
                for entry in some:
                    if not entry.is_dir():
                        found = entry.stat()
                        facts += entry.name, found.st_size, found.st_ino
                        facts += found.st_mtime_ns, found.st_ctime_ns
                    elif entry.is_symlink():
                        raise IsADirectoryError(entry.name)
                    elif not entry.name.startswith("."):
                        subfolders.append(os.path.join(folder, entry.name))
                yield facts
    finally:
        os.close(descriptor)
    for subfolder in subfolders:
        yield from _facts_below(subfolder)


def _facts_of(path: str) -> Iterator[list[Any]]:
    file = storage.stat(path)
    return iter([list(file)]) if file else _facts_below(path)


class Glance(NamedTuple):
    job: Job
    config: Any
    paths: tuple[str, ...]
    digest: bytes
    """Of the settings, and of all that lies at or below the paths."""

    @classmethod
    def take(cls, job: Job, config: Any) -> "Glance | None":
        """Returns None unless all inputs are plain files and folders on a disk."""
        if not job.is_unchanged or config.force or config.compact:
            return None
        paths = tuple(path.rstrip("/") for _, path in config.input_paths())
        if any(map(storage.is_url, (config.output_dir, *paths))):
            return None
        digest = hashlib.blake2b(ascii((VERSION, job.revision, config.settings(), paths)).encode())
        try:
            for facts in itertools.chain.from_iterable(map(_facts_of, paths)):
                digest.update(marshal.dumps(facts, _MARSHAL_VERSION))
        except OSError:
            return None
        return cls(job, config, paths, digest.digest())

    @property
    def _destination(self) -> Destination:
        return split_destination(self.config.output_dir, self.config, ())

    @property
    def _cache_path(self) -> str:
        return self._destination.own_path(".glance")

    def _for_version(self, manifest: Manifest) -> bytes:
        return self.digest + f"{manifest.dataset_version} {manifest.run_id}".encode()

    def _has_seen(self, path: str) -> bool:
        folder = path.rpartition("/")[0] + "/"
        is_below = (
            folder.startswith(f"{root}/") and "/." not in folder[len(root) :] for root in self.paths
        )
        return path in self.paths or any(is_below)

    def remember(self, found: Plan[Any]) -> None:
        """For a run that has ended well, and still holds the lock."""
        if len(found.files) < LEAST_FILES:
            return
        manifest = read_manifest(found.destination)
        if manifest and not manifest.rejects and all(self._has_seen(e.path) for e in found.files):
            with contextlib.suppress(OSError, RecordmillError):
                storage.write_bytes(self._cache_path, self._for_version(manifest))

    def summary_if_up_to_date(self) -> Summary | None:
        try:
            remembered = storage.read_bytes(self._cache_path)
        except OSError:
            return None
        if not remembered.startswith(self.digest):
            return None
        destination = self._destination
        with claimed(destination):
            place = Place.of(destination)
            if not place.manifest or remembered != self._for_version(place.manifest):
                return None
            if is_marked_as_damaged(destination) or not place.is_whole():
                return None
            assert self.job.is_unchanged
            if not self.job.is_unchanged(self.config, Parent(destination)):
                return None
            clear_work(destination)
            plan = Plan(self.config, destination)
            plan.job = self.job
            return with_history(summaries.of_manifest(plan, place.manifest, [], "up to date"), plan)
