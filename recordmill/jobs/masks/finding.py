"""Pairing listed files, with a reject for each image that has no mask of its own."""

import os
import posixpath
from collections.abc import Mapping, Set
from typing import Literal

from recordmill import storage
from recordmill.engine.result import Result
from recordmill.errors import RecordmillError, Reject, as_text, some_of
from recordmill.formats import arrays
from recordmill.formats.suffixes import one_spelling
from recordmill.jobs.masks.hints import endings_found, explain_mismatch
from recordmill.jobs.masks.pairing import NameFlags, Naming, Pairing, pair_names
from recordmill.storage import FileInfo, Tree


def _real(folder: str) -> str:
    return folder if storage.is_url(folder) else os.path.realpath(folder).replace(os.sep, "/")


def naming_of(flags: NameFlags) -> Naming:
    return Naming(flags, _real(flags.image_dir), _real(flags.mask_dir or flags.image_dir))


def pair_files(
    flags: NameFlags,
    image_files: Mapping[str, FileInfo],
    mask_files: Mapping[str, FileInfo],
    max_rejects: int | Literal["all"],
    result: Result,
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
    result.rejected += map(as_text, pairing.rejected)
    passed_over = []
    orphans = {one_spelling(name.lower()) for name in pairing.orphans}
    for name in [] if flags.image_glob else _other_images(image_files, pairing, naming, orphans):
        if _has_a_spare_mask(name, naming, orphans):
            reason = f"it has a mask, but does not end in {flags.image_suffix}."
            remedy = (
                "Say with --image_glob which files are the images, or convert or move this one."
            )
            rejects.append(Reject(image_files[name].path, reason, remedy))
            result.rejected.append(as_text(name))
        else:
            passed_over.append(name)
    if passed_over:
        notes.append(
            f"Passed over, as they do not end in {flags.image_suffix} and have no mask: "
            f"{some_of(passed_over)}."
        )
    result.rejects += rejects
    result.notes += notes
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
