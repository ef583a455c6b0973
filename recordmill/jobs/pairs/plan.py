"""From two folders to units of work."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Literal

from recordmill.dataset.checksums import TRUSTED
from recordmill.dataset.layout import Destination, Series
from recordmill.engine.books import Tally
from recordmill.engine.history import History
from recordmill.engine.inputs import link_notes, quick_reject
from recordmill.engine.job import Findings
from recordmill.engine.plan import Forecast, Plan
from recordmill.engine.samples import refuse_kept, table_files, with_samples
from recordmill.engine.splits import (
    input_cost,
    split_destination,
    split_details,
    split_inputs,
    split_units,
)
from recordmill.engine.units import Input
from recordmill.errors import RecordmillError, Reject, as_text, some_of
from recordmill.formats import arrays, storage
from recordmill.formats.storage import FileInfo, Tree
from recordmill.formats.suffixes import one_spelling
from recordmill.formats.tfrecord.scan import Scanner
from recordmill.jobs.pairs.channels import Channels, common_channels
from recordmill.jobs.pairs.convert import TOO_LARGE
from recordmill.jobs.pairs.hints import endings_found, explain_mismatch
from recordmill.jobs.pairs.pairing import NameFlags, Naming, Pairing, pair_names
from recordmill.schemas.example import MAX_RECORD_BYTES
from recordmill.schemas.manifest import Manifest
from recordmill.schemas.pairs import Pair, PairsConfig

_BYTES_PER_WORKER = 32 << 20
_RECORD_OVERHEAD = 110
_MOST_ORPHANS = 1000


def _real(folder: str) -> str:
    return folder if storage.is_url(folder) else os.path.realpath(folder).replace(os.sep, "/")


def naming_of(flags: NameFlags) -> Naming:
    return Naming(flags, _real(flags.image_dir), _real(flags.mask_dir or flags.image_dir))


def pair_files(
    flags: NameFlags,
    image_files: Mapping[str, FileInfo],
    mask_files: Mapping[str, FileInfo],
    max_rejects: int | Literal["all"],
    tally: Tally,
) -> Pairing:
    naming = naming_of(flags)
    pairing = pair_names(image_files, mask_files, naming)
    count = len(pairing.masks) + len(pairing.rejected)
    if not count:
        rule = (
            f"matches {flags.image_glob}" if flags.image_glob else f"ends in {flags.image_suffix}"
        )
        found = (
            f"It holds {endings_found(image_files)}." if image_files else "It is empty or missing."
        )
        raise RecordmillError(
            f"{flags.image_dir} has no image that {rule}. {found} Check --image_dir, and "
            "--image_suffix or --image_glob."
        )
    rejects = []
    for image in pairing.unmatched:
        reason = f"its mask {naming.mask_of(image)} is missing."
        rejects.append(
            Reject(image_files[image].path, reason, "Add the mask, or move the image away.")
        )
    for image, mask in pairing.contested.items():
        reason = f"another image has its mask, {mask}, too."
        remedy = "Rename one image, or put {dir} in --mask_pattern."
        rejects.append(Reject(image_files[image].path, reason, remedy))
    for image, masks in pairing.ambiguous.items():
        reason = f"each of {some_of(masks)} could be its mask."
        rejects.append(Reject(image_files[image].path, reason, "Keep one, and move the rest away."))
    notes = []
    if 2 * len(pairing.unmatched) > count:
        hint = some_of([explain_mismatch(pairing.unmatched, mask_files, naming)])
        notes.append(f"{len(pairing.unmatched):,} of {count:,} images have no mask. {hint}")
        if not pairing.masks or (max_rejects != "all" and len(rejects) > max_rejects):
            raise RecordmillError(notes[0], rejects if pairing.masks else ())
    if pairing.orphans:
        notes.append(f"Masks without an image: {some_of(pairing.orphans)}.")
    tally.rejected += map(as_text, pairing.rejected)
    passed_over = []
    orphans = {one_spelling(name.lower()) for name in pairing.orphans}
    for name in [] if flags.image_glob else _other_images(image_files, pairing, naming, orphans):
        if _has_a_spare_mask(name, naming, orphans):
            reason = f"it has a mask, but does not end in {flags.image_suffix}."
            remedy = (
                "Say with --image_glob which files are the images, or convert or move this one."
            )
            rejects.append(Reject(image_files[name].path, reason, remedy))
            tally.rejected.append(as_text(name))
        else:
            passed_over.append(name)
    if passed_over:
        notes.append(
            f"Passed over, as they do not end in {flags.image_suffix} and have no mask: "
            f"{some_of(passed_over)}."
        )
    tally.rejects += rejects
    tally.notes += notes
    return pairing


def _has_a_spare_mask(name: str, naming: Naming, orphans: Set[str]) -> bool:
    mask = naming.mask_of(name)
    return mask != naming.as_mask_name(name) and one_spelling(mask.lower()) in orphans


def _other_images(
    names: Mapping[str, FileInfo], pairing: Pairing, naming: Naming, orphans: Set[str]
) -> list[str]:
    """Returns the image files that would be inputs but for their ending."""
    masks = {*pairing.masks.values(), *pairing.contested.values(), *pairing.orphans}
    masks.update(*pairing.ambiguous.values())
    rejected = set(pairing.rejected)
    others = [
        name
        for name in names
        if name not in pairing.masks
        and name not in rejected
        and name.lower().endswith(arrays.SUFFIXES)
        and naming.as_mask_name(name) not in masks
    ]
    used = [*pairing.masks, *rejected] if others else []
    endings = {posixpath.splitext(name)[1] for name in used}
    folders = set(map(posixpath.dirname, used))

    def is_near(name: str) -> bool:
        if _has_a_spare_mask(name, naming, orphans):
            return True
        stem = posixpath.splitext(name)[0]
        is_respelt = any(stem + end not in names and naming.is_image(stem + end) for end in endings)
        return is_respelt and posixpath.dirname(name) in folders

    return sorted(filter(is_near, others))


def with_links(tree: Tree, folder: str) -> dict[str, FileInfo]:
    """Several folders of images may share one of masks."""
    linked = {
        (name := link + own[len(target) :]): file._replace(path=storage.join(folder, name))
        for link, target in tree.folder_links.items()
        if not link.startswith(target)
        for own, file in tree.files.items()
        if own.startswith(target)
    }
    return tree.files | linked if linked else tree.files


def splits_in_records(destination: Destination, manifest: Manifest) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = defaultdict(list)
    for file in manifest.files:
        with storage.open_file(path := destination.path(file.name)) as opened:
            for _, frames in Scanner(path, opened, TRUSTED):
                names = (Pair.decode(payload).image_filename for payload in frames.payloads())
                splits[file.name.partition("-")[0]] += names
    return splits


def _listed(config: PairsConfig) -> tuple[list[Input], list[FileInfo], Tally]:
    mask_dir = config.mask_dir or config.image_dir
    tree = storage.walk(config.image_dir)
    image_files = tree.files
    mask_files = with_links(
        tree if mask_dir == config.image_dir else storage.walk(mask_dir), mask_dir
    )
    flags = NameFlags(*(getattr(config, name) for name in NameFlags._fields))
    pairing = pair_files(flags, image_files, mask_files, config.max_rejects, tally := Tally())
    files = [image_files[image] for image in pairing.rejected]
    files += [mask_files[mask] for mask in pairing.orphans]
    pairs = []
    tally.notes += link_notes(tree)
    # Taking them out frees their names as the inputs are made. No two images share a mask here.
    while pairing.masks:
        name, mask_name = pairing.masks.popitem()
        files += (image := image_files[name]), (mask := mask_files.pop(mask_name))
        room = MAX_RECORD_BYTES - image.size
        if reject := quick_reject(image, MAX_RECORD_BYTES) or quick_reject(mask, room):
            is_large = image.size + mask.size > MAX_RECORD_BYTES
            tally.reject(as_text(name), replace(reject, remedy=TOO_LARGE) if is_large else reject)
        else:
            pairs.append(Input(name, (image, mask)))
    pairs.reverse()
    if len(pairing.orphans) > 3:
        tally.tables["orphans"] = [
            {"mask without an image": some_of([name])} for name in pairing.orphans[:_MOST_ORPHANS]
        ]
    return pairs, files, tally


def find_pairs(config: PairsConfig) -> Plan[PairsConfig]:
    pairs, files, tally = _listed(config)
    history = History(split_destination(config.output_dir, config, ()), splits_in_records)
    refuse_kept(config, Pair._fields)
    files += table_files(config)
    pairs, classes, _ = with_samples(pairs, config.image_dir, config, history, tally)
    pairs = split_inputs(pairs, config, history, tally, "pairs")
    count = len(pairs) + len(tally.rejects)
    splits = dict.fromkeys(each.split for each in pairs)
    series = [Series(split, shards=config.shards) for split in splits]
    destination = split_destination(config.output_dir, config, series)
    workers = sum(map(input_cost, pairs)) // _BYTES_PER_WORKER
    return Plan(config, destination, files, pairs, count, tally, workers=workers, classes=classes)


def arrange_pairs(plan: Plan[PairsConfig], findings: Findings) -> None:
    """The forecast takes each file at its present size. Files are decoded only by a run."""
    plan.context = channels = common_channels(findings)
    if channels != Channels():
        # Which file it was that lacks alpha changes no record.
        any_file = "*" if channels.image_without_alpha else ""
        plan.conditions = str(channels._replace(image_without_alpha=any_file))
    plan.units = split_units(plan)
    size = sum(each.size + 2 * len(each.name) + _RECORD_OVERHEAD for each in plan.inputs)
    size += sum(len(each.extra) for each in plan.inputs)
    details = split_details(plan, plan.inputs, "pairs")
    plan.forecast = Forecast(len(plan.inputs), size, details=details)
