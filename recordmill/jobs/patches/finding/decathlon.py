"""The sources in a folder of the Medical Segmentation Decathlon or of nnU-Net."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from recordmill import storage
from recordmill.engine.result import Result
from recordmill.errors import InputError, as_text, some_of
from recordmill.formats.text import read_text
from recordmill.jobs.patches.finding.by_name import ending_of
from recordmill.jobs.patches.finding.folders import Files
from recordmill.jobs.patches.finding.inputs import Found, source_input
from recordmill.schemas.patches import PatchesConfig
from recordmill.schemas.splits import SPLIT_FOLDERS
from recordmill.schemas.volumes import Volume
from recordmill.storage import FileInfo

_DESCRIPTION, _SPLITS = "dataset.json", "splits_final.json"
_BY_FOLD = r"^(fold\d+|train|val|test)/"
_CHANNEL = re.compile(r"(.+)_(\d{4})")
_MEND = "Mend it, or give the folders of the images and the masks with --image_dir and --mask_dir."


class Case(NamedTuple):
    name: str
    images: Sequence[str]
    """Paths from the dataset's folder, as is the mask's."""
    mask: str
    is_test: bool = False


def has_the_layout(files: Files, config: PatchesConfig) -> bool:
    choices = config.image_suffix, config.image_glob, config.channel_suffixes, config.series
    if any(choices) or config.has_mask_files:
        return False
    folders = {name.partition("/")[0] for name in files}
    return "imagesTr" in folders and ("labelsTr" in folders or _DESCRIPTION in folders)


def _read_json(file: FileInfo, config: PatchesConfig) -> Any:
    try:
        return json.loads(read_text(file.path, config.max_text_mb))
    except (ValueError, RecursionError) as error:
        raise InputError(file.path, f"it is not valid JSON ({error}).", _MEND) from error


def _stem(path: str) -> str:
    name = posixpath.basename(path)
    return name[: len(name) - len(ending_of(name))]


def _class_settings(labels: Mapping[str, Any]) -> dict[str, Any]:
    """The Decathlon has names by id. nnU-Net has ids by name, and lists of them for regions."""
    names: dict[int, str] = {}
    for key, value in labels.items():
        if isinstance(value, str) and not value.isdecimal():
            names[int(key)] = value
        elif len(ids := value if isinstance(value, list) else [value]) == 1:
            names.setdefault(int(ids[0]), key)
    ignored = next((number for number, name in names.items() if name == "ignore"), None)
    by_id = {str(number): names[number] for number in sorted(names)}
    return {"class_names": by_id or None, "ignore_label": ignored}


def _cases_by_name(files: Files, part: str, channels: int) -> list[Case]:
    """A case has one file, or one for each channel."""
    named = [name for name in sorted(files) if ending_of(name)]
    masks = {_stem(name): name for name in named if name.startswith(f"labels{part}/")}
    images: dict[str, dict[int, str]] = defaultdict(dict)
    own = [name for name in named if name.startswith(f"images{part}/")]
    has_channels = all(_CHANNEL.fullmatch(_stem(name)) and _stem(name) not in masks for name in own)
    for name in own:
        numbered = _CHANNEL.fullmatch(_stem(name)) if has_channels else None
        case, channel = (numbered[1], int(numbered[2])) if numbered else (_stem(name), 0)
        images[case][channel] = name
    count = max([channels, *(max(each) + 1 for each in images.values())]) if has_channels else 1
    cases = []
    for case in sorted(images.keys() | masks.keys()):
        ending = ending_of(masks.get(case) or next(iter(images[case].values())))
        stems = [f"{case}_{at:04}" for at in range(count)] if has_channels else [case]
        paths = [images[case].get(at, f"images{part}/{e}{ending}") for at, e in enumerate(stems)]
        cases.append(
            Case(case, paths, masks.get(case, f"labels{part}/{case}{ending}"), part == "Ts")
        )
    return cases


def _listed_cases(
    pairs: Iterable[Mapping[str, str]], on_disk: Sequence[Case], files: Files
) -> list[Case]:
    """nnU-Net 1 lists a case's image without the numbers of its channels."""
    by_name, cases = {each.name: each for each in on_disk}, []
    for pair in pairs:
        image, mask = (
            posixpath.normpath(pair[key].replace("\\", "/")) for key in ("image", "label")
        )
        name = _stem(image)
        is_in_channels = image not in files and name in by_name
        cases.append(Case(name, by_name[name].images if is_in_channels else [image], mask))
    return cases


def _splits_file(files: Files, root: str) -> FileInfo | None:
    """nnU-Net writes it among the preprocessed data."""
    raw, name = storage.split(root)
    beside = storage.join(storage.split(raw)[0], "nnUNet_preprocessed", name, _SPLITS)
    return files.get(_SPLITS) or storage.stat(beside)


def _given_splits(file: FileInfo, config: PatchesConfig) -> tuple[dict[str, str], int]:
    """Returns them by case, and the number of folds."""
    splits: dict[str, str] = {}
    try:
        folds = [(list(each["train"]), list(each["val"])) for each in _read_json(file, config)]
    except (KeyError, TypeError) as error:
        reason = "it is no list of folds, each with its train and val."
        raise InputError(file.path, reason, "Mend it, or move it away.") from error
    for number, (train, val) in enumerate(folds):
        for case in val:
            split = f"fold{number}" if len(folds) > 1 else "val"
            if splits.setdefault(case, split) != split or case in train:
                reason = f"{case} is validated on twice, or is trained on in the same fold."
                remedy = "Mend it, or draw other splits with --folds or --train_size."
                raise InputError(file.path, reason, remedy)
    return splits, len(folds)


def _split_settings(
    cases: Sequence[Case], file: FileInfo | None, config: PatchesConfig, result: Result
) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the flags that take each case's split from the start of a path, and those paths."""
    if config.split_by or config.split_column or config.split_axis:
        return {}, {}
    settings: dict[str, Any] = {}
    given: dict[str, str] = {}
    if file and not config.is_split:
        given, folds = _given_splits(file, config)
        settings = {"split_by": _BY_FOLD, "folds": folds if folds > 1 else None}
        unlisted = [each.name for each in cases if not each.is_test and each.name not in given]
        if unlisted and folds > 1:
            result.notes.append(f"In no fold of {_SPLITS}, and so put in one: {some_of(unlisted)}.")
    elif any(each.is_test for each in cases):
        settings = {"split_by": SPLIT_FOLDERS}
    if file and config.is_split:
        result.notes.append(f"The flags divide the cases, so {_SPLITS} was not used.")
    splits = {e.name: "test" if e.is_test else given.get(e.name, "train") for e in cases}
    return settings, {name: f"{split}/{name}" for name, split in splits.items() if settings}


def _described(files: Files, config: PatchesConfig) -> tuple[list[Case], list[str], dict[str, Any]]:
    """Returns the cases, the channels' names, and the flags for the classes."""
    file = files.get(_DESCRIPTION)
    stated = _read_json(file, config) if file else {}
    try:
        names = stated.get("channel_names") or stated.get("modality") or {}
        channels = [str(names[key]) for key in sorted(names, key=int)]
        cases = _cases_by_name(files, "Tr", len(channels))
        if stated.get("training"):
            cases = _listed_cases(stated["training"], cases, files)
        classes = _class_settings(stated.get("labels") or {})
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        reason = f"it is not as the Decathlon or nnU-Net write it ({error!r})."
        raise InputError(files[_DESCRIPTION].path, reason, _MEND) from error
    return [*cases, *_cases_by_name(files, "Ts", len(channels))], channels, classes


def find_cases(files: Files, config: PatchesConfig, result: Result) -> Found:
    root, wants_masks = str(config.image_dir), config.masks is not False
    cases, channels, classes = _described(files, config)
    used = {path for case in cases for path in case.images}
    unused = [name for name in files if name.startswith("imagesTr/") and name not in used]
    unlabelled = {e.name for e in cases if wants_masks and e.is_test and e.mask not in files}
    if unused := sorted(filter(ending_of, unused)):
        result.notes.append(
            f"Passed over, as {_DESCRIPTION} does not list them: {some_of(unused)}."
        )
    if unlabelled:
        result.notes.append(
            f"Passed over {len(unlabelled):,} cases of imagesTs without labels. To cut those for "
            "inference, give that folder with --settings_from."
        )
    cases = [each for each in cases if not (each.is_test and each.name in unlabelled)]
    sources, seen = [], set[str]()
    for case in cases:
        paths = [*case.images, case.mask] if wants_masks else list(case.images)
        absent = [path for path in paths if path not in files]
        try:
            if absent or case.name in seen:
                reason = "it is missing." if absent else f"there are two cases named {case.name}."
                place = storage.join(root, (absent or paths)[0])
                raise InputError(place, reason, "Mend the case, or remove all of it.")
            seen.add(case.name)
            volumes = [Volume(path=files[path].path) for path in paths]
            mask = volumes.pop() if wants_masks else None
            sources.append(source_input(case.name, volumes, mask, {}, channels=channels))
        except InputError as error:
            result.reject(as_text(case.name), error.reject)
    splits_file = _splits_file(files, root)
    settings, split_paths = _split_settings(cases, splits_file, config, result)
    if wants_masks:
        unset = {name: value for name, value in classes.items() if getattr(config, name) is None}
        settings |= {"masks": True} | ({} if config.class_ids else unset)
    descriptions = list(filter(None, [files.get(_DESCRIPTION), splits_file]))
    return Found(config.model_copy(update=settings), sources, descriptions, split_paths)
