"""The slides as a cohort: what the table says of each, and their splits."""

import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from recordmill.dataset.catalogue import CONVERTED, GONE, REJECTED, CatalogueRow, write_catalogue
from recordmill.dataset.layout import Destination
from recordmill.engine.books import Tally
from recordmill.engine.changes import compare
from recordmill.engine.filled_splits import require_splits_after_rejects
from recordmill.engine.history import History
from recordmill.engine.plan import FileByFile, Plan
from recordmill.engine.samples import Samples, refuse_kept, with_samples
from recordmill.engine.splits import (
    keeps_splits,
    split_details,
    split_inputs,
    with_records,
)
from recordmill.engine.units import Input
from recordmill.errors import RecordmillError, Reject, UsageError, some_of
from recordmill.formats.slide import MOST_MPP, SUFFIXES
from recordmill.jobs.tiles.finding import common_folder, find_slides, output_name, with_regions
from recordmill.schemas.manifest import CatalogueHeader, Details
from recordmill.schemas.tiles import ROI_LABEL, Tile, TilesConfig


class Cohort(NamedTuple):
    found: list[Input]
    """Rejected ones too."""
    slides: list[Input]
    classes: Sequence[str] = ()


def destination_of(folder: str) -> Destination:
    return Destination(folder, TilesConfig.job, (), (), "*.tfrecords")


def _with_scales(
    slides: Sequence[Input], samples: Samples, column: str, tally: Tally
) -> Iterator[Input]:
    cells = samples.cells(column)
    for slide in slides:
        cell = cells[slide.name]
        if not cell:
            yield slide
        elif 0 < (mpp := samples.table.as_number(cell) or 0) < MOST_MPP:
            yield slide._replace(row={"mpp": mpp})
        else:
            line = samples.lines[slide.name].number
            reason = f"its {column} on line {line:,} of {samples.table.path} is '{cell}'."
            remedy = "Give microns per pixel as a plain number, such as 0.25, or empty the cell."
            tally.reject(slide.name, Reject(slide.path, reason, remedy))


def find_cohort(config: TilesConfig, tally: Tally) -> Cohort:
    refuse_kept(config, [*Tile._fields, *[ROI_LABEL] * config.roi_label])
    if not (found := find_slides(config, tally)):
        raise RecordmillError(
            f"There is no slide to cut. Slides end in {', '.join(SUFFIXES)} or .dcm.", tally.rejects
        )
    slides = with_regions(found, config, tally) if config.uses_regions else list(found)
    if not (slides and (config.samples or config.is_split)):
        return Cohort(found, slides)
    history, folder = History(destination_of(config.output_dir)), common_folder(config.slides)
    slides, classes, samples = with_samples(slides, folder, config, history, tally)
    if samples and config.mpp_column:
        slides = list(_with_scales(slides, samples, config.mpp_column, tally))
    if not config.is_split:
        return Cohort(found, slides, classes)
    # Without their files of regions, in which two copies of a slide may differ.
    own_files = {slide.name: slide.files for slide in found}
    usable = {slide.name for slide in slides}
    slides = split_inputs(
        slides,
        config,
        history,
        tally,
        "slides",
        path_of=lambda slide: slide.path.removeprefix(folder),
        content_of=lambda slide: own_files[slide.name],
    )
    slides.sort(key=lambda slide: slide.path)
    dropped = usable.difference(tally.rejected, (slide.name for slide in slides))
    return Cohort([slide for slide in found if slide.name not in dropped], slides, classes)


def _as_plan(plan: Plan[TilesConfig], cohort: Cohort) -> Plan[TilesConfig]:
    """The run's own plan has only the slides that need cutting."""
    return Plan(
        plan.config,
        plan.destination,
        inputs=cohort.slides,
        tally=plan.tally,
        classes=cohort.classes,
    )


def check_filled(plan: Plan[TilesConfig], cohort: Cohort, foreseen: Sequence[Reject] = ()) -> None:
    """Fails if the rejects so far, with those that a plan foresees, leave only one split."""
    require_splits_after_rejects(cohort.slides, plan.config, plan.tally, foreseen)


def check_changes(plan: Plan[TilesConfig], cohort: Cohort) -> int:
    """Notes what becomes of the last run's splits and classes. Returns how many slides move."""
    history = History(plan.destination)
    if plan.config.is_split:
        check_filled(plan, cohort)
        changes, notes = compare(_as_plan(plan, cohort), history)
        plan.tally.notes += notes if not history.fault else [f"{history.fault} It is made anew."]
        return changes.moved
    if history.catalogue and (places := history.catalogue.header.places):
        touched = [*(each.name for each in plan.inputs), *plan.tally.rejected]
        if changing := sorted(name for name in touched if output_name(name) in places):
            raise UsageError(
                f"{plan.destination.folder} has splits, and this run would cut or reject slides in "
                f"them: {some_of(changing)}. Give the flags for the splits again, with "
                "--split_mode keep to move none. To drop the splits, delete "
                f"{history.catalogue.path}."
            )
        without = [each.name for each in cohort.slides if output_name(each.name) not in places]
        plan.tally.notes.append(
            "No splits were asked for, so those of an earlier run stay."
            + f" In none of them: {some_of(without, 10)}." * bool(without)
        )
    return 0


def _done(plan: Plan[TilesConfig], cohort: Cohort) -> list[Input]:
    return [slide for slide in cohort.slides if slide.path in plan.tally.published]


def cohort_details(plan: Plan[TilesConfig], cohort: Cohort, *, is_done: bool) -> Details:
    if not plan.config.is_split:
        return Details()
    slides = _done(plan, cohort) if is_done else cohort.slides
    details = split_details(_as_plan(plan, cohort), slides, "slides")
    tiles = ((slide, plan.tally.published[slide.path].records) for slide in slides)
    return with_records(details, tiles, "tiles") if is_done else details


def enter_splits(plan: Plan[TilesConfig], cohort: Cohort) -> None:
    """For the summary, once no slide is left to cut."""
    details = cohort_details(plan, cohort, is_done=True)
    plan.tally.tables |= details.tables
    plan.tally.notes += details.notes
    splits = {
        str(row["split"]): {"inputs": int(row["slides"]), "records": int(row["tiles"])}
        for row in details.tables.get("splits", ())
    }
    plan.file_by_file = (plan.file_by_file or FileByFile())._replace(splits=splits)


def encode_catalogue(plan: Plan[TilesConfig], cohort: Cohort) -> bytes:
    """A slide that is gone or rejected is in no split, although its file may stay."""
    published, done = plan.tally.published, _done(plan, cohort)
    rows = {each.name: CatalogueRow(each.name, status=REJECTED) for each in cohort.found}
    for row in (keeps_splits(plan.config) and History(plan.destination).rows()) or ():
        rows[row.name] = CatalogueRow(*row[:3], REJECTED if row.name in rows else GONE)
    for each in cohort.slides:
        rows[each.name] = CatalogueRow(each.name, each.split, each.group, REJECTED)
    for each in done:
        records = published[each.path].records
        rows[each.name] = CatalogueRow(*rows[each.name][:3], CONVERTED, each.fingerprint(), records)
    header = CatalogueHeader(
        signature="",
        files=[],
        places={output_name(each.name): (each.split, each.group) for each in done},
        classes=list(cohort.classes),
        details=cohort_details(plan, cohort, is_done=True),
    )
    write_catalogue(header, sorted(rows.values()), buffer := io.BytesIO())
    return buffer.getvalue()


def check_frozen(plan: Plan[TilesConfig], cohort: Cohort) -> None:
    """Some rejects show only when a slide is cut."""
    lost = [
        each.name
        for each in cohort.slides
        if each.split in plan.config.freeze and each.path not in plan.tally.published
    ]
    before = (lost and History(plan.destination).rows()) or ()
    if broken := [row.name for row in before if row.name in lost and row.status == CONVERTED]:
        raise RecordmillError(
            f"A frozen split would lose {some_of(broken, 10)}. The splits stay as they were. Mend "
            "the rejects, or run once with --split_mode keep in place of --freeze.",
            sorted(plan.tally.rejects),
            code="frozen_split",
        )
