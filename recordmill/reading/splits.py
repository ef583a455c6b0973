"""Which split a file is in: by its manifest or catalogue, or else by its name."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence

from recordmill.engine.catalogue import lone_header
from recordmill.engine.job import job_names, load_job
from recordmill.engine.outputs import Output, owners_of
from recordmill.errors import RecordmillError, some_of
from recordmill.formats import storage
from recordmill.formats.storage import FileInfo
from recordmill.schemas.manifest import Receipt

ALL = "all"
# In the order in which a model meets them.
_KINDS = ("train(?:ing)?", r"fold\d+", "val(?:id(?:ation)?)?|dev|eval", "test(?:ing)?")
_SPLIT = re.compile(rf"(?<![a-z])({'|'.join(_KINDS)})(?![a-z])", re.I)


def split_order(split: str) -> tuple[int, int, str]:
    kinds = (at for at, kind in enumerate(_KINDS) if re.fullmatch(kind, split))
    return next(kinds, len(_KINDS)), len(split), split


def splits_of(paths: Sequence[str], owners: Mapping[str, Output]) -> list[str]:
    """Returns an empty text for a file that is in no split."""
    header = functools.cache(lone_header)

    def split_of(path: str) -> str:
        folder, name = storage.split(path)
        document = owners[path].document if path in owners else None
        if isinstance(document, Receipt):
            return header(folder, document.job).places.get(name, [""])[0]
        own = load_job(document.job).split_names if document and document.job in job_names() else {}
        if (start := name.partition("-")[0]) in own:
            return own[start]
        found = _SPLIT.search(name) or _SPLIT.fullmatch(storage.split(folder)[1])
        return found[1].lower() if found else ""

    return list(map(split_of, paths))


def wanted_splits(split: str | None, folds: Iterable[int] | int | None) -> list[str] | None:
    if split == ALL or (split is None and folds is None):
        return None
    numbers = folds if isinstance(folds, Iterable) else () if folds is None else [folds]
    return [*filter(None, [split]), *(f"fold{number}" for number in numbers)]


def of_splits(files: Sequence[FileInfo], wanted: Sequence[str]) -> list[FileInfo]:
    paths = [file.path for file in files]
    splits = splits_of(paths, owners_of(paths))
    if absent := [name for name in wanted if name not in splits] or ["(none)"] * (not wanted):
        raise RecordmillError(
            f"{storage.split(files[0].path)[0]} has no split {absent[0]}. It has "
            f"{some_of(sorted(set(splits) - {''}), 12) or 'none, so leave out the split'}."
        )
    return [file for file, split in zip(files, splits, strict=True) if split in wanted]
