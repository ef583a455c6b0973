"""Which slides need cutting."""

import random
from collections.abc import Collection, Iterator, Sequence

from recordmill.dataset.documents import read_rejects
from recordmill.dataset.outputs import Output, owners_of, refuse_to_replace
from recordmill.engine.books import Tally
from recordmill.engine.filled_splits import require_splits_after_rejects
from recordmill.engine.history import History
from recordmill.engine.inputs import quick_reject
from recordmill.engine.job import Findings
from recordmill.engine.kept_splits import refuse_other_splits
from recordmill.engine.plan import Forecast, Plan
from recordmill.engine.run import Run
from recordmill.engine.units import Input, Unit, spaced
from recordmill.engine.workspace import local_scratch
from recordmill.errors import InputError, RecordmillError, Reject
from recordmill.formats import storage
from recordmill.formats.files import stat_input
from recordmill.formats.regions import import_shapely
from recordmill.formats.slide import import_openslide
from recordmill.formats.slideflow import read_slideflow_manifest, unfinished_marker
from recordmill.formats.tfrecord.framing import OVERHEAD
from recordmill.jobs.tiles.cohort import cohort_details, destination_of, find_cohort
from recordmill.jobs.tiles.cutting import Share, open_grid
from recordmill.jobs.tiles.finding import output_name
from recordmill.jobs.tiles.grid import Grid
from recordmill.jobs.tiles.slide_files import enter_slide, finished_slides
from recordmill.schemas.manifest import Details
from recordmill.schemas.tiles import TilesConfig

REVISION = 3
_BYTES_PER_SHARE = 4 << 20
_MOST_SHARES = 64
# A worker copies a remote slide to cut a share, so there are only enough to keep the workers busy.
_REMOTE_SHARES = 16
_FORECAST_SLIDES = 5
_FORECAST_TILES = 150
_OVERWRITE = "Pass --overwrite to replace it."


def shares_of(slides: Sequence[Input], config: TilesConfig) -> Iterator[Unit]:
    for slide in slides:
        most = -(-_REMOTE_SHARES // len(slides)) if storage.is_url(slide.path) else _MOST_SHARES
        count = 1 if config.tiles_per_slide else min(-(-slide.size // _BYTES_PER_SHARE), most)
        for number in range(count):
            yield Unit([slide], part=Share(number, count), size=(slide.size + number) // count)


def import_libraries(config: TilesConfig) -> None:
    import_openslide()
    if config.uses_regions:
        import_shapely()


def _taken_names(slides: Sequence[Input], last: Output, present: Collection[str]) -> set[str]:
    """Returns the paths that these slides need, and at which another tool's files lie."""
    needed = {last.destination.path(output_name(slide.name)) for slide in slides}
    taken = needed.intersection(present) - last.paths
    for path, owner in sorted(owners_of(taken).items()):
        if owner.document:
            raise refuse_to_replace(path, owner)
    return taken


def _has_a_freed_name(plan: Plan[TilesConfig]) -> bool:
    """Tells whether the last run rejected a slide for a file that is no longer in its way."""
    try:
        earlier = {each for each in read_rejects(plan.destination) if each.remedy == _OVERWRITE}
    except InputError:
        return True
    return bool(earlier.difference(plan.tally.rejects))


def plan_slides(config: TilesConfig) -> Plan[TilesConfig]:
    import_libraries(config)
    tally, destination = Tally(), destination_of(config.output_dir)
    cohort = find_cohort(config, tally)
    count = len(cohort.slides) + len(tally.rejects)
    history = History(destination)
    last = history.output
    if last.is_unreadable:
        raise RecordmillError(str(last.fault), code="damaged_output")
    if not config.is_split:
        refuse_other_splits(history, config)
    # So that another program's file of this name is refused before any slide is cut.
    read_slideflow_manifest(destination.folder, is_ours=bool(last.paths))
    present = {file.path for file in storage.list_files(destination.folder)}
    taken = _taken_names(cohort.slides, last, present)

    files = {file for slide in (*cohort.found, *cohort.slides) for file in slide.files}
    if config.samples:
        files.add(stat_input(config.samples))
    has_markers = False
    for slide in cohort.slides:
        path = destination.path(output_name(slide.name))
        reject = next(filter(None, map(quick_reject, slide.files)), None)
        if path in taken and not config.overwrite:
            reason = f"{path} is there, and no manifest says that recordmill wrote it."
            reject = Reject(slide.path, reason, _OVERWRITE)
        if reject:
            tally.reject(slide.name, reject)
        elif path in last.paths and unfinished_marker(path) in present:
            has_markers = True

    slides = [slide._replace(number=number) for number, slide in enumerate(cohort.slides)]
    plan = Plan(config, destination, sorted(files), slides, count, tally, classes=cohort.classes)
    plan.workers = sum(slide.size for slide in slides) // _BYTES_PER_SHARE
    plan.is_outdated = has_markers or _has_a_freed_name(plan)
    return plan


def _usable(plan: Plan[TilesConfig]) -> list[Input]:
    rejected = set(plan.tally.rejected)
    return [slide for slide in plan.inputs if slide.name not in rejected]


def arrange_slides(plan: Plan[TilesConfig], _: Findings) -> None:
    plan.units = _shares_left(plan)


def _shares_left(plan: Plan[TilesConfig]) -> Iterator[Unit]:
    """It is lazy, and so runs after `keep_finished_slides`."""
    slides = [slide for slide in _usable(plan) if slide.name not in plan.tally.entries]
    yield from shares_of(slides, plan.config)


def keep_finished_slides(plan: Plan[TilesConfig], run: Run) -> None:
    """Enters the slides that the last version or a stopped run has cut already."""
    finished, size = finished_slides(plan, run.scratch), 0
    for slide in _usable(plan):
        if slide.name in finished:
            enter_slide(plan, slide, finished[slide.name])
        else:
            size += slide.size
    plan.stages = {"Cutting": (size, "bytes")}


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
    """Opens the local slides to cut, and tries random tiles of a few. It copies one remote one."""
    finished = finished_slides(plan, local_scratch(plan.destination))
    uncut = [slide for slide in _usable(plan) if slide.name not in finished]
    remote = [slide for slide in uncut if storage.is_url(slide.path)]
    opened = [slide for slide in uncut if not storage.is_url(slide.path)] + remote[:1]
    sampled, seen = spaced(opened, _FORECAST_SLIDES), Tally()
    for each in opened:
        with seen.attempt(each) as own, open_grid(each, plan.config) as grid:
            own.counts["usable"] = each.size
            if each in sampled:
                own.counts.update(_estimate(grid), sampled=each.size)
    require_splits_after_rejects(plan.inputs, plan.config, plan.tally, seen.rejects)
    usable = seen.counts["usable"] + sum(slide.size for slide in remote[1:])
    records, size = (
        seen.counts[key] * usable // (seen.counts["sampled"] or 1) for key in ("records", "bytes")
    )
    files = len(uncut) - len(seen.rejects)
    if most := plan.config.tiles_per_slide:
        records, size = (
            min(records, most * files),
            size * min(records, most * files) // (records or 1),
        )
    details = cohort_details(plan)
    note = f"Slides to cut: {files:,}. Their tiles are estimated from a sample."
    details = Details(tables=details.tables, notes=[*details.notes, note])
    return Forecast(records, size, 0, seen.rejects, details, files)
