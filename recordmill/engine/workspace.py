"""A run's hold on its output: the lock, and the temporary folders that it must leave clean."""

import contextlib
import glob
import hashlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from typing import Any

from recordmill.dataset.commit import finish_commit
from recordmill.dataset.layout import Destination
from recordmill.dataset.locking import locked
from recordmill.engine.events import Events, timed
from recordmill.engine.notes import holds_finished_work
from recordmill.engine.plan import Plan
from recordmill.engine.run import Run
from recordmill.errors import InputError, RecordmillError, explain
from recordmill.formats import storage


def _temp_path(destination: Destination, name: str) -> str:
    digest = hashlib.sha256(os.fsencode(destination.manifest_path)).hexdigest()
    return os.path.join(tempfile.gettempdir(), name.format(digest[:16]))


def local_scratch(destination: Destination) -> str:
    """Returns where a local run keeps its parts."""
    if storage.is_url(destination.folder):
        return _temp_path(destination, f"recordmill-work-{os.getuid()}-{{}}")
    return destination.work_folder


def clear(destination: Destination, run: Run | None = None) -> None:
    """Removes all temporary files, unless a later run has taken over from this one."""
    if run is None or storage.stat(run.marker):
        storage.remove_tree(local_scratch(destination))
        storage.remove_tree(destination.staging_root)


@contextlib.contextmanager
def claimed(destination: Destination) -> Iterator[str]:
    """Locks an output, and clears all that earlier runs left but their work.

    Yields a folder on this machine.
    """
    prefix, root = _temp_path(destination, "recordmill-{}-"), destination.staging_root
    with locked(destination):
        paths = (file.path[len(root) + 1 :] for file in storage.list_files(root, recursive=True))
        for name in {path.partition("/")[0] for path in paths} - {"work"}:
            storage.remove_tree(storage.join(root, name))
        try:
            finish_commit(destination)
        except InputError as error:
            raise RecordmillError(str(error), code="damaged_output") from error
        for leftover in glob.glob(glob.escape(prefix) + "*"):
            storage.remove_tree(leftover)
        with tempfile.TemporaryDirectory(
            prefix=os.path.basename(prefix), ignore_cleanup_errors=True
        ) as folder:
            yield folder


def _is_private(folder: str) -> bool:
    """Anyone can make a folder of that name in the system's temporary folder."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    return (found := os.lstat(folder)).st_uid == os.getuid() and found.st_mode & 0o77 == 0


@contextlib.contextmanager
def new_run(
    found: Plan[Any], temp_folder: str, *, local_workers: int, shuffles_in_memory: bool
) -> Iterator[Run]:
    """Makes a run's folders. If it fails, only its finished work stays."""
    run_id, destination = uuid.uuid4().hex, found.destination
    own, scratch = storage.join(destination.staging_root, run_id), destination.work_folder
    if is_beside := local_workers and storage.is_url(own):
        scratch = path if _is_private(path := local_scratch(destination)) else temp_folder
    run = Run(
        id=run_id,
        key=os.urandom(32),
        destination=destination,
        handoffs=temp_folder if is_beside else own,
        staging=destination.work_folder,
        scratch=scratch,
        local_workers=local_workers,
        shuffles_in_memory=shuffles_in_memory,
        # Not beside the output: a worker must be able to report that its disk is full.
        events=Events(os.path.join(temp_folder, "events") if local_workers else None),
        inspects=bool(found.job.inspect),
        surveys=bool(found.job.survey),
    )
    try:
        if not storage.is_url(scratch):
            os.makedirs(scratch, exist_ok=True)
        storage.write_bytes(run.marker, b"")
        with timed("Handing over the list"):
            run.put_plan("found", found)
        yield run
    except Exception as error:
        # Work that did not add up would fail every later run too.
        if explain(error).code == "internal":
            clear(destination, run)
        raise
    finally:
        # If the store is out of reach, that must not hide the run's own error.
        with contextlib.suppress(RecordmillError):
            if not holds_finished_work(run.scratch):
                clear(destination, run)
            storage.remove_tree(own)
        for folder in found.file_by_file.staging_folders if found.file_by_file else ():
            storage.remove_tree(folder)
