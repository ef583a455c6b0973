"""Small updates: the shards in which nothing has changed pass to the next version unread.

All other records of a split, old and new, fill new shards after the kept ones.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from recordmill import storage
from recordmill.dataset.catalogue import Catalogue, CatalogueRow
from recordmill.dataset.layout import Destination, Series, block_table_path
from recordmill.dataset.parent import Parent
from recordmill.dataset.place import in_place
from recordmill.dataset.staging import StagedFile
from recordmill.engine.plan import Plan
from recordmill.engine.result import ByteRange, Entry
from recordmill.engine.reuse import can_be_picked_out, stored_source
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


def _are_all_records_of(file: OutputFile, ranges: Iterable[ByteRange]) -> bool:
    covered = 0
    for first, records in sorted((place.first, place.records) for place in ranges):
        if first != covered:
            return False
        covered += records
    return covered == file.records


class Holding(NamedTuple):
    """Files of the parent version that stay or go together: one shard, or those of one mix."""

    files: Sequence[OutputFile]
    inputs: Sequence[str]
    """Those of its inputs that are unchanged, and still in its split."""
    is_whole: bool
    """Whether these inputs have all of its records, and the files are sound at a glance."""


def choose_kept(holdings: Sequence[Holding], inputs: int, small_bytes: float) -> list[Holding]:
    """Returns which of a series' holdings stay. `inputs` counts its inputs that give records."""
    kept = [holding for holding in holdings if holding.is_whole and holding.inputs]
    has_records_to_write = sum(len(holding.inputs) for holding in kept) < inputs
    if kept and has_records_to_write and kept[-1] is holdings[-1]:
        is_small = sum(file.bytes for file in kept[-1].files) < small_bytes
        if is_small:
            kept.pop()
    return kept


def _staged_files(parent: Parent) -> StagedFiles:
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


def _small_bytes(plan: Plan[Any]) -> float:
    size: int | None = plan.config.shard_size
    return size * _SMALL_SHARE_OF_SHARD_SIZE if size else SMALL_SHARD_BYTES


def _files_of(series: Series, parent: Parent) -> list[OutputFile]:
    assert parent.manifest
    files = (file for file in parent.manifest.files if series.could_name(file.name))
    return sorted(files, key=_in_numbered_order)


def _single_shards(
    files: Iterable[OutputFile], unchanged: Mapping[str, Entry], staged: StagedFiles
) -> Iterator[Holding]:
    members = defaultdict(list)
    for name, entry in unchanged.items():
        if len(entry.ranges) == 1:
            members[entry.ranges[0].file.path].append(name)
    for file in files:
        # Files with the same bytes share a stored shard, and only one may claim its inputs.
        names = members.pop(staged[file].path, []) if file in staged else []
        ranges = (unchanged[name].ranges[0] for name in names)
        yield Holding([file], names, _are_all_records_of(file, ranges))


def _mixes(
    files: Iterable[OutputFile],
    unchanged: Mapping[str, Entry],
    staged: StagedFiles,
    rows: Iterable[CatalogueRow],
) -> Iterator[Holding]:
    """Where records are shuffled singly, a mix stays or goes whole."""
    members = defaultdict(list)
    for row in rows:
        if row.records and row.name in unchanged:
            members[row.mix].append(row.name)
    for mix, group in itertools.groupby(files, lambda file: file.mix):
        own = list(group)
        records = sum(unchanged[name].records for name in members[mix])
        is_sound = all(file in staged for file in own)
        yield Holding(own, members[mix], is_sound and records == sum(e.records for e in own))


def _keep_in_series(
    number: int, plan: Plan[Any], parent: Parent, in_parent: dict[str, Entry], staged: StagedFiles
) -> tuple[list[StagedFile], float]:
    """Returns the shards that stay, and the share of the series' inputs that they do not hold."""
    assert parent.catalogue
    series, rejected = plan.destination.series[number], set(plan.result.rejected)
    splits = "", series.split
    names = [e.name for e in plan.inputs if e.split in splits and e.name not in rejected]
    unchanged = {name: in_parent[name] for name in names if name in in_parent}
    files = _files_of(series, parent)
    if can_be_picked_out(plan, parent):
        rows = (row for row in parent.catalogue.rows() if row.split == series.split)
        holdings = list(_mixes(files, unchanged, staged, rows))
    else:
        holdings = list(_single_shards(files, unchanged, staged))

    without_records = sum(not entry.records for entry in unchanged.values())
    shards, kept_inputs = list[StagedFile](), 0
    for kept in choose_kept(holdings, len(names) - without_records, _small_bytes(plan)):
        shards += (staged[file] for file in kept.files)
        kept_inputs += len(kept.inputs)
        for name in kept.inputs:
            entry = in_parent[name]
            entry.mix = kept.files[0].mix
            entry.ranges = [each._replace(file=kept.files[0].name) for each in entry.ranges]
            plan.result.enter(name, entry)
    return shards, 1 - kept_inputs / max(len(names), 1)


def keep_shards(plan: Plan[Any], parent: Parent, in_parent: dict[str, Entry]) -> None:
    """Enters in the plan the shards that stay, and their inputs. The rest needs fewer shards."""
    staged, kept_shards, all_series = _staged_files(parent), {}, []
    for number, series in enumerate(plan.destination.series):
        kept_shards[number], share_left = _keep_in_series(number, plan, parent, in_parent, staged)
        if series.file_count and kept_shards[number]:
            series = replace(series, shards=max(math.ceil(series.file_count * share_left), 1))
        all_series.append(series)
    plan.kept_shards = kept_shards
    plan.destination = replace(plan.destination, series=tuple(all_series))
