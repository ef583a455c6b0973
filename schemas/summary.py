"""What a run or a plan reports, in Python and as `--json`."""

from typing import Literal

from pydantic import Field

from recordmill.errors import Reject
from recordmill.schemas.manifest import Changes as Changes, Details, Stored
from recordmill.version import VERSION

Status = Literal["done", "up to date", "planned", "dry run"]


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
    dataset_version: int | None = None
    """None in a plan, and for a job that writes no dataset."""
    dataset_id: str = ""
    history_bytes: int = 0
    """The disk that only earlier versions hold."""
    version: str = VERSION
    """The tool's."""
    started: str = ""
    ended: str = ""
    """Both in ISO 8601, in UTC."""
