"""The elements between two stages. Small ones pass through the driver, and others through files.

So no result lives in a worker's memory: one that is lost takes only its running tasks with it, and
no finished step is ever repeated.
"""

import contextlib
import hashlib
import pickle
import uuid
from collections import defaultdict
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

from recordmill import storage
from recordmill.collector import rarely_collecting
from recordmill.engine.run import changed_file
from recordmill.formats.files import map_inputs
from recordmill.runners.dask.stages import Store

_MOST_HELD_BYTES = 1 << 20
_MOST_SENT_BYTES = 16 << 10


class Filed(NamedTuple):
    path: str
    offset: int
    size: int
    digest: bytes
    """Others may be able to write to the folder, and only what a task pickled is unpickled."""


Packet = bytes | Filed
"""Some values of one key."""
Packets = list[tuple[Store, Any, Packet]]


class Packer(contextlib.ExitStack):
    """Takes a task's output. Its file appears when the block ends."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._path = storage.join(folder, uuid.uuid4().hex)
        self._file: IO[bytes] | None = None
        self._held: dict[tuple[Store, Any], list[bytes]] = defaultdict(list)
        self._held_bytes = self._offset = 0
        self._filed: Packets = []

    def add(self, store: Store, element: Any) -> None:
        key, value = element if store.is_keyed else (None, element)
        data = pickle.dumps(value)
        self._held[store, key].append(data)
        self._held_bytes += len(data)
        if self._held_bytes > _MOST_HELD_BYTES:
            self._write()

    def _write(self) -> None:
        self._file = self._file or self.enter_context(storage.create(self._path))
        for (store, key), values in self._held.items():
            data = pickle.dumps(values)
            self._file.write(data)
            place = Filed(self._path, self._offset, len(data), hashlib.sha256(data).digest())
            self._filed.append((store, key, place))
            self._offset += len(data)
        self._held.clear()
        self._held_bytes = 0

    def packed(self) -> Packets:
        if self._held_bytes > _MOST_SENT_BYTES:
            self._write()
        return self._filed + [(*at, pickle.dumps(values)) for at, values in self._held.items()]


def _values(packet: Packet) -> list[Any]:
    data = packet if isinstance(packet, bytes) else storage.read_bytes(*packet[:3])
    if isinstance(packet, Filed) and hashlib.sha256(data).digest() != packet.digest:
        raise changed_file(packet.path)
    return list(map(pickle.loads, pickle.loads(data)))


@rarely_collecting()
def unpack(packets: Sequence[Packet]) -> list[Any]:
    is_remote = any(isinstance(each, Filed) and storage.is_url(each.path) for each in packets)
    return [value for own in map_inputs(_values, packets, is_remote=is_remote) for value in own]
