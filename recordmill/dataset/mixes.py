"""Which input gave each record, in a dataset whose records are shuffled singly.

A mix is a set of inputs that were shuffled together. Its files, end to end, hold their records in
the order of their keys. A fresh build has one mix for each split, and an update may add one.
"""

import array
import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.dataset.catalogue import Catalogue, CatalogueRow
from recordmill.keys import order_of
from recordmill.schemas.config import is_by_the_sink
from recordmill.schemas.manifest import Manifest, OutputFile

KEY_BYTES = 8
_KEYS_PER_BLOCK = 64
_KEY_COUNT = 1 << 8 * KEY_BYTES


def _key_block(seed: int, name: str, block: int) -> bytes:
    """Nothing but the seed and the input's name has a say in its records' keys."""
    return hashlib.shake_128(f"{seed}:{block}:{name}".encode()).digest(_KEYS_PER_BLOCK * KEY_BYTES)


def record_keys(seed: int, name: str, count: int, first: int = 0) -> NDArray[np.uint64]:
    start, skipped = divmod(first, _KEYS_PER_BLOCK)
    stop = -(-(first + count) // _KEYS_PER_BLOCK)
    blocks = b"".join(_key_block(seed, name, at) for at in range(start, stop))
    return np.frombuffer(blocks, ">u8", count, skipped * KEY_BYTES).astype(np.uint64)


def is_in_key_order(settings: Mapping[str, Any]) -> bool:
    """Tells of a stored config whether its records are shuffled singly, in a known order."""
    if settings.get("rows") is True and "columns" in settings:
        # Their tables place them.
        return False
    return settings.get("shuffle") == "records" and not is_by_the_sink(settings)


class Window(NamedTuple):
    """The records of a mix that one of its files has."""

    first: int
    stop: int
    total: int

    def owners(
        self, inputs: Iterable[tuple[str, int]], seed: int
    ) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
        """From the mix's names and record counts, returns each record's key and input."""
        # Keys are uniform, so only those near the window need be held. This is 20 deviations.
        margin, total = 10 * math.isqrt(self.total) + 100, max(self.total, 1)
        least = np.uint64(max(self.first - margin, 0) * _KEY_COUNT // total)
        most = np.uint64(min((self.stop + margin) * _KEY_COUNT // total, _KEY_COUNT - 1))
        held, owners, below = bytearray(), array.array("q"), 0
        for number, (name, count) in enumerate(inputs):
            drawn = record_keys(seed, name, count)
            is_high_enough = drawn >= least
            below += count - int(np.count_nonzero(is_high_enough))
            near = drawn[is_high_enough & (drawn <= most)]
            held += near.tobytes()
            owners.extend([number] * len(near))
        keys = np.frombuffer(held, np.uint64)
        order = keys.argsort()[self.first - below : self.stop - below]
        return keys[order], np.array(owners, np.int64)[order]


def windows_of_mix(files: Sequence[OutputFile], split: str, mix: int) -> dict[OutputFile, Window]:
    own = [file for file in files if file.name.startswith(f"{split}-") and file.mix == mix]
    windows, first, total = {}, 0, sum(file.records for file in own)
    for file in own:
        windows[file] = Window(first, first + file.records, total)
        first += file.records
    return windows


def _rows_of_mix(catalogue: Catalogue, split: str, mix: int) -> list[CatalogueRow]:
    rows = (row for row in catalogue.rows() if row.records and (row.split, row.mix) == (split, mix))
    return [row._replace(stats=None) for row in rows]


def owners_of_mix(inputs: Sequence[tuple[str, int]], seed: int) -> NDArray[np.int32]:
    """From a mix's names and record counts, returns the input of each of its records."""
    keys = np.concatenate([record_keys(seed, name, count) for name, count in inputs])
    owners = np.arange(len(inputs), dtype=np.int32).repeat([count for _, count in inputs])
    return owners[order_of(keys)]


def input_of_record(
    version: Manifest, catalogue: Catalogue, file: OutputFile, record: int
) -> CatalogueRow | None:
    """Returns None unless the version's records are in the order of their keys."""
    if not is_in_key_order(version.config):
        return None
    split = file.name.partition("-")[0]
    rows = _rows_of_mix(catalogue, split, file.mix)
    counts = [(row.name, row.records or 0) for row in rows]
    window = windows_of_mix(version.files, split, file.mix)[file]
    if window.total != sum(count for _, count in counts):
        return None
    return rows[int(window.owners(counts, version.config["seed"])[1][record])]


def records_of_input(
    version: Manifest, catalogue: Catalogue, row: CatalogueRow
) -> dict[str, NDArray[np.int64]]:
    """Returns their numbers by file, or none unless the records are in the order of their keys."""
    if not row.records or not is_in_key_order(version.config):
        return {}
    rows = _rows_of_mix(catalogue, row.split, row.mix)
    counts = [(each.name, each.records or 0) for each in rows]
    own, total, places = counts.index((row.name, row.records)), sum(n for _, n in counts), {}
    for file, window in windows_of_mix(version.files, row.split, row.mix).items():
        if window.total != total:
            return {}
        _, owners = window.owners(counts, version.config["seed"])
        numbers = np.flatnonzero(owners == own)
        if len(numbers):
            places[file.name] = numbers
    return places
