"""The mark by which `verify` tells the next run that a dataset needs mending.

A run only glances at the files before it says "up to date", and would miss a flipped bit.
"""

import contextlib

from recordmill import storage
from recordmill.dataset.layout import Destination
from recordmill.errors import RecordmillError

_SUFFIX = ".damaged"
_TEXT = b"'recordmill verify' found damage. The next run mends it, and removes this file.\n"


def mark_as_damaged(destination: Destination) -> bool:
    """Returns False if the mark cannot be written, as on a read-only disk."""
    with contextlib.suppress(OSError, RecordmillError):
        storage.write_bytes(destination.own_path(_SUFFIX), _TEXT)
        return True
    return False


def is_marked_as_damaged(destination: Destination) -> bool:
    return storage.stat(destination.own_path(_SUFFIX)) is not None


def clear_damage_mark(destination: Destination) -> None:
    storage.remove(destination.own_path(_SUFFIX))
