"""Which slides need cutting."""

import math
import random
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from recordmill import storage
from recordmill.batches import spaced
from recordmill.dataset.manifests import read_rejects
from recordmill.dataset.outputs import Output, owners_of, refuse_to_replace
from recordmill.dataset.parent import Parent
from recordmill.dataset.staging import local_scratch
from recordmill.engine.plan import Estimate, Plan
from recordmill.engine.result import Result
from recordmill.engine.reuse import Earlier, look_up
from recordmill.engine.task import Task
from recordmill.errors import InputError, RecordmillError, Reject
from recordmill.formats.files import stat_input
from recordmill.formats.regions import import_shapely
from recordmill.formats.slide import import_openslide
from recordmill.formats.slideflow import read_slideflow_manifest, unfinished_marker
from recordmill.formats.tfrecord.framing import OVERHEAD
from recordmill.inputs.input import Input
from recordmill.inputs.listing import quick_reject
from recordmill.inputs.splits.filled import require_splits_after_rejects
from recordmill.inputs.splits.kept import refuse_other_splits
from recordmill.jobs.tiles.cohort import cohort_details, destination_of, find_cohort
from recordmill.jobs.tiles.cutting import SlidePart, open_grid
from recordmill.jobs.tiles.finding import output_name
from recordmill.jobs.tiles.grid import Grid
from recordmill.jobs.tiles.slide_files import finished_slides, keep_slide
from recordmill.schemas.manifest import Details
from recordmill.schemas.tiles import TilesConfig

REVISION = 3
_BYTES_PER_PART = 4 << 20
_MOST_PARTS = 64
# A worker copies a remote slide to cut a part, so there are only enough to keep the workers busy.
_REMOTE_PARTS = 16
_SAMPLED_SLIDES = 5
_SAMPLED_TILES = 150
_OVERWRITE = "Pass --overwrite to replace it."


def slide_parts(slides: Sequence[Input], config: TilesConfig) -> Iterator[Task[SlidePart]]:
    for slide in slides:
        is_remote = storage.is_url(slide.path)
        most = math.ceil(_REMOTE_PARTS / len(slides)) if is_remote else _MOST_PARTS
        count = 1 if config.tiles_per_slide else min(math.ceil(slide.size / _BYTES_PER_PART), most)
        for number in range(count):
            part, size = SlidePart(number, count), (slide.size + number) // count
            yield Task([slide], part=part, size=size, key=f"{number} of {count}")


def import_libraries(config: TilesConfig) -> None:
    import_openslide()
    if config.uses_regions:
        import_shapely()


def _taken_names(slides: Sequence[Input], last: Output, present: Collection[str]) -> set[str]:
    """Returns the paths that these slides need, and at which another tool's files lie."""
    needed = {last.destination.path(output_name(slide.name)) for slide in slides}
    taken = needed.intersection(present) - last.paths
    for path, owner in sorted(owners_of(taken).items()):
        if owner.manifest:
            raise refuse_to_replace(path, owner)
    return taken


def _has_a_freed_name(plan: Plan[TilesConfig]) -> bool:
    """Tells whether the last run rejected a slide for a file that is no longer in its way."""
    try:
        earlier = {each for each in read_rejects(plan.destination) if each.remedy == _OVERWRITE}
    except InputError:
        return True
    return bool(earlier.difference(plan.result.rejects))


def plan_slides(config: TilesConfig) -> Plan[TilesConfig]:
    import_libraries(config)
    result, destination = Result(), destination_of(config.output_dir)
    cohort = find_cohort(config, result)
    count = len(cohort.slides) + len(result.rejects)
    parent = Parent(destination)
    last = parent.output
    if last.is_unreadable:
        raise RecordmillError(str(last.fault), code="damaged_output")
    if not config.is_split:
        refuse_other_splits(parent, config)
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
            result.reject(slide.name, reject)
        elif path in last.paths and unfinished_marker(path) in present:
            has_markers = True

    slides = [slide._replace(number=number) for number, slide in enumerate(cohort.slides)]
    plan = Plan(config, destination, sorted(files), slides, count, result, classes=cohort.classes)
    plan.workers = sum(slide.size for slide in slides) // _BYTES_PER_PART
    plan.is_outdated = has_markers or _has_a_freed_name(plan)
    return plan


def _usable(plan: Plan[TilesConfig]) -> list[Input]:
    rejected = set(plan.result.rejected)
    return [slide for slide in plan.inputs if slide.name not in rejected]


def keep_finished_slides(plan: Plan[TilesConfig], parent: Parent, earlier: Earlier) -> None:
    """Enters the slides that the last version or a stopped run has, and makes tasks of the rest."""
    finished, uncut = finished_slides(parent, earlier), []
    for slide in _usable(plan):
        if slide.name in finished:
            keep_slide(slide, finished[slide.name], plan.result)
        else:
            uncut.append(slide)
    plan.tasks = slide_parts(uncut, plan.config)
    plan.stages = {"Cutting": (sum(slide.size for slide in uncut), "bytes")}


def _estimate(grid: Grid) -> dict[str, int]:
    statuses = grid.new_statuses()
    corners = [each for block in grid.blocks() for each in grid.candidates(block, statuses)]
    tried = random.Random(0).sample(corners, min(len(corners), _SAMPLED_TILES))
    tiles = filter(None, (grid.tile(*corner, statuses) for corner in tried))
    sizes = [len(grid.payload(tile)) + OVERHEAD for tile in tiles]
    records = len(sizes) * len(corners) // (len(tried) or 1)
    records = min(records, grid.config.tiles_per_slide or records)
    return {"records": records, "bytes": sum(sizes) * records // (len(sizes) or 1)}


def estimate_tiles(plan: Plan[TilesConfig]) -> Estimate:
    """Opens the local slides to cut, and tries random tiles of a few. It copies one remote one."""
    parent = Parent(plan.destination)
    finished = finished_slides(parent, look_up(plan, parent, local_scratch(plan.destination)))
    uncut = [slide for slide in _usable(plan) if slide.name not in finished]
    remote = [slide for slide in uncut if storage.is_url(slide.path)]
    opened = [slide for slide in uncut if not storage.is_url(slide.path)] + remote[:1]
    sampled, seen, sample = spaced(opened, _SAMPLED_SLIDES), Result(), Counter[str]()
    for each in opened:
        with seen.attempt(each), open_grid(each, plan.config) as grid:
            if each in sampled:
                sample.update(_estimate(grid), slide_bytes=each.size)
    require_splits_after_rejects(plan.inputs, plan.config, plan.result, seen.rejects)

    usable_bytes = sum(slide.size for slide in uncut if slide.name not in seen.rejected)
    records = sample["records"] * usable_bytes // (sample["slide_bytes"] or 1)
    files = len(uncut) - len(seen.rejects)
    if plan.config.tiles_per_slide:
        records = min(records, plan.config.tiles_per_slide * files)
    size = sample["bytes"] * records // (sample["records"] or 1)
    details = cohort_details(plan)
    note = f"Slides to cut: {files:,}. Their tiles are estimated from a sample."
    details = Details(tables=details.tables, notes=[*details.notes, note])
    return Estimate(records, size, 0, seen.rejects, details, files)
