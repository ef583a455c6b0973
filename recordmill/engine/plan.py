"""What a job learns about its inputs and its output before the heavy work."""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

from recordmill.dataset.layout import Destination, check_count
from recordmill.engine.books import StagedFile, Tally, check_rejects
from recordmill.engine.filled_splits import require_splits_after_rejects
from recordmill.engine.identity import digest_of_files
from recordmill.engine.known_digests import KnownDigests
from recordmill.engine.units import Input, Unit
from recordmill.errors import Reject
from recordmill.formats.storage import FileInfo
from recordmill.schemas.config import JobConfig, Several
from recordmill.schemas.description import Feature, ImageForms
from recordmill.schemas.manifest import Details
from recordmill.version import VERSION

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
    """By input, the file of an earlier run, which stays if that input is rejected now."""
    gone: Sequence[str] = ()
    """The paths of the outputs whose inputs are gone."""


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
    shared_digest: str = ""
    """Of those files. Until the commit, it may stand on their listings."""
    names_digest: str = ""
    """Of the names of the inputs that were found."""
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
    images: ImageForms = field(default_factory=dict)
    """Where the entries do not tell."""
    records_of: str = ""
    value_names: dict[str, list[str]] = field(default_factory=dict)
    for_review: Any = None
    conditions: str = ""
    """What else decides every input's records, beyond the settings, such as their common size."""
    memo: dict[str, Any] = field(default_factory=dict)
    """Plain data for the job's next run, which the catalogue keeps."""
    work_key: str = ""
    """Tells this plan's finished units from any other's."""
    signature: str = ""
    """Tells whether an input's records from another run are those that this one would make."""
    is_outdated: bool = False
    """Set by `find` if the last dataset is out of date although no input or setting changed."""
    own_files: list[StagedFile] = field(default_factory=list)
    """The job's own, for `.recordmill/`."""
    resumes: bool = False
    kept_files: Sequence[tuple[int, StagedFile]] = ()
    """Files of the last run that stay as they are, each with its series."""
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
        brief.job, brief.resumes = self.job, self.resumes
        brief.signature, brief.work_key = self.signature, self.work_key
        return brief

    def check_rejects(self) -> None:
        """Fails if there are too many, or if they leave only one of the splits that were wanted."""
        if self.count and not self.file_by_file:
            check_rejects(self.tally.rejects, self.count, self.config.max_rejects)
            require_splits_after_rejects(
                self.inputs, self.config, self.tally, self.forecast.rejects
            )

    def arranged(self, inspected: Iterable[Tally]) -> Self:
        """Returns the completed plan, and leaves this one as it is."""
        seen = Tally.total(inspected)
        plan = self.copy(
            tally=Tally.total([self.tally, Tally(rejects=seen.rejects, rejected=seen.rejected)])
        )
        self.job.arrange(plan, seen.findings)
        plan.check_rejects()
        for series in (each for each in plan.destination.series if each.size and not each.gzip):
            check_count(plan.forecast.bytes / len(plan.destination.series) / (series.size or 1))
        plan.sign()
        plan.work_key = plan.digest((), plan.conditions + VERSION)
        return plan

    def sign(self) -> None:
        self.signature = self.digest(self.config.placing, self.conditions)

    def known_digests(self) -> KnownDigests:
        return KnownDigests(self.destination, self.tally.digests)

    def read_fingerprint(self, digests: KnownDigests) -> tuple[str, bytearray]:
        """Returns the manifest's, and the entries for the cache. Reads the files not yet known."""
        digests.read(self.files)
        entries = bytearray()
        of_files = digest_of_files(self.files, self.config, digests, entries)
        return hashlib.sha256((of_files + self.names_digest).encode()).hexdigest(), entries

    def digest(self, but: Collection[str], more: str = "") -> str:
        """Of the settings that differ from their defaults, so that a new flag changes nothing."""
        given = self.config.model_dump(exclude_defaults=True).keys() - but
        portable = self.config.portable(self.config.settings())
        settings = {name: value for name, value in portable.items() if name in given}
        job = self.config.job, self.job.revision, self.code
        text = json.dumps([job, settings, self.shared_digest, more], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()
