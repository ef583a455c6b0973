"""What every step of one run knows about it."""

import errno
import functools
import glob
import hmac
import os
import pickle
import shutil
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import cloudpickle

from recordmill.dataset.layout import Destination
from recordmill.engine.collector import rarely_collecting
from recordmill.engine.events import Events
from recordmill.engine.plan import Plan
from recordmill.errors import RecordmillError
from recordmill.formats import storage

_SEAL_BYTES = 32


def _read(path: str, key: bytes) -> Any:
    data = memoryview(storage.read_bytes(path))
    # Others may be able to write to the folder, and only what this run pickled is unpickled.
    if not hmac.compare_digest(data[:_SEAL_BYTES], hmac.digest(key, data[_SEAL_BYTES:], "sha256")):
        raise changed_file(path)
    return pickle.loads(data[_SEAL_BYTES:])


_read_once = functools.lru_cache(maxsize=4)(_read)
forget_handoffs = _read_once.cache_clear


def changed_file(path: str) -> RecordmillError:
    return RecordmillError(
        f"{path}: a temporary file changed after it was written. Check the disk and run again.",
        code="storage",
    )


@dataclass(frozen=True)
class Run:
    """It is part of the pipeline's graph, whose size runners limit.

    So anything that grows with the number of inputs is left in a file, by `put`.
    """

    id: str
    key: bytes
    destination: Destination
    """As the job's `find` gave it."""
    handoffs: str
    """Holds what `put` is given."""
    staging: str
    """Holds finished files until they are published. It is on the output's own disk or bucket."""
    scratch: str
    """Holds intermediate files. Every worker can reach it."""
    shuffles_in_memory: bool
    """Whether the driver holds what is grouped, so that bulk data must go through files."""
    events: Events
    inspects: bool
    local_workers: int
    """0 on a cluster."""
    surveys: bool = False

    def put(self, name: str, value: object) -> None:
        data = cloudpickle.dumps(value)
        seal = hmac.digest(self.key, data, "sha256")
        storage.write_bytes(storage.join(self.handoffs, name), seal + data)

    def has(self, name: str) -> bool:
        return bool(storage.stat(storage.join(self.handoffs, name)))

    def get(self, name: str, *, keep: bool = False) -> Any:
        """With `keep`, a worker reads it only once."""
        return (_read_once if keep else _read)(storage.join(self.handoffs, name), self.key)

    def take_each(self, folder: str) -> Iterator[Any]:
        """Yields what was put there under numbers. Of several local callers, only one gets each."""
        # Network disks leave files of their own, for one that is removed while it is open.
        names = filter(str.isdecimal, os.listdir(os.path.join(self.handoffs, folder)))
        for name in sorted(names, key=int):
            try:
                value = self.get(f"{folder}/{name}")
                os.remove(os.path.join(self.handoffs, folder, name))
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ESTALE):
                    continue
                raise
            yield value

    def claim(self, name: str) -> bool:
        """Is true for the first caller alone; or for all, where the first may yet fail."""
        try:
            if self.is_local:
                os.mkdir(storage.join(self.handoffs, name))
        except FileExistsError:
            return False
        return True

    @rarely_collecting()
    def put_plan(self, name: str, plan: Plan[Any]) -> None:
        self.put(name, plan.copy(units=()))
        self.put(f"{name}.brief", plan.brief())

    @property
    def plan(self) -> Plan[Any]:
        """The brief of the arranged plan."""
        return cast(Plan[Any], self.get("plan.brief", keep=True))

    @property
    def is_local(self) -> bool:
        """The local runner never repeats a step."""
        return bool(self.local_workers)

    @property
    def writes_in_place(self) -> bool:
        """On a network disk, two machines must never write within one page."""
        return self.is_local and not storage.is_url(self.staging)

    @property
    def uses_the_sink(self) -> bool:
        is_automatic = any(series.shards == "auto" for series in self.destination.series)
        # Beam's sink finds its own files by a glob, and does not escape the folder's name.
        return is_automatic and not glob.has_magic(self.staging)

    @property
    def sizes_shards(self) -> bool:
        return any(series.size for series in self.destination.series)

    @property
    def joins_in_parallel(self) -> bool:
        """A local run would lose the space that it frees by joining file after file."""
        return not self.is_local and not storage.is_url(self.staging)

    @property
    def marker(self) -> str:
        """A file that is gone once a later run has taken over the output."""
        return storage.join(self.destination.staging_root, self.id, "marker")

    def require_current(self) -> None:
        """For any step that is about to publish. A worker may outlive its run."""
        if not storage.stat(self.marker):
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


def _free_bytes(folder: str) -> int | None:
    """Returns None for a disk that does not say, as some mounted buckets do not."""
    try:
        usage = shutil.disk_usage(folder)
    except OSError:
        return None
    return usage.free if usage.total else None


def require_space(needs: Sequence[tuple[str, int]]) -> None:
    """Refuses if the disks that hold these folders lack these numbers of bytes."""
    needed_on_disk: Counter[int] = Counter()
    for folder, size in needs:
        if storage.is_url(folder):
            continue
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        disk = os.stat(folder).st_dev
        needed_on_disk[disk] += size
        free = _free_bytes(folder)
        if free is not None and needed_on_disk[disk] > free:
            raise RecordmillError(
                f"Too little disk: the run needs about {needed_on_disk[disk] / 1e6:,.0f} MB, "
                f"temporary files included, but the disk of {folder} has {free / 1e6:,.0f} MB "
                "free. Free some space, as by deleting old versions with 'recordmill prune', "
                "write elsewhere or ask for fewer records. "
                "--no-check_disk skips this check.",
                code="disk_full",
            )
