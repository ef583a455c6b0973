"""What every step of one run knows about it, and how steps hand each other large values."""

import contextlib
import functools
import glob
import hmac
import os
import pickle
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar, cast

import cloudpickle

from recordmill import storage
from recordmill.collector import rarely_collecting
from recordmill.cores import usable_cores
from recordmill.dataset.layout import Destination, Series
from recordmill.dataset.staging import clear_work, local_scratch
from recordmill.engine.plan import Plan
from recordmill.engine.progress import Events, timed
from recordmill.errors import RecordmillError, Reject, explain
from recordmill.schemas.summary import Summary

T = TypeVar("T")
FINISHED_SUFFIX = ".finished"
_SEAL_BYTES = 32


@dataclass(frozen=True)
class Handoff(Generic[T]):
    """A reference to a value that one step has left in a file for others."""

    name: str = field(default_factory=lambda: uuid.uuid4().hex)


class PlanHandoff(NamedTuple):
    whole: Handoff[Plan[Any]]
    brief: Handoff[Plan[Any]]

    @classmethod
    def named(cls, name: str) -> "PlanHandoff":
        return cls(Handoff(name), Handoff(f"{name}.brief"))


# The plan as the listing, the survey and `make_plan` leave it.
LISTED = PlanHandoff.named("listed")
SURVEYED = PlanHandoff.named("surveyed")
PLANNED = PlanHandoff.named("planned")
SUMMARY = Handoff[Summary]("summary")
FAILURE = Handoff[tuple[str, Sequence[Reject], str]]("failure")


def changed_file(path: str) -> RecordmillError:
    return RecordmillError(
        f"{path}: a temporary file changed after it was written. Check the disk and run again.",
        code="storage",
    )


def _read(path: str, key: bytes) -> Any:
    data = memoryview(storage.read_bytes(path))
    seal, pickled = data[:_SEAL_BYTES], data[_SEAL_BYTES:]
    # Others may be able to write to the folder, and only what this run pickled is unpickled.
    if not hmac.compare_digest(seal, hmac.digest(key, pickled, "sha256")):
        raise changed_file(path)
    return pickle.loads(pickled)


_read_once = functools.lru_cache(maxsize=4)(_read)
forget_handoffs = _read_once.cache_clear


@dataclass(frozen=True)
class Run:
    """It is part of the pipeline's graph, whose size runners limit.

    So anything that grows with the number of inputs is left in a file, as a `Handoff`.
    """

    id: str
    key: bytes
    destination: Destination
    """As the job's `find` gave it."""
    handoffs: str
    staging: str
    """Holds finished files until they are published. It is on the output's own disk or bucket."""
    scratch: str
    """Holds chunks. Every worker can reach it."""
    events: Events
    local_workers: int
    """0 on a cluster."""

    def path_of(self, handoff: Handoff[T]) -> str:
        return storage.join(self.handoffs, handoff.name)

    def save(self, handoff: Handoff[T], value: T) -> None:
        data = cloudpickle.dumps(value)
        storage.write_bytes(self.path_of(handoff), hmac.digest(self.key, data, "sha256") + data)

    def hand_off(self, value: T) -> Handoff[T]:
        handoff = Handoff[T]()
        self.save(handoff, value)
        return handoff

    def has(self, handoff: Handoff[T]) -> bool:
        return bool(storage.stat(self.path_of(handoff)))

    def load(self, handoff: Handoff[T]) -> T:
        return cast(T, _read(self.path_of(handoff), self.key))

    def load_once(self, handoff: Handoff[T]) -> T:
        """All tasks in one process share the value, so they must not change it."""
        return cast(T, _read_once(self.path_of(handoff), self.key))

    @rarely_collecting()
    def save_plan(self, handoff: PlanHandoff, plan: Plan[Any]) -> None:
        self.save(handoff.whole, plan.copy(tasks=()))
        self.save(handoff.brief, plan.brief())

    @property
    def listing(self) -> Plan[Any]:
        """The brief of the plan as `find` made it. It is there before the pipeline starts."""
        return self.load_once(LISTED.brief)

    @property
    def plan(self) -> Plan[Any]:
        """The brief of the finished plan."""
        return self.load_once(PLANNED.brief)

    def whole_plan(self) -> Plan[Any]:
        """For the steps that one worker does, since it lists every input."""
        return self.load(PLANNED.whole)

    @property
    def is_local(self) -> bool:
        """The local runner never repeats a step."""
        return bool(self.local_workers)

    @property
    def sink_series(self) -> list[int]:
        """Those that Beam's own sink writes."""
        # It finds its files by a glob, and does not escape the folder's name.
        if glob.has_magic(self.staging):
            return []
        all_series = enumerate(self.destination.series)
        return [number for number, series in all_series if series.shards == "auto"]

    @property
    def writes_to_a_disk_locally(self) -> bool:
        """Then a chunk can become its shard where it lies."""
        return self.is_local and not storage.is_url(self.staging)

    def has_a_task_for_each_shard(self, series: Series) -> bool:
        """Tells whether that pays. A shard of one chunk is not copied, so it is written once."""
        if not self.writes_to_a_disk_locally or series.gzip:
            return False
        return usable_cores() <= (series.file_count or 0)

    @property
    def marker(self) -> str:
        """A file that is gone once a later run has taken over the output."""
        return storage.join(self.destination.staging_root, self.id, "marker")

    @property
    def is_current(self) -> bool:
        return bool(storage.stat(self.marker))

    def require_current(self) -> None:
        """For any step that is about to publish. A worker may outlive its run."""
        if not self.is_current:
            raise RecordmillError(
                f"{self.destination.staging_root} was emptied before the run could publish it, "
                "probably by a later run on the same output. Do not let runs on one output "
                "overlap.",
                code="superseded",
            )

    @property
    def temp_folder(self) -> str | None:
        """One on this machine that the driver clears, if the driver is on this machine."""
        return self.events.path and os.path.dirname(self.events.path)

    def new_scratch_path(self) -> str:
        """Returns a name that no other attempt at the same work will use."""
        return storage.join(self.scratch, f"{self.id}-{uuid.uuid4().hex}")

    def new_staging_path(self) -> str:
        return storage.join(self.staging, f"{self.id}-{uuid.uuid4().hex}")

    def release(self, scratch_path: str) -> None:
        """Frees the space of a scratch file, unless the runner may repeat the step that read it."""
        if self.is_local:
            storage.remove(scratch_path)

    def clear(self) -> None:
        """Removes all temporary files, unless a later run has taken over from this one."""
        if self.is_current:
            clear_work(self.destination)


def _is_private(folder: str) -> bool:
    """Anyone can make a folder of that name in the system's temporary folder."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    found = os.lstat(folder)
    return found.st_uid == os.getuid() and found.st_mode & 0o77 == 0


def _has_finished_tasks(run: Run) -> bool:
    return any(file.path.endswith(FINISHED_SUFFIX) for file in storage.list_files(run.scratch))


@contextlib.contextmanager
def new_run(found: Plan[Any], temp_folder: str, local_workers: int) -> Iterator[Run]:
    """Makes a run's folders. If it fails, only its finished work stays."""
    run_id, destination = uuid.uuid4().hex, found.destination
    own_folder = storage.join(destination.staging_root, run_id)
    handoffs, scratch = own_folder, destination.work_folder
    if local_workers and storage.is_url(destination.folder):
        handoffs, scratch = temp_folder, local_scratch(destination)
        if not _is_private(scratch):
            scratch = temp_folder
    run = Run(
        id=run_id,
        key=os.urandom(32),
        destination=destination,
        handoffs=handoffs,
        staging=destination.work_folder,
        scratch=scratch,
        # Not beside the output: a worker must be able to report that its disk is full.
        events=Events(os.path.join(temp_folder, "events") if local_workers else None),
        local_workers=local_workers,
    )
    try:
        if not storage.is_url(scratch):
            os.makedirs(scratch, exist_ok=True)
        storage.write_bytes(run.marker, b"")
        with timed("Handing over the list"):
            run.save_plan(LISTED, found)
        yield run
    except Exception as error:
        # Work that did not add up would fail every later run too.
        if explain(error).code == "internal":
            run.clear()
        raise
    finally:
        # If the store is out of reach, that must not hide the run's own error.
        with contextlib.suppress(RecordmillError):
            if not _has_finished_tasks(run):
                run.clear()
            storage.remove_tree(own_folder)
