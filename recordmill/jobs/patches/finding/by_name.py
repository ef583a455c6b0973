"""The sources in a folder whose images, channels and masks belong together by their names."""

import re
from collections.abc import Iterator, Mapping

from recordmill import storage
from recordmill.engine.result import Result
from recordmill.errors import InputError, RecordmillError, Reject, as_text, some_of
from recordmill.formats import arrays
from recordmill.formats.files import folder_info, is_folder
from recordmill.formats.suffixes import one_spelling
from recordmill.jobs.masks.finding import naming_of, pair_files, with_links
from recordmill.jobs.masks.hints import endings_found
from recordmill.jobs.masks.pairing import NameFlags, Naming
from recordmill.jobs.patches.finding.folders import Files, folders_above, with_stores
from recordmill.jobs.patches.finding.inputs import Found, source_input
from recordmill.schemas.patches import PatchesConfig
from recordmill.schemas.volumes import Volume
from recordmill.storage import FileInfo, Tree

_FITS_NO_NAME = "\0"


def _folded(name: str) -> str:
    """Returns a name as it is compared: in lower case, and with one spelling of its suffix."""
    return one_spelling(name.lower())


def _with_suffix(name: str, own: str, other: str) -> str:
    return one_spelling(name)[: -len(one_spelling(own))] + other


def ending_of(name: str) -> str:
    return max(filter(name.lower().endswith, arrays.SUFFIXES), key=len, default="")


def image_names(entries: Files, config: PatchesConfig) -> list[str]:
    """Returns those that the flags do not take for masks, whatever their endings."""
    naming = naming_of(_name_flags(config, ""))
    names = [name for name in entries if naming.is_image(name)]
    if config.has_mask_files and (config.mask_suffix or config.mask_pattern):
        in_place = ((name, naming.as_mask_name(name)) for name in names)
        return [name for name, own in in_place if not (own and naming.looks_like_a_mask(own))]
    return names


def _image_suffix(entries: Files, config: PatchesConfig) -> str:
    given = config.image_suffix or next(iter(config.channel_suffixes), "")
    if given:
        return given
    naming = naming_of(_name_flags(config, ""))
    names = image_names(entries, config) or list(filter(naming.is_image, entries))
    endings = {one_spelling(ending_of(name)) for name in names} - {""}
    if len(endings) == 1:
        return endings.pop()
    # The fields of a plate have no ending.
    are_folders = bool(names) and all(is_folder(entries[name].path) for name in names)
    if config.image_glob or (are_folders and not endings):
        return ""
    held = endings_found(entries) if entries else "nothing"
    raise RecordmillError(
        f"{config.image_dir} holds {held}. Say which are the images, with --image_suffix or "
        "--image_glob. For one volume, such as a store or a folder of slices, give --image."
    )


def _name_flags(config: PatchesConfig, suffix: str) -> NameFlags:
    return NameFlags(
        image_dir=str(config.image_dir),
        image_suffix=suffix,
        image_glob=config.image_glob,
        mask_dir=config.mask_dir,
        mask_suffix=(config.mask_suffix or ending_of(suffix) or suffix)
        if config.has_mask_files
        else _FITS_NO_NAME,
        mask_pattern=config.mask_pattern,
    )


def _mask_entries(images: Files, all_files: Files, naming: Naming, config: PatchesConfig) -> Files:
    """A mask may be a folder of any name, such as the labels within an image's own store."""
    root = config.mask_dir or str(config.image_dir)
    files = with_links(storage.walk(root), root) if root != config.image_dir else all_files
    entries = with_stores(root, files, None) if root != config.image_dir else dict(images)
    sought = {naming.mask_of(name) for name in images if naming.is_image(name)} - entries.keys()
    folders = {name: info for name in sought if (info := folder_info(storage.join(root, name)))}
    own = {
        name: file
        for name, file in entries.items()
        if folders.keys().isdisjoint(folders_above(name))
    }
    return own | folders


def _paired(
    files: Files, entries: Files, flags: NameFlags, config: PatchesConfig, result: Result
) -> tuple[Mapping[str, FileInfo | None], list[FileInfo]]:
    """Returns each image's mask, and the masks without an image."""
    naming = naming_of(flags)
    if not config.has_mask_files:
        names = sorted(filter(naming.is_image, entries))
        if not names:
            raise RecordmillError(
                f"{config.image_dir} holds {endings_found(entries) or 'nothing'}, and no image "
                "that the flags ask for. Check --image_dir, and --image_suffix or --image_glob."
            )
        others = [name for name in entries.keys() - names if ending_of(name)]
        if others and not (config.image_glob or config.channel_suffixes):
            result.notes.append(f"Passed over, by their endings: {some_of(sorted(others))}.")
        return dict.fromkeys(names), []
    masks = _mask_entries(entries, files, naming, config)
    further = tuple(_folded(each) for each in config.channel_suffixes[1:])
    firsts = {name: file for name, file in entries.items() if not _folded(name).endswith(further)}
    try:
        pairing = pair_files(flags, firsts, masks, config.max_rejects, result)
    except RecordmillError as error:
        # As nnU-Net names them. The usual hint would pair one channel and pass over the others.
        endings = {found[0] for name in entries if (found := re.search(r"_00\d\d\.[a-z.]+$", name))}
        if config.channel_suffixes or not min(endings, default="").startswith("_0000"):
            raise
        raise RecordmillError(
            f"The images in {config.image_dir} have no masks of their names. If each file is a "
            f"channel, pass --channel_suffixes {','.join(sorted(endings))}"
        ) from error
    orphans = [masks[mask] for mask in pairing.orphans]
    return {name: masks[mask] for name, mask in pairing.masks.items()}, orphans


def _channel_files(
    name: str, entries: Files, folded: Mapping[str, str], config: PatchesConfig
) -> list[FileInfo]:
    first, *others = config.channel_suffixes or [""]
    files = [entries[name]]
    for other in (_with_suffix(name, first, suffix) for suffix in others):
        file = entries.get(other) or entries.get(folded.get(_folded(other), ""))
        if not file:
            remedy = "Add it, or move the other channels away."
            raise InputError(files[0].path, f"its channel {other} is missing.", remedy)
        files.append(file)
    return files


def _lone_channels(
    entries: Files, folded: Mapping[str, str], config: PatchesConfig
) -> Iterator[tuple[str, Reject]]:
    first, *others = config.channel_suffixes or [""]
    for name, file in sorted(entries.items()):
        for suffix in (each for each in others if _folded(name).endswith(_folded(each))):
            wanted = _with_suffix(name, suffix, first)
            if _folded(wanted) not in folded:
                remedy = "Add it, or move the other channels away."
                yield wanted, Reject(file.path, f"its channel {wanted} is missing.", remedy)


def find_by_name(tree: Tree, entries: Files, config: PatchesConfig, result: Result) -> Found:
    root = str(config.image_dir)
    flags = _name_flags(config, _image_suffix(entries, config))
    masks, orphans = _paired(with_links(tree, root), entries, flags, config, result)
    folded = {_folded(name): name for name in entries} if config.channel_suffixes else {}
    for name, reject in dict(_lone_channels(entries, folded, config)).items():
        result.reject(name, reject)
    sources = []
    for name, mask_file in masks.items():
        try:
            files = _channel_files(name, entries, folded, config)
            images = [Volume(path=each.path, dataset=config.image_dataset or "") for each in files]
            mask_file = mask_file or (files[0] if config.mask_dataset else None)
            mask = (
                Volume(path=mask_file.path, dataset=config.mask_dataset or "")
                if mask_file
                else None
            )
            listed = {each.path: each for each in filter(None, [*files, mask_file])}
            sources.append(source_input(name, images, mask, listed))
        except InputError as error:
            result.reject(as_text(name), error.reject)
    return Found(config, sources, orphans)
