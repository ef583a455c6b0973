"""What a job learns about its inputs and its output before the heavy work."""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

from recordmill.dataset.layout import Destination
from recordmill.dataset.mixes import is_in_key_order
from recordmill.dataset.staging import StagedFile
from recordmill.engine.result import Entry, Result
from recordmill.engine.task import Task
from recordmill.errors import Reject
from recordmill.inputs.identity import digest_of_files
from recordmill.inputs.input import Input
from recordmill.inputs.known_digests import KnownDigests
from recordmill.inputs.log import check_rejects
from recordmill.inputs.splits.filled import require_splits_after_rejects
from recordmill.schemas.config import JobConfig, Several
from recordmill.schemas.description import Feature, ImageForms
from recordmill.schemas.manifest import Details, OutputFile
from recordmill.storage import FileInfo
from recordmill.version import VERSION

if TYPE_CHECKING:
    from recordmill.engine.job import Job
    from recordmill.engine.placing import Places
    from recordmill.engine.run import Handoff

Settings = TypeVar("Settings", bound=JobConfig)


class Estimate(NamedTuple):
    """What `--plan` prints, beyond the plan's own result."""

    records: int = 0
    bytes: int = 0
    scratch_bytes: int = 0
    rejects: Sequence[Reject] = ()
    details: Details = Details()
    files: int | None = None
    """None if the destination's series say how many."""


@dataclass
class FinishedWork:
    """What a stopped run has left, as far as this one can use it."""

    files: set[str] = field(default_factory=set)
    moved_chunks: dict[str, tuple[str, int]] = field(default_factory=dict)
    """By a chunk's name, the shard that it has become part of, and its offset there."""
    tasks: int = 0
    """How many are finished of those that convert no whole input, such as a volume's blocks."""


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
    result: Result = field(default_factory=Result)
    """What is known so far of the inputs."""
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
    code: str = ""
    """A digest of the user's code, if that makes the records."""
    tasks: Iterable[Task] = ()
    estimate: Estimate = field(default_factory=Estimate)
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
    """Tells this plan's finished tasks from any other's."""
    signature: str = ""
    """Tells whether an input's records from another run are those that this one would make."""
    is_outdated: bool = False
    """Set by `find` if the last dataset is out of date although no input or setting changed."""
    kept_shards: Mapping[int, Sequence[StagedFile]] = field(default_factory=dict)
    """By series, the files of the parent version that stay as they are."""
    finished_work: FinishedWork = field(default_factory=FinishedWork)
    places: "Handoff[Places] | None" = None
    """Set if the sort can write each record straight to its place."""
    job: "Job" = field(init=False)

    def copy(self, **changes: Any) -> Self:
        other = replace(self, **changes)
        other.job = self.job
        return other

    def brief(self) -> "Plan[Settings]":
        """Returns what workers hold, which has no row for each input."""
        lists = [
            name
            for name, each in type(self.config).model_fields.items()
            if Several in each.metadata
        ]
        config = self.config.model_copy(update=dict.fromkeys(lists, ()))
        brief = Plan(config, self.destination, context=self.context, features=self.features)
        brief.job, brief.signature, brief.work_key = self.job, self.signature, self.work_key
        brief.kept_shards, brief.finished_work = self.kept_shards, self.finished_work
        brief.places = self.places
        brief.estimate = Estimate(scratch_bytes=self.estimate.scratch_bytes)
        return brief

    def with_rejects_of(self, other: Result) -> Self:
        rejects = Result(rejects=other.rejects, rejected=other.rejected)
        return self.copy(result=Result.total([self.result, rejects]))

    def check_rejects(self) -> None:
        """Fails if there are too many, or if they leave only one of the splits that were wanted."""
        if not self.count:
            return
        result = self.result
        check_rejects(result.rejects, self.count, self.config.max_rejects)
        without_records = [name for name, entry in result.entries.items() if not entry.records]
        require_splits_after_rejects(
            self.inputs, self.config, result, self.estimate.rejects, without_records
        )

    def converted(self) -> Iterator[tuple[Input, Entry]]:
        for each in self.inputs:
            entry = self.result.entries.get(each.name)
            if entry:
                yield each, entry

    def all_kept_shards(self) -> list[OutputFile]:
        return [staged.file for shards in self.kept_shards.values() for staged in shards]

    def new_mix(self, series: int) -> int:
        """Returns the mix of the records that this run shuffles into a series."""
        kept = self.kept_shards.get(series)
        if kept and is_in_key_order(self.config.settings()):
            return kept[-1].file.mix + 1
        return 0

    def sign(self) -> None:
        self.signature = self.digest(self.config.placing, self.conditions)

    def key_work(self) -> None:
        irrelevant = () if self.job.tasks_place_records else self.config.placing
        self.work_key = self.digest(irrelevant, self.conditions + VERSION)

    def known_digests(self) -> KnownDigests:
        return KnownDigests(self.destination, self.result.digests)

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
