"""Completing a version of tiles: the slides that were cut, their tables, and Slideflow's list."""

import io
from collections import Counter

from recordmill import storage
from recordmill.dataset.outputs import read_output
from recordmill.dataset.staging import StagedFile
from recordmill.engine.plan import Plan
from recordmill.engine.result import Result
from recordmill.engine.run import Run
from recordmill.engine.shards import stage_file
from recordmill.engine.split_outputs import with_records
from recordmill.errors import some_of
from recordmill.formats.slideflow import (
    SLIDEFLOW_MANIFEST,
    encode_slideflow_manifest,
    read_slideflow_manifest,
    unfinished_marker,
)
from recordmill.jobs.tiles.areas import flagged_class
from recordmill.jobs.tiles.cohort import cohort_details
from recordmill.jobs.tiles.grid import Status
from recordmill.schemas.tiles import TilesConfig


def _note_classes(config: TilesConfig, total: Result) -> None:
    classes = {name for entry in total.entries.values() for name in entry.stats["classes"]}
    absent = [
        name
        for name in [*config.roi_classes, *config.artifact_labels]
        if not any(flagged_class(label, [name]) for label in classes)
    ]
    if classes and absent:
        total.notes.append(
            f"No slide has a region of the class {some_of(absent)}. They have "
            f"{some_of(sorted(classes), 20)}."
        )
    spellings = Counter(map(str.casefold, classes))
    alike = sorted(name for name in classes if spellings[name.casefold()] > 1)
    if alike and config.roi_label and not config.roi_classes:
        total.notes.append(
            f"Each of these spellings is a label of its own: {some_of(alike, 10)}. --roi_classes "
            "gives each class one."
        )


def _enter_tables(plan: Plan[TilesConfig], total: Result) -> None:
    config = plan.config
    if config.uses_regions or config.qc or config.tiles_per_slide:
        positions = Counter[str]()
        for entry in total.entries.values():
            positions.update(entry.stats["positions"])
        total.tables["positions"] = [
            {"fate": status.meaning, "positions": positions[status.meaning]}
            for status in Status
            if positions[status.meaning]
        ]
    if config.is_split:
        slides = [slide for slide in plan.inputs if slide.name in total.entries]
        tiles = [(slide, total.entries[slide.name].records) for slide in slides]
        details = with_records(cohort_details(plan), tiles, "tiles")
        total.tables |= details.tables
        total.notes += details.notes


def _slideflow_manifest(run: Run, total: Result) -> StagedFile:
    """Counts the version's tiles, and keeps the entries of other tools' files."""
    destination = run.destination
    ours = read_output(destination.folder, destination.name).paths
    others = {file.path for file in storage.list_files(destination.folder)} - ours
    listed = read_slideflow_manifest(destination.folder, is_ours=bool(ours))
    totals = {name: entry for name, entry in listed.items() if destination.path(name) in others}
    for staged in total.files:
        if staged.file.input:
            totals[staged.file.name] = {"total": staged.file.records}
    data = io.BytesIO(encode_slideflow_manifest(totals))
    return stage_file(SLIDEFLOW_MANIFEST, "json", data, run)


def _remove_unfinished_markers(plan: Plan[TilesConfig], total: Result) -> None:
    """Slideflow would throw away a file that has one."""
    paths = (plan.destination.path(each.file.name) for each in total.files if each.file.input)
    present = {file.path for file in storage.list_files(plan.destination.folder)}
    for marker in present.intersection(map(unfinished_marker, paths)):
        storage.remove(marker)


def review_slides(plan: Plan[TilesConfig], run: Run, total: Result) -> None:
    total.own_files.sort(key=lambda staged: staged.file.name)
    _note_classes(plan.config, total)
    _enter_tables(plan, total)
    total.files.append(_slideflow_manifest(run, total))
    _remove_unfinished_markers(plan, total)
