"""A run's hold on its output: the lock, and the temporary folders that it must leave clean."""

import contextlib
import glob
import hashlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from typing import Any

import filelock

from recordmill.engine.events import Events
from recordmill.engine.layout import Destination
from recordmill.engine.outputs import read_output
from recordmill.engine.plan import Plan
from recordmill.engine.run import Run
from recordmill.errors import RecordmillError
from recordmill.formats import storage
from recordmill.schemas.manifest import OWN_FOLDER


@contextlib.contextmanager
def _locked(destination: Destination) -> Iterator[None]:
    """Keeps other runs off a local output. The system frees the lock when its process dies."""
    if storage.is_url(destination.folder):
        yield
        return
    os.makedirs(destination.path(OWN_FOLDER), exist_ok=True)
    lock = filelock.FileLock(destination.own_path(".lock"))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise RecordmillError(
            f"Another run is writing {destination.path(destination.name)}. Wait for it to end, "
            "or choose another output."
        ) from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def claimed(destination: Destination) -> Iterator[str]:
    """Locks an output and clears what earlier runs left. Yields a folder on this machine."""
    digest = hashlib.sha256(os.fsencode(destination.manifest_path)).hexdigest()
    prefix = f"recordmill-{digest[:16]}-"
    with _locked(destination):
        storage.remove_tree(destination.staging_root)
        # A run that was killed right after it had published leaves its journal.
        if storage.stat(destination.journal_path):
            last = read_output(destination.folder, destination.name)
            if not last.fault:
                storage.remove(destination.journal_path)
        for leftover in glob.glob(os.path.join(glob.escape(tempfile.gettempdir()), prefix + "*")):
            storage.remove_tree(leftover)
        with tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as folder:
            yield folder


@contextlib.contextmanager
def new_run(found: Plan[Any], temp_folder: str, is_local: bool) -> Iterator[Run]:
    """Makes a run's staging folder, and removes it however the run ends."""
    run_id, destination = uuid.uuid4().hex, found.destination
    staging = storage.join(destination.staging_root, run_id)
    is_remote = storage.is_url(staging)
    run = Run(
        id=run_id,
        key=os.urandom(32),
        destination=destination,
        staging=staging,
        scratch=temp_folder if is_local and is_remote else staging,
        is_local=is_local,
        # Not beside the output: a worker must be able to report that its disk is full.
        events=Events(os.path.join(temp_folder, "events") if is_local else None),
        inspects=bool(found.job.inspect),
    )
    try:
        storage.write_bytes(run.marker, b"")
        run.put_plan("found", found)
        yield run
    finally:
        # An object store has no lock, so the folders beside ours may be a later run's. If the
        # store is out of reach, that must not hide the run's own error; the next run cleans up.
        with contextlib.suppress(RecordmillError):
            storage.remove_tree(staging if is_remote else destination.staging_root)
        for folder in found.file_by_file.staging_folders if found.file_by_file else ():
            storage.remove_tree(folder)
