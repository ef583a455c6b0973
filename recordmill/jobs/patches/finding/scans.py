"""The sources in an export of DICOM files: its series, each with the masks drawn on it."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from recordmill import storage
from recordmill.engine.result import Result
from recordmill.errors import InputError, RecordmillError, Reject, as_text, some_of
from recordmill.formats import arrays
from recordmill.formats.arrays.dicom.headers import PSEUDONYM_DIGITS, Header
from recordmill.formats.arrays.dicom.series import (
    NO_POSITION,
    Series,
    only_series,
    read_headers,
    sort_into_series,
)
from recordmill.inputs.listing import matches_in_any_case
from recordmill.jobs.patches.finding.folders import Files, folders_above
from recordmill.jobs.patches.finding.inputs import Found, source_input
from recordmill.jobs.patches.finding.scan_masks import MaskFinder, drawn_on, relative_place
from recordmill.schemas.manifest import Row
from recordmill.schemas.patches import PatchesConfig
from recordmill.schemas.volumes import ListedVolume, Volume

BY_PATIENT = f"patient-[0-9a-f]{{{PSEUDONYM_DIGITS}}}(?=/[^/]*$)"
_TAKEN = "taken"


class Scan(NamedTuple):
    name: str
    image: Volume
    mask: Volume | None


def _listed(series: Series) -> ListedVolume:
    return ListedVolume(path=series.place, files=tuple(file.path for file in series.files))


def chosen_series(volume: Volume, config: PatchesConfig) -> Scan | None:
    """For `--image`. Returns None if it is no DICOM."""
    headers, faults = read_headers(arrays.dicom_files(volume))
    if faults:
        raise faults[0]
    found, masks = sort_into_series(headers)
    if not found:
        return None
    words = [volume.dataset] if volume.dataset else config.series
    series = only_series(volume.path, found, words, "with --series")
    return Scan(series.name, _listed(series), drawn_on(series, masks))


def is_in_the_glob(name: str, config: PatchesConfig) -> bool:
    """A file is if the glob matches it or a folder above it."""
    if not config.image_glob:
        return True
    paths = name, *folders_above(name)
    return any(matches_in_any_case(each, config.image_glob) for each in paths)


def _why_left_out(series: Series, config: PatchesConfig) -> str:
    is_wanted_picture = series.left_out_as == NO_POSITION and len(config.patch_size) == 2
    if series.left_out_as and not is_wanted_picture:
        return series.left_out_as
    if config.series and not any(map(series.is_chosen_by, config.series)):
        return "not chosen by --series"
    if not is_in_the_glob(posixpath.relpath(series.first.file.path, config.image_dir), config):
        return "not matched by --image_glob"
    return ""


def _refuse_several_modalities(taken: Sequence[Series], config: PatchesConfig) -> None:
    counts = Counter(each.first.modality for each in taken)
    # One word may fit series of several modalities by chance.
    choices = [
        {each.first.modality for each in taken if each.is_chosen_by(w)} for w in config.series
    ]
    is_meant = choices and all(len(each) <= 1 for each in choices)
    if len(counts) > 1 and not is_meant:
        held = ", ".join(f"{count:,} of {modality}" for modality, count in counts.most_common())
        raise RecordmillError(
            f"{config.image_dir} has series of several modalities: {held}. Choose one, such as "
            f"--series {counts.most_common(1)[0][0]}, or list all that belong in one dataset."
        )


def _masks_by_name(
    taken: Sequence[Series], finder: MaskFinder, reasons: dict[str, str], result: Result
) -> dict[str, Volume]:
    """A series without a mask is left out if another of its study has one, and else rejected."""
    masks: dict[str, Volume] = {}
    for series in taken:
        try:
            mask = finder.mask_of(series)
        except InputError as error:
            result.reject(series.name, error.reject)
            reasons[series.name] = "rejected"
        else:
            masks |= {series.name: mask} if mask else {}
    studies = {each.first.study_uid for each in taken if each.name in masks}
    mask_paths = {each.path for each in masks.values()}
    for series in taken:
        if series.place in mask_paths:
            reasons[series.name] = "the mask of another series"
        elif series.name in masks or reasons[series.name]:
            continue
        elif series.first.study_uid in studies:
            reasons[series.name] = "without a mask, which another series of its study has"
        else:
            remedy = (
                "Add its mask, leave it out with --series, or cut images alone with --no-masks."
            )
            result.reject(series.name, Reject(series.place, f"{series.title} has no mask.", remedy))
            reasons[series.name] = "rejected"
    return masks


def _reject_stray_masks(masks: Sequence[Header], found: Sequence[Series], result: Result) -> None:
    known = {uid for each in found for uid in (each.first.series_uid, each.first.space)}
    studies = {each.first.study_uid for each in found}
    for mask in (each for each in masks if known.isdisjoint(each.refers_to or [each.space])):
        whose = "a series" if mask.study_uid in studies else "a series of another study"
        reason = f"this {mask.modality} was drawn on {whose}, which is not among the files."
        result.rejects.append(Reject(mask.file.path, reason, "Add the series, or move it away."))


def _row(series: Series, reason: str, root: str) -> Row:
    return {
        "name": series.name,
        "where": as_text(relative_place(series, root)),
        "number": series.first.series_number,
        "description": series.first.description,
        "slices": series.slices,
        "status": reason if reason == "rejected" else f"left out: {reason}" if reason else _TAKEN,
    }


def _notes(taken: Sequence[Series], reasons: Sequence[str]) -> list[str]:
    patients = len({each.first.patient.casefold() for each in taken})
    note = f"Took {len(taken):,} DICOM series of {patients:,} patient{'s' if patients > 1 else ''}."
    counts = Counter(reason for reason in reasons if reason not in ("", "rejected"))
    if counts:
        listed = "; ".join(f"{count:,} as {reason}" for reason, count in counts.most_common())
        note += f" Left out: {listed}. --plan lists them."
    return [note]


def _other_names(taken: Sequence[Series], root: str) -> list[dict[str, str]]:
    return [
        {each.name: each.first.series_uid for each in taken},
        {each.name: relative_place(each, root) for each in taken},
        {each.name: each.first.patient for each in taken},
        {each.name: relative_place(each, root).partition("/")[0] for each in taken},
        {each.name: each.name.partition("/")[0] for each in taken},
    ]


def find_scans(files: Files, config: PatchesConfig, result: Result) -> Found:
    root = str(config.image_dir)
    mask_files = storage.walk(config.mask_dir).files if config.mask_dir else files
    listed = {file.path: file for file in (*files.values(), *mask_files.values())}
    headers, faults = read_headers([listed[path] for path in sorted(listed)])
    result.rejects += (each.reject for each in faults)
    everything, drawn = sort_into_series(headers)
    is_apart = config.mask_dir and not (root + "/").startswith(config.mask_dir + "/")
    in_mask_dir = f"{config.mask_dir}/" if is_apart else "\0"
    found = [each for each in everything if not each.first.file.path.startswith(in_mask_dir)]
    why = [_why_left_out(each, config) for each in found]
    taken = [each for each, reason in zip(found, why, strict=True) if not reason]
    if not taken:
        held = some_of(
            [f"{each.title}, {reason}" for each, reason in zip(found, why, strict=True)], 8
        )
        raise RecordmillError(
            f"{root} has no DICOM series to cut. It holds {held or 'none'}. Check --image_dir and "
            "--series.",
            result.rejects,
        )

    reasons, masks = dict.fromkeys((each.name for each in taken), ""), dict[str, Volume]()
    if config.has_masks or (drawn and config.masks is None):
        config = config if config.has_masks else config.model_copy(update={"masks": True})
        mask_series = [each for each in everything if each.first.file.path.startswith(in_mask_dir)]
        finder = MaskFinder(drawn, mask_files, mask_series, len(taken), config)
        masks = _masks_by_name(taken, finder, reasons, result)
        _reject_stray_masks(drawn, found, result)
    why = [reason or reasons[each.name] for each, reason in zip(found, why, strict=True)]
    taken = [each for each in taken if not reasons[each.name]]
    _refuse_several_modalities(taken, config)
    result.notes += _notes(taken, why)
    if config.is_split and not (config.is_grouped or config.split_axis):
        config = config.model_copy(update={"group_by": BY_PATIENT})
    sources = []
    for series in taken:
        try:
            image, mask = _listed(series), masks.get(series.name)
            sources.append(source_input(series.name, [image], mask, listed))
        except InputError as error:
            result.reject(series.name, error.reject)
    return Found(
        config,
        sources,
        paths={each.name: f"{relative_place(each, root)}/{each.name}" for each in taken},
        other_names=_other_names(taken, root),
        series=[_row(each, reason, root) for each, reason in zip(found, why, strict=True)],
    )
