"""The files by which Slideflow keeps track of a folder of records."""

import json
from typing import Any

from recordmill import storage
from recordmill.errors import InputError

SLIDEFLOW_MANIFEST = "manifest.json"
UNFINISHED_SUFFIX = ".unfinished"


def unfinished_marker(records_path: str) -> str:
    """Returns the file by which Slideflow says that it is still writing these records."""
    return records_path.removesuffix(".tfrecords") + UNFINISHED_SUFFIX


def encode_slideflow_manifest(totals: dict[str, Any]) -> bytes:
    return json.dumps(dict(sorted(totals.items())), indent=1).encode()


def read_slideflow_manifest(folder: str, *, is_ours: bool = False) -> dict[str, Any]:
    """Returns each file's entry. Damage to one that `is_ours` counts as no entries."""
    path = storage.join(folder, SLIDEFLOW_MANIFEST)
    try:
        totals = json.loads(storage.read_bytes(path))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, RecursionError) as error:
        if is_ours:
            return {}
        raise InputError(
            path, "it is not Slideflow's manifest, or is damaged.", "Move it away."
        ) from error
    if not isinstance(totals, dict) or not (
        is_ours or all(name.endswith(".tfrecords") for name in totals)
    ):
        raise InputError(
            path, "it is not Slideflow's manifest.", "Move it away, or choose another output."
        )
    return totals
