"""Which slides need cutting."""

import glob
import random
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from recordmill import storage
from recordmill.datasets import each_alone
from recordmill.datasets.inputs import (
    blaming,
    glob_files,
    link_notes,
    map_inputs,
    quick_reject,
    some_of,
)
from recordmill.datasets.layout import Destination
from recordmill.datasets.outputs import owners_of, refuse_to_replace
from recordmill.datasets.plan import FileByFile, Forecast, Plan
from recordmill.errors import InputError, RecordmillError, Reject
from recordmill.reading.slideflow import UNFINISHED_SUFFIX, read_slideflow_manifest
from recordmill.schemas.manifest import Details, Receipt
from recordmill.schemas.tiles import TilesConfig
from recordmill.slides.cutting import (
    REVISION,
    Share,
    output_name,
    slideflow_totals,
    tile_receipts,
    tile_settings,
)
from recordmill.slides.grid import Grid
from recordmill.slides.slide import MOST_MPP, SUFFIXES, import_openslide, open_slide
from recordmill.storage import FileInfo

_BYTES_PER_SHARE = 4 << 20
_MOST_SHARES = 64
# Every share of a remote slide copies it, so there are only enough to keep the workers busy.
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


def shares_of(slides: Sequence[FileInfo]) -> list[Share]:
    shares = []
    for slide in slides:
        most = -(-_REMOTE_SHARES // len(slides)) if storage.is_url(slide.path) else _MOST_SHARES
        count = min(-(-slide.size // _BYTES_PER_SHARE), most)
        shares += [Share(slide, number, count) for number in range(count)]
    return shares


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
            "dataset. If they were withdrawn, delete those files and run again."
        )
    if gone := sorted(receipts.keys() - present):
        yield f"Gone from the dataset: {some_of(gone, 10)}."


def plan_tiles(config: TilesConfig) -> Plan[list[Share]]:
    import_openslide()
    slides, rejects, notes = find_slides(config.slides)
    if not slides:
        raise RecordmillError(
            f"There is no slide to cut. Slides end in {', '.join(SUFFIXES)}.", rejects
        )
    inputs, settings = len(slides) + len(rejects), tile_settings(config)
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
            and each_alone.is_current(receipt, settings, slide, output)
            and (receipt.revision == REVISION or _is_unaffected(slide))
        ):
            return receipt
        return quick_reject(slide) or slide

    reviewed = map_inputs(review, slides, is_remote=storage.is_url(config.output_dir))
    to_do = [each for each in reviewed if isinstance(each, FileInfo)]
    current = [each for each in reviewed if isinstance(each, Receipt)]
    rejects += [each for each in reviewed if isinstance(each, Reject)]
    others = {name: receipts[name] for name in receipts.keys() - names}
    is_listed = others.keys() <= present.keys() and slideflow_totals(
        destination, receipts
    ) == read_slideflow_manifest(destination.folder, is_ours=bool(receipts))
    details = Details(notes=[*notes, *_leftover_notes(others, present.keys(), settings)])
    replaced = {
        slide.path: name
        for slide, name in zip(slides, names, strict=True)
        if name in present and name in receipts
    }
    standing = FileByFile(current, len(to_do), (), details, not is_listed, replaced)
    workers = sum(slide.size for slide in to_do) // _BYTES_PER_SHARE
    return Plan(destination, slides, inputs, rejects, shares_of(to_do), workers, standing)


def forecast_tiles(config: TilesConfig, plan: Plan[list[Share]]) -> Forecast:
    """Opens every local slide, and cuts random tiles of a few. Of remote slides it copies one."""
    slides = [share.slide for share in plan.work if not share.number]
    remote = [slide for slide in slides if storage.is_url(slide.path)]
    opened = [slide for slide in slides if not storage.is_url(slide.path)] + remote[:1]
    sampled = set(opened[:: -(-len(opened) // _FORECAST_SLIDES) or 1])
    records = size = 0.0
    rejects, sampled_bytes, usable_bytes = [], 0, sum(slide.size for slide in slides)
    for file in opened:
        try:
            with blaming(file.path), open_slide(file.path) as slide:
                grid = Grid.of(slide, config)
                if file in sampled:
                    count = len(grid.xs) * len(grid.ys)
                    places = random.Random(0).sample(range(count), min(count, _FORECAST_TILES))
                    cut = (
                        grid.tile(grid.xs[at % len(grid.xs)], grid.ys[at // len(grid.xs)])
                        for at in places
                    )
                    sizes = [len(tile.encode()) + 16 for tile in cut if tile]
                    records += len(sizes) * count / len(places)
                    size += sum(sizes) * count / len(places)
                    sampled_bytes += file.size
        except InputError as error:
            rejects.append(error.reject)
            usable_bytes -= file.size
    scale, files = usable_bytes / max(sampled_bytes, 1), len(slides) - len(rejects)
    details = Details(
        notes=[
            f"Slides to cut: {files:,}. Their tiles are estimated from a sample.",
            *(plan.file_by_file.details.notes if plan.file_by_file else ()),
        ]
    )
    return Forecast(round(records * scale), round(size * scale), 0, rejects, details, files)
