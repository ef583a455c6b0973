"""Small updates: the shards in which nothing has changed pass to the next version unread.

All other records of a split, old and new, fill new shards after the kept ones.
"""

import array
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from recordmill import storage
from recordmill.dataset.catalogue import Catalogue
from recordmill.dataset.layout import Destination, Series, block_table_path
from recordmill.dataset.parent import Parent
from recordmill.dataset.place import in_place
from recordmill.dataset.staging import StagedFile
from recordmill.engine.plan import Plan
from recordmill.engine.result import Entry
from recordmill.engine.reuse import can_be_picked_out, stored_source
from recordmill.packed import PackedTable
from recordmill.schemas.config import NamesShards, SizesShards
from recordmill.schemas.manifest import Manifest, OutputFile

NEW_SHARD_BYTES = 256 << 20
# A last shard below these is written again with the new records, or each update would add a file.
SMALL_SHARD_BYTES = 64 << 20
_SMALL_SHARE_OF_SHARD_SIZE = 3 / 4
# They change no record, but kept shards would not follow them.
_LAYOUT_SETTINGS = frozenset({"shards", "shard_size", "compression", "shuffle", "seed"})

StagedFiles = dict[OutputFile, StagedFile]


def _has_the_same_settings(plan: Plan[Any], parent: Manifest) -> bool:
    config = plan.config
    if (parent.job, parent.revision) != (config.job, plan.job.revision):
        return False
    irrelevant = config.placing - _LAYOUT_SETTINGS
    present = {name: value for name, value in config.settings().items() if name in irrelevant}
    return bool(config.agrees_with(parent.config | present))


def _leaves_the_count_open(plan: Plan[Any]) -> bool:
    config = plan.config
    if not isinstance(config, SizesShards) or isinstance(config, NamesShards):
        return False
    return not isinstance(getattr(config, "shards", None), int)


def may_keep_shards(plan: Plan[Any], parent: Parent) -> bool:
    """Tells whether the run is an update that need not lay out its files as a fresh build does."""
    if not _leaves_the_count_open(plan) or plan.config.force or plan.config.compact:
        return False
    if not parent.manifest or not parent.catalogue or not plan.job.copies_records:
        return False
    return _has_the_same_settings(plan, parent.manifest)


def _has_ranges(catalogue: Catalogue) -> bool:
    """Records that were shuffled singly have none."""
    first = next((row for row in catalogue.rows() if row.records), None)
    return bool(first and first.ranges)


def destination_for_update(plan: Plan[Any]) -> Destination:
    """Returns one whose files are filled to a size, if the run may keep shards of whole inputs.

    Neither a count nor Beam's sink would do: they spread a few new records over many tiny files.
    """
    if not _leaves_the_count_open(plan):
        return plan.destination
    parent = Parent(plan.destination)
    if parent.catalogue and may_keep_shards(plan, parent) and _has_ranges(parent.catalogue):
        return plan.destination.sized(plan.config.shard_size or NEW_SHARD_BYTES)
    return plan.destination


def _in_numbered_order(file: OutputFile) -> tuple[int, str]:
    """Not every job pads its numbers with zeros."""
    return len(file.name), file.name


@dataclass
class Holding:
    """Files of the parent version that stay or go together: one shard, or those of one mix."""

    files: Sequence[OutputFile]
    inputs: int = 0
    """Those of its inputs that are unchanged, and still in its split."""
    records: int = 0
    """Theirs."""
    ranges: "array.array[int]" = field(default_factory=lambda: array.array("q"))
    """Where they are known, each one's first record and number of records."""

    def add(self, entry: Entry) -> None:
        self.inputs += 1
        self.records += entry.records
        for each in entry.ranges:
            self.ranges.extend([each.first, each.records])

    @property
    def is_whole(self) -> bool:
        """Tells whether these inputs have all of its records, and no two claim the same."""
        ranges = np.array(self.ranges, np.int64).reshape(-1, 2)
        firsts, counts = ranges[ranges[:, 0].argsort()].T
        are_in_a_row = bool((firsts == counts.cumsum() - counts).all())
        return are_in_a_row and self.records == sum(file.records for file in self.files)


def choose_kept(
    holdings: Sequence[Holding], inputs: int, small_bytes: float, sound: Collection[OutputFile]
) -> list[Holding]:
    """Returns which of a series' holdings stay. `inputs` counts those that may give records."""
    kept = [
        holding
        for holding in holdings
        if holding.inputs and holding.is_whole and all(file in sound for file in holding.files)
    ]
    has_records_to_write = sum(holding.inputs for holding in kept) < inputs
    if kept and has_records_to_write and kept[-1] is holdings[-1]:
        is_small = sum(file.bytes for file in kept[-1].files) < small_bytes
        if is_small:
            kept.pop()
    return kept


def staged_files(parent: Parent) -> StagedFiles:
    """Returns the parent's files as a commit takes them, but for any that look damaged."""
    assert parent.manifest
    tables = {file.name: file for file in parent.manifest.own_files}
    staged, described = {}, {}
    for file in parent.manifest.files:
        source = stored_source(parent, file)
        table = tables.get(storage.split(block_table_path(file.name))[1])
        described[source.path] = file
        staged_table = None
        if table:
            described[source.block_table] = table
            staged_table = StagedFile(source.block_table, table)
        staged[file] = StagedFile(source.path, file, staged_table)
    is_sound = in_place(described)
    return {
        file: each
        for file, each in staged.items()
        if is_sound[each.path] and (not each.block_table or is_sound[each.block_table.path])
    }


def small_shard_bytes(plan: Plan[Any]) -> float:
    size: int | None = plan.config.shard_size
    return size * _SMALL_SHARE_OF_SHARD_SIZE if size else SMALL_SHARD_BYTES


def _holdings_of(series: Series, parent: Parent, is_mixed: bool) -> dict[str, Holding]:
    """By the name of each one's first file."""
    assert parent.manifest
    files = [file for file in parent.manifest.files if series.could_name(file.name)]
    files.sort(key=_in_numbered_order)
    together = itertools.groupby(files, lambda file: file.mix if is_mixed else file.name)
    holdings = (Holding(list(group)) for _, group in together)
    return {holding.files[0].name: holding for holding in holdings}


def _by_series(plan: Plan[Any]) -> Iterator[tuple[int, str]]:
    """Yields the series and the name of each input that is not rejected."""
    numbers = {series.split: number for number, series in enumerate(plan.destination.series)}
    rejected = set(plan.result.rejected)
    for each in plan.inputs:
        if each.name not in rejected:
            yield numbers[each.split] if each.split else 0, each.name


def keep_shards(plan: Plan[Any], parent: Parent, in_parent: PackedTable[Entry]) -> None:
    """Enters in the plan the shards that stay, and their inputs. The rest needs fewer shards."""
    is_mixed, staged = can_be_picked_out(plan, parent), staged_files(parent)
    all_series = list(plan.destination.series)
    holdings = [_holdings_of(series, parent, is_mixed) for series in all_series]
    inputs = Counter[int]()
    for number, name in _by_series(plan):
        entry = in_parent.get(name)
        if entry is None or entry.records:
            inputs[number] += 1
        if entry and entry.held_in in holdings[number]:
            holdings[number][entry.held_in].add(entry)

    kept_shards, kept_mixes = {}, dict[str, int]()
    for number, series in enumerate(all_series):
        own = list(holdings[number].values())
        kept = choose_kept(own, inputs[number], small_shard_bytes(plan), staged)
        kept_shards[number] = [staged[file] for holding in kept for file in holding.files]
        kept_mixes |= {holding.files[0].name: holding.files[0].mix for holding in kept}
        if series.file_count and kept:
            share_left = 1 - sum(holding.inputs for holding in kept) / inputs[number]
            shards = max(math.ceil(series.file_count * share_left), 1)
            all_series[number] = replace(series, shards=shards)
    plan.kept_shards = kept_shards
    plan.destination = replace(plan.destination, series=tuple(all_series))

    # A holding is whole only if all of its inputs are still in its series.
    for name, entry in in_parent.items() if kept_mixes else ():
        if entry.held_in in kept_mixes:
            entry.mix = kept_mixes[entry.held_in]
            entry.ranges = [each._replace(file=entry.held_in) for each in entry.ranges]
            plan.result.enter(name, entry)
