"""The errors that users see. Each says what was found and what to do next."""

import difflib
import errno
import importlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType

_MOST_NOTES = 40
# The remedy of every reject that is not the fault of the file's content.
TRY_AGAIN = "Check the file and its permissions."


def as_text(name: str) -> str:
    """Spells out the bytes of a file name that are not UTF-8."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


@dataclass(frozen=True, order=True)
class Reject:
    """An input that could not be converted."""

    path: str
    reason: str
    remedy: str

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, as_text(value))

    def __str__(self) -> str:
        return f"{self.path}: {self.reason} {self.remedy}"


class RecordmillError(Exception):
    """Bad data or a failed run. `rejects` lists the inputs at fault, if any.

    `code` names the kind of failure, and stays the same in later releases.
    """

    code = "failed"

    def __init__(self, message: str, rejects: Sequence[Reject] = (), code: str = "") -> None:
        super().__init__(message)
        self.code = code or ("rejects" if rejects else self.code)
        self.rejects = tuple(rejects)
        # A traceback shows notes, and on a cluster a traceback is all that reaches the driver.
        for reject in self.rejects[:_MOST_NOTES]:
            self.add_note(f"  {reject}")


class UsageError(RecordmillError):
    """A flag or config key is missing, misspelt or has an impossible value."""

    code = "usage"


class InputError(RecordmillError):
    """One input is unusable. A job turns this into a reject."""

    code = "bad_input"

    def __init__(self, path: str, reason: str, remedy: str) -> None:
        self.reject = Reject(path, reason, remedy)
        super().__init__(str(self.reject))

    @classmethod
    def of(cls, reject: Reject) -> "InputError":
        return InputError(reject.path, reject.reason, reject.remedy)

    def __reduce__(self) -> tuple[object, ...]:
        return InputError, (self.reject.path, self.reject.reason, self.reject.remedy)


_OS_REMEDIES = {
    errno.ENOSPC: "Free some space, as with 'recordmill prune', or write to a larger disk.",
    errno.EDQUOT: "Free some of your quota, or write to another disk.",
    errno.EFBIG: "Write more shards, or raise the file size limit.",
    errno.EACCES: "Check its permissions, or choose another path.",
    errno.EPERM: "Check its permissions, or choose another path.",
    errno.EROFS: "Choose a path on a writable disk.",
}


def explain(error: BaseException) -> RecordmillError:
    """Returns the user's view of an exception, looking through the wrappers that Beam adds."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    # Beam re-raises a copy with the step's name appended, and marks the copy.
    originals = [link for link in chain if not hasattr(link, "_tagged_with_step")] or chain
    for link in originals:
        if isinstance(link, RecordmillError):
            return link
    first = originals[0]
    if isinstance(first, MemoryError):
        message = "Out of memory. Run fewer workers with --direct_num_workers."
        return RecordmillError(message, code="memory")
    if isinstance(first, OSError) and first.strerror:
        place = f"{first.filename}: " if first.filename else ""
        remedy = _OS_REMEDIES.get(first.errno or 0, "Check the path, then run again.")
        code = "disk_full" if first.errno in (errno.ENOSPC, errno.EDQUOT) else "storage"
        return RecordmillError(f"{place}{first.strerror}. {remedy}", code=code)
    return RecordmillError(
        f"The run failed: {type(first).__name__}: {first}\nRun with --verbose for the traceback."
    )


def did_you_mean(word: str, known: Iterable[str], prefix: str = "") -> str:
    """Returns a sentence, after a space, that offers the nearest known word; or nothing."""
    nearest = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0.5)
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""


def import_extra(module: str, extra: str, needed_for: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RecordmillError(
            f"{needed_for} needs the '{extra}' extra. "
            f'In your recordmill checkout, run: pip install ".[{extra}]"',
            code="missing_extra",
        ) from error


def import_tensorflow() -> ModuleType:
    return import_extra("tensorflow", "tensorflow", "Reading with TensorFlow")


def some_of(names: Sequence[str], most: int = 3, total: int = 0) -> str:
    """Returns the first names and the number of the others, for a message.

    `total` counts them, if `names` are not all.
    """
    total = total or len(names)
    more = f" and {total - most:,} more" if total > most else ""
    return as_text(", ".join(names[:most]) + more)


def check_arguments(rules: dict[str, bool]) -> None:
    """Takes each rule in words, with whether it holds."""
    for rule, holds in rules.items():
        if not holds:
            raise ValueError(rule)
