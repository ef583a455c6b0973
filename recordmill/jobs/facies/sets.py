"""Dividing the models into a training set and a test set that have no cells in common."""

import hashlib
import math
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import RecordmillError
from recordmill.jobs.facies.conditions import has_code
from recordmill.jobs.facies.earlier import DIGEST, DIGEST_BYTES, Digests, Members
from recordmill.jobs.facies.models import Models
from recordmill.schemas.facies import FaciesConfig
from recordmill.schemas.pyramids import UPSTREAM_SEED

# With the default seed, this is GANSim's own.
_SPLIT_SEED = 232

Numbers = NDArray[np.intp]


class Sets(NamedTuple):
    """Numbers past the last model stand for the flipped ones."""

    train: Numbers
    test: Numbers
    left_out: int = 0
    """How many windows are in neither, since they would put the same cells into both."""
    members: Members = Members()


def generator(upstream_seed: int, config: FaciesConfig) -> np.random.RandomState:
    return np.random.RandomState((upstream_seed + config.seed - UPSTREAM_SEED) % 2**32)


def _digest(grid: NDArray[Any], config: FaciesConfig) -> bytes:
    """Is the same for a grid in every mirror image and quarter turn."""
    is_channel, is_levee = (has_code(grid, code) for code in config.codes[1:])
    facies = is_channel.view(np.uint8) + 2 * is_levee.view(np.uint8)
    views = [
        each[::rows, ::columns]
        for each in (facies, facies.T)
        for rows in (1, -1)
        for columns in (1, -1)
    ]
    _, least = min((view.shape, view.tobytes()) for view in views)
    return hashlib.blake2b(least, digest_size=DIGEST_BYTES).digest()


def _digests(grids: Iterable[NDArray[Any]], config: FaciesConfig) -> Digests:
    return np.fromiter((_digest(grid, config) for grid in grids), DIGEST)


def _first_twins(digests: Digests) -> Numbers:
    """Returns for each grid the number of the first that is the same, or a flip or turn of it."""
    _, firsts, kinds = np.unique(digests, return_index=True, return_inverse=True)
    return firsts[kinds]


def _wanted_in_train(models: int, copies: int, config: FaciesConfig) -> tuple[int, bool]:
    """Returns how many of the models, and whether a test set is asked for."""
    if config.train_size <= 1:
        return round(config.train_size * models), config.train_size < 1
    if config.train_size > models * copies:
        raise RecordmillError(
            f"--train_size asks for {config.train_size:,.0f} of {models * copies:,} models, flips "
            "included. Change it."
        )
    return round(config.train_size / copies), config.train_size < models * copies


def _refuse(why: str, remedy: str) -> NoReturn:
    raise RecordmillError(
        f"Splits were asked for, but only one can be filled: {why}. {remedy}, or do without a test "
        "set with --train_size 1.",
        code="one_split",
    )


def _by_groups(
    usable: Numbers, groups: Numbers, wanted: int, config: FaciesConfig, kept: Sets | None = None
) -> Sets:
    """Fills the test set with whole groups, from the end of their seeded order.

    A group with a model in `kept` stays in that model's set.
    """
    _, own_group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    order = generator(_SPLIT_SEED, config).permutation(len(sizes))
    is_test, is_placed = np.zeros((2, len(sizes)), bool)
    if kept:
        is_test[own_group[np.isin(usable, kept.test)]] = True
        is_placed[own_group[np.isin(usable, kept.train)]] = True
        is_placed |= is_test
    room = len(usable) - wanted - sizes[is_test].sum()
    for group in order[::-1].tolist():
        if room <= 0:
            break
        if not is_placed[group] and sizes[group] < 2 * room:
            is_test[group] = True
            room -= sizes[group]
    if is_test.all():
        is_test[order[np.argmax(sizes[order])]] = False
    elif not is_test.any():
        is_test[order[::-1][np.argmin(sizes[order[::-1]])]] = True
    places = np.argsort(np.argsort(order)[own_group], kind="stable")
    in_test = is_test[own_group[places]]
    return Sets(usable[places][~in_test], usable[places][in_test])


def _by_bands(usable: Numbers, models: Models, wanted: int, config: FaciesConfig) -> Sets:
    """Takes the test windows from the far end of the grid's longer axis."""
    _, rows, columns = models.places(usable)
    steps = rows if np.ptp(rows) >= np.ptp(columns) else columns
    reach = math.ceil(models.side / models.stride)
    starts = np.unique(steps[steps >= steps.min() + reach])
    if not len(starts):
        _refuse(
            "all windows overlap, since the grid has no room for two side by side",
            "Take a smaller --resolution",
        )
    ordered = np.sort(steps)
    in_train = np.searchsorted(ordered, starts - reach, "right")
    in_test = len(steps) - np.searchsorted(ordered, starts)
    start = starts[np.argmin(abs(in_train / (in_train + in_test) - wanted / len(usable)))]
    order = generator(_SPLIT_SEED, config).permutation(len(usable))
    return Sets(usable[order][steps[order] <= start - reach], usable[order][steps[order] >= start])


def _apart(
    usable: Numbers, models: Models, digests: Digests, kept: Sets, wanted: int, config: FaciesConfig
) -> Sets:
    """Returns two sets with models in each, without flips."""
    twins = _first_twins(digests)
    grids = models.places(usable)[0]
    grid_twins = grids
    if len(models) > len(models.grids) > 1:
        grid_twins = _first_twins(_digests(models.each_grid(), config))[grids]
    # Windows of a grid and of its flip overlap, even if those of one grid do not.
    has_twin_grids = bool((grid_twins != grids).any())
    if not (models.overlap or has_twin_grids):
        if len(usable) == 1:
            _refuse("there is one model", "Add models, cut windows with --resolution")
        if len(np.unique(twins[usable])) == 1:
            _refuse("all models are the same, or flips of one", "Add other models")
        return _by_groups(usable, twins[usable], wanted, config, kept)
    if len(np.unique(grid_twins)) > 1:
        train, test, *_ = _by_groups(usable, grid_twins, wanted, config, kept)
    elif has_twin_grids:
        _refuse("all grids are the same, or flips of one", "Give just one of them")
    else:
        train, test, *_ = _by_bands(usable, models, wanted, config)
    # Such a twin cannot go to training, since it overlaps other test windows.
    test = test[~np.isin(twins[test], twins[train])]
    if not len(test):
        _refuse("every test window is the same as a training window", "Add other grids")
    return Sets(train, test, len(usable) - len(train) - len(test))


def divide(usable: Numbers, models: Models, earlier: Members, config: FaciesConfig) -> Sets:
    """`usable` has the numbers of the models that were not rejected."""
    if config.separate_flips and config.flip:
        usable = np.concatenate([usable, usable + len(models)])
    copies = 2 if config.flip and not config.separate_flips else 1
    wanted, has_test = _wanted_in_train(len(usable), copies, config)
    if not has_test:
        sets = Sets(generator(_SPLIT_SEED, config).permutation(usable), usable[:0])
    elif not config.separate_flips:
        digests = _digests(models.in_order(), config)
        kept_train, kept_test = (np.flatnonzero(np.isin(digests, each)) for each in earlier)
        sets = _apart(usable, models, digests, Sets(kept_train, kept_test), wanted, config)
        now = Members(digests[sets.train], digests[sets.test])
        sets = sets._replace(members=earlier.with_those_of(now))
    elif len(usable) > 1:
        sets = _by_groups(usable, usable, wanted, config)
    else:
        _refuse("there is one model", "Add models")
    if copies == 1:
        return sets
    return sets._replace(train=np.stack([sets.train, sets.train + len(models)], axis=1).ravel())
