"""Which slides need cutting."""

import random
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from recordmill.dataset.outputs import owners_of, refuse_to_replace
from recordmill.engine.books import Published, Tally
from recordmill.engine.inputs import quick_reject
from recordmill.engine.job import Findings
from recordmill.engine.plan import FileByFile, Forecast, Plan
from recordmill.engine.published import is_current
from recordmill.engine.units import Input, Unit, spaced
from recordmill.errors import Reject, some_of
from recordmill.formats import storage
from recordmill.formats.files import map_inputs
from recordmill.formats.regions import import_shapely
from recordmill.formats.slide import import_openslide
from recordmill.formats.slideflow import UNFINISHED_SUFFIX, read_slideflow_manifest
from recordmill.formats.storage import FileInfo
from recordmill.formats.tfrecord.framing import OVERHEAD
from recordmill.jobs.tiles.cohort import (
    Cohort,
    check_changes,
    check_filled,
    cohort_details,
    destination_of,
    encode_catalogue,
    enter_splits,
    find_cohort,
)
from recordmill.jobs.tiles.cutting import Share, open_grid
from recordmill.jobs.tiles.finding import output_name
from recordmill.jobs.tiles.grid import Grid
from recordmill.jobs.tiles.publishing import (
    common_settings,
    slideflow_totals,
    tile_receipts,
    tile_settings,
)
from recordmill.schemas.manifest import Details, Receipt
from recordmill.schemas.tiles import TilesConfig

REVISION = 3
_BYTES_PER_SHARE = 4 << 20
_MOST_SHARES = 64
# A worker copies a remote slide to cut a share, so there are only enough to keep the workers busy.
_REMOTE_SHARES = 16
_FORECAST_SLIDES = 5
_FORECAST_TILES = 150


def shares_of(slides: Sequence[Input], config: TilesConfig) -> Iterator[Unit]:
    for slide in slides:
        most = -(-_REMOTE_SHARES // len(slides)) if storage.is_url(slide.path) else _MOST_SHARES
        count = 1 if config.tiles_per_slide else min(-(-slide.size // _BYTES_PER_SHARE), most)
        for number in range(count):
            yield Unit([slide], part=Share(number, count), size=(slide.size + number) // count)


def _leftover_notes(
    receipts: dict[str, Receipt], present: Collection[str], config: TilesConfig
) -> Iterator[str]:
    """`receipts` are those of slides that this run is not given."""
    kept, settings = sorted(receipts.keys() & present), tile_settings(config)
    if unlike := [name for name in kept if common_settings(receipts[name].config) != settings]:
        yield f"The folder also holds tiles that were cut with other settings: {some_of(unlike)}."
    if kept:
        yield (
            f"The slides of {some_of(kept, 10)} are not among the inputs, but their "
            f"tiles stay in the {'folder, in no split' if config.is_split else 'dataset'}. If "
            "they were withdrawn, pass --prune."
        )
    if gone := sorted(receipts.keys() - present):
        yield f"Gone from the dataset: {some_of(gone, 10)}."


def _review(
    slide: Input, present: Mapping[str, FileInfo], receipt: Receipt | None, config: TilesConfig
) -> Receipt | Reject | None:
    """Returns None if the slide needs cutting."""
    output = present.get(name := output_name(slide.name))
    if output and not receipt and not config.overwrite:
        reason = f"{output.path} is there, and no readable receipt says that recordmill wrote it."
        return Reject(slide.path, reason, "Pass --overwrite to replace it.")
    if (
        output
        and receipt
        and not config.force
        and name.removesuffix(".tfrecords") + UNFINISHED_SUFFIX not in present
        and is_current(receipt, tile_settings(config, slide), slide.files, output)
        and receipt.revision == REVISION
    ):
        return receipt
    return next(filter(None, map(quick_reject, slide.files)), None)


def _has_its_catalogue(plan: Plan[TilesConfig], cohort: Cohort) -> bool:
    if not plan.config.is_split or not plan.tally.published:
        return True
    path = plan.destination.catalogue_path
    return bool(storage.stat(path)) and storage.read_bytes(path) == encode_catalogue(plan, cohort)


def import_libraries(config: TilesConfig) -> None:
    import_openslide()
    if config.uses_regions:
        import_shapely()


def find_uncut(config: TilesConfig) -> Plan[TilesConfig]:
    import_libraries(config)
    cohort, destination = find_cohort(config, tally := Tally()), destination_of(config.output_dir)
    count = len(cohort.slides) + len(tally.rejects)
    present = {storage.split(file.path)[1]: file for file in storage.list_files(config.output_dir)}
    receipts = tile_receipts(destination)
    names = {slide.path: output_name(slide.name) for slide in cohort.found}
    strangers = [present[name].path for name in (present.keys() & names.values()) - receipts.keys()]
    for path, owner in sorted(owners_of(strangers).items()):
        if owner.document:
            raise refuse_to_replace(path, owner)
    inputs = list[Input]()
    reviewed = map_inputs(
        lambda slide: _review(slide, present, receipts.get(names[slide.path]), config),
        cohort.slides,
        is_remote=storage.is_url(config.output_dir),
    )
    for slide, found in zip(cohort.slides, reviewed, strict=True):
        if isinstance(found, Receipt):
            tally.published[slide.path] = Published.of(found)
        elif found:
            tally.reject(slide.name, found)
        else:
            inputs.append(slide._replace(number=len(inputs)))
    others = {name: receipts[name] for name in receipts.keys() - names.values()}
    is_listed = others.keys() <= present.keys() and slideflow_totals(
        destination, receipts
    ) == read_slideflow_manifest(destination.folder, is_ours=bool(receipts))
    gone = [destination.path(name) for name in sorted(others) if name in present]
    # A path without any slide may be a disk that is not mounted.
    prunes = config.prune and gone and count == len(cohort.found)
    if prunes:
        tally.notes.append(f"Removed, since their slides are gone: {some_of(sorted(others), 10)}.")
    else:
        tally.notes += _leftover_notes(others, present.keys(), config)
    replaced = {path: name for path, name in names.items() if name in present and name in receipts}
    files = [file for slide in cohort.found for file in slide.files]
    plan = Plan(config, destination, files, inputs, count, tally)
    plan.workers = sum(slide.size for slide in inputs) // _BYTES_PER_SHARE
    plan.for_review, moved = (cohort, gone if prunes else ()), check_changes(plan, cohort)
    has_work = bool(inputs or prunes) or not (is_listed and _has_its_catalogue(plan, cohort))
    splits = Counter(slide.split for slide in cohort.slides if slide.split)
    sizes = {split: {"inputs": splits[split]} for split in config.shares if splits[split]}
    plan.file_by_file = FileByFile((), has_work, replaced, gone, moved, sizes)
    if not has_work:
        enter_splits(plan, cohort)
    return plan


def arrange_slides(plan: Plan[TilesConfig], _: Findings) -> None:
    plan.units = shares_of(plan.inputs, plan.config)
    plan.stages = {"Cutting": (sum(slide.size for slide in plan.inputs), "bytes")}


def _estimate(grid: Grid) -> dict[str, int]:
    fates = grid.new_fates()
    corners = [each for block in grid.blocks() for each in grid.candidates(block, fates)]
    tried = random.Random(0).sample(corners, min(len(corners), _FORECAST_TILES))
    tiles = filter(None, (grid.tile(*corner, fates) for corner in tried))
    sizes = [len(grid.payload(tile)) + OVERHEAD for tile in tiles]
    records = len(sizes) * len(corners) // (len(tried) or 1)
    records = min(records, grid.config.tiles_per_slide or records)
    return {"records": records, "bytes": sum(sizes) * records // (len(sizes) or 1)}


def forecast_tiles(plan: Plan[TilesConfig]) -> Forecast:
    """Opens every local slide, and cuts random tiles of a few. Of remote slides it copies one."""
    remote = [slide for slide in plan.inputs if storage.is_url(slide.path)]
    opened = [slide for slide in plan.inputs if not storage.is_url(slide.path)] + remote[:1]
    sampled, seen = spaced(opened, _FORECAST_SLIDES), Tally()
    for each in opened:
        with seen.attempt(each) as own, open_grid(each, plan.config) as grid:
            own.counts["usable"] = each.size
            if each in sampled:
                own.counts.update(_estimate(grid), sampled=each.size)
    if plan.config.is_split:
        check_filled(plan, plan.for_review[0], seen.rejects)
    usable = seen.counts["usable"] + sum(slide.size for slide in remote[1:])
    records, size = (
        seen.counts[key] * usable // (seen.counts["sampled"] or 1) for key in ("records", "bytes")
    )
    files = len(plan.inputs) - len(seen.rejects)
    if most := plan.config.tiles_per_slide:
        records, size = (
            min(records, most * files),
            size * min(records, most * files) // (records or 1),
        )
    details = cohort_details(plan, plan.for_review[0], is_done=False)
    note = f"Slides to cut: {files:,}. Their tiles are estimated from a sample."
    details = Details(tables=details.tables, notes=[*details.notes * bool(plan.inputs), note])
    return Forecast(records, size, 0, seen.rejects, details, files)
