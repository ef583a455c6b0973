"""What reading some inputs has turned up, apart from their records."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from recordmill.errors import RecordmillError, Reject


@dataclass(kw_only=True)
class InputLog:
    rejects: list[Reject] = field(default_factory=list)
    rejected: list[str] = field(default_factory=list)
    """The names of those inputs, where they have one."""
    notes: list[str] = field(default_factory=list)
    """Sentences for the summary."""
    digests: bytearray = field(default_factory=bytearray)
    """Those of the files that this run has read, as `KnownDigests` takes them."""
    columns: list[str] = field(default_factory=list)
    """The headings of the inputs' cells."""

    def reject(self, name: str, reject: Reject) -> None:
        self.rejects.append(reject)
        self.rejected.append(name)


def check_rejects(
    rejects: Sequence[Reject], inputs: int, allowed: int | Literal["all"], count: int = 0
) -> None:
    """Fails, with the rejects, if there are too many or nothing else is left.

    `count` is their number, if `rejects` are only the first.
    """
    count = count or len(rejects)
    if count >= inputs:
        raise RecordmillError("No input is usable. Nothing was written.", sorted(rejects))
    if allowed != "all" and count > allowed:
        raise RecordmillError(
            f"{count:,} of {inputs:,} inputs rejected. Nothing was written. Mend them, or "
            f"pass --max_rejects {count} to go on without them.",
            sorted(rejects),
        )
