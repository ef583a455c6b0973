"""Small updates: the shards in which nothing has changed pass to the next version unread.

All other records of a split, old and new, fill new shards after the kept ones.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from recordmill.dataset.catalogue import Catalogue
from recordmill.dataset.layout import Destination, Series, block_table_path, check_count
from recordmill.engine.books import StagedFile
from recordmill.engine.entries import Entry, Span
from recordmill.engine.history import History
from recordmill.engine.mixes import is_in_key_order
from recordmill.engine.plan import Plan
from recordmill.engine.published import in_place
from recordmill.engine.reuse import stored_source
from recordmill.engine.units import Input
from recordmill.formats import storage
from recordmill.schemas.config import NamesShards, SizesShards
from recordmill.schemas.manifest import Manifest, OutputFile

NEW_SHARD_BYTES = 256 << 20
# A last shard below these is written again with the new records, or each update would add a file.
SMALL_SHARD_BYTES = 64 << 20
_SMALL_SHARE_OF_SHARD_SIZE = 3 / 4
# They change no record, but kept shards would not follow them.
_LAYOUT_SETTINGS = frozenset({"shards", "shard_size", "compression", "shuffle", "seed"})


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


def may_keep_shards(plan: Plan[Any], history: History) -> bool:
    """Tells whether the run is an update that need not lay out its files as a fresh build does."""
    if not _leaves_the_count_open(plan) or plan.config.force or plan.config.compact:
        return False
    if not history.manifest or not history.catalogue or not plan.job.copies_records:
        return False
    return _has_the_same_settings(plan, history.manifest)


def _has_spans(catalogue: Catalogue) -> bool:
    """Records that were shuffled singly have none."""
    first = next((row for row in catalogue.rows() if row.records), None)
    return bool(first and first.spans)


def destination_for_update(plan: Plan[Any]) -> Destination:
    """Returns one whose files are filled to a size, if the run may keep shards of whole inputs.

    Neither a count nor Beam's sink would do: they spread a few new records over many tiny files.
    """
    if not _leaves_the_count_open(plan):
        return plan.destination
    history = History(plan.destination)
    if history.catalogue and may_keep_shards(plan, history) and _has_spans(history.catalogue):
        return plan.destination.sized(plan.config.shard_size or NEW_SHARD_BYTES)
    return plan.destination


def _in_numbered_order(file: OutputFile) -> tuple[int, str]:
    """Not every job pads its numbers with zeros."""
    return len(file.name), file.name


def _are_all_records_of(file: OutputFile, spans: Iterable[Span]) -> bool:
    covered = 0
    for first, records in sorted((span.first, span.records) for span in spans):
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


def _staged_files(history: History) -> dict[OutputFile, StagedFile]:
    """Returns the parent's files as a commit takes them, but for any that look damaged."""
    assert history.manifest
    tables = {file.name: file for file in history.manifest.own_files}
    staged, described = {}, {}
    for file in history.manifest.files:
        source = stored_source(history, file)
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


def _inputs_of(series: Series, plan: Plan[Any]) -> dict[str, Input]:
    rejected, splits = set(plan.tally.rejected), ("", series.split)
    return {
        each.name: each
        for each in plan.inputs
        if each.split in splits and each.name not in rejected
    }


def _files_of(series: Series, history: History) -> list[OutputFile]:
    assert history.manifest
    files = (file for file in history.manifest.files if series.could_name(file.name))
    return sorted(files, key=_in_numbered_order)


def _small_bytes(plan: Plan[Any]) -> float:
    size: int | None = plan.config.shard_size
    return size * _SMALL_SHARE_OF_SHARD_SIZE if size else SMALL_SHARD_BYTES


def keep_shards(plan: Plan[Any], history: History, unchanged: dict[str, Entry]) -> None:
    """Enters the shards that stay, and their inputs, in the plan. They leave `unchanged`."""
    staged, kept_files = _staged_files(history), []
    for number, series in enumerate(plan.destination.series):
        inputs, members, without_records = _inputs_of(series, plan), defaultdict(list), 0
        for name in inputs:
            if name in unchanged and not unchanged[name].records:
                without_records += 1
            elif name in unchanged and len(unchanged[name].spans) == 1:
                members[unchanged[name].spans[0].file.path].append(name)

        holdings = []
        for file in _files_of(series, history):
            # Files with the same bytes share a stored shard, and only one may claim its inputs.
            names = members.pop(staged[file].path, []) if file in staged else []
            spans = (unchanged[name].spans[0] for name in names)
            holdings.append(Holding([file], names, _are_all_records_of(file, spans)))

        for kept in choose_kept(holdings, len(inputs) - without_records, _small_bytes(plan)):
            shard = staged[kept.files[0]]
            kept_files.append((number, shard))
            for name in kept.inputs:
                entry = unchanged.pop(name)
                entry.is_kept = True
                entry.spans = [entry.spans[0]._replace(file=shard.file.name)]
                plan.tally.enter(inputs[name], entry)
    plan.kept_files = kept_files


def keep_mixes(plan: Plan[Any], history: History, unchanged: Mapping[str, Entry]) -> None:
    """As `keep_shards`, where records are shuffled singly, so that a mix stays or goes whole."""
    assert history.catalogue
    staged, kept_files, all_series = _staged_files(history), [], []
    for number, series in enumerate(plan.destination.series):
        inputs, members, without_records = _inputs_of(series, plan), defaultdict(list), 0
        for row in history.catalogue.rows():
            if row.split != series.split or row.name not in inputs:
                continue
            if row.name in unchanged:
                members[row.mix].append(row.name)
            elif row.records == 0 and row.fingerprint == inputs[row.name].fingerprint():
                without_records += 1

        holdings = []
        for mix, group in itertools.groupby(_files_of(series, history), lambda file: file.mix):
            files = list(group)
            records = sum(unchanged[name].records for name in members[mix])
            is_sound = all(file in staged for file in files)
            is_whole = is_sound and records == sum(file.records for file in files)
            holdings.append(Holding(files, members[mix], is_whole))

        remaining = len(inputs)
        for kept in choose_kept(holdings, len(inputs) - without_records, _small_bytes(plan)):
            kept_files += [(number, staged[file]) for file in kept.files]
            remaining -= len(kept.inputs)
            for name in kept.inputs:
                unchanged[name].is_kept, unchanged[name].mix = True, kept.files[0].mix
                plan.tally.enter(inputs[name], unchanged[name])
        if series.file_count and remaining < len(inputs):
            count = math.ceil(series.file_count * remaining / len(inputs))
            series = replace(series, shards=max(count, 1))
        all_series.append(series)

    plan.kept_files = kept_files
    plan.destination = replace(plan.destination, series=tuple(all_series))
    if plan.forecast.scratch_bytes:
        kept_bytes = sum(each.file.bytes for _, each in kept_files)
        # Never 0, which would stand for none at all.
        scratch_bytes = max(plan.forecast.scratch_bytes - kept_bytes, 1)
        plan.forecast = plan.forecast._replace(scratch_bytes=scratch_bytes)


def _renamed(staged: StagedFile, name: str) -> StagedFile:
    table = staged.block_table
    if table:
        table = _renamed(table, storage.split(block_table_path(name))[1])
    return replace(staged, file=staged.file.model_copy(update={"name": name}), block_table=table)


def _in_mix(staged: StagedFile, mix: int) -> StagedFile:
    return replace(staged, file=staged.file.model_copy(update={"mix": mix}))


def add_kept_shards(plan: Plan[Any]) -> None:
    """Puts each series' kept shards before those that the run wrote, and numbers them all."""
    if not plan.kept_files:
        return
    books, is_mixed = plan.tally, is_in_key_order(plan.config.settings())
    files, new_names, new_mixes, kept_places = [], {}, {}, {}
    for number, series in enumerate(plan.destination.series):
        kept = [staged for of, staged in plan.kept_files if of == number]
        written = [staged for staged in books.files if series.could_name(staged.file.name)]
        written.sort(key=lambda staged: _in_numbered_order(staged.file))
        if kept:
            written = [staged for staged in written if staged.file.records]
        if kept and is_mixed:
            new_mixes[series.split] = kept[-1].file.mix + 1
            written = [_in_mix(staged, new_mixes[series.split]) for staged in written]

        count = len(kept) + len(written)
        check_count(count)
        for at, staged in enumerate(kept + written):
            name = series.file_name(at, count)
            files.append(_renamed(staged, name))
            if at < len(kept):
                kept_places[staged.file.name] = [(name, 0, 0)]
            else:
                new_names[staged.file.name] = name
    books.files = files

    books.places = kept_places | {
        key: [(new_names[name], first, at) for name, first, at in places if name in new_names]
        for key, places in books.places.items()
    }
    for each in plan.inputs:
        entry = books.entries.get(each.name)
        if entry and not entry.is_kept:
            entry.mix = new_mixes.get(each.split, 0)
