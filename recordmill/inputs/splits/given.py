"""The groups and splits that an input's path or its row of a table gives."""

import re
from collections.abc import Iterable

from recordmill.dataset.parent import Parent
from recordmill.errors import InputError
from recordmill.inputs.splits.members import FREE, UNDIVIDED
from recordmill.schemas.splits import SPLIT_FILES, SPLIT_FOLDERS, SPLITS, SplitConfig

_SPELLINGS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
# pandas writes 1.0 where a column of numbers has a gap.
_FOLD = re.compile(r"(?:fold[-_ ]?)?(\d{1,9})(?:\.0+)?")


def group_of(name: str, pattern: str) -> str | None:
    """Returns what the pattern's parentheses find in a path, or all that it finds without any.

    A match of no text is none, or all such paths would be one group.
    """
    found = re.search(pattern, name)
    if not found:
        return None
    parts = found.groups("") or (found[0],)
    return "\0".join(parts) if any(parts) else None


def no_group(place: str, path: str) -> InputError:
    reason = f"--group_by finds nothing in '{path}'."
    return InputError(place, reason, "Widen the expression, or rename it.")


def split_named(word: str) -> str | None:
    """Returns train, val or test for their usual spellings."""
    return _SPELLINGS.get(word.casefold())


def given_split(spelt: str, place: str, path: str, config: SplitConfig) -> int:
    """`spelt` is a cell of `--split_column`, or what `--split_by` finds in the path."""
    # In a path these marks are separators. In a table, -1 is not fold 1.
    word = (spelt.strip("\0/\\_-. ") if config.split_by else spelt.rstrip(".")).casefold()
    fold = _FOLD.fullmatch(word)
    split = f"fold{int(fold[1])}" if fold else _SPELLINGS.get(word, word)
    is_by_the_layout = config.split_by in (SPLIT_FOLDERS, SPLIT_FILES)
    if split == "train" and is_by_the_layout and config.train_size < 1:
        return UNDIVIDED
    if split in config.shares:
        return list(config.shares).index(split)
    if config.folds and split in SPLITS:
        return UNDIVIDED
    if not word and config.split_column and (config.folds or config.train_size < 1):
        return FREE
    if is_by_the_layout:
        reason = "the other inputs' paths say train, val or test, and its own does not."
        remedy = "Move it to one of those, leave it out of the inputs, or pass --no-split_folders."
        raise InputError(place, reason, remedy)
    where = f"its {config.split_column} is '{spelt}'"
    if config.split_by:
        where = f"--split_by finds '{spelt}' in '{path}'"
    remedy = "Mend that."
    if config.split_column and not word:
        remedy = "Fill it in, or give --train_size and --validation_size to place such inputs."
    raise InputError(place, f"{where}, which is not one of {', '.join(config.shares)}.", remedy)


def _splits_in(paths: Iterable[str], pattern: str) -> set[str]:
    found = filter(None, (group_of(path, pattern) for path in paths))
    return {_SPELLINGS[word.casefold()] for word in found}


def layout_gives_splits(paths: Iterable[str], pattern: str, parent: Parent) -> bool:
    """Tells whether these paths name two of train, val and test, and nothing speaks against that.

    If an earlier version divided such inputs in another way, they keep the splits that they have.
    """
    if parent.manifest and parent.manifest.config.get("split_by") == pattern:
        return True
    if len(_splits_in(paths, pattern)) < 2:
        return False
    earlier = (row.name for row in parent.rows() or ())
    return not (parent.had_splits and len(_splits_in(earlier, pattern)) >= 2)
