"""From two folders to units of work."""

import functools
import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from recordmill import images, storage
from recordmill.datasets.checksums import TRUSTED
from recordmill.datasets.inputs import Input, link_notes, quick_reject, some_of
from recordmill.datasets.layout import Destination, Series
from recordmill.datasets.plan import Forecast, Plan
from recordmill.datasets.units import Unit, series_units
from recordmill.errors import InputError, RecordmillError, Reject
from recordmill.pairs.hints import endings_found, explain_mismatch
from recordmill.pairs.pairing import Naming, Pairing, pair_names
from recordmill.pairs.splits import SPLITS, group_of, ratios, split_names
from recordmill.schemas.example import MAX_RECORD_BYTES
from recordmill.schemas.manifest import Details, Manifest, Row
from recordmill.schemas.pairs import Pair, PairsConfig
from recordmill.storage import FileInfo, Tree
from recordmill.tfrecord.scan import Scanner

# What opening two files costs, in bytes that could be checked meanwhile.
_BYTES_PER_PAIR = 50_000
# Large, since a shard that is one unit needs no joining.
_BYTES_PER_UNIT = 128 << 20
_BYTES_PER_WORKER = 32 << 20
_RECORD_OVERHEAD = 110
_MOST_ORPHANS = 1000


@dataclass(frozen=True)
class Work:
    units: list[Unit]
    details: Details


def _real(folder: str) -> str:
    return folder if storage.is_url(folder) else os.path.realpath(folder).replace(os.sep, "/")


def _pair_files(
    config: PairsConfig, image_files: Mapping[str, FileInfo], mask_files: Mapping[str, FileInfo]
) -> tuple[Pairing, list[Reject], list[str]]:
    naming = Naming(config, _real(config.image_dir), _real(config.mask_dir or config.image_dir))
    pairing = pair_names(image_files, mask_files, naming)
    count = len(pairing.masks) + len(pairing.unmatched) + len(pairing.contested)
    if not count:
        rule = (
            f"matches {config.image_glob}"
            if config.image_glob
            else f"ends in {config.image_suffix}"
        )
        found = (
            f"It holds {endings_found(image_files)}." if image_files else "It is empty or missing."
        )
        raise RecordmillError(
            f"{config.image_dir} has no image that {rule}. {found} Check --image_dir, and "
            "--image_suffix or --image_glob."
        )
    remedy = "Add the mask, or move the image away."
    rejects = [
        Reject(
            some_of([image_files[image].path]),
            f"its mask {some_of([naming.mask_of(image)])} is missing.",
            remedy,
        )
        for image in pairing.unmatched
    ]
    remedy = "Rename one image, or put {dir} in --mask_pattern."
    rejects += [
        Reject(
            some_of([image_files[image].path]),
            f"another image has its mask, {some_of([mask])}, too.",
            remedy,
        )
        for image, mask in pairing.contested.items()
    ]
    notes = []
    if 2 * len(pairing.unmatched) > count:
        hint = some_of([explain_mismatch(pairing.unmatched, mask_files, naming)])
        notes.append(f"{len(pairing.unmatched):,} of {count:,} images have no mask. {hint}")
        if not pairing.masks or (config.max_rejects != "all" and len(rejects) > config.max_rejects):
            raise RecordmillError(notes[0], rejects if pairing.masks else ())
    if pairing.orphans:
        notes.append(f"Masks without an image: {some_of(pairing.orphans)}.")
    if pairing.fallbacks:
        notes.append(
            f"Masks named as their image, with .jpg for --mask_suffix: {pairing.fallbacks:,}."
        )
    if not config.image_glob and (others := _other_images(image_files, pairing, naming)):
        notes.append(
            f"Passed over, as they do not end in {config.image_suffix}: {some_of(others)}. Rename "
            "them, or pick the images with --image_glob."
        )
    return pairing, rejects, notes


def _other_images(names: Mapping[str, FileInfo], pairing: Pairing, naming: Naming) -> list[str]:
    """Returns the image files that would be inputs but for their ending."""
    used = {*pairing.masks, *pairing.unmatched, *pairing.contested}
    masks = {*pairing.masks.values(), *pairing.contested.values(), *pairing.orphans}
    others = [
        name
        for name in names.keys() - used
        if name.lower().endswith(images.SUFFIXES) and naming.as_mask_name(name) not in masks
    ]
    endings, orphans = {posixpath.splitext(name)[1] for name in used}, set(pairing.orphans)

    def is_near(name: str) -> bool:
        stem = posixpath.splitext(name)[0]
        if naming.as_mask_name(name) != naming.mask_of(name) in orphans:
            return True
        is_respelt = any(stem + end not in names and naming.is_image(stem + end) for end in endings)
        return is_respelt and posixpath.dirname(name) in folders

    folders = set(map(posixpath.dirname, used)) if others else set()
    return sorted(filter(is_near, others))


def _split_notes(splits: list[list[str]], config: PairsConfig) -> Iterator[str]:
    for name, members, share in zip(SPLITS, splits, ratios(config), strict=True):
        if share and not members:
            what = "groups" if config.group_by else "pairs"
            yield f"There are too few {what} for a {name} split, so it has no file."


def _cost(pair: Input) -> int:
    return pair.files[0].size + pair.files[1].size + _BYTES_PER_PAIR


def _with_links(tree: Tree, folder: str) -> dict[str, FileInfo]:
    """Several folders of images may share one of masks."""
    return tree.files | {
        (name := link + own[len(target) :]): file._replace(path=storage.join(folder, name))
        for link, target in tree.folder_links.items()
        if not link.startswith(target)
        for own, file in tree.files.items()
        if own.startswith(target)
    }


def _is_unaffected(pairs: Iterable[Input], config: PairsConfig) -> bool:
    """Revision 1 was right for whole bytes of grey or RGB, but for class ids from 16-bit colour."""

    def is_plain(file: FileInfo, is_mask: bool) -> bool:
        picture = images.peek_picture(file.path, config.max_pixels)
        if is_mask and config.class_ids and picture.bits > 8 and picture.bands > 1:
            return False
        if picture.format in ("PNG", "GIF") and picture.suits_tensorflow:
            return not is_mask or picture.model == "palette" or picture.bits >= 8
        return picture.is_plain

    try:
        return all(
            is_plain(pair.files[0], False) and is_plain(pair.files[1], True) for pair in pairs
        )
    except InputError:
        return False


def _splits_in_records(folder: str, manifest: Manifest) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = defaultdict(list)
    for file in manifest.files:
        with storage.open_file(path := storage.join(folder, file.name)) as opened:
            for _, frames in Scanner(path, opened, TRUSTED):
                names = (Pair.decode(payload).image_filename for payload in frames.payloads())
                splits[file.name.partition("-")[0]] += names
    return splits


def plan_pairs(config: PairsConfig) -> Plan[Work]:
    mask_dir = config.mask_dir or config.image_dir
    tree = storage.walk(config.image_dir)
    image_files = tree.files
    mask_files = _with_links(
        tree if mask_dir == config.image_dir else storage.walk(mask_dir), mask_dir
    )
    pairing, rejects, notes = _pair_files(config, image_files, mask_files)
    inputs = len(pairing.masks) + len(rejects)
    files = [image_files[image] for image in (*pairing.unmatched, *pairing.contested)]
    files += [mask_files[mask] for mask in pairing.orphans]
    usable = {}
    for name, mask_name in pairing.masks.items():
        files += (image := image_files[name]), (mask := mask_files[mask_name])
        room = MAX_RECORD_BYTES - image.size
        if reject := quick_reject(image, MAX_RECORD_BYTES) or quick_reject(mask, room):
            rejects.append(reject)
        elif config.group_by and group_of(name, config.group_by) is None:
            reason = f"--group_by finds nothing in '{name}'."
            rejects.append(Reject(image.path, reason, "Widen the expression, or rename the file."))
        else:
            usable[name] = Input(name, (image, mask))

    splits = split_names(list(usable), config) if usable else [[] for _ in SPLITS]
    notes += [*_split_notes(splits, config), *link_notes(tree)]
    series: list[Series] = []
    units: list[Unit] = []
    total = sum(map(_cost, usable.values()))
    for split, members in zip(SPLITS, splits, strict=True):
        if members:
            shards = 1 if config.shards == "auto" else config.shards
            items = [usable[name] for name in members]
            units += series_units(
                len(series), items, shards, _cost, min(_BYTES_PER_UNIT, total / 32)
            )
            series.append(Series(split, shards=config.shards))
    globs = tuple(f"{split}-*" for split in SPLITS)
    pattern = ", ".join(f"{each.stem}-*" for each in series)
    orphans: list[Row] = [
        {"mask without an image": some_of([name])} for name in pairing.orphans[:_MOST_ORPHANS]
    ]
    work = Work(
        units, Details(tables={"orphans": orphans} if len(orphans) > 3 else {}, notes=notes)
    )
    destination = Destination(config.output_dir, config.job, tuple(series), globs, pattern)
    return Plan(
        destination,
        files,
        inputs,
        rejects,
        work,
        total // _BYTES_PER_WORKER,
        workers=config.threads,
        splits=dict(zip(SPLITS, splits, strict=True)),
        revision=2,
        is_unaffected=lambda _: _is_unaffected(usable.values(), config),
        splits_in_records=functools.partial(_splits_in_records, config.output_dir),
    )


def forecast_pairs(config: PairsConfig, plan: Plan[Work]) -> Forecast:
    """Takes each file at its present size. Files are decoded only by a run."""
    counts, size = [0] * len(plan.destination.series), 0
    for unit in plan.work.units:
        counts[unit.series] += len(unit.inputs)
        size += sum(
            _cost(each) - _BYTES_PER_PAIR + 2 * len(each.name) + _RECORD_OVERHEAD
            for each in unit.inputs
        )
    rows: list[Row] = [
        {"split": series.stem, "pairs": count}
        for series, count in zip(plan.destination.series, counts, strict=True)
    ]
    details = plan.work.details
    details = Details(tables=details.tables | {"splits": rows}, notes=details.notes)
    return Forecast(sum(counts), size, 0, details=details)
