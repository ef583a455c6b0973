"""From groups, given splits, the last version and the ratios to each input's split."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from recordmill.dataset.parent import Parent
from recordmill.errors import InputError, RecordmillError, Reject, UsageError, some_of
from recordmill.inputs.identity import identify
from recordmill.inputs.input import Input
from recordmill.inputs.known_digests import KnownDigests
from recordmill.inputs.log import InputLog
from recordmill.inputs.splits import assignment
from recordmill.inputs.splits.bonds import (
    ANY_FOLD,
    Bonds,
    agreed_split,
    copies_to_drop,
    join_spellings,
    join_twins,
    plain_group,
    spelt_out,
)
from recordmill.inputs.splits.filled import lacks_splits, require_splits
from recordmill.inputs.splits.kept import (
    KeptSplits,
    how_to_split_anew,
    keeps_splits,
    kept_splits,
    refuse_other_splits,
)
from recordmill.inputs.splits.twins import Content, find_twins, own_files
from recordmill.schemas.splits import SPLITS, SplitConfig

_SPELLINGS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
# pandas writes 1.0 where a column of numbers has a gap.
_FOLD = re.compile(r"(?:fold[-_ ]?)?(\d{1,9})(?:\.0+)?")
_FREE = ""


def group_of(name: str, pattern: str) -> str | None:
    """Returns what the pattern's parentheses find in a path, or all that it finds without any.

    A match of no text is none, or all such paths would be one group.
    """
    found = re.search(pattern, name)
    if not found:
        return None
    parts = found.groups("") or (found[0],)
    return "\0".join(parts) if any(parts) else None


def _dictated(each: Input, path: str, config: SplitConfig) -> str:
    """Returns the split that the path or the table gives, or `_FREE`."""
    spelt = (group_of(path, config.split_by) or "") if config.split_by else each.split
    # In a path these marks are separators. In a table, -1 is not fold 1.
    word = (spelt.strip("\0/\\_-. ") if config.split_by else spelt.rstrip(".")).casefold()
    fold = _FOLD.fullmatch(word)
    split = f"fold{int(fold[1])}" if fold else _SPELLINGS.get(word, word)
    if split in config.shares:
        return split
    if (config.folds and split in SPLITS) or (
        not word and config.split_column and (config.folds or config.train_size < 1)
    ):
        return split if split in SPLITS else _FREE
    where = (
        f"--split_by finds '{spelt}' in '{path}'"
        if config.split_by
        else f"its {config.split_column} is '{spelt}'"
    )
    remedy = "Mend that."
    if config.split_column and not word:
        remedy = "Fill it in, or give --train_size and --validation_size to place such inputs."
    raise InputError(each.path, f"{where}, which is not one of {', '.join(config.shares)}.", remedy)


def _with_groups(
    inputs: Iterable[Input], path_of: Callable[[Input], str], config: SplitConfig, log: InputLog
) -> Iterator[Input]:
    for each in inputs:
        path = path_of(each)
        try:
            if config.group_by:
                group = group_of(path, config.group_by)
                if group is None:
                    reason = f"--group_by finds nothing in '{path}'."
                    raise InputError(each.path, reason, "Widen the expression, or rename it.")
                each = each._replace(group=group)
            yield (
                each._replace(split=_dictated(each, path, config))
                if config.split_by or config.split_column
                else each
            )
        except InputError as error:
            log.reject(each.name, error.reject)


def _one_each(claims: Iterable[tuple[str, str, str]], why: str) -> dict[str, str]:
    """From each input's group, split and name, returns each group's split."""
    first: dict[str, tuple[str, str]] = {}
    torn = {}
    for key, split, name in claims:
        other_split, other_name = first.setdefault(key, (split, name))
        agreed = agreed_split(other_split, split)
        if agreed is None:
            torn[key] = (
                f"'{spelt_out(key)}' has {other_name} in {other_split} and {name} in {split}"
            )
        elif agreed != other_split:
            first[key] = split, name
    if torn:
        raise RecordmillError(
            f"A group is in two splits: {some_of(sorted(torn.values()), 10)}. {why}",
            code="split_conflict",
        )
    return {key: split for key, (split, _) in first.items()}


def _assigned(
    inputs: Sequence[Input],
    keys: Sequence[str],
    fixed: dict[str, str],
    closed: Collection[str],
    config: SplitConfig,
) -> dict[str, str]:
    """Returns the split of each key, which is a group or a name. `inputs` are in seeded order."""
    names, shares = (
        list(config.shares),
        [share * (name not in closed) for name, share in config.shares.items()],
    )
    sizes = Counter(key for key in keys if key not in fixed)
    free = _ordered(sizes, config) if config.is_grouped else list(sizes)
    if free and not any(shares):
        raise UsageError("There are new inputs, but every split that has a share is frozen.")
    if not free or (config.split_mode == "stable" and not config.freeze):
        numbers = assignment.by_hash(free, shares, config.seed) if free else []
    elif not (fixed or closed or config.folds or config.stratify_column):
        numbers = (
            assignment.by_sizes([sizes[key] for key in free], shares, in_order=not config.shuffle)
            if config.is_grouped or len(free) < len(keys)
            else assignment.by_count(len(free), shares)
        )
    else:
        groups, placed = (
            {key: Counter[str]() for key in free},
            {name: Counter[str]() for name in names},
        )
        for each, key in zip(inputs, keys, strict=True):
            (placed[fixed[key]] if key in fixed else groups[key])[each.label] += 1
        numbers = assignment.by_shortage(list(groups.values()), list(placed.values()), shares)
    fixed.update(zip(free, map(names.__getitem__, numbers), strict=True))
    return fixed


def _ordered(keys: Iterable[str], config: SplitConfig) -> list[str]:
    return sorted(
        keys, key=functools.partial(assignment.draw, config.seed) if config.shuffle else None
    )


def _bound_splits(
    inputs: Sequence[Input], keys: Sequence[str], earlier: KeptSplits, config: SplitConfig
) -> dict[str, str]:
    """Returns the split of each key that has one from the table, the path or the last run."""
    given = _one_each(
        (
            (key, each.split if each.split in config.shares else ANY_FOLD, each.name)
            for each, key in zip(inputs, keys, strict=True)
            if each.split
        ),
        "Mend its split, or group by something else.",
    )
    kept = _one_each(
        (
            (key, earlier.by_name[each.name], each.name)
            for each, key in zip(inputs, keys, strict=True)
            if each.name in earlier.by_name and given.get(key, ANY_FOLD) == ANY_FOLD
        ),
        f"The last run had them so. For new splits, {how_to_split_anew(config)}.",
    )
    for group in (set(keys) - kept.keys()) if earlier.by_group else ():
        split = earlier.by_group.get(plain_group(group, config))
        if split:
            kept[group] = split
    return given | {key: kept[key] for key in kept if given.get(key, ANY_FOLD) == ANY_FOLD}


def _stable_splits(keys: Iterable[str], parent: Parent, config: SplitConfig) -> dict[str, str]:
    """Returns the split of each key that the last run put where its hash does.

    A set of keys is placed by the hash of the least, so a new copy could else move an old input.
    """
    present, names, shares = set(keys), list(config.shares), list(config.shares.values())
    splits = {}
    for row in parent.rows() or ():
        key = row.group if config.is_grouped else row.name
        if key in present and row.split == names[assignment.by_hash([key], shares, config.seed)[0]]:
            splits[key] = row.split
    return splits


def _placed(
    inputs: Sequence[Input],
    keys: Sequence[str],
    bonds: Bonds,
    frozen: Collection[str],
    config: SplitConfig,
) -> list[str]:
    """Returns each input's split."""
    fixed = {key: split for key, split in bonds.splits.items() if split != ANY_FOLD}
    closed = list(frozen)
    if config.folds and any(each.split in ("train", "val") for each in inputs):
        # Where folds take the place of a train and a val that are given, the test set is given too.
        closed.append("test")
    leaders = list(map(bonds.leader, keys))
    assigned = _assigned(inputs, leaders, fixed, closed, config)
    return [assigned[leader] for leader in leaders]


def _why_one_split(
    inputs: Sequence[Input], own_keys: Sequence[str], bonds: Bonds, config: SplitConfig
) -> tuple[str, str]:
    """Returns the cause and the remedy."""
    if len(inputs) == 1:
        return f"{inputs[0].name} is the only input", config.remedy_for_one_input
    if all(each.split in config.shares for each in inputs):
        flag = "--split_by" if config.split_by else "--split_column"
        return f"{flag} puts no input elsewhere", f"Check the inputs and {flag}, or leave it out"
    if len(set(own_keys)) == 1:
        why = f"all {len(inputs):,} inputs are in the group '{spelt_out(own_keys[0])}'"
        return why, "Group them more finely, add groups"
    if len(set(map(bonds.leader, own_keys))) == 1:
        if not config.is_grouped:
            why = f"all {len(inputs):,} inputs have identical content"
            return why, "Add others, pass --duplicates ignore if their records differ"
        why = "identical inputs or lookalike spellings join all groups into one"
        return why, "Pass --duplicates drop or --literal_cells to keep the groups apart"
    if any(map(bonds.split_of, own_keys)) and keeps_splits(config):
        return "the last run put no input elsewhere", how_to_split_anew(config).capitalize()
    if config.split_mode == "stable":
        return "the hash puts no input elsewhere", "Use --split_mode keep or another --seed"
    return "there are too few inputs or groups that differ", "Add some"


def split_inputs(
    found: list[Input],
    config: SplitConfig,
    parent: Parent,
    log: InputLog,
    noun: str,
    path_of: Callable[[Input], str] = lambda each: each.name,
    content_of: Callable[[Input], Content] = own_files,
) -> list[Input]:
    """Returns them with their splits, in the order in which they are written. Empties `found`.

    `path_of` gives what `--group_by` and `--split_by` search. Inputs share a split if they agree in
    `content_of`. The copies that `--duplicates drop` leaves out are no longer inputs, nor rejects.
    """
    refuse_other_splits(parent, config)
    inputs = list(_with_groups(found, path_of, config, log))
    found.clear()
    digests = KnownDigests(parent.destination, log.digests)
    identify(inputs, parent, digests)
    inputs.sort(
        key=lambda each: assignment.draw(config.seed, each.name) if config.shuffle else each.name
    )
    keys = [each.group if config.is_grouped else each.name for each in inputs]
    earlier = kept_splits(inputs, parent, config)
    compares_content = config.is_split and config.duplicates != "ignore"
    twins = find_twins(inputs, content_of, digests) if compares_content else []
    bound = _bound_splits(inputs, keys, earlier, config)
    if config.split_mode == "stable" and not config.freeze and (twins or config.is_grouped):
        bound = _stable_splits(keys, parent, config) | bound
    bonds = Bonds(bound)
    if config.is_split and config.is_grouped:
        log.notes += join_spellings(bonds, keys, config)
    log.notes += join_twins(bonds, twins, inputs, keys, config)

    frozen = config.freeze if parent.had_splits else ()
    splits = _placed(inputs, keys, bonds, frozen, config)
    frozen_twins = {at for numbers in twins for at in numbers if inputs[at].name in earlier.frozen}
    copies = copies_to_drop(twins, splits, frozen_twins, config)
    if copies:
        dropped = sorted(
            f"{inputs[copy].name} in {splits[copy]} (as {inputs[kept].name} in {splits[kept]})"
            for copy, kept in copies.items()
        )
        log.notes.append(f"Copies left out, {len(copies):,} in all: {some_of(dropped, 10)}.")
    filled = {split for number, split in enumerate(splits) if number not in copies}
    # Rejects may be the cause, and the plan tells of those first.
    if config.is_split and lacks_splits(filled) and not log.rejects:
        if copies:
            require_splits(filled, "the other inputs are copies, and were dropped", "Add inputs")
        require_splits(filled, *_why_one_split(inputs, keys, bonds, config))

    by_split: dict[str, list[Input]] = {split: [] for split in config.shares}
    # Taken out one by one, so that a million are not held twice.
    inputs.reverse()
    for number, split in enumerate(splits):
        each = inputs.pop()
        if number in copies:
            continue
        if split in frozen and each.name not in earlier.frozen:
            reason = f"it is new, and belongs in {split}, which is frozen."
            remedy = "Move it away, or run once without --freeze."
            log.reject(each.name, Reject(each.path, reason, remedy))
        else:
            by_split[split].append(each._replace(split=split))
    for split, share in config.shares.items():
        if share and not by_split[split] and any(by_split.values()):
            what = "groups" if config.is_grouped else noun
            log.notes.append(f"There are too few {what} for a {split} split, so it has no file.")
    return list(itertools.chain(*by_split.values()))
