"""What a run or a plan reports, in Python and as `--json`."""

from typing import Literal

from pydantic import Field

from recordmill.errors import Reject
from recordmill.schemas.manifest import Details, Stored
from recordmill.version import VERSION

Status = Literal["done", "up to date", "planned", "dry run"]


class Changes(Stored):
    """Counts of inputs, against the last dataset."""

    new: int = 0
    changed: int = 0
    gone: int = 0
    """No longer in the dataset: absent, or rejected now."""
    moved: int = 0
    """In another split than before."""
    reused: int = 0
    """Not converted again. In a job whose inputs are volumes, finished units of work."""


class Summary(Stored):
    job: str
    status: Status
    output: str
    """The output as a trainer takes it: a path, or a pattern for its shards."""
    inputs: int
    records: int
    files: int | None
    """None in a plan if the runner will choose the count."""
    bytes: int
    """An estimate in a plan."""
    scratch_bytes: int | None = None
    """In a plan, the temporary files that the run needs as well."""
    rejects: list[Reject]
    rejects_file: str | None = None
    details: Details
    seconds: float = 0
    changes: Changes = Changes()
    splits: dict[str, dict[str, int]] = Field(default_factory=dict)
    """Each one's `inputs`, and unless this is a plan its `records`."""
    fingerprint: str = ""
    """SHA-256 over the files' names, sizes and checksums. Empty in a plan."""
    version: str = VERSION
    started: str = ""
    ended: str = ""
    """Both in ISO 8601, in UTC."""
