"""What every step of one run knows about it."""

import functools
import os
import shutil
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar, cast

from pydantic import TypeAdapter

from recordmill import storage
from recordmill.datasets.events import Events
from recordmill.datasets.layout import Destination
from recordmill.errors import RecordmillError, Reject
from recordmill.schemas.manifest import Origin
from recordmill.storage import FileInfo

T = TypeVar("T")


@functools.lru_cache(maxsize=8)
def _load(path: str, kind: Any) -> Any:
    return TypeAdapter(kind).validate_json(storage.read_bytes(path))


@dataclass(frozen=True)
class Handoff(Generic[T]):
    """A value that the driver left in a file for the workers.

    Anything that grows with the number of inputs travels this way, because runners limit the size
    of a job's graph. A worker reads it once.
    """

    path: str
    kind: type[T]

    @classmethod
    def write(cls, path: str, value: T, kind: type[T]) -> "Handoff[T]":
        storage.write_bytes(path, TypeAdapter(kind).dump_json(value))
        return cls(path, kind)

    def load(self) -> T:
        return cast(T, _load(self.path, cast(Any, self.kind)))


@dataclass(frozen=True)
class Run:
    id: str
    origin: Handoff[Origin]
    """It lies in the staging folder, so it is gone once a later run has taken over the output."""
    inputs: int
    shared_files: Handoff[list[FileInfo]]
    """Files that many steps read, such as a volume. The commit checks that they are unchanged."""
    catalogue: str
    """The path of the catalogue that is to be published."""
    destination: Destination
    staging: str
    """Holds finished files until they are published. It is on the output's own disk or bucket."""
    scratch: str
    """Holds intermediate files. Every worker can reach it."""
    is_local: bool
    """The local runner cannot spill a shuffle to disk, and never repeats a step."""
    events: Events
    max_rejects: int | Literal["all"]
    overwrite: bool
    check_disk: bool

    def new_scratch_path(self) -> str:
        """Returns a name that no other attempt at the same work will use."""
        return storage.join(self.scratch, uuid.uuid4().hex)

    def new_staging_path(self) -> str:
        return storage.join(self.staging, uuid.uuid4().hex)

    def release(self, scratch_path: str) -> None:
        """Frees the space of a scratch file, unless the runner may repeat the step that read it."""
        if self.is_local:
            storage.remove(scratch_path)

    def hand_off(self, value: T, kind: type[T]) -> Handoff[T]:
        return Handoff.write(self.new_scratch_path(), value, kind)

    def require_space(self, *, scratch_bytes: int, output_bytes: int) -> None:
        if self.check_disk:
            require_space([(self.scratch, scratch_bytes), (self.staging, output_bytes)])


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
        free = shutil.disk_usage(folder).free
        if needed_on_disk[disk] > free:
            raise RecordmillError(
                f"Too little disk: the run needs about {needed_on_disk[disk] / 1e6:,.0f} MB, "
                f"temporary files included, but the disk of {folder} has {free / 1e6:,.0f} MB "
                "free. Free some space, write elsewhere or ask for fewer records. "
                "--no-check_disk skips this check."
            )


def check_rejects(rejects: Sequence[Reject], inputs: int, allowed: int | Literal["all"]) -> None:
    """Fails, with all the rejects, if there are too many or nothing else is left."""
    if len(rejects) >= inputs:
        raise RecordmillError("No input is usable. Nothing was written.", sorted(rejects))
    if allowed != "all" and len(rejects) > allowed:
        raise RecordmillError(
            f"{len(rejects):,} of {inputs:,} inputs rejected. Nothing was written. Mend them, or "
            f"pass --max_rejects {len(rejects)} to go on without them.",
            sorted(rejects),
        )
