"""What a job learns about its inputs and its output before the heavy work."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

from recordmill.engine.books import Tally, check_rejects
from recordmill.engine.layout import Destination
from recordmill.engine.units import Input, Unit
from recordmill.errors import Reject
from recordmill.formats.storage import FileInfo
from recordmill.schemas.config import JobConfig, Several
from recordmill.schemas.description import Feature
from recordmill.schemas.manifest import Details

if TYPE_CHECKING:
    from recordmill.engine.job import Job

Settings = TypeVar("Settings", bound=JobConfig)


class Forecast(NamedTuple):
    """What `--plan` prints, beyond the plan's own tally."""

    records: int = 0
    bytes: int = 0
    scratch_bytes: int = 0
    rejects: Sequence[Reject] = ()
    details: Details = Details()
    files: int | None = None
    """None if the destination's series say how many."""


class FileByFile(NamedTuple):
    """For a job whose inputs each have an output of their own."""

    staging_folders: Sequence[str] = ()
    """Any that workers use beside the run's."""
    is_unfinished: bool = False
    """Whether the last step must run although no input needs work, as after a kill."""
    earlier_outputs: Mapping[str, str] = {}
    """By input, the file that stays in the dataset if that input is rejected now."""


@dataclass
class Plan(Generic[Settings]):
    """A job's `find` makes it, and its `arrange` completes it."""

    config: Settings
    destination: Destination
    files: Sequence[FileInfo] = ()
    """Every file that decides the output."""
    inputs: Sequence[Input] = ()
    """Those to convert."""
    count: int = 0
    """Of all inputs, rejected ones too. 0 until it is known."""
    tally: Tally = field(default_factory=Tally)
    """The books so far."""
    context: Any = None
    """What every worker needs to know."""
    workers: int = 1
    """The most worker processes that would pay for their start."""
    shared_files: Sequence[FileInfo] = ()
    """Those of `files` that are no one input's own. The commit checks that they are unchanged."""
    file_by_file: FileByFile | None = None
    code: str = ""
    """A digest of the user's code, if that makes the records."""
    units: Iterable[Unit] = ()
    forecast: Forecast = field(default_factory=Forecast)
    stages: dict[str, tuple[int, str]] = field(default_factory=dict)
    """Each progress bar's total and unit, if not just the records written."""
    classes: Sequence[str] = ()
    """What each class number stands for."""
    features: dict[str, Feature] | None = None
    for_review: Any = None
    job: "Job" = field(init=False)

    def copy(self, **changes: Any) -> Self:
        other = replace(self, **changes)
        other.job = self.job
        return other

    def brief(self) -> "Plan[Settings]":
        """Returns what workers hold, which is nothing that grows with the number of inputs."""
        lists = [
            name
            for name, each in type(self.config).model_fields.items()
            if Several in each.metadata
        ]
        config = self.config.model_copy(update=dict.fromkeys(lists, ()))
        brief = Plan(config, self.destination, context=self.context, features=self.features)
        brief.job = self.job
        return brief

    def check_rejects(self) -> None:
        if self.count and not self.file_by_file:
            check_rejects(self.tally.rejects, self.count, self.config.max_rejects)

    def splits(self) -> dict[str, list[str]]:
        """Returns the inputs' names by split. In a job that does not split, the key is empty."""
        splits = defaultdict(list)
        for each in self.inputs:
            splits[each.split].append(each.name)
        return dict(splits)

    def arranged(self, inspected: Iterable[Tally]) -> Self:
        """Returns the completed plan, and leaves this one as it is."""
        seen = Tally.total(inspected)
        plan = self.copy(tally=Tally.total([self.tally, Tally(rejects=seen.rejects)]))
        self.job.arrange(plan, seen.findings)
        plan.check_rejects()
        return plan

    def arranged_here(self) -> Self:
        """Inspects in this process, since no pipeline is to run."""
        seen = Tally()
        if self.job.inspect:
            for unit in self.job.inspections(self):
                self.job.inspect(unit, self, seen)
        return self.arranged([seen])
