"""The small files by which a run tells the next one what it has finished."""

import json
from typing import Any

from isal import isal_zlib

from recordmill.formats import storage

FINISHED, JOINED, UNPUBLISHED = ".finished", ".joined", "unpublished.catalogue"


def write_note(path: str, value: Any) -> None:
    data = json.dumps(value, separators=(",", ":")).encode()
    storage.write_bytes(path, b"%08x" % isal_zlib.crc32(data) + data)


def read_note(path: str) -> Any:
    """Returns None if it is missing or damaged, as after a power cut."""
    try:
        data = storage.read_bytes(path)
    except FileNotFoundError:
        return None
    return json.loads(data[8:]) if data[:8] == b"%08x" % isal_zlib.crc32(data[8:]) else None


def holds_finished_work(folder: str) -> bool:
    return any(file.path.endswith((FINISHED, UNPUBLISHED)) for file in storage.list_files(folder))
