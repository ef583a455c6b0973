"""Which split a file is in: by its manifest, or else by its name."""

import functools
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence

from recordmill import storage
from recordmill.dataset.outputs import Output
from recordmill.engine.job import load_job
from recordmill.errors import RecordmillError, some_of
from recordmill.registry import job_names
from recordmill.schemas.manifest import Manifest
from recordmill.storage import FileInfo

ALL = "all"
_TRAINING, _FOLD = "train(?:ing)?", r"fold\d+"
_HELD_OUT = ("val(?:id(?:ation)?)?|dev|eval", "test(?:ing)?")
# In the order in which a model meets them.
_KINDS = (_TRAINING, _FOLD, *_HELD_OUT)
_WORD = f"({'|'.join(_KINDS)})"
_SPLIT = re.compile(rf"(?<![a-z]){_WORD}(?![a-z])", re.I)
_SPLIT_IN_NAME = re.compile(rf"(?<![a-z]){_WORD}(?:data|set)?(?![a-z])", re.I)
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_SPACED_FOLD = re.compile(r"(?<![a-z])fold[-_ =](?=\d+(?!\d|-of-))", re.I)
# Spark and Hive call a partition's folder split=train.
_CONTENTS = r"data(?:set)?|set|split|shards|images|tiles|patches|(?:tf)?records?|20\d\d"
_FOLDER = re.compile(rf"(?:split=)?{_WORD}(?:[-_ ]?(?:{_CONTENTS}))?", re.I)
# Dev and eval are left as they are, since some datasets have both.
_SPELLINGS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
_TFDS_SHARD = re.compile(r"\w+-([\w-]+)\.tfrecord-\d+-of-\d+")
_TFDS_INFO = "dataset_info.json"


def split_order(split: str) -> tuple[int, int, str]:
    kinds = (at for at, kind in enumerate(_KINDS) if re.fullmatch(kind, split))
    return next(kinds, len(_KINDS)), len(split), split


def short_spelling(split: str) -> str:
    return _SPELLINGS.get(split, split)


def is_a_split_word(text: str) -> bool:
    return bool(_SPLIT.fullmatch(text))


def _in_words(name: str) -> str:
    """Returns mnist_Train for mnistTrain, and fold0 for fold_0."""
    return _SPACED_FOLD.sub("fold", _HUMP.sub("_", name))


def split_in_name(name: str) -> str:
    # TFDS puts the dataset's name first, and that may hold such a word too.
    shard = _TFDS_SHARD.fullmatch(name)
    found = (shard and _SPLIT.search(shard[1])) or _SPLIT_IN_NAME.search(_in_words(name))
    return found[1].lower() if found else ""


def is_named_train(split: str) -> bool:
    return bool(re.fullmatch(_TRAINING, split))


def is_held_out(split: str) -> bool:
    """Tells whether it is for validation or testing, as TFDS's test2015 is too."""
    return any(re.fullmatch(kind, split_in_name(split)) for kind in _HELD_OUT)


def _splits_in_names(names: Sequence[str]) -> list[str]:
    """Looks past a start that all share, as in blood_test_train and blood_test_val."""
    start = os.path.commonprefix(list(names))  # noqa: RUF071
    shared = re.sub(r"[^\W_]*$", "", start)
    own = [split_in_name(name.removeprefix(shared)) for name in names]
    differ = all(own) and len(set(own)) > 1
    # But test_fold0 and test_fold1 are both test data.
    is_held_out_start = is_held_out(split_in_name(shared)) and "train" in map(short_spelling, own)
    return own if differ and is_held_out_start else list(map(split_in_name, names))


def splits_by_folder(paths: Sequence[str]) -> list[str]:
    """Looks at each file's own folder, and at those above it that not all the files share."""
    folders = [storage.split(path)[0].split("/") for path in paths]
    levels = zip(*folders, strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))

    def split_of(parts: list[str]) -> str:
        nearest_first = reversed(parts[shared:] or parts[-1:])
        found = next(filter(None, map(_FOLDER.fullmatch, map(_in_words, nearest_first))), None)
        return found[1].lower() if found else ""

    return list(map(split_of, folders))


def _copied_split(name: str, manifest: Manifest) -> str:
    """For `repack`, whose files have the user's name, after their split's if there are several."""
    starts = [split for split in manifest.splits if re.match(rf"{re.escape(split)}([-.]|$)", name)]
    if starts:
        return max(starts, key=len)
    if len(manifest.splits) == 1:
        ((split, counts),) = manifest.splits.items()
        if counts["inputs"] == manifest.inputs - manifest.rejects:
            return split
    return ""


def splits_of(paths: Sequence[str], owners: Mapping[str, Output]) -> list[str]:
    """Returns an empty text for a file that is in no split."""

    @functools.cache
    def is_of_tfds(folder: str) -> bool:
        return storage.stat(storage.join(folder, _TFDS_INFO)) is not None

    names = [storage.split(path)[1] for path in paths]
    in_names = dict(zip(names, _splits_in_names(names), strict=True))

    def own_split(path: str) -> str:
        folder, name = storage.split(path)
        manifest = owners[path].manifest if path in owners else None
        file = owners[path].files.get(path) if path in owners else None
        if file and file.input:
            return file.split
        if isinstance(manifest, Manifest) and manifest.job == "repack":
            return _copied_split(name, manifest) or split_in_name(name)
        own = load_job(manifest.job).split_names if manifest and manifest.job in job_names() else {}
        start = name.partition("-")[0]
        if start in own:
            return own[start]
        shard = _TFDS_SHARD.fullmatch(name)
        return shard[1] if shard and is_of_tfds(folder) else in_names[name]

    by_folder = splits_by_folder(paths)
    return [own_split(path) or split for path, split in zip(paths, by_folder, strict=True)]


def wanted_splits(split: str | None, folds: Iterable[int] | int | None) -> list[str] | None:
    if split == ALL and folds is not None:
        raise ValueError(f"split='{ALL}' has every fold and the test data too. Give folds alone")
    if split == ALL or (split is None and folds is None):
        return None
    numbers = folds if isinstance(folds, Iterable) else () if folds is None else [folds]
    return [*filter(None, [split]), *(f"fold{number}" for number in numbers)]


def of_splits(
    files: Sequence[FileInfo], wanted: Sequence[str], owners: Mapping[str, Output]
) -> dict[FileInfo, str]:
    """Returns those of the wanted splits, each with its own, which shows only among all."""
    paths = [file.path for file in files]
    splits = splits_of(paths, owners)
    present = set(map(short_spelling, splits))
    absent = [name for name in wanted if short_spelling(name) not in present]
    if absent or not wanted:
        folder, name = storage.split(files[0].path)[0], absent[0] if absent else "(none)"
        others = some_of(sorted(set(splits) - {""}), 12) or "none, so leave out the split"
        raise RecordmillError(f"{folder} has no split {name}. It has {others}.")
    chosen = set(map(short_spelling, wanted))
    pairs = zip(files, splits, strict=True)
    return {file: split for file, split in pairs if short_spelling(split) in chosen}
