"""Giving their splits to inputs that are files."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from recordmill.dataset.parent import Parent
from recordmill.errors import InputError
from recordmill.inputs.identity import identify
from recordmill.inputs.input import Input
from recordmill.inputs.known_digests import KnownDigests
from recordmill.inputs.log import InputLog
from recordmill.inputs.splits import assignment
from recordmill.inputs.splits.deciding import assign_splits, frozen_out
from recordmill.inputs.splits.given import given_split, group_of, no_group
from recordmill.inputs.splits.kept import KeptSplits, kept_splits, refuse_other_splits
from recordmill.inputs.splits.members import FREE, Members, numbered
from recordmill.inputs.splits.twins import Content, find_twins, own_files
from recordmill.keys import Places
from recordmill.schemas.splits import SplitConfig


def _with_groups(
    inputs: Iterable[Input],
    path_of: Callable[[Input], str],
    layout: Mapping[str, str],
    given: dict[str, int],
    config: SplitConfig,
    log: InputLog,
) -> Iterator[Input]:
    """Also enters in `given` the split that each one's path or row names."""
    for each in inputs:
        path = path_of(each)
        try:
            if config.group_by:
                group = group_of(path, config.group_by)
                if group is None:
                    raise no_group(each.path, path)
                each = each._replace(group=group)
            if config.split_by or config.split_column:
                spelt = group_of(path, config.split_by) if config.split_by else each.split
                spelt = layout.get(each.name, spelt)
                given[each.name] = given_split(spelt or "", each.path, path, config)
            yield each
        except InputError as error:
            log.reject(each.name, error.reject)


def _pairs(twins: Iterable[Sequence[int]], names: Sequence[str]) -> tuple[Places, Places]:
    """The least name stands for each set of twins."""
    pairs = []
    for numbers in twins:
        original, *copies = sorted(numbers, key=names.__getitem__)
        pairs += [(copy, original) for copy in copies]
    copies_and_originals = np.array(pairs, np.int64).reshape(-1, 2)
    return copies_and_originals[:, 0], copies_and_originals[:, 1]


def _members(
    inputs: Sequence[Input],
    given: dict[str, int],
    earlier: KeptSplits,
    twins: Iterable[Sequence[int]],
    config: SplitConfig,
) -> Members:
    """`inputs` are in their seeded order."""
    names, places = [each.name for each in inputs], np.arange(len(inputs))
    groups, keys = numbered([each.group for each in inputs]) if config.is_grouped else ([], places)
    numbers = {split: number for number, split in enumerate(config.shares)}
    return Members(
        names_at=lambda some: [names[at] for at in some.tolist()],
        keys=keys,
        groups=groups,
        labels=numbered([each.label for each in inputs])[1],
        ranks=lambda: places.astype(np.uint64) << np.uint64(32),
        given=np.array([given.get(name, FREE) for name in names], np.int8),
        kept=np.array(
            [numbers.get(earlier.by_name.get(name, ""), FREE) for name in names], np.int8
        ),
        kept_groups=lambda: earlier.by_group,
        is_frozen=np.array([name in earlier.frozen for name in names], bool),
        twins=_pairs(twins, names),
    )


def split_inputs(
    found: list[Input],
    config: SplitConfig,
    parent: Parent,
    log: InputLog,
    noun: str,
    path_of: Callable[[Input], str] = lambda each: each.name,
    content_of: Callable[[Input], Content] = own_files,
    layout: Mapping[str, str] | None = None,
) -> list[Input]:
    """Returns them with their splits, in the order in which they are written. Empties `found`.

    `path_of` gives what `--group_by` and `--split_by` search. Inputs share a split if they agree in
    `content_of`. The copies that `--duplicates drop` leaves out are no longer inputs, nor rejects.
    `layout` has each one's split by its name, where files beside the inputs give it.
    """
    refuse_other_splits(parent, config)
    given: dict[str, int] = {}
    inputs = list(_with_groups(found, path_of, layout or {}, given, config, log))
    found.clear()
    digests = KnownDigests(parent.destination, log.digests)
    identify(inputs, parent, digests)
    inputs.sort(
        key=lambda each: assignment.draw(config.seed, each.name) if config.shuffle else each.name
    )
    earlier = kept_splits(inputs, parent, config)
    if not inputs:
        return []
    compares_content = config.is_split and config.duplicates != "ignore"
    twins = find_twins(inputs, content_of, digests) if compares_content else []
    members = _members(inputs, given, earlier, twins, config)
    decision = assign_splits(members, config, parent, log, noun)
    names = list(config.shares)
    by_split: list[list[Input]] = [[] for _ in names]
    # Taken out one by one, so that a million are not held twice.
    inputs.reverse()
    for split, is_dropped, is_refused in zip(*(each.tolist() for each in decision), strict=True):
        each = inputs.pop()
        if is_refused:
            log.reject(each.name, frozen_out(each.path, names[split]))
        elif not is_dropped:
            by_split[split].append(each._replace(split=names[split]))
    return list(itertools.chain(*by_split))
