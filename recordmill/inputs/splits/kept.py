"""The splits that the last run gave, which its inputs keep."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from recordmill.dataset.catalogue import CONVERTED
from recordmill.dataset.parent import Parent
from recordmill.errors import RecordmillError, UsageError
from recordmill.inputs.input import Input
from recordmill.inputs.splits.bonds import plain_group
from recordmill.schemas.config import JobConfig
from recordmill.schemas.splits import SplitConfig

_SHARES = "train_size", "validation_size", "folds", "split_axis", "rows"
_DRAW = "seed", "group_by", "group_column"


def keeps_splits(config: JobConfig) -> bool:
    return isinstance(config, SplitConfig) and (config.split_mode == "keep" or bool(config.freeze))


def how_to_split_anew(config: SplitConfig) -> str:
    return "run once with --split_mode exact" + (" and without --freeze" if config.freeze else "")


def _as_given(value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(value) or "not given"
    return "not given" if value is None else str(value)


def refuse_other_splits(parent: Parent, config: SplitConfig) -> None:
    """Kept splits would not follow the new settings, and the user would think that they did."""
    if not (parent.manifest and parent.had_splits and keeps_splits(config)):
        return
    before, now = parent.manifest.config, config.settings()
    if "train_size" not in before:
        if config.is_split:
            return
        raise UsageError(
            f"The dataset in {parent.destination.folder} has splits, and this run asks for none. "
            f"Give the flags for the splits again, or {how_to_split_anew(config)} to drop them."
        )
    is_all_given = config.shares.get("train") == 1
    is_drawn = not (is_all_given or now.get("split_axis"))
    defaults = type(config).model_fields
    changes = []
    for name in (*_SHARES, *_DRAW) if is_drawn else _SHARES:
        if name in now:
            # A setting that did not exist then had its default.
            earlier = before.get(name, defaults[name].default)
            if (earlier or None) != (now[name] or None):
                changes.append(f"--{name} was {_as_given(earlier)} and is {_as_given(now[name])}")
    if changes:
        raise UsageError(
            f"The dataset in {parent.destination.folder} has splits, which its inputs keep, but "
            f"{', '.join(changes)}. Give the earlier settings, or {how_to_split_anew(config)} to "
            "draw the splits anew. A model that was trained on the old splits must not be tested "
            "on the new ones."
        )


def heeds_last_splits(parent: Parent, config: SplitConfig) -> bool:
    """A hash needs them too, or a new copy could move an old input."""
    return parent.had_splits and (keeps_splits(config) or config.split_mode == "stable")


def require_last_splits(fault: str, config: SplitConfig) -> None:
    """For when they cannot be read, as the sentence `fault` says."""
    if keeps_splits(config):
        raise RecordmillError(
            f"{fault} So its splits cannot be kept. Restore the catalogue, or "
            f"{how_to_split_anew(config)}, which draws the splits anew.",
            code="damaged_output",
        )


def refuse_unknown_split(split: str, config: SplitConfig) -> None:
    if keeps_splits(config):
        raise UsageError(
            f"The last run had a split {split}, and this one has {', '.join(config.shares)}. To "
            f"change --folds, {how_to_split_anew(config)}."
        )


@dataclass
class KeptSplits:
    by_name: dict[str, str] = field(default_factory=dict)
    by_group: dict[str, str] = field(default_factory=dict)
    """By each group's plain spelling."""
    frozen: set[str] = field(default_factory=set)
    """The names in the frozen splits."""


def kept_splits(inputs: Sequence[Input], parent: Parent, config: SplitConfig) -> KeptSplits:
    """An input that has the content which another name has lost takes that one's split."""
    kept = KeptSplits()
    if not heeds_last_splits(parent, config):
        return kept
    rows = parent.rows()
    if rows is None:
        require_last_splits(parent.fault or "The last run left no catalogue.", config)
        return kept
    # One string for each split, and not one for each row.
    splits = {split: split for split in config.shares}
    unmatched = {each.name: each.content for each in inputs if each.content}
    vacated: dict[str, tuple[str, bool]] = {}
    for row in (row for row in rows if row.split):
        if row.split not in splits:
            refuse_unknown_split(row.split, config)
            continue
        split = kept.by_name[row.name] = splits[row.split]
        is_frozen = split in config.freeze and row.status == CONVERTED
        if is_frozen:
            kept.frozen.add(row.name)
        if config.is_grouped and row.group:
            kept.by_group.setdefault(plain_group(row.group, config), split)
        if unmatched.get(row.name) == row.content:
            del unmatched[row.name]
        elif row.content:
            vacated.setdefault(row.content, (split, is_frozen))
    for name, content in unmatched.items():
        if content in vacated:
            kept.by_name[name], is_frozen = vacated[content]
            if is_frozen:
                kept.frozen.add(name)
    return kept
