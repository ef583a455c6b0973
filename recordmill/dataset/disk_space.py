"""Refusing at the start a run that the disk cannot hold."""

import os
import shutil
from collections import Counter
from collections.abc import Sequence

from recordmill import storage
from recordmill.errors import RecordmillError


def _free_bytes(folder: str) -> int | None:
    """Returns None for a disk that does not say, as some mounted buckets do not."""
    try:
        usage = shutil.disk_usage(folder)
    except OSError:
        return None
    return usage.free if usage.total else None


def require_space(needs: Sequence[tuple[str, int]]) -> None:
    """Refuses if the disks that hold these folders lack these numbers of bytes."""
    needed_on_disk: Counter[int] = Counter()
    for folder, size in needs:
        if storage.is_url(folder):
            continue
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        disk = os.stat(folder).st_dev
        needed_on_disk[disk] += size
        free = _free_bytes(folder)
        if free is not None and needed_on_disk[disk] > free:
            raise RecordmillError(
                f"Too little disk: the run needs about {needed_on_disk[disk] / 1e6:,.0f} MB, "
                f"temporary files included, but the disk of {folder} has {free / 1e6:,.0f} MB "
                "free. Free some space, as by deleting old versions with 'recordmill prune', "
                "write elsewhere or ask for fewer records. "
                "--no-check_disk skips this check.",
                code="disk_full",
            )
