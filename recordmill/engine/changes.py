"""What a rerun does to a dataset that users may have trained on, and what it must not do."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from recordmill.dataset.catalogue import CONVERTED, CatalogueRow
from recordmill.engine.history import History
from recordmill.engine.plan import FileByFile, Plan
from recordmill.engine.published import Place
from recordmill.engine.units import Input
from recordmill.errors import RecordmillError, some_of
from recordmill.formats.tfrecord.index_files import existing_indexes, stat_by_listing
from recordmill.schemas.config import JobConfig
from recordmill.schemas.manifest import Manifest
from recordmill.schemas.summary import Changes

_MOST_NAMED = 10


class Comparison(NamedTuple):
    changes: Changes
    notes: list[str]


def check_shrink(gone: int, before: int, config: JobConfig, names: Sequence[str] = ()) -> None:
    if config.max_shrink is not None and gone > config.max_shrink * before * (1 + 1e-9):
        raise RecordmillError(
            f"{gone:,} of the last run's {before:,} inputs are gone or rejected, which is over "
            f"--max_shrink {config.max_shrink:g}{': ' * bool(names)}{some_of(sorted(names))}. "
            "Nothing was changed. Check that all disks are mounted, or run once without that flag.",
            code="shrink",
        )


def _class_notes(classes: Sequence[str], history: History) -> Iterator[str]:
    is_first_version = history.manifest and history.manifest.format_version == 1
    spelt = str.casefold if is_first_version else str
    now = {spelt(name): number for number, name in reversed(list(enumerate(classes)))}
    changed = [
        f"{name} was {number} and is {now.get(spelt(name), 'gone')}"
        for number, name in enumerate(history.classes)
        if now.get(spelt(name)) != number
    ]
    if changed:
        yield (
            f"Class numbers changed: {some_of(changed, _MOST_NAMED)}. A model that was trained on "
            "the last dataset would misread these labels."
        )


def _by_numbers_alone(plan: Plan[Any], before: int, now: int) -> Comparison:
    check_shrink(gone := max(before - now, 0), before, plan.config)
    note = (
        f"The last run had {before:,} inputs, and this one has {now:,}. It left no readable list "
        "of them, so some may have gone or moved between splits."
    )
    return Comparison(
        Changes(new=max(now - before, 0), changed=min(now, before), gone=gone), [note]
    )


def _by_names(
    plan: Plan[Any], now: dict[str, Input], rows: Iterable[CatalogueRow], is_alike: bool
) -> Comparison:
    frozen, before, changed = getattr(plan.config, "freeze", ()), 0, 0
    gone, moved, broken = list[str](), list[str](), list[str]()
    for row in (row for row in rows if row.status == CONVERTED):
        before, fault = before + 1, ""
        if not (each := now.get(row.name)):
            gone.append(row.name)
            fault = "is gone or rejected"
        else:
            if row.fingerprint != each.fingerprint() or not (each.files or each.row or is_alike):
                changed += 1
                fault = "has changed" * bool(row.fingerprint)
            if row.split != each.split:
                moved.append(f"{row.name} from {row.split} to {each.split}")
                fault = f"would move to {each.split}"
        if fault and row.split in frozen:
            broken.append(f"{row.name} in {row.split} {fault}")
    if broken:
        raise RecordmillError(
            f"A frozen split would change: {some_of(sorted(broken), _MOST_NAMED)}. Nothing was "
            "written. Restore them, or accept it by running once with --split_mode keep in place "
            "of --freeze.",
            code="frozen_split",
        )
    check_shrink(len(gone), before, plan.config, gone)
    notes = [
        f"Gone from the dataset, {len(gone):,} in all: {some_of(sorted(gone), _MOST_NAMED)}."
    ] * bool(gone)
    if moved:
        notes.append(
            f"Moved between splits, {len(moved):,} in all: {some_of(sorted(moved))}. A model that "
            "was trained on the last dataset must not be tested on this one."
            + " --split_mode keep moves none."
            * (getattr(plan.config, "split_mode", "keep") != "keep")
        )
    new = len(now) - before + len(gone)
    return Comparison(Changes(new=new, changed=changed, gone=len(gone), moved=len(moved)), notes)


def compare(plan: Plan[Any], history: History, reused: int = 0) -> Comparison:
    """Raises if the change is one that `--freeze` or `--max_shrink` forbids."""
    rejected, last = set(plan.tally.rejected), history.manifest
    now = {each.name: each for each in plan.inputs if each.name not in rejected}
    if (rows := history.rows()) is None:
        changes, notes = _by_numbers_alone(
            plan, last.inputs - last.rejects if last else 0, len(now)
        )
    else:
        is_alike = bool(history.catalogue and history.catalogue.header.signature == plan.signature)
        changes, notes = _by_names(plan, now, rows, is_alike)
    notes += _class_notes(plan.classes, history)
    if history.fault:
        notes.append(f"{history.fault} So no record of the last run is reused.")
    return Comparison(changes.model_copy(update={"reused": reused}), notes)


def compare_files(plan: Plan[Any]) -> Changes:
    """For a job that publishes file by file."""
    known = plan.file_by_file or FileByFile()
    earlier, gone = known.earlier_outputs, known.gone
    changed = sum(each.path in earlier for each in plan.inputs)
    check_shrink(len(gone), len(earlier) + len(gone), plan.config, gone)
    reused = len(plan.tally.published)
    new = len(plan.inputs) - changed
    return Changes(new=new, changed=changed, gone=len(gone), moved=known.moved, reused=reused)


def stale_index_notes(place: Place, now: Manifest) -> list[str]:
    stat, before = stat_by_listing(), place.last.files
    stale = [
        index
        for file in now.files
        if (path := place.destination.path(file.name)) in before
        and before[path].crc32 != file.crc32
        for index in existing_indexes(path, stat=stat)
    ]
    note = f"These indexes are stale now: {some_of(stale)}. Run 'recordmill index'."
    return [note] if stale else []
