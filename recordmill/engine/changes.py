"""What a rerun does to a dataset that users may have trained on."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from recordmill.engine.documents import read_document
from recordmill.engine.plan import Plan
from recordmill.engine.published import Place
from recordmill.errors import InputError, some_of
from recordmill.formats.tfrecord.index_files import existing_indexes, stat_by_listing
from recordmill.schemas.manifest import Catalogue, Manifest

_MOST_NAMED = 10


def _earlier_splits(plan: Plan[Any], manifest: Manifest) -> dict[str, list[str]] | None:
    with contextlib.suppress(InputError, FileNotFoundError):
        if manifest.format_version == 1:
            return (
                plan.job.splits_in_records(plan, manifest) if plan.job.splits_in_records else None
            )
        catalogue = read_document(plan.destination.catalogue_path, Catalogue)
        return catalogue.splits if catalogue else None
    return None


def _input_notes(plan: Plan[Any], manifest: Manifest) -> Iterator[str]:
    earlier = _earlier_splits(plan, manifest)
    if earlier is None:
        yield (
            f"The last run had {manifest.inputs:,} inputs, and this one has {plan.count:,}. It "
            "left no readable list of them, so some may have gone or moved between splits."
        )
        return
    now = {each.name: each.split for each in plan.inputs}
    gone, moved = [], []
    for split, names in earlier.items():
        for name in names:
            if name not in now:
                gone.append(name)
            elif now[name] != split:
                moved.append(f"{name} from {split} to {now[name]}")
    if gone:
        yield f"Gone from the dataset, {len(gone):,} in all: {some_of(sorted(gone), _MOST_NAMED)}."
    if moved:
        yield (
            f"Moved between splits, {len(moved):,} in all: {some_of(sorted(moved))}. A model that "
            "was trained on the last dataset must not be tested on this one."
        )


def _class_notes(classes: Sequence[str], manifest: Manifest) -> Iterator[str]:
    # Format version 1 kept class names in lower case.
    spelt = str.casefold if manifest.format_version == 1 else str
    now = {spelt(name): number for number, name in enumerate(classes)}
    earlier = [str(row["meaning"]) for row in manifest.details.tables.get("labels", ())]
    changed = [
        f"{name} was {number} and is {now.get(spelt(name), 'gone')}"
        for number, name in enumerate(earlier)
        if now.get(spelt(name)) != number
    ]
    if changed:
        yield (
            f"Class numbers changed: {some_of(changed, _MOST_NAMED)}. A model that was trained on "
            "the last dataset would misread these labels."
        )


def change_notes(plan: Plan[Any], place: Place) -> list[str]:
    if place.manifest is None or not plan.inputs or plan.file_by_file:
        return place.notes()
    last = place.manifest
    return [*_input_notes(plan, last), *_class_notes(plan.classes, last), *place.notes()]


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
