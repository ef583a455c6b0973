"""Publishing each slide as soon as it is cut, and keeping Slideflow's files in step."""

import json
from typing import Any

from recordmill.engine.books import StagedFile, Tally
from recordmill.engine.checksums import TRUSTED
from recordmill.engine.documents import encode_document
from recordmill.engine.groups import Group, publish
from recordmill.engine.layout import Destination, receipt_path
from recordmill.engine.outputs import outputs_in
from recordmill.engine.plan import Plan
from recordmill.engine.published import fingerprint
from recordmill.engine.run import Run
from recordmill.engine.units import Input, Unit
from recordmill.errors import Reject
from recordmill.formats import storage
from recordmill.formats.files import stat_input
from recordmill.formats.slide import slide_stem
from recordmill.formats.slideflow import (
    SLIDEFLOW_MANIFEST,
    UNFINISHED_SUFFIX,
    read_slideflow_manifest,
)
from recordmill.formats.tfrecord.index import build_index
from recordmill.formats.tfrecord.index_files import encode_index, existing_indexes, format_of
from recordmill.jobs.index.convert import publish_index
from recordmill.jobs.tiles.cutting import Cut, cut_share, merge_cuts, no_tiles
from recordmill.schemas.manifest import Receipt
from recordmill.schemas.tiles import TilesConfig


def output_name(slide_path: str) -> str:
    return f"{slide_stem(slide_path)}.tfrecords"


def tile_settings(config: TilesConfig) -> dict[str, Any]:
    """Returns what decides one slide's file."""
    settings = config.model_copy(update={"slides": ()}).settings()
    ignored = ("slides", "output_dir", "max_pixels", "max_tiles")
    return {name: value for name, value in settings.items() if name not in ignored}


def cut_and_publish(unit: Unit, run: Run, tally: Tally) -> None:
    """Whoever finishes a slide's last share publishes it. Safe to repeat."""
    (slide,), share, seen = unit.inputs, unit.part, Tally()
    with seen.attempt(slide):
        cut = cut_share(slide.path, share, run)
    run.put(f"slide{slide.number}/{share.number}", seen.rejects[0] if seen.rejects else cut)
    tally.findings["shares", slide.number] = share.of
    names = [f"slide{slide.number}/{number}" for number in range(share.of)]
    if all(map(run.has, reversed(names))) and run.claim(f"slide{slide.number}.claim"):
        _finish(slide, list(map(run.get, names)), run, tally)


def _finish(slide: Input, cuts: list[Any], run: Run, tally: Tally) -> None:
    if rejects := [each for each in cuts if isinstance(each, Reject)]:
        tally.rejects.append(min(rejects))
    elif not any(cut.records for cut in cuts):
        tally.rejects.append(no_tiles(slide.path, any(cut.is_dark for cut in cuts)))
    else:
        tally.receipts[slide.path] = _publish(slide, merge_cuts(slide, cuts, run), run)
    written = [cut for cut in cuts if isinstance(cut, Cut) and cut.path]
    tally.findings["remark", slide.number] = (
        written[0].remark if tally.receipts.get(slide.path) else None
    )
    for cut in written:
        run.release(cut.path)


def _publish(slide: Input, staged: StagedFile, run: Run) -> Receipt:
    config, path = run.plan.config, run.destination.path(slide.name)
    receipt = Receipt(
        job=config.job,
        revision=run.plan.job.revision,
        config=tile_settings(config),
        fingerprint=fingerprint(slide.files),
        source=slide.path,
        file=staged.file,
        is_ours=True,
    )
    # Slideflow trusts any index that it finds, so the old ones go before the file changes.
    indexes = {index: format_of(index) for index in existing_indexes(path)}
    changes = [
        dict.fromkeys(map(receipt_path, indexes)),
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


def review_slides(plan: Plan[TilesConfig], run: Run, books: Tally) -> None:
    """Prunes, writes Slideflow's manifest, and forgets the files that have been deleted."""
    for slide in plan.inputs:
        # On a network disk, two workers may each have missed the other's last share.
        if ("remark", slide.number) not in books.findings:
            shares = range(books.findings["shares", slide.number])
            _finish(slide, [run.get(f"slide{slide.number}/{at}") for at in shares], run, books)
        if remark := books.findings["remark", slide.number]:
            books.remark(remark, storage.split(slide.path)[1])
    # On a cluster, two may each have finished the same slide.
    books.rejects = list(set(books.rejects))
    for path in plan.for_review:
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
        storage.remove(receipt_path(destination.path(name)))
