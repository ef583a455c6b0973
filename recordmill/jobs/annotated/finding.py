"""From images and `--annotations` to inputs, each with a reference to its annotation."""

import glob
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from recordmill import storage
from recordmill.dataset.parent import Parent
from recordmill.errors import InputError, RecordmillError, Reject, UsageError, as_text, some_of
from recordmill.formats.annotations import label_images
from recordmill.formats.annotations.objects import (
    Annotation,
    Files,
    ListedImage,
    Listing,
    Reference,
)
from recordmill.formats.annotations.recognising import list_annotations
from recordmill.formats.files import is_folder, stat_input
from recordmill.inputs.input import Input
from recordmill.inputs.listing import (
    glob_files,
    link_notes,
    matches_in_any_case,
    quick_reject,
    split_glob,
)
from recordmill.inputs.log import InputLog
from recordmill.inputs.splits.given import layout_gives_splits
from recordmill.jobs.annotated.classes import Classes, number_classes
from recordmill.jobs.annotated.layout import layout_splits
from recordmill.jobs.annotated.matching import ImageNames, Match, split_of_file
from recordmill.jobs.annotated.placing import ImageAnnotation
from recordmill.schemas.pairs import MaskConfig
from recordmill.schemas.splits import SPLIT_FOLDERS
from recordmill.storage import FileInfo

# What VOC and Cellpose keep among the images.
_VOC_MASKS = re.compile(r"(^|/)Segmentation(Class|Object)/")
_CELLPOSE_PICTURES = re.compile(r"_(flows|cp_output|outlines)\.\w+$")

Masked = TypeVar("Masked", bound=MaskConfig)


@dataclass
class Annotated:
    inputs: list[Input]
    files: list[FileInfo]
    """All that decide the output."""
    listing: Listing
    classes: Classes
    layout: dict[str, str] = field(default_factory=dict)
    """Each input's split, if the layout gives them."""
    image_ids: dict[str, int] = field(default_factory=dict)
    """Those that the annotations give."""

    @property
    def settings(self) -> dict[str, Any]:
        """What the layout adds to the job's config."""
        return {"split_by": SPLIT_FOLDERS} if self.layout else {}

    def for_masks(self, config: Masked) -> Masked:
        names = {str(number): name for number, name in self.classes.by_number.items()}
        if config.class_names not in (None, names):
            raise UsageError("The annotations name the classes: use --object_classes for an order.")
        return config.model_copy(update=self.settings | {"class_names": names})


def image_file(each: Input) -> list[FileInfo]:
    """Tells whether two inputs are copies, which their annotations do not."""
    return [each.files[0]]


def images_in(folder: str, suffixes: Collection[str], wanted: str | None, log: InputLog) -> Files:
    tree = storage.walk(folder)
    log.notes += link_notes(tree)
    endings = tuple(each.lower() for each in suffixes)
    return {
        name: file
        for name, file in tree.files.items()
        if name.lower().endswith(endings) and (not wanted or matches_in_any_case(name, wanted))
    }


def _annotation_files(place: str) -> tuple[Files, str]:
    """Returns them by their paths below a folder, and that folder."""
    file = storage.stat(place)
    if file and not place.lower().endswith((".yaml", ".yml")):
        folder, name = storage.split(place)
        return {name: file}, folder
    if file or is_folder(place):
        folder = storage.split(place)[0] if file else place
        return storage.walk(folder).files, folder
    files = list(glob_files(place)) if glob.has_magic(place) else []
    folder = split_glob(place)[0]
    named = {each.path.removeprefix(storage.join(folder, "")): each for each in files}
    return named or {place: stat_input(place)}, folder


def _source(listed: ListedImage) -> str:
    return listed.reference.path


def _match(listed: ListedImage, names: ImageNames) -> Match:
    folder, split = listed.shared_file.rpartition("/")[0], split_of_file(listed.shared_file)
    matches = (
        names.match(f"{folder}/{name}", listed.split.lower() or split) for name in listed.names
    )
    return next((each for each in matches if each.images), Match([]))


def _without_image(listed: ListedImage, rivals: Collection[str], log: InputLog) -> None:
    name = listed.names[0]
    reason, remedy = f"its image {name} is missing.", "Add it, or check where the images are."
    if rivals:
        reason = f"its image {name} may be {' or '.join(sorted(rivals)[:3])}."
        remedy = "Rename them, or put the annotations into folders of the same names."
    key = f"{listed.shared_file}#{name}" if listed.shared_file else f"{name} (annotation)"
    log.reject(as_text(key), Reject(_source(listed), reason, remedy))


def _matched(
    listing: Listing, names: ImageNames, unpicked: ImageNames, log: InputLog
) -> dict[str, ListedImage]:
    """Returns each image's annotation, with a reject in it if it has two."""
    claims = defaultdict(list)
    for listed in listing.images:
        match = _match(listed, names)
        if len(match.images) == 1:
            claims[match.images[0]].append((match.fit, listed))
        elif match.images or not _match(listed, unpicked).images:
            _without_image(listed, match.images, log)
    matched = {}
    for name, own in claims.items():
        best = max(fit for fit, _ in own)
        first, *equals = (listed for fit, listed in own if fit == best)
        if equals:
            reason = f"{name} is annotated twice: here, and in {_source(equals[0])}."
            remedy = "Keep one, or pick files by a glob, such as 'annotations/instances_*.json'."
            first = first._replace(reference=Reject(_source(first), reason, remedy))
        matched[name] = first
        for listed in (listed for fit, listed in own if fit != best):
            _without_image(listed, (), log)
    return matched


def _unlabelled(
    names: list[str], images: Files, listing: Listing, config: Any, log: InputLog
) -> list[str]:
    """Returns those to keep, as images without objects."""
    meaning = config.unlabelled or listing.format.unlabelled
    if names and meaning:
        fate = "kept without objects" if meaning == "empty" else "left out"
        log.notes.append(f"Images without an annotation, {len(names):,} {fate}: {some_of(names)}.")
    if not meaning:
        remedy = "Label it. Or pass --unlabelled empty if it has no objects, or --unlabelled skip."
        for name in names:
            log.reject(as_text(name), Reject(images[name].path, "it has no annotation.", remedy))
    return names if meaning == "empty" else []


def _input(
    name: str, image: FileInfo, listed: ListedImage | None, listing: Listing, classes: Classes
) -> Input:
    listed = listed or ListedImage([name], Reference(Annotation, ""))
    if isinstance(listed.reference, Reject):
        raise InputError.of(listed.reference)
    reject = quick_reject(image)
    if reject:
        raise InputError.of(reject)
    own = {}
    for label in sorted(listed.labels):
        renamed = classes.names[label]
        if renamed and renamed not in classes.numbers:
            reason = f"{name} has the class '{renamed}', which is not among --object_classes."
            raise InputError(_source(listed), reason, "Add it there, or to --drop_classes.")
        own[label] = classes.numbers.get(renamed, 0), renamed
    labelled = ImageAnnotation(listed.reference, own, listing.format.is_upright)
    files = (image, listed.own_file) if listed.own_file else (image,)
    return Input(name, files, row={ImageAnnotation.KEY: labelled})


def _with_layout(
    annotated: Mapping[str, ListedImage | None],
    splits: dict[str, str],
    listing: Listing,
    log: InputLog,
) -> dict[str, ListedImage | None]:
    """Where lists give the splits, they also say what the dataset is."""
    unlisted = sorted(name for name, split in splits.items() if listing.split_lists and not split)
    if unlisted:
        log.notes.append(
            f"Left out, since no split lists them, {len(unlisted):,}: {some_of(unlisted)}."
        )
    return {name: annotated[name] for name in splits.keys() - unlisted}


def find_annotated(
    images: Files,
    folder: str,
    config: Any,
    parent: Parent,
    log: InputLog,
    classes_of: Parent | None = None,
) -> Annotated:
    """`images` are by their paths below `folder`. `classes_of` lends its classes' numbers."""
    try:
        files, root = _annotation_files(config.annotations)
        image_paths = {each.path for each in images.values()}
        listing = list_annotations(files, root, image_paths, config, config.max_pixels)
        labels = {label for each in listing.images for label in each.labels}
        classes = number_classes(labels, listing.numbers, config, classes_of or parent)
    except InputError as error:
        raise RecordmillError("The annotations are not usable.", [error.reject]) from error
    own_files = [each.own_file for each in listing.images if each.own_file]
    taken = {each.path for each in own_files}
    no_image = _CELLPOSE_PICTURES if listing.format == label_images.FORMAT else _VOC_MASKS
    images = {n: e for n, e in images.items() if e.path not in taken and not no_image.search(n)}
    if not images:
        raise RecordmillError(f"{folder} holds no image that the flags ask for. Check the path.")
    log.notes.append(f"The annotations were read as {listing.format.name}.")
    for key, reject in listing.strays:
        log.reject(key, reject)

    # The annotations of images that the flags leave out are no strays.
    is_narrowed = config.image_glob or not getattr(config, "image_dir", None)
    unpicked = storage.walk(folder).files.keys() - images.keys() if is_narrowed else ()
    names = ImageNames(images)
    annotated: dict[str, ListedImage | None] = dict(
        _matched(listing, names, ImageNames(unpicked), log)
    )
    annotated |= dict.fromkeys(images.keys() - annotated.keys())
    found = Annotated([], [*listing.files, *own_files, *images.values()], listing, classes)
    if config.split_folders and not (config.split_by or config.split_column):
        in_two_lists = InputLog()
        splits = layout_splits(annotated, images, listing, names, in_two_lists)
        keeps_unlabelled = (config.unlabelled or listing.format.unlabelled) == "empty"
        own = {split for name, split in splits.items() if annotated[name] or keeps_unlabelled}
        if layout_gives_splits((f"{each}/" for each in own), SPLIT_FOLDERS, parent):
            annotated, found.layout = _with_layout(annotated, splits, listing, log), splits
            for name, reject in zip(in_two_lists.rejected, in_two_lists.rejects, strict=True):
                log.reject(name, reject)
    unlabelled = sorted(name for name, listed in annotated.items() if not listed)
    for name in set(unlabelled).difference(_unlabelled(unlabelled, images, listing, config, log)):
        del annotated[name]
    found.image_ids = {n: e.image_id for n, e in annotated.items() if e and e.image_id is not None}
    for name in sorted(annotated):
        try:
            found.inputs.append(_input(name, images[name], annotated[name], listing, classes))
        except InputError as error:
            log.reject(as_text(name), error.reject)
    listing.images = []
    return found
