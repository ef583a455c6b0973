"""Keeping Python's garbage collector from scanning objects that are there to stay."""

import contextlib
import gc
from collections.abc import Iterator

_OBJECTS_BETWEEN_SCANS = 1_000_000


@contextlib.contextmanager
def lasting_imports() -> Iterator[None]:
    """Beam makes a million objects that the collector would scan in vain, and a fork would copy."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def rarely_collecting() -> Iterator[None]:
    """For steps that make many objects while all else waits. Scans take a third of their time."""
    usual, *older = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_SCANS, *older)
    try:
        yield
    finally:
        # Another thread may have raised it first, and will lower it.
        if usual != _OBJECTS_BETWEEN_SCANS:
            gc.set_threshold(usual, *older)
