"""What a rerun does to a dataset that users may have trained on, and what it must not do."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from recordmill.dataset.catalogue import CONVERTED, CatalogueRow
from recordmill.dataset.parent import Parent
from recordmill.dataset.place import Place
from recordmill.engine.plan import Plan
from recordmill.engine.result import ByteRange
from recordmill.errors import RecordmillError, some_of
from recordmill.formats.tfrecord.index_files import existing_indexes, stat_by_listing
from recordmill.inputs.identity import size_of, surely_differ
from recordmill.inputs.input import Input, index_of
from recordmill.schemas.config import JobConfig
from recordmill.schemas.manifest import Manifest, OutputFile
from recordmill.schemas.summary import Changes

_MOST_NAMED = 10
_DEFAULT_MAX_SHRINK = 0.25
# In a small dataset, removing this many by hand is over a quarter.
_FEW_INPUTS = 3
# Settings that cannot explain a loss of records.
_LAYOUT = frozenset({"output_dir", "shards", "shard_size", "compression", "split_mode", "freeze"})


class Comparison(NamedTuple):
    changes: Changes
    notes: list[str]

    def having_reused(self, count: int) -> "Comparison":
        return Comparison(self.changes.model_copy(update={"reused": count}), self.notes)


@dataclass
class Cases:
    """How many there are of something, and the words for some or all of them."""

    count: int = 0
    words: list[str] = field(default_factory=list)

    def add(self, words: str) -> None:
        self.count += 1
        self.words.append(words)

    def some(self, most: int = _MOST_NAMED) -> str:
        return some_of(sorted(self.words), most, self.count)


@dataclass
class Difference:
    """What becomes of the last version's inputs."""

    before: int = 0
    changed: int = 0
    gone: Cases = field(default_factory=Cases)
    moved: Cases = field(default_factory=Cases)
    frozen: Cases = field(default_factory=Cases)
    """A clause for each input of a frozen split whose records would not stay."""
    shrunk: Cases = field(default_factory=Cases)
    """Those that are gone or give fewer records. A renamed one loses none."""
    lost_records: int = 0
    has_record_counts: bool = True
    records: int = 0


def check_shrink(
    lost: int, before: int, shrunk: Cases, config: JobConfig, *, is_routine: bool
) -> None:
    """Fails if too many of the last version's records would be lost, by the `shrunk` inputs.

    A run `is_routine` if no setting and no converter has changed, which might explain the loss.
    """
    if config.max_shrink is not None:
        allowed = config.max_shrink
    elif is_routine and shrunk.count > _FEW_INPUTS:
        allowed = _DEFAULT_MAX_SHRINK
    else:
        return
    if lost > allowed * before * (1 + 1e-9):
        which = f": {shrunk.some()}" if shrunk.count else ""
        raise RecordmillError(
            f"{lost:,} of the dataset's {before:,} records would be dropped, which is over "
            f"--max_shrink {allowed:g}, since inputs are gone, rejected or shrunk{which}. Nothing "
            "was changed. Check that all disks are mounted and all files are whole, or run once "
            f"with --max_shrink {math.ceil(100 * lost / before)}%.",
            code="shrink",
        )


def _is_routine(plan: Plan[Any], last: Manifest | None) -> bool:
    if not last or last.code != plan.code:
        return False
    layout = {name: value for name, value in plan.config.settings().items() if name in _LAYOUT}
    return bool(plan.config.agrees_with(last.config | layout))


def _class_notes(classes: Sequence[str], parent: Parent) -> Iterator[str]:
    is_first_version = parent.manifest and parent.manifest.format_version == 1
    spelt = str.casefold if is_first_version else str
    now = {spelt(name): number for number, name in reversed(list(enumerate(classes)))}
    changed = [
        f"{name} was {number} and is {now.get(spelt(name), 'gone')}"
        for number, name in enumerate(parent.classes)
        if now.get(spelt(name)) != number
    ]
    if changed:
        yield (
            f"Class numbers changed: {some_of(changed, _MOST_NAMED)}. A model that was trained on "
            "the last dataset would misread these labels."
        )


def _net_loss(plan: Plan[Any], last: Manifest) -> tuple[int, int]:
    """For records that are no one input's own. Returns those lost, and those that there were."""
    before = sum(file.records for file in last.files)
    return before - sum(staged.file.records for staged in plan.result.files), before


def _by_numbers_alone(plan: Plan[Any], last: Manifest | None, now: int) -> Comparison:
    before = last.inputs - last.rejects if last else 0
    gone = max(before - now, 0)
    if last and gone:
        records = sum(file.records for file in last.files)
        names = [f"input {number} of an unreadable list" for number in range(1, _MOST_NAMED + 1)]
        is_routine = _is_routine(plan, last)
        check_shrink(
            records * gone // before,
            records,
            Cases(gone, names[:gone]),
            plan.config,
            is_routine=is_routine,
        )
    note = (
        f"The last run had {before:,} inputs, and this one has {now:,}. It left no readable list "
        "of them, so some may have gone or moved between splits."
    )
    return Comparison(
        Changes(new=max(now - before, 0), changed=min(now, before), gone=gone), [note]
    )


def _checksums(files: Iterable[OutputFile], split: str) -> list[tuple[int, int]]:
    return sorted((file.bytes, file.crc32) for file in files if file.name.startswith(f"{split}-"))


def splits_with_the_same_files(plan: Plan[Any], parent: Parent, splits: Iterable[str]) -> set[str]:
    earlier = parent.manifest.files if parent.manifest else []
    files = [staged.file for staged in plan.result.files]
    return {
        each for each in splits if earlier and _checksums(earlier, each) == _checksums(files, each)
    }


class _FrozenSplits:
    """Tells whether an input of a frozen split keeps its very records."""

    def __init__(self, plan: Plan[Any], parent: Parent, is_alike: bool, is_early: bool) -> None:
        self.names: Collection[str] = getattr(plan.config, "freeze", ())
        self._entries, self._is_alike, self._is_early = plan.result.entries, is_alike, is_early
        self._with_the_same_files = splits_with_the_same_files(plan, parent, self.names)

    def fault(self, row: CatalogueRow, each: Input | None) -> str:
        """Returns what would become of the row's records, or nothing if they stay."""
        if each is None:
            return "is gone or rejected"
        if each.split != row.split:
            return f"would move to {each.split}"
        has_other_size = bool(row.content) and size_of(row.content) != each.size
        if has_other_size or surely_differ(row.content, each.content):
            return "has changed"
        if self._is_early or self._has_the_same_records(row, each):
            return ""
        return "has changed" if self._is_alike else "would get other records from these settings"

    def _has_the_same_records(self, row: CatalogueRow, each: Input) -> bool:
        entry = self._entries.get(each.name)
        if entry and entry.ranges and row.ranges:
            before = [ByteRange(*place) for place in row.ranges]
            return [(place.size, place.crc32) for place in before] == [
                (place.size, place.crc32) for place in entry.ranges
            ]
        if row.split in self._with_the_same_files or (entry and row.records == entry.records == 0):
            return True
        # Format version 1 kept no more of an input than its split.
        return not row.fingerprint or (self._is_alike and row.fingerprint == each.fingerprint())


def _difference(
    plan: Plan[Any], parent: Parent, rows: Iterable[CatalogueRow], is_early: bool
) -> Difference:
    rejected = set(plan.result.rejected)
    present, is_matched = index_of(plan.inputs), bytearray(len(plan.inputs))
    is_alike = bool(parent.catalogue and parent.catalogue.header.signature == plan.signature)
    frozen = _FrozenSplits(plan, parent, is_alike, is_early)
    difference, absent = Difference(), list[CatalogueRow]()

    def follow(row: CatalogueRow, each: Input | None) -> None:
        fault = frozen.fault(row, each) if row.split in frozen.names else ""
        if fault:
            difference.frozen.add(f"{row.name} in {row.split} {fault}")
        entry = plan.result.entries.get(each.name) if each else None
        if each is None or (entry and entry.records < (row.records or 0)):
            difference.shrunk.add(row.name)
            difference.lost_records += (row.records or 0) - (entry.records if entry else 0)

    for row in (row for row in rows if row.status == CONVERTED):
        difference.before += 1
        difference.records += row.records or 0
        difference.has_record_counts &= row.records is not None
        found = None if row.name in rejected else present.find(row.name)
        if found is None:
            difference.gone.add(row.name)
            absent.append(row._replace(warnings=(), stats=None))
            continue
        place, each = found
        is_matched[place] = True
        has_own_source = each.files or each.row
        if row.fingerprint != each.fingerprint() or not (has_own_source or is_alike):
            difference.changed += 1
        if row.split != each.split:
            difference.moved.add(f"{row.name} from {row.split} to {each.split}")
        follow(row, each)

    by_content = defaultdict(list)
    lost_contents = {row.content for row in absent if row.content}
    for place, each in enumerate(plan.inputs if lost_contents else ()):
        if each.content in lost_contents and not is_matched[place] and each.name not in rejected:
            by_content[each.content].append(each)
    for row in absent:
        renamed = by_content.get(row.content)
        follow(row, renamed.pop() if renamed else None)
    return difference


def _check_guards(
    difference: Difference, plan: Plan[Any], last: Manifest | None, is_early: bool
) -> None:
    if difference.frozen.count:
        raise RecordmillError(
            f"A frozen split would change: {difference.frozen.some()}. "
            "Nothing was written. Undo that, or accept it by running once without --freeze.",
            code="frozen_split",
        )
    if difference.has_record_counts:
        lost, before = difference.lost_records, difference.records
    elif last and not is_early:
        lost, before = _net_loss(plan, last)
    else:
        return
    check_shrink(lost, before, difference.shrunk, plan.config, is_routine=_is_routine(plan, last))


def _notes(difference: Difference) -> Iterator[str]:
    gone, moved = difference.gone, difference.moved
    if gone.count:
        yield f"Gone from the dataset, {gone.count:,} in all: {gone.some()}."
    if moved.count:
        yield (
            f"Moved between splits, {moved.count:,} in all: {moved.some(3)}. A model that was "
            "trained on the last dataset must not be tested on this one."
        )


def judge(
    difference: Difference | None, now: int, plan: Plan[Any], parent: Parent, is_early: bool
) -> Comparison:
    """Raises if the change is one that `--freeze` or `--max_shrink` forbids.

    There is no `difference` if the last version's inputs are unknown. `now` counts this one's.
    If it `is_early`, no record has been made yet, and only what is certain by now is refused.
    """
    if not parent.exists:
        changes, notes = Changes(new=now), list[str]()
    elif difference is None:
        changes, notes = _by_numbers_alone(plan, parent.manifest, now)
    else:
        _check_guards(difference, plan, parent.manifest, is_early)
        changes = Changes(
            new=now - difference.before + difference.gone.count,
            changed=difference.changed,
            gone=difference.gone.count,
            moved=difference.moved.count,
        )
        notes = list(_notes(difference))
    notes += _class_notes(plan.classes, parent)
    if parent.fault:
        notes.append(f"{parent.fault} So no record of the last run is reused.")
    return Comparison(changes, notes)


def compare(
    plan: Plan[Any], parent: Parent, reused: int = 0, *, is_early: bool = False
) -> Comparison:
    """As `judge`, for inputs that are files."""
    rejected, rows = set(plan.result.rejected), parent.rows()
    now = sum(each.name not in rejected for each in plan.inputs)
    is_known = rows is not None and parent.exists
    difference = _difference(plan, parent, rows or (), is_early) if is_known else None
    return judge(difference, now, plan, parent, is_early).having_reused(reused)


def stale_index_notes(place: Place, now: Manifest) -> list[str]:
    stat, before = stat_by_listing(), place.last.files
    own = {place.destination.path(file.name) for file in now.files}
    stale = [
        index
        for file in now.files
        if (path := place.destination.path(file.name)) in before
        and before[path].crc32 != file.crc32
        for index in existing_indexes(path, stat=stat)
        if index not in own
    ]
    note = f"These indexes are stale now: {some_of(stale)}. Run 'recordmill index'."
    return [note] if stale else []
