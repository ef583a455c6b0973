"""Publishing each slide as soon as it is cut, and keeping Slideflow's files in step."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from recordmill.dataset.checksums import TRUSTED
from recordmill.dataset.documents import encode_document
from recordmill.dataset.layout import Destination, receipt_path
from recordmill.dataset.outputs import outputs_in
from recordmill.engine.books import Published, StagedFile, Tally
from recordmill.engine.groups import Content, Group, publish
from recordmill.engine.plan import Plan
from recordmill.engine.published import fingerprint
from recordmill.engine.run import Run
from recordmill.engine.units import Input, Unit
from recordmill.errors import Reject, some_of
from recordmill.formats import storage
from recordmill.formats.files import stat_input
from recordmill.formats.slideflow import (
    SLIDEFLOW_MANIFEST,
    UNFINISHED_SUFFIX,
    read_slideflow_manifest,
)
from recordmill.formats.tfrecord.index import build_index
from recordmill.formats.tfrecord.index_files import encode_index, existing_indexes, format_of
from recordmill.jobs.index.convert import publish_index
from recordmill.jobs.tiles.areas import flagged_class
from recordmill.jobs.tiles.cohort import check_filled, check_frozen, encode_catalogue, enter_splits
from recordmill.jobs.tiles.cutting import Cut, cut_share, merge_cuts, merged_fates, no_tiles
from recordmill.jobs.tiles.grid import Fate
from recordmill.jobs.tiles.surveys import Survey, count_fates, make_survey, survey_path
from recordmill.schemas.features import single_values
from recordmill.schemas.manifest import Receipt
from recordmill.schemas.tiles import TilesConfig

# They are in every receipt. Any other setting is there only if it is not the default.
_FIRST_SETTINGS = (
    *("tile_px", "tile_um", "stride_div", "mpp", "img_format", "jpeg_quality", "shuffle", "seed"),
    *("grayspace_fraction", "grayspace_threshold", "whitespace_fraction", "whitespace_threshold"),
)
_OWN_SETTINGS = ("own_mpp", "columns")


def tile_settings(config: TilesConfig, slide: Input | None = None) -> dict[str, Any]:
    """Returns what decides a slide's file, beside the files that it is made from."""
    config = config.model_copy(update={"slides": ()})
    ignored = {"slides", "roi_dir", "mpp_column", "max_pixels", "max_tiles", "max_text_mb"}
    given = config.model_dump(exclude_defaults=True).keys() - ignored - config.placing
    settings = {
        name: value
        for name, value in config.settings().items()
        if name in _FIRST_SETTINGS or name in given
    }
    own = (slide.row and slide.row["mpp"], single_values(slide.extra, ())) if slide else ()
    return settings | {
        name: value for name, value in zip(_OWN_SETTINGS, own, strict=False) if value
    }


def common_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in _OWN_SETTINGS}


def cut_and_publish(unit: Unit, run: Run, tally: Tally) -> None:
    """Whoever finishes a slide's last share publishes it. Safe to repeat."""
    (slide,), share, seen = unit.inputs, unit.part, Tally()
    with seen.attempt(slide):
        cut = cut_share(slide, share, run)
    run.put(f"slide{slide.number}/{share.number}", seen.rejects[0] if seen.rejects else cut)
    tally.findings["shares", slide.number] = share.of
    names = [f"slide{slide.number}/{number}" for number in range(share.of)]
    if all(map(run.has, reversed(names))) and run.claim(f"slide{slide.number}.claim"):
        _finish(slide, list(map(run.get, names)), run, tally)


def _finish(slide: Input, cuts: list[Any], run: Run, tally: Tally) -> None:
    tally.findings["seen", slide.number] = None
    if rejects := [each for each in cuts if isinstance(each, Reject)]:
        tally.reject(slide.name, min(rejects))
    else:
        overview, fates = cuts[0].overview, merged_fates(cuts)
        if any(cut.records for cut in cuts):
            staged = merge_cuts(slide, cuts, run)
            survey = make_survey(overview, fates, staged.file.crc32)
            tally.published[slide.path] = Published.of(_publish(slide, staged, survey, run))
            tally.findings["seen", slide.number] = overview.remarks, overview.classes, survey.counts
        else:
            tally.reject(slide.name, no_tiles(slide.path, count_fates(fates), cuts[0].is_dark))
    for cut in cuts:
        if isinstance(cut, Cut) and cut.path:
            run.release(cut.path)


def _publish(slide: Input, staged: StagedFile, survey: Survey, run: Run) -> Receipt:
    config, path = run.plan.config, run.destination.path(staged.file.name)
    receipt = Receipt(
        job=config.job,
        revision=run.plan.job.revision,
        config=tile_settings(config, slide),
        fingerprint=fingerprint(slide.files),
        source=slide.path,
        file=staged.file,
        is_ours=True,
    )
    # Slideflow trusts any index that it finds, so the old ones go before the file changes.
    indexes = {index: format_of(index) for index in existing_indexes(path)}
    changes: list[Mapping[str, Content]] = [
        dict.fromkeys(map(receipt_path, indexes)) | {survey_path(path): encode_document(survey)},
        dict.fromkeys(indexes),
        {path: staged, path.removesuffix(".tfrecords") + UNFINISHED_SUFFIX: None},
    ]
    document, warning = (
        (receipt_path(path), encode_document(each))
        for each in (receipt, receipt.model_copy(update={"fingerprint": ""}))
    )
    run.require_current()
    publish(Group(run.staging, changes, document, warning))
    rebuilt = build_index(path, TRUSTED, with_locations=True) if indexes else None
    for index, kind in indexes.items():
        if rebuilt is not None and kind:
            data = encode_index(rebuilt, kind)
            publish_index(index, data, len(rebuilt), kind, stat_input(path), config.job)
    return receipt


def tile_receipts(destination: Destination) -> dict[str, Receipt]:
    """Returns them by their file's name, whether or not that is there."""
    outputs = outputs_in(destination.folder, lambda path: path.endswith(".tfrecords"))
    return {
        each.document.file.name: each.document
        for each in outputs
        if isinstance(each.document, Receipt)
    }


def slideflow_totals(destination: Destination, receipts: dict[str, Receipt]) -> dict[str, Any]:
    """Counts each file that has our receipt, and keeps other tools' entries."""
    known, totals = read_slideflow_manifest(destination.folder, is_ours=bool(receipts)), {}
    for file in sorted(storage.list_files(destination.folder)):
        name = storage.split(file.path)[1]
        if name in receipts and receipts[name].file.bytes == file.size:
            totals[name] = {"total": receipts[name].file.records}
        elif name in known:
            totals[name] = known[name]
    return totals


def _enter_findings(plan: Plan[TilesConfig], books: Tally) -> None:
    """Tells of the slides that this run has cut."""
    config, classes, positions = plan.config, set[str](), Counter[str]()
    for slide in plan.inputs:
        remarks, own_classes, counts = books.findings["seen", slide.number] or ((), (), {})
        for text, part in remarks:
            books.remark(text, slide.name + f" ({part})" * bool(part))
        classes.update(own_classes)
        positions.update(counts)
    absent = [
        name
        for name in [*config.roi_classes, *config.artifact_labels]
        if not any(flagged_class(label, [name]) for label in classes)
    ]
    if classes and absent:
        books.notes.append(
            f"No slide that was cut now has a region of the class {some_of(absent)}. They have "
            f"{some_of(sorted(classes), 20)}."
        )
    spellings = Counter(map(str.casefold, classes))
    alike = sorted(name for name in classes if spellings[name.casefold()] > 1)
    if alike and config.roi_label and not config.roi_classes:
        books.notes.append(
            f"Each of these spellings is a label of its own: {some_of(alike, 10)}. --roi_classes "
            "gives each class one."
        )
    if positions and (config.uses_regions or config.qc or config.tiles_per_slide):
        books.tables["positions on the slides cut now"] = [
            {"fate": fate.meaning, "positions": positions[fate.meaning]}
            for fate in Fate
            if positions[fate.meaning]
        ]


def review_slides(plan: Plan[TilesConfig], run: Run, books: Tally) -> None:
    """Stores the splits, prunes, writes Slideflow's manifest, and forgets deleted files."""
    for slide in plan.inputs:
        # On a network disk, two workers may each have missed the other's last share.
        if ("seen", slide.number) not in books.findings:
            shares = range(books.findings["shares", slide.number])
            _finish(slide, [run.get(f"slide{slide.number}/{at}") for at in shares], run, books)
    # On a cluster, two may each have finished the same slide.
    books.rejects = list(set(books.rejects))
    _enter_findings(plan, books)
    cohort, pruned = plan.for_review
    if plan.config.is_split and books.published:
        check_frozen(plan, cohort)
        check_filled(plan, cohort)
        catalogue = plan.destination.catalogue_path, encode_catalogue(plan, cohort)
        publish(Group(run.staging, [], catalogue))
        enter_splits(plan, cohort)
    for path in pruned:
        for index in existing_indexes(path):
            storage.remove(receipt_path(index))
            storage.remove(index)
        storage.remove(path)
    receipts = tile_receipts(destination := plan.destination)
    totals, path = slideflow_totals(destination, receipts), destination.path(SLIDEFLOW_MANIFEST)
    gone = [name for name in receipts.keys() - totals if not storage.stat(destination.path(name))]
    if totals or storage.stat(path):
        publish(Group(run.staging, [], (path, json.dumps(totals, indent=1).encode())))
    for name in gone:
        storage.remove(survey_path(destination.path(name)))
        storage.remove(receipt_path(destination.path(name)))
