"""What a run or a plan reports, in Python and as `--json`."""

from typing import Literal

from recordmill.errors import Reject
from recordmill.schemas.manifest import Details, Stored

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
