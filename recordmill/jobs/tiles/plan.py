"""Which slides need cutting."""

import glob
import random
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from recordmill.engine.books import Tally
from recordmill.engine.inputs import glob_files, link_notes, map_inputs, quick_reject
from recordmill.engine.job import Findings
from recordmill.engine.layout import Destination
from recordmill.engine.outputs import owners_of, refuse_to_replace
from recordmill.engine.plan import FileByFile, Forecast, Plan
from recordmill.engine.published import is_current
from recordmill.engine.units import Input, Unit, spaced
from recordmill.errors import InputError, RecordmillError, Reject, some_of
from recordmill.formats import storage
from recordmill.formats.slide import MOST_MPP, SUFFIXES, import_openslide, open_slide
from recordmill.formats.slideflow import UNFINISHED_SUFFIX, read_slideflow_manifest
from recordmill.formats.storage import FileInfo
from recordmill.jobs.tiles.cutting import Share
from recordmill.jobs.tiles.grid import Grid
from recordmill.jobs.tiles.publishing import (
    output_name,
    slideflow_totals,
    tile_receipts,
    tile_settings,
)
from recordmill.schemas.manifest import Details, Receipt
from recordmill.schemas.tiles import TilesConfig

REVISION = 2
_BYTES_PER_SHARE = 4 << 20
_MOST_SHARES = 64
# A worker copies a remote slide to cut a share, so there are only enough to keep the workers busy.
_REMOTE_SHARES = 16
_FORECAST_SLIDES = 5
_FORECAST_TILES = 150
_OURS = (".tfrecords", ".index.npz", "manifest.json", "_MASK.png")


def find_slides(paths: Iterable[str]) -> tuple[list[FileInfo], list[Reject], list[str]]:
    """Returns the slides, the paths at which there are none, and notes on what is passed over."""
    slides, missing, others, notes = set(), [], [], []
    for path in paths:
        if file := storage.stat(path):
            slides.add(file)
            continue
        notes += link_notes(tree := storage.walk(path))
        files = list(tree.files.values()) or (
            list(glob_files(path)) if glob.has_magic(path) else []
        )
        found = {file for file in files if file.path.lower().endswith(SUFFIXES)}
        others += [
            storage.split(file.path)[1]
            for file in files
            if file not in found and not file.path.endswith(_OURS)
        ]
        slides |= found
        if not found:
            missing.append(Reject(path, "no slide is there.", "Check the path."))
    notes += [f"Passed over, since they are not slides: {some_of(sorted(others))}."] * bool(others)
    _check_stems(sorted(slides))
    return sorted(slides), missing, notes


def _check_stems(slides: Iterable[FileInfo]) -> None:
    first_with: dict[str, str] = {}
    for slide in slides:
        if (other := first_with.setdefault(output_name(slide.path), slide.path)) != slide.path:
            raise RecordmillError(
                f"{other} and {slide.path} would both write {output_name(other)}. Rename one. "
                "Nothing was written."
            )


def shares_of(slides: Sequence[Input]) -> Iterator[Unit]:
    for slide in slides:
        most = -(-_REMOTE_SHARES // len(slides)) if storage.is_url(slide.path) else _MOST_SHARES
        count = min(-(-slide.size // _BYTES_PER_SHARE), most)
        for number in range(count):
            yield Unit([slide], part=Share(number, count), size=(slide.size + number) // count)


def _is_unaffected(slide: FileInfo) -> bool:
    """Revision 1 believed any scale under 50 microns, and took any TIFF for 8-bit RGB."""
    if storage.is_url(slide.path) and not slide.path.lower().endswith((".tif", ".tiff")):
        return True
    try:
        with open_slide(slide.path) as opened:
            return not opened.doubt or (opened.mpp or 0) >= MOST_MPP
    except InputError:
        return False


def _leftover_notes(
    receipts: dict[str, Receipt], present: Collection[str], settings: dict[str, Any]
) -> Iterator[str]:
    """`receipts` are those of slides that this run is not given."""
    kept = sorted(name for name in receipts if name in present)
    if unlike := [name for name in kept if receipts[name].config != settings]:
        yield f"The folder also holds tiles that were cut with other settings: {some_of(unlike)}."
    if kept:
        yield (
            f"The slides of {some_of(kept, 10)} are not among the inputs, but their "
            "tiles stay in the "
            "dataset. If they were withdrawn, pass --prune."
        )
    if gone := sorted(receipts.keys() - present):
        yield f"Gone from the dataset: {some_of(gone, 10)}."


def find_uncut(config: TilesConfig) -> Plan[TilesConfig]:
    import_openslide()
    slides, rejects, notes = find_slides(config.slides)
    if not slides:
        raise RecordmillError(
            f"There is no slide to cut. Slides end in {', '.join(SUFFIXES)}.", rejects
        )
    count, settings = len(slides) + len(rejects), tile_settings(config)
    destination = Destination(config.output_dir, config.job, (), (), "*.tfrecords")
    present = {storage.split(file.path)[1]: file for file in storage.list_files(config.output_dir)}
    receipts, names = tile_receipts(destination), [output_name(slide.path) for slide in slides]
    strangers = [present[name].path for name in names if name in present and name not in receipts]
    for path, owner in owners_of(strangers).items():
        if owner.document:
            raise refuse_to_replace(path, owner)

    def review(slide: FileInfo) -> FileInfo | Receipt | Reject:
        output, receipt = present.get(name := output_name(slide.path)), receipts.get(name)
        if output and not receipt and not config.overwrite:
            reason = (
                f"{output.path} is there, and no readable receipt says that recordmill wrote it."
            )
            return Reject(slide.path, reason, "Pass --overwrite to replace it.")
        if (
            output
            and receipt
            and not config.force
            and name.removesuffix(".tfrecords") + UNFINISHED_SUFFIX not in present
            and is_current(receipt, settings, slide, output)
            and (receipt.revision == REVISION or _is_unaffected(slide))
        ):
            return receipt
        return quick_reject(slide) or slide

    tally, inputs = Tally(rejects=rejects, notes=notes), list[Input]()
    reviewed = map_inputs(review, slides, is_remote=storage.is_url(config.output_dir))
    for slide, name, found in zip(slides, names, reviewed, strict=True):
        if isinstance(found, Receipt):
            tally.receipts[slide.path] = found
        elif isinstance(found, Reject):
            tally.rejects.append(found)
        else:
            inputs.append(Input(name, (slide,), len(inputs)))
    others = {name: receipts[name] for name in receipts.keys() - names}
    is_listed = others.keys() <= present.keys() and slideflow_totals(
        destination, receipts
    ) == read_slideflow_manifest(destination.folder, is_ours=bool(receipts))
    gone = [destination.path(name) for name in sorted(others) if name in present]
    # A path without any slide may be a disk that is not mounted.
    prunes = config.prune and gone and count == len(slides)
    if prunes:
        tally.notes.append(f"Removed, since their slides are gone: {some_of(sorted(others), 10)}.")
    else:
        tally.notes += _leftover_notes(others, present.keys(), settings)
    replaced = {
        slide.path: name
        for slide, name in zip(slides, names, strict=True)
        if name in present and name in receipts
    }
    plan = Plan(config, destination, slides, inputs, count, tally)
    plan.workers = sum(slide.size for slide in inputs) // _BYTES_PER_SHARE
    plan.file_by_file = FileByFile((), not is_listed or bool(prunes), replaced, gone)
    plan.for_review = gone if prunes else ()
    return plan


def arrange_slides(plan: Plan[TilesConfig], _: Findings) -> None:
    plan.units = shares_of(plan.inputs)
    plan.stages = {"Cutting": (sum(slide.size for slide in plan.inputs), "bytes")}


def forecast_tiles(plan: Plan[TilesConfig]) -> Forecast:
    """Opens every local slide, and cuts random tiles of a few. Of remote slides it copies one."""
    remote = [slide for slide in plan.inputs if storage.is_url(slide.path)]
    opened = [slide for slide in plan.inputs if not storage.is_url(slide.path)] + remote[:1]
    sampled, seen = spaced(opened, _FORECAST_SLIDES), Tally()
    for each in opened:
        with seen.attempt(each) as own, open_slide(each.path) as slide:
            grid, own.counts["usable"] = Grid.of(slide, plan.config), each.size
            if each in sampled:
                count, across = len(grid.xs) * len(grid.ys), len(grid.xs)
                places = random.Random(0).sample(range(count), min(count, _FORECAST_TILES))
                cut = (grid.tile(grid.xs[at % across], grid.ys[at // across]) for at in places)
                sizes = [len(tile.encode()) + 16 for tile in cut if tile]
                own.counts["records"] = len(sizes) * count // len(places)
                own.counts.update(bytes=sum(sizes) * count // len(places), sampled=each.size)
    usable = seen.counts["usable"] + sum(slide.size for slide in remote[1:])
    records, size = (
        seen.counts[key] * usable // (seen.counts["sampled"] or 1) for key in ("records", "bytes")
    )
    files = len(plan.inputs) - len(seen.rejects)
    details = Details(notes=[f"Slides to cut: {files:,}. Their tiles are estimated from a sample."])
    return Forecast(records, size, 0, seen.rejects, details, files)
