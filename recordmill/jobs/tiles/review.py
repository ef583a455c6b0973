"""Completing a version of tiles: the slides that were cut, their tables, and Slideflow's list."""

import io
from collections import Counter

from recordmill.dataset.outputs import read_output
from recordmill.engine.books import StagedFile, Tally
from recordmill.engine.identity import content_of
from recordmill.engine.parts import stage_file
from recordmill.engine.plan import Plan
from recordmill.engine.run import Run
from recordmill.engine.splits import with_records
from recordmill.errors import Reject, some_of
from recordmill.formats import storage
from recordmill.formats.slideflow import (
    SLIDEFLOW_MANIFEST,
    encode_slideflow_manifest,
    read_slideflow_manifest,
    unfinished_marker,
)
from recordmill.jobs.tiles.areas import flagged_class
from recordmill.jobs.tiles.cohort import cohort_details
from recordmill.jobs.tiles.grid import Fate
from recordmill.jobs.tiles.slide_files import enter_slide, merge_shares
from recordmill.schemas.tiles import TilesConfig


def _enter_results(plan: Plan[TilesConfig], run: Run, books: Tally) -> None:
    results = []
    for slide in plan.inputs:
        shares = books.findings.get(("shares", slide.number))
        if shares is not None:
            # On a network disk, two workers may each have missed the other's last share.
            result = books.findings.get(("result", slide.number))
            results.append((slide, result or merge_shares(slide, shares, run, books)))
    digests = plan.known_digests()
    for slide, result in results:
        if isinstance(result, Reject):
            books.reject(slide.name, result)
        else:
            # With the content that its worker found, the slide is not read again.
            enter_slide(plan, slide._replace(content=content_of(slide, digests)), result)


def _note_classes(config: TilesConfig, books: Tally) -> None:
    classes = {name for entry in books.entries.values() for name in entry.facts["classes"]}
    absent = [
        name
        for name in [*config.roi_classes, *config.artifact_labels]
        if not any(flagged_class(label, [name]) for label in classes)
    ]
    if classes and absent:
        books.notes.append(
            f"No slide has a region of the class {some_of(absent)}. They have "
            f"{some_of(sorted(classes), 20)}."
        )
    spellings = Counter(map(str.casefold, classes))
    alike = sorted(name for name in classes if spellings[name.casefold()] > 1)
    if alike and config.roi_label and not config.roi_classes:
        books.notes.append(
            f"Each of these spellings is a label of its own: {some_of(alike, 10)}. --roi_classes "
            "gives each class one."
        )


def _enter_tables(plan: Plan[TilesConfig], books: Tally) -> None:
    config = plan.config
    if config.uses_regions or config.qc or config.tiles_per_slide:
        positions = Counter[str]()
        for entry in books.entries.values():
            positions.update(entry.facts["positions"])
        books.tables["positions"] = [
            {"fate": fate.meaning, "positions": positions[fate.meaning]}
            for fate in Fate
            if positions[fate.meaning]
        ]
    if config.is_split:
        slides = [slide for slide in plan.inputs if slide.name in books.entries]
        tiles = [(slide, books.entries[slide.name].records) for slide in slides]
        details = with_records(cohort_details(plan), tiles, "tiles")
        books.tables |= details.tables
        books.notes += details.notes


def _slideflow_manifest(run: Run, books: Tally) -> StagedFile:
    """Counts the version's tiles, and keeps the entries of other tools' files."""
    destination = run.destination
    ours = read_output(destination.folder, destination.name).paths
    others = {file.path for file in storage.list_files(destination.folder)} - ours
    listed = read_slideflow_manifest(destination.folder, is_ours=bool(ours))
    totals = {name: entry for name, entry in listed.items() if destination.path(name) in others}
    for staged in books.files:
        if staged.file.input:
            totals[staged.file.name] = {"total": staged.file.records}
    data = io.BytesIO(encode_slideflow_manifest(totals))
    return stage_file(SLIDEFLOW_MANIFEST, "json", data, run)


def _remove_unfinished_markers(plan: Plan[TilesConfig], books: Tally) -> None:
    """Slideflow would throw away a file that has one."""
    paths = (plan.destination.path(each.file.name) for each in books.files if each.file.input)
    present = {file.path for file in storage.list_files(plan.destination.folder)}
    for marker in present.intersection(map(unfinished_marker, paths)):
        storage.remove(marker)


def review_slides(plan: Plan[TilesConfig], run: Run, books: Tally) -> None:
    _enter_results(plan, run, books)
    # Most rejects show only when a slide is cut.
    plan.check_rejects()
    _note_classes(plan.config, books)
    _enter_tables(plan, books)
    books.files.append(_slideflow_manifest(run, books))
    _remove_unfinished_markers(plan, books)
