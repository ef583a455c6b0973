"""From the flags to sources: each an image in one or more files, and perhaps its mask."""

import re

from recordmill import storage
from recordmill.engine.result import Result
from recordmill.errors import InputError, RecordmillError, UsageError
from recordmill.formats import images
from recordmill.formats.arrays import itk_files
from recordmill.formats.arrays.dicom.headers import SUFFIXES as DICOM_SUFFIXES
from recordmill.formats.arrays.dicom.series import has_dicom
from recordmill.formats.arrays.stores import node_at
from recordmill.inputs.listing import link_notes
from recordmill.jobs.patches.finding import decathlon
from recordmill.jobs.patches.finding.by_name import ending_of, find_by_name, image_names
from recordmill.jobs.patches.finding.folders import Files, with_stores
from recordmill.jobs.patches.finding.inputs import Found, source_input
from recordmill.jobs.patches.finding.outlined import find_outlined
from recordmill.jobs.patches.finding.scans import chosen_series, find_scans, is_in_the_glob
from recordmill.schemas.patches import PatchesConfig
from recordmill.schemas.volumes import Volume

_NAMED_AS_A_MASK = re.compile("seg|mask|label", re.IGNORECASE)


def _with_dataset(volume: Volume, dataset: str | None) -> Volume:
    return Volume(path=volume.path, dataset=volume.dataset or dataset or "")


def _only_source(config: PatchesConfig) -> Found:
    given = [_with_dataset(each, config.image_dataset) for each in config.image]
    mask = config.mask or (Volume(path=given[0].path) if config.mask_dataset else None)
    mask = mask and _with_dataset(mask, config.mask_dataset)
    name, series = storage.split(given[0].path)[1], [chosen_series(e, config) for e in given]
    if series[0]:
        name = series[0].name
        if not mask and series[0].mask and config.masks is not False:
            mask, config = series[0].mask, config.model_copy(update={"masks": True})
    volumes = [own.image if own else each for own, each in zip(series, given, strict=True)]
    return Found(config, [source_input(name, volumes, mask, {})])


def _may_be_an_image(name: str, config: PatchesConfig) -> bool:
    """An export often has a viewer's pictures, and masks in other formats."""
    ending = ending_of(name)
    if ending in itk_files.SUFFIXES:
        return not _NAMED_AS_A_MASK.search(name)
    is_picture = ending in images.SUFFIXES and not ending.startswith(".tif")
    return bool(ending) and not (is_picture and len(config.patch_size) == 3)


def _takes_dicom(entries: Files, config: PatchesConfig, result: Result) -> bool:
    if config.series or (config.image_suffix or "").lower() in DICOM_SUFFIXES:
        return True
    if config.image_suffix or config.channel_suffixes:
        return False
    if config.image_glob:
        names = [name for name in entries if is_in_the_glob(name, config)]
    else:
        names = image_names(entries, config)
    unknown = (entries[name] for name in names if not ending_of(name))
    if not has_dicom(file for file in unknown if storage.stat(file.path)):
        return False
    if any(_may_be_an_image(name, config) for name in names):
        result.notes.append("The DICOM files were passed over. For those, pass --image_suffix .dcm")
        return False
    return True


def _many_sources(config: PatchesConfig, result: Result) -> Found:
    root = str(config.image_dir)
    tree, node = storage.walk(root), node_at(root)
    if node and (node.is_array or node.levels):
        raise RecordmillError(f"{root} is one volume. Give it as --image, not as --image_dir.")
    result.notes += link_notes(tree)
    if decathlon.has_the_layout(tree.files, config):
        return decathlon.find_cases(tree.files, config, result)
    opens_plates = not config.image_dataset
    entries = with_stores(root, tree.files, config.image_glob, opens_plates=opens_plates)
    # A glob may match a series' folder, whose files the entries then lack.
    if _takes_dicom(tree.files if config.image_glob else entries, config, result):
        return find_scans(tree.files, config, result)
    return find_by_name(tree, entries, config, result)


def find_sources(config: PatchesConfig, result: Result) -> Found:
    try:
        if config.annotations:
            return find_outlined(config, result)
        found = _many_sources(config, result) if config.image_dir else _only_source(config)
    except InputError as error:
        raise RecordmillError("The input is not usable.", [error.reject]) from error
    needs_masks = found.config.flag_for_masks
    if needs_masks and not found.config.has_masks:
        raise UsageError(f"--{needs_masks} needs masks.")
    return found
