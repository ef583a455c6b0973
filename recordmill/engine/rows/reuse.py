"""Which rows need no converting, and which of the parent version's shards stay as they are."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from recordmill.cores import usable_cores
from recordmill.dataset.checksums import is_intact
from recordmill.dataset.parent import Parent
from recordmill.dataset.staging import StagedFile
from recordmill.engine.kept_shards import (
    Holding,
    choose_kept,
    may_keep_shards,
    small_shard_bytes,
    staged_files,
)
from recordmill.engine.plan import Plan
from recordmill.engine.result import USES_NAME
from recordmill.engine.rows.entries import entry_of
from recordmill.formats.columns.arrow import Coded
from recordmill.inputs.rows.splitting import Before
from recordmill.inputs.splits.members import Splits
from recordmill.keys import NOWHERE, Places

Flags = NDArray[np.bool_]


class Lines(NamedTuple):
    """A shard's records."""

    rows: Places
    """Each one's present row, or `NOWHERE` if it is not reused."""
    numbers: Places
    """Which of that row's records it is."""


class Reuse:
    """Each column has a value for each present row."""

    def __init__(self, plan: Plan[Any], parent: Parent, before: Before, splits: Splits) -> None:
        self._plan, self._parent, self._before, self._splits = plan, parent, before, splits
        self._sound, match = staged_files(parent), before.match
        self.records = match.look_up(before.stored.numbers("records"), 0)
        entries = before.stored.coded("entry")
        self.entries = Coded(match.look_up(entries.numbers, 0), entries.names)
        self.is_reused = self._are_current()
        self._stays = match.look_up(before.splits, -1) == splits
        self._rows = np.full(len(before.stored) + 1, NOWHERE, np.int32)
        self._rows[match.earlier] = np.arange(len(splits), dtype=np.int32)
        self.kept: list[int] = []
        """The numbers of the files that stay."""
        self.copied: list[int] = []
        """Those of the others that have records to copy."""
        self._choose_files()

    def _are_current(self) -> Flags:
        plan, parent, match = self._plan, self._parent, self._before.match
        is_signed_alike = parent.catalogue and parent.catalogue.header.signature == plan.signature
        has_the_same_classes = list(plan.classes[: len(parent.classes)]) == parent.classes
        if plan.config.force or not is_signed_alike or not has_the_same_classes:
            return np.zeros(len(self._splits), bool)
        is_current: Flags = match.has_same_key & match.look_up(
            self._before.stored.are_converted(), False
        )
        is_stale = plan.job.is_stale
        if is_stale:
            stats = {text: entry_of(text).stats for text in self.entries.names}
            is_current &= self.entries.mapped(
                lambda e: bool(e) and not is_stale(plan, stats[e]), bool
            )
            uses_name = self.entries.mapped(lambda e: bool(e) and USES_NAME in stats[e], bool)
            is_current &= match.has_same_name | ~uses_name
        return is_current

    def staged(self, number: int) -> StagedFile:
        return self._sound[self._before.stored.files[number]]

    def lines(self, number: int) -> Lines:
        owners, numbers = self._before.stored.owners(number)
        rows = self._rows[owners]
        return Lines(np.where(self.is_reused[rows], rows, np.int32(NOWHERE)), numbers)

    def _reused_rows(self, number: int) -> Places:
        rows = self.lines(number).rows
        return rows.compress(rows != NOWHERE)

    def _kept_files(self, reused: list[Places]) -> Iterator[int]:
        plan, files = self._plan, self._before.stored.files
        weights = np.where(self.is_reused, self.records, 1)
        due = np.bincount(self._splits, weights, len(plan.config.shares))
        for split, records in zip(plan.config.shares, due.tolist(), strict=True):
            own = [at for at, file in enumerate(files) if file.name.startswith(f"{split}-")]
            staying = [int(np.count_nonzero(self._stays[reused[at]])) for at in own]
            holdings = [
                Holding([files[at]], count, count) for at, count in zip(own, staying, strict=True)
            ]
            for holding in choose_kept(
                holdings, int(records), small_shard_bytes(plan), self._sound
            ):
                yield files.index(holding.files[0])

    def _choose_files(self) -> None:
        """A row with a record in a damaged file is converted again, which may cost other files."""
        files, checked = self._before.stored.files, set[int]()
        damaged = [number for number, file in enumerate(files) if file not in self._sound]
        while self.is_reused.any():
            for number in damaged:
                self.is_reused[self._reused_rows(number)] = False
            reused = list(map(self._reused_rows, range(len(files))))
            may_keep = may_keep_shards(self._plan, self._parent)
            self.kept = list(self._kept_files(reused)) if may_keep else []
            self.copied = [
                at for at, rows in enumerate(reused) if len(rows) and at not in self.kept
            ]
            unchecked = sorted(set(self.copied) - checked)
            checked.update(unchecked)
            with ThreadPoolExecutor(usable_cores()) as pool:
                are_intact = pool.map(
                    lambda at: is_intact(self.staged(at).path, files[at]), unchecked
                )
                damaged = [at for at, ok in zip(unchecked, are_intact, strict=True) if not ok]
            if not damaged:
                return
