"""The splits that the layout of an annotated dataset gives."""

from collections import defaultdict
from collections.abc import Mapping

from recordmill.errors import Reject
from recordmill.formats.annotations.objects import ListedImage, Listing
from recordmill.inputs.log import InputLog
from recordmill.inputs.splits.given import split_named
from recordmill.jobs.annotated.matching import (
    ImageNames,
    split_in_path,
    split_of_file,
    split_of_folder,
)
from recordmill.storage import FileInfo


def _in_lists(listing: Listing, names: ImageNames) -> dict[str, set[str]]:
    splits = defaultdict(set)
    for split, listed in listing.split_lists.items():
        for path in listed:
            for name in names.match(path, split).images:
                splits[name].add(split)
    return splits


def _of_folder(image: FileInfo, listing: Listing) -> str:
    """The path that ends nearest to the image decides, then the longest, and then the first.

    A folder far above the dataset may well be called train.
    """
    best, best_fit = "", (0, 0)
    for split, endings in listing.split_folders.items():
        for ending in endings:
            start = image.path.rfind(f"/{ending}/")
            fit = start + len(ending), len(ending)
            if start >= 0 and fit > best_fit:
                best, best_fit = split, fit
    return best


def _stated(listed: ListedImage | None) -> str:
    if not listed:
        return ""
    if listed.split:
        return split_of_folder(listed.split) or split_named(listed.split) or ""
    return split_of_file(listed.shared_file) or split_in_path(listed.names[0])


def layout_splits(
    annotated: Mapping[str, ListedImage | None],
    images: Mapping[str, FileInfo],
    listing: Listing,
    names: ImageNames,
    log: InputLog,
) -> dict[str, str]:
    """Returns each image's split, or "". One that two lists name is a reject, and is left out."""
    in_lists, splits = _in_lists(listing, names), {}
    for name, listed in annotated.items():
        own = sorted(in_lists.get(name, ()))
        if len(own) > 1:
            reason = f"the lists of {' and '.join(own)} both name it."
            remedy = "Take it out of one, or pass --no-split_folders."
            log.reject(name, Reject(images[name].path, reason, remedy))
        elif own:
            splits[name] = own[0]
        else:
            splits[name] = (
                _of_folder(images[name], listing) or _stated(listed) or split_in_path(name)
            )
    return splits
