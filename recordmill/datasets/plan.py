"""What a job learns about its inputs and its output before any heavy work."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from recordmill.datasets.layout import Destination
from recordmill.datasets.run import Run
from recordmill.errors import Reject
from recordmill.schemas.manifest import Details, Manifest, Receipt
from recordmill.storage import FileInfo

Work = TypeVar("Work")


@dataclass(frozen=True)
class FileByFile:
    """Where a job stands whose inputs each have an output of their own."""

    current: Sequence[Receipt]
    """Of the outputs that need no work."""
    to_do: int
    own_folders: Sequence[str]
    """The `.recordmill` folders in which the workers will stage files."""
    details: Details
    is_unfinished: bool = False
    """Whether the last step must run although no input needs work, as after a kill."""
    earlier_outputs: Mapping[str, str] = field(default_factory=dict)
    """By input, the file that stays in the dataset if that input is rejected now."""

    @property
    def needs_a_run(self) -> bool:
        return bool(self.to_do) or self.is_unfinished


@dataclass(frozen=True)
class Plan(Generic[Work]):
    destination: Destination
    files: Sequence[FileInfo]
    """Every file that the job reads."""
    inputs: int
    """How many things there are to convert or reject, such as volumes."""
    rejects: Sequence[Reject]
    work: Work
    """The job's own description of the inputs that passed."""
    useful_workers: int
    """The most worker processes that would pay for their start."""
    file_by_file: FileByFile | None = None
    """None if the output is published as a whole."""
    workers: int | None = None
    """The number of local workers, if the job's own flags give one."""
    splits: dict[str, list[str]] = field(default_factory=dict)
    """The names of the inputs that passed. In a job that does not split, the one key is empty."""
    classes: Sequence[str] = ()
    """What each class number stands for."""
    shared_files: Sequence[FileInfo] = ()
    """Those of `files` that are not one input's own."""
    revision: int = 1
    is_unaffected: Callable[[Manifest], bool] = lambda manifest: False
    """Tells whether the manifest's earlier revision gave the same records for these inputs."""
    splits_in_records: Callable[[Manifest], dict[str, list[str]]] | None = None
    """Finds `splits` of a dataset that was published without a catalogue."""


@dataclass(frozen=True)
class Forecast:
    """What `--plan` prints."""

    records: int
    bytes: int
    scratch_bytes: int
    rejects: Sequence[Reject] = ()
    details: Details = field(default_factory=Details)
    files: int | None = None
    """None if the destination's series say how many."""

    def prepare(self, run: Run) -> None:
        """Checks that the disk has room, and tells the progress display what to expect."""
        run.require_space(scratch_bytes=self.scratch_bytes, output_bytes=self.bytes)
        for stage in ("Writing", "Joining"):
            run.events.expect(stage, self.records, "records")
